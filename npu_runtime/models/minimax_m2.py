"""MiniMax-M2: Mixtral with a sigmoid router, and with one norm over all query heads and one over all keys.

Its config.json announces MTP heads, but the released checkpoints hold none.
"""

from dataclasses import replace
from typing import Any

from npu_runtime.layers.rotary import rotated_size
from npu_runtime.models.mistral import MIXTRAL_NAMES
from npu_runtime.models.spec import DecoderSpec, LayerSpec, attention_spec, decoder_spec
from npu_runtime.moe.spec import MoeSpec
from npu_runtime.platforms.operands import Routing

_NAMES = MIXTRAL_NAMES._replace(choice_bias="e_score_correction_bias")


def describe(config: Any) -> DecoderSpec:
    attention = attention_spec(config, qkv_bias=False, output_bias=False, qk_norm=True)
    routing = Routing(config.num_local_experts, config.num_experts_per_tok, sigmoid=True)
    moe = MoeSpec(routing, config.intermediate_size, biased=True, names=_NAMES, float32_router=True)
    layers = [LayerSpec(replace(attention, norms_span_heads=True), moe)] * config.num_hidden_layers
    return decoder_spec(config, layers, rotated_size(config.rope_parameters, attention.head_size))
