"""The projections of a checkpoint with 4-bit weights. Others of its projections may be int8."""

from collections.abc import Sequence

import torch
from torch import Tensor

from npu_runtime.checkpoint.int4_groups import group_columns
from npu_runtime.checkpoint.int4_layouts import Projection
from npu_runtime.checkpoint.int8_tensors import Int8Tensors
from npu_runtime.checkpoint.integer_scheme import IntegerScheme
from npu_runtime.checkpoint.nibbles import span
from npu_runtime.checkpoint.stored_tensors import StoredTensors
from npu_runtime.errors import ConfigError
from npu_runtime.layers.weights import Part, take, whole_part
from npu_runtime.platforms.matrices import SYMMETRIC_ZERO_POINT, as_float
from npu_runtime.platforms.operands import Int4Matrix, Int8Matrix


class Int4Tensors(Int8Tensors):
    def __init__(self, files: StoredTensors, scheme: IntegerScheme) -> None:
        super().__init__(files, scheme)
        first, *others = (stored for stored in scheme.formats if stored.bits == 4)
        # Each matrix may have an order of its own, and a symmetric one drops zero points that are all 8.
        telling = ("g_idx", "qzeros", "weight_zero_point") if first.symmetric else ("g_idx",)
        self.groups_may_differ = bool(others) or any(name.endswith(telling) for name in files.names)

    def has(self, name: str) -> bool:
        return super().has(name) or self._is_packed(name)

    def bits(self, name: str) -> int | None:
        if self._is_packed(name):
            return 4
        if not super().bits(name):
            return None
        return self._scheme.format_of_quantised(name.removesuffix(".weight")).bits

    def read(self, name: str, shape: tuple[int, ...], part: Part) -> Tensor:
        if self.bits(name) != 4:
            return super().read(name, shape, part)
        if len(shape) == 2:
            return as_float(self._read_int4(name, shape, part), torch.float32)
        indices = part[0] if part else range(shape[0])
        matrices = [self._read_int4(name, shape, ([index], *part[1:])) for index in indices]
        return torch.stack([as_float(matrix, torch.float32) for matrix in matrices])

    def read_quantised(self, name: str, shape: tuple[int, ...], part: Part) -> Int8Matrix | Int4Matrix:
        if self.bits(name) != 4:
            return super().read_quantised(name, shape, part)
        return self._read_int4(name, shape, part)

    def inputs_by_group(self, name: str, shape: tuple[int, ...], part: Part) -> Sequence[int]:
        groups = self._projection(name, shape, part).groups_of_inputs()
        if groups is None or (groups.diff() >= 0).all():
            return range(shape[-1])
        return groups.argsort(stable=True).tolist()

    def _is_packed(self, name: str) -> bool:
        has = self._files.has
        return has(f"{name}_packed") or has(f"{name.removesuffix('.weight')}.qweight")

    def _projection(self, name: str, shape: tuple[int, ...], part: Part) -> Projection:
        *stack, rows, inputs = whole_part(part, shape)
        index = stack[0][0] if stack else None
        return Projection(self._files, self._scheme, name, shape, index, span(rows), span(inputs))

    def _read_int4(self, name: str, shape: tuple[int, ...], part: Part) -> Int4Matrix:
        """Unpacks only the part. A part of a stack takes one matrix."""
        projection = self._projection(name, shape, part)
        stored = projection.read()
        rows, inputs = whole_part(part, shape)[-2:]
        groups = projection.groups_of_inputs()
        if groups is None:
            groups = torch.arange(shape[-1]) // stored.group_size
        grouping = group_columns(take(groups, (inputs,)), stored.group_size)

        scales = _take_columns(take(stored.scales, (rows,)).float(), grouping.stored_groups)
        if not scales.isfinite().all():
            raise ConfigError(f"the scales of {projection.module} are not all finite, so its file is damaged")
        zero_points = None
        if stored.zero_points:
            all_groups = range(stored.scales.shape[1])
            zero_points = _take_columns(stored.zero_points.unpack(rows, all_groups), grouping.stored_groups)
            if projection.format.symmetric and (zero_points == SYMMETRIC_ZERO_POINT).all():
                zero_points = None

        unpacked = span(inputs)
        values = stored.values.unpack(rows, unpacked)
        if grouping.order is not None or not isinstance(inputs, range):
            columns = torch.tensor(inputs) - unpacked.start
            values = _take_columns(values, columns if grouping.order is None else columns[grouping.order])
        if grouping.padding is not None:
            values[:, grouping.padding] = (
                SYMMETRIC_ZERO_POINT
                if zero_points is None
                else _take_columns(zero_points, grouping.padding // grouping.size)
            )
        return Int4Matrix(
            values.contiguous(),
            scales,
            zero_points,
            grouping.size,
            len(inputs),
            None if grouping.order is None else grouping.order.int(),
            projection.format.int8_inputs,
        )


def _take_columns(matrix: Tensor, columns: Tensor) -> Tensor:
    # For bytes, `gather` is several times as fast as `index_select` along the last dimension.
    return matrix.gather(1, columns.expand(len(matrix), -1))
