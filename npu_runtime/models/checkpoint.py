"""A Hugging Face checkpoint folder: its architecture, stop tokens and safetensors files."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import AutoConfig

from npu_runtime.errors import ConfigError
from npu_runtime.models import llama, qwen2, qwen3
from npu_runtime.models.decoder import DecoderSpec
from npu_runtime.platforms.platform import ModelShape
from npu_runtime.platforms.registry import import_device_libraries
from npu_runtime.validation import quote, read_json_object

# By `model_type` in config.json.
_ARCHITECTURES: dict[str, Callable[[Any], DecoderSpec]] = {
    "llama": llama.describe,
    "qwen2": qwen2.describe,
    "qwen3": qwen3.describe,
}


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        config = self._read_config()
        self.spec = _ARCHITECTURES[config.model_type](config)
        spec, attention = self.spec, self.spec.attention
        self.shape = ModelShape(
            dtype=config.dtype if config.dtype in (torch.bfloat16, torch.float16) else torch.float32,
            layers=spec.layers,
            hidden_size=spec.hidden_size,
            heads=attention.heads,
            kv_heads=attention.kv_heads,
            head_size=attention.head_size,
            vocab_size=spec.vocab_size,
        )
        self.eos_token_ids = _as_set(config.eos_token_id)
        if (folder / "generation_config.json").exists():
            self.eos_token_ids |= _as_set(
                read_json_object(self.folder / "generation_config.json").get("eos_token_id")
            )
        self.files = self._index_tensors()

    def read(self, name: str) -> Tensor:
        if name not in self.files:
            raise ConfigError(
                f"the checkpoint in {self.folder} has no tensor {name}, which config.json implies"
            )
        # Mapped anew for each tensor, so that pages already packed do not count as this process's memory.
        with self._open(self.files[name]) as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    def _read_config(self) -> Any:
        keys = read_json_object(self.folder / "config.json")
        model_type = str(keys.pop("model_type", None))
        if model_type not in _ARCHITECTURES:
            raise ConfigError(
                f"model type {quote(model_type)} is not supported; these are: {', '.join(_ARCHITECTURES)}"
            )
        if keys.get("quantization_config"):
            raise ConfigError(f"the checkpoint in {self.folder} is quantised, which is not supported")
        # transformers imports them too, and would blame config.json for their failure.
        import_device_libraries()
        try:
            return AutoConfig.for_model(model_type, **keys)
        except Exception as cause:  # its validators raise unrelated types
            raise ConfigError(f"{self.folder / 'config.json'} is not valid: {cause}") from cause

    def _index_tensors(self) -> dict[str, str]:
        if (self.folder / "model.safetensors").exists():
            with self._open("model.safetensors") as file:
                return dict.fromkeys(file.keys(), "model.safetensors")
        if (self.folder / "model.safetensors.index.json").exists():
            return dict(read_json_object(self.folder / "model.safetensors.index.json").get("weight_map", {}))
        raise ConfigError(
            f"{self.folder} has neither model.safetensors nor model.safetensors.index.json; "
            "other weight formats are not loaded"
        )

    @contextmanager
    def _open(self, name: str) -> Iterator[Any]:
        try:
            with safe_open(self.folder / name, "pt") as file:
                yield file
        except (OSError, SafetensorError) as cause:
            raise ConfigError(f"{self.folder / name} is missing, cut short or damaged: {cause}") from None


def _as_set(token_ids: int | list[int] | None) -> set[int]:
    return {token_ids} if isinstance(token_ids, int) else set(token_ids or ())
