"""One HTTP request as the gateway sees it: its id and body, and the status and bytes that go back."""

import asyncio
import re
import uuid

import orjson
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from npu_runtime.errors import CancelledError
from npu_runtime.gateway.failures import Failure, SlowBodyError, TooLargeError
from npu_runtime.gateway.memory import Holding
from npu_runtime.request_limits import STALL_SECONDS, RequestLimits

JSON = b"application/json"
EVENTS = b"text/event-stream; charset=utf-8"

_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_TRACE_HEADERS = ("traceparent", "tracestate")
_PRINTABLE = re.compile(r"[ -~]{1,512}")


class HttpRequest:
    def __init__(self, scope: Scope, receive: Receive, send: Send, holding: Holding) -> None:
        self.method: str = scope["method"]
        self.path: str = scope["path"]
        self.headers = Headers(scope=scope)
        self.holding = holding
        self.has_answered = False
        given = self.headers.get("x-request-id", "")
        self.id = given if _REQUEST_ID.fullmatch(given) else uuid.uuid4().hex
        self._receive = receive
        self._send = send

    def trace_headers(self) -> list[tuple[str, str]]:
        """gRPC takes only printable ASCII, and so does the standard for these headers."""
        given = ((name, ",".join(self.headers.getlist(name))) for name in _TRACE_HEADERS)
        return [(name, value) for name, value in given if _PRINTABLE.fullmatch(value)]

    async def read_body(self, limits: RequestLimits) -> list[bytes]:
        """Returns it in pieces, since copying many megabytes at once would hold up the streams."""
        pieces = []
        received = 0
        size = int(self.headers.get("content-length", 0))
        has_more = True
        while has_more and size <= limits.max_body_bytes:
            try:
                message = await asyncio.wait_for(self._receive(), STALL_SECONDS)
            except asyncio.TimeoutError:
                raise SlowBodyError(f"no more of the body has come for {STALL_SECONDS} s") from None
            if message["type"] == "http.disconnect":
                raise CancelledError
            pieces.append(message["body"])
            received += len(message["body"])
            size = max(size, received)
            has_more = message["more_body"]
            self.holding.resize(received, limits)
        if size > limits.max_body_bytes:
            raise TooLargeError(f"the request is too large; {limits.describe('max_body_bytes')}")
        return pieces

    async def wait_for_hang_up(self) -> None:
        """Once the body is read, the next message says that the connection has closed."""
        await self._receive()

    async def start(self, status: int, content_type: bytes, length: int | None) -> None:
        self.has_answered = True
        headers = [(b"content-type", content_type), (b"x-request-id", self.id.encode())]
        # Anthropic's clients read this name.
        headers.append((b"request-id", self.id.encode()))
        if length is None:
            # The second header keeps nginx from collecting the events.
            headers += [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
        else:
            headers.append((b"content-length", str(length).encode()))
        if status == 401:
            headers.append((b"www-authenticate", b"Bearer"))
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def write(self, part: bytes, is_last: bool) -> None:
        """Waits while the client has not read what came before."""
        await self._send({"type": "http.response.body", "body": part, "more_body": not is_last})

    async def answer(self, body: bytes, content_type: bytes = JSON, status: int = 200) -> None:
        await self.start(status, content_type, len(body))
        await self.write(body, is_last=True)

    async def refuse(self, failure: Failure) -> None:
        is_anthropic = self.path.startswith("/v1/messages") or "anthropic-version" in self.headers
        body = failure.for_anthropic() if is_anthropic else failure.for_openai()
        await self.answer(orjson.dumps(body), status=failure.status)
