"""The body of OpenAI's /v1/responses, without the features that need stored state."""

from typing import Any, Literal

from pydantic import Field

from npu_runtime.chat.conversation import Conversation
from npu_runtime.errors import InvalidRequestError, UnsupportedRequestError
from npu_runtime.gateway.answers.responses import ResponseWriter
from npu_runtime.gateway.job import Job
from npu_runtime.gateway.requests.body import Context, Json, List
from npu_runtime.gateway.requests.chat import ConversationBody
from npu_runtime.gateway.requests.turns import Turns, refuse_several_answers
from npu_runtime.sampling.params import SamplingParams
from npu_runtime.validation import quote

_LOGPROBS = "message.output_text.logprobs"


class ResponseBody(ConversationBody):
    input: str | list[Any]
    instructions: str | None = None
    max_output_tokens: int | None = Field(default=None, ge=1)
    tools: list[Any] = Field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: Json = Field(default_factory=dict)
    reasoning: Json = Field(default_factory=dict)
    include: List[str] = Field(default_factory=list)
    top_logprobs: int = Field(default=0, ge=0)
    # A conversation that does not fit is refused with either value.
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: Json = Field(default_factory=dict)

    def conversation(self) -> Conversation:
        turns = Turns()
        if self.instructions:
            turns.add("system", self.instructions)
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        for item in items:
            _add_item(turns, item)
        return Conversation(
            turns.messages,
            [_function_of(tool) for tool in self.tools],
            _choice_of(self.tool_choice),
            self.parallel_tool_calls,
            self.variables(self.reasoning.get("effort")),
        )

    def prepare(self, context: Context) -> Job:
        if self.text.get("verbosity") not in (None, "medium"):
            raise UnsupportedRequestError("'verbosity' is not supported: the model has no such setting")
        text_format = self.text.get("format") or {"type": "text"}
        wants_logprobs = _LOGPROBS in self.include or self.top_logprobs > 0
        own = {
            "max_tokens": self.max_output_tokens,
            "logprobs": self.top_logprobs if wants_logprobs else None,
        }
        params = self.read_params(context, own, text_format)
        refuse_several_answers(params)
        chat = self.prepare_chat(context, params)
        writer = ResponseWriter(
            context.request_id,
            context.model_name,
            self.stream,
            chat.answer,
            self.include_reasoning,
            self._settings(params, text_format),
        )
        return self.job(context, chat, writer)

    def _settings(self, params: SamplingParams, text_format: Json) -> Json:
        """What a response repeats of its request."""
        return {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata,
            "parallel_tool_calls": self.parallel_tool_calls,
            "previous_response_id": None,
            "reasoning": {"effort": self.reasoning.get("effort"), "summary": None},
            "store": False,
            "temperature": params.temperature,
            "text": {"format": text_format},
            "tool_choice": self.tool_choice,
            "tools": self.tools,
            "top_logprobs": self.top_logprobs,
            "top_p": params.top_p,
            "truncation": "disabled",
        }


def _add_item(turns: Turns, item: Any) -> None:
    match item:
        case {"type": "function_call", "name": str(name), "call_id": str(call_id)}:
            turns.add_call(call_id, name, item.get("arguments") or "{}")
        case {"type": "function_call_output", "call_id": str(call_id)}:
            turns.add_result(call_id, _parts_of(item.get("output") or ""))
        case {"type": "reasoning"}:
            turns.add_reasoning(_reasoning_of(item.get("content") or item.get("summary") or []))
        case {"type": "item_reference"}:
            raise UnsupportedRequestError("the server stores no items, so send each one whole")
        case {"role": str(role), "content": content} if item.get("type") in (None, "message"):
            turns.add(role, _parts_of(content))
        case _:
            raise InvalidRequestError(
                "an item of 'input' is a message, reasoning, a function_call or a function_call_output, "
                f"with the keys that its type needs, unlike {quote(item)}"
            )


def _parts_of(content: Any) -> Any:
    """Renames the parts that hold text. The chat's own check refuses any other."""
    if not isinstance(content, list):
        return content
    parts = []
    for part in content:
        match part:
            case {"type": "input_text" | "output_text", "text": text} | {"type": "refusal", "refusal": text}:
                parts.append({"type": "text", "text": text})
            case _:
                parts.append(part)
    return parts


def _reasoning_of(parts: Any) -> str:
    texts = []
    for part in parts if isinstance(parts, list) else [parts]:
        match part:
            case {"text": str(text)}:
                texts.append(text)
            case _:
                raise InvalidRequestError(f"a part of reasoning needs a 'text', unlike {quote(part)}")
    return "\n".join(texts)


def _function_of(tool: Any) -> Json:
    match tool:
        case {"type": "function", "name": str()}:
            function = {key: tool[key] for key in ("name", "description", "parameters") if tool.get(key)}
            return {"type": "function", "function": function}
        case {"type": str(kind)} if kind != "function":
            raise UnsupportedRequestError(f"only tools of the type function are supported, not {quote(kind)}")
    raise InvalidRequestError(
        f"on this route a tool has its 'type' and 'name' at the top, unlike {quote(tool)}"
    )


def _choice_of(choice: str | Json) -> str | Json:
    match choice:
        case {"type": "function", "name": name}:
            return {"type": "function", "function": {"name": name}}
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            allowed = {"mode": mode, "tools": [_function_of(tool) for tool in tools]}
            return {"type": "allowed_tools", "allowed_tools": allowed}
    return choice
