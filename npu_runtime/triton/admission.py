"""Counts what the open requests hold, and refuses further ones when that is too much."""

import threading

from npu_runtime.errors import UnavailableError
from npu_runtime.request_limits import RequestLimits


class Admission:
    def __init__(self, limits: RequestLimits, seats: int) -> None:
        self._limits, self._seats = limits, seats
        self._lock = threading.Lock()
        self._answers = self._bytes = 0

    def check(self) -> None:
        """Whatever the next request's size, so that one within its own limits gets in at some time."""
        if self._answers >= self._seats + self._limits.max_waiting_requests:
            key = "max_waiting_requests"
        elif self._bytes >= self._limits.max_open_bytes:
            key = "max_open_bytes"
        else:
            return
        raise UnavailableError(f"the queue is full, so try again later; {self._limits.describe(key)}")

    def enter(self, answers: int, size: int) -> None:
        with self._lock:
            self._answers += answers
            self._bytes += size

    def leave(self, answers: int, size: int) -> None:
        self.enter(-answers, -size)
