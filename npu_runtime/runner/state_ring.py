"""Where each seat's state is. Rejected drafts are undone by not looking at the slots that they wrote.

A seat has a ring of `1 + max_depth` slots. A step reads one, overwrites it with the state after its first
token, and puts the states after its drafts into the slots that follow. Where the next step begins
tells how many were accepted.
"""

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int32]


class StateRing:
    def __init__(self, seats: int, max_depth: int) -> None:
        self._length = 1 + max_depth
        # By seat: the slot of its last step, and where the next begins if no draft is accepted.
        self.last_slots = np.zeros(seats, np.int32)
        self._ends = np.zeros(seats, np.int32)

    def first_slot(self, seat: int) -> int:
        return seat * self._length

    def following(self, slots: Integers, depth: int) -> Integers:
        """A row for each slot: itself, and the `depth` after it."""
        own = slots[:, None]
        rows: Integers = (
            own - own % self._length + (own + np.arange(1 + depth, dtype=np.int32)) % self._length
        )
        return rows

    def advance(self, seats: Integers, begins: Integers, ends: Integers) -> Integers:
        """The slots with the state before these spans. That is the seat's first if its sequence starts."""
        places = (self.last_slots[seats] + begins - self._ends[seats]) % self._length
        slots: Integers = seats * self._length + np.where(begins, places, 0)
        self.last_slots[seats], self._ends[seats] = slots, ends
        return slots
