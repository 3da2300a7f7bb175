"""Relays one HTTP connection, a request at a time."""

import asyncio
import json
import logging
import re
from collections.abc import Callable
from dataclasses import replace
from http import HTTPStatus

import httptools

from npu_runtime.request_limits import STALL_SECONDS
from npu_runtime.serving.endpoints import Endpoints
from npu_runtime.serving.guard.connection import PIECE_BYTES, Client
from npu_runtime.serving.guard.http_request import Body, Head, read_body, read_head
from npu_runtime.serving.guard.json_outline import MOST_KEYS
from npu_runtime.serving.guard.limits import Limits, RefusedError, Upload
from npu_runtime.serving.guard.readiness import NOT_SERVING, Readiness
from npu_runtime.serving.guard.triton_calls import check_classification, control_model

logger = logging.getLogger(__name__)

_READY_ROUTE = re.compile(r"/v2/(?:health|models/([^/]+)(?:/versions/[0-9]+)?)/ready")
_INFERENCE_ROUTE = re.compile(r"/v2/models/([^/]+)(?:/versions/[0-9]+)?/(infer|generate|generate_stream)")
_CONTROL_ROUTE = re.compile(r"/v2/repository/models/([^/]+)/(load|unload)")


class _Response:
    """Passes on Triton's response to one request, and notices where it ends."""

    def __init__(self, deliver: Callable[[bytes], None]) -> None:
        self.has_begun = False
        self.is_complete = False
        self.is_over = asyncio.Event()
        self._deliver = deliver
        self._parser = httptools.HttpResponseParser(self)

    def feed(self, data: bytes) -> None:
        self.has_begun = True
        self._deliver(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:
            self.is_over.set()

    def on_message_complete(self) -> None:
        self.is_complete = True
        self.is_over.set()


class HttpRelay:
    def __init__(
        self, client: Client, service: str, endpoints: Endpoints, limits: Limits, readiness: Readiness
    ) -> None:
        self._client = client
        self._service = service
        self._endpoints = endpoints
        self._limits = limits
        self._readiness = readiness
        self._upload = Upload(limits)
        client.on_end_of_input = self._pass_on_hang_up

    async def run(self) -> None:
        try:
            while await self._serve_request():
                await self._client.drain()
            return
        except RefusedError as refusal:
            logger.warning("Refused a request on the %s port: %s", self._service, refusal)
            self._reply(refusal.status, str(refusal), keeps_alive=False)
        # Outside the handler, since the exception keeps the refused body in memory.
        await self._discard_input()

    async def _serve_request(self) -> bool:
        """Returns whether the connection can take another request. Refusing an unread request raises."""
        head = await read_head(self._client)
        try:
            body = await read_body(self._client, head, self._limits, self._upload)
            try:
                return await self._answer(head, body) and head.keeps_alive
            except RefusedError as refusal:
                self._reply(refusal.status, str(refusal), head.keeps_alive)
                return head.keeps_alive
        finally:
            self._upload.release()

    async def _answer(self, head: Head, body: Body) -> bool:
        """Returns whether the client got a whole response."""
        if self._service == "http":
            if not self._readiness.is_serving():
                raise RefusedError(HTTPStatus.SERVICE_UNAVAILABLE, NOT_SERVING)
            path = head.path.decode(errors="replace")
            if ready := _READY_ROUTE.fullmatch(path):
                await self._check_readiness(model=ready[1])
            if (control := _CONTROL_ROUTE.fullmatch(path)) and head.method == b"POST":
                return await self._control_model(head, body, model=control[1], action=control[2])
            if inference := _INFERENCE_ROUTE.fullmatch(path):
                await self._check_inference(body, model=inference[1], action=inference[2])
        return await self._exchange(head, body, self._client.send)

    async def _check_readiness(self, model: str | None) -> None:
        problem = await self._readiness.model_problem(model) if model else self._readiness.server_problem()
        if problem:
            raise RefusedError(HTTPStatus.SERVICE_UNAVAILABLE, problem)

    async def _check_inference(self, body: Body, model: str, action: str) -> None:
        if await self._readiness.awaits_a_load(model):
            raise RefusedError(HTTPStatus.SERVICE_UNAVAILABLE, "a model is loading, so try again later")
        if action == "infer" and body.outline.asks_for_classes:
            await check_classification(self._endpoints, model)

    async def _exchange(self, head: Head, body: Body | None, deliver: Callable[[bytes], None]) -> bool:
        """Each request gets a new connection, which Triton gives to one of its threads that is not busy."""
        response = _Response(deliver)
        path = self._endpoints.triton_socket(self._service)
        try:
            upstream = await self._client.connect(path, response.feed, response.is_over.set)
        except OSError:
            raise RefusedError(HTTPStatus.SERVICE_UNAVAILABLE, NOT_SERVING) from None
        upstream.send(head.for_triton(len(body.content) if body else 0))
        if body:
            upstream.send(body.content)
            body.content = bytearray()
            await upstream.drain()
            self._upload.release()
        self._pass_on_hang_up()
        await response.is_over.wait()
        self._client.disconnect()
        if not response.has_begun:
            raise RefusedError(HTTPStatus.SERVICE_UNAVAILABLE, "Triton closed the connection unanswered")
        return response.is_complete

    def _pass_on_hang_up(self) -> None:
        upstream = self._client.upstream
        if upstream and self._client.reader.at_eof() and not upstream.transport.is_closing():
            upstream.transport.write_eof()

    async def _control_model(self, head: Head, body: Body, model: str, action: str) -> bool:
        # Triton applies --http-restricted-api first, and only then refuses a GET for its method.
        verdict = bytearray()
        await self._exchange(replace(head, method=b"GET"), None, verdict.extend)
        if verdict.split(b" ", 2)[1] != b"405":
            self._client.send(bytes(verdict))
            return True
        if body.outline.values > MOST_KEYS:
            raise RefusedError(HTTPStatus.BAD_REQUEST, f"the body passes the limit of {MOST_KEYS} values")
        await control_model(self._endpoints, action, model, bytes(body.content))
        self._reply(HTTPStatus.OK, None, head.keeps_alive)
        return True

    def _reply(self, status: HTTPStatus, error: str | None, keeps_alive: bool) -> None:
        body = "" if error is None else json.dumps({"error": error})
        lines = [
            f"HTTP/1.1 {status.value} {status.phrase}",
            "Content-Type: application/json",
            f"Content-Length: {len(body)}",
            *([] if keeps_alive else ["Connection: close"]),
        ]
        self._client.send("\r\n".join([*lines, "", body]).encode())

    async def _discard_input(self) -> None:
        """Many clients read only once they have sent everything. Closing before that would lose the reply."""

        async def read_to_end() -> None:
            while await self._client.reader.read(PIECE_BYTES):
                await asyncio.sleep(0)

        if not self._client.transport.is_closing():
            self._client.transport.write_eof()
            await asyncio.wait_for(read_to_end(), STALL_SECONDS)
