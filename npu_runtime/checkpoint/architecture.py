"""What a checkpoint's config.json says: the model's layers, its dtype and its stop tokens."""

from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from transformers import AutoConfig

from npu_runtime.checkpoint.model_types import MODEL_TYPES, read_model_config
from npu_runtime.checkpoint.schemes import Int8Scheme, check_choice, read_scheme
from npu_runtime.config import EngineConfig, SpeculativeConfig
from npu_runtime.errors import ConfigError
from npu_runtime.layers.rotary import rotary_table
from npu_runtime.models.spec import DecoderSpec
from npu_runtime.platforms.registry import import_device_libraries
from npu_runtime.platforms.traits import ModelShape

_SIZES = (
    "hidden_size",
    "max_position_embeddings",
    "num_attention_heads",
    "num_experts_per_tok",
    "num_hidden_layers",
    "num_key_value_heads",
    "vocab_size",
)


def _check_sizes(config: Any) -> None:
    for key in _SIZES:
        if (size := getattr(config, key, None)) is not None and size < 1:
            raise ValueError(f"{key!r} cannot be {size}")


class Architecture:
    def __init__(self, folder: Path) -> None:
        path = folder / "config.json"
        model_type, keys = read_model_config(path)
        describe = resolve_name(f"npu_runtime.models.{MODEL_TYPES[model_type]}")
        self.scheme = read_scheme(folder, keys)
        keys.pop("quantization_config", None)
        # transformers imports them too, and would blame config.json for their failure.
        import_device_libraries()
        try:
            outer = AutoConfig.for_model(model_type, **keys)
            text = outer.get_text_config()
            _check_sizes(text)
            text.tie_word_embeddings = bool(text.tie_word_embeddings or outer.tie_word_embeddings)
            self.spec: DecoderSpec = describe(text)
            # transformers only warns of wrong values among the parameters of RoPE.
            rotary_table(self.spec.rope, self.spec.rotary_size, 1)
        except ConfigError:
            raise
        except Exception as cause:  # its validators raise unrelated types
            raise ConfigError(f"{path} is not valid: {' '.join(str(cause).split())}") from cause
        dtype = text.dtype or outer.dtype
        self.dtype = dtype if dtype in (torch.bfloat16, torch.float16) else torch.float32
        self.eos_token_id = text.eos_token_id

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
