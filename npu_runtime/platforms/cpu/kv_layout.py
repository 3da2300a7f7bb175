"""Allocates and reads the KV cache in the kernels' layout, which csrc/head_cache.h describes.

Keys and values are both [KV heads, blocks, runs of 16 tokens, rows, 16]. A latent cache has only keys, which
are [1, blocks, runs, 16 tokens, features]. An indexer's keys are like other keys.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from npu_runtime.platforms.cpu.library import BFLOAT16_BUILDS
from npu_runtime.platforms.cpu.packing import LANES, round_up
from npu_runtime.platforms.matrices import hadamard_matrix
from npu_runtime.platforms.operands import CacheShape, KvCache

# In int8, these rows follow a run's keys. They hold 16 float32 scales for the keys, and 16 for the values.
_SCALE_ROWS = 2 * torch.float32.itemsize

_Zeros = Callable[[tuple[int, ...], torch.dtype], Tensor]


def float_dtype(model_dtype: torch.dtype, instruction_set: str, rounds_inputs: bool) -> torch.dtype:
    """The type of a cache that is not int8."""
    if model_dtype == torch.bfloat16 and rounds_inputs and instruction_set in BFLOAT16_BUILDS:
        return torch.bfloat16
    # float16 keeps three more bits than bfloat16, and keys and values do not need the range.
    return torch.float32 if model_dtype == torch.float32 else torch.float16


def allocate(shape: CacheShape, dtype: torch.dtype, zeros: _Zeros) -> KvCache:
    keys = allocate_keys(shape, dtype, zeros)
    if shape.rope_size:
        return KvCache(keys, torch.empty(0, dtype=dtype), shape)
    values = zeros((*keys.shape[:-2], round_up(shape.head_size, LANES), LANES), dtype)
    return KvCache(keys, values, shape)


def allocate_keys(shape: CacheShape, dtype: torch.dtype, zeros: _Zeros) -> Tensor:
    outer = (shape.kv_heads, shape.blocks, shape.block_size // LANES)
    rows = key_rows(shape.head_size + shape.rope_size, dtype)
    return zeros((*outer, LANES, rows) if shape.rope_size else (*outer, rows, LANES), dtype)


def key_rows(features: int, dtype: torch.dtype) -> int:
    """How many elements each token's key takes."""
    if dtype == torch.int8:
        return round_up(features, LANES) + _SCALE_ROWS
    return round_up(features, _interleaved_rows(dtype))


def read(cache: KvCache, block_table: Tensor) -> tuple[Tensor, Tensor]:
    """As `Operators.read_kv`. An int8 cache is read as float32."""
    shape = cache.shape
    if shape.rope_size:
        keys = _by_token(cache.keys[:, block_table])[..., : shape.head_size + shape.rope_size]
        return keys[..., : shape.head_size], keys[..., shape.head_size :]
    key_panels = cache.keys[:, block_table]
    keys = _plain_panels(key_panels).transpose(-1, -2)
    value_panels = cache.values[:, block_table].unflatten(-2, (-1, LANES))
    values = _plain_panels(value_panels).transpose(-3, -2).flatten(-2)
    if shape.int8:
        scales = key_panels[..., -_SCALE_ROWS:, :].flatten(-2).view(torch.float32)[..., None]
        keys = _undo_hadamard(keys[..., :-_SCALE_ROWS] * scales[..., :LANES, :])
        values = values * scales[..., LANES:, :]
    return _by_token(keys)[..., : shape.head_size], _by_token(values)[..., : shape.head_size]


def _interleaved_rows(dtype: torch.dtype) -> int:
    return 2 if dtype in (torch.bfloat16, torch.int8) else 1


def _plain_panels(panels: Tensor) -> Tensor:
    """Separates the interleaved rows of [..., rows, 16] panels."""
    steps = panels.reshape(*panels.shape[:-2], -1, LANES, _interleaved_rows(panels.dtype))
    return steps.transpose(-1, -2).reshape(panels.shape)


def _by_token(runs: Tensor) -> Tensor:
    """From [heads, sequences, blocks, runs, 16 tokens, features] to [sequences, tokens, heads, features]."""
    return runs.flatten(2, 4).movedim(0, 2)


def _undo_hadamard(keys: Tensor) -> Tensor:
    """The inverse of `spread_outliers` in csrc/head_encoding.h."""
    matrix = hadamard_matrix(keys.shape[-1])
    size = len(matrix)
    return (keys.reshape(-1, size) @ matrix / size).view(keys.shape)
