"""What a checkpoint's config.json says: the model's layers, its dtype and its stop tokens."""

import logging
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig

from npu_runtime.checkpoint.model_types import MODEL_TYPES, read_model_config
from npu_runtime.checkpoint.overrides import ROPE_KEYS, without_each
from npu_runtime.checkpoint.schemes import Int8Scheme, Scheme, check_choice, read_scheme
from npu_runtime.config import EngineConfig, SpeculativeConfig
from npu_runtime.errors import ConfigError
from npu_runtime.layers.rotary import rotary_table
from npu_runtime.models.spec import DecoderSpec
from npu_runtime.platforms.registry import import_device_libraries
from npu_runtime.platforms.traits import ModelShape
from npu_runtime.validation import nearest, quote

logger = logging.getLogger(__name__)

_SIZES = (
    "hidden_size",
    "max_position_embeddings",
    "num_attention_heads",
    "num_experts_per_tok",
    "num_hidden_layers",
    "num_key_value_heads",
    "vocab_size",
)
_QUANTIZATION_KEYS = ("quantization_config", "compression_config")


def _check_sizes(config: Any) -> None:
    for key in _SIZES:
        if (size := getattr(config, key, None)) is not None and size < 1:
            raise ValueError(f"{key!r} cannot be {size}")


class _Reading(NamedTuple):
    """What the engine takes from a config.json."""

    spec: DecoderSpec
    scheme: Scheme
    dtype: torch.dtype
    eos_token_id: Any
    # The keys that the file or its class in transformers has.
    known_keys: set[str]

    def effect(self) -> tuple[object, ...]:
        """Equal for two readings that run alike. RoPE counts by its table, since it may have idle keys."""
        table = rotary_table(self.spec.rope, self.spec.rotary_size, 2).tolist()
        return replace(self.spec, rope={}), table, self.dtype, self.eos_token_id


def _read(folder: Path, overrides: Mapping[str, Any]) -> _Reading:
    path = folder / "config.json"
    # transformers writes its defaults into the objects that it is given.
    model_type, keys = read_model_config(path, deepcopy(overrides))
    describe = resolve_name(f"npu_runtime.models.{MODEL_TYPES[model_type]}")
    scheme = read_scheme(folder, keys)
    keys.pop("quantization_config", None)
    # transformers imports them too, and would blame config.json for their failure.
    import_device_libraries()
    try:
        outer = AutoConfig.for_model(model_type, **keys)
        text = outer.get_text_config()
        _check_sizes(text)
        text.tie_word_embeddings = bool(text.tie_word_embeddings or outer.tie_word_embeddings)
        spec: DecoderSpec = describe(text)
        # transformers only warns of wrong values among the parameters of RoPE.
        rotary_table(spec.rope, spec.rotary_size, 1)
    except ConfigError:
        raise
    except Exception as cause:  # its validators raise unrelated types
        subject = f"{path} with 'hf_overrides'" if overrides else path
        raise ConfigError(f"{subject} is not valid: {' '.join(str(cause).split())}") from cause
    stored_dtype = text.dtype or outer.dtype
    dtype = stored_dtype if stored_dtype in (torch.bfloat16, torch.float16) else torch.float32
    known_keys = {*keys, *outer.to_dict(), *text.to_dict(), *text.attribute_map, *ROPE_KEYS, "torch_dtype"}
    return _Reading(spec, scheme, dtype, text.eos_token_id, known_keys)


def _check_overrides(folder: Path, overrides: Mapping[str, Any], reading: _Reading) -> None:
    """Refuses an override that the model has no key for, and warns of one that changes nothing."""
    for key, others in without_each(overrides):
        if key in _QUANTIZATION_KEYS:
            continue
        try:
            without_it = _read(folder, others)
        except ConfigError:
            # The model cannot be served without this override.
            continue
        if without_it.effect() != reading.effect():
            continue
        if key not in without_it.known_keys:
            raise ConfigError(
                f"'hf_overrides' has {quote(key)}, which is no key of this model's config.json; "
                f"the nearest is {nearest(key, without_it.known_keys)!r}"
            )
        logger.warning("%s in 'hf_overrides' changes nothing in how this model runs", quote(key))


class Architecture:
    def __init__(self, folder: Path, hf_overrides: Mapping[str, Any] | None = None) -> None:
        overrides = hf_overrides or {}
        reading = _read(folder, overrides)
        _check_overrides(folder, overrides, reading)
        self.spec = reading.spec
        self.scheme = reading.scheme
        self.dtype = reading.dtype
        self.eos_token_id = reading.eos_token_id

    def shape(self, config: EngineConfig) -> ModelShape:
        """What each rank holds. Refuses the settings that do not fit the checkpoint."""
        self.spec.check_layout(config)
        check_choice(self.scheme, config.quantization)
        stored = self.scheme if isinstance(self.scheme, Int8Scheme) else None
        drafts = config.speculative_config
        if stored and stored.rotated and drafts and not self._suits_rotation(drafts, stored):
            raise ConfigError(
                "ModelSlim has rotated this checkpoint's hidden states, which a released draft head cannot "
                "read; make a head with `triton-npu train-mtp`, or use the method 'ngram' or 'suffix'"
            )
        return replace(self.spec.shape(self.dtype, config), int8=bool(stored or config.quantization))

    def _suits_rotation(self, drafts: SpeculativeConfig, scheme: Int8Scheme) -> bool:
        if drafts.method != "mtp":
            return not drafts.has_head
        if drafts.model:
            # Such a head was trained on this checkpoint.
            return True
        # A built-in head can be rotated with the model only if it has a logit head to fold its norm into.
        return bool(self.spec.mtp and self.spec.mtp.names.logits) and not scheme.head_needs_rotation
