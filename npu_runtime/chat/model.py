"""Prepares the chats of one model: the prompt, the sampling defaults, and how to read the answer."""

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from npu_runtime.chat.answer import AnswerPlan, plan_answer
from npu_runtime.chat.conversation import Conversation
from npu_runtime.chat.defaults import FILE_NAME, checkpoint_defaults, configured_defaults
from npu_runtime.chat.fitting import arguments_object
from npu_runtime.chat.formats import recognise
from npu_runtime.chat.history import Call
from npu_runtime.chat.prompt import Prompt, PromptWriter, with_both_switches
from npu_runtime.chat.tools import Tools
from npu_runtime.checkpoint.download import checkpoint_folder
from npu_runtime.config import EngineConfig
from npu_runtime.engine.tokenizer import Tokenizer
from npu_runtime.sampling.params import SamplingParams


class PreparedChat(NamedTuple):
    token_ids: list[int]
    answer: AnswerPlan
    images: tuple[Any, ...] = ()


class ChatModel:
    """Any thread may use it. A model without a usable template has one too, and fails only its chats."""

    def __init__(
        self, tokenizer: Tokenizer, config: EngineConfig, max_model_len: int, takes_images: bool = False
    ) -> None:
        self._takes_images = takes_images
        self._tokenizer = tokenizer
        self._config = config
        self._max_model_len = max_model_len
        sources = tokenizer.chat_templates
        source = sources.get("tool_use") or sources.get("default", "")
        self._format = recognise(source, config.tool_call_parser, config.reasoning_parser)
        configured = configured_defaults(config)
        # The keys of SamplingParams that a request gets unless it has its own.
        self.sampling_defaults: dict[str, Any] = self._checkpoint_defaults() | configured
        self._most_tokens: int | None = configured.get("max_tokens")

    def prepare(self, conversation: Conversation, params: SamplingParams) -> PreparedChat:
        tools = Tools.read(conversation)
        prompt = self._write(conversation, tools)
        params = self.capped(params)
        plan = plan_answer(
            self._format, tools, prompt.escaped_text, params, self._tokenizer, prompt.continued
        )
        return PreparedChat(prompt.token_ids, plan, prompt.images)

    def prompt(self, conversation: Conversation) -> Prompt:
        return self._write(conversation, Tools.read(conversation))

    def token_ids(self, conversation: Conversation) -> list[int]:
        return self.prompt(conversation).token_ids

    def capped(self, params: SamplingParams) -> SamplingParams:
        """As in vLLM, a `max_new_tokens` from the settings, unlike the checkpoint's, limits every request."""
        most = self._most_tokens
        if most is None or (params.max_tokens is not None and params.max_tokens <= most):
            return params
        return params.model_copy(update={"max_tokens": most, "min_tokens": min(params.min_tokens, most)})

    def _checkpoint_defaults(self) -> dict[str, Any]:
        config = self._config
        if config.generation_config != "auto":
            return {}
        if config.tokenizer or config.tokenizer_revision:
            return checkpoint_defaults(checkpoint_folder(config, [FILE_NAME]))
        return checkpoint_defaults(self._tokenizer.folder)

    def _write(self, conversation: Conversation, tools: Tools | None) -> Prompt:
        defaults = with_both_switches(self._config.default_chat_template_kwargs)
        variables = defaults | with_both_switches(conversation.variables)
        conversation = replace(conversation, variables=variables)
        return self._writer.write(conversation, must_list_tools=tools is not None and not tools.forced)

    @cached_property
    def _writer(self) -> PromptWriter:
        escapes_tokens = not self._config.special_tokens_in_messages
        return PromptWriter(
            self._tokenizer, self._write_calls, self._max_model_len, escapes_tokens, self._takes_images
        )

    def _write_calls(self, calls: list[Call]) -> str:
        return self._format.write_calls(
            [
                {"id": call.id, "function": {"name": call.name, "arguments": arguments_object(call)}}
                for call in calls
            ]
        )
