"""Qwen3: Llama with a norm on each query and key head."""

from typing import Any

from npu_runtime.models.decoder import DecoderSpec, decoder_spec


def describe(config: Any) -> DecoderSpec:
    bias = config.attention_bias
    return decoder_spec(config, qkv_bias=bias, output_bias=bias, mlp_bias=False, qk_norm=True)
