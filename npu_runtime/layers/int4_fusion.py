"""Fuses and stacks 4-bit matrices whose groups differ. No weight changes its value."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F  # noqa: N812

from npu_runtime.platforms.matrices import SYMMETRIC_ZERO_POINT, order_of, zero_points_of
from npu_runtime.platforms.operands import Int4Matrix


def have_same_order(first: Int4Matrix, second: Int4Matrix) -> bool:
    if first.order is None or second.order is None:
        return first.order is second.order
    return first.order.equal(second.order)


def join_int4(matrices: Sequence[Int4Matrix]) -> Int4Matrix:
    """Stacks their rows. If their orders differ, each keeps its own columns, and is blank in the others'."""
    parts = _with_common_groups(matrices)
    order = parts[0].order
    if not all(have_same_order(parts[0], part) for part in parts):
        order = torch.cat([order_of(_with_blank_groups(part, 0, 0)) for part in parts])
        counts = [part.scales.shape[1] for part in parts]
        parts = [
            _with_blank_groups(part, before=sum(counts[:index]), after=sum(counts[index + 1 :]))
            for index, part in enumerate(parts)
        ]
    has_zero_points = parts[0].zero_points is not None
    return replace(
        parts[0],
        values=torch.cat([part.values for part in parts]),
        scales=torch.cat([part.scales for part in parts]),
        zero_points=torch.cat([zero_points_of(part) for part in parts]) if has_zero_points else None,
        order=order,
    )


def align_stack(matrices: Sequence[Int4Matrix]) -> list[Int4Matrix]:
    """Gives them one group size and equally many columns. Zero points and orders go to all or to none."""
    parts = _with_common_groups(matrices)
    if all(part.order is None for part in parts):
        return parts
    groups = max(part.scales.shape[1] for part in parts)
    return [_with_blank_groups(part, before=0, after=groups - part.scales.shape[1]) for part in parts]


def _with_common_groups(matrices: Sequence[Int4Matrix]) -> list[Int4Matrix]:
    size = math.gcd(*(matrix.group_size for matrix in matrices))
    has_zero_points = any(matrix.zero_points is not None for matrix in matrices)
    int8_inputs = all(matrix.int8_inputs for matrix in matrices)
    parts = []
    for matrix in matrices:
        scales = matrix.scales
        zero_points = zero_points_of(matrix) if has_zero_points else None
        if matrix.group_size != size:
            groups = torch.arange(0, matrix.values.shape[1], size) // matrix.group_size
            scales = scales[:, groups]
            zero_points = None if zero_points is None else zero_points[:, groups]
        parts.append(
            replace(matrix, scales=scales, zero_points=zero_points, group_size=size, int8_inputs=int8_inputs)
        )
    return parts


def _with_blank_groups(matrix: Int4Matrix, before: int, after: int) -> Int4Matrix:
    """Fills up the last group, and adds groups whose weights are all zero. The result has an order."""
    size = matrix.group_size
    missing = -matrix.values.shape[1] % size
    values = matrix.values
    if missing:
        values = torch.cat([values, zero_points_of(matrix)[:, -1:].expand(-1, missing)], dim=1)
    zero_points = matrix.zero_points
    if zero_points is not None:
        zero_points = F.pad(zero_points, (before, after), value=SYMMETRIC_ZERO_POINT)
    order = order_of(matrix)
    return replace(
        matrix,
        values=F.pad(values, (before * size, after * size), value=SYMMETRIC_ZERO_POINT),
        scales=F.pad(matrix.scales, (before, after)),
        zero_points=zero_points,
        order=F.pad(order, (before * size, missing + after * size), value=int(order[-1])),
    )
