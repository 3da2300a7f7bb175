"""The memory in which a linear layer keeps the LoRA matrices of several adapters, each in a slot."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Floats = NDArray[np.float32]


class Segment(NamedTuple):
    """Successive outputs of a fused layer that belong to one module of the checkpoint."""

    width: int
    module: int


class LoraShape(NamedTuple):
    slots: int
    max_rank: int
    in_features: int
    segments: tuple[Segment, ...]

    @property
    def modules(self) -> int:
        return 1 + max(segment.module for segment in self.segments)

    @property
    def out_features(self) -> int:
        return sum(segment.width for segment in self.segments)

    @property
    def adapter_elements(self) -> int:
        """Of one adapter of the largest rank, without any padding."""
        return self.max_rank * (self.modules * self.in_features + self.out_features)


class LoraSlots(ABC):
    """Its addresses never change, so one graph serves whichever adapters the slots hold."""

    @property
    @abstractmethod
    def tables(self) -> Sequence[Tensor]:
        """The device's tensors, with one row for each slot."""

    @abstractmethod
    def lay_out(self, downs: Sequence[Floats], ups: Sequence[Floats]) -> Sequence[NDArray[Any]]:
        """Returns an adapter's row of each table, or the start of that row. Any thread may call this.

        `downs` has each module's [rank, in_features] matrix, and `ups` each segment's [width, rank] one, with
        the adapter's scale in it. A module that the adapter leaves alone has a rank of zero.
        """
