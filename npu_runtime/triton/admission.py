"""Counts what the open requests hold, and refuses further ones when that is too much."""

import threading

from npu_runtime.errors import QueueFullError
from npu_runtime.request_limits import ID_BYTES, RequestLimits
from npu_runtime.triton.contract import BaseCall


class Admission:
    def __init__(self, limits: RequestLimits, seats: int, max_model_len: int) -> None:
        self._limits, self._seats, self._largest_copy = limits, seats, max_model_len * ID_BYTES
        self._lock = threading.Lock()
        self._answers = self._bytes = 0

    @property
    def is_empty(self) -> bool:
        return not self._answers

    def check(self) -> None:
        """Whatever the next request's size, so that one within its own limits gets in at some time."""
        if self._answers >= self._seats + self._limits.max_waiting_requests:
            key = "max_waiting_requests"
        elif self._bytes >= self._limits.max_open_bytes:
            key = "max_open_bytes"
        else:
            return
        raise QueueFullError(f"the queue is full, so try again later; {self._limits.describe(key)}")

    def enter(self, call: BaseCall) -> None:
        self.add(call.num_answers, self._bytes_of(call))

    def leave(self, call: BaseCall) -> None:
        self.add(-call.num_answers, -self._bytes_of(call))

    def add(self, answers: int, size: int) -> None:
        with self._lock:
            self._answers += answers
            self._bytes += size

    def _bytes_of(self, call: BaseCall) -> int:
        # Each further answer copies the prompt's tokens, unless they are too many to be served.
        return call.size + (call.num_answers - 1) * min(call.size, self._largest_copy)
