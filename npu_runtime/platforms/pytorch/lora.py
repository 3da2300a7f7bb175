"""LoRA as two plain matmuls over all slots side by side, with a mask between them.

A step then has static shapes, and reads each adapter once. Gathering a row's matrices would copy them for
every row.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from npu_runtime.platforms.lora import Floats, LoraShape, LoraSlots
from npu_runtime.platforms.operators import Operators
from npu_runtime.step import FIRST_ADAPTER_SLOT

# Matmul units want rows that start on 16 bytes.
_RANK_STEP = 8


@dataclass(frozen=True)
class StackedSlots(LoraSlots):
    """Both matrices have a row for each slot, module and rank. `up` is zero outside a module's outputs."""

    shape: LoraShape
    down: Tensor
    up: Tensor

    @classmethod
    def allocate(cls, ops: Operators, shape: LoraShape) -> "StackedSlots":
        rows = shape.slots * shape.modules * _padded_rank(shape)
        down = ops.allocate_rows(rows, shape.in_features)
        return cls(shape, down, ops.allocate_rows(rows, shape.out_features))

    @property
    def tables(self) -> Sequence[Tensor]:
        return [matrix.view(self.shape.slots, -1) for matrix in (self.down, self.up)]

    def lay_out(self, downs: Sequence[Floats], ups: Sequence[Floats]) -> Sequence[Floats]:
        shape = self.shape
        all_downs = np.zeros((shape.modules, _padded_rank(shape), shape.in_features), np.float32)
        all_ups = np.zeros((shape.modules, _padded_rank(shape), shape.out_features), np.float32)
        for module, down in enumerate(downs):
            all_downs[module, : len(down)] = down
        start = 0
        for (width, module), up in zip(shape.segments, ups, strict=True):
            all_ups[module, : up.shape[1], start : start + width] = up.T
            start += width
        return [all_downs.ravel(), all_ups.ravel()]

    def reduce(self, ops: Operators, x: Tensor, slots: Tensor) -> Tensor:
        """Multiplies by `down`, and keeps only the features of each row's own slot."""
        count = self.shape.slots

        def find_own_slots() -> Tensor:
            every_slot = torch.arange(
                FIRST_ADAPTER_SLOT, FIRST_ADAPTER_SLOT + count, dtype=torch.int32, device=slots.device
            )
            return slots[:, None, None] == every_slot[:, None]

        is_own = ops.once_a_step(("own slot", count), slots, find_own_slots)
        # A product with the mask would let another adapter's overflow through, as NaN.
        return ops.zero_unless(is_own, F.linear(x, self.down).view(len(x), count, -1)).flatten(1)


def _padded_rank(shape: LoraShape) -> int:
    return shape.max_rank + -shape.max_rank % _RANK_STEP
