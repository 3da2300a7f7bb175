"""Splits an answer into reasoning, content and tool calls, the same way however its text is cut."""

from collections.abc import Callable
from dataclasses import dataclass, field

from npu_runtime.gateway.tools import CALL_END, CALL_START, ToolCall, Tools

THINK_START, THINK_END = "<think>", "</think>"


@dataclass
class Delta:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class AnswerReader:
    def __init__(self, tools: Tools | None, is_thinking: bool, may_think: bool) -> None:
        """`is_thinking` if the prompt has opened the reasoning."""
        self.num_calls = 0
        self._tools = tools
        self._held = ""
        # Whitespace beside a tag is layout, and belongs to neither side.
        self._after_tag = is_thinking
        # Each state takes what it can, and returns whether another state has followed.
        self._state: Callable[[Delta, bool], bool] = (
            self._reasoning if is_thinking else self._opening if may_think else self._content
        )

    def feed(self, text: str, is_last: bool) -> Delta:
        self._held += text
        delta = Delta()
        while self._state(delta, is_last):
            pass
        return delta

    def _opening(self, delta: Delta, is_last: bool) -> bool:
        start = self._held.lstrip()
        if start.startswith(THINK_START):
            self._held, self._after_tag, self._state = start.removeprefix(THINK_START), True, self._reasoning
        elif is_last or not THINK_START.startswith(start):
            self._state = self._content
        return self._state != self._opening

    def _reasoning(self, delta: Delta, is_last: bool) -> bool:
        text, ended = self._take_until(THINK_END, is_last)
        delta.reasoning += text
        if ended:
            self._state = self._content
        return ended

    def _content(self, delta: Delta, is_last: bool) -> bool:
        text, calls = self._take_until(CALL_START if self._tools else None, is_last)
        delta.content += text
        if calls:
            self._state = self._call
        return calls

    def _call(self, delta: Delta, is_last: bool) -> bool:
        assert self._tools
        text, end, rest = self._held.partition(CALL_END)
        if not (end or is_last):
            return False
        self._held, self._state = rest, self._content
        if not (call := self._tools.parse(text)):
            delta.content += CALL_START + text + end
        elif self._tools.several or not self.num_calls:
            delta.calls.append(call)
            self.num_calls += 1
        return True

    def _take_until(self, tag: str | None, is_last: bool) -> tuple[str, bool]:
        """The text before the tag, and whether that was met. Holds back what may lead up to it."""
        held = self._held.lstrip() if self._after_tag else self._held
        self._after_tag &= not held
        if tag and tag in held:
            text, _, self._held = held.partition(tag)
            self._after_tag = True
            return text.rstrip(), True
        cut = len(held)
        if tag and not is_last:
            begun = next(length for length in reversed(range(len(tag))) if held.endswith(tag[:length]))
            cut = len(held[: cut - begun].rstrip())
        self._held = held[cut:]
        return held[:cut], False
