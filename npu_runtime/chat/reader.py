"""Reads one answer into reasoning, content and calls. The result is the same however the text is cut."""

import re
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from npu_runtime.chat.call_reader import BARE_STARTS, CallReader
from npu_runtime.chat.events import Arguments, CallStart, Content, Event, Reasoning
from npu_runtime.chat.formats import HERMES, CallFormat
from npu_runtime.engine.sections import WHITESPACE, MarkerSearch, Sections
from npu_runtime.engine.stop_strings import StopStrings
from npu_runtime.sampling.markers import IN_REASONING, Markers

# Each step copies the rest of its piece, so a long text is read in pieces of this many characters.
_LONGEST_PIECE = 2048
# Reasoning may name a call's marker many times before it makes a call. Each place costs a reading.
_MOST_TRIED_STARTS = 8


@dataclass(frozen=True)
class ReadingRules:
    markers: Markers
    calls: CallFormat = HERMES
    # The schema that the grammar enforces for each function. There are none if the answer is to call nothing.
    schemas: dict[str, Any] = field(default_factory=dict)
    parallel: bool = True
    # Whether the grammar may have taken for content what the reader takes for a call.
    checks_calls: bool = False
    # These begin a call that ends the answer while its reasoning is still open.
    call_starts_in_reasoning: tuple[str, ...] = ()
    # Whether reasoning alone is no answer, since a call or content of some structure was asked for.
    is_bound: bool = False
    stop: tuple[str, ...] = ()
    include_stop: bool = False


class AnswerReader:
    def __init__(self, rules: ReadingRules) -> None:
        # After the last piece: "stop", "length" or "tool_calls".
        self.finish_reason: str | None = None
        self._rules = rules
        self._sections = Sections(rules.markers)
        self._calls = CallReader(rules.calls, rules.schemas, rules.checks_calls) if rules.schemas else None
        self._is_in_calls = False
        # The number of calls before the current block.
        self._earlier_calls = 0
        # The engine looks for stop strings only up to where a call seems to start. This looks from there on.
        self._late_stops: StopStrings | None = None
        self._starts_in_reasoning = MarkerSearch(rules.call_starts_in_reasoning)
        # The reasoning from a call's marker on. It is a call if the answer ends with it.
        self._possible_call: list[str] = []

    @property
    def stop_reason(self) -> str | None:
        """A stop string that has ended the content after a call, where the engine no longer looks for one."""
        return self._late_stops.found if self._late_stops else None

    def feed(self, text: str, finish_reason: str | None) -> list[Event]:
        events: list[Event] = []
        last_piece = max(len(text) - _LONGEST_PIECE, 0)
        for start in range(0, last_piece, _LONGEST_PIECE):
            self._read(text[start : min(start + _LONGEST_PIECE, last_piece)], False, events)
        self._read(text[last_piece:], finish_reason is not None, events)
        if finish_reason is not None:
            self._finish(finish_reason, events)
        return events

    def _read(self, text: str, is_last: bool, events: list[Event]) -> None:
        rest: str | None = text
        while rest is not None and self.stop_reason is None:
            read = self._read_calls if self._is_in_calls else self._read_prose
            rest = read(rest, is_last, events)

    def _read_prose(self, text: str, is_last: bool, events: list[Event]) -> str | None:
        """Returns the text of the calls, once they begin."""
        for section, piece in self._sections.feed(text, is_last):
            if section == "content":
                self._add_content(piece, events)
            elif self.stop_reason is not None:
                break
            elif section == "reasoning":
                self._add_reasoning(piece, events)
            elif section == "layout":
                self._end_reasoning(events)
                self._end_content(events)
            else:
                self._end_content(events)
                self._is_in_calls = True
                return piece
        return None

    def _read_calls(self, text: str, is_last: bool, events: list[Event]) -> str | None:
        """Returns the text after the calls, once they have ended."""
        rules = self._rules
        assert self._calls
        if rules.stop and self._late_stops is None:
            self._late_stops = StopStrings(rules.stop, rules.include_stop)
        call_events, rest = self._calls.feed(text, is_last)
        events += call_events
        if rest is None:
            return None
        self._is_in_calls = False
        if self._calls.num_calls > self._earlier_calls:
            self._earlier_calls = self._calls.num_calls
            # Only the first call may lack its marker.
            marked = tuple(each for each in rules.markers.opening_call_starts if each not in BARE_STARTS)
            markers = rules.markers.model_copy(update={"opening_call_starts": marked})
            self._sections = Sections(markers, "opening")
            return rest
        # It was no call. Its first sign is content, so that the same text cannot start a call again.
        first_sign = len(rest) - len(rest.lstrip(WHITESPACE)) + 1
        self._add_content(rest[:first_sign], events)
        self._sections = Sections(rules.markers, "content")
        return rest[first_sign:]

    def _add_content(self, text: str, events: list[Event]) -> None:
        if self._late_stops:
            text = self._late_stops.add(text, may_stop=True)[0] if self.stop_reason is None else ""
        if text:
            events.append(Content(text))

    def _end_content(self, events: list[Event]) -> None:
        if self._late_stops and (held := self._late_stops.flush()):
            events.append(Content(held))

    def _add_reasoning(self, text: str, events: list[Event]) -> None:
        if self._possible_call:
            self._possible_call.append(text)
            return
        reasoning, found, rest = self._starts_in_reasoning.split(text, is_last=False)
        if reasoning:
            events.append(Reasoning(reasoning))
        if found:
            self._possible_call.append(found + rest)

    def _end_reasoning(self, events: list[Event]) -> None:
        held = "".join(self._possible_call) + self._starts_in_reasoning.split("", is_last=True)[0]
        self._possible_call = []
        if held:
            events.append(Reasoning(held))

    def _finish(self, finish_reason: str, events: list[Event]) -> None:
        has_calls = finish_reason == "stop" and self._end_with_calls_in_reasoning(events)
        self._end_reasoning(events)
        self._end_content(events)
        if self.stop_reason is not None:
            finish_reason = "stop"
        lacks_answer = self._rules.is_bound and self._sections.place in IN_REASONING and not has_calls
        if finish_reason != "stop" or lacks_answer or (self._calls and self._calls.is_broken):
            self.finish_reason = "length"
        else:
            self.finish_reason = (
                "tool_calls" if has_calls or (self._calls and self._calls.num_calls) else "stop"
            )

    def _end_with_calls_in_reasoning(self, events: list[Event]) -> bool:
        """Reasoning that is never closed and ends in whole, valid calls has made those calls."""
        if not self._possible_call:
            return False
        text = "".join(self._possible_call)
        starts = re.finditer("|".join(map(re.escape, self._rules.call_starts_in_reasoning)), text)
        for start in islice(starts, _MOST_TRIED_STARTS):
            if calls := self._only_calls(text[start.start() :]):
                self._possible_call = [text[: start.start()].rstrip(WHITESPACE)]
                self._end_reasoning(events)
                events += calls
                return True
        return False

    def _only_calls(self, text: str) -> list[Event]:
        rules = self._rules
        markers = Markers(place="opening", call_starts=rules.call_starts_in_reasoning)
        reader = AnswerReader(ReadingRules(markers, rules.calls, rules.schemas, checks_calls=True))
        events = reader.feed(text, "stop")
        if reader.finish_reason != "tool_calls" or not all(
            isinstance(e, CallStart | Arguments) for e in events
        ):
            return []
        starts = [place for place, event in enumerate(events) if isinstance(event, CallStart)]
        return events if rules.parallel or len(starts) == 1 else events[: starts[1]]
