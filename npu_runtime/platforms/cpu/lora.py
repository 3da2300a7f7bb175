"""Lays adapters out as csrc/lora.cpp reads them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from npu_runtime.platforms.cpu.library import ELEMENT_CODES, Argument
from npu_runtime.platforms.cpu.memory import WeightArena
from npu_runtime.platforms.cpu.packing import LANES, round_up
from npu_runtime.platforms.lora import Floats, LoraShape, LoraSlots

# As in csrc/lora.cpp.
_GROUP = 2 * LANES
_RANKS_IN_TILE = 4


@dataclass(frozen=True)
class PackedSlots(LoraSlots):
    """An adapter's matrices lie end to end at their own ranks, so a step reads no more than they hold."""

    shape: LoraShape
    weights: Tensor
    ranks: Tensor
    segments: Tensor

    @classmethod
    def allocate(cls, arena: WeightArena, shape: LoraShape, dtype: torch.dtype) -> "PackedSlots":
        # Writing makes the pages count as used, before the cache gets the memory that is left.
        weights = arena.zeros((shape.slots, slot_elements(shape)), dtype).zero_()
        ranks = torch.zeros((shape.slots, shape.modules), dtype=torch.int32)
        return cls(shape, weights, ranks, torch.tensor(shape.segments, dtype=torch.int32))

    @property
    def tables(self) -> Sequence[Tensor]:
        return [self.weights, self.ranks]

    @property
    def fields(self) -> tuple[Argument, ...]:
        """As LoraSlots in csrc/kernels.h."""
        shape = self.shape
        sizes = (*self.weights.shape, round_up(shape.max_rank, _RANKS_IN_TILE), shape.in_features)
        tensors = (self.weights, self.ranks, self.segments)
        return (*tensors, ELEMENT_CODES[self.weights.dtype], *sizes, shape.modules, len(shape.segments))

    def lay_out(self, downs: Sequence[Floats], ups: Sequence[Floats]) -> Sequence[NDArray[Any]]:
        parts = [_in_tiles(down, _RANKS_IN_TILE, _GROUP).transpose(0, 2, 1, 3) for down in downs]
        parts += [_in_tiles(up, _GROUP, _RANKS_IN_TILE).transpose(0, 2, 3, 1) for up in ups]
        weights = np.concatenate([part.ravel() for part in parts])
        if self.weights.dtype == torch.bfloat16:
            # The two halves of a group take turns, so that a shift or a mask widens either.
            weights = weights.reshape(-1, 2, LANES).transpose(0, 2, 1).ravel()
        return [weights, np.array([round_up(len(down), _RANKS_IN_TILE) for down in downs], np.int32)]


def slot_elements(shape: LoraShape) -> int:
    inputs = shape.modules * round_up(shape.in_features, _GROUP)
    outputs = sum(round_up(segment.width, _GROUP) for segment in shape.segments)
    return round_up(shape.max_rank, _RANKS_IN_TILE) * (inputs + outputs)


def _in_tiles(matrix: Floats, height: int, width: int) -> Floats:
    """Pads a matrix with zeros, and returns it as [tiles down, height, tiles across, width]."""
    rows, columns = matrix.shape
    padded = np.zeros((round_up(rows, height), round_up(columns, width)), np.float32)
    padded[:rows, :columns] = matrix
    return padded.reshape(padded.shape[0] // height, height, padded.shape[1] // width, width)
