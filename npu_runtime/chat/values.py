"""Turns the values of a call into JSON while their text is still coming.

Each class has `feed(text)`, which returns the next piece of JSON, and the rest of the text once the value
has ended. Until then the rest is None.
"""

import json
import re
from collections.abc import Callable

from npu_runtime.chat.formats import ArgumentTags
from npu_runtime.engine.sections import WHITESPACE, MarkerSearch

_PYTHON_CONSTANTS = {"None": "null", "True": "true", "False": "false"}
_WORD = re.compile(r"[A-Za-z0-9.+-]+")
_STRING_RUNS = {'"': re.compile(r'[^"\\]+'), "'": re.compile(r"""[^'"\\]+""")}
# The beginnings of a text that may turn out to be a value of this type.
_SCALAR_BEGINNING = re.compile(r"\s{0,40}(?:(?:[-0-9][-+.0-9eE]{0,610}|[nNtTfF][a-z]{0,4})\s{0,40})?")
_BRACKETS = {"array": "[", "object": "{"}


class JsonValue:
    """One value in JSON, or with Python's quotes and constants. It is the grammar that checks the syntax."""

    def __init__(self) -> None:
        self._depth = 0
        # The quote that will end the current string.
        self._quote = ""
        # A backslash or a word at the end of the last piece.
        self._held = ""

    def feed(self, text: str) -> tuple[str, str | None]:
        text = self._held + text
        self._held = ""
        if not self._depth and not self._quote:
            text = text.lstrip(WHITESPACE)
        written: list[str] = []
        position = 0
        while position < len(text):
            read = self._read_in_string if self._quote else self._read_outside_strings
            piece, length = read(text, position)
            if not length:
                self._held = text[position:]
                break
            written.append(piece)
            position += length
            if self._depth <= 0 and not self._quote:
                return "".join(written), text[position:]
        return "".join(written), None

    def _read_in_string(self, text: str, position: int) -> tuple[str, int]:
        """Returns JSON and the number of characters that it stands for, which is 0 if more text is needed."""
        if run := _STRING_RUNS[self._quote].match(text, position):
            return run[0], len(run[0])
        sign = text[position]
        if sign == self._quote:
            self._quote = ""
            return '"', 1
        if sign == '"':
            return '\\"', 1
        escape = text[position : position + 2]
        return ("'" if escape == "\\'" else escape), (2 if len(escape) == 2 else 0)

    def _read_outside_strings(self, text: str, position: int) -> tuple[str, int]:
        if word := _WORD.match(text, position):
            is_whole = word.end() < len(text)
            return _PYTHON_CONSTANTS.get(word[0], word[0]), len(word[0]) if is_whole else 0
        sign = text[position]
        if sign in _STRING_RUNS:
            self._quote = sign
            return '"', 1
        self._depth += (sign in "[{") - (sign in "]}")
        return sign, 1


class TaggedJsonValue:
    """A value between tags that cannot be text. The closing tag may stand inside one of its strings."""

    def __init__(self, tags: ArgumentTags) -> None:
        self._value: JsonValue | None = JsonValue()
        self._end = tags.end
        self._after_value = ""

    def feed(self, text: str) -> tuple[str, str | None]:
        written = ""
        if self._value:
            written, after_value = self._value.feed(text)
            if after_value is None:
                return written, None
            self._value = None
            text = after_value
        rest = (self._after_value + text).lstrip(WHITESPACE)
        if self._end.startswith(rest) and rest != self._end:
            self._after_value = rest
            return written, None
        return written, rest.removeprefix(self._end)


class TaggedText:
    """Text between tags. It is read as one of the schema's `other_types` if it `is_valid` as such."""

    def __init__(self, tags: ArgumentTags, other_types: set[str], is_valid: Callable[[str], bool]) -> None:
        self._padding = tags.padding
        self._implied_ends = tags.implied_ends
        ends = (tags.padding + tags.end, tags.end, *tags.implied_ends)
        self._end = MarkerSearch(ends, holds_whitespace=False)
        self.lacks_closing_tag = False
        self._brackets = tuple(bracket for name, bracket in _BRACKETS.items() if name in other_types)
        self._may_be_other = bool(other_types)
        self._is_valid = is_valid
        # The text so far, while it is not yet known to be a string.
        self._held: list[str] | None = []
        self._is_bracketed = False

    def feed(self, text: str) -> tuple[str, str | None]:
        text, found, rest = self._end.split(text, is_last=False)
        if text and self._padding:
            text = text.removeprefix(self._padding)
            self._padding = ""
        if found in self._implied_ends:
            self.lacks_closing_tag = True
            rest = found + rest
        opening_quote = ""
        if self._held is not None:
            self._held.append(text)
            is_open = self._may_be_other and self._may_become_value(self._held)
            if is_open and not found:
                return "", None
            text = "".join(self._held)
            if is_open and (value := self._as_value(text)):
                return value, rest
            self._held = None
            opening_quote = '"'
        written = opening_quote + json.dumps(text, ensure_ascii=False)[1:-1]
        return (written + '"', rest) if found else (written, None)

    def _may_become_value(self, held: list[str]) -> bool:
        if self._is_bracketed:
            return True
        held[:] = ["".join(held)]
        self._is_bracketed = held[0][:41].lstrip().startswith(self._brackets)
        return self._is_bracketed or bool(_SCALAR_BEGINNING.fullmatch(held[0]))

    def _as_value(self, text: str) -> str | None:
        value, rest = JsonValue().feed(text + " ")
        return value if rest is not None and not rest.strip() and self._is_valid(value) else None
