"""Int8 weights for float inputs, on the A2 and A3. Their scales have the activations' dtype."""

from dataclasses import dataclass

import torch
import torch_npu
from torch import Tensor

from npu_runtime.platforms.ascend.operators import place_matmul_bias, weight_only_grouped_matmul
from npu_runtime.platforms.linear import Linear
from npu_runtime.platforms.operands import Int8Matrix, PackedWeight
from npu_runtime.platforms.operators import Operators


class W8A16Linear(Linear):
    """Its weight is [in_features, out_features]."""

    @classmethod
    def pack(cls, ops: Operators, matrix: Int8Matrix, bias: Tensor | None) -> "W8A16Linear":
        outputs, inputs = matrix.shape
        weight = PackedWeight(ops.place_integers(matrix.values.T), outputs, inputs, ops.place(matrix.scales))
        return cls(weight, None if bias is None else place_matmul_bias(ops, bias))

    def __call__(self, x: Tensor) -> Tensor:
        # This call refuses a strided input, where other calls copy it.
        output: Tensor = torch_npu.npu_weight_quant_batchmatmul(
            x.contiguous(), self.weight.data, self.weight.scales, bias=self.bias
        )
        return output


@dataclass(frozen=True, kw_only=True)
class W8A16Stack(PackedWeight):
    """Scales and offsets are [experts, out_features]."""

    # They are zeros, but the grouped matmul requires them.
    offsets: Tensor

    @classmethod
    def of(cls, ops: Operators, plain: PackedWeight) -> "W8A16Stack":
        """From a stack in the layout of the PyTorch operators."""
        assert plain.scales is not None
        scales = plain.scales.flatten(1).to(ops.dtype)
        return cls(
            plain.data, plain.out_features, plain.in_features, scales, offsets=torch.zeros_like(scales)
        )

    def multiply(self, rows: Tensor, counts: Tensor, biases: Tensor | None) -> Tensor:
        return weight_only_grouped_matmul(rows, self, self.offsets, counts, biases)
