"""The text models of Qwen3.5 and Qwen3.5-MoE: Gated DeltaNet, with gated attention in some layers."""

from dataclasses import replace
from typing import Any

from npu_runtime.errors import ConfigError
from npu_runtime.layers.delta_net import DeltaNetSpec
from npu_runtime.layers.mlp import MlpSpec
from npu_runtime.models.qwen3 import normed_attention
from npu_runtime.models.spec import DecoderSpec, LayerSpec, MtpNames, MtpSpec, decoder_spec
from npu_runtime.moe.spec import MoeSpec, SharedExpert
from npu_runtime.platforms.operands import Routing

_MTP = MtpNames("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.layers.0", "mtp.norm")


def describe(config: Any) -> DecoderSpec:
    return _describe(config, MlpSpec(config.intermediate_size))


def describe_moe(config: Any) -> DecoderSpec:
    shared = SharedExpert("shared_expert", config.shared_expert_intermediate_size, gate="shared_expert_gate")
    routing = Routing(config.num_experts, config.num_experts_per_tok)
    return _describe(config, MoeSpec(routing, config.moe_intermediate_size, shared=shared))


def _describe(config: Any, mlp: MlpSpec | MoeSpec) -> DecoderSpec:
    attention = replace(normed_attention(config), gated=True)
    delta_net = DeltaNetSpec(
        taps=config.linear_conv_kernel_dim,
        key_heads=config.linear_num_key_heads,
        key_size=config.linear_key_head_dim,
        value_heads=config.linear_num_value_heads,
        value_size=config.linear_value_head_dim,
    )
    if delta_net.value_heads % delta_net.key_heads:
        raise ConfigError("config.json: 'linear_num_value_heads' is not a multiple of 'linear_num_key_heads'")
    layers = [
        LayerSpec(delta_net if kind == "linear_attention" else attention, mlp) for kind in config.layer_types
    ]
    # Text has the same position on each axis of the multimodal RoPE, which makes it an ordinary one.
    rotary_size = int(attention.head_size * config.rope_parameters.get("partial_rotary_factor", 1))
    return replace(
        decoder_spec(config, layers, rotary_size), norm_offset=1, mtp=MtpSpec(LayerSpec(attention, mlp), _MTP)
    )
