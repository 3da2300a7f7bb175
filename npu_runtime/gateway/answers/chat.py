"""The answer of /v1/chat/completions."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import orjson

from npu_runtime.chat.events import Arguments, CallStart, Content, Event, Reasoning
from npu_runtime.gateway.answers.logprobs import chat_entry, with_finite_values
from npu_runtime.gateway.answers.openai import ChoicesWriter, Options
from npu_runtime.gateway.answers.reading import Reading
from npu_runtime.gateway.answers.writer import Json, joined
from npu_runtime.triton.updates import Update

if TYPE_CHECKING:
    from npu_runtime.chat.answer import AnswerPlan


@dataclass
class _Choice:
    reading: Reading
    has_begun: bool = False
    num_calls: int = 0
    # These hold what is not yet sent.
    events: list[Event] = field(default_factory=list)
    logprobs: list[bytes] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)


class ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self,
        request_id: str,
        model: str,
        streams: bool,
        options: Options,
        plan: "AnswerPlan",
        shows_reasoning: bool,
    ) -> None:
        super().__init__(request_id, model, streams, options)
        self._plan = plan
        self._shows_reasoning = shows_reasoning
        self._choices: dict[int, _Choice] = {}
        self._prompt_logprobs: list[bytes] = []

    def _write(self, prompt: int, update: Update) -> bytes:
        if update.prompt_logprobs:
            self._prompt_logprobs.append(self._hold(list(map(with_finite_values, update.prompt_logprobs))))
            return b""
        is_first = not self._choices
        if update.answer not in self._choices:
            self._choices[update.answer] = _Choice(Reading(self._plan, self._usage, self._shows_reasoning))
        choice = self._choices[update.answer]
        self._take(choice, update)
        if self.streams:
            has_news = choice.events or choice.logprobs or choice.token_ids or update.finish_reason
            if choice.has_begun and not has_news:
                return b""
            extras = self._whole_extras() if is_first else None
            return self._chunk(self._describe(choice, update, "delta"), extras)
        if update.finish_reason:
            self._ended[update.answer] = orjson.dumps(self._describe(choice, update, "message"))
        return b""

    def _whole_extras(self) -> Json:
        """A stream has these in its first chunk."""
        extras: Json = {}
        if self._options.returns_prompt_logprobs:
            extras["prompt_logprobs"] = joined(self._prompt_logprobs)
        if self._options.returns_token_ids:
            extras["prompt_token_ids"] = self._prompts[0].tolist()
        return extras

    def _take(self, choice: _Choice, update: Update) -> None:
        options = self._options
        choice.events += choice.reading.feed(update)
        if options.returns_token_ids:
            choice.token_ids += update.token_ids
        if update.logprobs:
            top = options.top_logprobs or 0
            entries = [chat_entry(scores, top, options.names_tokens_by_id) for scores in update.logprobs]
            choice.logprobs.append(orjson.dumps(entries)[1:-1] if self.streams else self._hold(entries))

    def _describe(self, choice: _Choice, update: Update, key: str) -> Json:
        """Describes all that is unsent, under `key`, and forgets it."""
        described: Json = {
            "index": update.answer,
            key: self._message(choice),
            "logprobs": None if self._options.top_logprobs is None else {"content": joined(choice.logprobs)},
            "finish_reason": None,
        }
        if update.finish_reason:
            described["finish_reason"] = choice.reading.finish_reason
            described["stop_reason"] = choice.reading.stop_reason
        if self._options.returns_token_ids:
            described["token_ids"] = choice.token_ids
        choice.has_begun = True
        choice.events = []
        choice.logprobs = []
        choice.token_ids = []
        return described

    def _message(self, choice: _Choice) -> Json:
        content: list[str] = []
        reasoning: list[str] = []
        # Each call, with the pieces of its arguments.
        calls: list[tuple[Json, list[str]]] = []
        for each in choice.events:
            match each:
                case Content(text):
                    content.append(text)
                case Reasoning(text):
                    reasoning.append(text)
                case CallStart(name, call_id):
                    call: Json = {"index": choice.num_calls, "id": call_id, "type": "function"}
                    calls.append((call | {"function": {"name": name}}, []))
                    choice.num_calls += 1
                case Arguments(text):
                    if not calls:
                        calls.append(({"index": choice.num_calls - 1, "function": {}}, []))
                    calls[-1][1].append(text)
        message: dict[str, Any] = {} if choice.has_begun else {"role": "assistant", "content": ""}
        if content:
            message["content"] = "".join(content)
        if reasoning:
            # Clients read one name or the other.
            message["reasoning_content"] = "".join(reasoning)
            message["reasoning"] = message["reasoning_content"]
        for call, pieces in calls:
            call["function"]["arguments"] = "".join(pieces)
            message.setdefault("tool_calls", []).append(call)
            if not self.streams:
                del call["index"]
                message["content"] = message["content"] or None
        return message
