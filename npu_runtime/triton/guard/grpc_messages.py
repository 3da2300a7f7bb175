"""Measures the messages of one gRPC call as they pass, and keeps none of them."""

import struct
from collections.abc import Iterator

from npu_runtime.triton.guard.inflater import Inflater
from npu_runtime.triton.guard.limits import NO_LIMIT, Limits, Upload

# Whether the message is compressed, and its length.
_PREFIX = struct.Struct(">BI")
# Clients write a request's first field first. It is the model's name: a tag, a length, and the text.
_MODEL_NAME_TAG = b"\x0a"
_BEGINNING_BYTES = 2 + 127


class MessageMeter:
    def __init__(self, limits: Limits, is_inference: bool) -> None:
        self._limits = limits
        self._is_inference = is_inference
        self._upload = Upload(limits)
        self._request_limit = NO_LIMIT
        self._prefix = b""
        self._declared_bytes = 0
        self._missing_bytes = 0
        self._decompressed_bytes = 0
        self._beginning = b""
        self._inflater: Inflater | None = None

    @property
    def model(self) -> str:
        """The model that the latest message names."""
        if self._beginning[:1] != _MODEL_NAME_TAG or len(self._beginning) < 2:
            return ""
        return self._beginning[2 : 2 + self._beginning[1]].decode(errors="replace")

    def feed(self, data: bytes) -> Iterator[None]:
        """Yields after each step of work. Raises RefusedError once a message is known to pass a limit."""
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
                    yield
                if not self._missing_bytes:
                    self._upload.release()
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
        self._beginning = b""
        self._inflater = Inflater() if is_compressed else None
        if self._declared_bytes:
            self._request_limit = self._limits.for_request()
            self._request_limit.check(self._declared_bytes)

    def _count(self, piece: bytes) -> None:
        self._beginning += piece[: _BEGINNING_BYTES - len(self._beginning)]
        self._decompressed_bytes += len(piece)
        self._request_limit.check(self._decompressed_bytes)
        if self._is_inference:
            self._limits.check_message(self.model, max(self._declared_bytes, self._decompressed_bytes))
        # Triton holds what has arrived until the message is whole.
        self._upload.grow_to(self._declared_bytes - self._missing_bytes)
