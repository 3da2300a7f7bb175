"""Finds the tokens that each constrained request may take next, without holding up a step for long.

What is slow goes to other threads, and its request sits out the steps until the answer is there.
"""

from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from npu_runtime.engine.request import Request
from npu_runtime.runner.batch import Sequence

_THREADS = 2
# On the engine's thread: for one token, and for all of a step.
_SLOW_SECONDS, _STEP_SECONDS = 0.002, 0.01
# These have a queue of their own, so that an ordinary schema never waits behind them.
_VERY_SLOW_SECONDS = 0.02
# A request that arrives meanwhile waits this long.
_IDLE_SECONDS = 0.005


class MatcherPool:
    def __init__(self) -> None:
        self._workers = ThreadPoolExecutor(_THREADS, "npu-matcher")
        self._slow_worker = ThreadPoolExecutor(1, "npu-slow-matcher")
        self._held: dict[Sequence, tuple[Request, Future[int]]] = {}
        # A live view, for the schedulers.
        self.held = self._held.keys()
        self._spent_seconds = 0.0

    def follow(self, request: Request) -> None:
        """After a token that leaves it awaiting its matcher. Raises NpuError if no token can come next."""
        matcher = request.matcher
        assert matcher
        if matcher.seconds > _SLOW_SECONDS or self._spent_seconds > _STEP_SECONDS:
            workers = self._slow_worker if matcher.seconds > _VERY_SLOW_SECONDS else self._workers
            self._held[request.sequence] = request, workers.submit(matcher.allowed)
        else:
            request.constrain(matcher.allowed())
            self._spent_seconds += matcher.seconds

    def drop(self, sequence: Sequence) -> None:
        if sequence in self._held:
            self._held.pop(sequence)[1].cancel()

    def release(self) -> list[tuple[Request, BaseException]]:
        """Before a step, lets go of those whose tokens are known. Returns the ones that have failed."""
        self._spent_seconds, failed = 0, []
        for request, future in [each for each in self._held.values() if each[1].done()]:
            del self._held[request.sequence]
            if cause := future.exception():
                failed.append((request, cause))
            else:
                request.constrain(future.result())
        return failed

    def await_any(self) -> None:
        wait([future for _, future in self._held.values()], _IDLE_SECONDS, FIRST_COMPLETED)
