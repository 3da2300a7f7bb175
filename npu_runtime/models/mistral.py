"""Mistral: Llama with a sliding window, if its config has one. Mixtral has experts in every layer."""

from dataclasses import replace
from typing import Any

from npu_runtime.layers.attention import AttentionSpec
from npu_runtime.layers.mlp import MlpSpec
from npu_runtime.models.spec import (
    DecoderSpec,
    attention_spec,
    sliding_window,
    spec_by_layer_types,
    uniform_spec,
)
from npu_runtime.moe.spec import MoeNames, MoeSpec
from npu_runtime.platforms.operands import Routing

MIXTRAL_NAMES = MoeNames("block_sparse_moe", projections=("w1", "w3", "w2"))


def describe(config: Any) -> DecoderSpec:
    mlp = MlpSpec(config.intermediate_size)
    if getattr(config, "layer_types", None):
        # Ministral slides in only some layers.
        return spec_by_layer_types(config, _attention(config), mlp)
    return _with_one_window(config, mlp)


def describe_moe(config: Any) -> DecoderSpec:
    routing = Routing(config.num_local_experts, config.num_experts_per_tok)
    return _with_one_window(config, MoeSpec(routing, config.intermediate_size, names=MIXTRAL_NAMES))


def _with_one_window(config: Any, mlp: MlpSpec | MoeSpec) -> DecoderSpec:
    window = 0 if config.sliding_window is None else sliding_window(config)
    return uniform_spec(config, replace(_attention(config), window=window), mlp)


def _attention(config: Any) -> AttentionSpec:
    return attention_spec(config, qkv_bias=False, output_bias=False, qk_norm=False)
