"""Puts an answer's pieces into OpenAI's shapes: one chunk for each, or one choice for them all."""

import uuid
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from npu_runtime.gateway.reader import AnswerReader
from npu_runtime.gateway.upstream import Piece

# JSON has no minus infinity. OpenAI sends this.
_LOWEST_LOGPROB = -9999.0

Json = dict[str, Any]


class Choice(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, top_logprobs: int | None) -> None:
        self._top_logprobs = top_logprobs

    @abstractmethod
    def chunk(self, piece: Piece) -> Json: ...

    def whole(self, piece: Piece) -> Json:
        return self.chunk(piece)


class TextChoice(Choice):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, top_logprobs: int | None, echoed: str) -> None:
        super().__init__(top_logprobs)
        self._echoed, self._offset = echoed, 0

    def chunk(self, piece: Piece) -> Json:
        text, self._echoed = self._echoed + piece.text, ""
        logprobs = None if self._top_logprobs is None else self._logprobs(piece)
        return {
            "index": piece.choice,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": piece.finish_reason,
        }

    def _logprobs(self, piece: Piece) -> Json:
        tokens, offsets = [entries[0]["decoded_token"] for entries in piece.logprobs], []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += len(token)
        return {
            "tokens": tokens,
            "token_logprobs": [_logprob(entries[0]) for entries in piece.logprobs],
            "top_logprobs": [
                {each["decoded_token"]: _logprob(each) for each in entries} for entries in piece.logprobs
            ],
            "text_offset": offsets,
        }


class ChatChoice(Choice):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, top_logprobs: int | None, reader: AnswerReader) -> None:
        super().__init__(top_logprobs)
        self._reader, self._has_begun = reader, False

    def chunk(self, piece: Piece) -> Json:
        first_call = self._reader.num_calls
        read = self._reader.feed(piece.text, is_last=piece.finish_reason is not None)
        calls = [
            {"index": index, "id": f"call_{uuid.uuid4().hex}", "type": "function", "function": call._asdict()}
            for index, call in enumerate(read.calls, first_call)
        ]
        parts = {"content": read.content, "reasoning_content": read.reasoning, "tool_calls": calls}
        delta = {} if self._has_begun else {"role": "assistant", "content": ""}
        self._has_begun = True
        made_calls = piece.finish_reason == "stop" and self._reader.num_calls
        return {
            "index": piece.choice,
            "delta": delta | {name: part for name, part in parts.items() if part},
            "logprobs": None
            if self._top_logprobs is None
            else {"content": list(map(self._scored, piece.logprobs))},
            "finish_reason": "tool_calls" if made_calls else piece.finish_reason,
        }

    def whole(self, piece: Piece) -> Json:
        choice = self.chunk(piece)
        choice["message"] = message = choice.pop("delta")
        for call in message.get("tool_calls", ()):
            del call["index"]
            message["content"] = message["content"] or None
        return choice

    def _scored(self, entries: list[Json]) -> Json:
        likeliest = sorted(entries, key=lambda entry: entry["rank"])[: self._top_logprobs]
        return _token(entries[0]) | {"top_logprobs": list(map(_token, likeliest))}


def _logprob(entry: Json) -> float:
    return max(_LOWEST_LOGPROB, float(entry["logprob"]))


def _token(entry: Json) -> Json:
    text = entry["decoded_token"]
    # The engine does not say which bytes a part of a character has.
    return {
        "token": text,
        "logprob": _logprob(entry),
        "bytes": None if "\ufffd" in text else list(text.encode()),
    }
