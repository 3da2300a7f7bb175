"""Decides when open requests must end because the model is being unloaded or the server is stopping.

Triton tells a backend of an unload only after all its requests have ended, so this module polls the model's
readiness. It uses HTTP, since `pb_utils.is_model_ready` fails while the server stops, and then reads freed
shared memory.
"""

import math
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException
from urllib.parse import quote

ADDRESS_VARIABLE = "TRITON_NPU_HTTP_ADDRESS"
_POLL_INTERVAL_SECONDS = 0.5
_HTTP_TIMEOUT_SECONDS = 2


class Deadline:
    def __init__(
        self, model: str, version: str, unload_seconds: float, on_readiness: Callable[[bool], None]
    ) -> None:
        """`on_readiness` gets each of Triton's answers, on another thread, once the model has been ready."""
        self._address = os.environ.get(ADDRESS_VARIABLE, "")
        self._path = f"/v2/models/{quote(model, safe='')}/versions/{version}/ready"
        self._unload_seconds = unload_seconds
        self._on_readiness = on_readiness
        self._poll_now = threading.Event()
        self._is_closed = False
        # Warm-up requests come before the model is ready, and a restricted route never says that it is.
        self._was_ready = False
        self._unload_deadline = math.inf
        self._stop_deadline: float | None = None
        if self._address:
            threading.Thread(target=self._keep_polling, name="npu-deadline", daemon=True).start()

    def stop_in(self, seconds: float) -> None:
        self._stop_deadline = time.monotonic() + seconds

    def forget_unload(self) -> None:
        """Call this when a request ends an idle period.

        Triton gives no request to a model that it has unloaded, so an earlier "not ready" was wrong. If the
        model is being unloaded just now, the next poll sets a new deadline.
        """
        self._unload_deadline = math.inf
        if not self._was_ready:
            self._poll_now.set()

    def has_passed(self) -> bool:
        # A stopping Triton also calls its models not ready, which must not shorten the time to drain.
        deadline = self._unload_deadline if self._stop_deadline is None else self._stop_deadline
        return time.monotonic() >= deadline

    def close(self) -> None:
        self._is_closed = True

    def _keep_polling(self) -> None:
        while not self._is_closed:
            self._poll()
            self._poll_now.wait(_POLL_INTERVAL_SECONDS)
            self._poll_now.clear()

    def _poll(self) -> None:
        try:
            with _connect(self._address) as connection:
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
        if self._was_ready:
            self._on_readiness(is_ready)


@contextmanager
def _connect(address: str) -> Iterator[HTTPConnection]:
    """The address is `HOST:PORT`, or `unix:PATH` under `serve`."""
    is_unix = address.startswith("unix:")
    host = "localhost" if is_unix else address
    with closing(HTTPConnection(host, timeout=_HTTP_TIMEOUT_SECONDS)) as connection:
        if is_unix:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(_HTTP_TIMEOUT_SECONDS)
            connection.sock.connect(address.removeprefix("unix:"))
        yield connection
