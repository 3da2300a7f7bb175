"""How `serve` learns, without polling, that a backend process has died or failed to load.

The backend holds a connection for as long as its model is loaded, and sends one JSON value before it
closes it: null, or why the load failed. A connection that ends without one belonged to a dead process.
"""

import contextlib
import json
import os
import socket
import struct

_SOCKET_VARIABLE = "TRITON_NPU_LIFELINE"
_LONGEST_FAILURE = 4000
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

    def close(self, failure: str | None = None) -> None:
        if self._socket:
            # `serve` itself may be gone.
            with self._socket, contextlib.suppress(ConnectionError):
                self._socket.send(json.dumps(failure and failure[:_LONGEST_FAILURE]).encode())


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

    def read(self, ready: socket.socket) -> str | None:
        """Handles one of `sockets` that is readable. Returns why a model failed to load, if one did."""
        if ready is self._listener:
            self._accept()
            return None
        self.sockets.remove(ready)
        with ready:
            # JSON takes up to 12 bytes for one character.
            message = ready.recv(12 * _LONGEST_FAILURE + 2)
        if not message:
            raise BackendDiedError
        failure: str | None = json.loads(message)
        return failure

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
