"""The sequences that wait to be admitted, in order of their turn and in order of their size."""

import bisect
from collections.abc import Iterator
from operator import itemgetter

from npu_runtime.runner.batch import Sequence

# A sequence's priority, a second criterion, and its arrival, which no other sequence shares.
_Key = tuple[float, int, int]
_key_of = itemgetter(0)


class WaitingQueue:
    def __init__(self) -> None:
        self._by_turn: list[tuple[_Key, Sequence]] = []
        self._by_size: list[tuple[_Key, Sequence]] = []
        self._keys: dict[Sequence, tuple[_Key, _Key]] = {}

    def __len__(self) -> int:
        return len(self._keys)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._keys

    def __iter__(self) -> Iterator[Sequence]:
        """By priority. Within one, preempted sequences come first, and then the others by arrival."""
        return (sequence for _, sequence in self._by_turn)

    def smaller_than(self, priority: float, size: int) -> Iterator[Sequence]:
        """Those with a higher priority, or with this one and less than this size. The smallest come first."""
        end = bisect.bisect_left(self._by_size, (priority, size, 0), key=_key_of)
        return (self._by_size[place][1] for place in range(end))

    def size_of(self, sequence: Sequence) -> int:
        _, (_, size, _) = self._keys[sequence]
        return size

    def add(self, sequence: Sequence, size: int) -> None:
        """`size` is the number of tokens that its prefill is expected to compute."""
        turn_key = (sequence.priority, int(not sequence.admissions), sequence.arrival)
        size_key = (sequence.priority, size, sequence.arrival)
        self._keys[sequence] = turn_key, size_key
        bisect.insort(self._by_turn, (turn_key, sequence), key=_key_of)
        bisect.insort(self._by_size, (size_key, sequence), key=_key_of)

    def remove(self, sequence: Sequence) -> None:
        for entries, key in zip((self._by_turn, self._by_size), self._keys.pop(sequence), strict=True):
            del entries[bisect.bisect_left(entries, key, key=_key_of)]
