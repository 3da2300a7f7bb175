"""The text models of Qwen3-VL and Qwen3-VL-MoE, which are those of Qwen3. qwen_tower.py has the rest."""

from typing import Any

from npu_runtime.layers.mlp import MlpSpec
from npu_runtime.models.qwen3 import normed_attention, with_dense_layers
from npu_runtime.models.spec import DecoderSpec, LayerSpec, decoder_spec, uniform_spec
from npu_runtime.moe.spec import MoeNames, MoeSpec
from npu_runtime.platforms.operands import Routing

# The released stacks are transposed, and those that transformers 5 holds are not.
_STACKED = MoeNames(transposed=True, may_be_untransposed=True)


def describe(config: Any) -> DecoderSpec:
    return uniform_spec(config, normed_attention(config), MlpSpec(config.intermediate_size))


def describe_moe(config: Any) -> DecoderSpec:
    def experts() -> MoeSpec:
        routing = Routing(config.num_experts, config.num_experts_per_tok, normalise=True)
        return MoeSpec(routing, config.moe_intermediate_size, names=_STACKED)

    attention = normed_attention(config)
    layers = [LayerSpec(attention, mlp) for mlp in with_dense_layers(config, experts)]
    return decoder_spec(config, layers, attention.head_size)
