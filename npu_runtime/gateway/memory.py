"""Counts the bytes that open requests hold in the gateway: bodies, prompts, logprobs and unsent events."""

from npu_runtime.errors import QueueFullError
from npu_runtime.request_limits import RequestLimits

# A request that holds fewer bytes than this is never refused, however full the gateway is.
_SMALL_BYTES = 64 << 10


class Memory:
    def __init__(self) -> None:
        self.total = 0


class Holding:
    """One request's part of the gateway's memory."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._size = 0

    def resize(self, size: int, limits: RequestLimits) -> None:
        others = self._memory.total - self._size
        self._memory.total = others + size
        has_grown = size > self._size
        self._size = size
        # A request within its own limits always gets through when it is alone.
        if has_grown and size > _SMALL_BYTES and others >= limits.max_open_bytes:
            limit = limits.describe("max_open_bytes")
            raise QueueFullError(
                f"the gateway holds too much for other requests, so try again later; {limit}"
            )

    def release(self) -> None:
        self._memory.total -= self._size
        self._size = 0
