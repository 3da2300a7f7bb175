"""What the fused attention of the A2 and A3 does with an int8 cache.

One query for each row goes to the incremental kernel, which dequantises by itself. Several queries do not:
TND takes no int8 in this layout of the cache, and BSND takes it only in float16 with static scales.
"""

from typing import NamedTuple

import torch

from tests.ascend.stand_in import HALF, modelled, paged, same_dtype
from tests.emulator.memory import expect

SOURCE = (
    "attention/incre_flash_attention/op_host/{incre_flash_attention_tiling.cpp,"
    "incre_flash_attention_tiling_check.cpp}, op_kernel/{incre_flash_attention_split_Bbn2s2_Us2.h,"
    "incre_flash_attention_template_tiling_key.h}"
)
# Values of `key_antiquant_mode` and `value_antiquant_mode`.
BY_CHANNEL = 0
BY_TOKEN_AND_HEAD_IN_BLOCKS = 5


class Antiquant(NamedTuple):
    """The arguments that dequantise the keys, or the values."""

    scale: torch.Tensor | None
    offset: torch.Tensor | None
    mode: int


def check_limits(query, key, value, block_table, kv_heads, of_keys, of_values):
    same_dtype(HALF, query)
    same_dtype([torch.int8], key, value)
    expect(query.dim() == 4, "TND takes no int8 cache of [blocks, block_size, N * D]")
    modelled(query.shape[1] == 1, "several queries over an int8 cache")
    modelled(block_table is not None, "int8 keys without a block table")
    # The prompt kernel refuses any other D. The incremental one has no such check.
    modelled(query.shape[3] % 32 == 0, "an int8 cache whose D is not a multiple of 32")
    blocks, block_size, width = key.shape
    expect(block_size % 32 == 0 and block_size <= 512, "int8 blocks must be a multiple of 32 up to 512")
    expect(width <= 65535 and kv_heads <= 256, "N * D may be 65,535 at most, and N 256")
    expect(query.shape[2] <= 64 * kv_heads, "at most 64 query heads may share a KV head")
    expect(of_keys.scale is not None and of_values.scale is not None, "an int8 cache needs both scales")
    expect((of_keys.offset is None) == (of_values.offset is None), "the two offsets go together")
    modelled(of_keys.mode == of_values.mode, "different modes for keys and values")
    modelled(of_keys.mode in (BY_CHANNEL, BY_TOKEN_AND_HEAD_IN_BLOCKS), f"antiquant mode {of_keys.mode}")
    tensors = [each for each in (*of_keys[:2], *of_values[:2]) if each is not None]
    if of_keys.mode == BY_CHANNEL:
        same_dtype([query.dtype], *tensors)
        size = query.shape[3]
        shapes = [(1, kv_heads, 1, size), (1, 1, kv_heads, size), (1, kv_heads, size), (1, width)]
    else:
        modelled(of_keys.offset is None, "an offset for each token")
        same_dtype([torch.float32], *tensors)
        shapes = [(blocks, kv_heads, block_size)]
    given = {tuple(each.shape) for each in tensors}
    expect(len(given) == 1 and given <= set(shapes), f"scales and offsets must share one of {shapes}")


def check_row_mask(mask, block_table, block_size):
    """In sparse mode 0, the incremental kernel reads one row of the mask for each query."""
    same_dtype((torch.int8, torch.uint8, torch.bool), mask)
    expect(len(mask) == len(block_table), "the mask needs a row for each sequence")
    modelled(mask.numel() == len(mask) * mask.shape[-1], "a mask with several rows for a sequence")
    expect(mask.shape[-1] >= block_table.shape[1] * block_size, "the mask must span the whole block table")


def dequantise(context, blocks, antiquant):
    """A sequence's [L, N, D] integers as floats. The offset is added before the scale multiplies."""
    scale, offset, mode = antiquant
    if mode == BY_TOKEN_AND_HEAD_IN_BLOCKS:
        return context * paged(scale.transpose(1, 2), blocks, len(context))[..., None]
    heads = context.shape[1:]
    return (context + (0 if offset is None else offset.view(heads).float())) * scale.view(heads).float()
