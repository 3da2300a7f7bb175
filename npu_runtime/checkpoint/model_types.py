"""The model types that can be served. It needs no torch, so `serve` can refuse one before its download."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from npu_runtime.checkpoint.overrides import apply_overrides
from npu_runtime.errors import ConfigError
from npu_runtime.validation import quote, read_json_object

# By `model_type` in config.json, the function in `models/` that describes the layers.
MODEL_TYPES = {
    "deepseek_v3": "deepseek_v3:describe",
    "deepseek_v32": "deepseek_v32:describe",
    "glm4_moe": "glm4_moe:describe",
    "glm4_moe_lite": "glm4_moe_lite:describe",
    "glm_moe_dsa": "deepseek_v32:describe_glm",
    "gpt_oss": "gpt_oss:describe",
    "granite": "granite:describe",
    "granitemoe": "granite:describe_moe",
    "idefics3": "llama:describe",
    "kimi_k2": "kimi_k2:describe",
    "kimi_k25": "kimi_k2:describe",
    "llama": "llama:describe",
    "minimax_m2": "minimax_m2:describe",
    "mistral": "mistral:describe",
    "mixtral": "mistral:describe_moe",
    "qwen2": "qwen2:describe",
    "qwen3": "qwen3:describe",
    "qwen3_moe": "qwen3:describe_moe",
    "qwen3_next": "qwen3_next:describe",
    "qwen3_vl": "qwen3_vl:describe",
    "qwen3_vl_moe": "qwen3_vl:describe_moe",
    "qwen3_5": "qwen3_5:describe",
    "qwen3_5_text": "qwen3_5:describe",
    "qwen3_5_moe": "qwen3_5:describe_moe",
    "qwen3_5_moe_text": "qwen3_5:describe_moe",
}
# For each model type that takes images, the class in `models/` of the vision tower.
TOWER_TYPES = {
    "idefics3": "idefics3_tower:Idefics3Tower",
    "qwen3_vl": "qwen_tower:QwenTower",
    "qwen3_vl_moe": "qwen_tower:QwenTower",
    "qwen3_5": "qwen_tower:Qwen35Tower",
    "qwen3_5_moe": "qwen_tower:Qwen35Tower",
}
# Most people serve these for text, so their tower must never keep them from starting, nor cost them context.
OPTIONAL_TOWER_TYPES = ("qwen3_5", "qwen3_5_moe")
# These only embed or score.
ENCODER_TYPES = {
    "bert": "bert:describe",
    "roberta": "bert:describe_roberta",
    "xlm-roberta": "bert:describe_roberta",
}
# The decoders of MODEL_TYPES that can also embed or score.
POOLING_DECODER_TYPES = ("llama", "mistral", "qwen2", "qwen3")


def read_model_config(path: Path, overrides: Mapping[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
    """Returns the model type and the other keys of a config.json. Refuses a type that is not supported."""
    keys = read_json_object(path)
    # Draft heads in the layout of the `speculators` library keep their layer's keys one level down.
    if isinstance(keys.get("transformer_layer_config"), dict):
        keys = keys["transformer_layer_config"]
    keys = apply_overrides(keys, overrides or {})
    model_type = str(keys.pop("model_type", None))
    if model_type not in MODEL_TYPES and model_type not in ENCODER_TYPES:
        valid = ", ".join([*MODEL_TYPES, *ENCODER_TYPES])
        raise ConfigError(f"{path}: model type {quote(model_type)} is not supported; these are: {valid}")
    return model_type, keys
