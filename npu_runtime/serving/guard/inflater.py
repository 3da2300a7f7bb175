"""Decompresses a request in small steps, so that a limit can stop it before it has grown."""

import zlib
from collections.abc import Iterator
from http import HTTPStatus

from npu_runtime.serving.guard.limits import RefusedError

_GZIP_OR_DEFLATE = 32 + zlib.MAX_WBITS
_STEP_BYTES = 64 << 10


class Inflater:
    def __init__(self) -> None:
        self._stream = zlib.decompressobj(_GZIP_OR_DEFLATE)

    def feed(self, compressed: bytes) -> Iterator[bytes]:
        try:
            while not self._stream.eof and (piece := self._stream.decompress(compressed, _STEP_BYTES)):
                compressed = self._stream.unconsumed_tail
                yield piece
        except zlib.error as cause:
            raise RefusedError(HTTPStatus.BAD_REQUEST, f"cannot decompress the request: {cause}") from None
        if self._stream.eof and (compressed or self._stream.unused_data):
            raise RefusedError(HTTPStatus.BAD_REQUEST, "the request goes on after its compressed data ends")

    def finish(self) -> None:
        if not self._stream.eof:
            raise RefusedError(HTTPStatus.BAD_REQUEST, "the request's compressed data is cut short")
