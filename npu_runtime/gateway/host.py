"""Runs the gateway on a thread of the `serve` process."""

import asyncio
import socket
import threading

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from npu_runtime.errors import NpuError
from npu_runtime.gateway.catalogue import Catalogue
from npu_runtime.gateway.routes import Routes
from npu_runtime.gateway.transport import error_response
from npu_runtime.gateway.upstream import Upstream

_STOP_SECONDS = 1


class Gateway:
    def __init__(self, listener: socket.socket, triton_address: str, catalogue: Catalogue) -> None:
        self._listener, self._triton_address, self._catalogue = listener, triton_address, catalogue
        self._server: uvicorn.Server | None = None
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._serve()), name="gateway", daemon=True
        )

    def start(self) -> None:
        """Once Triton runs, since a process that has threads cannot safely start it."""
        self._thread.start()

    def close(self) -> None:
        if self._server:
            self._server.should_exit = True
            self._thread.join(2 * _STOP_SECONDS)
        self._listener.close()

    async def _serve(self) -> None:
        upstream = Upstream(self._triton_address)
        handlers = dict.fromkeys((NpuError, HTTPException, ClientDisconnect, Exception), error_response)
        app = Starlette(routes=Routes(self._catalogue, upstream).table(), exception_handlers=handlers)
        config = uvicorn.Config(
            app, log_config=None, access_log=False, lifespan="off", timeout_graceful_shutdown=_STOP_SECONDS
        )
        self._server = uvicorn.Server(config)
        await self._server.serve([self._listener])
        await upstream.close()
