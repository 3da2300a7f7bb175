"""Ends a text at its first stop string, and releases nothing that might turn out to be part of one."""

from npu_runtime.engine.sections import Sections
from npu_runtime.sampling.markers import Markers


class StopStrings:
    def __init__(self, stops: tuple[str, ...], include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        # This many characters at the end of the text could be the start of a stop string.
        self._overlap = max(map(len, stops), default=1) - 1
        # The end of the text so far. It is still unreleased unless stops are included in the output.
        self._tail = ""
        # The stop string that has ended the text.
        self.found: str | None = None

    def add(self, text: str, may_stop: bool) -> tuple[str, bool]:
        """Returns the text to release, and whether a stop string ended it."""
        window = self._tail + text
        tail_length = len(self._tail)
        # Most tokens complete no stop string, and this test is quicker than `_first_match`.
        contains_stop = may_stop and any(map(window.__contains__, self._stops))
        if contains_stop and (match := self._first_match(window, tail_length)):
            end, begin = match
            self.found = window[begin:end]
            self._tail = ""
            return (window[tail_length:end] if self._include_stop else window[:begin]), True
        cut = max(len(window) - self._overlap, 0)
        self._tail = window[cut:]
        return (text if self._include_stop else window[:cut]), False

    def flush(self) -> str:
        """Returns the text that was held back. Call it when the answer ends for another reason."""
        held = "" if self._include_stop else self._tail
        self._tail = ""
        return held

    def _first_match(self, window: str, tail_length: int) -> tuple[int, int] | None:
        """The end and start of the stop that ends first, among those that reach into the new text."""
        found = ((window.find(stop, max(tail_length - len(stop) + 1, 0)), stop) for stop in self._stops)
        return min(((begin + len(stop), begin) for begin, stop in found if begin >= 0), default=None)


class ContentStopStrings(StopStrings):
    """Looks for stop strings only in a chat's content, up to its first call. The rest passes unchanged."""

    def __init__(self, stops: tuple[str, ...], include_stop: bool, markers: Markers) -> None:
        super().__init__(stops, include_stop)
        self._sections = Sections(markers)
        self._may_stop = True

    def add(self, text: str, may_stop: bool) -> tuple[str, bool]:
        self._may_stop = may_stop
        return self._pass(text, is_last=False), self.found is not None

    def flush(self) -> str:
        return "" if self.found else self._pass("", is_last=True) + super().flush()

    def _pass(self, text: str, is_last: bool) -> str:
        released = ""
        for section, piece in self._sections.feed(text, is_last):
            if section == "content":
                released += super().add(piece, self._may_stop)[0]
            else:
                released += super().flush() + piece
            if self.found:
                break
        return released
