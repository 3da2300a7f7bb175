"""Packs the texts of the open requests into steps."""

import math
from collections import OrderedDict

from npu_runtime.pooling.request import PoolingRequest

# A request, and the index of one of its texts.
Place = tuple[PoolingRequest, int]


class TextScheduler:
    """Requests of one priority take turns, a text at a time. So a long list never holds up a single text."""

    def __init__(self, max_texts: int, max_tokens: int) -> None:
        self._max_texts = max_texts
        self._max_tokens = max_tokens
        # By priority: the requests that have texts left, in the order of their turns.
        self._queues: dict[float, OrderedDict[PoolingRequest, None]] = {}

    def add(self, request: PoolingRequest) -> None:
        self._queues.setdefault(_rank_of(request), OrderedDict())[request] = None

    def remove(self, request: PoolingRequest) -> None:
        rank = _rank_of(request)
        if queue := self._queues.get(rank):
            queue.pop(request, None)
            if not queue:
                del self._queues[rank]

    def schedule(self) -> list[Place]:
        """The step ends before the first text that does not fit, which then begins the next one."""
        places: list[Place] = []
        tokens = 0
        while self._queues and len(places) < self._max_texts:
            queue = self._queues[min(self._queues)]
            request = next(iter(queue))
            tokens += len(request.texts[request.num_taken].token_ids)
            if places and tokens > self._max_tokens:
                break
            places.append((request, request.num_taken))
            request.num_taken += 1
            if request.num_taken == len(request.texts):
                self.remove(request)
            else:
                queue.move_to_end(request)
        return places


def _rank_of(request: PoolingRequest) -> float:
    return request.priority or math.inf
