"""Checks a prompt and its parameters against the loaded model, and makes them a Request."""

import random
from collections.abc import Iterable, Sized
from numbers import Integral

from npu_runtime.engine.request import Request
from npu_runtime.engine.tokenizer import Tokenizer
from npu_runtime.errors import InvalidRequestError
from npu_runtime.runner.batch import Sequence
from npu_runtime.runner.limits import Limits
from npu_runtime.runner.seats import count_logprobs
from npu_runtime.sampling.params import SamplingParams
from npu_runtime.validation import quote

Prompt = str | list[int]


class Intake:
    """Touches nothing that a step uses, so it may run on any thread."""

    def __init__(
        self, tokenizer: Tokenizer, limits: Limits, eos_token_ids: set[int], seed: int | None
    ) -> None:
        self._tokenizer = tokenizer
        self._limits = limits
        candidates = eos_token_ids | {tokenizer.eos_token_id}
        self._eos_token_ids = {
            token for token in candidates if token is not None and 0 <= token < limits.vocab_size
        }
        self._seeds = random.Random(seed)

    def accept(self, prompt: Prompt, params: SamplingParams) -> Request:
        limits = self._limits
        if not isinstance(params, SamplingParams):
            raise InvalidRequestError(f"the parameters must be a SamplingParams, not {quote(params)}")
        self._check_ids("'stop_token_ids'", params.stop_token_ids)
        if count_logprobs(params, limits) > limits.max_logprobs:
            raise InvalidRequestError(
                f"'logprobs' asks for {count_logprobs(params, limits)} tokens, "
                f"but 'max_logprobs' in model.json allows {limits.max_logprobs}"
            )
        token_ids = self._encode(prompt)
        stop_token_ids = frozenset(params.stop_token_ids).union(
            () if params.ignore_eos else self._eos_token_ids
        )
        if params.min_tokens and len(stop_token_ids) == limits.vocab_size:
            raise InvalidRequestError("'min_tokens' cannot be met, since every token is a stop token")
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        max_length = min(len(token_ids) + (params.max_tokens or limits.max_model_len), limits.max_model_len)
        return Request(
            Sequence(token_ids, len(token_ids), params, seed, stop_token_ids), self._tokenizer, max_length
        )

    def _encode(self, prompt: Prompt) -> list[int]:
        most = self._limits.max_model_len - 1
        limit = f"'max_model_len' is {self._limits.max_model_len} tokens, which includes the answer"
        if isinstance(prompt, str) and prompt:
            if len(prompt) > most * self._tokenizer.longest_token:
                raise InvalidRequestError(
                    f"the prompt is too long: it has {len(prompt)} characters, and {limit}"
                )
            try:
                prompt.encode()
            except UnicodeEncodeError as cause:
                raise InvalidRequestError(
                    f"the prompt is not valid UTF-8 at character {cause.start}"
                ) from None
            prompt = self._tokenizer.encode(prompt)
        if isinstance(prompt, bytes) or not isinstance(prompt, Sized):
            raise InvalidRequestError(f"a prompt is a text or a list of token ids, not {quote(prompt)}")
        if len(prompt) == 0:
            raise InvalidRequestError("the prompt is empty")
        if len(prompt) > most:
            raise InvalidRequestError(f"the prompt is too long: it has {len(prompt)} tokens, and {limit}")
        return self._check_ids("the prompt", prompt)

    def _check_ids(self, where: str, token_ids: Iterable[object]) -> list[int]:
        checked, size = [], self._limits.vocab_size
        for token_id in token_ids:
            if not isinstance(token_id, Integral) or not 0 <= int(token_id) < size:
                raise InvalidRequestError(
                    f"{where} holds {quote(token_id)}, but token ids go from 0 to {size - 1}"
                )
            checked.append(int(token_id))
        return checked
