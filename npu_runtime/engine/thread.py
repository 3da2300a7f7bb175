"""Runs an engine on a thread of its own, which sleeps while there is nothing to do."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from npu_runtime.engine.stepping import SteppingEngine, Work
from npu_runtime.errors import NpuError, UnavailableError

logger = logging.getLogger(__name__)

SHUTTING_DOWN = "the model is shutting down"
# A step that takes longer is stuck.
_LAST_STEP_SECONDS = 10
# How often the expert load is read from the device while the engine is busy.
_COLLECTING_SECONDS = 1

# A request, with its new output or its NpuError.
Update = tuple[Work, Any]


class EngineThread:
    """Calls `deliver` after each step, when it refuses requests, and when a cancellation leaves it idle.

    Each submitted request gets exactly one last update, an error or a finish reason, unless it is cancelled.
    """

    def __init__(
        self,
        engine: SteppingEngine,
        deliver: Callable[[list[Update]], None],
        on_break: Callable[[UnavailableError], None] | None = None,
    ) -> None:
        """`on_break` is called once, from any thread, when the engine can serve no more requests."""
        self._engine = engine
        self._deliver = deliver
        self._on_break = on_break
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        # Guards `_live` and `refusal`, since other threads fail requests while this one is stuck in a step.
        self._lock = threading.RLock()
        self._live: set[Work] = set()
        # Once this is set, every new request gets it as its error.
        self.refusal: NpuError | None = None
        self._next_collection = 0.0
        self._may_exit = False
        self._finished = threading.Event()
        self.is_broken = False
        threading.Thread(target=self._loop, name="npu-engine", daemon=True).start()
        engine.on_loss(self._break)

    def submit(self, requests: Sequence[Work]) -> None:
        with self._lock:
            if self.refusal:
                self._deliver([(request, self.refusal) for request in requests])
                return
            self._live.update(requests)
            for request in requests:
                self._commands.put(partial(self._add, request))

    def cancel(self, request: Work) -> None:
        self._commands.put(lambda: self._remove(request))

    def drain(self, seconds: float) -> None:
        """Refuses new requests, and fails those that have not ended within this time."""
        with self._lock:
            self.refusal = self.refusal or UnavailableError(SHUTTING_DOWN)
            deadline = threading.Timer(seconds, self._refuse_all, [self.refusal])
        deadline.daemon = True
        deadline.start()

    def stop(self, drain_seconds: float) -> None:
        """Drains, and waits for the last update."""
        self.drain(drain_seconds)
        self._commands.put(self._allow_exit)
        self._finished.wait(drain_seconds + _LAST_STEP_SECONDS)

    def _loop(self) -> None:
        while self._live or not self._may_exit:
            try:
                if not (self._live and self._engine.has_work) or not self._commands.empty():
                    self._commands.get()()
                else:
                    self._step()
            except BaseException as cause:
                # The engine survives a failed model step. After any other fault its state is unknown.
                logger.exception("the engine has stopped")
                self._break(UnavailableError(f"the engine has stopped: {cause}"))
        # Another thread may be delivering the last updates.
        with self._lock:
            self._finished.set()

    def _step(self) -> None:
        advanced = self._engine.step()
        if not self._engine.has_work:
            self._collect_load()
        with self._lock:
            advanced = [request for request in advanced if request in self._live]
            updates = [(request, request.error or request.take_output()) for request in advanced]
            self._live.difference_update([request for request in advanced if request.ended])
            if updates:
                self._deliver(updates)
        # This comes after the delivery, since it waits for the in-flight step.
        if self._engine.has_work:
            self._collect_load()

    def _add(self, request: Work) -> None:
        # Its cancellation may have come first.
        if request in self._live:
            self._engine.add(request)

    def _remove(self, request: Work) -> None:
        with self._lock:
            if request in self._live:
                self._live.remove(request)
                self._engine.remove(request)
                if not self._engine.has_work:
                    self._collect_load()
                    self._deliver([])

    def _collect_load(self) -> None:
        if not self.is_broken and (time.monotonic() >= self._next_collection or not self._engine.has_work):
            self._engine.collect_expert_load()
            self._next_collection = time.monotonic() + _COLLECTING_SECONDS

    def _allow_exit(self) -> None:
        self._may_exit = True

    def _break(self, error: UnavailableError) -> None:
        with self._lock:
            was_broken = self.is_broken
            self.is_broken = True
            self._refuse_all(error)
        self._finished.set()
        if self._on_break and not was_broken:
            self._on_break(error)

    def _refuse_all(self, error: NpuError) -> None:
        with self._lock:
            self.refusal = error
            failed = self._live
            self._live = set()
            self._deliver([(request, error) for request in failed])
