"""The dense matmul with 4-bit or int8 weights, and the 4-bit forms of the grouped one.

A 4-bit weight is int32. A word holds eight signed values of neighbouring outputs, from its lowest bits up.
"""

import torch

from tests.ascend.operand_checks import (
    MAX_INNER_AXIS,
    has_dims,
    has_shape,
    in_every_release,
    is_nz,
    is_transposed,
    on_310p,
    stored_as,
)
from tests.ascend.stand_in import A2_A3, HALF, P310, modelled, same_dtype, stand_in
from tests.emulator.memory import Tag, expect

VALUES_PER_WORD = 8
_GROUP_STEP = 32
# The cube multiplies 4-bit values in tiles of this depth, and an NZ weight's tiles have this width.
_INT4_TILE = 64
_MAX_W4A8_INPUTS = 18432


def unpack(words):
    """Follows `convert_to_int4_pack` in op-plugin's ConvertWeightToINT4PackKernelNpuOpApi.cpp."""
    nibbles = (words[..., None] >> torch.arange(0, 32, 4, dtype=torch.int32)) & 15
    return torch.where(nibbles < 8, nibbles, nibbles - 16).flatten(-2)


def _widen(words, scales, offsets, group_size):
    """The kernels add the offset, multiply by the scale, and round to the scales' dtype. Gives [K, N]."""
    values = (unpack(words) if words.dtype == torch.int32 else words).float()
    groups = torch.arange(len(values)) // group_size
    if offsets is not None:
        values += offsets.view(-1, values.shape[1])[groups].float()
    return (values * scales.view(-1, values.shape[1])[groups].float()).to(scales.dtype)


def _weight_quant_limits(
    x, weight, antiquant_scale, antiquant_offset, quant_scale, quant_offset, bias, antiquant_group_size
):
    modelled(quant_scale is None and quant_offset is None, "an int8 output")
    same_dtype(HALF, x, antiquant_scale)
    same_dtype([torch.int8, torch.int32], weight)
    has_dims(x, [2], "x")
    has_dims(weight, [2], "weight")
    modelled(not is_transposed(x) and not is_transposed(weight), "a transposed factor")
    # Unlike most calls, this one refuses a strided tensor and does not copy it.
    for tensor in (x, weight, antiquant_scale, antiquant_offset, bias):
        expect(tensor is None or tensor.is_contiguous(), "every tensor must be contiguous")
    inputs = x.shape[1]
    outputs = weight.shape[1] * (VALUES_PER_WORD if weight.dtype == torch.int32 else 1)
    expect(len(weight) == inputs, "x and weight must have the same K")
    expect(min(len(x), inputs, outputs) > 0, "no axis may be empty")
    expect(max(inputs, outputs) <= MAX_INNER_AXIS, f"K and N must be at most {MAX_INNER_AXIS}")
    if antiquant_group_size:
        is_valid = 0 < antiquant_group_size < inputs and antiquant_group_size % _GROUP_STEP == 0
        expect(is_valid, f"the group size must be a multiple of {_GROUP_STEP} below K")
        has_shape(antiquant_scale, [-(-inputs // antiquant_group_size), outputs], "antiquant_scale")
    else:
        modelled(antiquant_scale.numel() > 1, "one scale for the whole weight")
        expect(antiquant_scale.shape in ((outputs,), (1, outputs)), "each output needs one scale")
    if antiquant_offset is not None:
        same_dtype([x.dtype], antiquant_offset)
        has_shape(antiquant_offset, antiquant_scale.shape, "antiquant_offset")
    if bias is not None:
        same_dtype([torch.float32 if x.dtype == torch.bfloat16 else torch.float16], bias)
        expect(bias.shape in ((outputs,), (1, outputs)), "each output needs one bias")


@stand_in(
    torch.ops.npu.npu_weight_quant_batchmatmul.default,
    A2_A3,
    source="ops-nn matmul/weight_quant_batch_matmul_v2/"
    "{op_host/op_api/aclnn_weight_quant_batch_matmul_v2.cpp,"
    "op_host/op_tiling/weight_quant_batch_matmul_v2_tiling.cpp,op_kernel/anti_quant.h}; "
    "op-plugin op_plugin/ops/opapi/WeightQuantBatchMatmulV2KernelNpuOpApi.cpp",
    limits=_weight_quant_limits,
    # The 310P has this call for int8 weights only.
    unmodelled_chips=P310,
)
def weight_quant_batchmatmul(x, weight, antiquant_scale, antiquant_offset, bias, antiquant_group_size):
    widened = _widen(weight, antiquant_scale, antiquant_offset, antiquant_group_size or len(weight))
    product = x.float() @ widened.float()
    return (product if bias is None else product + bias.float()).to(x.dtype)


# The forms of `npu_grouped_matmul`. They follow these files in ops-transformer's gmm/grouped_matmul:
# aclnn_grouped_matmul.cpp, grouped_matmul_tiling.cpp, and the kernels grouped_matmul_antiquant*.h.


def _only_tensor(tensors, name):
    expect(tensors and len(tensors) == 1, f"one stack of weights needs one tensor as {name}")
    stored_as([Tag.ND], tensors[0], name)
    return tensors[0]


def _check_scale_groups(scales, stack, name):
    """The call takes no group size. It divides K by the number of groups, so no group can be shorter."""
    experts, inputs, words = stack.shape
    has_dims(scales, [3], name)
    has_shape(scales, [experts, scales.shape[1], words * VALUES_PER_WORD], name)
    expect(scales.shape[1] and inputs % scales.shape[1] == 0, "the number of groups must divide K")


def check_w4a16(rows, stack, antiquant_scale, antiquant_offset, output):
    expect(not on_310p(), "this chip takes no quantised weights here")
    same_dtype(HALF, rows)
    expect(output == rows.dtype, "the product has the dtype of its rows")
    expect(not is_nz(stack), "a 4-bit weight for float rows cannot be NZ")
    modelled(stack.is_contiguous(), "a transposed 4-bit weight")
    scales = _only_tensor(antiquant_scale, "antiquant_scale")
    in_every_release(antiquant_offset, "antiquant_offset is required")
    offsets = _only_tensor(antiquant_offset, "antiquant_offset")
    same_dtype([rows.dtype], scales, offsets)
    modelled(scales.dim() != 2, "scales without an axis for their groups")
    _check_scale_groups(scales, stack, "antiquant_scale")
    has_shape(offsets, scales.shape, "antiquant_offset")


def w4a16_products(rows, stack, scales, offsets, groups):
    output = rows.new_full((len(rows), scales.shape[2]), torch.nan)
    group_size = rows.shape[1] // scales.shape[1]
    for expert, group in enumerate(groups):
        if group.stop > group.start:
            widened = _widen(stack[expert], scales[expert], offsets[expert], group_size)
            output[group] = (rows[group].float() @ widened.float()).to(rows.dtype)
    return output


def check_w4a8(rows, stack, scale, bias, per_token_scale, are_counts, output):
    """aclnn checks almost nothing of this form, so most rules say how the kernel reads its arguments."""
    expect(not on_310p(), "this chip takes no quantised weights here")
    expect(output in HALF, f"a W4A8 product cannot be {output}")
    expect(are_counts, "the kernel reads group_list as counts, whatever group_list_type says")
    modelled(stack.is_contiguous(), "a transposed 4-bit weight")
    experts, inputs, words = stack.shape
    outputs = words * VALUES_PER_WORD
    expect(inputs % _INT4_TILE == 0, f"K must be a multiple of {_INT4_TILE}")
    expect(inputs <= _MAX_W4A8_INPUTS, f"K must be at most {_MAX_W4A8_INPUTS}")
    expect(not is_nz(stack) or outputs % _INT4_TILE == 0, f"an NZ weight's N must divide by {_INT4_TILE}")
    scales = _only_tensor(scale, "scale")
    same_dtype([torch.int64], scales)
    _check_scale_groups(scales, stack, "scale")
    modelled(inputs // scales.shape[1] % _INT4_TILE == 0, "groups that start inside a tile")
    biases = _only_tensor(bias, "bias")
    same_dtype([torch.float32], biases)
    has_shape(biases, [experts, outputs], "bias")
    token_scales = _only_tensor(per_token_scale, "per_token_scale")
    same_dtype([torch.float32], token_scales)
    has_shape(token_scales, [len(rows)], "per_token_scale")


def w4a8_products(rows, stack, scales, biases, groups):
    """Before the rows' own scales. The kernel multiplies each half of an int8 input by itself.

    An input is 16 * high + low + 8, with both halves from -8 to 7. The bias must supply the term of the 8.
    """
    expect(not (scales >> 32).any(), "a scale's upper 32 bits must be zero")
    # The cube's output stage reads only the first 19 bits of a scale.
    factors = (scales & 0xFFFFE000).int().view(torch.float32)
    # For many rows with one scale for each output, the tiling picks an int8 kernel that ignores the bias.
    mean_rows = len(rows) // len(stack)
    as_int8 = scales.shape[1] == 1 and mean_rows and scales.shape[2] // mean_rows <= 4
    output = torch.full((len(rows), scales.shape[2]), torch.nan)
    for expert, group in enumerate(groups):
        if group.stop == group.start:
            continue
        values = unpack(stack[expert]).float()
        integers = rows[group].int()
        if as_int8:
            output[group] = integers.float() @ values * factors[expert]
        else:
            high = _sum_groups_in_float16(integers >> 4, values, factors[expert])
            low = _sum_groups_in_float16((integers & 15) - 8, values, factors[expert])
            output[group] = 16 * high + low + biases[expert]
    return output


def _sum_groups_in_float16(halves, values, factors):
    total = torch.zeros(len(halves), values.shape[1], dtype=torch.float16)
    groups = len(factors)
    for x, weight, factor in zip(halves.chunk(groups, 1), values.chunk(groups), factors, strict=True):
        total += (x.float() @ weight * factor).half()
    return total.float()
