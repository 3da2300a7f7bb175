"""What a checkpoint's config.json says: the model's layers, its dtype and its stop tokens."""

import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from npu_runtime.checkpoint.arithmetic_keys import describe_checked
from npu_runtime.checkpoint.completed_config import complete_config
from npu_runtime.checkpoint.integer_scheme import W8A8, W8A16, IntegerScheme
from npu_runtime.checkpoint.model_types import MODEL_TYPES, TOWER_TYPES, read_model_config
from npu_runtime.checkpoint.overrides import ROPE_KEYS, without_each
from npu_runtime.checkpoint.schemes import Mxfp4, Scheme, check_choice, read_scheme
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
_HALF_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


def _check_sizes(config: Any) -> None:
    for key in _SIZES:
        if (size := getattr(config, key, None)) is not None and size < 1:
            raise ValueError(f"{key!r} cannot be {size}")


def checkpoint_dtype(config: Any) -> torch.dtype:
    return _HALF_DTYPES.get(config.dtype, torch.float32)


def with_weight_formats(shape: ModelShape, scheme: Scheme, config: EngineConfig) -> ModelShape:
    stored = scheme if isinstance(scheme, IntegerScheme) else None
    formats = stored.formats if stored else []
    return replace(
        shape,
        int8=config.quantization == "int8" or W8A8 in formats,
        int4=config.quantization == "int4" or bool(stored and stored.has_bits(4)),
        mxfp4=isinstance(scheme, Mxfp4),
        w8a16=W8A16 in formats,
    )


@contextmanager
def blaming_config(path: Path, overrides: Mapping[str, Any]) -> Iterator[None]:
    """Reports any failure inside as a fault of this config.json."""
    # transformers imports them too, and would blame config.json for their failure.
    import_device_libraries()
    try:
        yield
    except ConfigError:
        raise
    except Exception as cause:  # the validators of transformers raise unrelated types
        subject = f"{path} with 'hf_overrides'" if overrides else path
        raise ConfigError(f"{subject} is not valid: {' '.join(str(cause).split())}") from cause


def check_override_key(key: str, known_keys: Collection[str]) -> None:
    if key not in known_keys:
        raise ConfigError(
            f"'hf_overrides' has {quote(key)}, which is no key of this model's config.json; "
            f"the nearest is {nearest(key, known_keys)!r}"
        )


class _Reading(NamedTuple):
    """What the engine takes from a config.json."""

    spec: DecoderSpec
    scheme: Scheme
    dtype: torch.dtype
    eos_token_id: Any
    # The keys that the file or its class in transformers has.
    known_keys: set[str]
    warnings: list[str]
    model_type: str
    tower_keys: SimpleNamespace

    def effect(self) -> tuple[object, ...]:
        """Equal for two readings that run alike. RoPE counts by its table, since it may have idle keys."""
        table = rotary_table(self.spec.rope, self.spec.rotary_size, 2).tolist()
        of_images = (self.tower_keys, self.spec.rope.get("mrope_section")) if vars(self.tower_keys) else None
        return replace(self.spec, rope={}), table, self.dtype, self.eos_token_id, of_images


def _read(folder: Path, overrides: Mapping[str, Any], is_draft_head: bool = False) -> _Reading:
    path = folder / "config.json"
    # transformers writes its defaults into the objects that it is given.
    model_type, keys = read_model_config(path, deepcopy(overrides))
    if model_type not in MODEL_TYPES:
        raise ConfigError(f"{path}: model type {model_type!r} is an encoder, which cannot generate")
    describe = resolve_name(f"npu_runtime.models.{MODEL_TYPES[model_type]}")
    scheme = read_scheme(folder, keys)
    keys.pop("quantization_config", None)
    with blaming_config(path, overrides):
        completed = complete_config(model_type, keys)
        text = completed.text_model
        _check_sizes(text)
        spec, warnings = describe_checked(describe, completed, is_draft_head)
        # transformers only warns of wrong values among the parameters of RoPE.
        rotary_table(spec.rope, spec.rotary_size, 1)
    known_keys = {*keys, *completed.outer_keys, *vars(text), *ROPE_KEYS, "torch_dtype"}
    dtype = checkpoint_dtype(text)
    return _Reading(
        spec, scheme, dtype, text.eos_token_id, known_keys, warnings, model_type, completed.tower_keys
    )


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
        check_override_key(key, without_it.known_keys)
        logger.warning("%s in 'hf_overrides' changes nothing in how this model runs", quote(key))


class Architecture:
    def __init__(
        self, folder: Path, hf_overrides: Mapping[str, Any] | None = None, is_draft_head: bool = False
    ) -> None:
        overrides = hf_overrides or {}
        reading = _read(folder, overrides, is_draft_head)
        _check_overrides(folder, overrides, reading)
        for warning in reading.warnings:
            logger.warning("%s: %s", folder / "config.json", warning)
        self.folder = folder
        self.model_type = reading.model_type
        self.has_tower = reading.model_type in TOWER_TYPES
        self.tower_keys = reading.tower_keys
        self.spec = reading.spec
        self.scheme = reading.scheme
        self.dtype = reading.dtype
        self.eos_token_id = reading.eos_token_id

    def shape(self, config: EngineConfig) -> ModelShape:
        """What each rank holds. Refuses the settings that do not fit the checkpoint."""
        self.spec.check_layout(config)
        check_choice(self.scheme, config.quantization)
        stored = self.scheme if isinstance(self.scheme, IntegerScheme) else None
        if config.speculative_config:
            self.check_rotation(config.speculative_config)
        if stored and stored.rotated and config.enable_lora:
            raise ConfigError(
                "ModelSlim has rotated this checkpoint's hidden states, which a LoRA adapter cannot read; "
                "use a checkpoint without the rotation, or merge the adapter before quantising"
            )
        shape = replace(self.spec.shape(self.dtype, config), lora=config.enable_lora)
        return with_weight_formats(shape, self.scheme, config)

    def check_rotation(self, drafts: SpeculativeConfig) -> None:
        if not self.suits_rotation(drafts):
            raise ConfigError(
                "ModelSlim has rotated this checkpoint's hidden states, and has left out what this draft "
                "head needs to read them; make a head with `triton-npu train-mtp`, or use the method 'ngram' "
                "or 'suffix'"
            )

    def suits_rotation(self, drafts: SpeculativeConfig) -> bool:
        """False if the checkpoint's hidden states are rotated in a way that this head cannot read."""
        scheme = self.scheme
        if not (isinstance(scheme, IntegerScheme) and scheme.rotated):
            return True
        if drafts.method == "draft_model":
            return True
        if drafts.method == "eagle":
            # It reads the state after the last norm, whose gains have been folded into the logit head.
            return False
        if drafts.method != "mtp":
            return not drafts.has_head or self.rotation_file is not None
        if drafts.model:
            # Such a head was trained on this checkpoint.
            return True
        # A built-in head can be rotated with the model only if it has a logit head to fold its norm into.
        return bool(self.spec.mtp and self.spec.mtp.names.logits)

    @property
    def rotation_file(self) -> Path | None:
        name = self.scheme.rotation_file if isinstance(self.scheme, IntegerScheme) else None
        return self.folder / name if name else None
