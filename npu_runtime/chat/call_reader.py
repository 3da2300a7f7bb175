"""Reads the calls of one answer, in any format of `formats.py`."""

import random
import string
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from typing import Any

import regex

from npu_runtime.chat.argument_checks import arguments_fit, value_fits
from npu_runtime.chat.events import Arguments, CallStart, Event
from npu_runtime.chat.formats import (
    AFTER_EARLY_ARGUMENTS,
    BEFORE_EARLY_ARGUMENTS,
    WITHOUT_ARGUMENTS,
    CallFormat,
)
from npu_runtime.chat.phrases import (
    SPACE,
    openings_of,
    parts_of,
    pattern_of,
    patterns_around,
    slot_pattern,
    write_phrase,
)
from npu_runtime.chat.text_patterns import literal
from npu_runtime.chat.values import JsonValue, TaggedJsonValue, TaggedText
from npu_runtime.chat.variants import ALL_TYPES, ToolSchema, schema_of_property
from npu_runtime.engine.sections import WHITESPACE

# A call in JSON begins with one of these if it has no marker.
BARE_STARTS = ("{", "[")
_ID_CHARACTERS = string.ascii_letters + string.digits
_RANDOM = random.SystemRandom()
# A key with one of these may be read as another key.
_UNSAFE_KEY = regex.compile(r'[<>"\n]|^\s|\s$|^$')
_LATE_NAME = regex.compile(pattern_of(AFTER_EARLY_ARGUMENTS, {"NAME": '(?P<NAME>[^"]{1,256})'}))
_WITHOUT_ARGUMENTS = regex.compile(patterns_around(WITHOUT_ARGUMENTS, "NAME")[1])


@dataclass(frozen=True)
class _Patterns:
    # What stands before the name of a block's first call, and before that of a later one. Where the group
    # EARLY has matched, it stands before arguments that precede their name.
    first: regex.Pattern[str]
    later: regex.Pattern[str]
    after_name: regex.Pattern[str]
    # The markers after the arguments, in their order. Each may be missing.
    closers: list[regex.Pattern[str]]
    key: regex.Pattern[str] | None


@cache
def _patterns_of(calls: CallFormat) -> _Patterns:
    captures = {slot: f"(?P<{slot}>{slot_pattern(slot)})" for slot in ("ID", "INDEX", "IS_TEXT")}
    before_name, after_name = patterns_around(calls.head, "NAME", captures)
    marker = pattern_of(calls.marker)
    bare = pattern_of(calls.begin) + before_name
    head = before_name
    if calls.is_json:
        head = f"(?:{head}|(?P<EARLY>{pattern_of('{' + BEFORE_EARLY_ARGUMENTS)}))"
    marked = marker + pattern_of(calls.begin) + head
    later = [marked]
    if calls.head_is_marked or calls.separator.strip():
        later.append(pattern_of(calls.separator) + head)
    first = f"{marked}|{bare}" if before_name.replace(SPACE, "") else marked
    closers = [*parts_of(calls.tail), *filter(None, [pattern_of(calls.end)])]
    key = calls.tags and pattern_of(calls.tags.start, captures | {"KEY": r"(?P<KEY>[^\n]{1,1024}?)"})
    return _Patterns(
        first=regex.compile(first),
        later=regex.compile("|".join(later)),
        # The next sign shows that the name and all optional parts of the head have ended.
        after_name=regex.compile(rf"{after_name}(?={SPACE}{'<' if calls.tags else '[{]'})"),
        closers=[regex.compile(rf"{each}(?!\A)") for each in closers],
        key=regex.compile(key) if key else None,
    )


class CallReader:
    """`feed` takes the text from a call's start on, and gives back what follows the block or is no call."""

    def __init__(self, calls: CallFormat, schemas: dict[str, Any], checks_all: bool) -> None:
        """With `checks_all`, no grammar has vouched for the calls, so each is checked against its schema."""
        self.num_calls = 0
        # Whether a call has been cut short, or does not fit its schema.
        self.is_broken = False
        self._format = calls
        self._patterns = _patterns_of(calls)
        self._schemas = schemas
        self._checks_all = checks_all
        self._ids: set[str] = set()
        self._events: list[Event] = []
        self._text = ""
        # Each step reads from `_text`, and returns whether to go on.
        self._step: Callable[[bool], bool] = self._read_first_head

        # Of the current call:
        self._name = ""
        self._arguments: list[str] = []
        self._needs_check = False
        self._is_open = False
        self._closers: list[regex.Pattern[str]] = []
        self._value: JsonValue | TaggedJsonValue | TaggedText = JsonValue()

    def feed(self, text: str, is_last: bool) -> tuple[list[Event], str | None]:
        self._text += text
        while self._step(is_last):
            pass
        self.is_broken |= is_last and self._is_open
        events = self._events
        self._events = []
        if self._step != self._end_block:
            return events, None
        self._step = self._read_first_head
        rest = self._text
        self._text = ""
        return events, rest

    def _read_first_head(self, is_last: bool) -> bool:
        has_marker = self._text.lstrip(WHITESPACE).startswith(openings_of(self._format.marker))
        started = self._start_call(self._patterns.first, is_bare=not has_marker)
        if started is None and is_last:
            # Without a marker, what has come so far may as well be content.
            self.is_broken |= has_marker or not self._text.startswith(BARE_STARTS)
            self._text = "" if self.is_broken else self._text
        if started is False or (started is None and is_last):
            self._step = self._end_block
        return bool(started)

    def _start_call(self, before_name: regex.Pattern[str], is_bare: bool = False) -> bool | None:
        """Returns whether the text begins with a call's head, or None if it is too early to say."""
        before = before_name.match(self._text.lstrip(WHITESPACE), partial=True)
        if before is None or before.partial:
            return None if before else False
        rest = before.string[before.end() :]
        if before.groupdict().get("EARLY"):
            self._end_call()
            self._open_call()
            self._text = rest
            self._step = self._read_early_arguments
            return True
        heads = [self._patterns.after_name]
        if self._format.is_json and not is_bare:
            heads.append(_WITHOUT_ARGUMENTS)
        may_match = False
        for name, head in product(self._schemas, heads):
            after = rest.startswith(name) and head.match(rest, len(name), partial=True)
            if after and not after.partial:
                self._end_call()
                self._open_call()
                self._name_call(name, after.groupdict())
                self._text = rest[after.end() :]
                if head is _WITHOUT_ARGUMENTS:
                    self._write("{}")
                    self._end_arguments()
                return True
            may_match |= bool(after) or name.startswith(rest)
        return None if may_match else False

    def _read_early_arguments(self, is_last: bool) -> bool:
        """They are held back, since a call's first event has its name."""
        written, rest = self._value.feed(self._text)
        self._arguments.append(written)
        self._text = rest or ""
        if rest is not None:
            self._step = self._read_late_name
        return rest is not None

    def _read_late_name(self, is_last: bool) -> bool:
        found = _LATE_NAME.match(self._text, partial=True)
        if found and found.partial:
            return False
        if not found or found["NAME"] not in self._schemas:
            self._step = self._discard
            return True
        self._text = self._text[found.end() :]
        self._name_call(found["NAME"], {})
        self._events.append(Arguments("".join(self._arguments)))
        self._end_arguments()
        return True

    def _name_call(self, name: str, slots: dict[str, str | None]) -> None:
        self._events.append(CallStart(name, self._new_id(name, slots)))
        self.num_calls += 1
        self._name = name

    def _open_call(self) -> None:
        self._arguments = []
        self._needs_check = self._checks_all
        self._is_open = True
        self._closers = self._patterns.closers
        self._value = JsonValue()
        self._step = self._read_key if self._format.tags else self._read_value

    def _new_id(self, name: str, slots: dict[str, str | None]) -> str:
        """Keeps what the model wrote, since its template will show it that again, but never repeats an id."""
        call_id = slots.get("ID")
        index = int(slots.get("INDEX") or 0)
        while call_id is None or call_id in self._ids:
            characters = "".join(_RANDOM.choices(_ID_CHARACTERS, k=self._format.id_length))
            form = self._format.id_form.replace("RANDOM", characters)
            call_id = write_phrase(form, {"NAME": name, "INDEX": str(index)}) if "INDEX" in slots else form
            index += 1
        self._ids.add(call_id)
        return call_id

    def _read_key(self, is_last: bool) -> bool:
        assert self._patterns.key
        self._text = self._text.lstrip(WHITESPACE)
        tag = self._patterns.key.match(self._text, partial=True)
        if tag is None:
            self._step = self._read_closers
            return True
        if tag.partial:
            return False
        self._text = self._text[tag.end() :]
        self._write(f"{', ' if self._arguments else '{'}{literal(tag['KEY'])}: ")
        self._value = self._tagged_value(tag["KEY"], tag.groupdict().get("IS_TEXT"))
        self._step = self._read_value
        return True

    def _tagged_value(self, key: str, is_text: str | None) -> TaggedJsonValue | TaggedText:
        """Values between tags have no quotes, so the schema says which are text, unless the tag does."""
        tags = self._format.tags
        assert tags
        tool = self._tool_schema()
        objects = tool.objects()
        schema = {"anyOf": [schema_of_property(each, key) for each in objects]}
        types = {name for variant in tool.variants(schema) for name in variant["type"]}
        if is_text == "false" or (is_text is None and "string" not in types):
            value: TaggedJsonValue | TaggedText = TaggedJsonValue(tags)
        else:
            other_types = set() if is_text else types - {"string"}
            value = TaggedText(tags, other_types, partial(value_fits, self._tool_schema(), schema))
        # In these rare cases the grammar may have read the text in another way than this reader does.
        self._needs_check |= (
            len(objects) > 1
            or "patternProperties" in objects[0]
            or any(map(_UNSAFE_KEY.search, objects[0].get("properties", ())))
            or ({"string"} < types < ALL_TYPES and not types.isdisjoint(("array", "object")))
        )
        return value

    def _read_value(self, is_last: bool) -> bool:
        written, rest = self._value.feed(self._text)
        self._write(written)
        self._text = rest or ""
        if rest is None:
            return False
        if self._format.tags:
            # In text with a pattern or a length, the grammar knows no other end than the closing tag.
            self._needs_check |= isinstance(self._value, TaggedText) and self._value.lacks_closing_tag
            self._step = self._read_key
        else:
            self._end_arguments()
        return True

    def _end_arguments(self) -> None:
        self._end_call()
        self._step = self._read_closers

    def _read_closers(self, is_last: bool) -> bool:
        self._text = self._text.lstrip(WHITESPACE)
        if not self._text:
            return False
        started = self._start_call(self._patterns.later)
        if started or (started is None and not is_last):
            return bool(started)
        if started is False and not self._closers:
            self._step = self._end_block
            return False
        may_match = False
        for place, closer in enumerate(self._closers):
            found = closer.match(self._text, partial=True)
            if found and not found.partial:
                self._end_call()
                self._text = self._text[found.end() :]
                self._closers = self._closers[place + 1 :]
                if self._format.end and not self._closers:
                    self._step = self._end_block
                return True
            may_match |= bool(found)
        if is_last or not may_match:
            self.is_broken = True
            self._step = self._discard
        return self._step == self._discard

    def _end_block(self, is_last: bool) -> bool:
        return False

    def _discard(self, is_last: bool) -> bool:
        self._text = ""
        return False

    def _write(self, text: str) -> None:
        if text:
            self._arguments.append(text)
            self._events.append(Arguments(text))

    def _end_call(self) -> None:
        if not self._is_open:
            return
        self._is_open = False
        if self._format.tags:
            self._write("}" if self._arguments else "{}")
        if self._needs_check and not arguments_fit(self._tool_schema(), "".join(self._arguments)):
            self.is_broken = True

    def _tool_schema(self) -> ToolSchema:
        return ToolSchema(self._name, self._schemas[self._name])
