"""The `npu::` operators for int8, with the types and layouts of torch_npu's and CANN's manuals."""

from itertools import pairwise

import torch

from tests.ascend.stand_in import A2_A3, EVERY_CHIP, FLOAT, HALF, P310, same_dtype, stand_in
from tests.emulator.memory import EmulatedMemory, Tag, expect

npu = torch.ops.npu
# A dtype reaches a kernel as torch's number for it.
_DTYPES = {5: torch.float16, 12: torch.qint8, 15: torch.bfloat16}
_MAX_WIDTH = 65535


def by_token(x):
    scales = x.float().abs().amax(1) / 127
    return (x.float() / scales[:, None]).nan_to_num(0).round().to(torch.int8), scales


def _is_nz(tensor):
    memory = EmulatedMemory.current()
    return memory.checks_tags and memory.tag_of(tensor) is Tag.NZ


@stand_in(npu.npu_dynamic_quant.default, A2_A3)
def dynamic_quant(x):
    same_dtype(HALF, x)
    expect(x.dim() == 2, "only a matrix is modelled")
    return by_token(x)


@stand_in(npu.npu_quantize.default, EVERY_CHIP)
def quantize(x, scales, zero_points, dtype, axis, div_mode):
    same_dtype(FLOAT, x, scales, zero_points)
    expect(
        (_DTYPES[dtype], axis, div_mode) == (torch.qint8, -1, False), "only qint8 by a product is modelled"
    )
    expect(scales.shape == zero_points.shape == x.shape[1:], "each feature needs a scale and a zero point")
    return (x.float() * scales.float() + zero_points.float()).round().clamp(-128, 127).to(torch.int8)


@stand_in(npu.npu_trans_quant_param.default, EVERY_CHIP)
def trans_quant_param(scale):
    same_dtype([torch.float32], scale)
    expect(scale.dim() == 1, "the scales must be a vector")
    return scale.view(torch.int32).long() & 0xFFFFE000 | 1 << 46


@stand_in(npu.npu_quant_matmul.default, EVERY_CHIP, any_format=("x2",))
def quant_matmul(x1, x2, scale, pertoken_scale, bias, output_dtype):
    memory, dtype = EmulatedMemory.current(), _DTYPES[output_dtype]
    same_dtype([torch.int8], x1, x2)
    expect(x1.dim() == x2.dim() == 2 and max(x2.shape) <= _MAX_WIDTH, "a width is outside the limits")
    if memory.chip == "310p":
        expect(pertoken_scale is None and dtype == torch.float16, "this chip has no scale for each token")
        expect(_is_nz(x2) and x2.T.is_contiguous(), "x2 must be the transposed view of an NZ matrix")
    else:
        expect(x2.is_contiguous(), "x2 must be transposed before it is tiled")
    # Graph mode refuses float32 scales here, and the call takes no float bias.
    fixed_pipe = pertoken_scale is None and dtype == torch.float16
    same_dtype([torch.int64] if fixed_pipe else {torch.float32, dtype} - {torch.float16}, scale)
    expect(scale.shape == x2.shape[1:], "each output needs a scale")
    product = x1.double() @ x2.double()
    if bias is not None:
        same_dtype([torch.int32] if fixed_pipe else [torch.int32, torch.bfloat16, torch.float32], bias)
        expect(bias.shape == scale.shape, "each output needs a bias")
        product += 0 if bias.is_floating_point() else bias
    product *= scale.int().view(torch.float32) if fixed_pipe else scale
    if pertoken_scale is not None:
        same_dtype([torch.float32], pertoken_scale)
        product *= pertoken_scale[:, None]
    return (product + bias if bias is not None and bias.is_floating_point() else product).to(dtype)


def check_int8_groups(rows, stack, scales, token_scales, output_dtype):
    """For `npu_grouped_matmul`. Returns the output's dtype."""
    dtype = _DTYPES[output_dtype]
    expect(EmulatedMemory.current().chip in A2_A3, "this chip groups only float16")
    same_dtype([torch.int8], rows, stack)
    same_dtype([torch.bfloat16 if dtype == torch.bfloat16 else torch.float32], scales)
    same_dtype([torch.float32], token_scales)
    expect(scales.shape == stack.shape[::2] and token_scales.shape == rows.shape[:1], "a scale is missing")
    expect(not _is_nz(stack) or stack.shape[1] % 32 == stack.shape[2] % 32 == 0, "NZ needs whole tiles")
    return dtype


@stand_in(npu.npu_quant_grouped_matmul_dequant.default, P310, in_nz=("quantized_weight",))
def quant_grouped_matmul_dequant(x, quantized_weight, weight_scale, group_list):
    same_dtype([torch.int64], group_list)
    count, outputs, inputs = quantized_weight.shape
    expect(outputs % 16 == inputs % 16 == 0, "N and K must be multiples of 16")
    ends = [0, *group_list.tolist()]
    expect(len(group_list) == count, "each group needs a weight")
    expect(ends == sorted(ends) and ends[-1] <= len(x), "group_list must hold prefix sums within the rows")
    output = x.new_full((len(x), outputs), torch.nan)
    for matrix, scales, (begin, end) in zip(quantized_weight, weight_scale, pairwise(ends), strict=True):
        integers, token_scales = by_token(x[begin:end])
        output[begin:end] = integers.double() @ matrix.double().T * scales * token_scales[:, None]
    return output
