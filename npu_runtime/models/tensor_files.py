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
from npu_runtime.layers.weights import Part, TensorSource, take
from npu_runtime.models.download import model_folder
from npu_runtime.models.int8_tensors import Int8Tensors
from npu_runtime.models.schemes import Fp8Block, Int8Scheme, Scheme, read_scheme
from npu_runtime.validation import read_json_object

_TORCH_FILE = "pytorch_model.bin"
# ModelSlim's come first, since it may copy the original's index too.
_ENTRY_FILES = (
    "quant_model_weight*.safetensors.index.json",
    "quant_model_weight*.safetensors",
    "model.safetensors",
    "model.safetensors.index.json",
)


class Safetensors(TensorSource):
    def __init__(self, folder: Path, scheme: Scheme = None) -> None:
        self.folder, self._scheme = folder, scheme
        self._files = self._index_tensors()

    def has(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, shape: tuple[int, ...], part: Part) -> Tensor:
        """Touches only that part of the file. Dequantises FP8."""
        tensor = self.stored(name, shape)
        if tensor.dtype == torch.int8:
            raise ConfigError(f"tensor {name} is int8, but the checkpoint has no scale or no scheme for it")
        if tensor.dtype != torch.float8_e4m3fn:
            return take(tensor, part)
        block = self._scheme
        if not isinstance(block, Fp8Block):
            raise ConfigError(f"tensor {name} is FP8, but config.json has no 'quantization_config' for it")
        steps = (*[1] * (len(shape) - 2), *block)
        scales = self.stored(
            f"{name}_scale_inv", tuple(-(-size // step) for size, step in zip(shape, steps, strict=True))
        )
        whole = (*part, *map(range, shape[len(part) :]))
        blocks = tuple(
            [index // step for index in indices] for indices, step in zip(whole, steps, strict=True)
        )
        return take(tensor.view(torch.uint8), part).view(tensor.dtype).float() * take(scales, blocks)

    def stored(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        if name not in self._files:
            raise ConfigError(
                f"the checkpoint in {self.folder} has no tensor {name}, which config.json implies"
            )
        tensor = self._tensor(name)
        if shape is not None and tensor.shape != shape:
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
        for path in (path for pattern in _ENTRY_FILES for path in sorted(self.folder.glob(pattern))):
            if path.suffix == ".json":
                return dict(read_json_object(path).get("weight_map", {}))
            with self._open(path.name) as file:
                return dict.fromkeys(file.keys(), path.name)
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


def open_tensors(folder: Path, scheme: Scheme) -> TensorSource:
    files = Safetensors(folder, scheme)
    return Int8Tensors(files, scheme) if isinstance(scheme, Int8Scheme) else files


def head_folder(name: str) -> Path:
    return model_folder(name, ["config.json", "model*.safetensors*", _TORCH_FILE])


def find_head(name: str) -> tuple[Path, TensorSource]:
    """Most EAGLE heads are published only in torch's own format."""
    folder = head_folder(name)
    only_torch = (folder / _TORCH_FILE).exists() and not any(folder.glob("model*.safetensors"))
    if only_torch:
        return folder, _TorchFile(folder)
    return folder, open_tensors(folder, read_scheme(folder, read_json_object(folder / "config.json")))
