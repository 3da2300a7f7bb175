"""The layers of a pooling model, as its config.json and the settings describe them."""

from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch

from npu_runtime.checkpoint.architecture import (
    Architecture,
    blaming_config,
    check_override_key,
    checkpoint_dtype,
    with_weight_formats,
)
from npu_runtime.checkpoint.completed_config import complete_config
from npu_runtime.checkpoint.model_types import ENCODER_TYPES, POOLING_DECODER_TYPES, read_model_config
from npu_runtime.checkpoint.schemes import Scheme, check_choice, read_scheme
from npu_runtime.checkpoint.task import Task
from npu_runtime.config import EngineConfig
from npu_runtime.errors import ConfigError
from npu_runtime.layers.weights import Weights
from npu_runtime.models.bert import Encoder, EncoderSpec
from npu_runtime.models.decoder_body import DecoderBody
from npu_runtime.models.spec import DecoderSpec
from npu_runtime.platforms.traits import ModelShape, PoolingShape
from npu_runtime.pooling.recipe import RECIPE_KEYS, Recipe

Body = Encoder | DecoderBody

_USE_INSTANCES = "for several devices, raise the instance count in config.pbtxt"


class PoolingArchitecture:
    """It reads no weights, so `plan` shares it."""

    def __init__(self, config: EngineConfig, folder: Path, task: Task) -> None:
        _check_settings(config)
        self.config = config
        model_type, keys = read_model_config(folder / "config.json", deepcopy(config.hf_overrides))
        self.recipe = Recipe(config, folder, task, keys, is_encoder=model_type in ENCODER_TYPES)
        self.spec: EncoderSpec | DecoderSpec
        self.scheme: Scheme
        if model_type in ENCODER_TYPES:
            self.scheme = read_scheme(folder, keys)
            self.spec, self._dtype = _read_encoder(folder, model_type, keys, config.hf_overrides)
            self.max_context = self.spec.max_context
        elif model_type in POOLING_DECODER_TYPES:
            overrides = {key: value for key, value in config.hf_overrides.items() if key not in RECIPE_KEYS}
            decoder = Architecture(folder, overrides)
            self.spec = decoder.spec
            self.scheme = decoder.scheme
            self._dtype = decoder.dtype
            # Up to its window, a sliding layer is a full one.
            windows = [layer.window for layer in decoder.spec.layers if layer.window]
            self.max_context = min([decoder.spec.max_context, *windows])
        else:
            valid = ", ".join([*ENCODER_TYPES, *POOLING_DECODER_TYPES])
            raise ConfigError(f"model type {model_type!r} cannot embed or score; these can: {valid}")
        check_choice(self.scheme, config.quantization)

    @property
    def shape(self) -> ModelShape:
        spec = self.spec
        if isinstance(spec, EncoderSpec):
            heads = (spec.heads, spec.heads, spec.head_size)
            shape = ModelShape(self._dtype, spec.layers, spec.hidden_size, *heads, spec.vocab_size)
        else:
            shape = spec.shape(self._dtype, self.config)
        pooling = PoolingShape(isinstance(spec, EncoderSpec), takes_means=self.recipe.pooling_type == "MEAN")
        return with_weight_formats(replace(shape, pooling=pooling), self.scheme, self.config)

    def build(self, weights: Weights, max_positions: int) -> Body:
        if isinstance(self.spec, EncoderSpec):
            return Encoder(weights, self.spec, max_positions)
        return DecoderBody(weights, self.spec, max_positions)


def _check_settings(config: EngineConfig) -> None:
    for key, is_set, reason in (
        ("tensor_parallel_size", config.tensor_parallel_size > 1, _USE_INSTANCES),
        ("data_parallel_size", config.data_parallel_size > 1, _USE_INSTANCES),
        ("enable_expert_parallel", config.enable_expert_parallel, "it has no experts"),
        ("speculative_config", config.speculative_config, "it generates no tokens"),
        ("kv_cache_dtype", config.wants_int8_cache, "it has no KV cache"),
    ):
        if is_set:
            raise ConfigError(f"model.json: a model that embeds or scores takes no {key!r}; {reason}")


def _read_encoder(
    folder: Path, model_type: str, keys: dict[str, Any], overrides: dict[str, Any]
) -> tuple[EncoderSpec, torch.dtype]:
    path = folder / "config.json"
    keys = {key: value for key, value in keys.items() if key != "quantization_config"}
    describe = resolve_name(f"npu_runtime.models.{ENCODER_TYPES[model_type]}")
    with blaming_config(path, overrides):
        completed = complete_config(model_type, keys)
        spec: EncoderSpec = describe(completed.text_model)
    stored = read_model_config(path, {"model_type": model_type})[1]
    known = {
        *stored,
        *completed.declared_keys,
        *RECIPE_KEYS,
        "model_type",
        "torch_dtype",
        "quantization_config",
    }
    for key in overrides:
        check_override_key(key, known)
    return spec, checkpoint_dtype(completed.text_model)
