"""The answer of Anthropic's /v1/messages."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import orjson
import pydantic_core

from npu_runtime.chat.events import Arguments, CallStart, Content, Event, Reasoning
from npu_runtime.gateway.answers.reading import Reading
from npu_runtime.gateway.answers.writer import Json, Writer, named_event
from npu_runtime.gateway.failures import Failure
from npu_runtime.triton.updates import Update

if TYPE_CHECKING:
    from npu_runtime.chat.answer import AnswerPlan

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# For each type of block, the type of its deltas and the key of their text.
_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}


@dataclass
class _Block:
    start: Json
    texts: list[str] = field(default_factory=list)

    def whole(self, is_cut: bool) -> Json:
        kind = self.start["type"]
        text = "".join(self.texts)
        if kind != "tool_use":
            return self.start | {kind: text}
        return self.start | {"input": orjson.Fragment(_complete_part(text) if is_cut else text)}


def _complete_part(arguments: str) -> bytes:
    """A call that was cut short keeps the arguments that are complete."""
    try:
        parsed = pydantic_core.from_json(arguments, allow_partial=True)
    except ValueError:
        return b"{}"
    return pydantic_core.to_json(parsed, inf_nan_mode="null")


class MessageWriter(Writer):
    def __init__(
        self, request_id: str, model: str, streams: bool, plan: "AnswerPlan", shows_reasoning: bool
    ) -> None:
        super().__init__(f"msg_{request_id}", model, streams)
        self._plan = plan
        self._shows_reasoning = shows_reasoning
        self._reading: Reading | None = None
        self._blocks: list[_Block] = []
        self._stop: Json = {"stop_reason": None, "stop_sequence": None}

    def end(self) -> list[bytes]:
        if not self.streams:
            is_cut = self._stop["stop_reason"] == "max_tokens"
            return [orjson.dumps(self._describe([block.whole(is_cut) for block in self._blocks]))]
        events = [
            *self._close_block(),
            {"type": "message_delta", "delta": self._stop, "usage": self._describe_usage()},
            {"type": "message_stop"},
        ]
        return list(map(named_event, events))

    def fail(self, failure: Failure) -> bytes:
        return named_event(failure.for_anthropic())

    def _write(self, prompt: int, update: Update) -> bytes:
        events = []
        if self._reading is None:
            self._reading = Reading(self._plan, self._usage, self._shows_reasoning)
            events.append({"type": "message_start", "message": self._describe([])})
        for each in self._reading.feed(update):
            events += self._add_event(each)
        if update.finish_reason:
            reason = _STOP_REASONS[self._reading.finish_reason]
            if reason == "end_turn" and self._reading.stop_reason:
                self._stop = {"stop_reason": "stop_sequence", "stop_sequence": self._reading.stop_reason}
            else:
                self._stop = {"stop_reason": reason, "stop_sequence": None}
        return b"".join(map(named_event, events)) if self.streams else b""

    def _add_event(self, each: Event) -> list[Json]:
        last_kind = self._blocks[-1].start["type"] if self._blocks else None
        events = []
        match each:
            case CallStart(name, call_id):
                return self._open_block({"type": "tool_use", "id": call_id, "name": name, "input": {}})
            case Content() if last_kind != "text":
                events = self._open_block({"type": "text", "text": ""})
            case Reasoning() if last_kind != "thinking":
                events = self._open_block({"type": "thinking", "thinking": "", "signature": ""})
            case Content() | Reasoning() | Arguments():
                pass
        block = self._blocks[-1]
        if not self.streams:
            block.texts.append(each.text)
        kind, key = _DELTAS[block.start["type"]]
        delta = {"type": kind, key: each.text}
        return [*events, {"type": "content_block_delta", "index": len(self._blocks) - 1, "delta": delta}]

    def _open_block(self, start: Json) -> list[Json]:
        events = self._close_block()
        events.append({"type": "content_block_start", "index": len(self._blocks), "content_block": start})
        self._blocks.append(_Block(start))
        return events

    def _close_block(self) -> list[Json]:
        return [{"type": "content_block_stop", "index": len(self._blocks) - 1}] if self._blocks else []

    def _describe(self, content: list[Json]) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": content,
            **self._stop,
            "usage": self._describe_usage(),
        }

    def _describe_usage(self) -> Json:
        """In this API, the three counts of input add up to the prompt."""
        usage = self._usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.output_tokens,
        }
