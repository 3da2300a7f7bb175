"""The `npu::` matmuls with a weight for each group of rows. Rows past the last group stay unwritten."""

import torch

from tests.ascend import int4_stand_ins
from tests.ascend.operand_checks import (
    DTYPES,
    MAX_INNER_AXIS,
    by_token,
    group_slices,
    has_dims,
    has_shape,
    in_every_release,
    is_nz,
    is_transposed,
    on_310p,
    stored_as,
    swiglu,
)
from tests.ascend.stand_in import (
    A2_A3,
    EVERY_CHIP,
    FLOAT,
    HALF,
    P310,
    if_installed,
    modelled,
    named_arguments,
    same_dtype,
    stand_in,
)
from tests.emulator.memory import EmulatedMemory, Tag, expect

_SWIGLU_QUANT_V2 = if_installed("npu::npu_grouped_matmul_swiglu_quant_v2")
_MAX_GROUPS = 1024
_MAX_SWIGLU_WIDTH = 10240
_UNWRITTEN_INT32 = torch.iinfo(torch.int32).max


def _check_group_list(group_list):
    expect(group_list is not None, "group_list is required")
    same_dtype([torch.int64], group_list)
    has_dims(group_list, [1], "group_list")


def _check_whole_tiles(stack):
    expect(stack.is_contiguous() or is_transposed(stack), "the weight must be a whole NZ tensor")
    height, width = (stack.mT if is_transposed(stack) else stack).shape[1:]
    tile_width = 32 // stack.element_size()
    expect(height % 16 == width % tile_width == 0, f"an NZ weight needs whole tiles of 16 by {tile_width}")


def _products(rows, stack, groups, scales=None):
    """In float64, which holds every sum of int8 products exactly."""
    output = torch.full((len(rows), stack.shape[2]), torch.nan, dtype=torch.float64)
    dtype = torch.float32 if rows.is_floating_point() else torch.float64
    for number, group in enumerate(groups):
        if group.stop > group.start:
            output[group] = rows[group].to(dtype) @ stack[number].to(dtype)
            if scales is not None:
                output[group] *= scales[number]
    return output


def _check_int8_scales(rows, stack, scale, per_token_scale, output):
    modelled(output != torch.int8, "an int8 output")
    expect(output in (torch.int32, *HALF), f"an int8 product cannot be {output}")
    if output == torch.int32:
        modelled(not scale and not per_token_scale, "scales for an int32 output")
        return
    expect(scale and len(scale) == 1, "the weight needs one tensor of scales")
    stored_as([Tag.ND], scale[0], "scale")
    same_dtype([torch.bfloat16 if output == torch.bfloat16 else torch.float32], scale[0])
    has_shape(scale[0], stack.shape[::2], "scale")
    if per_token_scale:
        expect(len(per_token_scale) == 1, "the rows need one tensor of scales")
        stored_as([Tag.ND], per_token_scale[0], "per_token_scale")
        same_dtype([torch.float32], per_token_scale[0])
        has_shape(per_token_scale[0], [len(rows)], "per_token_scale")


def _check_bias(rows, stack, bias, shape, output):
    """grouped_matmul_def.cpp lists the dtypes and formats that go together."""
    expect(len(bias) == 1, "one stack of weights needs one tensor of biases")
    stored_as([Tag.ND], bias[0], "bias")
    has_shape(bias[0], shape, "bias")
    if rows.dtype != torch.int8:
        same_dtype([torch.float32 if rows.dtype == torch.bfloat16 else rows.dtype], bias[0])
        return
    modelled(bias[0].dtype != torch.int32, "a bias that is added before the scales")
    same_dtype([torch.bfloat16], bias[0])
    may_be_nz = is_nz(stack) or not EmulatedMemory.current().checks_tags
    in_every_release(may_be_nz and output == torch.bfloat16, "a float bias needs NZ weights and bfloat16")


def _check_w8a16(rows, stack, antiquant_scale, antiquant_offset, output):
    expect(not on_310p(), "this chip takes no quantised weights here")
    same_dtype(HALF, rows)
    expect(output == rows.dtype, "the product has the dtype of its rows")
    expect(not is_nz(stack), "an int8 weight for float rows cannot be NZ")
    in_every_release(antiquant_offset, "antiquant_offset is required")
    for name, tensors in (("antiquant_scale", antiquant_scale), ("antiquant_offset", antiquant_offset)):
        expect(len(tensors) == 1, f"one stack of weights needs one tensor as {name}")
        stored_as([Tag.ND], tensors[0], name)
        same_dtype([rows.dtype], tensors[0])
        has_shape(tensors[0], stack.shape[::2], name)


def _grouped_matmul_limits(
    x,
    weight,
    bias,
    scale,
    antiquant_scale,
    antiquant_offset,
    per_token_scale,
    group_list,
    split_item,
    group_type,
    group_list_type,
    output_dtype,
):
    modelled(
        len(x) == len(weight) == 1 and group_type == 0, "anything but one tensor that is grouped by rows"
    )
    expect(split_item in (2, 3), "one stack of weights gives one output, so split_item must be 2 or 3")
    (rows,), (stack,) = x, weight
    stored_as([Tag.ND], rows, "x")
    stored_as([Tag.ND, Tag.NZ], stack, "weight")
    has_dims(rows, [2], "x")
    has_dims(stack, [3], "weight")
    groups, inputs, outputs = stack.shape
    if stack.dtype == torch.int32:
        outputs *= int4_stand_ins.VALUES_PER_WORD
    has_shape(rows, [len(rows), inputs], "x")
    widest = inputs if is_transposed(stack) else max(inputs, outputs)
    expect(widest <= MAX_INNER_AXIS, f"a last axis is longer than {MAX_INNER_AXIS}")
    expect(
        group_list_type in (0, 1) or (group_list_type == 2 and not on_310p()), "group_list_type is unknown"
    )
    modelled(group_list_type != 2, "groups that are listed with their ids")
    _check_group_list(group_list)
    expect(len(group_list) <= _MAX_GROUPS, f"there are more than {_MAX_GROUPS} groups")
    expect(groups in (1, len(group_list)), "each group needs a weight")
    modelled(groups == len(group_list), "several groups for one weight")
    output = DTYPES.get(output_dtype, rows.dtype)
    if stack.dtype == torch.int32 and rows.dtype == torch.int8:
        expect(not antiquant_scale and not antiquant_offset, "int8 rows take `scale`, not `antiquant_scale`")
        int4_stand_ins.check_w4a8(rows, stack, scale, bias, per_token_scale, group_list_type == 1, output)
        return
    if bias:
        _check_bias(rows, stack, bias, [groups, outputs], output)
    if stack.dtype == torch.int32:
        expect(not scale and not per_token_scale, "float rows take `antiquant_scale`, not `scale`")
        int4_stand_ins.check_w4a16(rows, stack, antiquant_scale, antiquant_offset, output)
        return
    if stack.dtype == torch.int8 and antiquant_scale:
        expect(not scale and not per_token_scale, "float rows take `antiquant_scale`, not `scale`")
        _check_w8a16(rows, stack, antiquant_scale, antiquant_offset, output)
        return
    expect(not antiquant_scale and not antiquant_offset, "only float rows and integer weights take these")
    if on_310p():
        same_dtype([torch.float16], rows, stack)
        expect(outputs % 16 == 0, "N must be a multiple of 16")
    modelled(rows.is_floating_point() == stack.is_floating_point(), "float rows with a quantised weight")
    same_dtype([torch.int8, *(HALF if is_nz(stack) else FLOAT)], rows, stack)
    if rows.dtype == torch.int8:
        _check_int8_scales(rows, stack, scale, per_token_scale, output)
    else:
        expect(not scale and not per_token_scale, "a float product takes no scales")
        expect(output == rows.dtype, "a float product has the dtype of its rows")
    if is_nz(stack) and not on_310p():
        _check_whole_tiles(stack)


@stand_in(
    torch.ops.npu.npu_grouped_matmul.default,
    EVERY_CHIP,
    source="ops-transformer gmm/grouped_matmul/op_host/op_api/aclnn_grouped_matmul.cpp",
    limits=_grouped_matmul_limits,
)
def grouped_matmul(
    x,
    weight,
    bias,
    scale,
    antiquant_scale,
    antiquant_offset,
    per_token_scale,
    group_list,
    group_list_type,
    output_dtype,
):
    (rows,), (stack,) = x, weight
    groups = group_slices(group_list, group_list_type == 1, len(rows))
    is_w4a8 = (rows.dtype, stack.dtype) == (torch.int8, torch.int32)
    if antiquant_scale and stack.dtype == torch.int8:
        widened = (stack + antiquant_offset[0][:, None].float()) * antiquant_scale[0][:, None]
        output = _products(rows, widened.to(rows.dtype), groups)
    elif antiquant_scale:
        output = int4_stand_ins.w4a16_products(rows, stack, antiquant_scale[0], antiquant_offset[0], groups)
    elif is_w4a8:
        output = int4_stand_ins.w4a8_products(rows, stack, scale[0], bias[0], groups)
    else:
        output = _products(rows, stack, groups, scale[0] if scale else None)
    if per_token_scale:
        output *= per_token_scale[0][:, None]
    if bias and not is_w4a8:
        for number, group in enumerate(groups):
            output[group] += bias[0][number]
    dtype = DTYPES.get(output_dtype, rows.dtype)
    return [output.nan_to_num(_UNWRITTEN_INT32).int() if dtype == torch.int32 else output.to(dtype)]


def _swiglu_quant_limits(x, weight, group_list, weight_scale, x_scale):
    modelled(weight.dtype != torch.int32, "int4 weights")
    modelled(weight.dim() != 5, "a weight that has the shape of its tiles")
    same_dtype([torch.int8], x, weight)
    has_dims(x, [2], "x")
    has_dims(weight, [3], "weight")
    groups, inputs, outputs = weight.shape
    has_shape(x, [len(x), inputs], "x")
    # The call never looks at the weight's strides.
    expect(weight.is_contiguous(), "the weight must be transposed before it is tiled")
    _check_whole_tiles(weight)
    expect(outputs <= _MAX_SWIGLU_WIDTH, f"N must be at most {_MAX_SWIGLU_WIDTH}")
    expect(inputs <= MAX_INNER_AXIS, f"K must be at most {MAX_INNER_AXIS}")
    same_dtype(FLOAT, weight_scale)
    has_shape(weight_scale, [groups, outputs], "weight_scale")
    same_dtype([torch.float32], x_scale)
    has_shape(x_scale, [len(x)], "x_scale")
    _check_group_list(group_list)
    expect(len(group_list) <= groups, "each group needs a weight")


def _swiglu_quant(x, weight, weight_scale, x_scale, groups):
    return by_token(swiglu(_products(x, weight, groups, weight_scale).float() * x_scale[:, None]))


@stand_in(
    if_installed("npu::npu_grouped_matmul_swiglu_quant"),
    A2_A3,
    source="ops-transformer gmm/grouped_matmul_swiglu_quant/op_host/"
    "{grouped_matmul_swiglu_quant_def.cpp,op_api/aclnn_grouped_matmul_swiglu_quant.cpp}",
    limits=_swiglu_quant_limits,
    in_nz=("weight",),
)
def grouped_matmul_swiglu_quant(x, weight, group_list, weight_scale, x_scale):
    groups = group_slices(group_list, False, len(x))
    return *_swiglu_quant(x, weight, weight_scale, x_scale, groups), torch.tensor(torch.nan)


def _meta_refuses_its_own_default(operator):
    """In torch_npu 2.10.0, `dequant_dtype` defaults to CANN's number for float32, and Meta wants torch's."""
    return operator is not None and named_arguments(operator, (), {})["dequant_dtype"] == 0


def _swiglu_quant_v2_limits(x, weight, weight_scale, x_scale, group_list, dequant_dtype, group_list_type):
    modelled(dequant_dtype in (0, 6), "a dequant_dtype other than float32, by CANN's number or by torch's")
    expect(len(weight) == len(weight_scale) == 1, "torch_npu takes one stack of weights, and one of scales")
    expect(group_list_type in (0, 1), "group_list_type must be 0 or 1")
    stored_as([Tag.NZ], weight[0], "weight")
    stored_as([Tag.ND], weight_scale[0], "weight_scale")
    _swiglu_quant_limits(x, weight[0], group_list, weight_scale[0], x_scale)
    # The checks let 16-bit scales pass, but the kernel reads them as float32.
    same_dtype([torch.float32], weight_scale[0])


@stand_in(
    _SWIGLU_QUANT_V2,
    A2_A3,
    source="ops-transformer gmm/grouped_matmul_swiglu_quant_v2/{op_api/gmm_dsq_base.h,"
    "op_host/op_tiling/grouped_matmul_swiglu_quant_v2_fusion_tiling.cpp}; vllm-ascend csrc/gmm/"
    "grouped_matmul_swiglu_quant_v2/op_kernel/grouped_matmul_swiglu_quant_spilit_fusion.h",
    limits=_swiglu_quant_v2_limits,
    meta_needs=("dequant_dtype",) if _meta_refuses_its_own_default(_SWIGLU_QUANT_V2) else (),
)
def grouped_matmul_swiglu_quant_v2(x, weight, weight_scale, x_scale, group_list, group_list_type):
    groups = group_slices(group_list, group_list_type == 1, len(x))
    return _swiglu_quant(x, weight[0], weight_scale[0], x_scale, groups)


def _quant_grouped_matmul_dequant_limits(x, quantized_weight, weight_scale, group_list):
    same_dtype([torch.float16], x)
    same_dtype([torch.int8], quantized_weight)
    same_dtype([torch.float32, torch.int64], weight_scale)
    modelled(weight_scale.dtype == torch.float32, "packed scales")
    has_dims(x, [2], "x")
    modelled(quantized_weight.dim() == 3, "a weight that has the shape of its tiles")
    groups, outputs, inputs = quantized_weight.shape
    has_shape(x, [len(x), inputs], "x")
    expect(outputs % 16 == inputs % 16 == 0, "N and K must be multiples of 16")
    has_shape(weight_scale, [groups, outputs], "weight_scale")
    _check_group_list(group_list)
    expect(len(group_list) == groups, "each group needs a weight")


@stand_in(
    if_installed("npu::npu_quant_grouped_matmul_dequant"),
    P310,
    source="ops-transformer gmm/quant_grouped_matmul_dequant/"
    "{op_api/aclnn_quant_grouped_matmul_dequant.cpp,op_host/quant_grouped_matmul_dequant_tiling.cpp}",
    limits=_quant_grouped_matmul_dequant_limits,
    any_format=("quantized_weight",),
    contiguous=("quantized_weight",),
)
def quant_grouped_matmul_dequant(x, quantized_weight, weight_scale, group_list):
    integers, token_scales = by_token(x)
    output = _products(integers, quantized_weight.mT, group_slices(group_list, False, len(x)), weight_scale)
    return (output * token_scales[:, None]).to(x.dtype)
