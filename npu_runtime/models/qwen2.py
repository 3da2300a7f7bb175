"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""

from typing import Any

from npu_runtime.models.decoder import DecoderSpec, decoder_spec


def describe(config: Any) -> DecoderSpec:
    return decoder_spec(config, qkv_bias=True, output_bias=False, mlp_bias=False, qk_norm=False)
