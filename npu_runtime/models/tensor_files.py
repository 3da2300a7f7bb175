"""A folder's tensors, read in parts."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from npu_runtime.errors import ConfigError
from npu_runtime.layers.weights import Part, TensorSource
from npu_runtime.models.download import model_folder
from npu_runtime.validation import read_json_object

_TORCH_FILE = "pytorch_model.bin"


class Safetensors:
    def __init__(self, folder: Path, fp8_block: tuple[int, int] | None = None) -> None:
        self.folder, self._fp8_block = folder, fp8_block
        self._files = self._index_tensors()

    def has(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, shape: tuple[int, ...], part: Part) -> Tensor:
        """Touches only that part of the file, and dequantises it."""
        tensor = self._map(name, shape)
        if tensor.dtype != torch.float8_e4m3fn:
            return _take(tensor, part)
        block = self._fp8_block
        if block is None:
            raise ConfigError(f"tensor {name} is FP8, but config.json has no 'quantization_config' for it")
        steps = (*[1] * (len(shape) - 2), *block)
        scales = self._map(
            f"{name}_scale_inv", tuple(-(-size // step) for size, step in zip(shape, steps, strict=True))
        )
        whole = (*part, *map(range, shape[len(part) :]))
        blocks = tuple(
            [index // step for index in indices] for indices, step in zip(whole, steps, strict=True)
        )
        return _take(tensor.view(torch.uint8), part).view(tensor.dtype).float() * _take(scales, blocks)

    def _map(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self._files:
            raise ConfigError(
                f"the checkpoint in {self.folder} has no tensor {name}, which config.json implies"
            )
        tensor = self._tensor(name)
        if tensor.shape != shape:
            raise ConfigError(
                f"tensor {name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}"
            )
        return tensor

    def _tensor(self, name: str) -> Tensor:
        # Mapped anew for each tensor, so that pages already packed do not count as this process's memory.
        with self._open(self._files[name]) as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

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


class _TorchFile(Safetensors):
    """Through torch's restricted reader, which builds tensors and runs no code."""

    def _index_tensors(self) -> dict[str, str]:
        try:
            self._tensors = dict(torch.load(self.folder / _TORCH_FILE, "cpu", weights_only=True, mmap=True))
        except (OSError, RuntimeError, TypeError, ValueError, pickle.UnpicklingError) as cause:
            raise ConfigError(
                f"{self.folder / _TORCH_FILE} is damaged, or holds more than tensors"
            ) from cause
        return dict.fromkeys(self._tensors, _TORCH_FILE)

    def _tensor(self, name: str) -> Tensor:
        tensor: Tensor = self._tensors[name]
        return tensor


def head_folder(name: str) -> Path:
    return model_folder(name, ["config.json", "model*.safetensors*", _TORCH_FILE])


def find_head(name: str) -> tuple[Path, TensorSource]:
    """Most EAGLE heads are published only in torch's own format."""
    folder = head_folder(name)
    only_torch = (folder / _TORCH_FILE).exists() and not any(folder.glob("model*.safetensors"))
    return folder, _TorchFile(folder) if only_torch else Safetensors(folder)


def _take(tensor: Tensor, part: Part) -> Tensor:
    for dimension, indices in enumerate(part):
        if isinstance(indices, range):
            tensor = tensor.narrow(dimension, indices.start, len(indices))
        else:
            tensor = tensor.index_select(dimension, torch.tensor(indices))
    return tensor
