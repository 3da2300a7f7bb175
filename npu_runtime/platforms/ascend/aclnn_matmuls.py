"""The A2's and A3's int8 matmuls, routing and experts."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch_npu
from torch import Tensor

from npu_runtime.platforms.ascend import static_int8
from npu_runtime.platforms.ascend.operators import (
    BY_ROWS,
    COUNTS,
    ONE_OUTPUT,
    UNQUANTISED,
    AscendOperators,
    init_routing,
    to_nz,
)
from npu_runtime.platforms.linear import Linear
from npu_runtime.platforms.operands import Experts, Matrix, PackedWeight, Routing
from npu_runtime.platforms.pytorch.mixture import weigh

SWIGLU_MATMUL = "npu_grouped_matmul_swiglu_quant_v2"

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


class AclnnMatmuls(AscendOperators):
    def pack_linear(self, weight: Matrix, bias: Tensor | None) -> Linear:
        weight = self.fit(weight)
        if isinstance(weight, Tensor):
            return super().pack_linear(weight, bias)
        data = _tiled(self.place_integers(weight.values.T))
        if weight.static_input:
            return static_int8.pack(self, weight, bias, data)
        outputs, inputs = weight.shape
        bias = None if bias is None else self.place_exact(bias)
        return DynamicInt8Linear(PackedWeight(data, outputs, inputs, self.place_exact(weight.scales)), bias)

    def pack_experts(self, matrices: Iterable[Matrix], count: int) -> PackedWeight:
        stack = super().pack_experts(map(self.fit, matrices), count)
        if stack.scales is None:
            return stack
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
        int8 = experts.gate_up.scales is not None
        rows, places, counts, scales = init_routing(
            x, ids, experts.held, experts.total, _INT8_BY_ROW if int8 else UNQUANTISED
        )
        outputs = self.grouped_mlp(rows, scales if int8 else None, counts, experts)
        return self.combine(outputs, places, weights, experts)

    def grouped_mlp(self, rows: Tensor, scales: Tensor | None, counts: Tensor, experts: Experts) -> Tensor:
        """Of rows sorted by expert, with `scales` if they are int8. Rows past the groups stay unwritten."""
        hidden, scales = self.grouped_swiglu(rows, scales, counts, experts.gate_up)
        return self._grouped_linear(hidden, scales, counts, experts.down)

    def grouped_swiglu(
        self, rows: Tensor, scales: Tensor | None, counts: Tensor, stack: PackedWeight
    ) -> tuple[Tensor, Tensor | None]:
        """The matmul and SwiGLU. The result has scales if it is int8."""
        if not isinstance(stack, Int8Stack) or stack.swiglu_scales is None:
            return self.swiglu(self._grouped_linear(rows, scales, counts, stack)), None
        hidden, hidden_scales = torch_npu.npu_grouped_matmul_swiglu_quant_v2(
            rows,
            [stack.data],
            [stack.swiglu_scales],
            scales,
            counts,
            group_list_type=COUNTS,
            dequant_dtype=torch.float32,
        )
        return hidden, hidden_scales

    def combine(self, outputs: Tensor, places: Tensor, weights: Tensor, experts: Experts) -> Tensor:
        if len(experts.held) < experts.total:
            # A choice that another rank holds has the place -1. The kernel skips it if its weight is zero.
            weights = self.zero_unless(places.view(weights.shape) != -1, weights)
        combined: Tensor = torch_npu.npu_moe_token_unpermute(outputs, places, weights)
        return combined

    def _grouped_linear(
        self, rows: Tensor, scales: Tensor | None, counts: Tensor, stack: PackedWeight
    ) -> Tensor:
        int8 = stack.scales is not None
        if int8 and scales is None:
            rows, scales = torch_npu.npu_dynamic_quant(rows)
        output: Tensor = torch_npu.npu_grouped_matmul(
            [rows],
            [stack.data],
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


def _fills_tiles(values: Tensor) -> bool:
    return all(width % _INT8_TILE == 0 for width in values.shape[-2:])


def _tiled(values: Tensor) -> Tensor:
    return to_nz(values) if _fills_tiles(values) else values
