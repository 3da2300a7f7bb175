"""Lets several threads use one engine, which has no thread of its own.

Each call joins a queue. The thread whose call is first in the queue runs the steps, and between two steps it
does the work of every queued call. So no call waits for a turn: its requests join the next step, and it gets
their output after the step that made it.
"""

import queue
from collections.abc import Callable, Sequence
from copy import copy
from typing import Any, Generic, TypeVar

from npu_runtime.engine.interrupts import HeldInterrupt
from npu_runtime.engine.stepping import SteppingEngine, Work
from npu_runtime.errors import NpuError

# How often a call that waits for another thread's step checks whether that step is stuck.
_WAITING_SECONDS = 0.5

_Result = TypeVar("_Result")


class _Call(Generic[_Result]):
    """What one thread is waiting for."""

    def __init__(self, poll: Callable[[], _Result | None]) -> None:
        self._poll = poll
        self.result: _Result | None = None
        self.error: Exception | None = None
        # Unlike an Event, a SimpleQueue may be used from a signal handler.
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()

    @property
    def is_done(self) -> bool:
        return self.result is not None or self.error is not None

    def poll(self) -> None:
        """Runs on whichever thread runs the steps, so an error is kept for the call's own thread."""
        try:
            self.result = self._poll()
        except Exception as error:
            self.error = error
        except BaseException:
            # The work may be half done, so it must not be tried again.
            self.error = NpuError("the thread that ran this call was interrupted")
            raise

    def wake(self) -> None:
        self._wake_ups.put(None)

    def sleep(self) -> bool:
        """Returns whether it was woken before its time ran out."""
        try:
            self._wake_ups.get(timeout=_WAITING_SECONDS)
        except queue.Empty:
            return False
        return True


class SharedEngine:
    """Every method may be called from any thread. Ctrl-C takes effect only between two steps."""

    def __init__(self, engine: SteppingEngine) -> None:
        self._engine = engine
        # Both lists change only by single list operations, which are atomic, so they need no lock.
        self._calls: list[_Call[Any]] = []
        self._abandoned: list[Work] = []

    def run_between_steps(self, action: Callable[[], object]) -> None:
        def poll() -> bool:
            action()
            return True

        self.step_until(poll)

    def step_until(self, poll: Callable[[], _Result | None]) -> _Result:
        """Calls `poll` before each step, and returns its first result that is not None.

        `poll` has the engine to itself. Raises UnavailableError if another thread's step is stuck.
        """
        call = _Call(poll)
        # This repeats only if the program's handler of SIGINT returns without raising.
        while not call.is_done:
            with HeldInterrupt(call.wake) as interrupt:
                self._queue_and_wait(call, interrupt)
        if call.error:
            raise call.error
        assert call.result is not None
        return call.result

    def abandon(self, requests: Sequence[Work]) -> None:
        """Removes the requests before the next step.

        It only leaves a note, since the garbage collector may close a stream in the middle of a step.
        """
        self._abandoned.extend(requests)

    def _queue_and_wait(self, call: _Call[Any], interrupt: HeldInterrupt) -> None:
        try:
            self._calls.append(call)
            while not (call.is_done or interrupt.has_arrived):
                if self._calls[0] is call:
                    self._poll_calls(call)
                    if not (call.is_done or interrupt.has_arrived):
                        self._engine.step()
                elif not call.sleep() and (loss := self._engine.loss):
                    raise copy(loss)
        finally:
            self._calls.remove(call)
            self._wake_first()

    def _poll_calls(self, own: _Call[Any]) -> None:
        # Removing comes first. A call leaves the queue before it abandons its requests, so a request
        # is never added after the note that removes it has been used.
        while self._abandoned:
            self._engine.remove(self._abandoned.pop())
        for call in self._calls.copy():
            if not call.is_done:
                call.poll()
                if call.is_done and call is not own:
                    call.wake()

    def _wake_first(self) -> None:
        """The first call may have just become the one that runs the steps."""
        for first in self._calls[:1]:
            first.wake()
