"""Keys of the vLLM backend's model.json that are not settings here. docs/from-vllm.md lists them."""

import logging
from typing import Any

from npu_runtime.errors import ConfigError

logger = logging.getLogger(__name__)

_NO_EFFECT = (
    "disable_custom_all_reduce",
    "disable_log_requests",
    "distributed_executor_backend",
    "enable_chunked_prefill",
    "enable_log_requests",
    "max_lora_rank",
    "max_loras",
    "swap_space",
    "trust_remote_code",
)
# The values that ask for nothing, and the reason for refusing the others.
_REFUSED = {
    "enable_lora": (("false", "0"), "LoRA is not supported; merge the adapter into the checkpoint"),
    "pipeline_parallel_size": (("1", "1.0"), "layers are not split into stages; use 'tensor_parallel_size'"),
    "kv_cache_dtype": (("auto",), "the platform chooses the cache's type"),
    "load_format": (("auto", "safetensors"), "only safetensors files are loaded"),
    "tokenizer_mode": (("auto",), "only the checkpoint's own tokenizer is used"),
}
_OLDER_SPECULATION = {
    "speculative_model": "model",
    "num_speculative_tokens": "num_speculative_tokens",
    "ngram_prompt_lookup_min": "prompt_lookup_min",
    "ngram_prompt_lookup_max": "prompt_lookup_max",
}


def translate(keys: dict[str, Any]) -> dict[str, Any]:
    for key, (neutral, reason) in _REFUSED.items():
        if keys.get(key) is not None and str(keys[key]).strip().lower() not in neutral:
            raise ConfigError(f"model.json: {key!r} can only be {neutral[0]}: {reason}")
    idle = [key for key in keys if key in _NO_EFFECT or key in _REFUSED]
    if idle:
        logger.info("these keys of model.json have no effect here: %s", ", ".join(idle))
    return with_current_names({key: value for key, value in keys.items() if key not in idle})


def with_current_names(keys: dict[str, Any]) -> dict[str, Any]:
    own = {key: value for key, value in keys.items() if key not in _OLDER_SPECULATION}
    if older := {new: keys[old] for old, new in _OLDER_SPECULATION.items() if keys.get(old) is not None}:
        if own.get("speculative_config") or "model" not in older:
            raise ConfigError("model.json: put all settings of speculation inside 'speculative_config'")
        own["speculative_config"] = _with_method(older)
    return own


def _with_method(settings: dict[str, Any]) -> dict[str, Any]:
    """The older keys name none, so the model's name tells."""
    name = str(settings["model"]).lower()
    if name in ("[ngram]", "ngram"):
        return settings | {"method": "ngram", "model": None}
    return settings | {"method": "eagle3" if "eagle3" in name else "eagle"}
