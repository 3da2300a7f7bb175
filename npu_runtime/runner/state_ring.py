"""Where each seat's state is. Rejected drafts are undone by not looking at the slots that they wrote.

A seat has a ring of `1 + max_depth` slots. A step reads one, overwrites it with the state after its first
token, and puts the states after its drafts into the slots that follow. Where the next step begins
tells how many were accepted.
"""

from npu_runtime.runner.batch import Chunk


class StateRing:
    def __init__(self, max_depth: int) -> None:
        self._length = 1 + max_depth
        # By seat: the slot of its last step, and where the next begins if no draft is accepted.
        self._last: dict[int, tuple[int, int]] = {}

    def first_slot(self, seat: int) -> int:
        return seat * self._length

    def after(self, slot: int, count: int) -> int:
        return slot - slot % self._length + (slot + count) % self._length

    def advance(self, chunk: Chunk) -> int:
        """The slot with the state before the chunk. That is the seat's first if the sequence starts."""
        seat = chunk.sequence.seat
        slot = self.first_slot(seat)
        if chunk.begin and seat in self._last:
            last_slot, end = self._last[seat]
            slot = self.after(last_slot, chunk.begin - end)
        self._last[seat] = slot, chunk.end
        return slot
