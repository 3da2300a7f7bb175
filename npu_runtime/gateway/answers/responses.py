"""The answer of OpenAI's /v1/responses."""

import json
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import orjson

from npu_runtime.chat.events import CallStart, Content, Event, Reasoning
from npu_runtime.errors import InvalidRequestError
from npu_runtime.gateway.answers.logprobs import chat_entry
from npu_runtime.gateway.answers.reading import Reading
from npu_runtime.gateway.answers.writer import Json, Writer, joined, named_event
from npu_runtime.gateway.failures import Failure
from npu_runtime.triton.updates import Update

if TYPE_CHECKING:
    from npu_runtime.chat.answer import AnswerPlan

# For each type of item, the name that the events of its text have.
_TEXT_EVENTS = {
    "message": "response.output_text",
    "reasoning": "response.reasoning_text",
    "function_call": "response.function_call_arguments",
}


@dataclass
class _Item:
    # Its type and id, and the keys that are known from its start.
    head: Json
    status: str = "in_progress"
    texts: list[str] = field(default_factory=list)
    logprobs: list[bytes] = field(default_factory=list)

    @property
    def kind(self) -> str:
        return str(self.head["type"])

    def part(self) -> Json:
        text = "".join(self.texts)
        if self.kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": joined(self.logprobs)}

    def describe(self) -> Json:
        if self.kind == "function_call":
            return self.head | {"status": self.status, "arguments": "".join(self.texts)}
        has_ended = self.status != "in_progress"
        return self.head | {"status": self.status, "content": [self.part()] if has_ended else []}


def _encode(key: str, value: object) -> bytes:
    """Unlike orjson, this takes any integer, and half of a surrogate pair."""
    try:
        return json.dumps(value, allow_nan=False).encode()
    except ValueError:
        raise InvalidRequestError(f"{key!r} holds a number that is not finite, which JSON lacks") from None


class ResponseWriter(Writer):
    def __init__(
        self,
        request_id: str,
        model: str,
        streams: bool,
        plan: "AnswerPlan",
        shows_reasoning: bool,
        settings: Json,
        namespaced: dict[str, Json],
    ) -> None:
        """`namespaced` has the namespace and own name of such functions, by the name that the model sees."""
        super().__init__(f"resp_{request_id}", model, streams)
        self._request_id = request_id
        self._plan = plan
        self._namespaced = namespaced
        self._shows_reasoning = shows_reasoning
        self._top_logprobs = settings["top_logprobs"]
        # The tools may be large, so they become JSON once, away from the event loop.
        self._settings = {key: _encode(key, value) for key, value in settings.items()}
        self._reading: Reading | None = None
        self._items: list[_Item] = []
        # The logprobs of tokens whose text the reader still holds back.
        self._logprobs: list[Json] = []
        self._num_events = 0
        self._events: list[bytes] = []

    def end(self) -> list[bytes]:
        assert self._reading
        status = "incomplete" if self._reading.finish_reason == "length" else "completed"
        self._close_item(status)
        if not self.streams:
            return [orjson.dumps(self._describe(status))]
        self._emit(f"response.{status}", {"response": self._describe(status)})
        return [self._take_events()]

    def fail(self, failure: Failure) -> bytes:
        self._close_item("incomplete")
        error = {
            "code": "server_error" if failure.status >= 500 else "invalid_prompt",
            "message": failure.message,
        }
        self._emit("response.failed", {"response": self._describe("failed") | {"error": error}})
        return self._take_events()

    def _write(self, prompt: int, update: Update) -> bytes:
        if self._reading is None:
            self._reading = Reading(self._plan, self._usage, self._shows_reasoning)
            self._emit("response.created", {"response": self._describe("in_progress")})
            self._emit("response.in_progress", {"response": self._describe("in_progress")})
        self._logprobs += [chat_entry(scores, self._top_logprobs) for scores in update.logprobs]
        for each in self._reading.feed(update):
            self._add_event(each)
        return self._take_events()

    def _add_event(self, each: Event) -> None:
        last_kind = self._items[-1].kind if self._items else None
        if isinstance(each, CallStart):
            names = self._namespaced.get(each.name, {"name": each.name})
            self._open_item("fc", {"type": "function_call", "call_id": each.id, **names})
            return
        if isinstance(each, Content) and last_kind != "message":
            self._open_item("msg", {"type": "message", "role": "assistant"})
        elif isinstance(each, Reasoning) and last_kind != "reasoning":
            self._open_item("rs", {"type": "reasoning", "summary": []})
        item = self._items[-1]
        item.texts.append(each.text)
        delta = self._place() | {"delta": each.text}
        if item.kind == "message":
            delta["logprobs"] = self._logprobs
            if self._logprobs:
                item.logprobs.append(self._hold(self._logprobs))
        self._logprobs = []
        self._emit(f"{_TEXT_EVENTS[item.kind]}.delta", delta)

    def _open_item(self, id_prefix: str, head: Json) -> None:
        self._close_item("completed")
        index = len(self._items)
        item = _Item({"id": f"{id_prefix}_{self._request_id}_{index}", **head})
        self._items.append(item)
        self._emit("response.output_item.added", {"output_index": index, "item": item.describe()})
        if item.kind != "function_call":
            self._emit("response.content_part.added", self._place() | {"part": item.part()})

    def _close_item(self, status: str) -> None:
        if not self._items:
            return
        item = self._items[-1]
        item.status = status
        text = "".join(item.texts)
        name = f"{_TEXT_EVENTS[item.kind]}.done"
        if item.kind == "function_call":
            self._emit(name, self._place() | {"name": item.head["name"], "arguments": text})
        else:
            logprobs = {"logprobs": joined(item.logprobs)} if item.kind == "message" else {}
            self._emit(name, self._place() | {"text": text} | logprobs)
            self._emit("response.content_part.done", self._place() | {"part": item.part()})
        self._emit(
            "response.output_item.done", {"output_index": len(self._items) - 1, "item": item.describe()}
        )

    def _place(self) -> Json:
        """How an event names the last item."""
        item = self._items[-1]
        place = {"item_id": item.head["id"], "output_index": len(self._items) - 1}
        return place if item.kind == "function_call" else place | {"content_index": 0}

    def _emit(self, name: str, data: Json) -> None:
        if self.streams:
            self._events.append(named_event({"type": name, "sequence_number": self._num_events, **data}))
            self._num_events += 1

    def _take_events(self) -> bytes:
        events = b"".join(self._events)
        self._events.clear()
        return events

    def _describe(self, status: str) -> Json:
        usage = self._usage
        counts = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
        }
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "completed_at": int(time.time()) if status == "completed" else None,
            "model": self._model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [item.describe() for item in self._items],
            "usage": None if status == "in_progress" else counts,
            **{key: orjson.Fragment(value) for key, value in self._settings.items()},
        }
