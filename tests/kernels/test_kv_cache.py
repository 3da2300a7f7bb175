"""What the cache holds after a write."""

from dataclasses import replace

import pytest
import torch

from npu_runtime.platforms.operands import CacheShape
from tests.kernels.test_attention import operators_for
from tests.support.steps import attention_step, ints

TOKENS = 64


def write_and_read(ops, key, value, int8=False):
    """Writes the tokens in a random order, so that each write must leave its neighbours alone."""
    cache = ops.allocate_kv(CacheShape(2, TOKENS // 2, *key.shape[1:], int8=int8))
    order = torch.randperm(TOKENS)
    ops.write_kv(key[order], value[order], cache, order.int())
    return [stored[0] for stored in ops.read_kv(cache, ints([[0, 1]]))]


def test_a_float16_cache_rounds_like_torch_and_saturates(kernels):
    given = torch.randn(2, TOKENS, 2, 22) * torch.logspace(-9, 6, 22)
    stored = write_and_read(operators_for(kernels, torch.float16), *given)
    assert torch.equal(torch.stack(stored), given.clamp(-65504, 65504).half())


@pytest.mark.parametrize("head_size", [7, 22, 64])
def test_a_bfloat16_cache_rounds_like_torch(kernels, head_size):
    given = torch.randn(2, TOKENS, 2, head_size) * torch.logspace(-9, 9, head_size)
    stored = write_and_read(operators_for(kernels, torch.bfloat16), *given)
    assert torch.equal(torch.stack(stored), given.bfloat16())


@pytest.mark.parametrize("head_size", [7, 64, 80, 96])
def test_an_int8_cache_has_a_scale_for_each_token_and_head(ops, head_size):
    key, value = torch.randn(2, TOKENS, 2, head_size) * torch.logspace(-6, 6, 2 * TOKENS).view(TOKENS, 2, 1)
    key[5] = 0
    value[5] = 0
    stored_key, stored_value = write_and_read(ops, key, value, int8=True)
    assert ((stored_value - value).abs() <= 0.501 / 127 * value.abs().amax(-1, keepdim=True)).all()
    # A key is rounded after a rotation, which keeps only the length of the error.
    assert ((stored_key - key).norm(dim=-1) <= 2 / 127 * key.norm(dim=-1)).all()


def test_outlier_channels_cost_int8_keys_little(ops, reference):
    """As in Qwen2.5, whose keys have a huge bias in a few channels. `reference` rounds without a rotation."""
    query, key, value = torch.randn(3, TOKENS, 2, 128)
    key[..., 62] += 150
    key[..., 125] -= 60
    shape = CacheShape(1, TOKENS, 2, 128)
    step = attention_step([TOKENS], [TOKENS], [[0]], TOKENS)

    def attend(each, int8):
        cache = each.allocate_kv(replace(shape, int8=int8))
        each.write_kv(key, value, cache, step.slots)
        return each.paged_attention(query, key, value, cache, step, 128**-0.5)

    exact = attend(reference, False)
    assert (attend(ops, True) - exact).norm() < (attend(reference, True) - exact).norm() / 5


@pytest.mark.parametrize("head_size", [64, 128])
def test_an_int8_cache_takes_the_bytes_that_the_plan_counts(ops, reference, head_size):
    shape = CacheShape(3, 32, 2, head_size, int8=True)
    assert ops.allocate_kv(shape).nbytes == reference.allocate_kv(shape).nbytes


def test_discarding_int8_blocks_spares_their_neighbours(ops):
    cache = ops.allocate_kv(CacheShape(12, 16, 2, 128, int8=True))
    table = ints([range(12)])
    ops.write_kv(*torch.randn(2, 12 * 16, 2, 128), cache, torch.arange(12 * 16).int())
    before = torch.cat(ops.read_kv(cache, table)).unflatten(1, (12, 16))
    ops.discard_blocks(cache, slice(1, 11))
    after = torch.cat(ops.read_kv(cache, table)).unflatten(1, (12, 16))
    assert torch.equal(after[:, [0, 11]], before[:, [0, 11]])
    assert after.isfinite().all()
    assert not after[:, 5].any()
