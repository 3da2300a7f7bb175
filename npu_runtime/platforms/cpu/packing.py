"""Quantises weights, and lays them out in the panels that the kernels read."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from npu_runtime.platforms.cpu.library import (
    COMPACTING_BUILDS,
    ELEMENT_CODES,
    INT4_CODE,
    INT8_CODE,
    ROUNDING_BFLOAT16_CODE,
    Argument,
    KernelError,
    Kernels,
)
from npu_runtime.platforms.cpu.memory import WeightArena
from npu_runtime.platforms.host import map_zeros
from npu_runtime.platforms.matrices import zero_points_of
from npu_runtime.platforms.operands import Int4Matrix, Int8Matrix, Matrix, Mxfp4Matrix, PackedWeight

# As in csrc/elements.h.
LANES = 16
PADDED_OUTPUTS = 4 * LANES
_SMALLEST_GROUP = 32
_LARGEST_GROUP = 128
_CACHE_LINE = 64
_OUTPUT_SCALE_BYTES = 4 * LANES
_INTEGER_LEVELS, _MXFP4_LEVELS, _NORMAL_LEVELS = range(3)
# As in csrc/compact_panel.h.
_RUN_DEPTH = 8
_RUN_WEIGHTS = _RUN_DEPTH * LANES
_COMPACT_HEADER_BYTES = 32
# As in csrc/quantise.cpp.
GROUP_AT_LOAD = 64


@dataclass(frozen=True, kw_only=True)
class RotatedInt8Matrix(Int8Matrix):
    """Each group of 64 columns is rotated, and has scales of its own: `scales` is [out_features, groups]."""

    in_features: int

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self.values), self.in_features))


@dataclass(frozen=True, kw_only=True)
class BalancedInt4Matrix(Int4Matrix):
    """Each column was divided by its input's scale. Its values are codes of the kernels' normal levels."""

    input_scales: Tensor


@dataclass(frozen=True, kw_only=True)
class Panels(PackedWeight):
    """`data` is uint8 [matrices, panels, bytes of a panel], with all scales inside.

    `scales` is a view into `data`. It has the float32 scale of each output, and no scales of groups.
    """

    # As PackedWeight in csrc/kernels.h.
    fields: tuple[Argument, ...]


class _Layout(NamedTuple):
    """What all matrices of a stack have in common, in the order of PackedWeight in csrc/kernels.h."""

    element: int
    out_features: int
    in_features: int
    depth: int
    group_size: int = _SMALLEST_GROUP
    has_group_scales: bool = False
    has_zero_points: bool = False
    is_rotated: bool = False
    levels: int = _INTEGER_LEVELS


class Packer:
    def __init__(self, kernels: Kernels, arena: WeightArena, dtype: torch.dtype, rounds_inputs: bool) -> None:
        self._launch = kernels.launch
        self._arena = arena
        self._dtype = dtype
        rounds = rounds_inputs and dtype == torch.bfloat16
        self._float_code = ROUNDING_BFLOAT16_CODE if rounds else ELEMENT_CODES[dtype]
        self._compacts = dtype == torch.bfloat16 and kernels.instruction_set in COMPACTING_BUILDS

    def quantise(self, matrix: Tensor, bits: int) -> Matrix:
        if matrix.dtype not in (torch.float16, torch.bfloat16):
            matrix = matrix.float()
        outputs, inputs = matrix.shape
        columns = round_up(inputs, GROUP_AT_LOAD)
        values = torch.empty(outputs, columns, dtype=torch.uint8)
        scales = torch.empty(outputs, columns // GROUP_AT_LOAD)
        source = (matrix.contiguous(), ELEMENT_CODES[matrix.dtype], outputs, inputs)
        if bits == 8:
            self._launch("quantise", values, scales, None, *source)
            return RotatedInt8Matrix(values.view(torch.int8), scales, in_features=inputs)
        input_scales = torch.empty(columns)
        self._launch("quantise", values, scales, input_scales, *source)
        return BalancedInt4Matrix(values, scales, None, GROUP_AT_LOAD, inputs, input_scales=input_scales)

    def pack(self, matrices: Iterable[Matrix], count: int) -> Panels:
        """Packs each matrix as it comes, so that a stack is never held twice."""
        later = iter(matrices)
        first = next(later)
        layout = self._layout_of(first)
        checked = (self._checked(matrix, index, layout) for index, matrix in enumerate(chain([first], later)))
        if isinstance(first, Tensor):
            return self._pack_floats(cast(Iterable[Tensor], checked), count, layout)
        return self._pack_quantised(cast(Iterable[Int8Matrix | Int4Matrix], checked), count, layout)

    def _checked(self, matrix: Matrix, index: int, layout: _Layout) -> Matrix:
        own = self._layout_of(matrix)
        # A stack that has zero points can hold a symmetric matrix too.
        if layout not in (own, own._replace(has_zero_points=True)):
            raise KernelError(f"matrix {index} of a stack has the format {own}, and the first {layout}")
        return matrix

    def _allocate(self, count: int, layout: _Layout, panel_bytes: int) -> Tensor:
        return self._arena.zeros((count, _panel_count(layout), panel_bytes), torch.uint8)

    def _pack_floats(self, matrices: Iterable[Tensor], count: int, layout: _Layout) -> Panels:
        raw_highs = None
        raw_runs = None
        if self._compacts:
            data = self._allocate(count, layout, _compact_panel_bytes(layout))
            # Only the few runs that are written take memory.
            raw_highs = map_zeros(count * _panel_count(layout) * layout.depth * LANES)
            raw_runs = torch.zeros((), dtype=torch.int64)
        else:
            data = self._allocate(count, layout, layout.depth * LANES * self._dtype.itemsize)
        for index, matrix in enumerate(matrices):
            plain = matrix.to(self._dtype).contiguous()
            self._launch("pack", data[index], raw_highs, raw_runs, plain, layout.element, *plain.shape)
        if raw_highs is not None and raw_runs is not None:
            # One run at least, since the kernels tell the layout by this address.
            raw_highs = self._place([raw_highs[: max(int(raw_runs), 1) * _RUN_WEIGHTS]])
        fields = (data, None, None, raw_highs, *layout)
        return Panels(data, layout.out_features, layout.in_features, fields=fields)

    def _pack_quantised(
        self, matrices: Iterable[Int8Matrix | Int4Matrix], count: int, layout: _Layout
    ) -> Panels:
        data = self._allocate(count, layout, _integer_panel_bytes(layout))
        orders = {}
        input_scales = []
        for index, matrix in enumerate(matrices):
            order = None
            if isinstance(matrix, Int4Matrix) and matrix.order is not None:
                order = F.pad(
                    matrix.order.int(), (0, layout.depth - len(matrix.order)), value=layout.in_features
                )
                orders[index] = order
            if isinstance(matrix, BalancedInt4Matrix):
                input_scales.append(matrix.input_scales)
            self._pack_integers(matrix, data[index], order, layout)
        plain_order = torch.arange(layout.depth, dtype=torch.int32).clamp_(max=layout.in_features)
        all_orders = [orders.get(index, plain_order) for index in range(count)] if orders else []
        fields = (data, self._place(all_orders), self._place(input_scales), None, *layout)
        scales = data[..., :_OUTPUT_SCALE_BYTES].view(torch.float32)
        return Panels(data, layout.out_features, layout.in_features, scales, fields=fields)

    def _layout_of(self, matrix: Matrix) -> _Layout:
        outputs, inputs = matrix.shape
        if isinstance(matrix, Tensor):
            return _Layout(self._float_code, outputs, inputs, round_up(inputs, _SMALLEST_GROUP))
        depth = round_up(matrix.values.shape[1], _SMALLEST_GROUP)
        if isinstance(matrix, RotatedInt8Matrix):
            return _Layout(
                INT8_CODE, outputs, inputs, depth, GROUP_AT_LOAD, has_group_scales=True, is_rotated=True
            )
        if isinstance(matrix, Int8Matrix):
            return _Layout(INT8_CODE, outputs, inputs, depth)
        return _int4_layout(matrix)

    def _pack_integers(
        self, matrix: Int8Matrix | Int4Matrix, panels: Tensor, order: Tensor | None, layout: _Layout
    ) -> None:
        columns = matrix.values.shape[1]
        zero_points = None
        if isinstance(matrix, Int4Matrix):
            group_size = matrix.group_size
            zero_points = zero_points_of(matrix).contiguous() if layout.has_zero_points else None
        else:
            group_size = layout.group_size if layout.has_group_scales else columns
        scales = matrix.scales.float().contiguous()
        if isinstance(matrix, Mxfp4Matrix):
            # The kernels' levels are whole numbers, twice the 4-bit floats.
            scales = scales / 2
        if scales.numel() != layout.out_features * math.ceil(columns / group_size):
            raise KernelError(f"{list(scales.shape)} scales do not fit groups of {group_size} in {columns}")
        given = (matrix.values.contiguous(), scales, zero_points, columns, group_size, panels.shape[1])
        self._launch("pack_integers", *given, panels, order, None, None, *layout)

    def _place(self, rows: list[Tensor]) -> Tensor | None:
        if not rows:
            return None
        return torch.stack(rows, out=self._arena.zeros((len(rows), len(rows[0])), rows[0].dtype))


def int4_bytes(matrix: Int4Matrix) -> int:
    """The memory that the matrix takes once it is packed."""
    layout = _int4_layout(matrix)
    return _panel_count(layout) * _integer_panel_bytes(layout)


def _int4_layout(matrix: Int4Matrix) -> _Layout:
    outputs, inputs = matrix.shape
    depth = round_up(matrix.values.shape[1], _SMALLEST_GROUP)
    # The kernels round inputs in the weights' groups, of at most 128. A larger group is therefore cut into
    # parts, and each part repeats the group's scale.
    whole_rows = matrix.group_size >= depth
    group_size = _LARGEST_GROUP if whole_rows else math.gcd(matrix.group_size, _LARGEST_GROUP)
    asymmetric = matrix.zero_points is not None
    levels = {Mxfp4Matrix: _MXFP4_LEVELS, BalancedInt4Matrix: _NORMAL_LEVELS}.get(
        type(matrix), _INTEGER_LEVELS
    )
    return _Layout(
        INT4_CODE,
        outputs,
        inputs,
        depth,
        group_size,
        has_group_scales=True,
        has_zero_points=asymmetric,
        levels=levels,
    )


def _panel_count(layout: _Layout) -> int:
    return round_up(layout.out_features, PADDED_OUTPUTS) // LANES


def _compact_panel_bytes(layout: _Layout) -> int:
    """As CompactPanel in csrc/compact_panel.h."""
    runs = layout.depth // _RUN_DEPTH
    return round_up(_COMPACT_HEADER_BYTES + runs, _CACHE_LINE) + runs * _RUN_WEIGHTS * 3 // 2


def _integer_panel_bytes(layout: _Layout) -> int:
    """As IntegerPanel in csrc/integer_panel.h."""
    weights = layout.depth * LANES
    groups = math.ceil(layout.depth / layout.group_size)
    group_bytes = LANES * (2 * layout.has_group_scales + layout.has_zero_points)
    scale_bytes = round_up(_OUTPUT_SCALE_BYTES + groups * group_bytes, _CACHE_LINE)
    return scale_bytes + (weights // 2 if layout.element == INT4_CODE else weights)


def round_up(value: int, unit: int) -> int:
    return value + -value % unit
