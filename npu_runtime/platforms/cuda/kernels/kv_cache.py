"""Writes a KV cache in the layout of `pytorch/kv_cache.py`."""

import triton
import triton.language as tl
from torch import Tensor

from npu_runtime.platforms.cuda.kernels.launches import heads_in_tile
from npu_runtime.platforms.operands import KvCache


@triton.jit
def _store_heads(
    x: tl.tensor,
    head_stride: tl.tensor,
    blocks: tl.tensor,
    scales: tl.tensor,
    slot: tl.tensor,
    head: tl.tensor,
    heads: tl.constexpr,
    size: tl.constexpr,
    padded_size: tl.constexpr,
    block_size: tl.constexpr,
) -> None:
    column = tl.arange(0, padded_size)[None, :]
    inside = (head < heads) & (column < size)
    stored = tl.load(x + head * head_stride + column, inside, 0)
    if scales is not None:
        wide = stored.to(tl.float32)
        # A maximum ignores NaN, which must reach the scale. A sum keeps it.
        scale = (tl.max(tl.abs(wide), 1) / 127 + tl.sum(wide * 0, 1))[:, None]
        tl.store(
            scales + (slot // block_size * heads + head) * block_size + slot % block_size, scale, head < heads
        )
        stored = tl.floor(wide / tl.maximum(scale, 1e-30) + 0.5)
    tl.store(blocks + (slot * heads + head) * size + column, stored.to(blocks.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["slots"])
def _write(
    key: tl.tensor,
    value: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    slots: tl.tensor,
    key_token_stride: tl.tensor,
    key_head_stride: tl.tensor,
    value_token_stride: tl.tensor,
    value_head_stride: tl.tensor,
    heads: tl.constexpr,
    key_size: tl.constexpr,
    value_size: tl.constexpr,
    block_size: tl.constexpr,
    head_tile: tl.constexpr,
    padded_size: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * head_tile + tl.arange(0, head_tile)[:, None]
    slot = tl.load(slots + token).to(tl.int64)
    key += token * key_token_stride
    value += token * value_token_stride
    _store_heads(key, key_head_stride, keys, key_scales, slot, head, heads, key_size, padded_size, block_size)
    _store_heads(
        value, value_head_stride, values, value_scales, slot, head, heads, value_size, padded_size, block_size
    )


def write(key: Tensor, value: Tensor, cache: KvCache, slots: Tensor) -> None:
    """For a cache without static scales."""
    tokens, heads, key_size = key.shape
    value_size = value.shape[2]
    padded_size = triton.next_power_of_2(max(key_size, value_size))
    head_tile = heads_in_tile(heads, padded_size)
    _write[tokens, triton.cdiv(heads, head_tile)](
        key,
        value,
        cache.keys,
        cache.values,
        cache.key_scales,
        cache.value_scales,
        slots,
        *key.stride()[:2],
        *value.stride()[:2],
        heads,
        key_size,
        value_size,
        cache.shape.block_size,
        head_tile,
        padded_size,
    )
