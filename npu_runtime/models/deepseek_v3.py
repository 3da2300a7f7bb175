"""DeepSeek-V3 and R1: latent attention, and experts after the first few layers."""

from dataclasses import replace
from typing import Any

from npu_runtime.errors import ConfigError
from npu_runtime.layers.attention import AttentionSpec
from npu_runtime.layers.latent_attention import LatentAttentionSpec
from npu_runtime.layers.mlp import MlpSpec
from npu_runtime.layers.rotary import yarn_sharpening
from npu_runtime.models.spec import DecoderSpec, LayerSpec, MtpNames, MtpSpec, decoder_spec, for_each_layer
from npu_runtime.moe.spec import MoeSpec, SharedExpert
from npu_runtime.platforms.operands import Routing
from npu_runtime.validation import quote

# DeepSeek's code gives this to the two norms inside attention, whatever `rms_norm_eps` is.
INNER_EPSILON = 1e-6


def describe(config: Any) -> DecoderSpec:
    return spec_with(config, latent_attention(config, INNER_EPSILON))


def spec_with(config: Any, attention: LatentAttentionSpec) -> DecoderSpec:
    """The model whose layers all have this attention, and whose MTP head has it too."""
    layers = [LayerSpec(attention, mlp) for mlp in mlps(config)]
    spec = decoder_spec(config, layers, attention.rope_size)
    return replace(spec, mtp=head_after_layers(config, attention))


def head_after_layers(config: Any, attention: AttentionSpec | LatentAttentionSpec) -> MtpSpec:
    """The MTP head that is stored as one more layer, as GLM's is too."""
    prefix = f"model.layers.{config.num_hidden_layers}"
    names = MtpNames(
        embedding_norm=f"{prefix}.enorm",
        hidden_norm=f"{prefix}.hnorm",
        projection=f"{prefix}.eh_proj",
        layer=prefix,
        norm=f"{prefix}.shared_head.norm",
        embedding=f"{prefix}.embed_tokens",
        logits=f"{prefix}.shared_head.head",
    )
    return MtpSpec(LayerSpec(attention, experts(config)), names)


def mlps(config: Any) -> list[MlpSpec | MoeSpec]:
    """Each layer's MLP. The first few are dense, unless `mlp_layer_types` lists them otherwise."""
    kinds: dict[str, MlpSpec | MoeSpec] = {
        "dense": MlpSpec(config.intermediate_size),
        "sparse": experts(config),
    }
    if getattr(config, "mlp_layer_types", None):
        return for_each_layer(config, "mlp_layer_types", kinds)
    return [
        kinds["dense" if index < config.first_k_dense_replace else "sparse"]
        for index in range(config.num_hidden_layers)
    ]


def latent_attention(config: Any, epsilon: float) -> LatentAttentionSpec:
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
        interleaved_rope=bool(getattr(config, "rope_interleave", True)),
        epsilon=epsilon,
    )


def experts(config: Any) -> MoeSpec:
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
    return MoeSpec(
        routing,
        config.moe_intermediate_size,
        biased=True,
        shared=shared,
        float32_router=_routes_in_float32(config),
    )


def _routes_in_float32(config: Any) -> bool:
    """transformers does so for every GLM, though only the latest configs ask for it."""
    dtype = getattr(config, "moe_router_dtype", None)
    if dtype not in (None, "float32"):
        raise ConfigError(f"config.json: 'moe_router_dtype' must be \"float32\" or null, not {quote(dtype)}")
    return bool(dtype or config.model_type.startswith("glm"))
