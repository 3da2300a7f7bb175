"""The bodies of Anthropic's /v1/messages and /v1/messages/count_tokens."""

import json
from typing import Any, Literal

from pydantic import Field

from npu_runtime.chat.conversation import Conversation
from npu_runtime.errors import InvalidRequestError, UnsupportedRequestError
from npu_runtime.gateway.answers.messages import MessageWriter
from npu_runtime.gateway.job import Job
from npu_runtime.gateway.requests.body import Context, Json, List, Section
from npu_runtime.gateway.requests.chat import ConversationBody
from npu_runtime.gateway.requests.turns import Turns, refuse_several_answers
from npu_runtime.validation import quote

# Claude Code starts its system prompt with such a block. It differs in each request, so no prefix would hit.
_BILLING_BLOCK = "x-anthropic-billing-header:"


class _Thinking(Section):
    subject = "the request, in 'thinking'"

    # None leaves it to the chat template.
    type: Literal["enabled", "adaptive", "disabled"] | None = None
    budget_tokens: int | None = Field(default=None, ge=0)
    display: str = ""


class _ToolChoice(Section):
    subject = "the request, in 'tool_choice'"

    type: Literal["auto", "any", "none", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def for_chat(self) -> str | Json:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        if self.name:
            raise InvalidRequestError("a 'tool_choice' with a 'name' needs the type tool")
        return "required" if self.type == "any" else self.type


class _OutputConfig(Section):
    subject = "the request, in 'output_config'"

    effort: str | None = None
    format: Json = Field(default_factory=dict)
    task_budget: Json = Field(default_factory=dict)


class MessageBody(ConversationBody):
    messages: list[Any]
    system: str | list[Any] = ""
    stop_sequences: List[str] | None = None
    tools: list[Any] = Field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking = _Thinking()
    output_config: _OutputConfig = _OutputConfig()
    # The older name of `output_config.format`.
    output_format: Json = Field(default_factory=dict)
    context_management: Json = Field(default_factory=dict)

    def conversation(self) -> Conversation:
        self._check_context_management()
        turns = Turns()
        if system := [block for block in _blocks_of(self.system) if not _is_billing(block)]:
            turns.add("system", system)
        for message in self.messages:
            _add_message(turns, message)
        if not self.messages:
            raise InvalidRequestError("'messages' must hold at least one message")
        last = turns.messages[-1] if turns.messages else {}
        # In this API, the answer continues a last message of the assistant.
        continues = last.get("role") == "assistant" and "tool_calls" not in last
        thinks = None if self.thinking.type is None else self.thinking.type != "disabled"
        return Conversation(
            turns.messages,
            [_function_of(tool) for tool in self.tools],
            self.tool_choice.for_chat(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            variables=self.variables(self.output_config.effort, thinks),
            add_generation_prompt=not continues,
            continue_final_message=continues,
        )

    def prepare(self, context: Context) -> Job | Json:
        if self.output_config.task_budget:
            raise UnsupportedRequestError("'task_budget' is not supported: use 'max_tokens'")
        output_format = self.output_config.format or self.output_format
        own = {"stop": self.stop_sequences, "thinking_token_budget": self.thinking.budget_tokens}
        params = self.read_params(context, own, output_format)
        refuse_several_answers(params)
        if params.logprobs is not None:
            raise UnsupportedRequestError("'logprobs' needs one of OpenAI's routes")
        chat = self.prepare_chat(context, params)
        shows_reasoning = self.include_reasoning and self.thinking.display != "omitted"
        writer = MessageWriter(
            context.request_id, context.model_name, self.stream, chat.answer, shows_reasoning
        )
        return self.job(context, chat, writer)

    def _check_context_management(self) -> None:
        """The chat template decides which earlier reasoning stays, so only that edit needs no work."""
        edits = self.context_management.get("edits") or []
        for edit in edits if isinstance(edits, list) else [edits]:
            if not (isinstance(edit, dict) and str(edit.get("type")).startswith("clear_thinking")):
                raise UnsupportedRequestError(
                    f"'context_management' cannot hold {quote(edit)}: the server edits no conversation"
                )


class CountTokensBody(MessageBody):
    def prepare(self, context: Context) -> Json:
        return {"input_tokens": len(self.all_token_ids(context))}


def _blocks_of(content: Any) -> list[Any]:
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if content else []


def _is_billing(block: Any) -> bool:
    return isinstance(block, dict) and str(block.get("text")).startswith(_BILLING_BLOCK)


def _add_message(turns: Turns, message: Any) -> None:
    match message:
        case {"role": str(role), "content": str() | list() as content}:
            pass
        case _:
            raise InvalidRequestError(f"a message needs a 'role' and 'content', unlike {quote(message)}")
    # The chat's own check refuses those among them that are neither text nor images.
    others = []
    blocks: list[Any] = content if isinstance(content, list) else [content]
    for block in blocks:
        match block:
            case {"type": "tool_use", "id": str(call_id), "name": str(name)}:
                turns.add_call(call_id, name, block.get("input") or {})
            case {"type": "tool_result", "tool_use_id": str(call_id)}:
                turns.add_result(call_id, _result_of(block))
            case {"type": "thinking", "thinking": str(text)}:
                turns.add_reasoning(text)
            case {"type": "redacted_thinking"}:
                pass
            case {"type": "tool_use" | "tool_result" | "thinking"}:
                raise InvalidRequestError(f"a block lacks a key that its type needs: {quote(block)}")
            case _:
                others.append(block)
    # Without an empty message of the user, the answer would continue the assistant's message before it.
    if others or not blocks:
        turns.add(role, others)


def _result_of(block: Json) -> Any:
    parts = _blocks_of(block.get("content"))
    # No chat template has a place for this flag.
    if str(block.get("is_error")).lower() == "true":
        return ["Error:", *parts]
    return parts or ""


def _function_of(tool: Any) -> Json:
    match tool:
        case {"type": str(kind)} if kind != "custom":
            raise UnsupportedRequestError(
                f"only tools with a 'name' and an 'input_schema' are supported, not the type {quote(kind)}"
            )
        case {"name": str(name), "input_schema": schema}:
            description = _description_of(tool)
            described = {"description": description} if description else {}
            return {"type": "function", "function": {"name": name, **described, "parameters": schema}}
    raise InvalidRequestError(f"a tool needs a 'name' and an 'input_schema', unlike {quote(tool)}")


def _description_of(tool: Json) -> Any:
    """No chat template has another place for a tool's examples."""
    description = tool.get("description")
    if not tool.get("input_examples"):
        return description
    examples = json.dumps(tool["input_examples"], ensure_ascii=False)
    return f"{description or ''}\nExamples of its input: {examples}".lstrip()
