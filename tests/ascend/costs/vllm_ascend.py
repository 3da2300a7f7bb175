"""The kernels that vllm-ascend launches in one layer of a decode step, as a yardstick for ours.

They are counted by reading vllm-ascend 182b75ea and vLLM 0.27.1, the release that it pins; nothing ran on a
chip. Paths are under `vllm_ascend/` unless they start with `vllm/`. The step has 32 streams and replays a
graph at default settings. A layer is one from the middle of a run of its kind, and goes from its input norm
to its last collective.

- A stock call, a collective, a cast and a copy of a strided view are one kernel each. Views are free, and so
  is a copy onto the same address. Format conversions inside a matmul and the steps of a collective are not
  counted, nor are the extra kernels that come from tracing with Inductor's decompositions.
- A kernel of vllm-ascend's own counts as the shortest stock sequence with the same inputs and outputs. That
  sequence may use constants made at load and indices made once a step. Its entries start with the name of
  the kernel that they replace.
"""


def _own(kernel, *stock_sequence):
    return [f"{kernel}: {stock}" for stock in stock_sequence]


ALL_REDUCE = ["all_reduce"]

# Norms

# ops/layernorm.py, AscendRMSNorm.forward_oot
ADD_NORM = _own("npu_add_rms_norm_bias", "npu_add_rms_norm")
# compilation/passes/norm_quant_fusion_pass.py joins a norm to the quantisation that follows it.
ADD_NORM_QUANT = ["npu_add_rms_norm_dynamic_quant"]
# ops/layernorm.py, AscendGemmaRMSNorm.forward_oot
GEMMA_ADD_NORM = ["add 1 to the weight", *ADD_NORM]
# _310p/ops/layernorm.py, AscendGemmaRMSNorm310.forward_oot
GEMMA_NORM_310P = ["add 1 to the weight", "npu_rms_norm"]
GEMMA_ADD_NORM_310P = ["add the residual", *GEMMA_NORM_310P]
# vllm/model_executor/models/granite.py, GraniteDecoderLayer.forward
SCALED_ADD_NORM = ["scale the branch", "add the residual", "npu_rms_norm"]

# Projections

# quantization/methods/w8a8_dynamic.py, AscendW8A8DynamicLinearMethod.apply
INT8_LINEAR = ["npu_dynamic_quant", "npu_quant_matmul"]
# vllm/model_executor/models/qwen2.py, Qwen2MLP.forward, with ops/activation.py
MLP = ["matmul gate_up", "npu_swiglu", "matmul down"]


def _lora(*modules):
    """lora/punica_npu.py, add_lora_linear. Its own kernels have no stock equal, and count as one each."""
    return [f"{step} for {module}" for module in modules for step in ("zeros", "shrink", "expand")]


# Attention

# One gather of head-sized rows leaves q, k, v and any gate contiguous. npu_qkv_rms_norm_rope_cache does not
# serve here, because it gives k and v only to a cache in the NZ layout, and vllm-ascend's cache is ND.
SPLIT_NORM_ROPE = ["index_select the heads", "npu_rms_norm q", "npu_rms_norm k", "npu_mrope"]
# compilation/passes/qknorm_rope_fusion_pass.py, and ops/triton/linearnorm/split_qkv_rmsnorm_rope.py
QK_NORM_ROPE = _own("qkv_rmsnorm_rope", *SPLIT_NORM_ROPE)
# attention/attention_v1.py, AscendAttentionBackendImpl.reshape_and_cache and full_graph_fia
PAGED_ATTENTION = ["npu_scatter_pa_kv_cache", "npu_fused_infer_attention_score"]
# The same file, AscendC8AttentionBackendImpl._quantize_kv_to_int8. It takes only static scales.
ROUND_KV = [f"{step} {part}" for part in "kv" for step in ("mul", "add", "round", "clamp", "cast")]
OUTPUT_GATE = ["sigmoid of the gate", "mul by the gate"]

# patch/worker/patch_qwen3_5.py, AscendQwen3NextAttention.forward
GATED_ATTENTION = [
    "matmul qkv",
    "index cos_sin_cache",
    "add 1 to the q norm's weight",
    "add 1 to the k norm's weight",
    *_own("triton_split_qkv_rmsnorm_mrope", *SPLIT_NORM_ROPE),
    *PAGED_ATTENTION,
    *OUTPUT_GATE,
    "matmul o",
    *ALL_REDUCE,
]

GATED_ATTENTION_310P = [
    # vllm/model_executor/models/qwen3_next.py, Qwen3NextAttention._project_qkv_gate
    "matmul qkv",
    "copy q",
    "copy the gate",
    *GEMMA_NORM_310P,
    "copy k",
    *GEMMA_NORM_310P,
    # _310p/ops/rotary_embedding.py, AscendMRotaryEmbedding310.forward_oot, on 64 of 256 dimensions
    "copy the rotary part of q",
    "copy the rotary part of k",
    "npu_apply_rotary_pos_emb",
    "copy the rest of q",
    "cat q",
    "copy the rest of k",
    "cat k",
    # device/device_op.py, Ascend310PDeviceAdaptor.reshape_and_cache
    "copy v",
    "_npu_reshape_and_cache",
    # _310p/attention/attention_v1.py, AscendAttentionBackendImpl310.forward_paged_attention
    "_npu_paged_attention",
    *OUTPUT_GATE,
    "matmul o",
    *ALL_REDUCE,
]

# The gated delta rule

# ops/gdn.py, AscendGatedDeltaNetAttention.forward. The 310P runs the same steps in
# vllm/model_executor/layers/mamba/gdn/qwen_gdn_linear_attn.py, QwenGatedDeltaNetAttention.forward_cuda.
DELTA_INPUTS = ["matmul qkvz", "matmul ba", "copy b", "copy a", "zeros for the output"]
# The window is [4, tokens, channels], so its last three taps are the new state without a copy.
CAUSAL_CONVOLUTION = [
    "index_select the state into the window",
    "copy x into the window",
    "npu_scatter_nd_update_ the state",
    "mul by the float32 weight",
    "sum the taps",
    "silu",
    "cast to the model's dtype",
]
# QwenGatedDeltaNetAttention.rearrange_mixed_qkv
SPLIT_QKV = ["copy q", "copy k", "copy v", "cat q, k and v"]
GATED_NORM = ["npu_rms_norm", "silu of z", "mul by z"]

# ops/gdn.py, AscendGatedDeltaNetAttention._forward_core
DELTA_RULE = [
    *DELTA_INPUTS,
    *_own("npu_causal_conv1d_custom", *CAUSAL_CONVOLUTION),
    *SPLIT_QKV,
    *_own("fused_gdn_gating", "add dt_bias", "softplus", "mul by -exp(A_log)", "sigmoid of b"),
    *_own("l2norm_fwd", "npu_rms_norm q"),
    *_own("l2norm_fwd", "npu_rms_norm k"),
    # The stock kernel is taken as equal, though its state is bfloat16 where vllm-ascend's is float32.
    *_own("npu_recurrent_gated_delta_rule", "npu_recurrent_gated_delta_rule"),
    "copy into the output",
    "copy z",
    *_own("layer_norm_fwd_npu", *GATED_NORM),
    "matmul out",
    *ALL_REDUCE,
]

# _310p/ops/fla/fused_gdn_gating.py, fused_gdn_gating_pytorch
DELTA_GATES_310P = [
    "cast a to float32",
    "cast b to float32",
    "cast dt_bias to float32",
    "copy the expanded dt_bias",
    "add dt_bias",
    "mul by softplus's beta",
    "le softplus's threshold",
    "exp",
    "log1p",
    "mul by 1 / beta",
    "where",
    "copy the expanded A_log",
    "exp of A_log",
    "neg",
    "mul by -exp(A_log)",
    "sigmoid of b",
    "cast beta to float16",
]
# _310p/ops/fla/l2norm.py, l2norm_310p. The weight's cache compares devices by identity, so it always misses.
L2_NORM_310P = ["full for the weight", "npu_rms_norm"]
# The state is float16. The value heads that share a key head are rows of one matrix, so k and q need no copy.
RECURRENCE_310P = [
    "index_select the state",
    "exp of g",
    "mul the state by the float32 decay",
    "cast the state to float16",
    "bmm the state and k",
    "sub from v",
    "mul by beta",
    "addcmul the outer product with k",
    "npu_scatter_nd_update_ the state",
    "bmm the state and q",
    "mul by the scale",
]

# _310p/ops/fla/gdn_310.py, _forward_core and npu_recurrent_gated_delta_rule_310
DELTA_RULE_310P = [
    *DELTA_INPUTS,
    *_own("npu_causal_conv1d_310", *CAUSAL_CONVOLUTION),
    *SPLIT_QKV,
    *DELTA_GATES_310P,
    *L2_NORM_310P,
    *L2_NORM_310P,
    "sub for the lengths",
    "clamp_min the state indices",
    *_own("npu_recurrent_gated_delta_rule_310", *RECURRENCE_310P),
    "copy into the output",
    "copy z",
    # _310p/ops/layernorm.py, AscendRMSNormGated310.forward_oot
    *GATED_NORM,
    "matmul out",
    *ALL_REDUCE,
]

# Latent attention

# attention/mla_v1.py, AscendMLAImpl. MLAPO is off, because on an A3 it takes only static W8A8. The fusion
# passes do not see inside this operator, so the input norm stays apart from the first quantisation.
MLA = [
    # forward and _mla_preprocess
    "zeros for o_proj's input",
    *INT8_LINEAR,
    "copy the query latent",
    "npu_rms_norm",
    "copy the KV latent",
    # _q_proj_and_k_up_proj and rope_single
    *INT8_LINEAR,
    "copy q_nope",
    "bmm with W_UK",
    "copy q_pe",
    "npu_interleave_rope",
    # exec_kv_decode
    "cast the slots to int64",
    "npu_kv_rmsnorm_rope_cache",
    # _forward_decode and _v_up_proj
    "copy the absorbed query to token-major",
    "npu_fused_infer_attention_score_v2",
    "npu_transpose_batchmatmul with W_UV",
    # forward
    "copy into o_proj's input",
    *INT8_LINEAR,
    "copy into the output",
]

# In float, with 10 heads on a rank, which _forward_decode pads to 16.
PADDED_MLA = [
    *(kernel for kernel in MLA if kernel != "npu_dynamic_quant"),
    "pad q_nope",
    "pad q_pe",
]

# attention/sfa_v1.py, AscendSFAImpl.forward. Its fused prologs need static W8A8 or a decode-only server.
SPARSE_MLA = [
    *INT8_LINEAR,
    "copy the query latent",
    "npu_rms_norm",
    # exec_kv
    "copy the KV latent",
    "cast the slots to int64",
    "npu_kv_rmsnorm_rope_cache",
    # _q_proj_and_k_up_proj and rope_single
    *INT8_LINEAR,
    "copy q_nope",
    "bmm with W_UK",
    "copy q_pe",
    "npu_interleave_rope",
    "copy the absorbed query to token-major",
    *_own("npu_sparse_flash_attention", "npu_sparse_flash_attention"),
    *_own("batch_matmul_transpose", "npu_transpose_batchmatmul"),
    *INT8_LINEAR,
    "copy into the output",
]
INDEXER = [
    # indexer_select_pre_process
    "matmul wk and weights_proj",
    "copy k",
    "layer_norm",
    *_own("rope_forward_triton_siso", "npu_mrope"),
    "npu_scatter_nd_update_",
    # indexer_select_post_process
    "matmul wk and weights_proj",
    *INT8_LINEAR,
    *_own("rope_forward_triton_siso", "npu_mrope"),
    "copy the weights",
    "npu_lightning_indexer",
]

# Experts

# ops/fused_moe/router/fused_topk_router.py, AscendFusedTopKRouter._compute_routing
SOFTMAX_ROUTER = ["matmul router", *_own("moe_gating_top_k", "npu_moe_gating_top_k_softmax_v2")]
# _310p/fused_moe/grouped_topk_router.py, AscendGroupedTopKRouter310._compute_routing
SOFTMAX_ROUTER_310P = [
    "matmul router",
    "npu_moe_gating_top_k_softmax",
    "sum the weights",
    "div by the sum",
    "mul by the routed scale",
]
# ops/fused_moe/token_dispatcher.py, TokenDispatcherWithAllGather. Two A2s or 310Ps do not use MC2.
LOCAL_DISPATCH = [
    "index expert_map",
    "ne -1",
    "cast the mask",
    "mul the weights by the mask",
    "npu_moe_init_routing_v2",
]
# device/device_op.py, BaseDeviceAdaptor.npu_moe_token_unpermute
LOCAL_COMBINE = ["abs of the row indices", "npu_moe_token_unpermute"]
# ops/fused_moe/moe_mlp.py, unquant_apply_mlp and quant_apply_mlp
EXPERTS = ["npu_grouped_matmul gate_up", "npu_swiglu", "npu_grouped_matmul down"]
INT8_EXPERTS = [
    *_own("grouped_matmul_swiglu_quant_weight_nz", "npu_grouped_matmul_swiglu_quant"),
    "npu_grouped_matmul down",
]
# ops/fused_moe/shared_experts.py, part1 and part2, and then the sum in vLLM's MoERunner.forward
GATED_SHARED_EXPERT = [*MLP, "matmul the expert's gate", *OUTPUT_GATE, "add the shared expert"]

INT8_MOE = [
    *SOFTMAX_ROUTER,
    *LOCAL_DISPATCH,
    "cumsum the counts",
    *INT8_EXPERTS,
    *LOCAL_COMBINE,
    *ALL_REDUCE,
]
SHARED_MOE = [*SOFTMAX_ROUTER, *LOCAL_DISPATCH, *EXPERTS, *LOCAL_COMBINE, *GATED_SHARED_EXPERT, *ALL_REDUCE]
SHARED_MOE_310P = [
    *SOFTMAX_ROUTER_310P,
    *LOCAL_DISPATCH,
    # _310p/fused_moe/token_dispatcher.py, TokenDispatcherWithAllGather310.token_dispatch
    "cast the counts to int64",
    *EXPERTS,
    *LOCAL_COMBINE,
    *GATED_SHARED_EXPERT,
    *ALL_REDUCE,
]

MC2_MOE = [
    # ops/fused_moe/gate_linear.py, AscendGateLinear.forward
    "cast x to float32",
    "matmul router",
    *_own("moe_gating_top_k", "npu_moe_gating_top_k"),
    # ops/fused_moe/routed_experts.py, AscendRoutedExperts._select_experts
    "cast the weights to bfloat16",
    # ops/fused_moe/token_dispatcher.py, TokenDispatcherWithMC2
    "npu_moe_distribute_dispatch_v2",
    *INT8_EXPERTS,
    "cast the weights to float32",
    "npu_moe_distribute_combine_v2",
    # ops/fused_moe/shared_experts.py, AscendSharedExperts.forward. TP splits the shared expert's weights.
    "all_gather",
    *INT8_LINEAR,
    *_own("npu_dequant_swiglu_quant", "npu_dequant_swiglu_quant"),
    "npu_quant_matmul",
    "reduce_scatter",
    # compilation/passes/muls_add_pass.py
    *_own("muls_add", "addcmul"),
]


def _with_int8_mlp(attention):
    mlp = [*ADD_NORM_QUANT, "npu_quant_matmul", "npu_swiglu", *INT8_LINEAR]
    return [*ADD_NORM, *attention, *ALL_REDUCE, *mlp, *ALL_REDUCE]


def _with_mc2(attention, moe=MC2_MOE):
    scatter = ["pad to a multiple of the TP size", "reduce_scatter"]
    return [*ADD_NORM, "all_gather", *attention, *scatter, *ADD_NORM, *moe]


LAYERS: dict[str, dict[str, list[str]]] = {
    # patch/worker/patch_qwen3vl.py, forward_with_split_qkv_rmsnorm_mrope, is the attention of both Qwen3s.
    "Qwen3-8B, A2": {
        "attention + MLP": [
            *ADD_NORM,
            "matmul qkv",
            *QK_NORM_ROPE,
            *PAGED_ATTENTION,
            "matmul o",
            *ADD_NORM,
            *MLP,
        ],
    },
    "Qwen3-8B with an int8 KV cache, A2": {
        "attention + MLP": [
            *ADD_NORM,
            "matmul qkv",
            *QK_NORM_ROPE,
            *ROUND_KV,
            *PAGED_ATTENTION,
            "matmul o",
            *ADD_NORM,
            *MLP,
        ],
    },
    "Qwen3-8B with 8 adapters of rank 16, A2": {
        "attention + MLP": [
            *ADD_NORM,
            "matmul qkv",
            *_lora("q", "k", "v"),
            *QK_NORM_ROPE,
            *PAGED_ATTENTION,
            "matmul o",
            *_lora("o"),
            *ADD_NORM,
            *MLP,
            *_lora("gate", "up", "down"),
        ],
    },
    "Qwen3-30B-A3B, 2 x A2": {
        "attention + MoE": [
            *ADD_NORM_QUANT,
            "npu_quant_matmul",
            *QK_NORM_ROPE,
            *PAGED_ATTENTION,
            *INT8_LINEAR,
            *ALL_REDUCE,
            *ADD_NORM,
            *INT8_MOE,
        ],
    },
    "Qwen3.5-35B-A3B, 2 x 310P": {
        "delta rule + MoE": [*GEMMA_ADD_NORM_310P, *DELTA_RULE_310P, *GEMMA_ADD_NORM_310P, *SHARED_MOE_310P],
        "attention + MoE": [
            *GEMMA_ADD_NORM_310P,
            *GATED_ATTENTION_310P,
            *GEMMA_ADD_NORM_310P,
            *SHARED_MOE_310P,
        ],
    },
    "Qwen3.5-35B-A3B, 2 x A2": {
        "delta rule + MoE": [*GEMMA_ADD_NORM, *DELTA_RULE, *GEMMA_ADD_NORM, *SHARED_MOE],
        "attention + MoE": [*GEMMA_ADD_NORM, *GATED_ATTENTION, *GEMMA_ADD_NORM, *SHARED_MOE],
    },
    # vllm/model_executor/models/deepseek_v2.py, DeepseekV2DecoderLayer.forward. With DP, TP and expert
    # parallelism together, the MoE layers are sequence parallel by default.
    "DeepSeek-V3, 16 x A3": {
        "MLA + MLP": _with_int8_mlp(MLA),
        "MLA + MoE": _with_mc2(MLA),
    },
}

# vllm-ascend has no 4-bit scheme for dense layers, so those count as its 16-bit ones, and in DeepSeek as its
# int8 ones. Its W4A16 experts take the same kernels as its 16-bit ones, and its W4A8 experts as its int8 ones
# (ops/fused_moe/moe_mlp.py, quant_apply_mlp).
LAYERS["Qwen3-8B, A2, int4"] = LAYERS["Qwen3-8B, A2"]
LAYERS["Qwen3-30B-A3B, 2 x A2, int4"] = {
    "attention + MoE": [
        *ADD_NORM,
        "matmul qkv",
        *QK_NORM_ROPE,
        *PAGED_ATTENTION,
        "matmul o",
        *ALL_REDUCE,
        *ADD_NORM,
        *SOFTMAX_ROUTER,
        *LOCAL_DISPATCH,
        *EXPERTS,
        *LOCAL_COMBINE,
        *ALL_REDUCE,
    ],
}
LAYERS["DeepSeek-V3, 16 x A3, auto"] = LAYERS["DeepSeek-V3, 16 x A3"]
LAYERS["DeepSeek-V3, 16 x A3, W4A8"] = LAYERS["DeepSeek-V3, 16 x A3"]

# Without a norm of the heads, no pass fuses the split. rope_forward_oot in ops/rotary_embedding.py runs.
PLAIN_ATTENTION = [
    "matmul qkv",
    *_own("rope_forward_triton", "index_select the heads", "npu_mrope"),
    *PAGED_ATTENTION,
    "matmul o",
]
# ops/fused_moe/gate_linear.py, and AscendRoutedExperts._select_experts in ops/fused_moe/routed_experts.py
SIGMOID_ROUTER = [
    "cast x to float32",
    "matmul router",
    *_own("moe_gating_top_k", "npu_moe_gating_top_k"),
    "cast the weights to bfloat16",
]
# ops/fused_moe/moe_mlp.py, unquant_apply_mlp, with vLLM's SwigluOAIAndMul.forward_native
CLAMPED_EXPERTS = [
    "cast the bias to float32",
    "npu_grouped_matmul gate_up",
    *(
        "copy the gates",
        "clamp",
        "copy the inputs",
        "clamp",
        "mul by alpha",
        "sigmoid",
        "mul",
        "add 1",
        "mul",
    ),
    "cast the bias to float32",
    "npu_grouped_matmul down",
]
# patch/worker/patch_minimax_m2.py, _patch_forward
NORM_ACROSS_RANKS = _own(
    "split_qkv_tp_rmsnorm_rope",
    "index_select the heads",
    *("npu_rms_norm q", "npu_rms_norm k", "cat their factors", "pow", *ALL_REDUCE),
    *("div by the ranks", "rsqrt", "div by the factors", "mul q", "cast q", "mul k", "cast k"),
    "npu_mrope",
)
NORMED_ATTENTION = ["matmul qkv", *QK_NORM_ROPE, *PAGED_ATTENTION, "matmul o"]
FLOAT_MC2_MOE = [
    *SIGMOID_ROUTER,
    "npu_moe_distribute_dispatch_v2",
    *EXPERTS,
    "cast the weights to float32",
    "npu_moe_distribute_combine_v2",
    *("all_gather", *MLP, "reduce_scatter"),
    *_own("muls_add", "addcmul"),
]


def _with_local_experts(attention, router, experts):
    moe = [*router, *LOCAL_DISPATCH, *experts, *LOCAL_COMBINE]
    return [*ADD_NORM, *attention, *ALL_REDUCE, *ADD_NORM, *moe, *ALL_REDUCE]


LAYERS |= {
    "Mistral-7B, A2": {"attention + MLP": [*ADD_NORM, *PLAIN_ATTENTION, *ADD_NORM, *MLP]},
    "Granite-3.1-8B, A2": {"attention + MLP": [*SCALED_ADD_NORM, *PLAIN_ATTENTION, *SCALED_ADD_NORM, *MLP]},
    "Mixtral-8x7B, 2 x A2": {
        "attention + MoE": _with_local_experts(PLAIN_ATTENTION, SOFTMAX_ROUTER, EXPERTS)
    },
    "gpt-oss-120b, 8 x A2": {
        "attention + MoE": _with_local_experts(PLAIN_ATTENTION, SOFTMAX_ROUTER, CLAMPED_EXPERTS)
    },
    "MiniMax-M2.5, 8 x A2": {
        # The first quantisation is fused with the input norm.
        "attention + MoE": _with_local_experts(
            ["npu_quant_matmul", *NORM_ACROSS_RANKS, *PAGED_ATTENTION, *INT8_LINEAR],
            SIGMOID_ROUTER,
            ["cumsum the counts", *INT8_EXPERTS],
        )
    },
    # Qwen3.5 has Qwen3-Next's layers.
    "Qwen3-Next-80B-A3B, 4 x A2": LAYERS["Qwen3.5-35B-A3B, 2 x A2"],
    "GLM-4.7-Flash, 2 x A2": {
        "MLA + MLP": [*ADD_NORM, *PADDED_MLA, *ALL_REDUCE, *ADD_NORM, *MLP, *ALL_REDUCE],
        "MLA + MoE": _with_local_experts(
            PADDED_MLA, SIGMOID_ROUTER, [*EXPERTS, *MLP, "add the shared expert"]
        ),
    },
    "GLM-4.7, 32 x A3": {
        "attention + MLP": [*ADD_NORM, *NORMED_ATTENTION, *ALL_REDUCE, *ADD_NORM, *MLP, *ALL_REDUCE],
        "attention + MoE": _with_mc2(NORMED_ATTENTION, FLOAT_MC2_MOE),
    },
    "Kimi-K2, 32 x A3": LAYERS["DeepSeek-V3, 16 x A3"],
    "DeepSeek-V3.2, 32 x A3": {
        "indexer + sparse MLA + MLP": _with_int8_mlp([*INDEXER, *SPARSE_MLA]),
        "indexer + sparse MLA + MoE": _with_mc2([*INDEXER, *SPARSE_MLA]),
    },
    "GLM-5.2, 32 x A3": {
        "indexer + sparse MLA + MLP": _with_int8_mlp([*INDEXER, "copy the positions", *SPARSE_MLA]),
        "indexer + sparse MLA + MoE": _with_mc2([*INDEXER, "copy the positions", *SPARSE_MLA]),
        "sparse MLA + MoE": _with_mc2(SPARSE_MLA),
    },
}
