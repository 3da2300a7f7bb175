"""The order in which sequences get seats."""

import bisect
import math
from collections import OrderedDict
from collections.abc import Iterator

from npu_runtime.runner.batch import Sequence

_PREEMPTED = -math.inf


class WaitingLine:
    """Preempted sequences first, then by priority, then by arrival."""

    def __init__(self) -> None:
        self._levels: dict[float, OrderedDict[Sequence, None]] = {}
        self._order: list[float] = []
        self._level_of: dict[Sequence, float] = {}

    def __len__(self) -> int:
        return len(self._level_of)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._level_of

    def __iter__(self) -> Iterator[Sequence]:
        for level in self._order:
            yield from self._levels[level]

    def add(self, sequence: Sequence, priority: float) -> None:
        """As in Triton, 1 is the highest priority, and 0 is none."""
        level = self._level_of[sequence] = priority or math.inf
        if level not in self._levels:
            self._levels[level] = OrderedDict()
            bisect.insort(self._order, level)
        self._levels[level][sequence] = None

    def put_back(self, sequence: Sequence) -> None:
        self.add(sequence, _PREEMPTED)
        self._levels[_PREEMPTED].move_to_end(sequence, last=False)

    def remove(self, sequence: Sequence) -> None:
        level = self._level_of.pop(sequence)
        del self._levels[level][sequence]
        if not self._levels[level]:
            del self._levels[level], self._order[bisect.bisect_left(self._order, level)]
