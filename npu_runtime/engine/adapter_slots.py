"""Decides which LoRA adapter each slot holds, and keeps a request from the scheduler until its own is in one.

A request holds its slot until it ends, so the scheduler knows nothing of adapters, and a preempted request
finds the same weights again. One adapter at a time is swapped in. It is read before it takes a slot, so a bad
one evicts no other.
"""

import hashlib
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from npu_runtime.checkpoint.adapter_files import stamp_of
from npu_runtime.config.paths import path_text
from npu_runtime.engine.adapter_library import Adapter, unusable
from npu_runtime.engine.request import Request
from npu_runtime.errors import ConfigError, NpuError
from npu_runtime.runner.batch import SwapOrder, SwapReport
from npu_runtime.step import FIRST_ADAPTER_SLOT, NO_ADAPTER
from npu_runtime.validation import quote

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _Slot:
    number: int
    adapter: Adapter | None = None
    # Of the adapter's name and weights.
    digest: bytes = b""
    users: set[Request] = field(default_factory=set)
    last_used: int = 0


@dataclass
class _Swap:
    number: int
    adapter: Adapter
    # Set once every rank has read the adapter.
    digest: str | None = None
    # While all slots are in use, one takes no new requests, so that a busy adapter cannot starve this one.
    draining: _Slot | None = None
    target: _Slot | None = None


class AdapterSlots:
    def __init__(self, slots: int, run_swap: Callable[[SwapOrder], list[SwapReport]]) -> None:
        """`run_swap` returns the report of each rank."""
        self._slots = [_Slot(FIRST_ADAPTER_SLOT + index) for index in range(slots)]
        self._run_swap = run_swap
        self._ready: list[Request] = []
        # Both are in the order of arrival.
        self._waiting: dict[Adapter, dict[Request, None]] = {}
        self._swap: _Swap | None = None
        self._clock = count(1)
        self.num_waiting = 0

    @property
    def waiting(self) -> list[Request]:
        return [request for requests in self._waiting.values() for request in requests]

    @property
    def can_advance(self) -> bool:
        """Whether `advance` has anything to do."""
        swap = self._swap
        if swap and swap.draining:
            return swap.adapter not in self._waiting or self._free_slot() is not None
        return bool(swap or self._waiting)

    def add(self, request: Request) -> None:
        assert request.adapter
        slot = self._slot_with(request.adapter)
        if slot and not (self._swap and self._swap.draining is slot):
            self._start(request, slot)
        else:
            self._waiting.setdefault(request.adapter, {})[request] = None
            self.num_waiting += 1

    def take_ready(self) -> list[Request]:
        """Returns the requests that `add` or `advance` has given a slot since the last call."""
        ready = self._ready
        self._ready = []
        return ready

    def remove(self, request: Request) -> None:
        """Does nothing if the request has been removed already."""
        assert request.adapter
        waiting = self._waiting.get(request.adapter, {})
        if request in waiting:
            del waiting[request]
            self.num_waiting -= 1
            if not waiting:
                del self._waiting[request.adapter]
        elif (slot := self._slot_with(request.adapter)) and request in slot.users:
            slot.users.remove(request)
            slot.last_used = next(self._clock)

    def advance(self, is_idle: bool) -> list[tuple[Request, NpuError]]:
        """Takes the swap a little further, and returns the requests whose adapter has turned out to be bad.

        No step may be in flight, since it could still read the slot of a request that has ended.
        """
        swap = self._swap or self._begin_swap()
        if swap.digest and not swap.target:
            if swap.adapter not in self._waiting:
                self._end_swap()
                return []
            if not self._take_slot(swap):
                return []
        slot = swap.target
        order = SwapOrder(
            swap.number, path_text(swap.adapter.folder), slot.number if slot else NO_ADAPTER, is_idle
        )
        reports = self._run_swap(order)
        digests = {report.digest for report in reports}
        if error := next((report.error for report in reports if report.error), None):
            return self._fail_swap(swap, error)
        if None in digests:
            return []
        if len(digests) > 1:
            return self._fail_swap(swap, "its files are not the same on all ranks")
        if slot is None:
            (swap.digest,) = digests
            return self._check_version(swap)
        if all(report.is_copied for report in reports):
            slot.adapter = swap.adapter
            slot.digest = hashlib.sha256(f"{swap.digest} {swap.adapter.name}".encode()).digest()
            self._end_swap()
        return []

    def _begin_swap(self) -> _Swap:
        """The adapter with the most urgent request goes first, and then the one that has waited longest."""

        def urgency(adapter: Adapter) -> float:
            return min(request.priority or math.inf for request in self._waiting[adapter])

        self._swap = _Swap(next(self._clock), min(self._waiting, key=urgency))
        return self._swap

    def _check_version(self, swap: _Swap) -> list[tuple[Request, NpuError]]:
        """If the files have changed since the requests came, these go on to wait for the present version.

        The slot would otherwise hold one version under the stamp of another, which a rollback brings back.
        """
        try:
            present = swap.adapter._replace(stamp=stamp_of(swap.adapter.folder))
        except ConfigError as error:
            return self._fail_swap(swap, str(error))
        if present != swap.adapter:
            for request in self._abandon(swap):
                request.adapter = present
                self.add(request)
        return []

    def _take_slot(self, swap: _Swap) -> bool:
        swap.target = self._free_slot()
        if swap.target is None:
            swap.draining = swap.draining or min(self._slots, key=lambda slot: len(slot.users))
            return False
        swap.target.adapter = None
        swap.draining = None
        self._start_waiting()
        return True

    def _fail_swap(self, swap: _Swap, cause: str) -> list[tuple[Request, NpuError]]:
        name, folder, _ = swap.adapter
        logger.warning("the adapter %s cannot be used: %s", quote(name), cause)
        return [(request, unusable(name, folder, cause)) for request in self._abandon(swap)]

    def _abandon(self, swap: _Swap) -> list[Request]:
        """Returns the requests that were waiting for it."""
        requests = list(self._waiting.get(swap.adapter, ()))
        for request in requests:
            self.remove(request)
        self._end_swap()
        return requests

    def _end_swap(self) -> None:
        self._swap = None
        self._start_waiting()

    def _start_waiting(self) -> None:
        for slot in self._slots:
            for request in self._waiting.pop(slot.adapter, ()) if slot.adapter else ():
                self.num_waiting -= 1
                self._start(request, slot)

    def _start(self, request: Request, slot: _Slot) -> None:
        slot.users.add(request)
        request.sequence.adapter_slot = slot.number
        request.sequence.adapter_digest = slot.digest
        self._ready.append(request)

    def _slot_with(self, adapter: Adapter) -> _Slot | None:
        return next((slot for slot in self._slots if slot.adapter == adapter), None)

    def _free_slot(self) -> _Slot | None:
        """An empty one, or else the one that has been unused for longest."""
        free = (slot for slot in self._slots if not slot.users)
        return min(free, key=lambda slot: (slot.adapter is not None, slot.last_used), default=None)
