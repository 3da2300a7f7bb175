"""Qwen3-Next: the layers of Qwen3.5-MoE. It stores each key head's inputs to Gated DeltaNet side by side."""

from dataclasses import replace
from typing import Any

from npu_runtime.models.qwen3 import with_dense_layers
from npu_runtime.models.qwen3_5 import delta_net, experts, hybrid_spec
from npu_runtime.models.spec import DecoderSpec


def describe(config: Any) -> DecoderSpec:
    mlps = with_dense_layers(config, lambda: experts(config, normalise=config.norm_topk_prob))
    return hybrid_spec(config, replace(delta_net(config), stored_by_key_head=True), mlps)
