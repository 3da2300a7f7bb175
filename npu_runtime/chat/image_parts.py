"""The parts of a message that are images, in the forms of all three APIs and of Python programs.

While a history is fitted to its template, each image is a mark in its message's text.
"""

import re
import secrets
from typing import Any

from npu_runtime.errors import InvalidRequestError, UnsupportedRequestError
from npu_runtime.validation import quote

IMAGE_TYPES = ("image_url", "input_image", "image", "image_pil")
# No client can type it.
_MARK = f"IMAGE{secrets.token_hex(12)}"
_MARKED = re.compile(rf"{_MARK}<(\d+)>")
_FULL_DETAILS = ("none", "auto", "high", "original")


class ImageParts:
    """Collects the images of one conversation."""

    def __init__(self) -> None:
        self._sources: list[Any] = []

    def mark(self, part: dict[str, Any]) -> str:
        self._sources.append(_source_of(part))
        return f"{_MARK}<{len(self._sources) - 1}>"

    def spell(self, messages: list[dict[str, Any]]) -> list[Any]:
        """Turns the marks in fitted messages into the parts that templates know. Returns their images."""
        shown = []
        for message in messages if self._sources else ():
            content = message["content"]
            pieces = _MARKED.split(content[0]["text"] if isinstance(content, list) else content or "")
            if len(pieces) == 1:
                continue
            message["content"] = []
            for index, piece in enumerate(pieces):
                if index % 2:
                    message["content"].append({"type": "image"})
                    shown.append(self._sources[int(piece)])
                elif piece:
                    message["content"].append({"type": "text", "text": piece})
        return shown

    def without_marks(self, text: str) -> str:
        return _MARKED.sub("", text) if self._sources else text


def _source_of(part: dict[str, Any]) -> Any:
    """A text is always taken as a URL, so no client can name a file."""
    match part:
        case {"image_url": {"url": str(url)} as inner}:
            _check_detail(inner)
            return url
        case (
            {"image_url": str(url)}
            | {"source": {"type": "url", "url": str(url)}}
            | {"type": "image", "url": str(url)}
        ):
            _check_detail(part)
            return url
        case {"source": {"type": "base64", "data": str(text)}}:
            return f"data:;base64,{text}"
        case {"type": "image", "image": image} | {"image_pil": image} if image is not None:
            return image
        case {"file_id": str()} | {"source": {"type": "file"}}:
            raise UnsupportedRequestError("the server stores no files, so send the image's data")
    raise InvalidRequestError(f"an image part needs a URL or base64 data, unlike {quote(part)}")


def _check_detail(keys: dict[str, Any]) -> None:
    if str(keys.get("detail")).lower() not in _FULL_DETAILS:
        raise UnsupportedRequestError(
            f"an image's 'detail' cannot be {quote(keys['detail'])}, since the server's settings choose its "
            "size; leave that out, or send a smaller image"
        )
