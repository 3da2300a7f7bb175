"""The engine without Triton. docs/python-api.md is the manual."""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain

from npu_runtime.config import EngineConfig
from npu_runtime.engine.completion import Completion
from npu_runtime.engine.engine import Engine, Stats
from npu_runtime.engine.intake import Prompt
from npu_runtime.engine.request import Request
from npu_runtime.engine.shared_engine import SharedEngine
from npu_runtime.errors import InvalidRequestError, UnavailableError
from npu_runtime.sampling.params import SamplingParams


class LLM:
    """A loaded model. Steps run on a calling thread, and calls from several threads share their batches."""

    def __init__(self, model: str | os.PathLike[str] | EngineConfig) -> None:
        config = model if isinstance(model, EngineConfig) else EngineConfig(model=os.fspath(model))
        self._engine = self._create_engine(config)
        self._shared = SharedEngine(self._engine)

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
        self, prompts: str | Sequence[Prompt], params: SamplingParams | Sequence[SamplingParams] | None = None
    ) -> list[Completion]:
        """Completes the prompts together, `n` times each. A prompt is a text or a list of token ids."""
        prompts = [prompts] if isinstance(prompts, str) else prompts
        each = params if isinstance(params, Sequence) else [params or SamplingParams()] * len(prompts)
        if len(each) != len(prompts):
            raise InvalidRequestError(f"there are {len(prompts)} prompts but {len(each)} sets of parameters")
        requests = list(chain.from_iterable(map(self._engine.intake.accept, prompts, each)))
        try:
            self._add(requests)
            return self._wait_for_all(requests)
        finally:
            self._shared.abandon(requests)

    def stream(self, prompt: Prompt, params: SamplingParams | None = None) -> Iterator[Completion]:
        """Yields the answer in parts. Closing or dropping the iterator cancels the request."""
        return self._stream(self._engine.intake.accept(prompt, params or SamplingParams()))

    def close(self) -> None:
        """Ends the workers of an engine with several ranks. Dropping the object does so too."""
        try:
            self._shared.run_between_steps(self._engine.replicas.close)
        except UnavailableError:
            # Another thread's step is stuck, so waiting for its end is of no use.
            self._engine.replicas.close()

    def _create_engine(self, config: EngineConfig) -> Engine:
        return Engine(config)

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
        def add_all() -> None:
            for request in requests:
                self._engine.add(request)

        self._shared.run_between_steps(add_all)

    def _wait_for_all(self, requests: list[Request]) -> list[Completion]:
        completions: list[Completion] = []

        def collect_in_order() -> list[Completion] | None:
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


def _take_any_output(requests: list[Request]) -> Completion | None:
    """The new output of the first request that has any."""
    for request in requests:
        if request.error:
            raise request.error
        if request.ended or request.has_output:
            return request.take_output()
    return None
