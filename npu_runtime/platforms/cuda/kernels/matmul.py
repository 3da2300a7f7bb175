"""Matmuls of experts, and of int8 and 4-bit weights, which are widened in registers. Inputs stay floats.

A tile is [outputs, rows], so that a few rows waste little of the tensor cores.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from npu_runtime.platforms.cuda.kernels.launches import LEAST_TILE, Chip
from npu_runtime.platforms.matrices import MXFP4_OVER_FLOAT16
from npu_runtime.platforms.operands import PackedWeight
from npu_runtime.platforms.pytorch.int4 import Int4Stack

_MXFP4_OVER_FLOAT16 = tl.constexpr(MXFP4_OVER_FLOAT16)


class RowGroups(NamedTuple):
    """Rows of the output that share a matrix of the stack."""

    matrices: Tensor  # [groups]
    counts: Tensor  # [groups]
    members: Tensor  # [groups, most rows]
    usual_count: int  # the host's estimate of a large count, which sets the tiles and the grid


@triton.jit
def _add_int4_product(
    sums: tl.tensor,
    codes: tl.tensor,
    input_rows: tl.tensor,
    is_row: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    is_output: tl.tensor,
    order: tl.tensor,
    first_column: tl.tensor,
    group_size: tl.constexpr,
    is_mxfp4: tl.constexpr,
) -> tl.tensor:
    """The codes' columns lie in one group, whose scale is applied to their sum."""
    column = first_column + tl.arange(0, codes.shape[1])
    if order is not None:
        column = tl.load(order + column)
    inputs = tl.load(input_rows[None, :] + column[:, None], is_row[None, :], 0)
    group = first_column // group_size
    if is_mxfp4:
        bits = codes.to(tl.uint16)
        levels = ((bits & 7) << 9 | (bits & 8) << 12).to(tl.float16, bitcast=True) * _MXFP4_OVER_FLOAT16
        steps = levels.to(inputs.dtype)
    else:
        zero_point = tl.load(zero_points + group, is_output, 0).to(tl.int8)
        steps = (codes.to(tl.int8) - zero_point[:, None]).to(inputs.dtype)
    scale = tl.load(scales + group, is_output, 0)
    return sums + tl.dot(steps, inputs, input_precision="ieee") * scale[:, None]


@triton.jit(do_not_specialize=["rows", "matrices", "counts", "members"])
def _multiply(
    x: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    order: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    matrices: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    rows: tl.tensor,
    x_stride: tl.tensor,
    output_stride: tl.tensor,
    column_stride: tl.tensor,
    outputs: tl.tensor,
    columns: tl.tensor,
    copies: tl.constexpr,
    group_size: tl.constexpr,
    is_mxfp4: tl.constexpr,
    row_tile: tl.constexpr,
    output_tile: tl.constexpr,
    column_tile: tl.constexpr,
) -> None:
    """`columns` counts the stored elements of an output, each of which may hold two 4-bit weights."""
    count = rows
    output = tl.program_id(1) * output_tile + tl.arange(0, output_tile)
    is_output = output < outputs
    stacked_output = output
    if members is not None:
        count = tl.load(counts + tl.program_id(2))
        matrix = tl.load(matrices + tl.program_id(2)).to(tl.int64)
        weights += matrix * outputs * columns
        stacked_output = matrix * outputs + output
        if order is not None:
            order += matrix * 2 * columns
    weight_rows = weights + output.to(tl.int64)[:, None] * output_stride
    for first_row in range(tl.program_id(0) * row_tile, count, tl.num_programs(0) * row_tile):
        row = first_row + tl.arange(0, row_tile)
        is_row = row < count
        if members is not None:
            row = tl.load(members + tl.program_id(2) * rows + row, is_row, 0)
        input_rows = x + (row // copies).to(tl.int64) * x_stride
        sums = tl.zeros([output_tile, row_tile], tl.float32)
        for first_column in range(0, columns, column_tile):
            column = first_column + tl.arange(0, column_tile)
            is_column = column < columns
            stored = tl.load(
                weight_rows + column[None, :] * column_stride, is_output[:, None] & is_column[None, :], 0
            )
            if group_size:
                first_group = stacked_output * tl.cdiv(2 * columns, group_size)
                for half in tl.static_range(2):
                    sums = _add_int4_product(
                        sums,
                        stored >> 4 * half & 15,
                        input_rows,
                        is_row,
                        scales + first_group,
                        zero_points + first_group,
                        is_output,
                        order,
                        tl.multiple_of(half * columns + first_column, column_tile),
                        group_size,
                        is_mxfp4,
                    )
            else:
                inputs = tl.load(
                    input_rows[None, :] + column[:, None], is_row[None, :] & is_column[:, None], 0
                )
                sums = tl.dot(stored.to(inputs.dtype), inputs, sums, input_precision="ieee")
        if scales is not None and not group_size:
            sums *= tl.load(scales + stacked_output, is_output, 0)[:, None]
        if bias is not None:
            sums += tl.load(bias + stacked_output, is_output, 0).to(tl.float32)[:, None]
        places = out + row.to(tl.int64)[None, :] * outputs + output[:, None]
        tl.store(places, sums, is_output[:, None] & is_row[None, :])


class _Tiles(NamedTuple):
    rows: int
    outputs: int
    columns: int
    warps: int
    stages: int


def can_multiply(weight: PackedWeight) -> bool:
    """Both halves of a 4-bit row must be whole tiles."""
    return not isinstance(weight, Int4Stack) or weight.columns % (2 * LEAST_TILE) == 0


def _fastest_tiles(weight: PackedWeight, rows: int, is_transposed: bool, is_wide: bool) -> _Tiles:
    """These sizes come from a sweep on an H100, with inputs of 16 bits."""
    is_int4 = isinstance(weight, Int4Stack)
    if rows > 512 and not (is_transposed or is_int4):
        return _Tiles(256, 128, 64, warps=8, stages=4)
    if rows > 64:
        return _Tiles(128, 64 if is_int4 else 128, 64, warps=4, stages=3)
    if is_transposed:
        return _Tiles(16 if rows <= 16 else 64, 128, 64, warps=4, stages=4)
    if rows > 16:
        return _Tiles(64, 64, 64 if is_int4 else 128, warps=4, stages=4)
    return _Tiles(16, 32 if is_wide else 16, 128 if is_int4 else 256, warps=2, stages=3)


def _choose_tiles(
    chip: Chip, x: Tensor, weight: PackedWeight, rows: int, num_groups: int, is_transposed: bool
) -> _Tiles:
    is_int4 = isinstance(weight, Int4Stack)
    # A matrix is wide if its tiles of 64 outputs fill the chip.
    is_wide = weight.out_features * num_groups >= 64 * chip.processors
    tiles = _fastest_tiles(weight, rows, is_transposed, is_wide)
    if x.dtype == torch.float32:
        # These products run without tensor cores, and hold their operands in registers.
        tiles = _Tiles(16, 32, 32, warps=4, stages=4)
    columns = tiles.columns
    if isinstance(weight, Int4Stack):
        columns = math.gcd(columns, weight.group_size, weight.columns // 2)
    input_bytes = tiles.rows * x.element_size() * (2 if is_int4 else 1)
    stage_bytes = columns * (tiles.outputs * weight.data.element_size() + input_bytes)
    stages = chip.stages(stage_bytes, columns * tiles.outputs * x.element_size(), tiles.stages)
    return tiles._replace(columns=columns, stages=stages)


def multiply(
    chip: Chip,
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None,
    groups: RowGroups | None = None,
    copies: int = 1,
) -> Tensor:
    """Row r of the result comes from row r // `copies` of `x`. A row that is in no group is not written."""
    out = x.new_empty((len(x) * copies, weight.out_features))
    int4 = weight if isinstance(weight, Int4Stack) else None
    # Only a stack of experts in 8 or 16 bits is stored transposed.
    is_transposed = groups is not None and int4 is None
    stored = weight.data.mT if is_transposed else weight.data
    usual_rows = groups.usual_count if groups else len(x)
    num_groups = len(groups.counts) if groups else 1
    tiles = _choose_tiles(chip, x, weight, usual_rows, num_groups, is_transposed)
    grid = (triton.cdiv(usual_rows, tiles.rows), triton.cdiv(weight.out_features, tiles.outputs), num_groups)
    _multiply[grid](
        x,
        stored,
        weight.scales,
        int4 and int4.zero_points,
        int4 and int4.order,
        bias,
        out,
        *(groups[:3] if groups else (None, None, None)),
        groups.members.shape[1] if groups else len(x),
        x.stride(0),
        *stored.stride()[-2:],
        *stored.shape[-2:],
        copies,
        int4.group_size if int4 else 0,
        bool(int4 and int4.is_mxfp4),
        tiles.rows,
        tiles.outputs,
        tiles.columns,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    return out
