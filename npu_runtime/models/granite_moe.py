"""Granite MoE: Llama with experts, and with multipliers on the embedding, the branches and the logits."""

from dataclasses import replace
from typing import Any

from npu_runtime.models.spec import DecoderSpec, attention_spec, uniform_spec
from npu_runtime.moe.spec import MoeNames, MoeSpec
from npu_runtime.platforms.operands import Routing

_NAMES = MoeNames("block_sparse_moe", "router.layer", "input_linear.weight", "output_linear.weight")


def describe(config: Any) -> DecoderSpec:
    bias, branch_scale = config.attention_bias, config.residual_multiplier
    attention = attention_spec(config, qkv_bias=bias, output_bias=bias, qk_norm=False)
    moe = MoeSpec(
        Routing(config.num_local_experts, config.num_experts_per_tok), config.intermediate_size, names=_NAMES
    )
    # Only norms read the residual stream. So dividing all of it by the branches' multiplier changes
    # nothing but their epsilon, and no branch needs to be scaled.
    return replace(
        uniform_spec(config, replace(attention, scale=config.attention_multiplier), moe),
        embedding_scale=config.embedding_multiplier / branch_scale,
        epsilon=config.rms_norm_eps / branch_scale**2,
        logit_scale=1 / config.logits_scaling,
    )
