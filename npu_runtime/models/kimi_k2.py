"""Kimi-K2 and the text model of Kimi-K2.5, which have DeepSeek-V3's layers but no MTP head as released."""

from dataclasses import replace
from typing import Any

from npu_runtime.models import deepseek_v3
from npu_runtime.models.spec import DecoderSpec


def describe(config: Any) -> DecoderSpec:
    spec = deepseek_v3.describe(config)
    return spec if getattr(config, "num_nextn_predict_layers", 0) else replace(spec, mtp=None)
