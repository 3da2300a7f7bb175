"""Bounds the memory of the open requests' resized images. A file of a few bytes can become many megabytes."""

import threading
import time
from weakref import WeakKeyDictionary

from npu_runtime.errors import CancelledError
from npu_runtime.triton.exchange import BaseExchange

_POLL_SECONDS = 0.02


class PixelMemory:
    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._lock = threading.Lock()
        # The keys are weak, since an exchange holds its images.
        self._held: WeakKeyDictionary[BaseExchange, int] = WeakKeyDictionary()

    def reserve(self, exchange: BaseExchange, size: int) -> None:
        """Waits until enough earlier requests have ended. A request that is alone may have any size."""
        while not exchange.is_closed:
            with self._lock:
                held = sum(other_size for other, other_size in self._held.items() if not other.is_closed)
                if not held or held + size <= self._most_bytes:
                    self._held[exchange] = size
                    return
            time.sleep(_POLL_SECONDS)
        raise CancelledError
