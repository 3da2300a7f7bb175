"""Qwen3: Llama with a norm on each query and key head. Qwen3-MoE has experts in some or all layers."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from npu_runtime.layers.attention import AttentionSpec
from npu_runtime.layers.mlp import MlpSpec
from npu_runtime.models.spec import (
    DecoderSpec,
    LayerSpec,
    attention_spec,
    decoder_spec,
    sliding_window,
    spec_by_layer_types,
)
from npu_runtime.moe.spec import MoeSpec
from npu_runtime.platforms.operands import Routing


def normed_attention(config: Any) -> AttentionSpec:
    bias = config.attention_bias
    return attention_spec(config, qkv_bias=bias, output_bias=bias, qk_norm=True)


def describe(config: Any) -> DecoderSpec:
    return spec_by_layer_types(config, normed_attention(config), MlpSpec(config.intermediate_size))


def describe_moe(config: Any) -> DecoderSpec:
    def experts() -> MoeSpec:
        routing = Routing(config.num_experts, config.num_experts_per_tok, normalise=config.norm_topk_prob)
        return MoeSpec(routing, config.moe_intermediate_size)

    # Here transformers slides in every layer, whatever `layer_types` and `max_window_layers` say.
    window = sliding_window(config) if config.sliding_window else 0
    attention = replace(normed_attention(config), window=window)
    layers = [LayerSpec(attention, mlp) for mlp in with_dense_layers(config, experts)]
    return decoder_spec(config, layers, attention.head_size)


def with_dense_layers(config: Any, experts: Callable[[], MoeSpec]) -> list[MlpSpec | MoeSpec]:
    """Each layer's MLP. `experts` is called only if a layer has them, since a config may have none."""

    def is_dense(index: int) -> bool:
        return bool(
            index in config.mlp_only_layers
            or not config.num_experts
            or (index + 1) % config.decoder_sparse_step
        )

    dense = MlpSpec(config.intermediate_size)
    return [dense if is_dense(index) else experts() for index in range(config.num_hidden_layers)]
