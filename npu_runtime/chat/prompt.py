"""Turns a conversation into the text and the token ids of a prompt. docs/chat.md is the manual."""

import re
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from npu_runtime.chat.conversation import Conversation
from npu_runtime.chat.escapes import BREAK, ControlTokens, Escaper, without_breaks
from npu_runtime.chat.fitting import CallWriter, fit_history
from npu_runtime.chat.history import Call, Message, read_history
from npu_runtime.chat.image_parts import ImageParts
from npu_runtime.chat.probing import ProbedTemplate
from npu_runtime.chat.template import ChatTemplate, TemplateFailedError
from npu_runtime.chat.tool_listing import fit_tool, without_nulls
from npu_runtime.engine.selective_encoder import SelectiveEncoder
from npu_runtime.engine.tokenizer import Tokenizer
from npu_runtime.errors import InvalidRequestError
from npu_runtime.request_limits import too_long
from npu_runtime.validation import check_utf8, quote

_THINKING_TAGS = {"<think>", "</think>"}
# Qwen and GLM know the switch by the first name, DeepSeek and Granite by the second.
_THINKING_SWITCHES = ("enable_thinking", "thinking")
# An added token of any other shape is a word or whitespace, wherever a template has it.
_TAG = re.compile(r"[^\w\s].+", re.DOTALL)
# Marks where a message that is to be continued ends.
_OPEN_END = f"OPEN{BREAK}END"


class Prompt(NamedTuple):
    # A control token that a client typed has a break in it here.
    escaped_text: str
    token_ids: list[int]
    # The content of the message that the answer continues, with the same breaks.
    continued: str = ""
    # In the order of their placeholders, each of which is still one token.
    images: tuple[Any, ...] = ()

    @property
    def text(self) -> str:
        return without_breaks(self.escaped_text)


class PromptWriter:
    """Any thread may use it."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        write_calls: CallWriter,
        max_model_len: int,
        escapes_tokens: bool,
        takes_images: bool,
    ) -> None:
        self._takes_images = takes_images
        self._tokenizer = tokenizer
        self._write_calls = write_calls
        self._max_model_len = max_model_len
        self._without_tools = _probe_template(tokenizer, ("default", "tool_use"), with_tools=False)
        self._with_tools = _probe_template(tokenizer, ("tool_use", "default"), with_tools=True)
        written_call = write_calls([Call("", "name", '{"key": "value"}', {"key": "value"})])
        self._spellings = self._find_control_tokens(written_call) if escapes_tokens else set()
        self._tokens = ControlTokens(self._spellings)
        call_tags = self._tokens.found_in(written_call)
        call_tags -= self._tokens.found_in(self._without_tools.sample(with_calls=False))
        self._turn_tokens = ControlTokens(self._spellings - call_tags - _THINKING_TAGS)

    def write(self, conversation: Conversation, must_list_tools: bool) -> Prompt:
        """The conversation's tools have been checked."""
        template = self._with_tools if conversation.tools else self._without_tools
        if must_list_tools and template.drops_tools:
            raise InvalidRequestError(
                "this model's chat template has no place for 'tools'; leave them out, force a call with "
                "'tool_choice', or set 'chat_template' to a template that lists them"
            )
        try:
            text, continued, images = self._render(conversation, template)
        except TemplateFailedError as cause:
            reason = without_breaks(str(cause))
            raise InvalidRequestError(f"the chat template refused the messages: {reason}") from None
        except RecursionError:
            raise InvalidRequestError("the conversation is nested too deeply") from None
        return Prompt(text, self._encode(check_utf8(text, "the conversation")), continued, tuple(images))

    def _find_control_tokens(self, written_call: str) -> set[str]:
        """The special tokens, and the other added tokens that give a prompt or an answer its structure."""
        samples = [template.sample(with_calls=True) for template in (self._without_tools, self._with_tools)]
        structure = "\n".join([*self._tokenizer.chat_templates.values(), *samples, written_call])
        return _THINKING_TAGS | {
            text
            for text, is_special in self._tokenizer.added_tokens.items()
            if len(text) > 1 and (is_special or (_TAG.fullmatch(text) and text in structure))
        }

    def _render(self, conversation: Conversation, template: ProbedTemplate) -> tuple[str, str, list[Any]]:
        """Returns the prompt, the content that it leaves open, and its images."""
        if isinstance(conversation.messages, list) and len(conversation.messages) >= self._max_model_len:
            raise too_long(f"{len(conversation.messages)} messages", self._max_model_len)
        escaper = Escaper(self._tokens, self._turn_tokens, self._max_model_len)
        parts = ImageParts()
        history = read_history(conversation.messages, escaper, parts if self._takes_images else None)
        tools = [without_nulls(escaper.value(tool)) for tool in conversation.tools]
        self._check_variables(conversation.variables, template)
        variables = escaper.value(conversation.variables)
        variables["add_generation_prompt"] = conversation.add_generation_prompt
        last = history[-1]
        if conversation.continue_final_message:
            _check_continuable(conversation, last)
            # The space shows whether the template trims a message.
            history[-1] = replace(last, content=f"{last.content}{_OPEN_END} ")

        messages = fit_history(
            history, template.habits, self._write_calls, conversation.add_generation_prompt
        )
        images = parts.spell(messages)
        try:
            text = template.render(messages, tools, variables)
        except TemplateFailedError:
            fitted = [fit_tool(tool, template.takes_tool) for tool in tools]
            if fitted == tools:
                raise
            text = template.render(messages, fitted, variables)
        if conversation.continue_final_message:
            return _cut_at_open_end(text, last.content), parts.without_marks(last.content), images
        return text, "", images

    def _check_variables(self, variables: dict[str, Any], template: ProbedTemplate) -> None:
        self._tokenizer.check_template_variables(variables)
        if documents := variables.get("documents"):
            _check_documents(documents, template)

    def _encode(self, text: str) -> list[int]:
        plain = without_breaks(text)
        self._tokenizer.refuse_far_too_long(plain, self._max_model_len)
        if len(plain) == len(text):
            token_ids = self._tokenizer.encode_as_written(plain)
        else:
            token_ids = self._selective_encoder.encode(self._tokens.split(text))
        if not token_ids:
            raise InvalidRequestError("the prompt is empty")
        if len(token_ids) >= self._max_model_len:
            raise too_long(f"{len(token_ids)} tokens", self._max_model_len)
        return token_ids

    @cached_property
    def _selective_encoder(self) -> SelectiveEncoder:
        return self._tokenizer.selective_encoder(self._spellings)


def _probe_template(tokenizer: Tokenizer, names: tuple[str, ...], with_tools: bool) -> ProbedTemplate:
    """Takes the first of these named templates that the tokenizer has."""
    sources = tokenizer.chat_templates
    name = next((name for name in names if name in sources), None)
    if name is None:
        others = f" but {', '.join(sources)}" if sources else ""
        raise InvalidRequestError(f"this model has no chat template{others}; give one as 'chat_template'")
    try:
        return ProbedTemplate(ChatTemplate(sources[name], tokenizer.named_tokens), with_tools)
    except TemplateFailedError as cause:
        raise InvalidRequestError(f"this model's chat template is not valid Jinja: {cause}") from None


def with_both_switches(variables: dict[str, Any]) -> dict[str, Any]:
    """One switch for thinking sets the other too, unless both are given."""
    others = {name: value for name, value in variables.items() if name not in _THINKING_SWITCHES}
    switches = {name: _as_boolean(variables.get(name)) for name in _THINKING_SWITCHES}
    given = {name: value for name, value in switches.items() if value is not None}
    implied = next((value for value in given.values() if isinstance(value, bool)), None)
    return others | ({} if implied is None else dict.fromkeys(_THINKING_SWITCHES, implied)) | given


def _as_boolean(value: Any) -> Any:
    return {"true": True, "false": False}.get(value.lower(), value) if isinstance(value, str) else value


def _check_documents(documents: Any, template: ProbedTemplate) -> None:
    if not (isinstance(documents, list) and all(isinstance(document, dict) for document in documents)):
        raise InvalidRequestError(f"'documents' must be a list of objects, not {quote(documents)}")
    if template.drops_documents_with("text"):
        raise InvalidRequestError("this model's chat template has no place for 'documents'")
    if not all("text" in document for document in documents) and template.drops_documents_with("other"):
        raise InvalidRequestError("this model's chat template needs a 'text' in each of the 'documents'")


def _check_continuable(conversation: Conversation, last: Message) -> None:
    if conversation.add_generation_prompt:
        raise InvalidRequestError("'continue_final_message' needs 'add_generation_prompt' to be false")
    if last.calls:
        raise InvalidRequestError("'continue_final_message' cannot continue a tool call or its result")


def _cut_at_open_end(text: str, content: str) -> str:
    before, found, after = text.rpartition(_OPEN_END)
    if not found:
        raise InvalidRequestError("the chat template leaves out the last message, so it cannot be continued")
    is_trimmed = not after.startswith(" ")
    return before.rstrip() if is_trimmed and content.strip() else before
