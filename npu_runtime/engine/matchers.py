"""Finds the tokens that each constrained request may take next, without holding up a step for long.

A slow grammar matcher runs on another thread. Its request is paused until the result is ready.
"""

from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from npu_runtime.engine.request import Request
from npu_runtime.runner.batch import Sequence

_THREADS = 2
# A matcher that takes longer than this for a token leaves the engine's thread.
_SLOW_SECONDS = 0.002
# All matchers together may take this long on the engine's thread in one step.
_STEP_SECONDS = 0.01
# Matchers slower than this have a queue of their own, so that an ordinary schema never waits behind them.
_VERY_SLOW_SECONDS = 0.02
# The engine sleeps this long while all requests are paused. It is the most that a new request waits.
_IDLE_SECONDS = 0.005


class MatcherPool:
    def __init__(self) -> None:
        self._workers = ThreadPoolExecutor(_THREADS, "npu-matcher")
        self._slow_worker = ThreadPoolExecutor(1, "npu-slow-matcher")
        self._paused: dict[Sequence, tuple[Request, Future[int]]] = {}
        # A live view of the paused sequences, which the schedulers skip.
        self.paused = self._paused.keys()
        self._spent_seconds = 0.0

    def follow(self, request: Request) -> None:
        """Updates the request's allowed tokens after a new token, now or on another thread.

        Raises NpuError if no token can come next.
        """
        matcher = request.matcher
        assert matcher
        if matcher.seconds > _SLOW_SECONDS or self._spent_seconds > _STEP_SECONDS:
            workers = self._slow_worker if matcher.seconds > _VERY_SLOW_SECONDS else self._workers
            self._paused[request.sequence] = request, workers.submit(matcher.allowed)
        else:
            request.constrain(matcher.allowed())
            self._spent_seconds += matcher.seconds

    def drop(self, sequence: Sequence) -> None:
        if sequence in self._paused:
            self._paused.pop(sequence)[1].cancel()

    def release(self) -> list[tuple[Request, BaseException]]:
        """Before a step, releases the requests whose matchers have finished. Returns those that failed."""
        self._spent_seconds = 0
        failed = []
        for request, future in [each for each in self._paused.values() if each[1].done()]:
            del self._paused[request.sequence]
            if cause := future.exception():
                failed.append((request, cause))
            else:
                request.constrain(future.result())
        return failed

    def await_any(self) -> None:
        wait([future for _, future in self._paused.values()], _IDLE_SECONDS, FIRST_COMPLETED)
