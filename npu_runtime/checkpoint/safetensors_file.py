"""One safetensors file. Its library checks it, but does not say where in the file a tensor lies."""

import json
import mmap
import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from npu_runtime.checkpoint.damage import explaining_damage
from npu_runtime.errors import ConfigError
from npu_runtime.layers.weights import Part

_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    # Such scales are bare exponents, for which older releases of torch have no type.
    "F8_E8M0": torch.uint8,
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}
_HEADER_LENGTH_BYTES = 8
# Mapping a smaller tensor costs more than copying it.
_LEAST_MAPPED_BYTES = 64 << 10
# Reading through a shorter gap is quicker than asking the storage twice.
_LEAST_SKIPPED_BYTES = 64 << 10


class Entry(NamedTuple):
    """What a file's header says of one tensor."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    place: range  # its bytes in the file

    def places_of(self, part: Part) -> list[range]:
        """Returns the bytes that hold this part. Some columns of several rows count as those whole rows."""
        start = self.place.start
        stride = len(self.place)
        for size, indices in zip(self.shape, part, strict=False):
            if not (indices and stride):
                return []
            stride //= size
            if len(indices) > 1:
                runs = _runs(indices, least_gap=max(_LEAST_SKIPPED_BYTES // stride, 1))
                return [range(start + run.start * stride, start + run.stop * stride) for run in runs]
            start += indices[0] * stride
        return [range(start, start + stride)]


def _runs(indices: Sequence[int], least_gap: int) -> list[range]:
    if isinstance(indices, range):
        return [range(indices[0], indices[-1] + 1)]
    ordered = np.sort(indices)
    groups = np.split(ordered, np.flatnonzero(np.diff(ordered) > least_gap) + 1)
    return [range(group[0], group[-1] + 1) for group in groups]


def check_file(path: Path) -> None:
    """Reads only the header, which shows a file that is cut short."""
    with explaining_damage(path), safe_open(path, "numpy"):
        pass


class Header:
    """The header of a file that has passed `check_file`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with explaining_damage(path), path.open("rb") as file:
            length = int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little")
            self._tensors: dict[str, Any] = json.loads(file.read(length))
        self._first_byte = _HEADER_LENGTH_BYTES + length

    @property
    def names(self) -> list[str]:
        return [name for name in self._tensors if name != "__metadata__"]

    def entry(self, name: str) -> Entry:
        keys = self._tensors.get(name)
        if keys is None:
            raise ConfigError(
                f"{self._path} is cut short, damaged or from another checkpoint: it has no tensor {name}"
            )
        if keys["dtype"] not in _DTYPES:
            raise ConfigError(f"tensor {name} in {self._path} is {keys['dtype']}, which is not supported")
        start, stop = (self._first_byte + offset for offset in keys["data_offsets"])
        return Entry(_DTYPES[keys["dtype"]], tuple(keys["shape"]), range(start, stop))


class OpenFile:
    """It closes when nothing refers to it any more."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with explaining_damage(path):
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
            # Neither a small tensor nor `is_cached` should make the system read what follows it.
            os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_RANDOM)

    def tensor(self, entry: Entry) -> Tensor:
        """A large tensor is mapped, so only the pages that are touched count, and only while it lives."""
        place = entry.place
        if not place:
            return torch.empty(entry.shape, dtype=entry.dtype)
        with explaining_damage(self.path):
            if len(place) < _LEAST_MAPPED_BYTES or place.start % entry.dtype.itemsize:
                data = torch.empty(len(place), dtype=torch.uint8)
                self._read_into(data.numpy().data, place.start)
            else:
                skipped = place.start % mmap.ALLOCATIONGRANULARITY
                pages = mmap.mmap(
                    self._descriptor,
                    skipped + len(place),
                    # torch takes no read-only memory.
                    access=mmap.ACCESS_COPY,
                    offset=place.start - skipped,
                )
                data = torch.frombuffer(pages, dtype=torch.uint8, offset=skipped)
        return data.view(entry.dtype).view(entry.shape)

    def _read_into(self, buffer: memoryview, position: int) -> None:
        while buffer:
            count = os.preadv(self._descriptor, [buffer], position)
            if not count:
                raise OSError("it has become shorter while it was read")
            buffer = buffer[count:]
            position += count

    def is_cached(self, position: int) -> bool:
        """Whether this byte is in the page cache. A file system that cannot tell counts as uncached."""
        try:
            return os.preadv(self._descriptor, [bytearray(1)], position, os.RWF_NOWAIT) == 1
        except (AttributeError, OSError):
            return False
