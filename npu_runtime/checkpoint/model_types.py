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
    "granitemoe": "granite_moe:describe",
    "llama": "llama:describe",
    "qwen2": "qwen2:describe",
    "qwen3": "qwen3:describe",
    "qwen3_moe": "qwen3:describe_moe",
    "qwen3_5": "qwen3_5:describe",
    "qwen3_5_text": "qwen3_5:describe",
    "qwen3_5_moe": "qwen3_5:describe_moe",
    "qwen3_5_moe_text": "qwen3_5:describe_moe",
}


def read_model_config(path: Path, overrides: Mapping[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
    """Returns the model type and the other keys of a config.json. Refuses a type that is not supported."""
    keys = read_json_object(path)
    # Draft heads in the layout of the `speculators` library keep their layer's keys one level down.
    if isinstance(keys.get("transformer_layer_config"), dict):
        keys = keys["transformer_layer_config"]
    keys = apply_overrides(keys, overrides or {})
    model_type = str(keys.pop("model_type", None))
    if model_type not in MODEL_TYPES:
        raise ConfigError(
            f"{path}: model type {quote(model_type)} is not supported; these are: {', '.join(MODEL_TYPES)}"
        )
    return model_type, keys
