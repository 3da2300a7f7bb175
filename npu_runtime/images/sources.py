"""Gets the bytes of a request's images, within the limits on their count and size."""

import binascii
import os
from base64 import b64decode
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from npu_runtime.errors import InvalidRequestError, UnsupportedRequestError
from npu_runtime.request_limits import RequestLimits
from npu_runtime.validation import quote

# Decoding holds the GIL, and so the engine. This many characters take about a millisecond.
_BASE64_AT_ONCE = 512 << 10
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_LONGEST_DATA_HEADER = 256


class Base64(NamedTuple):
    text: str | bytes


# A text is a URL, and never a path. A program may also give bytes, a Path or one of Pillow's images.
Source = Any


def urls_among(sources: Sequence[Source]) -> list[str]:
    """Those that would have to be fetched, each once."""
    return list(dict.fromkeys(filter(_is_web_url, sources)))


def check_count(count: int, most: int) -> None:
    if count > most:
        raise InvalidRequestError(f"the request has {count} images, but 'limit_mm_per_prompt' allows {most}")


def check_bytes(size: int, limits: RequestLimits) -> None:
    limits.check("max_image_bytes", size, "the files of the request's images have at least {} bytes")


def read_sources(sources: Sequence[Source], fetched: Mapping[str, bytes], limits: RequestLimits) -> list[Any]:
    """Returns each image's file as bytes, or else the object that was given."""
    files = []
    total = 0
    for number, source in enumerate(sources, start=1):
        file = fetched[source] if _is_web_url(source) else _read(source, f"image {number}", total, limits)
        total += len(file) if isinstance(file, bytes) else 0
        check_bytes(total, limits)
        files.append(file)
    return files


def _is_web_url(source: Source) -> bool:
    return isinstance(source, str) and source[:64].lstrip().lower().startswith(("http://", "https://"))


def _read(source: Source, name: str, bytes_before: int, limits: RequestLimits) -> Any:
    if isinstance(source, str):
        if not source[:64].lstrip().lower().startswith("data:"):
            raise UnsupportedRequestError(
                f"{name} is {quote(source)}, which is neither a data URL nor an http or https one"
            )
        source = Base64(source)
    if isinstance(source, Base64):
        return _decode_base64(source.text, name, bytes_before, limits)
    if isinstance(source, os.PathLike):
        try:
            with Path(source).open("rb") as file:
                return file.read(limits.max_image_bytes + 1)
        except OSError as cause:
            raise InvalidRequestError(f"{name} cannot be read from {source}: {cause.strerror}") from None
    return bytes(source) if isinstance(source, bytearray | memoryview) else source


def _decode_base64(text: str | bytes, name: str, bytes_before: int, limits: RequestLimits) -> bytes:
    """Takes a data URL too, and line breaks, the URL-safe alphabet and missing padding."""
    encoded = text.encode(errors="replace") if isinstance(text, str) else text
    header = encoded[:_LONGEST_DATA_HEADER].partition(b",")[0]
    start = 0
    if header.lstrip().lower().startswith(b"data:"):
        if not header.rstrip().lower().endswith(b";base64"):
            raise InvalidRequestError(f"{name} is a data URL without `;base64,` after its type")
        start = len(header) + 1
    pieces = []
    size = bytes_before
    left_over = b""
    try:
        for first in range(start, len(encoded), _BASE64_AT_ONCE):
            piece = left_over + encoded[first : first + _BASE64_AT_ONCE].translate(_FROM_URL_SAFE, b" \t\r\n")
            whole = len(piece) - len(piece) % 4
            left_over = piece[whole:]
            pieces.append(b64decode(piece[:whole], validate=True))
            size += len(pieces[-1])
            check_bytes(size, limits)
        pieces.append(b64decode(left_over + b"=" * (-len(left_over) % 4), validate=True))
    except binascii.Error:
        raise InvalidRequestError(f"{name} is not valid base64") from None
    return b"".join(pieces)
