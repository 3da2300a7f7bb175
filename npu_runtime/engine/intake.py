"""Checks a prompt and its parameters against the loaded model, and makes a Request of each answer."""

import contextlib
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Sized
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any

from npu_runtime.engine.request import Request
from npu_runtime.engine.tokenizer import Tokenizer
from npu_runtime.errors import InvalidRequestError, UnsupportedRequestError, cannot_see
from npu_runtime.request_limits import too_long
from npu_runtime.runner.batch import PlacedImage, Sequence
from npu_runtime.runner.limits import Limits
from npu_runtime.runner.seats import count_logprobs
from npu_runtime.sampling.grammar import compile_structure
from npu_runtime.sampling.matcher import GrammarMatcher, token_set
from npu_runtime.sampling.params import SamplingParams
from npu_runtime.sampling.vocabulary import Vocabulary
from npu_runtime.validation import check_utf8, quote

if TYPE_CHECKING:
    from npu_runtime.engine.adapter_library import Adapter, AdapterLibrary
    from npu_runtime.engine.image_intake import ImageIntake

Prompt = str | list[int]


class Intake:
    """Touches nothing that a step uses, so it may run on any thread."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        limits: Limits,
        eos_token_ids: set[int],
        seed: int | None,
        adapters: "AdapterLibrary | None" = None,
        open_images: "Callable[[], ImageIntake] | None" = None,
    ) -> None:
        """`open_images` is called for each prompt with images, and may refuse it."""
        self._open_images = open_images
        self._tokenizer = tokenizer
        self._limits = limits
        self._adapters = adapters
        candidates = eos_token_ids | {tokenizer.eos_token_id}
        self._eos_token_ids = {
            token for token in candidates if token is not None and 0 <= token < limits.vocab_size
        }
        self._seeds = random.Random(seed)

    def prepare_for_grammars(self) -> None:
        """Builds the grammars' vocabulary now. That holds the GIL, and so the engine, for up to a second."""
        with contextlib.suppress(UnsupportedRequestError):
            _ = self._grammar_vocabulary

    def seeded(self, params: SamplingParams) -> SamplingParams:
        """Draws the seed now, so that seeds follow the order of arrival even if `accept` runs later."""
        return params.model_copy(update={"seed": self._seed_of(params)})

    def accept(
        self,
        prompt: Prompt,
        params: SamplingParams,
        whole_characters: bool = False,
        priority: int = 0,
        images: list[Any] | None = None,
        reserve_pixels: Callable[[int], None] | None = None,
    ) -> list[Request]:
        """Returns a request for each of the `n` answers.

        The prompt has one placeholder for each of the `images`. `reserve_pixels` is told how many bytes they
        will take, before they are decoded.
        """
        limits = self._limits
        if not isinstance(params, SamplingParams):
            raise InvalidRequestError(f"the parameters must be a SamplingParams, not {quote(params)}")
        self._check_ids("'stop_token_ids'", params.stop_token_ids)
        self._check_ids("'logit_bias'", (token_id for token_id, _ in params.logit_bias))
        self._check_ids("'allowed_token_ids'", params.allowed_token_ids or ())
        self._check_logprobs("logprobs", params.logprobs)
        self._check_logprobs("prompt_logprobs", params.prompt_logprobs)
        adapter = self._find_adapter(params.lora_name) if params.lora_name else None
        token_ids = self._encode(prompt)
        placed: tuple[PlacedImage, ...] = ()
        if images:
            if self._open_images is None:
                raise cannot_see()
            token_ids, placed = self._open_images().place(
                token_ids, images, params.cache_salt, reserve_pixels
            )
        stop_token_ids = frozenset(params.stop_token_ids).union(
            () if params.ignore_eos and not params.structured_outputs else self._eos_token_ids
        )
        if params.min_tokens and len(stop_token_ids) == limits.vocab_size:
            raise InvalidRequestError("'min_tokens' cannot be met, since every token is a stop token")
        seed = self._seed_of(params)
        max_length = min(len(token_ids) + (params.max_tokens or limits.max_model_len), limits.max_model_len)
        matcher = self._matcher(params, stop_token_ids)
        allowed = matcher.allowed() if matcher else None
        requests: list[Request] = []
        for index in range(params.n):
            sequence = Sequence(
                [*token_ids],
                len(token_ids),
                params,
                seed + index,
                stop_token_ids,
                max_length,
                allowed=allowed,
                images=placed,
            )
            sequence.leader = requests[0].sequence if index else None
            # The first answer scores the prompt for all of them.
            if params.prompt_logprobs is not None and not index:
                sequence.unscored = range(len(token_ids) - 1)
                sequence.num_prompt_logprobs = count_logprobs(params.prompt_logprobs, limits)
            requests.append(
                Request(
                    sequence, self._tokenizer, matcher and matcher.copy(), index, whole_characters, priority
                )
            )
            requests[-1].adapter = adapter
        return requests

    def _find_adapter(self, name: str) -> "Adapter":
        if self._adapters is None:
            raise UnsupportedRequestError(
                "LoRA is off, so leave out 'lora_name', or set 'enable_lora' in model.json"
            )
        return self._adapters.find(name)

    def _check_logprobs(self, name: str, asked: int | None) -> None:
        count = count_logprobs(asked, self._limits)
        if count > self._limits.max_logprobs:
            raise InvalidRequestError(
                f"{name!r} asks for {count} tokens, "
                f"but 'max_logprobs' in model.json allows {self._limits.max_logprobs}"
            )

    def _seed_of(self, params: SamplingParams) -> int:
        return self._seeds.getrandbits(64) if params.seed is None else params.seed

    def _matcher(self, params: SamplingParams, stop_token_ids: frozenset[int]) -> GrammarMatcher | None:
        allowed_ids = params.allowed_token_ids
        structure = params.structured_outputs
        has_budget = params.thinking_token_budget is not None
        if has_budget and not (params.markers and params.markers.reasoning_ends and params.detokenize):
            raise InvalidRequestError("'thinking_token_budget' needs a chat whose answer is detokenized")
        if not (allowed_ids or params.bad_words or structure or has_budget):
            return None
        bad_endings = defaultdict(list)
        for *prefix, last in self._tokenizer.spellings(params.bad_words):
            bad_endings[tuple(prefix)].append(last)
        grammar = None
        skipped = 0
        if structure:
            grammar, named = compile_structure(structure, self._grammar_vocabulary)
            shown = token_set(self._tokenizer.shown_ids(params.markers))
            skipped = self._grammar_vocabulary.special & ~(named | shown)
        permitted = token_set(allowed_ids) if allowed_ids else (1 << self._limits.vocab_size) - 1
        stops = token_set(stop_token_ids)
        return GrammarMatcher(permitted, bad_endings, grammar, stops, params.min_tokens, skipped)

    @cached_property
    def _grammar_vocabulary(self) -> Vocabulary:
        try:
            return self._tokenizer.for_grammars(self._limits.vocab_size, sorted(self._eos_token_ids))
        except ValueError as cause:
            raise UnsupportedRequestError(
                f"'structured_outputs' cannot use this model's tokenizer: {cause}"
            ) from None

    def _encode(self, prompt: Prompt) -> list[int]:
        max_model_len = self._limits.max_model_len
        if isinstance(prompt, str) and prompt:
            prompt = self._tokenizer.encode_prompt(check_utf8(prompt, "the prompt"), max_model_len)
        if isinstance(prompt, bytes) or not isinstance(prompt, Sized):
            raise InvalidRequestError(f"a prompt is a text or a list of token ids, not {quote(prompt)}")
        if len(prompt) == 0:
            raise InvalidRequestError("the prompt is empty")
        if len(prompt) >= max_model_len:
            raise too_long(f"{len(prompt)} tokens", max_model_len)
        return self._check_ids("the prompt", prompt)

    def _check_ids(self, where: str, token_ids: Iterable[object]) -> list[int]:
        given: list[Any] = list(token_ids)
        size = self._limits.vocab_size
        # A fast path: on a long prompt the loop below holds the GIL, and so the engine, for milliseconds.
        if set(map(type, given)) == {int} and min(given) >= 0 and max(given) < size:
            return given
        checked = []
        for token_id in given:
            if not isinstance(token_id, Integral) or not 0 <= int(token_id) < size:
                raise InvalidRequestError(
                    f"{where} holds {quote(token_id)}, but token ids go from 0 to {size - 1}"
                )
            checked.append(int(token_id))
        return checked
