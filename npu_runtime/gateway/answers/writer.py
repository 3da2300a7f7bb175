"""Turns the updates of a request's answers into the bytes of an HTTP body."""

import time
from abc import ABC, abstractmethod
from array import array
from dataclasses import dataclass
from typing import Any

import orjson

from npu_runtime.gateway.failures import Failure
from npu_runtime.triton.updates import Update

Json = dict[str, Any]


@dataclass
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    # The tokens of each step that gave reasoning, and of the steps before it that gave no text.
    reasoning_tokens: int = 0


class Writer(ABC):
    def __init__(self, answer_id: str, model: str, streams: bool) -> None:
        self.streams = streams
        # The bytes of logprobs that wait for the end of an answer.
        self.held_bytes = 0
        self._id = answer_id
        self._model = model
        self._created = int(time.time())
        self._usage = Usage()
        self._prompts: list[array[int]] = []
        self._answers_per_prompt = 1

    def expect(self, prompts: list["array[int]"], answers_per_prompt: int) -> None:
        self._prompts = prompts
        self._answers_per_prompt = answers_per_prompt
        self._usage.prompt_tokens = sum(map(len, prompts))

    def add(self, prompt: int, update: Update) -> bytes:
        """Takes an update of an answer to that prompt. Returns the events to send, if this is a stream."""
        self._usage.cached_tokens += update.cached_tokens
        self._usage.output_tokens += len(update.token_ids)
        return self._write(prompt, update)

    @abstractmethod
    def end(self) -> list[bytes]:
        """The last events of a stream, or else the whole body."""

    @abstractmethod
    def fail(self, failure: Failure) -> bytes:
        """The events that end a stream after an error."""

    @abstractmethod
    def _write(self, prompt: int, update: Update) -> bytes: ...

    def _hold(self, values: list[Any]) -> bytes:
        """The JSON of some items of a list, without its brackets. As objects they would be far larger."""
        held = orjson.dumps(values)[1:-1]
        self.held_bytes += len(held)
        return held


def joined(held: list[bytes]) -> orjson.Fragment:
    """The list whose items were held."""
    return orjson.Fragment(b"".join((b"[", b",".join(filter(None, held)), b"]")))


def event(data: Json) -> bytes:
    return b"data: " + orjson.dumps(data) + b"\n\n"


def named_event(data: Json) -> bytes:
    return f"event: {data['type']}\n".encode() + event(data)
