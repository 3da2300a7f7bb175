"""Relays one gRPC connection frame by frame.

The client and Triton agree on settings and flow control between themselves. The relay rewrites a call's
headers, measures its messages, and can end a call in Triton's name.

Triton 24.10 crashes if a call of ModelInfer is cancelled just as it ends. So once Triton has such a request,
it hears of no deadline, cancellation or hang-up, and the call runs to its end.
"""

import asyncio
import functools
import logging
from dataclasses import dataclass
from http import HTTPStatus
from urllib.parse import quote

import hpack

from npu_runtime.request_limits import STALL_SECONDS
from npu_runtime.serving.endpoints import Endpoints
from npu_runtime.serving.guard import http2
from npu_runtime.serving.guard.connection import PIECE_BYTES, Client, Upstream
from npu_runtime.serving.guard.grpc_messages import MessageMeter
from npu_runtime.serving.guard.http2 import FRAME_HEADER, ProtocolError, ResponseWindow
from npu_runtime.serving.guard.limits import Limits, RefusedError
from npu_runtime.serving.guard.readiness import Readiness
from npu_runtime.serving.guard.triton_calls import check_classification

logger = logging.getLogger(__name__)

# Under this header, Triton 24.10 uses freed memory once a request of the stream fails or is cancelled.
_UNSAFE_HEADER = b"triton_grpc_error"

_DEADLINE_HEADER = b"grpc-timeout"
# What Triton may send of a response that nobody will read.
_DISCARDING_WINDOW = 1 << 30

_SERVICE = b"/inference.GRPCInferenceService/"
_INFER_PATH = _SERVICE + b"ModelInfer"
_MODEL_READY_PATH = _SERVICE + b"ModelReady"
_PATHS_WITH_A_MODEL = (_INFER_PATH, _SERVICE + b"ModelStreamInfer", _MODEL_READY_PATH)
# Each of these calls says "ready" with this message. A different last byte says the opposite.
_READY_MESSAGE = b"\0\0\0\0\x02\x08\x01"
_NOT_READY_BYTES = {_SERVICE + b"ServerReady": 0, _MODEL_READY_PATH: 0, b"/grpc.health.v1.Health/Check": 2}

_UNKNOWN = 2
_INVALID_ARGUMENT = 3
_NOT_FOUND = 5
_RESOURCE_EXHAUSTED = 8
_UNAVAILABLE = 14
_CODES = {
    HTTPStatus.BAD_REQUEST: _INVALID_ARGUMENT,
    HTTPStatus.NOT_FOUND: _NOT_FOUND,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: _RESOURCE_EXHAUSTED,
    HTTPStatus.SERVICE_UNAVAILABLE: _UNAVAILABLE,
}


@dataclass
class _Call:
    path: bytes
    messages: MessageMeter
    window: ResponseWindow
    has_response_headers: bool = False
    # It asks for readiness, and the answer is no whatever Triton says.
    is_unready: bool = False
    # Triton has its request, and might crash at a cancellation.
    must_finish: bool = False


class GrpcRelay:
    _triton: Upstream

    def __init__(self, client: Client, endpoints: Endpoints, limits: Limits, readiness: Readiness) -> None:
        self._client = client
        self._endpoints = endpoints
        self._limits = limits
        self._readiness = readiness
        self._calls: dict[int, _Call] = {}
        self._newest_stream = 0
        self._headers = hpack.Decoder(max_header_list_size=PIECE_BYTES)
        self._initial_window = http2.DEFAULT_WINDOW
        self._window = ResponseWindow(http2.DEFAULT_WINDOW, client.drop_as_stalled)
        self._unsent = bytearray()
        # The relay's own frames must not precede Triton's first frame, or interrupt one of its header blocks.
        self._own_frames = b""
        self._may_interject = False
        self._has_data_since_ping = False
        self._has_lost_client = False

    async def run(self) -> None:
        if await self._client.reader.readexactly(len(http2.PREFACE)) != http2.PREFACE:
            return
        path = self._endpoints.triton_socket("grpc")
        self._triton = await self._client.connect(path, self._pass_responses, self._lose_triton)
        self._triton.send(http2.PREFACE)
        try:
            while True:
                await self._pass_request_frame()
                await self._triton.drain()
                await self._client.drain()
        finally:
            self._lose_client()

    def _lose_triton(self) -> None:
        self._client.close()
        self._window.close()
        for stream in list(self._calls):
            self._forget(stream)

    def _lose_client(self) -> None:
        """Closing the connection to Triton would cancel its calls, so it stays for those that must finish."""
        for stream in list(self._calls):
            self._cancel(stream)
        if self._calls and not self._triton.transport.is_closing():
            self._has_lost_client = True
            self._client.upstream = None
            self._open_window(0, self._window)
            self._triton.transport.resume_reading()

    def _cancel(self, stream: int) -> None:
        call = self._calls[stream]
        if call.must_finish:
            self._open_window(stream, call.window)
        else:
            self._triton.send(http2.reset_frame(stream, http2.CANCEL))
            self._forget(stream)

    def _open_window(self, stream: int, window: ResponseWindow) -> None:
        if (increment := _DISCARDING_WINDOW - max(window.size, 0)) > 0:
            window.grant(increment)
            self._triton.send(http2.window_frame(stream, increment))

    def _pass_responses(self, data: bytes) -> None:
        """Sends on the frames that are whole. This runs for every token."""
        unsent = self._unsent
        unsent += data
        offset = 0
        while offset + FRAME_HEADER.size <= len(unsent):
            word, flags, stream = FRAME_HEADER.unpack_from(unsent, offset)
            length = word >> 8
            kind = word & 0xFF
            end = offset + FRAME_HEADER.size + length
            if end > len(unsent):
                break
            offset = end
            call = self._calls.get(stream)
            if kind == http2.DATA:
                self._has_data_since_ping = True
                self._window.spend(length)
                if call:
                    call.window.spend(length)
                    if call.is_unready and unsent.endswith(_READY_MESSAGE, 0, end):
                        unsent[end - 1] = _NOT_READY_BYTES[call.path]
                continue
            is_header_block = kind in (http2.HEADERS, http2.CONTINUATION)
            self._may_interject = not is_header_block or bool(flags & http2.END_HEADERS)
            if kind == http2.RST_STREAM or (kind == http2.HEADERS and flags & http2.END_STREAM):
                self._forget(stream)
            elif call and kind == http2.HEADERS:
                call.has_response_headers = True
            if self._own_frames and self._may_interject:
                # A queued refusal must reach the client before Triton's status for the same call.
                unsent[offset:offset] = self._own_frames
                offset += len(self._own_frames)
                self._own_frames = b""
        if offset:
            self._client.send(bytes(unsent[:offset]))
            del unsent[:offset]

    def _interject(self, frames: bytes) -> None:
        if self._may_interject:
            self._client.send(frames)
        else:
            self._own_frames += frames

    async def _pass_request_frame(self) -> None:
        length, kind, flags, stream = await self._read_frame_header()
        if kind == http2.DATA:
            await self._pass_data(length, flags, stream)
            return
        if length > PIECE_BYTES or kind == http2.CONTINUATION:
            raise ProtocolError
        payload = await self._client.reader.readexactly(length)
        if kind == http2.HEADERS:
            self._pass_headers(await self._read_headers(payload, flags, stream), flags, stream)
            return
        if kind == http2.PING and not flags & http2.ACK and self._has_data_since_ping:
            # Clients follow responses with pings to measure the link. Triton has rules only for other pings.
            self._has_data_since_ping = False
            self._interject(http2.frame(kind, http2.ACK, stream, payload))
            return
        if kind == http2.RST_STREAM and stream in self._calls:
            self._cancel(stream)
            return
        self._triton.send(http2.frame(kind, flags, stream, payload))
        if kind == http2.SETTINGS:
            self._follow_settings(payload)
        elif kind == http2.WINDOW_UPDATE:
            increment = int.from_bytes(payload, "big") & http2.STREAM_BITS
            if stream == 0:
                self._window.grant(increment)
            elif call := self._calls.get(stream):
                call.window.grant(increment)

    async def _read_frame_header(self) -> tuple[int, int, int, int]:
        word, flags, stream = FRAME_HEADER.unpack(await self._client.reader.readexactly(FRAME_HEADER.size))
        return word >> 8, word & 0xFF, flags, stream & http2.STREAM_BITS

    def _follow_settings(self, payload: bytes) -> None:
        if len(payload) % http2.SETTING.size:
            raise ProtocolError
        initial_window = dict(http2.SETTING.iter_unpack(payload)).get(http2.INITIAL_WINDOW_SIZE)
        if initial_window is not None:
            for call in self._calls.values():
                call.window.grant(initial_window - self._initial_window)
            self._initial_window = initial_window

    async def _read_headers(self, block: bytes, flags: int, stream: int) -> list[tuple[bytes, bytes]]:
        if flags & http2.PADDED and block:
            block = block[1 : max(len(block) - block[0], 0)]
        if flags & http2.PRIORITY:
            block = block[5:]
        while not flags & http2.END_HEADERS:
            length, kind, flags, next_stream = await self._read_frame_header()
            if kind != http2.CONTINUATION or next_stream != stream or len(block) + length > PIECE_BYTES:
                raise ProtocolError
            block += await self._client.reader.readexactly(length)
            await self._client.drain()
        try:
            return [(bytes(name), bytes(value)) for name, value in self._headers.decode(block, raw=True)]
        except hpack.HPACKError:
            raise ProtocolError from None

    def _pass_headers(self, headers: list[tuple[bytes, bytes]], flags: int, stream: int) -> None:
        if stream > self._newest_stream:
            self._newest_stream = stream
            paths = [value for name, value in headers if name == b":path"]
            if len(paths) != 1:
                raise ProtocolError
            (path,) = paths
            messages = MessageMeter(self._limits, names_a_model=path in _PATHS_WITH_A_MODEL)
            window = ResponseWindow(self._initial_window, functools.partial(self._end_stalled, stream))
            self._calls[stream] = _Call(path, messages, window)
            if path in _NOT_READY_BYTES and path != _MODEL_READY_PATH:
                self._calls[stream].is_unready = bool(self._readiness.server_problem())
        if stream in self._calls:
            safe_headers = [header for header in headers if header[0].lower() != _UNSAFE_HEADER]
            if len(safe_headers) < len(headers):
                _warn_of_unsafe_header()
            if self._calls[stream].path == _INFER_PATH:
                safe_headers = [header for header in safe_headers if header[0] != _DEADLINE_HEADER]
            self._triton.send(http2.header_frames(stream, safe_headers, flags & http2.END_STREAM))

    async def _pass_data(self, length: int, flags: int, stream: int) -> None:
        """A frame can hold megabytes, so it goes on as several small ones."""
        reader = self._client.reader
        padding = 0
        if flags & http2.PADDED:
            (padding,) = await reader.readexactly(1)
            length -= 1 + padding
            if length < 0:
                raise ProtocolError
            self._refund(0, 1 + padding)
            self._refund(stream, 1 + padding)
        while True:
            piece = await reader.readexactly(min(length, PIECE_BYTES))
            length -= len(piece)
            await self._measure(stream, piece)
            if stream in self._calls:
                ending = 0 if length else flags & http2.END_STREAM
                self._triton.send(http2.frame(http2.DATA, ending, stream, piece))
            else:
                self._refund(0, len(piece))
            if not length:
                break
            await self._triton.drain()
            await self._client.drain()
        await reader.readexactly(padding)

    async def _measure(self, stream: int, piece: bytes) -> None:
        call = self._calls.get(stream)
        if not call:
            return
        try:
            for is_whole in call.messages.feed(piece):
                if is_whole:
                    await self._inspect_message(call)
                await asyncio.sleep(0)
                if stream not in self._calls:
                    return
        except RefusedError as refusal:
            if stream in self._calls:
                self._end(stream, _CODES.get(refusal.status, _UNKNOWN), str(refusal))

    async def _inspect_message(self, call: _Call) -> None:
        """Runs before Triton gets the message's last piece."""
        outline = call.messages.outline
        if call.path == _MODEL_READY_PATH:
            call.is_unready = bool(await self._readiness.model_problem(outline.model))
        elif outline.asks_for_classes:
            await check_classification(self._endpoints, outline.model)
        call.must_finish = call.path == _INFER_PATH

    def _refund(self, stream: int, amount: int) -> None:
        """Triton grants the client no new window for bytes that it never saw. Stream 0 is the connection."""
        if amount and (stream == 0 or stream in self._calls):
            self._interject(http2.window_frame(stream, amount))

    def _end_stalled(self, stream: int) -> None:
        self._end(stream, _RESOURCE_EXHAUSTED, f"the client did not read its responses for {STALL_SECONDS} s")

    def _end(self, stream: int, code: int, message: str) -> None:
        """Cancels the call in Triton, and gives the client its status."""
        logger.warning("Ended a call on the grpc port: %s", message)
        trailers = [(b"grpc-status", b"%d" % code), (b"grpc-message", quote(message, safe=" ,:;'").encode())]
        if not self._calls[stream].has_response_headers:
            trailers = [(b":status", b"200"), (b"content-type", b"application/grpc"), *trailers]
        self._forget(stream)
        self._triton.send(http2.reset_frame(stream, http2.CANCEL))
        self._interject(
            http2.header_frames(stream, trailers, http2.END_STREAM)
            + http2.reset_frame(stream, http2.NO_ERROR)
        )

    def _forget(self, stream: int) -> None:
        if call := self._calls.pop(stream, None):
            call.messages.close()
            call.window.close()
            if self._has_lost_client and not self._calls:
                self._triton.transport.abort()


@functools.cache
def _warn_of_unsafe_header() -> None:
    logger.warning(
        "A client sent the gRPC header triton_grpc_error, which can crash this Triton and so is removed. "
        "Errors come as messages of the stream; the input return_error_code gives their codes."
    )
