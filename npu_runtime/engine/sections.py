"""Splits a chat's answer into reasoning, content and the text of calls, the same way however it is cut.

The engine uses this to apply stop strings to the content alone, and `chat/reader.py` to read the answer.
"""

import re
from functools import lru_cache
from typing import Literal

from npu_runtime.sampling.markers import Markers, Place

WHITESPACE = " \t\r\n"

# Layout is a marker, or the whitespace beside one.
Section = Literal["layout", "reasoning", "content", "calls"]
Piece = tuple[Section, str]


@lru_cache(maxsize=256)
def _compile(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """One expression finds a marker, and the other a marker's beginning at the end of a text."""
    beginnings = {marker[:length] for marker in markers for length in range(1, len(marker))}
    whole = "|".join(map(re.escape, markers)) or "(?!)"
    begun = "|".join(map(re.escape, sorted(beginnings))) or "(?!)"
    return re.compile(whole), re.compile(rf"(?:{begun})\Z")


class MarkerSearch:
    """Looks for the first of some markers in a text that comes in pieces."""

    def __init__(self, markers: tuple[str, ...], holds_whitespace: bool = True) -> None:
        self._marker, self._beginning = _compile(markers)
        self._initials = frozenset(marker[0] for marker in markers)
        self._longest = max(map(len, markers), default=0)
        self._trimmed = WHITESPACE if markers and holds_whitespace else ""
        # A marker may follow the whitespace and complete the beginning, so both are held back.
        self._whitespace: list[str] = []
        self._begun = ""

    def split(self, text: str, is_last: bool) -> tuple[str, str, str]:
        """Returns the text to release, the marker with the whitespace before it if one came, and the rest."""
        text = self._begun + text
        self._begun = ""
        if not self._initials.isdisjoint(text):
            if found := self._marker.search(text):
                before = self._release(text[: found.start()])
                return before, self._take_whitespace() + found[0], text[found.end() :]
            if not is_last and (begun := self._beginning.search(text, max(len(text) - self._longest, 0))):
                self._begun = begun[0]
                text = text[: begun.start()]
        released = self._release(text)
        return released + self._take_whitespace() if is_last else released, "", ""

    def _release(self, text: str) -> str:
        body = text.rstrip(self._trimmed)
        released = self._take_whitespace() + body if body and self._whitespace else body
        if len(body) < len(text):
            self._whitespace.append(text[len(body) :])
        return released

    def _take_whitespace(self) -> str:
        whitespace = "".join(self._whitespace)
        self._whitespace.clear()
        return whitespace


class Sections:
    """The pieces that `feed` returns add up to its text. All text after a call's start counts as calls."""

    def __init__(self, markers: Markers, place: Place | None = None) -> None:
        self._markers = markers
        self.place: Place | Literal["calls"] = place or markers.place
        self._in_reasoning = MarkerSearch(markers.reasoning_ends)
        self._in_content = MarkerSearch(markers.call_starts + markers.content_ends)
        # At an opening: the whitespace so far, and the text that may become a marker.
        self._whitespace: list[str] = []
        self._begun = ""

    def feed(self, text: str, is_last: bool) -> list[Piece]:
        pieces: list[Piece] = []
        # Each step takes what it can. It returns the rest if it has moved on, and None if it needs more text.
        rest: str | None = text
        while rest is not None:
            if self.place == "content":
                rest = self._read_content(rest, is_last, pieces)
            elif self.place == "calls":
                pieces.append(("calls", rest))
                rest = None
            elif self.place == "begun_reasoning":
                rest = self._read_reasoning(rest, is_last, pieces)
            else:
                rest = self._read_opening(rest, is_last, pieces)
        return pieces

    def _read_content(self, text: str, is_last: bool, pieces: list[Piece]) -> str | None:
        content, found, rest = self._in_content.split(text, is_last)
        if content:
            pieces.append(("content", content))
        if not found:
            return None
        if found.endswith(self._markers.call_starts):
            self.place = "calls"
            return found + rest
        pieces.append(("layout", found))
        self.place = "opening"
        return rest

    def _read_reasoning(self, text: str, is_last: bool, pieces: list[Piece]) -> str | None:
        reasoning, found, rest = self._in_reasoning.split(text, is_last)
        if reasoning:
            pieces.append(("reasoning", reasoning))
        if not found:
            return None
        pieces.append(("layout", found))
        self.place = "opening"
        return rest

    def _read_opening(self, text: str, is_last: bool, pieces: list[Piece]) -> str | None:
        """Reads an opening, or the beginning of the reasoning, where models repeat the prompt's marker."""
        markers = self._markers
        text = self._begun + text
        body = text.lstrip(WHITESPACE)
        self._whitespace.append(text[: len(text) - len(body)])
        is_reasoning = self.place == "reasoning"
        skipped = markers.reasoning_starts + (() if is_reasoning else markers.layout)
        call_starts = () if is_reasoning else markers.call_starts + markers.opening_call_starts
        marker = next(filter(body.startswith, skipped + call_starts), None)
        # One marker may be the beginning of another, as "[" is of "[THINK]".
        may_grow = not body or any(each.startswith(body) and each != body for each in skipped + call_starts)
        if may_grow and not is_last:
            self._begun = body
            return None
        whitespace = "".join(self._whitespace)
        self._whitespace.clear()
        self._begun = ""
        if marker is None and self.place == "start":
            self.place = "content"
            return whitespace + body
        if marker in skipped:
            pieces.append(("layout", whitespace + marker))
            self.place = "reasoning" if marker in markers.reasoning_starts else "opening"
            return body[len(marker) :]
        pieces.append(("layout", whitespace))
        if is_reasoning:
            self.place = "begun_reasoning"
        else:
            self.place = "calls" if marker else "content"
        return body
