"""A folder's tensors, read in parts."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from npu_runtime.checkpoint.file_names import entry_file, locate_tensors
from npu_runtime.checkpoint.int4_tensors import Int4Tensors
from npu_runtime.checkpoint.int8_tensors import Int8Tensors
from npu_runtime.checkpoint.integer_scheme import IntegerScheme
from npu_runtime.checkpoint.load_progress import LoadProgress
from npu_runtime.checkpoint.mxfp4_tensors import Mxfp4Tensors
from npu_runtime.checkpoint.read_ahead import ReadAhead, Span
from npu_runtime.checkpoint.safetensors_file import Entry, Header, OpenFile, check_file
from npu_runtime.checkpoint.schemes import Fp8Tile, Mxfp4, Scheme
from npu_runtime.checkpoint.small_floats import powers_of_two, widen_fp8
from npu_runtime.checkpoint.stored_tensors import StoredTensors
from npu_runtime.errors import ConfigError
from npu_runtime.layers.weights import Part, TensorSource, index_tensor, take, whole_part

# The start of a decoder layer's names, with the prefixes that checkpoints with a vision tower give them.
LAYER_NAME = re.compile(
    r"((?:language_model\.model|model\.language_model|model\.text_model|model)\.layers\.)(\d{1,9})\."
)
_MOST_OPEN_FILES = 16


@dataclass
class _Load:
    layers: int
    read_ahead: ReadAhead
    progress: LoadProgress
    current_layer: int = 0


class Safetensors(StoredTensors):
    def __init__(self, folder: Path, scheme: Scheme = None, entry: Path | None = None) -> None:
        """`entry` is a file in the folder that holds or indexes the tensors, if it has an unusual name."""
        self.folder = folder
        self._scheme = scheme
        file_names = locate_tensors(entry) if entry else self._index_tensors()
        paths = {file_name: folder / file_name for file_name in set(file_names.values())}
        self._paths = {name: paths[file_name] for name, file_name in file_names.items()}
        self._checked: set[Path] = set()
        self._headers: dict[Path, Header] = {}
        self._open_file = lru_cache(_MOST_OPEN_FILES)(OpenFile)
        self._load: _Load | None = None

    @property
    def names(self) -> Collection[str]:
        return self._paths.keys()

    def as_source(self) -> TensorSource:
        scheme = self._scheme
        if isinstance(scheme, Mxfp4):
            return Mxfp4Tensors(self)
        if not isinstance(scheme, IntegerScheme):
            return self
        return Int4Tensors(self, scheme) if scheme.has_bits(4) else Int8Tensors(self, scheme)

    def check_files(self, names: Iterable[str]) -> None:
        """Reads only the headers of the files that hold these tensors, which shows one that is cut short."""
        for path in sorted({self._paths[name] for name in names} - self._checked):
            check_file(path)
            self._checked.add(path)

    @contextmanager
    def loading(self, layers: int, shows_progress: bool) -> Iterator[None]:
        with (
            closing(ReadAhead(self._open_file)) as read_ahead,
            closing(LoadProgress(layers, shows_progress)) as progress,
        ):
            self._load = _Load(layers, read_ahead, progress)
            try:
                yield
                progress.show(layers)
            finally:
                self._load = None
                self._headers.clear()
                self._open_file.cache_clear()

    def has(self, name: str) -> bool:
        return name in self._paths

    def stored_shape(self, name: str) -> tuple[int, ...] | None:
        return self._entry(name).shape if self.has(name) else None

    def read(self, name: str, shape: tuple[int, ...], part: Part) -> Tensor:
        """Touches only that part of the file. Dequantises FP8."""
        return self._read(name, shape, part, torch.float32)

    def read_as(self, name: str, shape: tuple[int, ...], part: Part, dtype: torch.dtype) -> Tensor:
        return self._read(name, shape, part, dtype).to(dtype)

    def _read(self, name: str, shape: tuple[int, ...], part: Part, fp8_as: torch.dtype) -> Tensor:
        tensor = self.stored(name, shape, part)
        if tensor.dtype == torch.int8:
            raise ConfigError(f"tensor {name} is int8, but the checkpoint has no scale or no scheme for it")
        # The lists of skipped modules in config.json are not needed, since each tensor shows its own format.
        if tensor.dtype != torch.float8_e4m3fn:
            return take(tensor, part)
        return self._dequantise_fp8(name, tensor, whole_part(part, shape), fp8_as)

    def _dequantise_fp8(self, name: str, tensor: Tensor, part: Part, dtype: torch.dtype) -> Tensor:
        tile = self._scheme
        if not isinstance(tile, Fp8Tile):
            raise ConfigError(f"tensor {name} is FP8, but config.json has no 'quantization_config' for it")
        if tensor.dim() < 2:
            raise ConfigError(f"tensor {name} is FP8, which only a matrix may be")
        # In a stack of matrices, each matrix has tiles of its own.
        *stack, rows, columns = part
        *stack_shape, height, width = tensor.shape
        tile_counts = (*stack_shape, -(-height // tile.rows), -(-width // tile.columns))
        scales = take(self.stored(f"{name}_scale_inv", tile_counts, tuple(stack)), tuple(stack))
        scales = powers_of_two(scales, f"{name}_scale_inv") if scales.dtype == torch.uint8 else scales.float()
        by_column = scales.index_select(-1, index_tensor(columns) // tile.columns)
        tile_rows = index_tensor(rows) // tile.rows
        codes = take(tensor.view(torch.int8), part)
        widened = torch.empty(codes.shape, dtype=dtype)
        for index in itertools.product(*map(range, codes.shape[:-2])):
            widen_fp8(codes[index], by_column[index], tile_rows, widened[index], name)
        return widened

    def stored(self, name: str, shape: tuple[int, ...] | None = None, needed: Part = ()) -> Tensor:
        if name not in self._paths:
            raise self._explain_absence(name)
        entry = self._entry(name)
        if shape is not None and entry.shape != shape:
            raise ConfigError(
                f"in {self.folder}, tensor {name} has shape {list(entry.shape)}, "
                f"but config.json implies {list(shape)}"
            )
        if self._load:
            self._fetch(self._load, name, entry, needed)
        return self._open_file(self._paths[name]).tensor(entry)

    def _fetch(self, load: _Load, name: str, entry: Entry, needed: Part) -> None:
        """A rank takes the same part of each layer, so this also tells what to read ahead."""
        in_layer = LAYER_NAME.match(name)
        if in_layer and load.current_layer < int(in_layer[2]) < load.layers:
            load.current_layer = int(in_layer[2])
            load.read_ahead.enter_layer(load.current_layer)
            load.progress.show(load.current_layer)
        places = entry.places_of(needed)
        new_places = [place for place in places if load.read_ahead.deliver(Span(self._paths[name], place))]
        load.progress.add_bytes(sum(map(len, new_places)))
        if not (in_layer and new_places):
            return
        for layer in range(int(in_layer[2]) + 1, load.layers):
            later_name = f"{in_layer[1]}{layer}.{name[in_layer.end() :]}"
            if self.has(later_name) and (later := self._entry(later_name)).shape == entry.shape:
                for place in later.places_of(needed):
                    load.read_ahead.expect(Span(self._paths[later_name], place), layer)
                return

    def _entry(self, name: str) -> Entry:
        path = self._paths[name]
        if path not in self._headers:
            self.check_files([name])
            self._headers[path] = Header(path)
        return self._headers[path].entry(name)

    def _explain_absence(self, name: str) -> ConfigError:
        module = name.removesuffix(".weight")
        if any(map(self.has, (f"{module}.qweight", f"{name}_packed", f"{name}_blocks"))):
            return ConfigError(
                f"{module} is stored packed, but config.json has no 4-bit 'quantization_config' for it"
            )
        return ConfigError(f"the checkpoint in {self.folder} has no tensor {name}, which config.json implies")

    def _index_tensors(self) -> dict[str, str]:
        path = entry_file(self.folder)
        if path is None:
            raise ConfigError(
                f"{self.folder} has neither model.safetensors nor model.safetensors.index.json; "
                "other weight formats are not loaded"
            )
        return locate_tensors(path)
