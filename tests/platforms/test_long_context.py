"""A `max_model_len` of 256k. A mask of its square would take 64 GiB."""

from dataclasses import replace
from functools import cache

import psutil
import pytest
import torch

from npu_runtime.platforms.cuda.operators import CudaOperators
from npu_runtime.platforms.host import peak_tensor_bytes
from npu_runtime.platforms.operands import CacheShape
from npu_runtime.platforms.pytorch.operators import TorchOperators
from tests.emulator import hazards
from tests.emulator.hazards import LONG_CONTEXT
from tests.support import checkpoints
from tests.support.steps import attention_step, sampling_batch

FULL = pytest.mark.full
MIB = 1 << 20
# It has shapes and no values, so that the sizes of a real model cost nothing.
META = torch.device("meta")


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    return cache(
        lambda name: checkpoints.write(
            tmp_path_factory.mktemp(name), name, max_position_embeddings=LONG_CONTEXT
        )
    )


@pytest.mark.parametrize(
    ("variant", "method"),
    [
        ("llama", "ngram"),
        pytest.param("qwen3.5-moe", "mtp", marks=FULL),
        pytest.param("deepseek-v3", "mtp", marks=FULL),
    ],
)
def test_cpu_starts_with_its_default_sizes(load, long_model, tmp_path, variant, method):
    keys = hazards.with_proposer(long_model(variant), tmp_path / "model", method)
    before = psutil.Process().memory_info().rss
    # The cache's share of the memory is mapped, but not touched.
    llm = load(tmp_path / "model", max_model_len=LONG_CONTEXT, max_num_seqs=None, **keys)
    assert len(llm.generate([[5] * 9], hazards.HEALTHY)[0].token_ids) == 5
    assert psutil.Process().memory_info().rss - before < 512 * MIB


@pytest.mark.parametrize(
    ("platform", "variant", "method"),
    [
        ("emulated_cuda", "qwen2", None),
        pytest.param("emulated_cuda", "qwen2", "ngram", marks=FULL),
        pytest.param("reference", "qwen2", "ngram", marks=FULL),
        pytest.param("reference", "qwen3.5", "mtp", marks=FULL),
    ],
)
def test_platforms_in_torch_start(load, long_model, tmp_path, gpu, platform, variant, method):
    gpu.runtime.total_bytes = 2048 * MIB
    largest = hazards.check_long_context(
        load, long_model(variant), tmp_path / "model", method, platform=platform, **hazards.NARROW
    )
    # The cache's own tensors are the largest. Under recurrent state, one holds both the keys and the values.
    assert largest < (2 if variant == "qwen3.5" else 1) * 256 * MIB


@pytest.mark.parametrize("kind", [pytest.param(TorchOperators, marks=FULL), CudaOperators])
def test_attention_needs_no_more_memory_for_a_longer_chunk(kind):
    ops, shape = kind(META, torch.bfloat16), CacheShape(LONG_CONTEXT // 16, 16, kv_heads=8, head_size=128)
    kv_cache = ops.allocate_kv(shape)

    def peak(tokens):
        step = attention_step([tokens], [LONG_CONTEXT], [range(shape.blocks)], shape.block_size)
        step = replace(step, block_table=step.block_table.to(META), context_lens=step.context_lens.to(META))
        query = ops.allocate_rows(tokens, 32, shape.head_size)
        return peak_tensor_bytes(lambda: ops.paged_attention(query, query, query, kv_cache, step, 1))

    assert peak(512) < 1.02 * peak(128)


def test_penalties_hold_less_than_a_copy_of_the_history():
    ops, rows = TorchOperators(META, torch.float32), 512
    batch = sampling_batch(rows, 10)
    tensors = {name: value.to(META) for name, value in vars(batch).items() if isinstance(value, torch.Tensor)}
    batch = replace(
        batch, **tensors | {"history": ops.zeros((rows, LONG_CONTEXT), torch.int32)}, longest=LONG_CONTEXT
    )
    assert peak_tensor_bytes(lambda: ops.sample(ops.allocate_rows(rows, 10), batch)) < batch.history.nbytes
