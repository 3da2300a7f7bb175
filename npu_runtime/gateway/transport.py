"""JSON over HTTP: bodies, server-sent events, errors in OpenAI's shape, and clients that hang up."""

import asyncio
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from npu_runtime.errors import NpuError
from npu_runtime.request_limits import RequestLimits

_STATUS_OF_CODE = {"INVALID_ARG": 400, "UNSUPPORTED": 400, "UNAVAILABLE": 503}
_EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


async def read_body(request: Request, limits: RequestLimits) -> dict[str, Any]:
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > limits.max_body_bytes:
            raise HTTPException(413, f"the request is too large; {limits.describe('max_body_bytes')}")
    return limits.read_object(bytes(body), "the request")


def json_response(content: dict[str, Any], status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")


async def error_response(request: Request, error: Exception) -> Response:
    return json_response(*_describe(error))


class Reply:
    """Sends one object, or a stream of them. A hang-up closes their source."""

    def __init__(self, objects: AsyncGenerator[dict[str, Any], None], as_events: bool) -> None:
        self._objects, self._as_events = objects, as_events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = asyncio.create_task(self._send(scope, receive, send))
        # With the body read, the next message says that the exchange is over.
        hang_up = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([sending, hang_up], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
        finally:
            sending.cancel()
            hang_up.cancel()

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_event(data: str, is_last: bool = False) -> None:
            await send(
                {"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": not is_last}
            )

        async with aclosing(self._objects) as objects:
            # The status waits for the first, so that a refused request gets its own.
            first = await anext(objects)
            if not self._as_events:
                await json_response(first)(scope, receive, send)
                return
            await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
            await send_event(json.dumps(first))
            try:
                async for each in objects:
                    await send_event(json.dumps(each))
            except NpuError as error:
                await send_event(json.dumps(_describe(error)[0]))
            await send_event("[DONE]", is_last=True)


def _describe(error: Exception) -> tuple[dict[str, Any], int]:
    if isinstance(error, HTTPException):
        message, status, code = error.detail, error.status_code, None
    else:
        code = error.code if isinstance(error, NpuError) else NpuError.code
        message, status = str(error), _STATUS_OF_CODE.get(code, 500)
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code and code.lower()}}, status
