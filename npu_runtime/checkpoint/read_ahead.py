"""Threads that bring parts of files into the page cache, so that the loader never waits for one page.

Mapped pages would otherwise come from storage one fault at a time. All methods are for the loader's thread.
"""

import errno
import heapq
import itertools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from npu_runtime.checkpoint.damage import explaining_damage
from npu_runtime.checkpoint.safetensors_file import OpenFile

_THREADS = 8
# The most that has been read and not yet asked for.
BUDGET_BYTES = 512 << 20
_TASK_BYTES = 16 << 20


class Span(NamedTuple):
    path: Path
    place: range


class _Started(NamedTuple):
    layer: int
    tasks: list[Future[None]]


class ReadAhead:
    def __init__(self, open_file: Callable[[Path], OpenFile]) -> None:
        self._open_file = open_file
        self._room = BUDGET_BYTES
        self._pool = ThreadPoolExecutor(_THREADS, "read-ahead")
        self._layer = 0
        # A heap, by layer and then in the order of `expect`.
        self._expected: list[tuple[int, int, Span]] = []
        self._turns = itertools.count()
        self._started: dict[Span, _Started] = {}
        self._delivered: set[Span] = set()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def enter_layer(self, layer: int) -> None:
        """Gives up what was expected for earlier layers, since nothing has asked for it."""
        self._layer = layer
        self._delivered.clear()
        for span in [span for span, started in self._started.items() if started.layer < layer]:
            for task in self._withdraw(span):
                task.cancel()

    def expect(self, span: Span, layer: int) -> None:
        """Reads this span of a later layer once the budget has room for it."""
        heapq.heappush(self._expected, (layer, next(self._turns), span))
        self._fill_budget()

    def deliver(self, span: Span) -> bool:
        """Waits until the span is in the page cache. Returns False if this layer has had it before."""
        if span in self._delivered:
            return False
        self._delivered.add(span)
        tasks = self._withdraw(span) if span in self._started else self._start(span)
        self._fill_budget()
        with explaining_damage(span.path):
            for task in tasks:
                task.result()
        return True

    def _withdraw(self, span: Span) -> list[Future[None]]:
        self._room += len(span.place)
        return self._started.pop(span).tasks

    def _fill_budget(self) -> None:
        while self._expected:
            layer, _, span = self._expected[0]
            if layer >= self._layer and span not in self._delivered and span not in self._started:
                if len(span.place) > self._room:
                    return
                self._room -= len(span.place)
                self._started[span] = _Started(layer, self._start(span))
            heapq.heappop(self._expected)

    def _start(self, span: Span) -> list[Future[None]]:
        file = self._open_file(span.path)
        pieces = [span.place[first : first + _TASK_BYTES] for first in range(0, len(span.place), _TASK_BYTES)]
        # The pages at a piece's ends may have come with its neighbours, so the middle one answers for it.
        absent = [piece for piece in pieces if not file.is_cached(piece[len(piece) // 2])]
        return [self._pool.submit(_read_into_cache, span.path, piece) for piece in absent]


def _read_into_cache(path: Path, place: range) -> None:
    """Sending the bytes nowhere copies nothing. A descriptor of its own lets the system see one stream."""
    with path.open("rb", buffering=0) as file, Path(os.devnull).open("wb", buffering=0) as nowhere:
        try:
            while place and (count := os.sendfile(nowhere.fileno(), file.fileno(), place.start, len(place))):
                place = place[count:]
        except OSError as cause:
            # Some file systems cannot send. Their pages come when the loader touches them.
            if cause.errno not in (errno.EINVAL, errno.ENOSYS):
                raise
