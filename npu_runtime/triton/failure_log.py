"""One log line for each failed request, without any of its text."""

import logging
import queue
import threading
import time
from datetime import datetime, timezone
from typing import Any

from npu_runtime.errors import NpuError, loggable_cause

logger = logging.getLogger(__name__)

_LONGEST_ID = 128
# An engine that breaks fails its whole queue at once.
_MOST_UNWRITTEN_LINES = 50_000
_FLUSH_SECONDS = 1


def id_of(triton_request: Any) -> str:
    """The beginning of the id that the client gave, or an empty text."""
    try:
        return str(triton_request.request_id())[:_LONGEST_ID]
    except UnicodeDecodeError as cause:
        return cause.object[:_LONGEST_ID].decode(errors="replace")


class FailureLog:
    """Writes on a thread of its own, so that a slow reader of the log never delays a response."""

    def __init__(self) -> None:
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._num_dropped = 0
        self._thread = threading.Thread(target=self._write, name="npu-failure-log", daemon=True)
        self._thread.start()

    def add(self, request_id: str, arrived_at: float, error: NpuError) -> None:
        """Only one thread may call this. `arrived_at` is on the monotonic clock."""
        if self._lines.qsize() >= _MOST_UNWRITTEN_LINES:
            self._num_dropped += 1
            return
        # The time is all that a client can find a request by if it gave no id.
        arrival = datetime.fromtimestamp(time.time() - (time.monotonic() - arrived_at), timezone.utc)
        name = ascii(request_id) if request_id else "without an id"
        self._lines.put(
            f"request {name} of {arrival.isoformat(timespec='milliseconds')} "
            f"failed ({error.reason}): {loggable_cause(error)}"
        )

    def close(self) -> None:
        self._lines.put(None)
        self._thread.join(_FLUSH_SECONDS)

    def _write(self) -> None:
        num_reported = 0
        while (line := self._lines.get()) is not None:
            logger.warning("%s", line)
            if self._lines.empty() and (num_dropped := self._num_dropped) > num_reported:
                logger.warning("the log was read too slowly for %d more failures", num_dropped - num_reported)
                num_reported = num_dropped
