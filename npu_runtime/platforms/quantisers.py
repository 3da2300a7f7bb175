"""Quantises float matrices at load, in plain PyTorch. Only one slab of rows is ever held as float32."""

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from npu_runtime.platforms.matrices import as_float, row_slabs, take_rows
from npu_runtime.platforms.operands import Int4Matrix, Int8Matrix

INT4_GROUP_SIZE = 64
_LARGEST_INT4 = 15
_LARGEST_INT8 = 127
# The shares of a group's range that the 16 levels may span. A narrower range clips a few weights, and rounds
# all others more finely.
_RANGE_SHARES = (1.0, 0.96, 0.92, 0.88, 0.84)
_SMALLEST_FLOAT16 = 2.0**-24


def quantise_int8(matrix: Tensor | Int4Matrix) -> Int8Matrix:
    """Each row's largest magnitude becomes 127. A 4-bit matrix is requantised."""
    device = matrix.device if isinstance(matrix, Tensor) else matrix.values.device
    values = torch.empty(matrix.shape, dtype=torch.int8, device=device)
    scales = torch.empty(len(values), 1, device=device)
    for rows in row_slabs(values):
        slab = as_float(take_rows(matrix, rows), torch.float32).to(torch.float32, copy=True)
        peaks = torch.maximum(slab.amax(1, keepdim=True), -slab.amin(1, keepdim=True))
        scales[rows] = peaks.div_(_LARGEST_INT8).clamp_(min=torch.finfo(torch.float32).tiny)
        values[rows] = slab.div_(scales[rows]).round_()
    return Int8Matrix(values, scales[:, 0])


def quantise_int4(matrix: Tensor) -> Int4Matrix:
    """Each group of 64 weights gets an integer zero point, and a scale that float16 holds exactly."""
    outputs, inputs = matrix.shape
    groups = -(-inputs // INT4_GROUP_SIZE)
    values = matrix.new_empty((outputs, inputs), dtype=torch.uint8)
    scales = matrix.new_empty((outputs, groups), dtype=torch.float32)
    zero_points = matrix.new_empty((outputs, groups), dtype=torch.uint8)
    for rows in row_slabs(matrix):
        # Zero is always one of the levels, so padding with zeros changes no group's result.
        padded = F.pad(matrix[rows].float(), (0, groups * INT4_GROUP_SIZE - inputs))
        grouped = padded.unflatten(1, (groups, INT4_GROUP_SIZE))
        scale, zero_point = _best_levels(grouped)
        values[rows] = _nearest_levels(grouped, scale, zero_point).flatten(1)[:, :inputs]
        scales[rows] = scale[..., 0]
        zero_points[rows] = zero_point[..., 0]
    return Int4Matrix(values, scales, zero_points, INT4_GROUP_SIZE, inputs)


def _best_levels(grouped: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each group's scale and zero point, from the clipping range with the least squared error."""
    low = grouped.amin(-1, keepdim=True).clamp_(max=0)
    high = grouped.amax(-1, keepdim=True).clamp_(min=0)
    width = (high - low).clamp_(min=_SMALLEST_FLOAT16)
    zero_point = (-low / width * _LARGEST_INT4).round_()
    candidates = torch.stack([width * (share / _LARGEST_INT4) for share in _RANGE_SHARES])
    candidates = candidates.clamp_(_SMALLEST_FLOAT16, torch.finfo(torch.float16).max).half().float()
    errors = []
    for scale in candidates:
        restored = _nearest_levels(grouped, scale, zero_point).sub_(zero_point).mul_(scale)
        errors.append(restored.sub_(grouped).square_().sum(-1, keepdim=True))
    best = torch.stack(errors).min(0, keepdim=True).indices
    return candidates.gather(0, best)[0], zero_point


def _nearest_levels(grouped: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    return (grouped / scale).round_().add_(zero_point).clamp_(0, _LARGEST_INT4)
