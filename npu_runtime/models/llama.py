"""Llama 2 and 3, and the models that reuse their layout, such as SmolLM2."""

from typing import Any

from npu_runtime.models.decoder import DecoderSpec, decoder_spec


def describe(config: Any) -> DecoderSpec:
    bias = config.attention_bias
    return decoder_spec(config, qkv_bias=bias, output_bias=bias, mlp_bias=config.mlp_bias, qk_norm=False)
