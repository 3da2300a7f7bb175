"""Granite: Llama with multipliers on the embedding, the branches and the logits. Granite MoE has experts."""

from dataclasses import replace
from typing import Any

from npu_runtime.layers.mlp import MlpSpec
from npu_runtime.models.spec import DecoderSpec, attention_spec, uniform_spec
from npu_runtime.moe.spec import MoeNames, MoeSpec
from npu_runtime.platforms.operands import Routing

_NAMES = MoeNames("block_sparse_moe", "router.layer", "input_linear.weight", "output_linear.weight")


def describe(config: Any) -> DecoderSpec:
    return _describe(config, MlpSpec(config.intermediate_size, config.mlp_bias))


def describe_moe(config: Any) -> DecoderSpec:
    routing = Routing(config.num_local_experts, config.num_experts_per_tok)
    return _describe(config, MoeSpec(routing, config.intermediate_size, names=_NAMES))


def _describe(config: Any, mlp: MlpSpec | MoeSpec) -> DecoderSpec:
    bias = config.attention_bias
    attention = attention_spec(config, qkv_bias=bias, output_bias=bias, qk_norm=False)
    # Only norms read the residual stream. So dividing all of it by the branches' multiplier changes
    # nothing but their epsilon, and no branch needs to be scaled.
    branch_scale = config.residual_multiplier
    return replace(
        uniform_spec(config, replace(attention, scale=config.attention_multiplier), mlp),
        embedding_scale=config.embedding_multiplier / branch_scale,
        epsilon=config.rms_norm_eps / branch_scale**2,
        logit_scale=1 / config.logits_scaling,
    )
