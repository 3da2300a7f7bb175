"""Reads an HTTP request from a client, and writes it in the one form that Triton handles safely.

Triton copies a body that is labelled as a form onto its stack, twice. It also puts an entry on the stack for
each piece of a chunked body. So it gets each body whole, with its length, and never labelled as a form.
"""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass
from http import HTTPStatus

import httptools

from npu_runtime.request_limits import STALL_SECONDS
from npu_runtime.serving.guard.connection import PIECE_BYTES, Client
from npu_runtime.serving.guard.inflater import Inflater
from npu_runtime.serving.guard.json_outline import JsonOutline
from npu_runtime.serving.guard.limits import NO_LIMIT, Limits, RefusedError, Upload

_MODEL_ROUTE = re.compile(rb"/v2/models/[^/]+(?:/versions/[0-9]+)?/(infer|generate|generate_stream)")
_CHUNK_SIZE = re.compile(rb"([0-9a-fA-F]{1,16})[ \t]*(;.*)?\r\n")
_FORM = b"application/x-www-form-urlencoded"
_COMPRESSED = (b"gzip", b"deflate")
_JSON_LENGTH = b"inference-header-content-length"
# These describe the client's connection, or how its body was sent.
_NOT_PASSED_ON = {b"connection", b"content-length", b"expect", b"transfer-encoding", b"upgrade"}
_CHUNKS_IN_A_TURN = 256
# Triton hangs up at a longer line.
_LONGEST_LINE = 8192
_HEAD_TOO_LARGE = f"the request's headers pass the limit of {PIECE_BYTES} bytes, or {_LONGEST_LINE} a line"
# Triton aborts at a weight that a double cannot hold. It skips a coding whose weight is no number.
_MALFORMED_WEIGHT = re.compile(rb";q=(?![01](\.[0-9]{0,16})? *(,|$))[^,]*")
# Up to this shortfall of data, Triton's own check of a shape is harmless.
_MOST_MISSING_ELEMENTS = 1 << 20


@dataclass
class Head:
    method: bytes
    path: bytes
    version: bytes
    headers: list[tuple[bytes, bytes]]
    keeps_alive: bool

    def header(self, lower_case_name: bytes) -> bytes:
        """In lower case. The values of a repeated header are joined."""
        return b", ".join(value for name, value in self.headers if name.lower() == lower_case_name).lower()

    @property
    def is_compressed(self) -> bool:
        return self.header(b"content-encoding") in _COMPRESSED

    def for_triton(self, body_length: int) -> bytes:
        lines = [b"%s %s HTTP/%s" % (self.method, self.path, self.version)]
        left_out = _NOT_PASSED_ON | {b"content-encoding"} if self.is_compressed else _NOT_PASSED_ON
        for name, value in self.headers:
            if name.lower() == b"content-type" and _FORM in value.lower():
                lines.append(b"Content-Type: application/json")
            elif name.lower() == b"accept-encoding":
                lines.append(b"%s: %s" % (name, _MALFORMED_WEIGHT.sub(b";q=none", value)))
            elif name.lower() not in left_out:
                lines.append(b"%s: %s" % (name, value))
        if not self.keeps_alive:
            lines.append(b"Connection: close")
        lines.append(b"Content-Length: %d" % body_length)
        return b"\r\n".join(lines) + b"\r\n\r\n"


@dataclass
class Body:
    content: bytearray
    outline: JsonOutline


class _HeadCollector:
    """The callbacks of httptools. The parser sees only the head, since `read_body` sets the body's pace."""

    def __init__(self) -> None:
        self.parser = httptools.HttpRequestParser(self)
        self.url = b""
        self.headers: list[tuple[bytes, bytes]] = []
        self.keeps_alive = False
        self.is_complete = False
        self._size = 0

    def feed(self, line: bytes) -> None:
        self._size += len(line)
        if len(line) > _LONGEST_LINE or self._size > PIECE_BYTES:
            raise RefusedError(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, _HEAD_TOO_LARGE)
        # An offer to upgrade, as to HTTP/2, may be ignored.
        with contextlib.suppress(httptools.HttpParserUpgrade):
            self.parser.feed_data(line)

    def on_url(self, url: bytes) -> None:
        self.url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name, value.strip()))

    def on_headers_complete(self) -> None:
        self.keeps_alive = self.parser.should_keep_alive()
        self.is_complete = True


async def read_head(client: Client) -> Head:
    collector = _HeadCollector()
    try:
        # A client of another protocol gets its answer here, since it may never send a line break.
        collector.feed(await client.reader.readexactly(1))
        while not collector.is_complete:
            collector.feed(await client.reader.readuntil(b"\n"))
        # No route of Triton reads a query.
        path = httptools.parse_url(collector.url).path or b"/"
    except asyncio.LimitOverrunError:
        raise RefusedError(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, _HEAD_TOO_LARGE) from None
    except httptools.HttpParserError as cause:
        raise RefusedError(HTTPStatus.BAD_REQUEST, f"the request is not valid HTTP/1.1: {cause}") from None
    method = collector.parser.get_method()
    version = collector.parser.get_http_version().encode()
    if version not in (b"1.0", b"1.1") or not path.startswith(b"/"):
        raise RefusedError(HTTPStatus.BAD_REQUEST, "this port takes HTTP/1.1 requests for a path")
    # In the other cases only the end of the connection shows where Triton's response ends.
    keeps_alive = collector.keeps_alive and version == b"1.1" and method != b"HEAD"
    return Head(method, path, version, collector.headers, keeps_alive)


async def read_body(client: Client, head: Head, limits: Limits, upload: Upload) -> Body:
    """Decompresses the body, and refuses it as soon as it passes a limit."""
    match = _MODEL_ROUTE.fullmatch(head.path)
    route = match[1] if match else b""
    request_limit = limits.for_request()
    text_limit = limits.for_text() if route.startswith(b"generate") else NO_LIMIT
    # Binary tensors may follow the JSON of this route.
    json_length = _number(head, _JSON_LENGTH) if route == b"infer" else None
    request_limit.check(_number(head, b"content-length") or 0)
    if head.header(b"expect") == b"100-continue" and head.version == b"1.1":
        client.send(b"HTTP/1.1 100 Continue\r\n\r\n")

    body = Body(bytearray(), JsonOutline())
    inflater = Inflater() if head.is_compressed else None
    received = 0
    async for sent in _sent_pieces(client, head):
        received += len(sent)
        request_limit.check(received)
        for piece in inflater.feed(sent) if inflater else [sent]:
            json_bytes = len(piece) if json_length is None else max(json_length - len(body.content), 0)
            body.outline.feed(piece[:json_bytes])
            body.content += piece
            request_limit.check(len(body.content))
            text_limit.check(body.outline.content_bytes)
            upload.grow_to(len(body.content))
            await asyncio.sleep(0)
    if inflater and received:
        inflater.finish()
    if route == b"infer" and body.outline.inline_elements > body.outline.values + _MOST_MISSING_ELEMENTS:
        raise RefusedError(HTTPStatus.BAD_REQUEST, "an input's 'shape' has more elements than its 'data'")
    return body


def _number(head: Head, name: bytes) -> int | None:
    if all(each.lower() != name for each, _ in head.headers):
        return None
    if not re.fullmatch(rb"[0-9]{1,20}", head.header(name)):
        raise RefusedError(HTTPStatus.BAD_REQUEST, f"the header {name.decode()} is not a number of bytes")
    return int(head.header(name))


def _sent_pieces(client: Client, head: Head) -> AsyncIterator[bytes]:
    coding = head.header(b"transfer-encoding")
    if coding == b"chunked":
        return _chunked_pieces(client.reader)
    if coding:
        raise RefusedError(HTTPStatus.NOT_IMPLEMENTED, "the only Transfer-Encoding that works is chunked")
    return _counted_pieces(client.reader, _number(head, b"content-length") or 0)


async def _counted_pieces(reader: asyncio.StreamReader, length: int) -> AsyncIterator[bytes]:
    while length:
        piece = await asyncio.wait_for(reader.readexactly(min(length, PIECE_BYTES)), STALL_SECONDS)
        length -= len(piece)
        yield piece


async def _chunked_pieces(reader: asyncio.StreamReader) -> AsyncIterator[bytes]:
    chunks = _Chunks(reader)
    while piece := await asyncio.wait_for(chunks.read(), STALL_SECONDS):
        yield piece


class _Chunks:
    """Joins small chunks, since checking each alone would cost far more than its bytes."""

    def __init__(self, reader: asyncio.StreamReader) -> None:
        self._reader = reader
        self._left_in_chunk = 0
        self._has_ended = False

    async def read(self) -> bytes:
        """Returns nothing at the end of the body."""
        piece = bytearray()
        for _ in range(_CHUNKS_IN_A_TURN):
            if not self._left_in_chunk and not self._has_ended:
                await self._begin_chunk()
            if self._has_ended or len(piece) == PIECE_BYTES:
                break
            length = min(self._left_in_chunk, PIECE_BYTES - len(piece))
            piece += await self._reader.readexactly(length)
            self._left_in_chunk -= length
            if not self._left_in_chunk and await self._read_line() != b"\r\n":
                raise RefusedError(HTTPStatus.BAD_REQUEST, "a chunk of the body is longer than its size says")
        return bytes(piece)

    async def _begin_chunk(self) -> None:
        match = _CHUNK_SIZE.fullmatch(await self._read_line())
        if not match:
            raise RefusedError(HTTPStatus.BAD_REQUEST, "a chunk of the body does not begin with its size")
        self._left_in_chunk = int(match[1], 16)
        if not self._left_in_chunk:
            self._has_ended = True
            # Triton has no use for trailers.
            while await self._read_line() != b"\r\n":
                await asyncio.sleep(0)

    async def _read_line(self) -> bytes:
        try:
            return await self._reader.readuntil(b"\r\n")
        except asyncio.LimitOverrunError:
            raise RefusedError(HTTPStatus.BAD_REQUEST, "a chunk of the body lacks its line break") from None
