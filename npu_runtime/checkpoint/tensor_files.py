"""A folder's tensors, read in parts."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from npu_runtime.checkpoint.damage import refuse_placeholder
from npu_runtime.checkpoint.file_names import entry_file, read_index
from npu_runtime.checkpoint.int8_tensors import Int8Tensors
from npu_runtime.checkpoint.schemes import Fp8Tile, Int8Scheme, Scheme
from npu_runtime.errors import ConfigError
from npu_runtime.layers.weights import Part, TensorSource, take


class Safetensors(TensorSource):
    def __init__(self, folder: Path, scheme: Scheme = None) -> None:
        self.folder = folder
        self._scheme = scheme
        self._files = self._index_tensors()

    @property
    def names(self) -> Collection[str]:
        return self._files.keys()

    def as_source(self) -> TensorSource:
        return Int8Tensors(self, self._scheme) if isinstance(self._scheme, Int8Scheme) else self

    def check_files(self, names: Iterable[str]) -> None:
        """Reads only the headers of the files that hold these tensors, which shows one that is cut short."""
        for file_name in sorted({self._files[name] for name in names}):
            with self._open(file_name):
                pass

    def has(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, shape: tuple[int, ...], part: Part) -> Tensor:
        """Touches only that part of the file. Dequantises FP8."""
        tensor = self.stored(name, shape)
        if tensor.dtype == torch.int8:
            raise ConfigError(f"tensor {name} is int8, but the checkpoint has no scale or no scheme for it")
        if tensor.dtype != torch.float8_e4m3fn:
            return take(tensor, part)
        return self._dequantise_fp8(name, tensor, part)

    def _dequantise_fp8(self, name: str, tensor: Tensor, part: Part) -> Tensor:
        tile = self._scheme
        if not isinstance(tile, Fp8Tile):
            raise ConfigError(f"tensor {name} is FP8, but config.json has no 'quantization_config' for it")
        # In a stack of matrices, each matrix has tiles of its own.
        tile_shape = (1,) * (tensor.dim() - 2) + tile
        tile_counts = tuple(-(-size // step) for size, step in zip(tensor.shape, tile_shape, strict=True))
        scales = self.stored(f"{name}_scale_inv", tile_counts)
        taken = (*part, *map(range, tensor.shape[len(part) :]))
        tiles = tuple(
            [index // step for index in indices] for indices, step in zip(taken, tile_shape, strict=True)
        )
        values = take(tensor.view(torch.uint8), part).view(tensor.dtype)
        return values.float() * take(scales, tiles)

    def stored(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        if name not in self._files:
            raise ConfigError(
                f"the checkpoint in {self.folder} has no tensor {name}, which config.json implies"
            )
        # Mapped anew for each tensor, so that pages already packed do not count as this process's memory.
        with self._open(self._files[name]) as file:
            tensor: Tensor = file.get_tensor(name)
        if shape is not None and tensor.shape != shape:
            raise ConfigError(
                f"in {self.folder}, tensor {name} has shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}"
            )
        return tensor

    def _index_tensors(self) -> dict[str, str]:
        path = entry_file(self.folder)
        if path is None:
            raise ConfigError(
                f"{self.folder} has neither model.safetensors nor model.safetensors.index.json; "
                "other weight formats are not loaded"
            )
        if path.suffix == ".json":
            return read_index(path)
        with self._open(path.name) as file:
            return dict.fromkeys(file.keys(), path.name)

    @contextmanager
    def _open(self, name: str) -> Iterator[Any]:
        path = self.folder / name
        try:
            with safe_open(path, "pt") as file:
                yield file
        except (OSError, SafetensorError) as cause:
            refuse_placeholder(path)
            raise ConfigError(f"{path} is cut short, damaged or from another checkpoint: {cause}") from None
