"""4-bit weights on the A2 and A3: their layouts, and the calls that multiply by them.

Every layout holds int32 [columns, out_features / 8], with eight signed values of neighbouring outputs in a
word. The calls compute (value + offset) * scale, so an offset is 8 minus the zero point.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F  # noqa: N812
import torch_npu
from torch import Tensor

from npu_runtime.platforms.ascend import weight_formats
from npu_runtime.platforms.ascend.operators import (
    BY_ROWS,
    COUNTS,
    ONE_OUTPUT,
    expert_of_each_row,
    place_matmul_bias,
    running_totals,
    stack_of,
    to_nz,
    weight_only_grouped_matmul,
)
from npu_runtime.platforms.ascend.weight_formats import VALUES_PER_WORD
from npu_runtime.platforms.linear import Linear
from npu_runtime.platforms.matrices import SYMMETRIC_ZERO_POINT, order_of, zero_points_of
from npu_runtime.platforms.operands import Int4Matrix, PackedWeight
from npu_runtime.platforms.operators import Operators
from npu_runtime.platforms.pytorch.operators import TorchOperators

DENSE_MATMUL = "npu_weight_quant_batchmatmul"

# Flipping the top bit of each half of a byte turns values from 0 to 15 into signed ones from -8 to 7.
_SIGN_BITS = 0x88
# The W4A8 kernel ignores this many of the last bits of a float32 scale.
_IGNORED_SCALE_BITS = 13
# The W4A8 kernel subtracts this from every int8 input, and leaves it to the bias to make up for that.
_INPUT_SHIFT = 8


@dataclass(frozen=True, kw_only=True)
class W4A16Linear(Linear):
    """Its weight's scales are [groups, out_features], in the activations' dtype."""

    offsets: Tensor | None
    group_size: int  # 0 if each output has only one group
    order: Tensor | None  # int32 [columns]

    @classmethod
    def pack(cls, ops: Operators, matrix: Int4Matrix, bias: Tensor | None) -> "W4A16Linear":
        outputs, inputs = matrix.shape
        bias = None if bias is None else place_padded_bias(ops, bias)
        data = ops.place_integers(_pack_values(matrix.values).view(torch.int32))
        return cls(
            PackedWeight(data, outputs, inputs, ops.place(_outputs_last(matrix.scales))),
            bias,
            offsets=None if matrix.zero_points is None else ops.place(_outputs_last(_offsets(matrix))),
            group_size=matrix.group_size if matrix.scales.shape[1] > 1 else 0,
            order=None if matrix.order is None else ops.place_integers(matrix.order),
        )

    def __call__(self, x: Tensor) -> Tensor:
        output = torch_npu.npu_weight_quant_batchmatmul(
            # This call refuses a strided input, where other calls copy it.
            x.contiguous() if self.order is None else x.index_select(1, self.order),
            self.weight.data,
            self.weight.scales,
            self.offsets,
            bias=self.bias,
            antiquant_group_size=self.group_size,
        )
        return _without_padding(output, self.weight.out_features)


@dataclass(frozen=True, kw_only=True)
class W4A16Stack(PackedWeight):
    """Experts for float rows. Scales and offsets are [experts, groups, out_features], in the rows' dtype."""

    offsets: Tensor
    # int32 [columns] if all experts share an order, and otherwise int64 [experts, columns].
    order: Tensor | None

    @classmethod
    def pack(cls, ops: TorchOperators, matrices: Iterable[Int4Matrix], count: int) -> "W4A16Stack":
        scales, offsets, orders, reordered, shapes = [], [], [], [], []

        def values() -> Iterator[Tensor]:
            for matrix in matrices:
                groups = weight_formats.equal_groups(matrix)
                # Which of the matrix's own groups each of the equal groups lies in.
                starts = torch.arange(0, groups.columns, groups.size, device=matrix.scales.device)
                sources = starts // matrix.group_size
                scales.append(_outputs_last(matrix.scales[:, sources]).to(ops.dtype))
                offsets.append(_outputs_last(_offsets(matrix)[:, sources]).to(ops.dtype))
                orders.append(order_of(matrix))
                reordered.append(matrix.order is not None)
                shapes.append(matrix.shape)
                padding = groups.columns - matrix.values.shape[1]
                yield _pack_values(F.pad(matrix.values, (0, padding))).view(torch.int32)

        data = ops.place_stack(values(), count)
        outputs, inputs = shapes[0]
        return cls(
            data,
            outputs,
            inputs,
            ops.place(stack_of(scales, count)),
            offsets=ops.place(stack_of(offsets, count)),
            order=ops.place_integers(_stack_orders(orders, count)) if any(reordered) else None,
        )

    def multiply(self, rows: Tensor, counts: Tensor, biases: Tensor | None) -> Tensor:
        """`rows` are sorted by expert, and `counts` has the number of each expert's rows."""
        if self.order is not None and self.order.dim() == 1:
            rows = rows.index_select(1, self.order)
        elif self.order is not None:
            experts = expert_of_each_row(running_totals(counts), len(rows))
            rows = rows.gather(1, self.order.index_select(0, experts))
        if padding := self.data.shape[1] - rows.shape[1]:
            rows = F.pad(rows, (0, padding))
        output = weight_only_grouped_matmul(rows, self, self.offsets, counts, biases)
        return _without_padding(output, self.out_features)


@dataclass(frozen=True, kw_only=True)
class W4A8Stack(PackedWeight):
    """Experts for int8 rows, in NZ. Scales are int64 [experts, groups, out_features] with float32's bits."""

    shift_biases: Tensor  # float32 [experts, out_features]

    @classmethod
    def pack(cls, ops: TorchOperators, matrices: Iterable[Int4Matrix], count: int) -> "W4A8Stack":
        scales, biases = [], []

        def values() -> Iterator[Tensor]:
            for matrix in matrices:
                # The bias must come from the very scales that the kernel multiplies by, so they are rounded.
                step = 1 << _IGNORED_SCALE_BITS
                scale_bits = (matrix.scales.view(torch.int32) + step // 2) & -step
                scales.append(_outputs_last(scale_bits).long() & 0xFFFFFFFF)
                grouped = matrix.values.unflatten(1, (matrix.scales.shape[1], -1))
                sums = grouped.sum(2, dtype=torch.int32) - SYMMETRIC_ZERO_POINT * grouped.shape[2]
                biases.append(_INPUT_SHIFT * (sums * scale_bits.view(torch.float32)).sum(1))
                yield _pack_values(matrix.values).view(torch.int8)

        # torch_npu cannot tile 4-bit values, but a tile of int8 has the same bytes.
        data = to_nz(ops.place_stack(values(), count)).view(torch.int32)
        _, inputs, words = data.shape
        return cls(
            data,
            words * VALUES_PER_WORD,
            inputs,
            ops.place_integers(stack_of(scales, count)),
            shift_biases=ops.place_exact(stack_of(biases, count)),
        )

    def multiply(self, rows: Tensor, row_scales: Tensor, counts: Tensor, dtype: torch.dtype) -> Tensor:
        output: Tensor = torch_npu.npu_grouped_matmul(
            [rows],
            [self.data],
            bias=[self.shift_biases],
            scale=[self.scales],
            per_token_scale=[row_scales],
            group_list=counts,
            group_list_type=COUNTS,
            split_item=ONE_OUTPUT,
            group_type=BY_ROWS,
            output_dtype=dtype,
        )[0]
        return output


def place_padded_bias(ops: Operators, bias: Tensor) -> Tensor:
    """For a W4A16 layer, or for a stack of them."""
    return place_matmul_bias(ops, F.pad(bias, (0, -bias.shape[-1] % VALUES_PER_WORD)))


def _pack_values(values: Tensor) -> Tensor:
    """Turns [out_features, columns] values into uint8 [columns, padded out_features / 2]."""
    padded = F.pad(values, (0, 0, 0, -len(values) % VALUES_PER_WORD))
    pairs = (padded[0::2] | padded[1::2] << 4) ^ _SIGN_BITS
    return pairs.T.clone(memory_format=torch.contiguous_format)


def _outputs_last(by_group: Tensor) -> Tensor:
    """Turns [out_features, groups] into [groups, padded out_features]."""
    return F.pad(by_group.T, (0, -len(by_group) % VALUES_PER_WORD)).contiguous()


def _offsets(matrix: Int4Matrix) -> Tensor:
    return SYMMETRIC_ZERO_POINT - zero_points_of(matrix).float()


def _without_padding(output: Tensor, out_features: int) -> Tensor:
    return output if output.shape[1] == out_features else output[:, :out_features]


def _stack_orders(orders: list[Tensor], count: int) -> Tensor:
    """One order for all experts takes one kernel in a step, and an order for each takes several."""
    first = orders[0]
    is_shared = not first.is_meta and all(order.equal(first) for order in orders)
    return first if is_shared else stack_of(orders, count).long()
