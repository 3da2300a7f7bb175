"""A LoRA adapter's folder as PEFT saves it, checked against the model's projections."""

import hashlib
import math
import operator
import re
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from npu_runtime.checkpoint.adapter_config import AdapterConfig
from npu_runtime.checkpoint.damage import explaining_damage
from npu_runtime.checkpoint.safetensors_file import Entry, Header
from npu_runtime.config.adapters import CONFIG_FILE, WEIGHTS_FILE
from npu_runtime.errors import ConfigError
from npu_runtime.platforms.lora import Floats
from npu_runtime.validation import quote

# A model with a vision tower has its layers one level down, whichever class the adapter was trained with.
_TENSOR_NAME = re.compile(
    r"(?:base_model\.model\.)?"
    r"(?P<peft_name>(?:model\.|language_model\.|text_model\.){0,3}(?P<module>layers\.\d+\..+))"
    r"\.lora_(?P<matrix>[AB])\.weight"
)
_FLOAT_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# torch runs a smaller operation on the calling thread alone.
_SERIAL_ELEMENTS = 1 << 14
# The format's own limit.
_MOST_HEADER_BYTES = 100_000_000

# It changes whenever one of an adapter's files is written or replaced.
Stamp = tuple[tuple[int, ...], ...]


class ModuleUpdate(NamedTuple):
    """The module's weight changes by `up @ down`."""

    down: Floats
    up: Floats


class _StoredModule(NamedTuple):
    down: Entry
    up: Entry
    scale: float


def stamp_of(folder: Path) -> Stamp:
    stamps = []
    for name in (CONFIG_FILE, WEIGHTS_FILE):
        try:
            file = (folder / name).stat()
        except OSError as cause:
            is_pickled = name == WEIGHTS_FILE and (folder / "adapter_model.bin").exists()
            advice = "; adapter_model.bin is a pickle, so save the adapter as safetensors" * is_pickled
            raise ConfigError(f"cannot read {folder / name}: {cause.strerror}{advice}") from None
        if not stat.S_ISREG(file.st_mode):
            raise ConfigError(f"{folder / name} is not a file")
        stamps.append((file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns))
    return tuple(stamps)


class AdapterFiles:
    """Making it checks all but the tensors' values. Any fault is a ConfigError."""

    def __init__(self, folder: Path, shapes: Mapping[str, tuple[int, int]], max_rank: int) -> None:
        """`shapes` has the outputs and inputs of each module that an adapter may change."""
        self._folder = folder
        self._path = folder / WEIGHTS_FILE
        self._stamp = stamp_of(folder)
        self._digest = hashlib.sha256()
        config = AdapterConfig.read(folder / CONFIG_FILE)
        entries = _read_entries(self._path)
        self._modules = {
            module: _check_module(entries, names, config, shapes[module])
            for module, names in _tensors_by_module(entries, shapes).items()
        }
        self.rank = max(module.down.shape[0] for module in self._modules.values())
        if self.rank > max_rank:
            raise ConfigError(f"it has a rank of {self.rank}, but 'max_lora_rank' is {max_rank}")

    def read(self, module: str, dtype: torch.dtype) -> ModuleUpdate | None:
        """Returns None if the adapter leaves this module alone. All values fit in `dtype`."""
        if module not in self._modules:
            return None
        down, up, scale = self._modules[module]
        # A mapped file would end the process if it were cut short meanwhile.
        with explaining_damage(self._path), self._path.open("rb") as file, np.errstate(all="ignore"):
            update = ModuleUpdate(_read_floats(file, down), _read_floats(file, up) * np.float32(scale))
        self._digest.update(f"{module} {len(update.down)}".encode())
        for matrix in update:
            if not float(np.abs(matrix).max()) <= torch.finfo(dtype).max:
                type_name = str(dtype).removeprefix("torch.")
                raise ConfigError(f"its tensors for {module} are not finite in {type_name}")
            self._digest.update(matrix.data)
        return update

    def finish(self) -> str:
        """Returns a digest of all that has been read, which must have come from one version of the files."""
        if stamp_of(self._folder) != self._stamp:
            raise ConfigError("its files changed while they were read, so try again")
        return self._digest.hexdigest()


def convert_on_this_thread(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts a flat tensor without waking torch's threads, which would spin on the engine's cores."""
    if tensor.dtype == dtype:
        return tensor
    converted = torch.empty(len(tensor), dtype=dtype)
    for target, source in zip(converted.split(_SERIAL_ELEMENTS), tensor.split(_SERIAL_ELEMENTS), strict=True):
        target.copy_(source)
    return converted


def _read_entries(path: Path) -> dict[str, Entry]:
    """The library's check maps the file, which ends the process if the adapter is overwritten just then."""
    with explaining_damage(path):
        size = path.stat().st_size
        with path.open("rb") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
            data = range(file.tell() + header_bytes, size)
        if header_bytes > min(size, _MOST_HEADER_BYTES):
            raise OSError("its header is incomplete")
        try:
            header = Header(path)
            entries = {name: header.entry(name) for name in header.names}
            misplaced = [name for name, entry in entries.items() if not _lies_in(entry, data)]
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
            raise OSError("its header is not valid") from None
        if misplaced:
            raise OSError(f"it lacks the values of {quote(misplaced[0])}")
    return entries


def _lies_in(entry: Entry, data: range) -> bool:
    place = entry.place
    is_whole = len(place) == math.prod(map(operator.index, entry.shape)) * entry.dtype.itemsize
    return is_whole and data.start <= place.start and place.stop <= data.stop


def _tensors_by_module(
    entries: Mapping[str, Entry], shapes: Mapping[str, tuple[int, int]]
) -> dict[str, dict[str, re.Match[str]]]:
    """For each module, the names of its A and B."""
    modules: dict[str, dict[str, re.Match[str]]] = {}
    for name in entries:
        found = _TENSOR_NAME.fullmatch(name)
        if not found or found["module"] not in shapes:
            kinds = ", ".join(dict.fromkeys(module.rpartition(".")[2] for module in shapes))
            raise ConfigError(
                f"its tensor {quote(name)} cannot be applied. In this model's layers an adapter may have "
                f"lora_A and lora_B for {kinds}, outside the routed experts"
            )
        if modules.setdefault(found["module"], {}).setdefault(found["matrix"], found) is not found:
            raise ConfigError(f"it has its tensor {quote(name)} under a second name too")
    if not modules:
        raise ConfigError(f"{WEIGHTS_FILE} has no tensors")
    return modules


def _check_module(
    entries: Mapping[str, Entry],
    names: dict[str, re.Match[str]],
    config: AdapterConfig,
    shape: tuple[int, int],
) -> _StoredModule:
    first = next(iter(names.values()))
    if len(names) < 2:
        raise ConfigError(f"its tensor {quote(first[0])} lacks the other one of lora_A and lora_B")
    peft_name = first["peft_name"]
    if not config.targets(peft_name):
        raise ConfigError(f"it has the tensor {quote(first[0])}, but {CONFIG_FILE} leaves that module out")
    outputs, inputs = shape
    rank = config.rank_of(peft_name)
    matrices = []
    for name, expected in ((names["A"][0], (rank, inputs)), (names["B"][0], (outputs, rank))):
        entry = entries[name]
        if entry.shape != expected:
            raise ConfigError(
                f"its tensor {quote(name)} has the shape {list(entry.shape)}, but this model and a rank of "
                f"{rank} need {list(expected)}; it may belong to another base model"
            )
        if entry.dtype not in _FLOAT_TYPES:
            raise ConfigError(f"its tensor {quote(name)} is {entry.dtype}, and not a plain float")
        matrices.append(entry)
    return _StoredModule(matrices[0], matrices[1], config.scale_of(peft_name))


def _read_floats(file: BinaryIO, entry: Entry) -> Floats:
    file.seek(entry.place.start)
    data = bytearray(file.read(len(entry.place)))
    if len(data) < len(entry.place):
        raise OSError("it has become shorter while it was read")
    stored = torch.frombuffer(data, dtype=entry.dtype)
    return convert_on_this_thread(stored, torch.float32).numpy().reshape(entry.shape)
