"""torch_npu's fused calls and HCCL's collectives. The stand-ins, not these rules, check their dtypes.

A fused call's main kernel has the operator's name and comes last. It counts each tensor whole, so a caller
that knows the lengths, slots or groups can put the touched part in its place.
"""

from tests.ascend.costs.kernels import Unit
from tests.ascend.costs.launcher import rule
from tests.ascend.costs.matmuls import take_factor
from tests.ascend.costs.operands import operands_in, temporary
from tests.ascend.costs.reductions import sort_last_axis


def _definition(repository, folder):
    return f"{repository} {folder}/op_host/{folder.rpartition('/')[2]}_def.cpp"


def _nn(folder):
    return _definition("ops-nn", folder)


def _transformer(folder):
    return _definition("ops-transformer", folder)


def _plugin(file):
    """For a kernel whose own source we could not read. It is assumed to need contiguous inputs."""
    return f"op-plugin op_plugin/ops/opapi/{file}"


# One AI Core kernel each, after a copy of every strided input.
_FUSED = {
    "npu_rms_norm": _nn("norm/rms_norm"),
    "npu_add_rms_norm": _nn("norm/add_rms_norm"),
    "npu_add_rms_norm_dynamic_quant": _nn("norm/add_rms_norm_dynamic_quant"),
    "npu_add_layer_norm": _nn("norm/add_layer_norm"),
    "npu_swiglu": _nn("activation/swi_glu"),
    "npu_clipped_swiglu": _nn("activation/clipped_swiglu"),
    "npu_dequant_swiglu_quant": _nn("quant/dequant_swiglu_quant"),
    "npu_dynamic_quant": _nn("quant/dynamic_quant"),
    "npu_quantize": _nn("quant/ascend_quant_v2"),
    "npu_trans_quant_param": _nn("quant/trans_quant_param_v2"),
    # Its stand-in refuses a strided input, as the call does.
    "npu_weight_quant_batchmatmul": _nn("matmul/weight_quant_batch_matmul_v2"),
    "npu_transpose_batchmatmul": _nn("matmul/transpose_batch_mat_mul"),
    "npu_apply_rotary_pos_emb": _transformer("posembedding/apply_rotary_pos_emb"),
    "npu_interleave_rope": _transformer("posembedding/interleave_rope"),
    "npu_fused_infer_attention_score": _transformer("attention/fused_infer_attention_score"),
    "npu_fused_infer_attention_score_v2": _transformer("attention/fused_infer_attention_score"),
    "npu_lightning_indexer": _transformer("attention/lightning_indexer"),
    "npu_sparse_flash_attention": _transformer("attention/sparse_flash_attention"),
    "npu_moe_gating_top_k": _transformer("moe/moe_gating_top_k"),
    "npu_moe_gating_top_k_softmax": _transformer("moe/moe_gating_top_k_softmax"),
    "npu_moe_gating_top_k_softmax_v2": _transformer("moe/moe_gating_top_k_softmax_v2"),
    "npu_moe_init_routing_v2": _transformer("moe/moe_init_routing_v3"),
    "npu_moe_token_unpermute": _transformer("moe/moe_token_unpermute"),
    "npu_moe_finalize_routing": _transformer("moe/moe_finalize_routing_v2"),
    "npu_moe_distribute_dispatch_v2": _transformer("mc2/moe_distribute_dispatch_v2"),
    "npu_moe_distribute_combine_v2": _transformer("mc2/moe_distribute_combine_v2"),
    "npu_grouped_matmul_swiglu_quant": _transformer("gmm/grouped_matmul_swiglu_quant"),
    "npu_grouped_matmul_swiglu_quant_v2": _plugin("GroupedMatmulSwigluQuantV2NpuOpapi.cpp"),
    "npu_quant_grouped_matmul_dequant": _plugin("QuantGroupedMatmulDequantNpuOpApi.cpp"),
    "npu_kv_rmsnorm_rope_cache": _plugin("KvRmsNormRopeCacheNpuOpApi.cpp"),
    "npu_kv_rmsnorm_rope_cache_v2": _plugin("KvRmsNormRopeCacheNpuOpApi.cpp"),
    "npu_scatter_pa_kv_cache": _plugin("ScatterPaKvCacheNpuOpApi.cpp"),
    "npu_recurrent_gated_delta_rule": _plugin("RecurrentGatedDeltaRuleKernelNpuOpApi.cpp"),
    "npu_chunk_gated_delta_rule": _plugin("ChunkGatedDeltaRuleKernelNpuOpApi.cpp"),
}
# The forms that torchair traces, and the arguments that they clone.
_FUNCTIONAL = {
    "npu_scatter_pa_kv_cache_functional": ("key_cache", "value_cache"),
    "npu_recurrent_gated_delta_rule_functional": ("state",),
    "npu_kv_rmsnorm_rope_cache_v2_functional": ("k_cache", "ckv_cache"),
}
_ATB = (
    "_npu_reshape_and_cache _npu_flash_attention _npu_flash_attention_v3 _npu_flash_attention_unpad "
    "_npu_paged_attention _npu_paged_attention_splitfuse _npu_paged_attention_splitfuse_v2"
)
_HCCL = "pytorch torch_npu/csrc/distributed/ProcessGroupHCCL.cpp"


def _inputs(launcher, arguments, but=()):
    given = operands_in([value for key, value in arguments.items() if key not in but])
    return [operand if operand.is_nz else launcher.contiguous(operand) for operand in given]


def _fused(launcher, name, arguments, result):
    launcher.launch(name, Unit.AI_CORE, _inputs(launcher, arguments), result)


def _functional(launcher, name, arguments, result):
    for key in _FUNCTIONAL[name]:
        launcher.run("TensorMove", arguments[key], arguments[key])
    _fused(launcher, name, arguments, result)


for _name, _source in _FUSED.items():
    rule(_name, _source, "npu")(_fused)
for _name in _FUNCTIONAL:
    rule(_name, _FUSED[_name.removesuffix("_functional")], "npu")(_functional)
for _name in ("npu_fused_infer_attention_score", "npu_fused_infer_attention_score_v2"):
    rule(_name, _FUSED[_name], "air")(_fused)


@rule(_ATB, "op-plugin op_plugin/utils/custom_functions/atb/AtbCommon.h", "atb")
def atb_call(launcher, name, arguments):
    """These write into their arguments."""
    _fused(launcher, name, arguments, ())


@rule(
    "npu_mrope",
    "ops-transformer posembedding/rope_with_sin_cos_cache/op_host/op_api/aclnn_rope_with_sin_cos_cache.cpp",
    "npu",
)
def rotary(launcher, name, positions, query, key, cos_sin_cache, result):
    """It is given the row strides of the query and the key, and reads one row of angles for each position."""
    angles = temporary((positions.elements, cos_sin_cache.shape[1]), launcher.contiguous(cos_sin_cache).dtype)
    launcher.launch(name, Unit.AI_CORE, positions, query, key, angles, result)


@rule(
    "npu_top_k_top_p",
    "ops-nn index/apply_top_k_top_p_with_sorted/op_host/op_api/aclnn_apply_top_k_top_p.cpp",
    "npu",
)
def top_k_top_p(launcher, name, logits, arguments, result):
    in_order = sort_last_axis(launcher, launcher.contiguous(logits))
    launcher.launch(name, Unit.AI_CORE, in_order, _inputs(launcher, arguments, but=["logits"]), result)


@rule("npu_quant_matmul", "ops-nn matmul/quant_batch_matmul_v3/op_api/aclnn_quant_matmul_v4.cpp", "npu")
def quant_matmul(launcher, name, x1, x2, arguments, result):
    factors = [take_factor(launcher, factor) for factor in (x1, x2)]
    if launcher.is_310p and not x2.is_nz:
        if not x2.is_transposed:
            launcher.transpose(x2, -2)
        launcher.change_format(x2)
    launcher.launch(name, Unit.AI_CORE, factors, _inputs(launcher, arguments, but=["x1", "x2"]), result)


@rule(
    "npu_grouped_matmul", "ops-transformer gmm/grouped_matmul/op_host/op_api/aclnn_grouped_matmul.cpp", "npu"
)
def grouped_matmul(launcher, name, weight, arguments, result):
    weights = [take_factor(launcher, each) for each in weight]
    for each in weights:
        if launcher.is_310p and not each.is_nz:
            launcher.change_format(each)
    launcher.launch(name, Unit.AI_CORE, weights, _inputs(launcher, arguments, but=["weight"]), result)


@rule("npu_format_cast", "pytorch torch_npu/csrc/aten/common/FormatCastKernelNpu.cpp", "npu")
def format_cast(launcher, name, x, result):
    launcher.launch(name, Unit.LEGACY, x, result)


@rule("all_reduce all_gather_into_tensor reduce_scatter_tensor all_to_all_single", _HCCL, "_c10d_functional")
def collective(launcher, name, x, in_place, result):
    x = launcher.contiguous(x)
    if name == "all_reduce" and not in_place and not x.is_temporary:
        # HCCL reduces in place, so torch's functional form clones its input.
        launcher.run("TensorMove", x, x)
    launcher.launch(name, Unit.COLLECTIVE, x, result)


@rule("allreduce _allgather_base _reduce_scatter_base alltoall_base broadcast", _HCCL, "c10d")
def collective_on_given_tensors(launcher, name, arguments):
    tensors = _inputs(launcher, arguments)
    launcher.launch(name, Unit.COLLECTIVE, tensors * 2 if "tensors" in arguments else tensors)


@rule("wait_tensor", _HCCL, "_c10d_functional")
def wait(launcher):
    """One stream waits for another, which is no kernel."""
