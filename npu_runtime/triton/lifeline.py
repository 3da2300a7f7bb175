"""How `serve` learns, without polling, that a backend process has loaded, failed or died.

The backend holds a connection for as long as its model is loaded. Its last message says that the model was
unloaded, or why it failed to load. A connection that ends without one belonged to a dead process.

`serve` shuts its direction down to make a backend drain. Triton itself tells a backend nothing until all
requests have ended.
"""

import contextlib
import json
import os
import socket
import struct
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

DEFAULT_DRAIN_SECONDS = 5

_SOCKET_VARIABLE = "TRITON_NPU_LIFELINE"
_DRAIN_VARIABLE = "TRITON_NPU_DRAIN_SECONDS"
_LONGEST_DETAIL = 4000
_WAS_BUSY = "busy"
_PEER_CREDENTIALS = struct.Struct("iII")

# Only an engine reports "loaded" and "broken". "failed" and "unloaded" are last messages.
Event = Literal["started", "loaded", "broken", "drained", "failed", "unloaded"]


def _address_of(name: str) -> str:
    # The abstract namespace has no file to clean up, and no trouble with a long temporary folder.
    return "\0" + name


class Lifeline:
    """The backend's end. Does nothing under a Triton that `serve` did not start."""

    def __init__(self, model: str) -> None:
        # What running requests get once a stop has begun.
        self.drain_seconds = float(os.environ.get(_DRAIN_VARIABLE, DEFAULT_DRAIN_SECONDS))
        self._socket = None
        if name := os.environ.get(_SOCKET_VARIABLE):
            self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            self._socket.connect(_address_of(name))
        self.report("started", model)

    def report(self, event: Event, detail: str = "") -> None:
        """The detail is the model's name at the start, and later the cause of a failure."""
        if self._socket:
            # `serve` itself may be gone.
            with contextlib.suppress(ConnectionError):
                self._socket.send(json.dumps([event, detail[:_LONGEST_DETAIL]]).encode())

    def on_stop(self, drain: Callable[[], bool]) -> None:
        """Calls `drain`, on another thread, when `serve` asks for it or dies. It says if it had requests."""

        def wait(connection: socket.socket) -> None:
            with contextlib.suppress(ConnectionError):
                connection.recv(1)
            self.report("drained", _WAS_BUSY if drain() else "")

        if self._socket:
            threading.Thread(target=wait, args=(self._socket,), name="npu-lifeline", daemon=True).start()


@dataclass(eq=False)
class Backend:
    """A backend's process, as `serve` knows it."""

    connection: socket.socket
    pid: int
    model: str = ""
    is_engine: bool = False
    # Why its engine broke.
    failure: str | None = None
    has_drained: bool = False
    # It has sent its last message, or has died.
    has_ended: bool = False
    # `serve` is replacing it, so its death is expected.
    is_retired: bool = False

    def drain(self) -> None:
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_WR)

    @property
    def may_have_requests(self) -> bool:
        return self.is_engine and not (self.has_drained or self.has_ended)


class LifelineListener:
    """The end in `serve`."""

    def __init__(self, name: str, drain_seconds: float) -> None:
        self.environment = {_SOCKET_VARIABLE: name, _DRAIN_VARIABLE: str(drain_seconds)}
        self.load_failures: list[str] = []
        # Whether any engine had requests to finish when it was told to drain.
        self.has_drained_requests = False
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(_address_of(name))
        self._listener.listen()
        self._backends: dict[socket.socket, Backend] = {}

    @property
    def sockets(self) -> list[socket.socket]:
        return [self._listener, *self._backends]

    @property
    def backends(self) -> list[Backend]:
        """Any thread may ask."""
        return list(self._backends.values())

    def read(self, ready: socket.socket) -> tuple[Event | Literal["died"], Backend] | None:
        """Handles one of `sockets` that is readable, and returns what happened to which backend."""
        if ready is self._listener:
            self._accept()
            return None
        backend = self._backends[ready]
        # JSON takes up to 12 bytes for one character.
        message = ready.recv(13 * _LONGEST_DETAIL)
        event, detail = json.loads(message or '["died", ""]')
        if event == "started":
            backend.model = detail
        elif event == "loaded":
            backend.is_engine = True
        elif event == "broken":
            backend.failure = detail
        elif event == "drained":
            backend.has_drained = True
            self.has_drained_requests |= detail == _WAS_BUSY
        else:
            if event == "failed":
                self.load_failures.append(detail)
            backend.has_ended = True
            del self._backends[ready]
            ready.close()
        return event, backend

    def close(self) -> None:
        for each in self.sockets:
            each.close()

    def _accept(self) -> None:
        connection, _ = self._listener.accept()
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS.size)
        pid, user, _ = _PEER_CREDENTIALS.unpack(credentials)
        # An abstract socket has no permissions, and another user must not be able to stop the server.
        if user == os.geteuid():
            self._backends[connection] = Backend(connection, pid)
        else:
            connection.close()
