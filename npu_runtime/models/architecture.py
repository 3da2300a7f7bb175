"""What a checkpoint's config.json says: the model's layers, its dtype and its stop tokens."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from npu_runtime.config import EngineConfig
from npu_runtime.errors import ConfigError
from npu_runtime.layers.rotary import rotary_table
from npu_runtime.models import deepseek_v3, granite_moe, llama, qwen2, qwen3, qwen3_5
from npu_runtime.models.schemes import Int8Scheme, check_choice, read_scheme
from npu_runtime.models.spec import DecoderSpec
from npu_runtime.platforms.registry import import_device_libraries
from npu_runtime.platforms.traits import ModelShape
from npu_runtime.validation import quote, read_json_object

# By `model_type` in config.json.
_ARCHITECTURES: dict[str, Callable[[Any], DecoderSpec]] = {
    "deepseek_v3": deepseek_v3.describe,
    "granitemoe": granite_moe.describe,
    "llama": llama.describe,
    "qwen2": qwen2.describe,
    "qwen3": qwen3.describe,
    "qwen3_moe": qwen3.describe_moe,
    "qwen3_5": qwen3_5.describe,
    "qwen3_5_text": qwen3_5.describe,
    "qwen3_5_moe": qwen3_5.describe_moe,
    "qwen3_5_moe_text": qwen3_5.describe_moe,
}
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
        keys = read_json_object(path)
        # Draft heads in the layout of the `speculators` library keep their layer's keys one level down.
        if isinstance(keys.get("transformer_layer_config"), dict):
            keys = keys["transformer_layer_config"]
        model_type = str(keys.pop("model_type", None))
        if model_type not in _ARCHITECTURES:
            raise ConfigError(
                f"{path}: model type {quote(model_type)} is not supported; "
                f"these are: {', '.join(_ARCHITECTURES)}"
            )
        self.scheme = read_scheme(folder, keys)
        keys.pop("quantization_config", None)
        # transformers imports them too, and would blame config.json for their failure.
        import_device_libraries()
        try:
            outer = AutoConfig.for_model(model_type, **keys)
            text = outer.get_text_config()
            _check_sizes(text)
            text.tie_word_embeddings = bool(text.tie_word_embeddings or outer.tie_word_embeddings)
            self.spec = _ARCHITECTURES[model_type](text)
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
        stored, drafts = (
            self.scheme if isinstance(self.scheme, Int8Scheme) else None,
            config.speculative_config,
        )
        trained_here = drafts and drafts.method == "mtp" and drafts.model
        if stored and stored.rotated and drafts and drafts.has_head and not trained_here:
            raise ConfigError(
                "ModelSlim has rotated this checkpoint's hidden states, which a released draft head cannot "
                "read; make a head with `triton-npu train-mtp`, or use the method 'ngram' or 'suffix'"
            )
        return replace(self.spec.shape(self.dtype, config), int8=bool(stored or config.quantization))
