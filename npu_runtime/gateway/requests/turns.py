"""Joins the items of Responses, or the blocks of Messages, into the messages of a chat."""

from typing import Any

from npu_runtime.errors import UnsupportedRequestError
from npu_runtime.sampling.params import SamplingParams


class Turns:
    """Reasoning, text and calls that follow each other become one message of the assistant."""

    def __init__(self) -> None:
        self.messages: list[dict[str, Any]] = []

    def add(self, role: str, content: Any) -> None:
        if role.lower() != "assistant":
            self.messages.append({"role": role, "content": content})
            return
        message = self._assistant()
        if message["content"] is None:
            message["content"] = []
        message["content"] += content if isinstance(content, list) else [content]

    def add_reasoning(self, text: str) -> None:
        if text:
            message = self._assistant()
            # Joining the texts would copy them again for each one.
            if "reasoning_content" in message:
                message = self._start_assistant()
            message["reasoning_content"] = text

    def add_call(self, call_id: str, name: str, arguments: Any) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._assistant().setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str, content: Any) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": content})

    def _assistant(self) -> dict[str, Any]:
        if self.messages and self.messages[-1]["role"] == "assistant":
            return self.messages[-1]
        return self._start_assistant()

    def _start_assistant(self) -> dict[str, Any]:
        self.messages.append({"role": "assistant", "content": None})
        return self.messages[-1]


def refuse_several_answers(params: SamplingParams) -> None:
    """Responses and Messages have a place neither for a second answer nor for the prompt's logprobs."""
    if params.n > 1 or params.prompt_logprobs is not None:
        raise UnsupportedRequestError("'n' and 'prompt_logprobs' need the route /v1/chat/completions")
