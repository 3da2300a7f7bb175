"""The two sockets of a relayed connection, and the back pressure between them."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import cast

from npu_runtime.request_limits import STALL_SECONDS

logger = logging.getLogger(__name__)

# The most that is checked before other connections get a turn. It also limits a request's headers.
PIECE_BYTES = 64 << 10


class Upstream(asyncio.Protocol):
    """A connection to Triton. What Triton sends goes straight to a callback, since each token passes here."""

    transport: asyncio.Transport

    def __init__(self, on_data: Callable[[bytes], None], on_close: Callable[[], None]) -> None:
        self._on_data = on_data
        self._on_close = on_close
        self._has_room = asyncio.Event()
        self._has_room.set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._on_data(data)

    def connection_lost(self, error: Exception | None) -> None:
        self._has_room.set()
        self._on_close()

    def pause_writing(self) -> None:
        self._has_room.clear()

    def resume_writing(self) -> None:
        self._has_room.set()

    def send(self, data: bytes | bytearray) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    async def drain(self) -> None:
        await self._has_room.wait()


class Client(asyncio.StreamReaderProtocol):
    """A client's connection. `relay` runs until it returns or the client is gone."""

    transport: asyncio.Transport

    def __init__(self, relay: Callable[["Client"], Awaitable[None]], clients: set["Client"]) -> None:
        self.reader = asyncio.StreamReader(limit=PIECE_BYTES)
        super().__init__(self.reader)
        self.upstream: Upstream | None = None
        self.on_end_of_input: Callable[[], None] = lambda: None
        self._relay = relay
        self._clients = clients
        self._stall_timer: asyncio.TimerHandle | None = None
        self._has_room = asyncio.Event()
        self._has_room.set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.transport = cast(asyncio.Transport, transport)
        self._clients.add(self)
        self._relaying = asyncio.create_task(self._run())

    def eof_received(self) -> bool | None:
        keeps_open = super().eof_received()
        self.on_end_of_input()
        return keeps_open

    def connection_lost(self, error: Exception | None) -> None:
        # The relay is cancelled, so nothing is left that would read the error.
        super().connection_lost(None)
        self._relaying.cancel()
        self._stop_stall_timer()
        self._clients.discard(self)

    def pause_writing(self) -> None:
        self._has_room.clear()
        self._start_stall_timer()
        if self.upstream:
            self.upstream.transport.pause_reading()

    def resume_writing(self) -> None:
        self._has_room.set()
        if not self.transport.is_closing():
            self._stop_stall_timer()
        if self.upstream:
            self.upstream.transport.resume_reading()

    async def connect(
        self, path: Path, on_data: Callable[[bytes], None], on_close: Callable[[], None]
    ) -> Upstream:
        """Raises OSError while Triton is not listening."""
        loop = asyncio.get_running_loop()
        _, self.upstream = await loop.create_unix_connection(lambda: Upstream(on_data, on_close), str(path))
        return self.upstream

    def disconnect(self) -> None:
        """Triton cancels whatever is still running for this connection."""
        if self.upstream:
            self.upstream.transport.abort()
            self.upstream = None

    def send(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    async def drain(self) -> None:
        """Also gives other connections a turn, which reading from a full buffer does not."""
        await asyncio.sleep(0)
        await self._has_room.wait()

    def close(self) -> None:
        """Sends what is still buffered first."""
        if not self.transport.is_closing():
            self._start_stall_timer()
            self.transport.close()

    def drop_as_stalled(self) -> None:
        logger.warning("Dropped a client that had not read its responses for %d s.", STALL_SECONDS)
        self.transport.abort()

    async def _run(self) -> None:
        try:
            await self._relay(self)
        except (asyncio.IncompleteReadError, asyncio.TimeoutError, OSError):
            # The client or Triton went away, or the client stopped in the middle of a request.
            pass
        except Exception:
            logger.exception("The guard closed a connection after an unexpected error.")
        finally:
            self.disconnect()
            self.close()

    def _start_stall_timer(self) -> None:
        if not self._stall_timer:
            self._stall_timer = asyncio.get_running_loop().call_later(STALL_SECONDS, self.drop_as_stalled)

    def _stop_stall_timer(self) -> None:
        if self._stall_timer:
            self._stall_timer.cancel()
            self._stall_timer = None
