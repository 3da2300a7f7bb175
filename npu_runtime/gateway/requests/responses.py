"""The body of OpenAI's /v1/responses, without the features that need stored state."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from npu_runtime.chat.conversation import Conversation
from npu_runtime.errors import InvalidRequestError, UnsupportedRequestError
from npu_runtime.gateway.answers.responses import ResponseWriter
from npu_runtime.gateway.job import Job
from npu_runtime.gateway.requests.body import Context, Json, List, Section
from npu_runtime.gateway.requests.chat import FUNCTION_KEYS, ConversationBody
from npu_runtime.gateway.requests.keys import refuse_near_misses
from npu_runtime.gateway.requests.turns import Turns, refuse_several_answers
from npu_runtime.sampling.params import SamplingParams
from npu_runtime.validation import quote

_LOGPROBS = "message.output_text.logprobs"


class _Text(Section):
    subject = "the request, in 'text'"

    format: Json = Field(default_factory=dict)
    verbosity: str = "medium"


class _Reasoning(Section):
    subject = "the request, in 'reasoning'"

    effort: str | None = None
    mode: Literal["standard"] = "standard"


class ResponseBody(ConversationBody):
    input: str | list[Any]
    instructions: str | None = None
    max_output_tokens: int | None = Field(default=None, ge=1)
    tools: list[Any] = Field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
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
            [_function_of(tool, namespace) for namespace, tool in self._tools()],
            _choice_of(self.tool_choice),
            self.parallel_tool_calls,
            self.variables(self.reasoning.effort),
        )

    def prepare(self, context: Context) -> Job:
        if self.text.verbosity != "medium":
            raise UnsupportedRequestError("'verbosity' is not supported: the model has no such setting")
        text_format = self.text.format or {"type": "text"}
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
            {
                _full_name(namespace, tool["name"]): {"namespace": namespace, "name": tool["name"]}
                for namespace, tool in self._tools()
                if namespace
            },
        )
        return self.job(context, chat, writer)

    def _tools(self) -> Iterator[tuple[str, Any]]:
        """Each tool with its namespace, which is empty for most."""
        for tool in self.tools:
            match tool:
                case {"type": "namespace", "name": str(namespace), "tools": list(members)}:
                    yield from ((namespace, member) for member in members)
                case {"type": "namespace"}:
                    raise InvalidRequestError(f"a namespace needs a 'name' and 'tools', unlike {quote(tool)}")
                case _:
                    yield "", tool

    def _settings(self, params: SamplingParams, text_format: Json) -> Json:
        """What a response repeats of its request."""
        return {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata,
            "parallel_tool_calls": self.parallel_tool_calls,
            "previous_response_id": None,
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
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
            turns.add_call(call_id, _full_name(item.get("namespace"), name), item.get("arguments") or "{}")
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
    """Renames the parts that hold text. The chat reads images itself, and refuses any other."""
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


def _full_name(namespace: Any, name: Any) -> Any:
    """Chat templates know no namespaces, so the model sees one as a part of its functions' names."""
    return f"{namespace}__{name}" if namespace else name


def _function_of(tool: Any, namespace: str) -> Json:
    match tool:
        case {"type": "function", "name": str(name)}:
            if "parameters" not in tool:
                refuse_near_misses("the request, in 'tools'", tool, FUNCTION_KEYS)
            described = {key: tool[key] for key in ("description", "parameters") if tool.get(key)}
            return {"type": "function", "function": {"name": _full_name(namespace, name), **described}}
        case {"type": str(kind)} if kind != "function":
            raise UnsupportedRequestError(
                f"only tools of the types function and namespace are supported, not {quote(kind)}"
            )
    raise InvalidRequestError(
        f"on this route a tool has its 'type' and 'name' at the top, unlike {quote(tool)}"
    )


def _choice_of(choice: str | Json) -> Any:
    match choice:
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            allowed = {"mode": mode, "tools": [_named_function(tool) for tool in tools]}
            return {"type": "allowed_tools", "allowed_tools": allowed}
    return _named_function(choice)


def _named_function(given: Any) -> Any:
    """The chat's own check refuses anything else that is no choice."""
    match given:
        case {"type": "function", "name": name}:
            return {"type": "function", "function": {"name": _full_name(given.get("namespace"), name)}}
    return given
