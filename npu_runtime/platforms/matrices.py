"""Conversions of weight matrices that both the loader and the platforms need."""

from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from npu_runtime.platforms.operands import Int4Matrix, Int8Matrix, Matrix, Mxfp4Matrix

# A float32 copy of a slab of this size stays in the processor's cache between the passes over it.
_SLAB_ELEMENTS = 1 << 18
SYMMETRIC_ZERO_POINT = 8
# The exponents of float16 and of MXFP4 have the biases 15 and 1.
MXFP4_OVER_FLOAT16 = 2.0**14


def dequantise(values: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Multiplies int8 values by scales that broadcast over them. Values without scales are floats already."""
    return values if scales is None else (values.float() * scales).to(dtype)


def dequantise_int4(
    values: Tensor,
    scales: Tensor,
    zero_points: Tensor,
    group_size: int,
    order: Tensor | None,
    in_features: int,
) -> Tensor:
    """Returns float32 [..., out_features, in_features], from the fields of one Int4Matrix or a stack."""
    columns = values.shape[-1]
    padded = F.pad(values.float(), (0, -columns % group_size))
    grouped = padded.unflatten(-1, (-1, group_size))
    steps: Tensor = grouped - zero_points[..., None].float()
    weights = (steps * scales[..., None]).flatten(-2)[..., :columns]
    if order is None:
        return weights
    # A column that only pads its group adds zero to the input that it names.
    inputs = order.long()[..., None, :].expand_as(weights)
    return weights.new_zeros(*weights.shape[:-1], in_features).scatter_add(-1, inputs, weights)


def decode_mxfp4(codes: Tensor) -> Tensor:
    """Turns floats that hold the codes 0 to 15 into MXFP4_VALUES. Arithmetic is faster than a lookup."""
    negative = (codes * (1 / 8)).floor()
    steps = codes - 8 * negative
    # The values rise by 0.5 up to the code 4, then by 1, and then by 2.
    magnitudes = (steps + (steps - 4).clamp(min=0)) * 0.5 + (steps - 6).clamp(min=0)
    return magnitudes * (1 - 2 * negative)


def zero_points_of(matrix: Int4Matrix) -> Tensor:
    """Returns the zero points, also of a symmetric matrix, which stores none."""
    if matrix.zero_points is not None:
        return matrix.zero_points
    zero_point = 0 if isinstance(matrix, Mxfp4Matrix) else SYMMETRIC_ZERO_POINT
    return torch.full_like(matrix.scales, zero_point, dtype=torch.uint8)


def order_of(matrix: Int4Matrix) -> Tensor:
    """Returns the input that each column multiplies, also if the columns are in the inputs' order."""
    if matrix.order is not None:
        return matrix.order
    return torch.arange(matrix.in_features, dtype=torch.int32)


def as_float(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    """Dequantises a matrix to `dtype`. A float matrix is returned as it is."""
    if isinstance(matrix, Tensor):
        return matrix
    if isinstance(matrix, Int8Matrix):
        return dequantise(matrix.values, matrix.scales[:, None], dtype)
    floats = matrix.values.new_empty(matrix.shape, dtype=dtype)
    if isinstance(matrix, Mxfp4Matrix):
        for rows in row_slabs(floats):
            floats[rows] = _widen_mxfp4(matrix.values[rows], matrix.scales[rows], matrix.group_size)
        return floats
    zero_points = zero_points_of(matrix)
    for rows in row_slabs(floats):
        floats[rows] = dequantise_int4(
            matrix.values[rows],
            matrix.scales[rows],
            zero_points[rows],
            matrix.group_size,
            matrix.order,
            matrix.in_features,
        )
    return floats


def _widen_mxfp4(codes: Tensor, scales: Tensor, group_size: int) -> Tensor:
    """On the host, moving a code's bits into a float16 takes far fewer passes than `decode_mxfp4` does."""
    columns = codes.shape[1]
    bits = F.pad(codes, (0, -columns % group_size)).short().bitwise_left_shift_(12).bitwise_right_shift_(3)
    # The right shift has spread the sign over the first three bits of the exponent.
    values = bits.bitwise_and_(~0x7000).view(torch.float16).float().mul_(MXFP4_OVER_FLOAT16)
    widened: Tensor = values.unflatten(1, (-1, group_size)).mul_(scales[..., None])
    return widened.flatten(1)[:, :columns]


def take_rows(matrix: Matrix, rows: slice | Tensor) -> Matrix:
    if isinstance(matrix, Tensor):
        return matrix[rows]
    taken = replace(matrix, values=matrix.values[rows], scales=matrix.scales[rows])
    if isinstance(taken, Int4Matrix) and taken.zero_points is not None:
        return replace(taken, zero_points=taken.zero_points[rows])
    return taken


def hadamard_matrix(head_size: int) -> Tensor:
    """Returns a Hadamard matrix of ones and minus ones, which mixes the features of an attention head.

    Its size is the largest power of two that divides the head size.
    """
    size = head_size & -head_size
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix


def row_sums(values: Tensor) -> Tensor:
    """Sums each row of int8 values. It works in slabs, since torch first copies its input to a wider type."""
    return torch.cat([slab.sum(1, dtype=torch.int32) for slab in values.split(rows_per_slab(values))])


def rows_per_slab(matrix: Tensor) -> int:
    return max(_SLAB_ELEMENTS // max(matrix.shape[1], 1), 1)


def row_slabs(matrix: Tensor) -> Iterator[slice]:
    """Cuts the rows into slabs. A matrix on the meta device has no values to work on, so it has no slabs."""
    if not matrix.is_meta:
        step = rows_per_slab(matrix)
        yield from (slice(first, first + step) for first in range(0, len(matrix), step))
