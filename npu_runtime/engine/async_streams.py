"""Streams for asyncio programs. One thread steps the engine for all of them, and only while any is open."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import AsyncGenerator
from copy import copy
from functools import partial

from npu_runtime.engine.completion import Completion
from npu_runtime.engine.engine import Engine
from npu_runtime.engine.request import Request
from npu_runtime.engine.shared_engine import SharedEngine

_Update = Completion | Exception


class _Stream:
    """The `n` answers to one prompt, on their way to an event loop."""

    def __init__(self, requests: list[Request]) -> None:
        self.loop = asyncio.get_running_loop()
        self.updates: asyncio.Queue[_Update] = asyncio.Queue()
        self.unfinished = requests
        # Closing only sets this and takes no lock, since the garbage collector may close a stream anywhere.
        self.is_closed = False

    def take_updates(self) -> list[_Update]:
        updates: list[_Update] = []
        for request in self.unfinished:
            if request.error:
                updates.append(request.error)
            elif request.ended or request.has_output:
                updates.append(request.take_output())
        self.unfinished = [request for request in self.unfinished if not request.ended]
        return updates


class AsyncStreams:
    """May be used from several event loops, and beside other callers of the shared engine."""

    def __init__(self, engine: Engine, shared: SharedEngine) -> None:
        self._engine = engine
        self._shared = shared
        # It guards the arrivals and the flag.
        self._lock = threading.Lock()
        self._arrivals: list[_Stream] = []
        self._has_thread = False

    async def run(self, requests: list[Request]) -> AsyncGenerator[Completion, None]:
        """Yields the parts of the answers. Closing the generator cancels the requests."""
        stream = _Stream(requests)
        try:
            self._hand_over(stream)
            open_answers = len(requests)
            while open_answers:
                update = await stream.updates.get()
                if isinstance(update, Exception):
                    raise update
                open_answers -= update.finish_reason is not None
                yield update
        finally:
            stream.is_closed = True

    def _hand_over(self, stream: _Stream) -> None:
        with self._lock:
            self._arrivals.append(stream)
            if not self._has_thread:
                # It is no daemon, since Python's exit in the middle of a step could crash the process.
                threading.Thread(target=self._step_while_open, name="async-streams").start()
                self._has_thread = True

    def _step_while_open(self) -> None:
        streams: list[_Stream] = []
        while True:
            with self._lock:
                if not self._arrivals:
                    self._has_thread = False
                    return
            try:
                self._shared.step_until(partial(self._serve, streams))
            except Exception as error:
                streams += self._take_arrivals()
                for stream in streams:
                    self._shared.abandon(stream.unfinished)
                    _send(stream.loop, [(stream, copy(error))])
                streams.clear()

    def _take_arrivals(self) -> list[_Stream]:
        with self._lock:
            arrivals = self._arrivals
            self._arrivals = []
        return arrivals

    def _serve(self, streams: list[_Stream]) -> bool | None:
        """Runs between two steps, and keeps `streams` up to date. Returns True once none is left."""
        arrivals = self._take_arrivals()
        streams += arrivals
        for stream in arrivals:
            for request in stream.unfinished:
                self._engine.add(request)

        # A loop is woken once for each step, however many streams it has.
        by_loop = defaultdict(list)
        for stream in streams:
            if stream.is_closed:
                for request in stream.unfinished:
                    self._engine.remove(request)
                stream.unfinished = []
            for update in stream.take_updates():
                by_loop[stream.loop].append((stream, update))
        for loop, updates in by_loop.items():
            _send(loop, updates)
        streams[:] = [stream for stream in streams if stream.unfinished]
        return None if streams else True


def _send(loop: asyncio.AbstractEventLoop, updates: list[tuple[_Stream, _Update]]) -> None:
    def deliver() -> None:
        for stream, update in updates:
            stream.updates.put_nowait(update)

    try:
        loop.call_soon_threadsafe(deliver)
    except RuntimeError:
        # The loop was closed without closing its streams.
        for stream, _ in updates:
            stream.is_closed = True
