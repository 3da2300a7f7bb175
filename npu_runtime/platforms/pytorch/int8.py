"""Matrices of symmetric int8 values with one scale for each output: making, joining and widening them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from npu_runtime.platforms.operands import Int8Matrix, Matrix, StaticInput

_LARGEST = 127
# A slab's float32 copy stays in the processor's cache between the passes over it.
_SLAB_ELEMENTS = 1 << 18


def quantise(matrix: Tensor) -> Int8Matrix:
    """Each row's largest magnitude becomes 127. Only one slab of rows is ever held as floats."""
    values, scales = torch.empty(matrix.shape, dtype=torch.int8), torch.empty(len(matrix), 1)
    rows = _slab_rows(matrix)
    for slab, own_values, own_scales in zip(*(x.split(rows) for x in (matrix, values, scales)), strict=True):
        wide = slab.to(torch.float32, copy=True)
        peaks = torch.maximum(wide.amax(1, keepdim=True), -wide.amin(1, keepdim=True))
        own_scales.copy_(peaks.div_(_LARGEST).clamp_(min=torch.finfo(torch.float32).tiny))
        own_values.copy_(wide.div_(own_scales).round_())
    return Int8Matrix(values, scales[:, 0])


def widen(values: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Int8 values times scales that broadcast over them. Without scales, they are floats already."""
    return values if scales is None else (values.float() * scales).to(dtype)


def as_float(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    return matrix if isinstance(matrix, Tensor) else widen(matrix.values, matrix.scales[:, None], dtype)


def own_copy(matrix: Matrix) -> Matrix:
    """For one that is held for a while. A view of a checkpoint's tensor keeps its whole file mapped."""
    if isinstance(matrix, Tensor):
        return matrix.clone()
    return Int8Matrix(matrix.values.clone(), matrix.scales.clone(), matrix.static_input)


def row_sums(values: Tensor) -> Tensor:
    """In slabs, since torch would first copy all the values to a wider type."""
    return torch.cat([slab.sum(1, dtype=torch.int32) for slab in values.split(_slab_rows(values))])


def join_outputs(matrices: Sequence[Matrix], dtype: torch.dtype) -> Matrix:
    """One matrix with the rows of all. It is int8 only if they all are."""
    if len(matrices) == 1:
        return matrices[0]
    parts = [matrix for matrix in matrices if isinstance(matrix, Int8Matrix)]
    if len(parts) < len(matrices):
        return torch.cat([as_float(matrix, dtype) for matrix in matrices])
    statics = [part.static_input for part in parts if part.static_input]
    return Int8Matrix(
        torch.cat([part.values for part in parts]),
        torch.cat([part.scales for part in parts]),
        _covering(statics) if len(statics) == len(parts) else None,
    )


def _covering(statics: Sequence[StaticInput]) -> StaticInput:
    """The finest whose range holds those of all."""
    if len(set(statics)) == 1:
        return statics[0]
    low = min((-_LARGEST - 1 - offset) * scale for scale, offset in statics)
    high = max((_LARGEST - offset) * scale for scale, offset in statics)
    scale = (high - low) / (2 * _LARGEST + 1)
    return StaticInput(scale, round(-_LARGEST - 1 - low / scale))


def _slab_rows(matrix: Tensor) -> int:
    return max(_SLAB_ELEMENTS // max(matrix.shape[1], 1), 1)
