"""Int8 products whose input has a calibrated scale. The calls are the same on every chip."""

import torch
import torch_npu
from torch import Tensor

from npu_runtime.platforms.operands import Int8Matrix, PackedWeight
from npu_runtime.platforms.operators import Operators
from npu_runtime.platforms.pytorch.int8 import row_sums

CALLS = ("npu_quantize", "npu_quant_matmul", "npu_trans_quant_param")
_INT32 = torch.iinfo(torch.int32)


def pack(ops: Operators, weight: Int8Matrix, bias: Tensor | None, data: Tensor) -> PackedWeight:
    """`data` holds the values as [in_features, out_features] in the chip's layout."""
    assert weight.static_input
    (scale, offset), (outputs, inputs) = weight.static_input, weight.shape
    # The factor has the activations' dtype, so the output's scales undo it as it is after rounding.
    factor = torch.tensor(min(1 / scale, torch.finfo(ops.dtype).max)).to(ops.dtype).item()
    steps = weight.scales / factor
    # Each rank cancels the offset in its own share of the inputs.
    sums = row_sums(weight.values).double() * -offset
    if bias is not None:
        sums += (bias.double() / steps).nan_to_num(0).round()
    scales = ops.place_exact(steps)
    if ops.dtype == torch.float16:
        # Or else torch_npu converts them at each call, and torchair refuses them.
        scales = torch_npu.npu_trans_quant_param(scales)
    factors, offsets = (ops.place(torch.full((inputs,), float(each))) for each in (factor, offset))
    integer_bias = ops.place_integers(sums.clamp(_INT32.min, _INT32.max).int())
    return PackedWeight(data, integer_bias, outputs, inputs, scales, (factors, offsets))


def linear(x: Tensor, weight: PackedWeight) -> Tensor:
    assert weight.static_input is not None
    integers = torch_npu.npu_quantize(x, *weight.static_input, torch.qint8, axis=-1, div_mode=False)
    product: Tensor = torch_npu.npu_quant_matmul(
        integers, weight.data, weight.scales, bias=weight.bias, output_dtype=x.dtype
    )
    return product
