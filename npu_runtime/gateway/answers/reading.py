"""Reads one answer of a chat for any of the three APIs, and counts its reasoning."""

from typing import TYPE_CHECKING

from npu_runtime.chat.events import Event, Reasoning
from npu_runtime.gateway.answers.writer import Usage
from npu_runtime.triton.updates import Update

if TYPE_CHECKING:
    from npu_runtime.chat.answer import AnswerPlan


class Reading:
    def __init__(self, plan: "AnswerPlan", usage: Usage, shows_reasoning: bool) -> None:
        self._reader = plan.reader()
        self._usage = usage
        self._shows_reasoning = shows_reasoning
        # The tokens since the last text. They may be a tag, or part of a character.
        self._silent_tokens = 0
        # The stop string that ended the content.
        self.stop_reason: str | None = None

    @property
    def finish_reason(self) -> str:
        """Once the answer has ended: stop, length or tool_calls."""
        return str(self._reader.finish_reason)

    def feed(self, update: Update) -> list[Event]:
        events = self._reader.feed(update.text, update.finish_reason)
        if update.finish_reason:
            self.stop_reason = self._reader.stop_reason or update.stop_reason
        self._silent_tokens += len(update.token_ids)
        if not events:
            return events
        if isinstance(events[0], Reasoning):
            self._usage.reasoning_tokens += self._silent_tokens
        self._silent_tokens = 0
        if self._shows_reasoning:
            return events
        return [each for each in events if not isinstance(each, Reasoning)]
