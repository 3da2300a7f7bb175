import copy
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from npu_runtime.platforms.cpu.library import BFLOAT16_BUILDS, Kernels, best_instruction_set
from npu_runtime.platforms.cpu.operators import CpuOperators
from npu_runtime.platforms.cuda.operators import CudaOperators
from npu_runtime.platforms.operands import CacheShape, LatentProjections
from npu_runtime.platforms.pytorch import attention
from npu_runtime.platforms.pytorch.operators import TorchOperators
from tests.support.steps import attention_step, ints

CONTEXTS = [1, 17, 256, 531]
# Query heads, KV heads, head size, block size.
LAYOUTS = [(1, 1, 2, 16), (4, 2, 22, 48), (9, 3, 64, 16), (7, 1, 80, 32), (2, 2, 128, 128)]
WINDOWS = [1, 7, 256, 33, 16]
CACHE_DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.int8]


def operators_for(kernels, cache_dtype):
    """Operators whose cache has this type, or may be asked to if it is int8."""
    if cache_dtype == torch.bfloat16 and kernels.instruction_set not in BFLOAT16_BUILDS:
        pytest.skip("this build has no bfloat16 products")
    if cache_dtype == torch.float32:
        return CpuOperators(kernels, torch.float32)
    return CpuOperators(kernels, torch.bfloat16, rounds_inputs=cache_dtype == torch.bfloat16)


def poisoned_cache(ops, shape):
    """Every float in it is NaN, and so is every scale of an int8 cache."""
    cache = ops.allocate_kv(shape)
    for tensor in (cache.keys, cache.values):
        tensor.view(torch.int8).fill_(-1)
    return cache


class Batch:
    """Random sequences in shuffled blocks. The rest of the cache holds NaN, also behind the window."""

    # A power of two, so that the scaled queries are exact in bfloat16 too.
    SCALE = 0.25

    def __init__(self, layout, window=0):
        self.window = window
        self.sinks = None
        heads, kv_heads, head_size, self.block_size = layout
        width = -(-max(CONTEXTS) // self.block_size)
        self.table = torch.randperm(len(CONTEXTS) * width).view(-1, width).tolist()
        self.shape = CacheShape(len(CONTEXTS) * width, self.block_size, kv_heads, head_size)
        self.head_counts = [heads, kv_heads, kv_heads]
        # Exact in both 16-bit types, so that every float cache holds the same numbers.
        self.tokens = [
            (torch.randn(n, sum(self.head_counts), head_size) * 2).half().bfloat16().float() for n in CONTEXTS
        ]

    def write(self, ops, rows, counts, int8):
        """Returns a cache that holds the last tokens of these sequences."""
        cache = poisoned_cache(ops, replace(self.shape, int8=int8))
        _, key, value = self._last_tokens(rows, counts)
        ops.write_kv(key, value, cache, self._step(rows, counts).slots)
        return cache

    def attend(self, ops, rows, query_lens, int8=False):
        seen = [
            min(CONTEXTS[row], self.window - 1 + count) if self.window else CONTEXTS[row]
            for row, count in zip(rows, query_lens, strict=True)
        ]
        cache = self.write(ops, rows, seen, int8)
        step = replace(self._step(rows, query_lens), window=self.window)
        output = ops.paged_attention(
            *self._last_tokens(rows, query_lens), cache, step, self.SCALE, self.sinks
        )
        return output.split(query_lens)

    def as_stored_in_int8(self, ops):
        """A copy whose keys and values are the numbers that an int8 cache holds."""
        keys, values = ops.read_kv(self.write(ops, range(len(CONTEXTS)), CONTEXTS, True), ints(self.table))
        stored = copy.deepcopy(self)
        for tokens, key, value in zip(stored.tokens, keys, values, strict=True):
            tokens[:, self.head_counts[0] :] = torch.cat([key, value], dim=1)[: len(tokens)]
        return stored

    def with_magnitudes_as_values(self):
        changed = copy.deepcopy(self)
        for tokens in changed.tokens:
            tokens[:, -self.shape.kv_heads :].abs_()
        return changed

    def _last_tokens(self, rows, counts):
        tokens = torch.cat([self.tokens[row][-count:] for row, count in zip(rows, counts, strict=True)])
        return tokens.split(self.head_counts, dim=1)

    def _step(self, rows, counts):
        contexts = [CONTEXTS[row] for row in rows]
        return attention_step(counts, contexts, [self.table[row] for row in rows], self.block_size)


def assert_chunks_change_no_bit(batch, ops, outputs, int8=False):
    for rows, query_lens in [([0, 1, 2, 3], [1, 1, 1, 1]), ([3, 1], [21, 2]), ([3], [4])]:
        for row, output in zip(rows, batch.attend(ops, rows, query_lens, int8), strict=True):
            assert torch.equal(output, outputs[row][-len(output) :])


EVERY_ROW = range(len(CONTEXTS))
LONG_CHUNKS = [1, 17, 40, 45]
# Each layout once. The model of AMX is slow, so the large ones have a window.
in_each_layout = pytest.mark.parametrize(
    ("layout", "window"), list(zip(LAYOUTS, (0, 0, 7, 33, 300), strict=True)), ids=str
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("layout", "window"), [*((layout, 0) for layout in LAYOUTS), *zip(LAYOUTS, WINDOWS, strict=True)], ids=str
)
def test_attention_matches_reference_in_any_chunk(kernels, reference, dtype, layout, window):
    ops = operators_for(kernels, dtype)
    batch = Batch(layout, window)
    outputs = batch.attend(ops, EVERY_ROW, LONG_CHUNKS)
    assert_close(outputs, batch.attend(reference, EVERY_ROW, LONG_CHUNKS), atol=1e-4, rtol=1e-4)
    assert_chunks_change_no_bit(batch, ops, outputs)


@in_each_layout
def test_bfloat16_attention_errs_only_by_rounding_its_weights(kernels, reference, layout, window):
    ops = operators_for(kernels, torch.bfloat16)
    batch = Batch(layout, window)
    outputs = batch.attend(ops, EVERY_ROW, LONG_CHUNKS)
    errors = torch.cat(outputs) - torch.cat(batch.attend(reference, EVERY_ROW, LONG_CHUNKS))
    magnitudes = torch.cat(batch.with_magnitudes_as_values().attend(reference, EVERY_ROW, LONG_CHUNKS))
    # A weight is off by at most 2^-8 of itself from rounding, and by 2e-4 from the short series for exp.
    assert (errors.abs() <= (2**-8 + 2e-4) * magnitudes + 1e-5).all()
    assert_chunks_change_no_bit(batch, ops, outputs)


@in_each_layout
def test_int8_attention_matches_reference_on_the_stored_numbers(ops, reference, layout, window):
    """The bound is a twentieth of the cache's own step, and is for queries and weights in int16."""
    batch = Batch(layout, window)
    outputs = batch.attend(ops, EVERY_ROW, LONG_CHUNKS, int8=True)
    expected = batch.as_stored_in_int8(ops).attend(reference, EVERY_ROW, LONG_CHUNKS)
    largest = max(tokens.abs().max().item() for tokens in batch.tokens)
    assert_close(outputs, expected, atol=largest / 127 / 20, rtol=0)
    assert_chunks_change_no_bit(batch, ops, outputs, int8=True)


def share_beside_sinks(batch, row, count):
    """The part of the softmax that the keys keep, for a sequence's last queries, as [count, heads, 1]."""
    query, key, _ = batch.tokens[row].double().split(batch.head_counts, dim=1)
    key = key.repeat_interleave(query.shape[1] // key.shape[1], dim=1)
    scores = torch.einsum("qhd,khd->qhk", query[-count:], key) * batch.SCALE
    ages = torch.arange(len(key))[-count:, None, None] - torch.arange(len(key))
    hidden = (ages < 0) | (ages >= (batch.window or len(key)))
    return (scores.masked_fill(hidden, -torch.inf).logsumexp(-1) - batch.sinks).sigmoid().float()[..., None]


def assert_sinks_take_their_share(ops, batch, int8=False):
    query_lens = [1, 17, 3, 21]
    plain = batch.attend(ops, EVERY_ROW, query_lens, int8)
    batch.sinks = torch.tensor([5, 9, -torch.inf, 200, 0, -200, 12, 20, 7])[: batch.head_counts[0]]
    outputs = batch.attend(ops, EVERY_ROW, query_lens, int8)
    stored = batch.as_stored_in_int8(ops) if int8 else batch
    for row, count in enumerate(query_lens):
        expected = plain[row] * share_beside_sinks(stored, row, count)
        assert_close(outputs[row], expected, atol=1e-6, rtol=5e-3 if int8 else 5e-4)
    return outputs


@pytest.mark.parametrize(
    ("dtype", "layout", "window"),
    list(zip(CACHE_DTYPES, (2, 3, 1, 1), (0, 33, 300, 0), strict=True)),
    ids=str,
)
def test_sinks_take_their_share_of_the_softmax(kernels, dtype, layout, window):
    ops = operators_for(kernels, dtype)
    batch = Batch(LAYOUTS[layout], window)
    outputs = assert_sinks_take_their_share(ops, batch, dtype == torch.int8)
    assert_chunks_change_no_bit(batch, ops, outputs, dtype == torch.int8)


@pytest.mark.parametrize("window", [0, 13])
def test_sinks_in_torch(reference, window):
    assert_sinks_take_their_share(reference, Batch(LAYOUTS[2], window))


@pytest.mark.parametrize("dtype", CACHE_DTYPES, ids=str)
@pytest.mark.parametrize("part", [1, 2], ids=["key", "value"])
def test_a_nan_in_the_context_reaches_the_result(kernels, dtype, part):
    batch = Batch(LAYOUTS[0])
    batch.tokens[1][3, part, 0] = torch.nan
    clean, spoiled = batch.attend(operators_for(kernels, dtype), [0, 1], [1, 1], dtype == torch.int8)
    assert clean.isfinite().all()
    assert spoiled.isnan().any()


@pytest.mark.parametrize("dtype", CACHE_DTYPES[1:], ids=str)
@pytest.mark.parametrize("query_lens", [[1], [30], [300]])
@pytest.mark.parametrize("window", [0, 40])
def test_threads_that_share_a_context_change_no_bit(dtype, query_lens, window):
    batch = Batch(LAYOUTS[2], window)
    pools = [Kernels(best_instruction_set(), threads) for threads in (1, 2, 5)]
    alone, *shared = (
        batch.attend(operators_for(pool, dtype), [3], query_lens, dtype == torch.int8)[0] for pool in pools
    )
    assert all(torch.equal(output, alone) for output in shared)


@pytest.mark.parametrize("elements", [1 << 26, 1 << 13])
@pytest.mark.parametrize("query_lens", [[1, 1, 1, 1], [1, 9, 256, 3], [1, 17, 17, 17]])
@pytest.mark.parametrize("kind", [TorchOperators, CudaOperators])
@pytest.mark.parametrize("window", [0, 13])
def test_attention_in_torch_is_right_whole_and_in_parts(monkeypatch, kind, query_lens, elements, window):
    monkeypatch.setattr(attention, "ATTENTION_ELEMENTS", elements)
    batch, ops = Batch(LAYOUTS[1], window), kind(torch.device("cpu"), torch.float32)
    for tokens, output in zip(batch.tokens, batch.attend(ops, range(4), query_lens), strict=True):
        query, key, value = tokens.transpose(0, 1).split(batch.head_counts)
        visible = torch.ones(len(tokens), len(tokens), dtype=torch.bool).tril()
        if window:
            visible = visible.triu(1 - window)
        expected = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, visible, scale=batch.SCALE, enable_gqa=True
        )
        assert_close(output, expected.transpose(0, 1)[-len(output) :], atol=1e-4, rtol=1e-4)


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


@pytest.mark.parametrize(("heads", "latent_size", "rope_size"), [(1, 5, 2), (18, 41, 12)])
def test_latent_attention_in_bfloat16(kernels, reference, heads, latent_size, rope_size):
    """The projections are identities, and the inputs are exact in bfloat16. So only the weights round."""
    ops = operators_for(kernels, torch.bfloat16)
    shape = CacheShape(20, 16, 1, latent_size, rope_size)
    table = [torch.randperm(20).tolist()]
    sizes = [latent_size, rope_size]
    keys = torch.randn(291, 1, sum(sizes)).bfloat16().float()
    queries = torch.randn(7, heads, sum(sizes)).bfloat16().float()

    def attend(each, count):
        cache = poisoned_cache(each, shape)
        each.write_kv(*keys.split(sizes, -1), cache, attention_step([291], [291], table, 16).slots)
        identities = each.pack_heads(torch.eye(latent_size).repeat(heads, 1, 1), heads)
        parts = [part.contiguous() for part in queries[-count:].split(sizes, -1)]
        step = attention_step([count], [291], table, 16)
        return each.latent_attention(*parts, LatentProjections(identities, identities), cache, step, 0.25)

    outputs = attend(ops, 7)
    # The last projection rounds its inputs too.
    assert_close(outputs, attend(reference, 7), atol=2**-8 * keys.abs().max().item(), rtol=2**-8)
    assert torch.equal(attend(ops, 1), outputs[-1:])
