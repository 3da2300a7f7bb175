"""The int8 linear layer whose input has a calibrated scale. Its calls are the same on every chip."""

from dataclasses import dataclass

import torch
import torch_npu
from torch import Tensor

from npu_runtime.platforms.linear import Linear
from npu_runtime.platforms.matrices import row_sums
from npu_runtime.platforms.operands import Int8Matrix, PackedWeight
from npu_runtime.platforms.operators import Operators

CALLS = ("npu_quantize", "npu_quant_matmul", "npu_trans_quant_param")
_INT32 = torch.iinfo(torch.int32)


@dataclass(frozen=True)
class StaticInt8Linear(Linear):
    """The input becomes round(x * input_factors) + input_offsets in int8. The bias is int32."""

    input_factors: Tensor
    input_offsets: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        integers = torch_npu.npu_quantize(
            x, self.input_factors, self.input_offsets, torch.qint8, axis=-1, div_mode=False
        )
        output: Tensor = torch_npu.npu_quant_matmul(
            integers, self.weight.data, self.weight.scales, bias=self.bias, output_dtype=x.dtype
        )
        return output


def pack(ops: Operators, weight: Int8Matrix, bias: Tensor | None, data: Tensor) -> StaticInt8Linear:
    """`data` holds the values as [in_features, out_features] in the chip's layout."""
    assert weight.static_input
    scale, offset = weight.static_input
    outputs, inputs = weight.shape
    # The factor is rounded to the activations' dtype, so the output's scales must undo the rounded value.
    factor = torch.tensor(min(1 / scale, torch.finfo(ops.dtype).max)).to(ops.dtype).item()
    output_scales = weight.scales / factor
    # Each rank's bias cancels the offset in that rank's share of the inputs.
    sums = row_sums(weight.values).double() * -offset
    if bias is not None:
        sums += (bias.double() / output_scales).nan_to_num(0).round()
    scales = ops.place_exact(output_scales)
    if ops.dtype == torch.float16:
        # Without this, torch_npu converts the scales at each call, and torchair refuses them.
        scales = torch_npu.npu_trans_quant_param(scales)
    return StaticInt8Linear(
        PackedWeight(data, outputs, inputs, scales),
        input_factors=ops.place(torch.full((inputs,), float(factor))),
        input_offsets=ops.place(torch.full((inputs,), float(offset))),
        bias=ops.place_integers(sums.clamp(_INT32.min, _INT32.max).int()),
    )
