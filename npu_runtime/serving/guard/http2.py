"""The little of HTTP/2 that the gRPC relay needs. RFC 9113 describes the frames."""

import asyncio
import struct
from collections.abc import Callable, Iterable

import hpack

from npu_runtime.request_limits import STALL_SECONDS

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"

# The length shares its word with the type. The flags and the stream follow.
FRAME_HEADER = struct.Struct(">IBI")
STREAM_BITS = 0x7FFF_FFFF

DATA = 0
HEADERS = 1
RST_STREAM = 3
SETTINGS = 4
PING = 6
WINDOW_UPDATE = 8
CONTINUATION = 9

END_STREAM = 0x01
ACK = 0x01
END_HEADERS = 0x04
PADDED = 0x08
PRIORITY = 0x20

NO_ERROR = 0
CANCEL = 8

SETTING = struct.Struct(">HI")
INITIAL_WINDOW_SIZE = 4
DEFAULT_WINDOW = 65_535

# Every peer takes frames of this size.
_SAFE_FRAME_BYTES = 16_384
# A reader that takes less than this in STALL_SECONDS counts as stalled.
_LEAST_PROGRESS_BYTES = 16_384


class ProtocolError(ConnectionError):
    pass


def frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return FRAME_HEADER.pack(len(payload) << 8 | kind, flags, stream) + payload


def reset_frame(stream: int, error_code: int) -> bytes:
    return frame(RST_STREAM, 0, stream, error_code.to_bytes(4, "big"))


def window_frame(stream: int, increment: int) -> bytes:
    return frame(WINDOW_UPDATE, 0, stream, increment.to_bytes(4, "big"))


def header_frames(stream: int, headers: Iterable[tuple[bytes, bytes]], flags: int) -> bytes:
    """They neither use nor change the receiver's table of headers, so they fit between anyone's frames."""
    encoder = hpack.Encoder()
    block = encoder.encode([hpack.NeverIndexedHeaderTuple(*header) for header in headers], huffman=False)
    frames = []
    for start in range(0, len(block) or 1, _SAFE_FRAME_BYTES):
        end = start + _SAFE_FRAME_BYTES
        ending = END_HEADERS if end >= len(block) else 0
        if start == 0:
            frames.append(frame(HEADERS, flags | ending, stream, block[:end]))
        else:
            frames.append(frame(CONTINUATION, ending, stream, block[start:end]))
    return b"".join(frames)


class ResponseWindow:
    """Follows how much the client lets Triton send. Triton buffers without a limit while that is nothing."""

    def __init__(self, size: int, on_stall: Callable[[], None]) -> None:
        self.size = 0
        self._spent = 0
        self._on_stall = on_stall
        self._timer: asyncio.TimerHandle | None = None
        self.grant(size)

    def grant(self, amount: int) -> None:
        """A new setting can make the amount negative."""
        self.size += amount
        if amount >= _LEAST_PROGRESS_BYTES:
            self.close()
        self._watch()

    def spend(self, amount: int) -> None:
        self.size -= amount
        self._spent += amount
        if self.size <= 0:
            self._watch()

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _watch(self) -> None:
        if self.size <= 0 and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(STALL_SECONDS, self._judge, self._spent)

    def _judge(self, spent_before: int) -> None:
        self._timer = None
        if self.size <= 0 and self._spent - spent_before < _LEAST_PROGRESS_BYTES:
            self._on_stall()
        else:
            self._watch()
