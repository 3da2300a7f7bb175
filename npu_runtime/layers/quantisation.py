"""Fuses weight matrices at load, in whichever format they are stored."""

from collections.abc import Sequence

import torch

from npu_runtime.layers.int4_fusion import have_same_order, join_int4
from npu_runtime.platforms.matrices import as_float
from npu_runtime.platforms.operands import Int4Matrix, Int8Matrix, Matrix, StaticInput

_INT8 = torch.iinfo(torch.int8)


def fuse_well(first: Matrix, second: Matrix) -> bool:
    """Whether one matmul can do the work of both without any 4-bit weight taking more memory."""
    if isinstance(first, Int4Matrix) and isinstance(second, Int4Matrix):
        return have_same_order(first, second)
    return not (isinstance(first, Int4Matrix) or isinstance(second, Int4Matrix))


def join_outputs(matrices: Sequence[Matrix], dtype: torch.dtype) -> Matrix:
    """Stacks the rows of several matrices into one. The result is in floats unless all have the same bits."""
    if len(matrices) == 1:
        return matrices[0]
    int4_parts = [matrix for matrix in matrices if isinstance(matrix, Int4Matrix)]
    if len(int4_parts) == len(matrices):
        return join_int4(int4_parts)
    parts = [matrix for matrix in matrices if isinstance(matrix, Int8Matrix)]
    if len(parts) < len(matrices):
        return torch.cat([as_float(matrix, dtype) for matrix in matrices])
    static_inputs = [part.static_input for part in parts if part.static_input]
    return Int8Matrix(
        torch.cat([part.values for part in parts]),
        torch.cat([part.scales for part in parts]),
        _covering_input(static_inputs) if len(static_inputs) == len(parts) else None,
        int8_inputs=all(part.int8_inputs for part in parts),
    )


def _covering_input(static_inputs: Sequence[StaticInput]) -> StaticInput:
    """Fused projections share one input, so it gets the finest scale whose range holds all of theirs."""
    if len(set(static_inputs)) == 1:
        return static_inputs[0]
    low = min((_INT8.min - offset) * scale for scale, offset in static_inputs)
    high = max((_INT8.max - offset) * scale for scale, offset in static_inputs)
    scale = (high - low) / (_INT8.max - _INT8.min)
    return StaticInput(scale, round(_INT8.min - low / scale))
