"""Conversions of weight matrices that both the loader and the platforms need."""

import torch
from torch import Tensor

from npu_runtime.platforms.operands import Int8Matrix, Matrix

# A float32 copy of a slab of this size stays in the processor's cache between the passes over it.
_SLAB_ELEMENTS = 1 << 18


def dequantise(values: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Multiplies int8 values by scales that broadcast over them. Values without scales are floats already."""
    return values if scales is None else (values.float() * scales).to(dtype)


def as_float(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    """Dequantises an int8 matrix to `dtype`. A float matrix is returned as it is."""
    return matrix if isinstance(matrix, Tensor) else dequantise(matrix.values, matrix.scales[:, None], dtype)


def own_copy(matrix: Matrix) -> Matrix:
    """Copies a matrix that is held for a while, since a view of a checkpoint keeps its whole file mapped."""
    if isinstance(matrix, Tensor):
        return matrix.clone()
    return Int8Matrix(matrix.values.clone(), matrix.scales.clone(), matrix.static_input)


def row_sums(values: Tensor) -> Tensor:
    """Sums each row of int8 values. It works in slabs, since torch first copies its input to a wider type."""
    return torch.cat([slab.sum(1, dtype=torch.int32) for slab in values.split(rows_per_slab(values))])


def rows_per_slab(matrix: Tensor) -> int:
    return max(_SLAB_ELEMENTS // max(matrix.shape[1], 1), 1)
