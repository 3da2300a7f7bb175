"""Where the CPU kernels' weights and activations live."""

import math
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from npu_runtime.platforms.host import map_zeros

_CACHE_LINE = 64
_HUGE_PAGE = 2 << 20
_ARENA_BYTES = 256 << 20


class WeightArena:
    """Lays weights end to end on huge pages, which a decode step reads with few TLB misses."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            region = map_zeros(max(size, _ARENA_BYTES) + _HUGE_PAGE, huge_pages=True)
            self._free = region[-region.data_ptr() % _HUGE_PAGE :]
        taken = self._free[:size]
        self._free = self._free[size + -size % _CACHE_LINE :]
        return taken.view(dtype).view(shape)


class ActivationPool:
    """Hands out buffers, and takes each back when its last view dies. It never frees one.

    So addresses that a graph recorded stay valid, and all graphs and eager steps share the same few
    buffers, warm in the cache. That is safe because steps never overlap.
    """

    def __init__(self) -> None:
        self._buffers: dict[int, NDArray[np.uint8]] = {}
        self._unused: defaultdict[int, list[NDArray[np.uint8]]] = defaultdict(list)
        self._unused_reserved: defaultdict[int, list[NDArray[np.uint8]]] = defaultdict(list)
        # For each buffer in use: the weak reference to its array, the buffer, and the list to return it to.
        self._leases: dict[int, tuple[object, NDArray[np.uint8], list[NDArray[np.uint8]]]] = {}

    @property
    def num_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers.values())

    def empty(self, shape: tuple[int, ...], dtype: type[np.generic] = np.float32) -> Tensor:
        size = 1 << (math.prod(shape) * np.dtype(dtype).itemsize - 1).bit_length()
        unused = self._unused[size]
        buffer = unused.pop() if unused else self._grow(size)
        # The tensor's storage holds this array, so the array dies with the tensor's last view.
        array: NDArray[np.generic] = np.ndarray(shape, dtype, buffer)
        # `weakref.finalize` would do the same, but takes as long as all the rest of this method.
        lease = weakref.ref(array, self._take_back)
        self._leases[id(lease)] = (lease, buffer, unused)
        return torch.from_numpy(array)

    def empty_strided(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Slower than `empty`, but takes any torch dtype and any order of dimensions."""
        last = sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
        raw = self.empty(((last + 1) * dtype.itemsize,), np.uint8)
        return raw.view(dtype).as_strided(shape, strides)

    @contextmanager
    def reserved(self) -> Iterator[None]:
        """Hands out buffers that no one gets outside this context.

        A piecewise graph needs those, since eager work runs while its tensors are in use.
        """
        usual = self._unused
        self._unused = self._unused_reserved
        try:
            yield
        finally:
            self._unused = usual

    def holds(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._buffers

    def borrow(self, tensor: Tensor) -> Tensor:
        """The same memory, as a tensor that does not keep the pool from handing it out again."""
        if not self.holds(tensor):
            return tensor
        if not tensor.numel():
            return torch.empty(tensor.shape, dtype=tensor.dtype)
        whole = torch.from_numpy(self._buffers[tensor.untyped_storage().data_ptr()]).view(tensor.dtype)
        return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _take_back(self, lease: object) -> None:
        _, buffer, unused = self._leases.pop(id(lease))
        unused.append(buffer)

    def _grow(self, size: int) -> NDArray[np.uint8]:
        padded = np.empty(size + _CACHE_LINE, np.uint8)
        buffer = padded[-padded.ctypes.data % _CACHE_LINE :][:size]
        self._buffers[buffer.ctypes.data] = buffer
        return buffer
