"""What completions and chat completions share: a list of choices, chunks of one choice, and the usage."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import orjson

from npu_runtime.gateway.answers.writer import Json, Writer, event
from npu_runtime.gateway.failures import Failure

_DONE = b"data: [DONE]\n\n"


@dataclass(frozen=True)
class Options:
    # None if the request asks for no logprobs.
    top_logprobs: int | None = None
    include_usage: bool = False
    continuous_usage: bool = False
    returns_prompt_logprobs: bool = False
    returns_token_ids: bool = False
    names_tokens_by_id: bool = False


class ChoicesWriter(Writer):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, request_id: str, model: str, streams: bool, options: Options) -> None:
        super().__init__(f"{self.id_prefix}-{request_id}", model, streams)
        self._options = options
        self._head = {
            "id": self._id,
            "object": self.chunk_object if streams else self.whole_object,
            "created": self._created,
            "model": model,
        }
        # The JSON of each choice that has ended, by its index, unless this is a stream.
        self._ended: dict[int, bytes] = {}

    def end(self) -> list[bytes]:
        if self.streams:
            usage = event(self._head | {"choices": [], "usage": self._describe_usage()})
            return [usage, _DONE] if self._options.include_usage else [_DONE]
        rest = orjson.dumps(self._head | self._whole_extras() | {"usage": self._describe_usage()})
        # The choices may have many megabytes, so they are sent as they are.
        parts = [b'{"choices":[']
        for index in sorted(self._ended):
            parts += [b",", self._ended[index]] if index else [self._ended[index]]
        return [*parts, b"],", rest[1:]]

    def fail(self, failure: Failure) -> bytes:
        return event(failure.for_openai()) + _DONE

    @abstractmethod
    def _whole_extras(self) -> Json:
        """Further keys of an answer that is not streamed."""

    def _chunk(self, choice: Json, extras: Json | None = None) -> bytes:
        chunk = {**self._head, "choices": [choice]}
        if extras:
            chunk |= extras
        if self._options.continuous_usage:
            chunk["usage"] = self._describe_usage()
        return event(chunk)

    def _describe_usage(self) -> Json:
        usage = self._usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }
