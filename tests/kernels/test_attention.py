from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from npu_runtime.platforms.cpu.library import Kernels, best_instruction_set
from npu_runtime.platforms.cpu.operators import CpuOperators
from npu_runtime.platforms.cuda.operators import CudaOperators
from npu_runtime.platforms.operands import CacheShape, LatentProjections
from npu_runtime.platforms.pytorch import attention
from npu_runtime.platforms.pytorch.operators import TorchOperators
from tests.support.steps import attention_step, ints

CONTEXTS = [1, 17, 256, 531]
# Query heads, KV heads, head size, block size.
LAYOUTS = [(1, 1, 2, 16), (4, 2, 22, 48), (9, 3, 64, 16), (7, 1, 80, 32), (2, 2, 128, 128)]


class Batch:
    """Random sequences in shuffled blocks. The rest of the cache holds NaN, also behind the window."""

    def __init__(self, layout, window=0):
        self.window = window
        heads, kv_heads, head_size, self.block_size = layout
        width = -(-max(CONTEXTS) // self.block_size)
        self.table = torch.randperm(len(CONTEXTS) * width).view(-1, width).tolist()
        self.shape = CacheShape(len(CONTEXTS) * width, self.block_size, kv_heads, head_size)
        self.head_counts = [heads, kv_heads, kv_heads]
        # Exact in float16, so that both cache formats hold the same numbers.
        self.tokens = [
            (torch.randn(n, sum(self.head_counts), head_size) * 2).half().float() for n in CONTEXTS
        ]

    def attend(self, ops, rows, query_lens):
        cache = ops.allocate_kv(self.shape)
        cache.keys.fill_(torch.nan)
        cache.values.fill_(torch.nan)
        contexts, table = [CONTEXTS[row] for row in rows], [self.table[row] for row in rows]
        seen = [
            min(context, self.window - 1 + count) if self.window else context
            for context, count in zip(contexts, query_lens, strict=True)
        ]
        stored = torch.cat([self.tokens[row][-count:] for row, count in zip(rows, seen, strict=True)])
        _, key, value = stored.split(self.head_counts, dim=1)
        ops.write_kv(key, value, cache, attention_step(seen, contexts, table, self.block_size).slots)
        new = torch.cat([self.tokens[row][-count:] for row, count in zip(rows, query_lens, strict=True)])
        step = replace(attention_step(query_lens, contexts, table, self.block_size), window=self.window)
        return ops.paged_attention(*new.split(self.head_counts, dim=1), cache, step, 0.2).split(query_lens)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("layout", "window"),
    [*((layout, 0) for layout in LAYOUTS), *zip(LAYOUTS, (1, 7, 256, 33, 16), strict=True)],
    ids=str,
)
def test_attention_matches_reference_in_any_chunk(kernels, reference, dtype, layout, window):
    ops, batch, rows = CpuOperators(kernels, dtype), Batch(layout, window), range(len(CONTEXTS))
    long_chunks = [1, 17, 40, 45]
    outputs = batch.attend(ops, rows, long_chunks)
    assert_close(outputs, batch.attend(reference, rows, long_chunks), atol=1e-4, rtol=1e-4)
    for subset, query_lens in [([0, 1, 2, 3], [1, 1, 1, 1]), ([3, 1], [21, 2]), ([3], [5])]:
        for row, output in zip(subset, batch.attend(ops, subset, query_lens), strict=True):
            assert torch.equal(output, outputs[row][-len(output) :])


@pytest.mark.parametrize("query_lens", [[1], [30], [300]])
@pytest.mark.parametrize("window", [0, 40])
def test_threads_that_share_a_context_change_no_bit(query_lens, window):
    batch = Batch(LAYOUTS[2], window)
    alone, *shared = (
        batch.attend(CpuOperators(Kernels(best_instruction_set(), threads), torch.float16), [3], query_lens)[
            0
        ]
        for threads in (1, 2, 5)
    )
    assert all(torch.equal(output, alone) for output in shared)


@pytest.mark.parametrize("elements", [1 << 26, 1 << 13])
@pytest.mark.parametrize("query_lens", [[1, 1, 1, 1], [1, 9, 256, 3], [1, 17, 17, 17]])
@pytest.mark.parametrize("kind", [TorchOperators, CudaOperators])
@pytest.mark.parametrize("window", [0, 13])
def test_attention_in_torch_is_right_whole_and_in_parts(monkeypatch, kind, query_lens, elements, window):
    monkeypatch.setattr(attention, "_ATTENTION_ELEMENTS", elements)
    batch, ops = Batch(LAYOUTS[1], window), kind(torch.device("cpu"), torch.float32)
    for tokens, output in zip(batch.tokens, batch.attend(ops, range(4), query_lens), strict=True):
        query, key, value = tokens.transpose(0, 1).split(batch.head_counts)
        visible = torch.ones(len(tokens), len(tokens), dtype=torch.bool).tril()
        if window:
            visible = visible.triu(1 - window)
        expected = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, visible, scale=0.2, enable_gqa=True
        )
        assert_close(output, expected.transpose(0, 1)[-len(output) :], atol=1e-4, rtol=1e-4)


def test_a_16_bit_cache_rounds_like_torch_and_saturates(kernels):
    ops = CpuOperators(kernels, torch.bfloat16)
    cache = ops.allocate_kv(CacheShape(blocks=2, block_size=32, kv_heads=2, head_size=22))
    key, value = torch.randn(2, 64, 2, 22) * torch.logspace(-9, 6, 22)
    ops.write_kv(key, value, cache, torch.arange(64).int())
    for stored, given in zip(ops.read_kv(cache, ints([[0, 1]])), (key, value), strict=True):
        assert torch.equal(stored[0], given.clamp(-65504, 65504).half())


@pytest.mark.parametrize(("heads", "latent_size", "rope_size"), [(1, 5, 2), (7, 41, 12), (50, 64, 16)])
def test_latent_attention(ops, reference, heads, latent_size, rope_size):
    shape, table = CacheShape(41, 16, 1, latent_size, rope_size), torch.randperm(40).view(2, 20).tolist()
    caches = [each.allocate_kv(shape) for each in (ops, reference)]
    assert caches[0].nbytes == caches[1].nbytes
    stacks = torch.randn(heads, latent_size, 9) / 3, torch.randn(heads, 11, latent_size)
    for query_lens, context_lens in (([290, 3], [290, 3]), ([1, 20], [291, 23])):
        step, tokens = attention_step(query_lens, context_lens, table, 16), sum(query_lens)
        latent, key_rope = torch.randn(tokens, 1, latent_size + rope_size).split([latent_size, rope_size], -1)
        queries, outputs = [torch.randn(tokens, heads, size) for size in (9, rope_size)], []
        for each, cache in zip((ops, reference), caches, strict=True):
            up = LatentProjections(*(each.pack_heads(stack, heads) for stack in stacks))
            each.write_kv(latent, key_rope, cache, step.slots)
            outputs.append(each.latent_attention(*queries, up, cache, step, 0.2))
        torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)
