"""DeepSeek-V3 and R1: latent attention, and experts after the first few layers."""

from dataclasses import replace
from typing import Any

from npu_runtime.layers.latent_attention import LatentAttentionSpec
from npu_runtime.layers.mlp import MlpSpec
from npu_runtime.layers.rotary import yarn_sharpening
from npu_runtime.models.spec import DecoderSpec, LayerSpec, MtpNames, MtpSpec, decoder_spec
from npu_runtime.moe.spec import MoeSpec, SharedExpert
from npu_runtime.platforms.operands import Routing


def describe(config: Any) -> DecoderSpec:
    attention, dense, moe = _attention(config), MlpSpec(config.intermediate_size), _moe(config)
    layers = [
        LayerSpec(attention, dense if index < config.first_k_dense_replace else moe)
        for index in range(config.num_hidden_layers)
    ]
    # The head is stored as one more layer.
    prefix = f"model.layers.{len(layers)}"
    names = MtpNames(
        embedding_norm=f"{prefix}.enorm",
        hidden_norm=f"{prefix}.hnorm",
        projection=f"{prefix}.eh_proj",
        layer=prefix,
        norm=f"{prefix}.shared_head.norm",
        embedding=f"{prefix}.embed_tokens",
        logits=f"{prefix}.shared_head.head",
    )
    return replace(
        decoder_spec(config, layers, attention.rope_size), mtp=MtpSpec(LayerSpec(attention, moe), names)
    )


def _attention(config: Any) -> LatentAttentionSpec:
    rope, scale = config.rope_parameters, (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    if rope["rope_type"] != "default":
        scale *= yarn_sharpening(rope["factor"], rope.get("mscale_all_dim") or 0) ** 2
    return LatentAttentionSpec(
        heads=config.num_attention_heads,
        query_rank=config.q_lora_rank,
        latent_size=config.kv_lora_rank,
        query_size=config.qk_nope_head_dim,
        rope_size=config.qk_rope_head_dim,
        value_size=config.v_head_dim,
        scale=scale,
        bias=config.attention_bias,
        interleaved_rope=bool(config.rope_interleave),
    )


def _moe(config: Any) -> MoeSpec:
    routing = Routing(
        config.n_routed_experts,
        config.num_experts_per_tok,
        sigmoid=True,
        normalise=bool(config.norm_topk_prob),
        groups=config.n_group or 1,
        top_groups=config.topk_group or 1,
        scale=config.routed_scaling_factor,
    )
    shared_size = config.moe_intermediate_size * config.n_shared_experts
    shared = SharedExpert("shared_experts", shared_size) if shared_size else None
    return MoeSpec(routing, config.moe_intermediate_size, biased=True, shared=shared)
