"""The A2's and A3's quantised matmuls, routing and experts."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import cast

import torch
import torch_npu
from torch import Tensor

from npu_runtime.platforms.ascend import static_int8
from npu_runtime.platforms.ascend.int4 import W4A8Stack, W4A16Linear, W4A16Stack, place_padded_bias
from npu_runtime.platforms.ascend.operators import (
    BY_ROWS,
    COUNTS,
    ONE_OUTPUT,
    UNQUANTISED,
    AscendOperators,
    expert_of_each_row,
    init_routing,
    listed,
    place_matmul_bias,
    running_totals,
    to_nz,
)
from npu_runtime.platforms.ascend.w8a16 import W8A16Linear, W8A16Stack
from npu_runtime.platforms.ascend.weight_formats import FORMATS_A2_A3, runs_as_w4a8
from npu_runtime.platforms.linear import Linear
from npu_runtime.platforms.operands import (
    ClampedSwiglu,
    Experts,
    Int4Matrix,
    Int8Matrix,
    Matrix,
    PackedWeight,
    Routing,
)
from npu_runtime.platforms.pytorch.mixture import Activation, weigh

SWIGLU_MATMUL = "npu_grouped_matmul_swiglu_quant_v2"
CLAMPED_SWIGLU = "npu_clipped_swiglu"

_GROUP_BY_BEST_TWO = 1
_INT8_BY_ROW = 1
# Int8 matrices that fill whole tiles of this width are kept as NZ.
_INT8_TILE = 32
_MAX_FUSED_SWIGLU_WIDTH = 10240


@dataclass(frozen=True)
class Int8Stack(PackedWeight):
    """Its `scales` have the dtype that the plain grouped matmul needs for the activations' dtype."""

    # In float32, if the matmul that is fused with SwiGLU takes matrices of this size.
    swiglu_scales: Tensor | None = None


class _RowGroups:
    """Finding each row's expert takes several kernels, so that is done once, and only on demand."""

    def __init__(self, counts: Tensor, rows: int) -> None:
        self.counts = counts
        self._rows = rows
        self._experts: Tensor | None = None

    def experts(self) -> Tensor:
        if self._experts is None:
            self._experts = expert_of_each_row(running_totals(self.counts), self._rows)
        return self._experts


class DynamicInt8Linear(Linear):
    """Quantises each token of the input with a scale of its own."""

    def __call__(self, x: Tensor) -> Tensor:
        integers, token_scales = torch_npu.npu_dynamic_quant(x)
        output: Tensor = torch_npu.npu_quant_matmul(
            integers,
            self.weight.data,
            self.weight.scales,
            pertoken_scale=token_scales,
            bias=self.bias,
            output_dtype=x.dtype,
        )
        return output


def takes_int8_rows(stack: PackedWeight) -> bool:
    return isinstance(stack, Int8Stack | W4A8Stack)


class AclnnMatmuls(AscendOperators):
    weight_formats = FORMATS_A2_A3

    def pack_linear(self, weight: Matrix, bias: Tensor | None) -> Linear:
        weight = self.fit(weight)
        if isinstance(weight, Tensor):
            return super().pack_linear(weight, bias)
        if isinstance(weight, Int4Matrix):
            return W4A16Linear.pack(self, weight, bias)
        if not weight.int8_inputs:
            return W8A16Linear.pack(self, weight, bias)
        data = _tiled(self.place_integers(weight.values.T))
        if weight.static_input:
            return static_int8.pack(self, weight, bias, data)
        outputs, inputs = weight.shape
        bias = None if bias is None else self.place_exact(bias)
        return DynamicInt8Linear(PackedWeight(data, outputs, inputs, self.place_exact(weight.scales)), bias)

    def pack_experts(self, matrices: Iterable[Matrix], count: int) -> PackedWeight:
        later = map(self.fit, matrices)
        first = next(later)
        fitted = chain([first], later)
        if isinstance(first, Int4Matrix):
            layout = W4A8Stack if runs_as_w4a8(first) else W4A16Stack
            return layout.pack(self, cast(Iterable[Int4Matrix], fitted), count)
        stack = super().pack_experts(fitted, count)
        if stack.scales is None:
            return stack
        if isinstance(first, Int8Matrix) and not first.int8_inputs:
            return W8A16Stack.of(self, stack)
        data = _tiled(stack.data)
        scales = stack.scales.flatten(1)
        fits = _fills_tiles(data) and stack.out_features <= _MAX_FUSED_SWIGLU_WIDTH
        return Int8Stack(
            data,
            stack.out_features,
            stack.in_features,
            # The grouped matmul gives bfloat16 only for scales of that type.
            scales.to(torch.bfloat16) if self.dtype == torch.bfloat16 else scales,
            swiglu_scales=scales if fits and SWIGLU_MATMUL not in self.avoided_calls else None,
        )

    def place_expert_biases(self, biases: Tensor, stack: PackedWeight) -> Tensor:
        if takes_int8_rows(stack):
            return self.place(biases)
        if isinstance(stack, W4A16Stack):
            return place_padded_bias(self, biases)
        return place_matmul_bias(self, biases)

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        if not routing.sigmoid and routing.groups == 1 and bias is None:
            return self.route_by_softmax(logits, routing)
        return self.route_in_groups(logits, routing, bias)

    def route_by_softmax(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        weights, ids, _ = torch_npu.npu_moe_gating_top_k_softmax_v2(
            logits, k=routing.top_k, renorm=int(routing.normalise)
        )
        return weights if routing.scale == 1 else weights * routing.scale, ids

    def route_in_groups(self, logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        # The call normalises sigmoid scores always, and softmax scores never.
        if routing.sigmoid and not routing.normalise:
            return super().route(logits, routing, bias)
        weights, ids, _ = torch_npu.npu_moe_gating_top_k(
            logits.float(),
            routing.top_k,
            bias=bias,
            k_group=routing.top_groups,
            group_count=routing.groups,
            group_select_mode=_GROUP_BY_BEST_TWO if routing.groups > 1 else 0,
            norm_type=int(routing.sigmoid),
            routed_scaling_factor=routing.scale if routing.sigmoid else 1.0,
        )
        return weights if routing.sigmoid else weigh(weights, routing), ids

    def experts(self, x: Tensor, weights: Tensor, ids: Tensor, experts: Experts) -> Tensor:
        int8 = takes_int8_rows(experts.gate_up)
        rows, places, counts, scales = init_routing(
            x, ids, experts.held, experts.total, _INT8_BY_ROW if int8 else UNQUANTISED
        )
        outputs = self.grouped_mlp(rows, scales if int8 else None, counts, experts)
        return self.combine(outputs, places, weights, experts)

    def grouped_mlp(self, rows: Tensor, scales: Tensor | None, counts: Tensor, experts: Experts) -> Tensor:
        """Of rows sorted by expert, with `scales` if they are int8. Rows past the groups stay unwritten."""
        groups = _RowGroups(counts, len(rows))
        stack = experts.gate_up
        # The fused call takes no bias and no clamp, and gives only int8.
        is_plain = experts.gate_up_bias is None and experts.clamp is None and takes_int8_rows(experts.down)
        if is_plain and isinstance(stack, Int8Stack) and stack.swiglu_scales is not None:
            hidden, scales = torch_npu.npu_grouped_matmul_swiglu_quant_v2(
                rows,
                [stack.data],
                [stack.swiglu_scales],
                scales,
                counts,
                group_list_type=COUNTS,
                dequant_dtype=torch.float32,
            )
        else:
            projected = self._grouped_linear(rows, scales, groups, stack, experts.gate_up_bias)
            hidden = self.activation_of(experts)(projected)
            scales = None
        return self._grouped_linear(hidden, scales, groups, experts.down, experts.down_bias)

    def activation_of(self, experts: Experts) -> Activation:
        if experts.clamp is None or CLAMPED_SWIGLU in self.avoided_calls:
            return super().activation_of(experts)
        return partial(_clamped_swiglu, experts.clamp)

    def combine(self, outputs: Tensor, places: Tensor, weights: Tensor, experts: Experts) -> Tensor:
        if len(experts.held) < experts.total:
            # A choice that another rank holds has the place -1. The kernel skips it if its weight is zero.
            weights = self.zero_unless(places.view(weights.shape) != -1, weights)
        combined: Tensor = torch_npu.npu_moe_token_unpermute(outputs, places, weights)
        return combined

    def _grouped_linear(
        self,
        rows: Tensor,
        scales: Tensor | None,
        groups: _RowGroups,
        stack: PackedWeight,
        biases: Tensor | None,
    ) -> Tensor:
        if biases is None or self._adds_biases(stack):
            return self._multiply(rows, scales, groups.counts, stack, biases)
        products = self._multiply(rows, scales, groups.counts, stack, None)
        return products + biases.index_select(0, groups.experts())

    def _adds_biases(self, stack: PackedWeight) -> bool:
        """Whether the grouped matmul can add float biases. With int8 rows, only one of its kernels can."""
        if isinstance(stack, Int8Stack):
            return self.dtype == torch.bfloat16 and _fills_tiles(stack.data)
        return not isinstance(stack, W4A8Stack)

    def _multiply(
        self, rows: Tensor, scales: Tensor | None, counts: Tensor, stack: PackedWeight, biases: Tensor | None
    ) -> Tensor:
        if isinstance(stack, W4A16Stack | W8A16Stack):
            return stack.multiply(rows, counts, biases)
        int8 = takes_int8_rows(stack)
        if int8 and scales is None:
            rows, scales = torch_npu.npu_dynamic_quant(rows)
        if isinstance(stack, W4A8Stack):
            assert scales is not None
            return stack.multiply(rows, scales, counts, self.dtype)
        output: Tensor = torch_npu.npu_grouped_matmul(
            [rows],
            [stack.data],
            bias=listed(biases),
            scale=[stack.scales] if int8 else None,
            per_token_scale=[scales] if int8 else None,
            # Prefix sums would take an int64 cumsum, which runs on the AI CPU.
            group_list=counts,
            group_list_type=COUNTS,
            split_item=ONE_OUTPUT,
            group_type=BY_ROWS,
            output_dtype=self.dtype if int8 else None,
        )[0]
        return output


def _clamped_swiglu(clamp: ClampedSwiglu, x: Tensor) -> Tensor:
    # Given the groups, the kernel would skip the unwritten rows, but divide by zero if all groups are empty.
    gated: Tensor = torch_npu.npu_clipped_swiglu(x, alpha=clamp.alpha, limit=clamp.limit, interleaved=False)
    return gated


def _fills_tiles(values: Tensor) -> bool:
    return all(width % _INT8_TILE == 0 for width in values.shape[-2:])


def _tiled(values: Tensor) -> Tensor:
    return to_nz(values) if _fills_tiles(values) else values
