"""Host buffers that are copied to the device in one piece."""

import math
from collections.abc import Iterable, Mapping
from itertools import accumulate

import torch

from npu_runtime.platforms.platform import Platform

# In elements. Device kernels want their inputs to start on a boundary.
ALIGNMENT = 128


class Staged:
    """Named arrays in one host buffer, mirrored on the device."""

    def __init__(self, platform: Platform, dtype: torch.dtype, shapes: Mapping[str, tuple[int, ...]]) -> None:
        sizes = [math.prod(shape) for shape in shapes.values()]
        starts = list(accumulate((size + -size % ALIGNMENT for size in sizes), initial=0))
        self._host = platform.staging_buffer(starts[-1], dtype)
        self._device = platform.mirror(self._host)
        self.host = {}
        self.device = {}
        for (name, shape), start, size in zip(shapes.items(), starts, sizes, strict=False):
            self.host[name] = self._host.numpy()[start : start + size].reshape(shape)
            self.device[name] = self._device[start : start + size].view(shape)

    def upload(self) -> None:
        if self._device is not self._host:
            self._device.copy_(self._host, non_blocking=True)

    def upload_parts(self, parts: Iterable[slice]) -> None:
        """Copies only these stretches of the buffer, in which the first array starts at zero."""
        if self._device is not self._host:
            for part in parts:
                self._device[part].copy_(self._host[part], non_blocking=True)
