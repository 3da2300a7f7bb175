"""The format in which a chip holds a quantised matrix. It needs no torch_npu, so `plan` can read it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from npu_runtime.platforms.matrices import as_float
from npu_runtime.platforms.operands import Int4Matrix, Int8Matrix, Matrix, Mxfp4Matrix
from npu_runtime.platforms.quantisers import quantise_int8

VALUES_PER_WORD = 8

_MAX_QUANTISED_WIDTH = 65535
_SMALLEST_GROUP = 32
# The W4A8 kernel works on tiles of this depth and width.
_W4A8_TILE = 64
_MAX_W4A8_COLUMNS = 18432


class WeightFormats(NamedTuple):
    """What a chip's quantised matmuls take."""

    has_int4: bool
    has_w8a16: bool
    # Both sizes of an int8 matrix must be multiples of this.
    int8_width_step: int

    def fit(self, matrix: Matrix, dtype: torch.dtype) -> Matrix:
        """Returns the matrix in the narrowest format that the chip can multiply by."""
        if isinstance(matrix, Tensor):
            return matrix
        is_w8a16 = isinstance(matrix, Int8Matrix) and not matrix.int8_inputs
        if isinstance(matrix, Mxfp4Matrix) or (is_w8a16 and not self.has_w8a16):
            return as_float(matrix, dtype)
        if isinstance(matrix, Int4Matrix) and self.has_int4:
            outputs, columns = matrix.values.shape
            fits = max(_whole_words(outputs), columns) <= _MAX_QUANTISED_WIDTH
            return matrix if fits else as_float(matrix, dtype)
        if any(width % self.int8_width_step or width > _MAX_QUANTISED_WIDTH for width in matrix.shape):
            return as_float(matrix, dtype)
        return quantise_int8(matrix) if isinstance(matrix, Int4Matrix) else matrix


FORMATS_A2_A3 = WeightFormats(has_int4=True, has_w8a16=True, int8_width_step=1)
# Through torch_npu, its W8A16 matmul takes only a weight that it must tile again at every call.
FORMATS_310P = WeightFormats(has_int4=False, has_w8a16=False, int8_width_step=16)


class Groups(NamedTuple):
    per_row: int
    size: int

    @property
    def columns(self) -> int:
        return self.per_row * self.size


def equal_groups(matrix: Int4Matrix) -> Groups:
    """Returns the groups for the grouped matmul, which takes no shorter last group.

    Cutting every group into smaller ones costs a few more scales. Padding the last group costs each step a
    kernel that pads the rows, so it is the second choice.
    """
    columns = matrix.values.shape[1]
    if columns <= matrix.group_size:
        return Groups(1, columns)
    size = math.gcd(columns, matrix.group_size)
    if size < _SMALLEST_GROUP:
        size = matrix.group_size
    return Groups(-(-columns // size), size)


def runs_as_w4a8(expert: Int4Matrix) -> bool:
    """Whether the checkpoint asks for int8 inputs, and the grouped matmul's W4A8 form takes this matrix."""
    outputs, columns = expert.values.shape
    group_size = min(expert.group_size, columns)
    return (
        expert.int8_inputs
        and expert.zero_points is None
        and expert.order is None
        and columns <= _MAX_W4A8_COLUMNS
        and columns % group_size == 0
        and group_size % _W4A8_TILE == 0
        and outputs % _W4A8_TILE == 0
    )


def int4_bytes(matrix: Int4Matrix, is_expert: bool) -> int:
    """Returns the device memory that the layouts of `int4.py` take for this matrix."""
    outputs = _whole_words(len(matrix.values))
    columns = matrix.values.shape[1]
    groups = matrix.scales.shape[1]
    ordered_columns = 0 if matrix.order is None else columns
    if not is_expert:
        # A group has a 16-bit scale, and an offset too unless the matrix is symmetric. The order is int32.
        group_bytes = 2 if matrix.zero_points is None else 4
        return outputs // 2 * columns + outputs * groups * group_bytes + 4 * ordered_columns
    if runs_as_w4a8(matrix):
        # A group has an int64 scale, and an output has a float32 bias.
        return outputs * (columns // 2 + 8 * groups + 4)
    # A group always has a 16-bit scale and an offset. The order is int64.
    equal = equal_groups(matrix)
    return outputs // 2 * equal.columns + 4 * outputs * equal.per_row + 8 * ordered_columns


def _whole_words(outputs: int) -> int:
    return outputs + -outputs % VALUES_PER_WORD
