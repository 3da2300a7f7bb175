"""gpt-oss: attention with sinks, which slides in every other layer, and experts with biases and a clamp."""

from dataclasses import replace
from typing import Any

from npu_runtime.models.spec import DecoderSpec, attention_spec, spec_by_layer_types
from npu_runtime.moe.spec import MoeNames, MoeSpec
from npu_runtime.platforms.operands import ClampedSwiglu, Routing

_NAMES = MoeNames(router="router", interleaved=True, transposed=True)
# The weights that share a scale in MXFP4, in which the experts were trained.
_MXFP4_GROUP = 32


def describe(config: Any) -> DecoderSpec:
    bias = config.attention_bias
    attention = attention_spec(config, qkv_bias=bias, output_bias=bias, qk_norm=False)
    # Older releases of transformers have these numbers in their code, and not in the config.
    clamp = ClampedSwiglu(getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0))
    moe = MoeSpec(
        Routing(config.num_local_experts, config.num_experts_per_tok),
        config.intermediate_size,
        names=_NAMES,
        linear_biases=True,
        clamp=clamp,
        slice_step=_MXFP4_GROUP,
    )
    return spec_by_layer_types(config, replace(attention, sinks=True), moe)
