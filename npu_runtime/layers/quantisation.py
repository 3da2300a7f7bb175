"""Quantises and fuses weight matrices at load. Int8 is symmetric, with one scale for each output."""

from collections.abc import Sequence

import torch
from torch import Tensor

from npu_runtime.platforms.matrices import as_float, rows_per_slab
from npu_runtime.platforms.operands import Int8Matrix, Matrix, StaticInput

_INT8 = torch.iinfo(torch.int8)


def quantise(matrix: Tensor) -> Int8Matrix:
    """Each row's largest magnitude becomes 127. Only one slab of rows is ever held as floats."""
    values = torch.empty(matrix.shape, dtype=torch.int8)
    scales = torch.empty(len(matrix), 1)
    slab_rows = rows_per_slab(matrix)
    for first in range(0, len(matrix), slab_rows):
        rows = slice(first, first + slab_rows)
        slab = matrix[rows].to(torch.float32, copy=True)
        peaks = torch.maximum(slab.amax(1, keepdim=True), -slab.amin(1, keepdim=True))
        scales[rows] = peaks.div_(_INT8.max).clamp_(min=torch.finfo(torch.float32).tiny)
        values[rows] = slab.div_(scales[rows]).round_()
    return Int8Matrix(values, scales[:, 0])


def join_outputs(matrices: Sequence[Matrix], dtype: torch.dtype) -> Matrix:
    """Stacks the rows of several matrices into one. The result is int8 only if all of them are."""
    if len(matrices) == 1:
        return matrices[0]
    parts = [matrix for matrix in matrices if isinstance(matrix, Int8Matrix)]
    if len(parts) < len(matrices):
        return torch.cat([as_float(matrix, dtype) for matrix in matrices])
    static_inputs = [part.static_input for part in parts if part.static_input]
    return Int8Matrix(
        torch.cat([part.values for part in parts]),
        torch.cat([part.scales for part in parts]),
        _covering_input(static_inputs) if len(static_inputs) == len(parts) else None,
    )


def _covering_input(static_inputs: Sequence[StaticInput]) -> StaticInput:
    """Fused projections share one input, so it gets the finest scale whose range holds all of theirs."""
    if len(set(static_inputs)) == 1:
        return static_inputs[0]
    low = min((_INT8.min - offset) * scale for scale, offset in static_inputs)
    high = max((_INT8.max - offset) * scale for scale, offset in static_inputs)
    scale = (high - low) / (_INT8.max - _INT8.min)
    return StaticInput(scale, round(_INT8.min - low / scale))
