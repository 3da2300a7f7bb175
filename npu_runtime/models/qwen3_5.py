"""The text models of Qwen3.5 and Qwen3.5-MoE: Gated DeltaNet, with gated attention in some layers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from npu_runtime.errors import ConfigError
from npu_runtime.layers.delta_net import DeltaNetSpec
from npu_runtime.layers.mlp import MlpSpec
from npu_runtime.layers.rotary import rotated_size
from npu_runtime.models.qwen3 import normed_attention
from npu_runtime.models.spec import DecoderSpec, LayerSpec, MtpNames, MtpSpec, decoder_spec
from npu_runtime.moe.spec import MoeSpec, SharedExpert
from npu_runtime.platforms.operands import Routing

_MTP = MtpNames("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.layers.0", "mtp.norm")


def describe(config: Any) -> DecoderSpec:
    mlp = MlpSpec(config.intermediate_size)
    return hybrid_spec(config, delta_net(config), [mlp] * config.num_hidden_layers)


def describe_moe(config: Any) -> DecoderSpec:
    moe = experts(config, normalise=True)
    return hybrid_spec(config, delta_net(config), [moe] * config.num_hidden_layers)


def experts(config: Any, normalise: bool) -> MoeSpec:
    size = config.shared_expert_intermediate_size
    shared = SharedExpert("shared_expert", size, gate="shared_expert_gate") if size else None
    routing = Routing(config.num_experts, config.num_experts_per_tok, normalise=normalise)
    return MoeSpec(routing, config.moe_intermediate_size, shared=shared)


def delta_net(config: Any) -> DeltaNetSpec:
    if config.linear_num_value_heads % config.linear_num_key_heads:
        raise ConfigError("config.json: 'linear_num_value_heads' is not a multiple of 'linear_num_key_heads'")
    return DeltaNetSpec(
        taps=config.linear_conv_kernel_dim,
        key_heads=config.linear_num_key_heads,
        key_size=config.linear_key_head_dim,
        value_heads=config.linear_num_value_heads,
        value_size=config.linear_value_head_dim,
    )


def hybrid_spec(config: Any, recurrence: DeltaNetSpec, mlps: Sequence[MlpSpec | MoeSpec]) -> DecoderSpec:
    attention = replace(normed_attention(config), gated=True)
    layers = [
        LayerSpec(recurrence if kind == "linear_attention" else attention, mlp)
        for kind, mlp in zip(config.layer_types, mlps, strict=True)
    ]
    # Text has the same position on each axis of the multimodal RoPE, which makes it an ordinary one.
    spec = decoder_spec(config, layers, rotated_size(config.rope_parameters, attention.head_size))
    # The head's layer is numbered 0, so it has the first layer's kind of MLP.
    return replace(spec, norm_offset=1, mtp=MtpSpec(LayerSpec(attention, mlps[0]), _MTP))
