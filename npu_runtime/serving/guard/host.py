"""Runs the relays on a thread of the `serve` process."""

import asyncio
import contextlib
import os
import resource
import socket
import threading
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

import uvloop

from npu_runtime.serving.endpoints import Endpoints
from npu_runtime.serving.guard.connection import Client
from npu_runtime.serving.guard.grpc_relay import GrpcRelay
from npu_runtime.serving.guard.http_relay import HttpRelay
from npu_runtime.serving.guard.limits import Limits
from npu_runtime.serving.guard.readiness import Readiness
from npu_runtime.triton.loaded import LoadedEngines

_BACKLOG = 1024
# `serve` itself needs some files, however many clients there are.
_SPARE_FILES = 128
_FLUSH_SECONDS = 1
_FLUSH_POLL_SECONDS = 0.01


class Guard:
    """The HTTP port opens at once, and answers 503 until `open` is called."""

    def __init__(self, endpoints: Endpoints, engines_folder: Path, max_request_bytes: int | None) -> None:
        engines = LoadedEngines(engines_folder)
        self._endpoints = endpoints
        self._limits = Limits(engines, max_request_bytes)
        self._readiness = Readiness(engines, endpoints)
        self._servers: list[asyncio.AbstractServer] = []
        self._clients: set[Client] = set()
        # A client takes two files here, so the usual soft limit of 1,024 would halve what Triton could serve.
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self._most_clients = (most_files - _SPARE_FILES) // 2
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._run_loop, name="npu-guard", daemon=True)
        self._thread.start()
        self._listen("http")

    def open(self) -> None:
        """Call this once Triton listens. Until then, gRPC clients take the closed port for UNAVAILABLE."""
        self._listen("grpc")
        self._listen("metrics")
        self._readiness.has_started = True

    def close(self) -> None:
        """Call this once Triton has ended."""
        self._run(self._close_connections())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _run_loop(self) -> None:
        # A batch thread does not interrupt the engine for each token. While all cores are busy, it thus
        # passes on many tokens in one turn. Some sandboxes forbid the call.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        self._loop.run_forever()

    def _run(self, work: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def _listen(self, service: str) -> None:
        if service in self._endpoints.ports:
            listener = self._endpoints.listen(service, self._endpoints.ports[service])
            self._run(self._accept_clients(service, listener))

    async def _accept_clients(self, service: str, listener: socket.socket) -> None:
        async def relay(client: Client) -> None:
            if len(self._clients) > self._most_clients:
                return
            if service == "grpc":
                await GrpcRelay(client, self._endpoints, self._limits, self._readiness).run()
            else:
                await HttpRelay(client, service, self._endpoints, self._limits, self._readiness).run()

        tls = self._endpoints.flags.grpc_tls if service == "grpc" else None
        server = await self._loop.create_server(
            lambda: Client(relay, self._clients), sock=listener, backlog=_BACKLOG, ssl=tls
        )
        self._servers.append(server)

    async def _close_connections(self) -> None:
        for server in self._servers:
            server.close()
        # Triton's last responses may still be on their way through.
        deadline = self._loop.time() + _FLUSH_SECONDS
        while self._loop.time() < deadline and any(
            client.upstream or client.transport.get_write_buffer_size() for client in self._clients
        ):
            await asyncio.sleep(_FLUSH_POLL_SECONDS)
        for client in list(self._clients):
            client.transport.abort()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
