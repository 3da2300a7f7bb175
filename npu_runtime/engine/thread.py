"""Runs an engine on a thread of its own, which sleeps while there is nothing to do."""

import logging
import queue
import threading
from collections.abc import Callable

from npu_runtime.engine.completion import Completion
from npu_runtime.engine.engine import Engine
from npu_runtime.engine.request import Request
from npu_runtime.errors import NpuError, UnavailableError

logger = logging.getLogger(__name__)

Update = tuple[Request, Completion | NpuError]


class EngineThread:
    """Calls `deliver` once per step, on its own thread.

    Each submitted request gets exactly one last update, an error or a finish reason, unless it is cancelled.
    """

    def __init__(self, engine: Engine, deliver: Callable[[list[Update]], None]) -> None:
        self._engine = engine
        self._deliver = deliver
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._live: set[Request] = set()
        self._refusal: NpuError | None = None
        self._draining = False
        self._thread = threading.Thread(target=self._loop, name="npu-engine", daemon=True)
        self._thread.start()

    def submit(self, request: Request) -> None:
        self._commands.put(lambda: self._add(request))

    def cancel(self, request: Request) -> None:
        self._commands.put(lambda: self._remove(request))

    def stop(self, drain_seconds: float) -> None:
        """Lets the requests run for at most this long, fails the rest, and waits for the thread."""
        self._commands.put(self._start_draining)
        self._thread.join(drain_seconds)
        self._commands.put(lambda: self._refuse_all(UnavailableError("the model was unloaded")))
        self._thread.join()

    def _loop(self) -> None:
        while self._live or not self._draining:
            try:
                if self._live and self._commands.empty():
                    self._step()
                else:
                    self._commands.get()()
            except Exception as cause:
                # The engine survives a failed model step. After any other fault its state is unknown.
                logger.exception("the engine has stopped")
                self._refuse_all(UnavailableError(f"the engine has stopped: {cause}"))

    def _step(self) -> None:
        advanced = self._engine.step()
        updates = [(request, request.error or request.take_output()) for request in advanced]
        self._live.difference_update(request for request in advanced if request.ended)
        if updates:
            self._deliver(updates)

    def _add(self, request: Request) -> None:
        if self._refusal:
            self._deliver([(request, self._refusal)])
        else:
            self._live.add(request)
            self._engine.add(request)

    def _remove(self, request: Request) -> None:
        if request in self._live:
            self._live.remove(request)
            self._engine.remove(request)

    def _start_draining(self) -> None:
        self._draining = True

    def _refuse_all(self, error: NpuError) -> None:
        self._refusal = error
        failed, self._live = self._live, set()
        self._deliver([(request, error) for request in failed])
