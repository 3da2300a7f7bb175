"""Lays `hf_overrides` over the keys of a config.json, and settles the several spellings of RoPE's keys."""

from collections.abc import Mapping
from typing import Any

from npu_runtime.errors import ConfigError
from npu_runtime.validation import nearest, quote

Keys = dict[str, Any]

_TEXT_CONFIG = "text_config"
# In a multimodal checkpoint, these describe the whole model and not its text part.
_OUTER_KEYS = ("model_type", "architectures", "quantization_config", "compression_config", "vision_config")
# These have an entry for each layer.
_KEYS_BY_LAYER = ("layer_types", "mlp_layer_types", "indexer_types", "index_topk_pattern", "attn_type_list")
# transformers 5 writes the first, and model cards still tell users to add the second.
_ROPE_OBJECTS = ("rope_parameters", "rope_scaling")
# The weights were trained with these, so they stay when a scaling is added or replaced.
_ROPE_GEOMETRY = ("rope_theta", "partial_rotary_factor", "mrope_interleaved", "mrope_section")
ROPE_KEYS = (*_ROPE_OBJECTS, *_ROPE_GEOMETRY)
ROPE_PARAMETERS = (
    *_ROPE_GEOMETRY,
    "rope_type",
    "factor",
    "original_max_position_embeddings",
    "attention_factor",
    "beta_fast",
    "beta_slow",
    "low_freq_factor",
    "high_freq_factor",
    "long_factor",
    "short_factor",
    "mscale",
    "mscale_all_dim",
    "truncate",
)


def apply_overrides(keys: Keys, overrides: Mapping[str, Any]) -> Keys:
    """As in vLLM, an override replaces its key, but one inside `text_config` is merged into it.

    vLLM drops a key of the text model that is given at the top level. Here it reaches `text_config`.
    """
    flat = dict(overrides)
    nested = flat.pop(_TEXT_CONFIG, None) or {}
    if not isinstance(nested, dict):
        raise ConfigError(f"'hf_overrides': 'text_config' must be a JSON object, not {quote(nested)}")
    if not isinstance(keys.get(_TEXT_CONFIG), dict):
        return _override_model(keys, flat | nested, merged_keys=nested)
    text_overrides = {key: value for key, value in flat.items() if key not in _OUTER_KEYS} | nested
    text = keys[_TEXT_CONFIG]
    if keys.get("rope_scaling") and not text.get("rope_scaling"):
        # Model cards say to add it at the top level, where transformers fails on it.
        text = text | {"rope_scaling": keys["rope_scaling"]}
        keys = _without(keys, "rope_scaling")
    outer_overrides = {key: value for key, value in flat.items() if key in _OUTER_KEYS or key in keys}
    text = _override_model(text, text_overrides, merged_keys=nested)
    return keys | outer_overrides | {_TEXT_CONFIG: text}


def without_each(overrides: Mapping[str, Any]) -> list[tuple[str, Keys]]:
    """Each overridden key, with the overrides that remain when it is left out."""
    remainders = [(key, _without(overrides, key)) for key in overrides if key != _TEXT_CONFIG]
    nested = overrides.get(_TEXT_CONFIG) or {}
    return remainders + [(key, {**overrides, _TEXT_CONFIG: _without(nested, key)}) for key in nested]


def _without(keys: Mapping[str, Any], *names: str) -> Keys:
    return {key: value for key, value in keys.items() if key not in names}


def _override_model(keys: Keys, overrides: Keys, merged_keys: Keys) -> Keys:
    """Overrides the keys of one model, which has no `text_config`."""
    result = keys | _without(overrides, *ROPE_KEYS)
    if "torch_dtype" in overrides:
        # transformers prefers the newer name.
        result["dtype"] = overrides.get("dtype", overrides["torch_dtype"])
    layer_count = overrides.get("num_hidden_layers")
    for name in _KEYS_BY_LAYER:
        if isinstance(layer_count, int) and isinstance(result.get(name), list | str):
            result[name] = result[name][:layer_count]

    has_two_rope_objects = all(keys.get(name) for name in _ROPE_OBJECTS)
    if not has_two_rope_objects and overrides.keys().isdisjoint(ROPE_KEYS):
        return result
    rope = _stored_rope(keys)
    for name in _ROPE_OBJECTS:
        if name in overrides:
            rope = _override_rope(rope, _read_rope(overrides, name), merges=name in merged_keys)
    rope |= {name: overrides[name] for name in _ROPE_GEOMETRY if name in overrides}
    return _without(result, *ROPE_KEYS) | {"rope_parameters": rope}


def _stored_rope(keys: Keys) -> Keys:
    """transformers lets `rope_scaling` replace all of `rope_parameters`, and so loses the base in it."""
    parameters = _read_rope(keys, "rope_parameters")
    scaling = _read_rope(keys, "rope_scaling")
    return _geometry_of(parameters) | _geometry_of(keys) | (scaling or parameters)


def _override_rope(stored: Keys, given: Keys, merges: bool) -> Keys:
    for name in given:
        if name not in ROPE_PARAMETERS and name not in stored:
            raise ConfigError(
                f"'hf_overrides': RoPE has no parameter {quote(name)}; "
                f"the nearest is {nearest(name, ROPE_PARAMETERS)!r}"
            )
    # Parameters without a type can only be meant for the stored scaling.
    if given and (merges or "rope_type" not in given):
        return stored | given
    return _geometry_of(stored) | given


def _read_rope(keys: Keys, name: str) -> Keys:
    rope = keys.get(name) or {}
    if not isinstance(rope, dict):
        raise ConfigError(f"{name!r} must be a JSON object, not {quote(rope)}")
    older_type = {"rope_type": rope["type"]} if "type" in rope else {}
    return older_type | _without(rope, "type")


def _geometry_of(keys: Keys) -> Keys:
    return {name: keys[name] for name in _ROPE_GEOMETRY if keys.get(name) is not None}
