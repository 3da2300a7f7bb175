"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""

from typing import Any

from npu_runtime.layers.mlp import MlpSpec
from npu_runtime.models.spec import DecoderSpec, attention_spec, spec_by_layer_types


def describe(config: Any) -> DecoderSpec:
    attention = attention_spec(config, qkv_bias=True, output_bias=False, qk_norm=False)
    return spec_by_layer_types(config, attention, MlpSpec(config.intermediate_size))
