"""Decides when open requests must end because the model is being unloaded or the server is stopping.

Triton tells a backend of an unload only after all its requests have ended, so this module polls the model's
readiness. It uses HTTP, since `pb_utils.is_model_ready` fails while the server stops, and then reads freed
shared memory.
"""

import math
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from urllib.parse import quote

ADDRESS_VARIABLE = "TRITON_NPU_HTTP_ADDRESS"
_POLL_INTERVAL_SECONDS = 0.5
_HTTP_TIMEOUT_SECONDS = 2


class Deadline:
    def __init__(self, model: str, version: str, unload_seconds: float) -> None:
        self._address = os.environ.get(ADDRESS_VARIABLE, "")
        self._path = f"/v2/models/{quote(model, safe='')}/versions/{version}/ready"
        self._unload_seconds = unload_seconds
        self._poller = ThreadPoolExecutor(1, "npu-deadline")
        self._last_poll: Future[None] | None = None
        self._next_poll_at = 0.0
        # Warm-up requests come before the model is ready, and a restricted route never says that it is.
        self._was_ready = False
        self._unload_deadline = math.inf
        self._stop_deadline = math.inf

    def stop_in(self, seconds: float) -> None:
        self._stop_deadline = time.monotonic() + seconds

    def forget_unload(self) -> None:
        """Call this when a request ends an idle period.

        Nothing polls while the model is idle, so an earlier "not ready" may be long out of date. If the model
        really is being unloaded, the next poll sets a new deadline.
        """
        self._unload_deadline = math.inf

    def has_passed(self) -> bool:
        """Also starts a poll if one is due. The responder's thread calls it, but not while it is idle."""
        now = time.monotonic()
        if self._address and now >= self._next_poll_at and (not self._last_poll or self._last_poll.done()):
            self._next_poll_at = now + _POLL_INTERVAL_SECONDS
            self._last_poll = self._poller.submit(self._poll)
        return now >= min(self._unload_deadline, self._stop_deadline)

    def _poll(self) -> None:
        try:
            with closing(HTTPConnection(self._address, timeout=_HTTP_TIMEOUT_SECONDS)) as connection:
                connection.request("GET", self._path)
                is_ready = connection.getresponse().status == 200
        except ConnectionError:
            # The whole server is stopping.
            is_ready = False
        except (OSError, HTTPException):
            return
        if is_ready:
            self._was_ready = True
            self._unload_deadline = math.inf
        elif self._was_ready and self._unload_deadline == math.inf:
            self._unload_deadline = time.monotonic() + self._unload_seconds
