"""GLM-4.7-Flash, which has DeepSeek-V3's layers."""

from typing import Any

from npu_runtime.errors import ConfigError
from npu_runtime.models.deepseek_v3 import latent_attention, spec_with
from npu_runtime.models.spec import DecoderSpec


def describe(config: Any) -> DecoderSpec:
    dense_layers = config.mlp_layer_types.count("dense")
    if getattr(config, "first_k_dense_replace", dense_layers) != dense_layers:
        raise ConfigError(
            f"config.json: 'first_k_dense_replace' is {config.first_k_dense_replace}, but 'mlp_layer_types' "
            f"or its default makes {dense_layers} of the layers dense; list each layer's kind there"
        )
    # As in vLLM and SGLang, `rms_norm_eps` holds inside attention too. transformers leaves DeepSeek's there.
    return spec_with(config, latent_attention(config, config.rms_norm_eps))
