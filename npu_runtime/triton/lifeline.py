"""How `serve` learns, without polling, that a backend process has loaded, failed or died.

The backend holds a connection for as long as its model is loaded. Its last message says that the model was
unloaded, or why it failed to load. A connection that ends without one belonged to a dead process.

`serve` closes its end when it stops. Triton itself tells a backend nothing until all requests have ended.
"""

import contextlib
import json
import os
import socket
import struct
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Literal

# What running requests get once a stop has begun.
DRAIN_SECONDS = 5

_SOCKET_VARIABLE = "TRITON_NPU_LIFELINE"
_LONGEST_DETAIL = 4000
_PEER_CREDENTIALS = struct.Struct("iII")


def _address_of(name: str) -> str:
    # The abstract namespace has no file to clean up, and no trouble with a long temporary folder.
    return "\0" + name


class Lifeline:
    """The backend's end. Does nothing under a Triton that `serve` did not start."""

    def __init__(self) -> None:
        self._socket = None
        if name := os.environ.get(_SOCKET_VARIABLE):
            self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            self._socket.connect(_address_of(name))

    def report(self, event: Literal["loaded", "failed", "unloaded"], detail: str = "") -> None:
        """The detail is the model's name once it is loaded, or the cause of its failure."""
        if self._socket:
            # `serve` itself may be gone.
            with contextlib.suppress(ConnectionError):
                self._socket.send(json.dumps([event, detail[:_LONGEST_DETAIL]]).encode())

    def on_stop(self, action: Callable[[], None]) -> None:
        """Calls `action`, on another thread, when `serve` stops or dies."""

        def wait(connection: socket.socket) -> None:
            with contextlib.suppress(ConnectionError):
                connection.recv(1)
            action()

        if self._socket:
            threading.Thread(target=wait, args=(self._socket,), name="npu-lifeline", daemon=True).start()


class BackendDiedError(Exception):
    pass


class LifelineListener:
    """The end in `serve`."""

    def __init__(self, name: str) -> None:
        self.environment = {_SOCKET_VARIABLE: name}
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(_address_of(name))
        self._listener.listen()
        self.sockets = [self._listener]
        self.reports: defaultdict[str, list[str]] = defaultdict(list)

    def read(self, ready: socket.socket) -> None:
        """Handles one of `sockets` that is readable."""
        if ready is self._listener:
            self._accept()
            return
        # JSON takes up to 12 bytes for one character.
        message = ready.recv(13 * _LONGEST_DETAIL)
        if not message:
            raise BackendDiedError
        event, detail = json.loads(message)
        self.reports[event].append(detail)
        if event != "loaded":
            self.sockets.remove(ready)
            ready.close()

    def close(self) -> None:
        for each in self.sockets:
            each.close()

    def _accept(self) -> None:
        connection, _ = self._listener.accept()
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS.size)
        _, user, _ = _PEER_CREDENTIALS.unpack(credentials)
        # An abstract socket has no permissions, and another user must not be able to stop the server.
        if user == os.geteuid():
            self.sockets.append(connection)
        else:
            connection.close()
