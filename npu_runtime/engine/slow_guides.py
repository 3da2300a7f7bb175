"""Works out a slow grammar's next tokens beside the steps, while its request sits them out."""

from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from npu_runtime.engine.request import Request
from npu_runtime.runner.batch import Sequence

_THREADS = 2
# A request that arrives meanwhile waits this long.
_IDLE_SECONDS = 0.005


class SlowGuides:
    def __init__(self) -> None:
        self._workers = ThreadPoolExecutor(_THREADS, "npu-grammar")
        self._held: dict[Sequence, tuple[Request, Future[int]]] = {}
        # A live view, for the schedulers.
        self.held = self._held.keys()

    def hold(self, request: Request) -> None:
        assert request.guide
        self._held[request.sequence] = request, self._workers.submit(request.guide.allowed)

    def drop(self, sequence: Sequence) -> None:
        if sequence in self._held:
            self._held.pop(sequence)[1].cancel()

    def release(self) -> list[Request]:
        """Lets go of those whose tokens are known. Returns the ones that have failed."""
        ready = [(request, future) for request, future in self._held.values() if future.done()]
        for request, future in ready:
            del self._held[request.sequence]
            request.constrain(future.result)
        return [request for request, _ in ready if request.error]

    def await_any(self) -> None:
        wait([future for _, future in self._held.values()], _IDLE_SECONDS, FIRST_COMPLETED)
