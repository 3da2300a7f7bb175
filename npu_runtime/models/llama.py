"""Llama 2 and 3, and the models that reuse their layout, such as SmolLM2."""

from typing import Any

from npu_runtime.layers.mlp import MlpSpec
from npu_runtime.models.spec import DecoderSpec, attention_spec, uniform_spec


def describe(config: Any) -> DecoderSpec:
    bias = config.attention_bias
    attention = attention_spec(config, qkv_bias=bias, output_bias=bias, qk_norm=False)
    return uniform_spec(config, attention, MlpSpec(config.intermediate_size, config.mlp_bias))
