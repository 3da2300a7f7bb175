"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""

from typing import Any

from npu_runtime.layers.mlp import MlpSpec
from npu_runtime.models.spec import DecoderSpec, attention_spec, uniform_spec


def describe(config: Any) -> DecoderSpec:
    attention = attention_spec(config, qkv_bias=True, output_bias=False, qk_norm=False)
    return uniform_spec(config, attention, MlpSpec(config.intermediate_size))
