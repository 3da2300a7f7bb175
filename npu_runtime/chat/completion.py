"""A chat's whole answer, as the Python API returns it."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from npu_runtime.chat.events import Arguments, CallStart, Content, Reasoning
from npu_runtime.engine.completion import Completion

if TYPE_CHECKING:
    from npu_runtime.chat.reader import AnswerReader


@dataclass
class ToolCall:
    id: str
    name: str
    # As JSON text. It may be incomplete if the answer ended with "length".
    arguments: str = ""


@dataclass
class ChatCompletion(Completion):
    """`text` is all that the model wrote. The fields below hold its parts, without their markup."""

    # "stop", "length" or "tool_calls"
    finish_reason: str | None = None  # type: ignore[assignment]
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    @property
    def message(self) -> dict[str, Any]:
        """The answer in OpenAI's form, to be appended to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["content"] = self.content or None
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in self.tool_calls
            ]
        return message


def read_answer(completion: Completion, reader: "AnswerReader") -> ChatCompletion:
    answer = ChatCompletion(**vars(completion))
    events = reader.feed(completion.text, completion.finish_reason)
    answer.finish_reason = reader.finish_reason
    answer.stop_reason = reader.stop_reason or completion.stop_reason
    for event in events:
        match event:
            case Content(text):
                answer.content += text
            case Reasoning(text):
                answer.reasoning += text
            case CallStart(name, call_id):
                answer.tool_calls.append(ToolCall(call_id, name))
            case Arguments(text):
                answer.tool_calls[-1].arguments += text
    return answer
