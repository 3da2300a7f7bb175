"""Carries a cancellation from the gateway, or from the last step of an ensemble, back to the engine.

Triton tells only the steps that it schedules after a cancellation, and never the one that is running. So each
response can carry a handle, which names a socket of the engine's process and a secret of the request.

Triton 24.10 never releases an ensemble's request if one step fails while another is running, and then cannot
unload the ensemble. So no step answers a cancellation with an error, and the engine leaves an error in the
middle of a stream to the last step.
"""

import contextlib
import secrets
import socket
from collections.abc import Iterator

_ADDRESS_PREFIX = "\0triton-npu-cancel-"
_LONGEST_HANDLE = 80


class CancelInbox:
    def __init__(self) -> None:
        self._name = secrets.token_hex(8)
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._socket.bind(_ADDRESS_PREFIX + self._name)

    def new_handle(self, secret: str = "") -> str:
        """Requests with the same secret are cancelled together."""
        return f"{self._name}/{secret or secrets.token_hex(16)}"

    def handles(self) -> Iterator[str]:
        """Those that have arrived."""
        with contextlib.suppress(BlockingIOError):
            while True:
                yield self._socket.recv(_LONGEST_HANDLE).decode(errors="replace")

    def close(self) -> None:
        self._socket.close()


def cancel(handle: str) -> None:
    """If the inbox is full, the request's next response tries again. If it is gone, so is the request."""
    with (
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as sender,
        contextlib.suppress(OSError),
    ):
        sender.sendto(handle.encode(), _ADDRESS_PREFIX + handle.partition("/")[0])
