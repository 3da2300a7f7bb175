"""Counts the tokens that this rank routes to each expert, over all layers, with one call in each step."""

import torch
from torch import Tensor

from npu_runtime.platforms.operators import Operators


class ExpertLoad:
    def __init__(self, ops: Operators, experts: int) -> None:
        """With zero `experts`, it counts nothing."""
        self._ops = ops
        self._experts = experts
        # The counts are floats, which every device adds on its fast path. They are exact up to 16 million.
        self._counts = ops.zeros((experts,), torch.float32) if experts else None
        self._routed: list[Tensor] = []

    def begin_step(self) -> None:
        """Forgets the routes of a step that failed."""
        self._routed.clear()

    def note(self, ids: Tensor) -> None:
        if self._experts:
            self._routed.append(ids.reshape(1, -1))

    def add_up(self) -> None:
        if self._counts is not None and self._routed:
            self._ops.tally(self._counts, self._ops.concat(self._routed)[0])
            self._routed.clear()

    def take(self) -> list[int]:
        """Returns the counts since the last call. Waits for the device."""
        if self._counts is None:
            return []
        counts = self._counts.cpu().long().tolist()
        self._counts.zero_()
        return counts
