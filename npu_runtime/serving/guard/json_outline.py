"""Measures a JSON body as it arrives, without building its values.

Triton's parser recurses without a limit, it finds each key by a scan of all keys, and it allocates a tensor
by its claimed shape before it looks at the data. Whether the JSON is valid is left to Triton, which stops
at the first mistake.
"""

import json
import math
import re
from http import HTTPStatus
from itertools import accumulate

from npu_runtime.serving.guard.limits import RefusedError

MOST_DEPTH = 512
MOST_KEYS = 4096
MOST_KEY_BYTES = 256 << 10
_MOST_SHAPE_BYTES = 2048
# A key may spell each of the letters of "classification" as a six-byte escape.
_LONGEST_KNOWN_KEY = 84
# An input is an object within the request's own object.
_INPUT_DEPTH = 2
# As a token id counts against 'max_prompt_bytes'.
_BYTES_PER_VALUE = 4

_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_ALL_BUT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))
_ALL_BUT_BRACES = bytes(set(range(256)) - set(b"{}"))
_KEY_OR_BRACE = re.compile(rb"[:{}]")
_SPACES = b" \t\r\n"


class JsonOutline:
    def __init__(self) -> None:
        # About how many bytes the strings and numbers hold once they are decoded.
        self.content_bytes = 0
        self.values = 0
        # By their shapes, the elements of the inputs that have "data". Triton allocates them all.
        self.inline_elements = 0
        self.asks_for_classes = False
        self._input_has_data = False
        self._input_elements = 0
        self._depth = 0
        self._object_depth = 0
        self._keys = 0
        self._key_bytes = 0
        self._open_escape = b""
        self._is_in_string = False
        # The beginning and the length of the latest string, which a colon then turns into a key.
        self._string = b""
        self._string_length = 0
        # The text since the key "shape", until the next string.
        self._shape: bytes | None = None

    def feed(self, piece: bytes) -> None:
        parts = self._without_escaped_quotes(piece).split(b'"')
        structure = b"".join(parts[self._is_in_string :: 2])
        strings = b"".join(parts[not self._is_in_string :: 2])
        self._follow_depth(structure)
        values = structure.count(b",")
        self.values += values
        self.content_bytes += _decoded_length(strings) + _BYTES_PER_VALUE * values
        if len(parts) > 4 and not _KEY_OR_BRACE.search(structure) and self._shape is None:
            # No object is here, so only the last string matters. An even number of parts is left out.
            parts = parts[(len(parts) - 3) // 2 * 2 :]
        self._follow_keys(parts)

    def _without_escaped_quotes(self, piece: bytes) -> bytes:
        """Keeps the length and the other escapes."""
        text = (self._open_escape + piece).replace(b"\\\\", b"\\/").replace(b'\\"', b"\\/")
        self._open_escape = b"\\" if text.endswith(b"\\") else b""
        return text.removesuffix(b"\\")

    def _follow_depth(self, structure: bytes) -> None:
        depths = _depths(structure.translate(None, _ALL_BUT_BRACKETS), self._depth)
        self._depth = depths[-1]
        if max(depths) > MOST_DEPTH:
            raise RefusedError(
                HTTPStatus.BAD_REQUEST,
                f"the request's JSON is nested deeper than the limit of {MOST_DEPTH} levels",
            )

    def _follow_keys(self, parts: list[bytes]) -> None:
        """A quote stood between each two parts."""
        for index, part in enumerate(parts):
            if index > 0:
                self._is_in_string = not self._is_in_string
                if self._is_in_string:
                    self._string = b""
                    self._string_length = 0
                    self._shape = None
            if self._is_in_string:
                self._string += part[: _LONGEST_KNOWN_KEY - len(self._string)]
                self._string_length += len(part)
                continue
            if b":" in part:
                self._count_key()
            if self._shape is not None:
                self._read_shape(self._shape + part.translate(None, _SPACES))
            if braces := part.translate(None, _ALL_BUT_BRACES):
                self._follow_objects(braces)

    def _follow_objects(self, braces: bytes) -> None:
        depths = _depths(braces, self._object_depth)
        self._object_depth = depths[-1]
        if min(depths) < _INPUT_DEPTH:
            if self._input_has_data:
                self.inline_elements += self._input_elements
            self._input_has_data = False
            self._input_elements = 0

    def _count_key(self) -> None:
        self._keys += 1
        self._key_bytes += self._string_length
        if self._keys > MOST_KEYS or self._key_bytes > MOST_KEY_BYTES:
            raise RefusedError(
                HTTPStatus.BAD_REQUEST,
                f"the request's JSON passes the limit of {MOST_KEYS} keys, or {MOST_KEY_BYTES} bytes of keys",
            )
        try:
            key = json.loads(b'"' + self._string + b'"')
        except ValueError:
            return
        if self._object_depth > _INPUT_DEPTH:
            self.asks_for_classes |= key == "classification"
        elif key == "data":
            self._input_has_data = True
        elif key == "shape":
            self._shape = b""

    def _read_shape(self, text: bytes) -> None:
        shape, bracket, _ = text.partition(b"]")
        if len(shape) > _MOST_SHAPE_BYTES:
            raise RefusedError(
                HTTPStatus.BAD_REQUEST, f"a 'shape' is longer than the limit of {_MOST_SHAPE_BYTES} bytes"
            )
        self._shape = None if bracket else shape
        if bracket:
            # A zero does not make the shape harmless: Triton's product may have gone wrong before it.
            self._input_elements += math.prod(max(int(size), 1) for size in re.findall(rb"\d+", shape))


def _depths(brackets: bytes, start: int) -> list[int]:
    steps = memoryview(brackets.translate(_DEPTH_STEPS)).cast("b")
    return list(accumulate(steps, initial=start))


def _decoded_length(strings: bytes) -> int:
    """Never more than the true length in UTF-8, but for an escape that the end of the piece cuts."""
    if b"\\" not in strings:
        return len(strings)
    return len(strings) - strings.count(b"\\") - 3 * strings.count(b"\\u") - strings.count(b"\\u00")
