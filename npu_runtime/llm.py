"""The engine without Triton. docs/python-api.md is the manual."""

import asyncio
import os
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import aclosing, closing
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from npu_runtime.chat.checks import check_chat_settings
from npu_runtime.chat.completion import ChatCompletion, read_answer
from npu_runtime.chat.conversation import Conversation
from npu_runtime.chat.model import ChatModel
from npu_runtime.config import EngineConfig, config_for, with_overrides
from npu_runtime.engine.async_streams import AsyncStreams
from npu_runtime.engine.completion import Completion
from npu_runtime.engine.engine import Engine, Stats
from npu_runtime.engine.intake import Intake, Prompt
from npu_runtime.engine.progress import ProgressBar, UseTqdm, create_bar
from npu_runtime.engine.request import Request
from npu_runtime.engine.shared_engine import SharedEngine
from npu_runtime.errors import InvalidRequestError, UnavailableError, cannot_generate, cannot_pool
from npu_runtime.loading import load_engine
from npu_runtime.sampling.params import SamplingParams
from npu_runtime.validation import quote

if TYPE_CHECKING:
    from npu_runtime.pooling.engine import PoolingEngine
    from npu_runtime.pooling.params import PoolingParams
    from npu_runtime.pooling.request import PoolingRequest

Messages = Sequence[Mapping[str, Any]]
# As in vLLM: `prompt` or `prompt_token_ids`, and `multi_modal_data`.
PromptDict = Mapping[str, Any]
# One set of parameters for all prompts, or one for each.
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A loaded model. Calls from several threads and tasks share their batches."""

    def __init__(self, model: str | os.PathLike[str] | EngineConfig, **settings: Any) -> None:
        """`settings` are keys of model.json, and override those of `model`."""
        if isinstance(model, EngineConfig):
            config = with_overrides(model, settings)
        else:
            config = config_for(os.fspath(model), settings)
        check_chat_settings(config)
        self._engine = self._create_engine(config)
        self._shared = SharedEngine(self._engine)
        if isinstance(self._engine, Engine):
            self._async_streams = AsyncStreams(self._engine, self._shared)
            # If the tower is left out, the intake refuses an image with the cause.
            takes_images = bool(self._engine.image_format or self._engine.image_absence)
            self._chat = ChatModel(self._engine.tokenizer, config, self._engine.max_model_len, takes_images)

    @property
    def stats(self) -> Stats:
        return self._engine.stats

    @property
    def has_chat_template(self) -> bool:
        return self._engine.tokenizer.has_chat_template

    def chat_prompt(self, messages: Sequence[Mapping[str, str]]) -> str:
        """The prompt that asks for the assistant's next message."""
        return self._engine.tokenizer.chat_prompt(messages)

    def generate(
        self,
        prompts: str | PromptDict | Sequence[Prompt | PromptDict],
        params: Params = None,
        *,
        sampling_params: Params = None,
        use_tqdm: UseTqdm = None,
    ) -> list[Completion]:
        """Completes the prompts together, `n` times each. A prompt is a text, token ids or a dict."""
        prompts = [prompts] if isinstance(prompts, str | Mapping) else prompts
        each = _one_for_each(len(prompts), params, sampling_params)
        requests = list(
            chain.from_iterable(map(partial(_accept_prompt, self._generator().intake), prompts, each))
        )
        try:
            with closing(ProgressBar(requests, use_tqdm)) as progress:
                self._add(requests)
                return self._wait_for_all(requests, progress)
        finally:
            self._shared.abandon(requests)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        params: Params = None,
        *,
        sampling_params: Params = None,
        use_tqdm: UseTqdm = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | dict[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
    ) -> list[ChatCompletion]:
        """Answers one conversation or a list of them together, `n` times each."""
        self._generator()
        if add_generation_prompt is None:
            add_generation_prompt = not continue_final_message
        if not isinstance(chat_template_kwargs, Mapping | None):
            raise InvalidRequestError(
                f"'chat_template_kwargs' must be a dict, not {quote(chat_template_kwargs)}"
            )
        conversations = [
            Conversation(
                messages=_as_list(history, "a conversation"),
                tools=_as_list(tools or [], "'tools'"),
                tool_choice=tool_choice or "auto",
                parallel_tool_calls=parallel_tool_calls,
                variables=dict(chat_template_kwargs or {}),
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
            )
            for history in _histories_in(messages)
        ]
        each = map(self._with_chat_defaults, _one_for_each(len(conversations), params, sampling_params))
        chats = list(map(self._chat.prepare, conversations, each))
        completions = self.generate(
            [_with_images(chat.token_ids, chat.images) for chat in chats],
            [chat.answer.params for chat in chats],
            use_tqdm=use_tqdm,
        )
        readers = (chat.answer.reader() for chat in chats for _ in range(chat.answer.params.n))
        return list(map(read_answer, completions, readers))

    def stream(
        self,
        prompt: Prompt | PromptDict | Messages,
        params: SamplingParams | None = None,
        *,
        sampling_params: SamplingParams | None = None,
    ) -> Iterator[Completion]:
        """Yields the answer in parts. Closing or dropping the iterator cancels the request."""
        return self._stream(self._accept(prompt, _only_one(params, sampling_params)))

    async def stream_async(
        self,
        prompt: Prompt | PromptDict | Messages,
        params: SamplingParams | None = None,
        *,
        sampling_params: SamplingParams | None = None,
    ) -> AsyncGenerator[Completion, None]:
        """Like `stream`, without blocking the event loop. Cancelling the task also cancels the request."""
        seeded = self._generator().intake.seeded(_only_one(params, sampling_params))
        # A long prompt or a large grammar takes a while.
        requests = await asyncio.to_thread(self._accept, prompt, seeded)
        async with aclosing(self._async_streams.run(requests)) as parts:
            async for part in parts:
                yield part

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: "PoolingParams | None" = None,
        *,
        pooling_params: "PoolingParams | None" = None,
        use_tqdm: UseTqdm = None,
    ) -> NDArray[np.float32]:
        """Returns the vectors as [prompts, dimensions]. A prompt is a text or a list of token ids."""
        request = self._pooler().intake.embed(prompts, _pooling_params(params, pooling_params))
        return self._pool(request, use_tqdm)

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        params: "PoolingParams | None" = None,
        *,
        pooling_params: "PoolingParams | None" = None,
        use_tqdm: UseTqdm = None,
    ) -> NDArray[np.float32]:
        """Returns each document's score for the one query, or for its own. An embedder gives cosines."""
        request = self._pooler().intake.score(queries, documents, _pooling_params(params, pooling_params))
        return self._pool(request, use_tqdm)

    def close(self) -> None:
        """Ends the workers of an engine with several ranks. Dropping the object does so too."""
        try:
            self._shared.run_between_steps(self._engine.close)
        except UnavailableError:
            # Another thread's step is stuck, so waiting for its end is of no use.
            self._engine.close()

    def _create_engine(self, config: EngineConfig) -> "Engine | PoolingEngine":
        return load_engine(config)

    def _generator(self) -> Engine:
        """Refuses the call if the model does not generate."""
        if not isinstance(self._engine, Engine):
            raise cannot_generate()
        return self._engine

    def _pooler(self) -> "PoolingEngine":
        if isinstance(self._engine, Engine):
            raise cannot_pool()
        return self._engine

    def _pool(self, request: "PoolingRequest", use_tqdm: UseTqdm) -> NDArray[np.float32]:
        if not request.texts:
            return request.answer()
        engine = self._pooler()
        unadded = [request]
        bar = create_bar(use_tqdm, len(request.texts), "Texts")

        def has_ended() -> bool | None:
            # The first poll adds the request, which spares it a second wait for a step to end.
            if unadded:
                engine.add(unadded.pop())
            if bar is not None:
                bar.update(request.num_done - bar.n)
            return request.ended or None

        try:
            self._shared.step_until(has_ended)
        finally:
            if not request.ended:
                self._shared.abandon([request])
            if bar is not None:
                bar.close()
        if request.error:
            raise request.error
        return request.answer()

    def _accept(self, prompt: Any, params: SamplingParams) -> list[Request]:
        """Takes what `generate` takes as a prompt, or the messages of a conversation."""
        intake = self._generator().intake
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            written = self._chat.prompt(Conversation(list(prompt)))
            prompt = _with_images(written.token_ids, written.images)
            params = self._chat.capped(self._with_chat_defaults(params))
        return _accept_prompt(intake, prompt, params)

    def _with_chat_defaults(self, params: SamplingParams) -> SamplingParams:
        """What the caller did not set comes from the model's defaults. A chat has no length limit."""
        given = {key: getattr(params, key) for key in params.model_fields_set}
        return SamplingParams.model_validate({"max_tokens": None} | self._chat.sampling_defaults | given)

    def _stream(self, requests: list[Request]) -> Iterator[Completion]:
        try:
            self._add(requests)
            while requests:
                output = self._shared.step_until(partial(_take_any_output, requests))
                if output.finish_reason:
                    requests = [request for request in requests if request.index != output.index]
                yield output
        finally:
            self._shared.abandon(requests)

    def _add(self, requests: list[Request]) -> None:
        engine = self._generator()

        def add_all() -> None:
            for request in requests:
                engine.add(request)

        self._shared.run_between_steps(add_all)

    def _wait_for_all(self, requests: list[Request], progress: ProgressBar) -> list[Completion]:
        completions: list[Completion] = []

        def collect_in_order() -> list[Completion] | None:
            progress.update()
            while len(completions) < len(requests):
                request = requests[len(completions)]
                if request.error:
                    raise request.error
                if not request.ended:
                    return None
                completion = request.take_output()
                if completion.index:
                    # The first of the `n` answers has scored the prompt for all of them.
                    completion.prompt_logprobs = completions[-1].prompt_logprobs
                completions.append(completion)
            return completions

        return self._shared.step_until(collect_in_order)


def _with_images(token_ids: list[int], images: Sequence[Any]) -> Prompt | PromptDict:
    return {"prompt_token_ids": token_ids, "multi_modal_data": {"image": images}} if images else token_ids


def _accept_prompt(intake: Intake, prompt: Prompt | PromptDict, params: SamplingParams) -> list[Request]:
    if not isinstance(prompt, Mapping):
        return intake.accept(prompt, params)
    text_keys = prompt.keys() - {"multi_modal_data"}
    if text_keys not in ({"prompt"}, {"prompt_token_ids"}):
        raise InvalidRequestError(
            "a prompt's dict has one of 'prompt' and 'prompt_token_ids', and may have 'multi_modal_data', "
            f"unlike one with {quote(list(prompt))}"
        )
    media = prompt.get("multi_modal_data") or {}
    if not isinstance(media, Mapping) or media.keys() - {"image"}:
        raise InvalidRequestError("'multi_modal_data' must be a dict whose only key is 'image'")
    images = media.get("image", [])
    listed = list(images) if isinstance(images, list | tuple) else [images]
    return intake.accept(prompt[text_keys.pop()], params, images=listed)


def _one_for_each(count: int, params: Params, sampling_params: Params) -> Sequence[SamplingParams]:
    """`sampling_params` is vLLM's name for `params`."""
    if params is not None and sampling_params is not None:
        raise InvalidRequestError("'sampling_params' is another name for 'params'; give only one")
    given = sampling_params if params is None else params
    each = given if isinstance(given, Sequence) else [given or SamplingParams()] * count
    if len(each) != count:
        raise InvalidRequestError(f"there are {count} prompts but {len(each)} sets of parameters")
    for one in each:
        if not isinstance(one, SamplingParams):
            raise InvalidRequestError(f"the parameters must be a SamplingParams, not {quote(one)}")
    return each


def _only_one(params: Params, sampling_params: Params) -> SamplingParams:
    return _one_for_each(1, params, sampling_params)[0]


def _pooling_params(params: object, pooling_params: object) -> "PoolingParams":
    """`pooling_params` is vLLM's name for `params`."""
    # Imported here, since a model that generates has no use for it.
    from npu_runtime.pooling.params import PoolingParams

    if params is not None and pooling_params is not None:
        raise InvalidRequestError("'pooling_params' is another name for 'params'; give only one")
    given = pooling_params if params is None else params
    if not isinstance(given, PoolingParams | None):
        raise InvalidRequestError(f"the parameters must be a PoolingParams, not {quote(given)}")
    return given or PoolingParams()


def _histories_in(messages: Any) -> list[Any]:
    """As in vLLM, a list of lists is several conversations."""
    given = _as_list(messages, "a conversation")
    return given if given and isinstance(given[0], list | tuple) else [given]


def _as_list(given: Any, name: str) -> list[Any]:
    if not isinstance(given, list | tuple):
        raise InvalidRequestError(f"{name} must be a list of dicts, not {quote(given)}")
    return list(given)


def _take_any_output(requests: list[Request]) -> Completion | None:
    """The new output of the first request that has any."""
    for request in requests:
        if request.error:
            raise request.error
        if request.ended or request.has_output:
            return request.take_output()
    return None
