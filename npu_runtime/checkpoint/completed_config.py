"""A config.json as its class in `transformers` completes it, with defaults and derived keys.

A checkpoint's own code is never run. A config that was written for such code goes to the class of the same
architecture.
"""

import inspect
import json
from importlib import metadata
from types import SimpleNamespace
from typing import Any, NamedTuple

from npu_runtime.checkpoint.model_types import TOWER_TYPES
from npu_runtime.checkpoint.start_cache import cached
from npu_runtime.errors import ConfigError

# Kimi's code is a copy of DeepSeek's.
_CLASS_OF = {"kimi_k2": "deepseek_v3", "kimi_k25": "deepseek_v3"}
# The released configs of these model types name no dtype.
_USUAL_DTYPES = {"gpt_oss": "bfloat16", "minimax_m2": "bfloat16"}
_TOWER_KEYS = ("image_token_id", "scale_factor")
# The oldest tested release of transformers that has every family.
_COMPLETE_RELEASE = (5, 20)
# Earlier releases that have this class do not work out which layers share an indexer.
_NEEDS_COMPLETE_RELEASE = ("glm_moe_dsa",)


class CompletedConfig(NamedTuple):
    text_model: SimpleNamespace  # it has an attribute for each key, and for each other name of a key
    outer_keys: set[str]  # those at the top level, which a multimodal checkpoint has besides
    declared_keys: set[str]  # those that the class of the text model has
    tower_keys: SimpleNamespace  # `vision`, with the keys of `vision_config`, and those of _TOWER_KEYS


def complete_config(model_type: str, keys: dict[str, Any]) -> CompletedConfig:
    """Raises whatever `transformers` raises for keys that are not valid."""
    given = json.dumps([model_type, keys]).encode()
    entry = cached("configs", [given], lambda: _ask_transformers(model_type, keys))
    return CompletedConfig(
        SimpleNamespace(**entry["text_model"]),
        set(entry["outer_keys"]),
        set(entry["declared_keys"]),
        SimpleNamespace(**entry["tower_keys"]),
    )


def _ask_transformers(model_type: str, keys: dict[str, Any]) -> dict[str, Any]:
    from transformers import CONFIG_MAPPING, AutoConfig

    class_name = _CLASS_OF.get(model_type, model_type)
    _check_release(class_name)
    own_keys = _text_model_of(keys) if model_type == "kimi_k25" else dict(keys)
    if model_type == "glm4_moe_lite" and "first_k_dense_replace" in keys and not keys.get("mlp_layer_types"):
        # vLLM reads this key, and transformers would take it for 1.
        layers = range(keys.get("num_hidden_layers", CONFIG_MAPPING[class_name]().num_hidden_layers))
        dense = keys["first_k_dense_replace"]
        own_keys["mlp_layer_types"] = ["dense" if index < dense else "sparse" for index in layers]
    outer = AutoConfig.for_model(class_name, **own_keys)
    text = outer.get_text_config()
    text_model = text.to_dict()
    text_model |= {name: text_model[key] for name, key in text.attribute_map.items() if key in text_model}
    # These text models' classes lack the key, or have a default that the whole model does not follow.
    text_keys = (keys.get("text_config") or {}) if model_type.startswith("qwen3_vl") else text_model
    text_model["tie_word_embeddings"] = bool(
        text_keys.get("tie_word_embeddings") or outer.tie_word_embeddings
    )
    text_model.setdefault("eos_token_id", getattr(outer, "eos_token_id", None))
    if model_type == "idefics3" and text.model_type != "llama":
        raise ValueError(f"its text model must be 'llama', not {text.model_type!r}")
    dtype = text.dtype or outer.dtype or _USUAL_DTYPES.get(model_type)
    text_model["dtype"] = str(dtype).removeprefix("torch.")
    if model_type == "minimax_m2" and text_model.get("rotary_dim"):
        # MiniMax's code reads this key, and only later releases of transformers translate it.
        share = text_model["rotary_dim"] / text_model["head_dim"]
        text_model["rope_parameters"].setdefault("partial_rotary_factor", share)
    declared = list(inspect.signature(type(text).__init__).parameters)
    tower_keys = {}
    if model_type in TOWER_TYPES:
        tower_keys = {key: getattr(outer, key, None) for key in _TOWER_KEYS}
        tower_keys["vision"] = outer.vision_config.to_dict()
    return {
        "text_model": text_model,
        "outer_keys": [*outer.to_dict(), *keys],
        "declared_keys": declared,
        "tower_keys": tower_keys,
    }


def _text_model_of(keys: dict[str, Any]) -> dict[str, Any]:
    """The keys of `text_config`, with those that a multimodal config gives for the whole model."""
    if not isinstance(keys.get("text_config"), dict):
        raise ValueError("it needs the object 'text_config'")
    text = dict(keys["text_config"])
    text_type = text.pop("model_type", "kimi_k2")
    if text_type not in ("kimi_k2", "deepseek_v3"):
        raise ValueError(f"its text model must be 'kimi_k2' or 'deepseek_v3', not {text_type!r}")
    text.pop("quantization_config", None)
    dtypes = (level.get(name) for level in (text, keys) for name in ("dtype", "torch_dtype"))
    text["dtype"] = next(filter(None, dtypes), None)
    text["tie_word_embeddings"] = any(level.get("tie_word_embeddings") for level in (text, keys))
    if "eos_token_id" in keys:
        text.setdefault("eos_token_id", keys["eos_token_id"])
    return text


def _check_release(model_type: str) -> None:
    from transformers import CONFIG_MAPPING

    installed = metadata.version("transformers")
    is_old = tuple(map(int, installed.split(".")[:2])) < _COMPLETE_RELEASE
    if model_type not in CONFIG_MAPPING or (is_old and model_type in _NEEDS_COMPLETE_RELEASE):
        needed = ".".join(map(str, _COMPLETE_RELEASE))
        raise ConfigError(
            f"transformers {installed} is too old for the model type {model_type!r}; "
            f"run: pip install 'transformers>={needed},<6'"
        )
