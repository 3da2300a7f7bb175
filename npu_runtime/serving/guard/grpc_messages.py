"""Measures the messages of one gRPC call as they pass, and keeps none of them."""

import struct
from collections.abc import Iterator

from npu_runtime.serving.guard.inflater import Inflater
from npu_runtime.serving.guard.limits import NO_LIMIT, Limits, Upload
from npu_runtime.serving.guard.message_outline import MessageOutline

# Whether the message is compressed, and its length.
_PREFIX = struct.Struct(">BI")


class MessageMeter:
    def __init__(self, limits: Limits, names_a_model: bool) -> None:
        # Of the latest message. It stays empty unless the call's messages name a model.
        self.outline = MessageOutline()
        self._limits = limits
        self._names_a_model = names_a_model
        self._upload = Upload(limits)
        self._request_limit = NO_LIMIT
        self._prefix = b""
        self._declared_bytes = 0
        self._missing_bytes = 0
        self._decompressed_bytes = 0
        self._inflater: Inflater | None = None

    def feed(self, data: bytes) -> Iterator[bool]:
        """Yields after each step of work, and says whether that step completed a message.

        Raises RefusedError once a message is known to pass a limit.
        """
        offset = 0
        while offset < len(data):
            if not self._missing_bytes:
                part = data[offset : offset + _PREFIX.size - len(self._prefix)]
                self._read_prefix(part)
            else:
                part = data[offset : offset + self._missing_bytes]
                self._missing_bytes -= len(part)
                for piece in self._inflater.feed(part) if self._inflater else [part]:
                    self._count(piece)
                    yield False
                if not self._missing_bytes:
                    self._upload.release()
                    yield True
            offset += len(part)

    def close(self) -> None:
        self._upload.release()

    def _read_prefix(self, part: bytes) -> None:
        self._prefix += part
        if len(self._prefix) < _PREFIX.size:
            return
        is_compressed, self._declared_bytes = _PREFIX.unpack(self._prefix)
        self._prefix = b""
        self._missing_bytes = self._declared_bytes
        self._decompressed_bytes = 0
        self._inflater = Inflater() if is_compressed else None
        self.outline = MessageOutline()
        if self._declared_bytes:
            self._request_limit = self._limits.for_request()
            self._request_limit.check(self._declared_bytes)

    def _count(self, piece: bytes) -> None:
        self._decompressed_bytes += len(piece)
        self._request_limit.check(self._decompressed_bytes)
        if self._names_a_model:
            self.outline.feed(piece)
            size = max(self._declared_bytes, self._decompressed_bytes)
            self._limits.check_message(self.outline.model, size)
        # Triton holds what has arrived until the message is whole.
        self._upload.grow_to(self._declared_bytes - self._missing_bytes)
