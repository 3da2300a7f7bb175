"""GLM-4.5 to 4.7: DeepSeek's experts and MTP head, with attention that rotates half of each head."""

from dataclasses import replace
from typing import Any

from npu_runtime.layers.rotary import rotated_size
from npu_runtime.models.deepseek_v3 import head_after_layers, mlps
from npu_runtime.models.spec import DecoderSpec, LayerSpec, attention_spec, decoder_spec


def describe(config: Any) -> DecoderSpec:
    attention = attention_spec(
        config, qkv_bias=config.attention_bias, output_bias=False, qk_norm=config.use_qk_norm
    )
    layers = [LayerSpec(attention, mlp) for mlp in mlps(config)]
    spec = decoder_spec(config, layers, rotated_size(config.rope_parameters, attention.head_size))
    return replace(spec, mtp=head_after_layers(config, attention))
