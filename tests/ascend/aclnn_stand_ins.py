"""The `npu::` operators for norms, activations, batched matmuls, sampling and formats."""

import torch

from tests.ascend import attention_stand_ins, rotary_stand_ins, scatter_stand_ins  # noqa: F401
from tests.ascend.stand_in import (
    A2_A3,
    EVERY_CHIP,
    FLOAT,
    HALF,
    cann,
    chip,
    floats,
    modelled,
    same_dtype,
    stand_in,
    within,
)
from tests.emulator.memory import EmulatedMemory, Tag, expect

npu = torch.ops.npu
_ND, _NZ = 2, 29
_AS_IS, _SWAP_FIRST_TWO, _SWAP_LAST_TWO = [0, 1, 2], [1, 0, 2], [0, 2, 1]


def _check_norm(x, gamma, epsilon):
    expect(
        1 <= gamma.dim() <= x.dim() <= 8 and gamma.shape == x.shape[-gamma.dim() :],
        "gamma must match the last dimensions",
    )
    expect(epsilon >= 0, "epsilon must not be negative")


def _rms_norm_limits(x, gamma, epsilon):
    mixes_dtypes = chip() in A2_A3 and gamma.dtype == torch.float32
    same_dtype(floats(), x, x if mixes_dtypes else gamma)
    expect(x.numel(), "x must not be empty")
    _check_norm(x, gamma, epsilon)


@stand_in(
    npu.npu_rms_norm.default,
    EVERY_CHIP,
    "ops-nn norm/rms_norm/op_host/rms_norm_def.cpp, rms_norm_tiling.cpp",
    _rms_norm_limits,
)
def rms_norm(x, gamma, epsilon):
    rstd = (x.float().square().mean(tuple(range(-gamma.dim(), 0)), keepdim=True) + epsilon).rsqrt()
    normed = (x * rstd * gamma).to(x.dtype).contiguous()
    # Most of the 310P's kernels do not write rstd.
    return normed, rstd.fill_(torch.nan) if chip() == "310p" else rstd


def _add_rms_norm_limits(x1, x2, gamma, epsilon):
    same_dtype(floats(), x1, x2, gamma)
    expect(x1.shape == x2.shape, "x1 and x2 must have one shape")
    _check_norm(x1, gamma, epsilon)


@stand_in(
    npu.npu_add_rms_norm.default,
    EVERY_CHIP,
    "ops-nn norm/add_rms_norm/op_host/op_api/aclnn_add_rms_norm.cpp, "
    "norm/add_rms_norm/op_host/add_rms_norm_tiling.cpp, norm/add_rms_norm/op_kernel/add_rms_norm.h",
    _add_rms_norm_limits,
)
def add_rms_norm(x1, x2, gamma, epsilon):
    total = (x1 + x2).contiguous()
    return *rms_norm(total, gamma, epsilon), total


def _add_layer_norm_limits(x1, x2, gamma, beta, epsilon):
    same_dtype(floats(), x1, x2, gamma, beta)
    expect(x1.numel() and x1.shape == x2.shape, "x1 and x2 must have one shape, and not be empty")
    expect(gamma.shape == beta.shape, "gamma and beta must have one shape")
    _check_norm(x1, gamma, epsilon)


@stand_in(
    npu.npu_add_layer_norm.default,
    EVERY_CHIP,
    "ops-nn norm/add_layer_norm/op_host/add_layer_norm_def.cpp, add_layer_norm_tiling.cpp",
    _add_layer_norm_limits,
)
def add_layer_norm(x1, x2, gamma, beta, epsilon):
    total = x1.float() + x2.float()
    variance, mean = torch.var_mean(total, tuple(range(-gamma.dim(), 0)), correction=0, keepdim=True)
    rstd = (variance + epsilon).rsqrt()
    normed = ((total - mean) * rstd * gamma + beta).to(x1.dtype).contiguous()
    # The sum is written only with `additional_output`.
    return normed, mean, rstd, torch.full_like(normed, torch.nan)


def _swiglu_limits(x, dim):
    same_dtype(floats(), x)
    expect(-x.dim() <= dim < x.dim() and x.shape[dim] % 2 == 0, "dim must be an axis of even length")
    if chip() == "310p":
        # The tiling wants each half of a row in whole blocks of 64 bytes.
        step = 2 * 64 // x.element_size()
        expect(x.shape[dim:].numel() % step == 0, f"the width must be a multiple of {step}")


@stand_in(
    npu.npu_swiglu.default,
    EVERY_CHIP,
    "ops-nn activation/swi_glu/op_host/swi_glu_def.cpp, swi_glu_tiling.cpp",
    _swiglu_limits,
)
def swiglu(x, dim):
    first, second = x.float().chunk(2, dim)
    return (first * first.sigmoid() * second).to(x.dtype).contiguous()


def _clipped_swiglu_limits(x, dim, interleaved):
    same_dtype(FLOAT, x)
    expect(-x.dim() <= dim < x.dim() and x.shape[dim] % 2 == 0, "dim must be an axis of even length")
    modelled(not interleaved, "gates that alternate with their inputs")


@stand_in(
    npu.npu_clipped_swiglu.default,
    A2_A3,
    "ops-nn activation/clipped_swiglu/{op_host/clipped_swiglu_tiling.cpp,op_kernel/clipped_swiglu.hpp}",
    _clipped_swiglu_limits,
)
def clipped_swiglu(x, dim, alpha, limit, bias):
    first, second = x.float().chunk(2, dim)
    first = first.clamp(max=limit)
    gated = first / (1 + torch.exp(-alpha * first))
    return (gated * (second.clamp(-limit, limit) + bias)).to(x.dtype).contiguous()


def _batch_matmul_limits(x, weight, bias, perm_x1, perm_x2, perm_y):
    same_dtype(FLOAT, x, weight)
    expect(bias is None, "it takes no bias")
    expect(x.dim() == weight.dim() == 3 and x.numel() and weight.numel(), "both must be 3-D, and not empty")
    perm_x1 = perm_x1 or _AS_IS
    perm_x2 = perm_x2 or _AS_IS
    expect(perm_x1 in (_AS_IS, _SWAP_FIRST_TWO), "perm_x1 must be [0, 1, 2] or [1, 0, 2]")
    expect(perm_y in (None, _SWAP_FIRST_TWO), "perm_y must be [1, 0, 2]")
    rows_first = perm_x1 == _SWAP_FIRST_TWO
    expect(
        perm_x2 == _AS_IS or (perm_x2 == _SWAP_LAST_TWO and rows_first and cann() >= (9, 1)),
        "perm_x2 must be [0, 1, 2], or from CANN 9.1 [0, 2, 1] with a perm_x1 of [1, 0, 2]",
    )
    batch, inputs, outputs = (weight.shape[axis] for axis in perm_x2)
    expect((x.shape[perm_x1[0]], x.shape[2]) == (batch, inputs), "both must have the same batch and K")
    expect(max(batch, outputs) < 65536, "the batch and N must be below 65,536")
    expect(rows_first or inputs < 65536, "K must be below 65,536")
    if cann() < (9, 1):
        expect(inputs % 16 == outputs % 16 == 0, "before CANN 9.1, K and N must be multiples of 16")
        expect(not rows_first or batch * inputs < 65536, "before CANN 9.1, batch x K must be below 65,536")


@stand_in(
    npu.npu_transpose_batchmatmul.default,
    A2_A3,
    "ops-nn matmul/transpose_batch_mat_mul/op_api/aclnn_transpose_batch_mat_mul.cpp, "
    "matmul/transpose_batch_mat_mul/op_host/op_tiling/transpose_batch_mat_mul_base_tiling.cpp",
    _batch_matmul_limits,
    # The Meta kernel asks an installed CANN whether it takes this argument.
    meta_refuses=("perm_x2",),
)
def transpose_batchmatmul(x, weight, perm_x1, perm_x2):
    product = x.float().permute(perm_x1 or _AS_IS) @ weight.float().permute(perm_x2 or _AS_IS)
    return product.transpose(0, 1).to(x.dtype).contiguous()


def _top_k_top_p_limits(logits, p, k):
    same_dtype(FLOAT, logits)
    expect(logits.dim() == 2 and (p is not None or k is not None), "2-D logits, and p or k, are needed")
    if p is not None:
        same_dtype(FLOAT, logits, p)
    if k is not None:
        same_dtype([torch.int32], k)
    expect(all(each is None or each.shape == (len(logits),) for each in (p, k)), "p and k must be [rows]")


@stand_in(
    npu.npu_top_k_top_p.default,
    A2_A3,
    "ops-nn index/apply_top_k_top_p_with_sorted/op_host/op_api/aclnn_apply_top_k_top_p.cpp, "
    "index/apply_top_k_top_p_with_sorted/op_kernel/apply_top_k_top_p_with_sorted.h",
    _top_k_top_p_limits,
    # The schema and aclnn let k be None, but the Meta kernel does not.
    meta_needs=("k",),
)
def top_k_top_p(logits, p, k):
    ascending, order = logits.sort(stable=True)
    if k is not None:
        # The kernel reads the k-th largest logit without checking k.
        within(k - 1, logits.shape[1], "k - 1")
        kth = ascending.gather(1, logits.shape[1] - k.long()[:, None])
        ascending = ascending.masked_fill(ascending < kth, -torch.inf)
    if p is not None:
        dropped = ascending.float().softmax(-1).cumsum(-1) <= 1 - p.float()[:, None]
        dropped[:, -1] = False
        ascending = ascending.masked_fill(dropped, -torch.inf)
    return torch.empty_like(logits).scatter(1, order, ascending)


def _format_cast_limits(x, acl_format):
    modelled(acl_format in (_ND, _NZ), f"the format {acl_format}")
    modelled(
        x.is_contiguous() and x.dim() >= 2 and x.dtype in (*HALF, torch.int8),
        "anything but a contiguous matrix of 8 or 16 bits",
    )
    memory = EmulatedMemory.current()
    if memory.capture is not None:
        launches_nothing = (memory.tag_of(x) is Tag.NZ) == (acl_format == _NZ)
        expect(launches_nothing, "a legacy operator cannot run during graph capture")


@stand_in(
    npu.npu_format_cast.default,
    EVERY_CHIP,
    "pytorch torch_npu/csrc/aten/common/FormatCastKernelNpu.cpp, torch_npu/csrc/framework/OpCommand.cpp",
    _format_cast_limits,
    any_format=("x",),
)
def format_cast(x, acl_format):
    memory = EmulatedMemory.current()
    keeps_nz = acl_format == _NZ and memory.internal_formats_allowed
    return memory.tag(x.clone(), Tag.NZ if keeps_nz else Tag.ND)
