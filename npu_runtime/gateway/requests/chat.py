"""The bodies of /v1/chat/completions and /tokenize, and what all bodies with a conversation share."""

from abc import abstractmethod
from typing import Any

from pydantic import Field

from npu_runtime.chat.conversation import Conversation
from npu_runtime.chat.model import PreparedChat
from npu_runtime.chat.prompt import Prompt
from npu_runtime.errors import InvalidRequestError, UnsupportedRequestError
from npu_runtime.gateway.answers.chat import ChatWriter
from npu_runtime.gateway.answers.openai import Options
from npu_runtime.gateway.answers.writer import Writer
from npu_runtime.gateway.job import Job, JobImages
from npu_runtime.gateway.requests.body import Body, Context, GenerationBody, Json
from npu_runtime.gateway.requests.keys import refuse_near_misses
from npu_runtime.gateway.requests.tokens import encode_text
from npu_runtime.sampling.params import SamplingParams

FUNCTION_KEYS = frozenset({"name", "description", "parameters"})


class ConversationBody(GenerationBody):
    """Each API translates its own form into that of chat completions."""

    chat_template_kwargs: Json = Field(default_factory=dict)
    include_reasoning: bool = True
    # vLLM's keys, which matter only beside images.
    mm_processor_kwargs: Any = None
    media_io_kwargs: Any = None

    @abstractmethod
    def conversation(self) -> Conversation: ...

    def variables(self, effort: str | None, thinks: bool | None = None) -> Json:
        """The variables for the chat template. Those that the client names come first."""
        implied: Json = {}
        if effort:
            implied["reasoning_effort"] = effort.lower()
            implied["enable_thinking"] = implied["reasoning_effort"] != "none"
        if thinks is not None:
            implied["enable_thinking"] = thinks
        return implied | self.chat_template_kwargs

    def prepare_chat(self, context: Context, params: SamplingParams) -> PreparedChat:
        if self.truncate_prompt_tokens is not None:
            raise UnsupportedRequestError(
                "'truncate_prompt_tokens' would cut into the chat template, so drop whole messages instead"
            )
        return context.model.chat.prepare(self.conversation(), params)

    def job(self, context: Context, chat: PreparedChat, writer: Writer) -> Job:
        engine = context.model.engine
        images = self._read_images(context, chat, engine.max_model_len) if chat.images else None
        return Job.of(engine, [chat.token_ids], chat.answer.params, self.queueing(), writer, images)

    def all_token_ids(self, context: Context) -> list[int]:
        """With those of the images. They may be more than the model takes."""
        model = context.model
        prompt = model.chat_for_counting.prompt(self.conversation())
        if not prompt.images:
            return prompt.token_ids
        return self._read_images(context, prompt, model.most_counted_tokens).token_ids

    def _read_images(self, context: Context, prompt: PreparedChat | Prompt, max_length: int) -> JobImages:
        if self.mm_processor_kwargs or self.media_io_kwargs:
            raise UnsupportedRequestError(
                "a request cannot change how its images are read; set 'mm_processor_kwargs' in model.json"
            )
        # Imported with the first image, since it brings Pillow.
        from npu_runtime.gateway.images import read_images

        model = context.model
        return read_images(
            model.engine, model.tokenizer, prompt.token_ids, prompt.images, context.fetched, max_length
        )


class ChatBody(ConversationBody):
    messages: list[Any]
    tools: list[Any] = Field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    response_format: Json = Field(default_factory=dict)
    reasoning_effort: str | None = None
    max_completion_tokens: int | None = Field(default=None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0)
    documents: list[Json] = Field(default_factory=list)
    # Left out, it is the opposite of `continue_final_message`.
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def conversation(self) -> Conversation:
        for tool in self.tools:
            match tool:
                case {"function": dict(function)} if "parameters" not in function:
                    refuse_near_misses("the request, in 'tools'", function, FUNCTION_KEYS)
        variables = self.variables(self.reasoning_effort)
        if self.documents:
            variables = {"documents": self.documents} | variables
        is_given = "add_generation_prompt" in self.model_fields_set
        return Conversation(
            self.messages,
            self.tools,
            self.tool_choice,
            self.parallel_tool_calls,
            variables,
            add_generation_prompt=self.add_generation_prompt if is_given else not self.continue_final_message,
            continue_final_message=self.continue_final_message,
        )

    def prepare(self, context: Context) -> Job | Json:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("'top_logprobs' needs 'logprobs' to be true")
        own = {
            "max_tokens": self.max_completion_tokens,
            "logprobs": self.top_logprobs if self.logprobs else None,
        }
        params = self.read_params(context, own, self.response_format)
        chat = self.prepare_chat(context, params)
        options = Options(
            top_logprobs=params.logprobs,
            include_usage=self.stream_options.include_usage,
            continuous_usage=self.stream_options.continuous_usage_stats,
            returns_prompt_logprobs=params.prompt_logprobs is not None,
            returns_token_ids=self.return_token_ids,
            names_tokens_by_id=self.return_tokens_as_token_ids,
        )
        writer = ChatWriter(
            context.request_id, context.model_name, self.stream, options, chat.answer, self.include_reasoning
        )
        return self.job(context, chat, writer)


class TokenizeBody(ChatBody):
    """Takes a text, or whatever a chat takes."""

    tasks = Body.tasks

    messages: list[Any] = Field(default_factory=list)
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False

    def prepare(self, context: Context) -> Json:
        given = self.model_fields_set
        if ("prompt" in given) == ("messages" in given):
            raise InvalidRequestError("give one of 'prompt' and 'messages'")
        if self.truncate_prompt_tokens is not None:
            raise UnsupportedRequestError("/tokenize gives all tokens, and takes no 'truncate_prompt_tokens'")
        if self.prompt is not None:
            token_ids = encode_text(self.prompt, context, self.add_special_tokens, must_fit=False)
        elif "add_special_tokens" in given and self.add_special_tokens:
            raise UnsupportedRequestError("with 'messages', the chat template writes the special tokens")
        else:
            token_ids = self.all_token_ids(context)
        return {
            "count": len(token_ids),
            "max_model_len": context.model.engine.max_model_len,
            "tokens": token_ids,
            "token_strs": context.model.tokenizer.spell(token_ids) if self.return_token_strs else None,
        }
