"""One request's progress: turns its sampled tokens into text, and decides when it ends."""

from typing import TYPE_CHECKING

from npu_runtime.engine.completion import Completion, FinishReason, Logprob
from npu_runtime.engine.reasoning_budget import ReasoningBudget
from npu_runtime.engine.stop_strings import ContentStopStrings, StopStrings
from npu_runtime.engine.tokenizer import Tokenizer
from npu_runtime.errors import NpuError
from npu_runtime.runner.batch import ScoredToken, Sequence
from npu_runtime.sampling.matcher import GrammarMatcher

if TYPE_CHECKING:
    from npu_runtime.engine.adapter_library import Adapter


class Request:
    """One answer. With `whole_characters`, a token id is held back until its character is complete."""

    def __init__(
        self,
        sequence: Sequence,
        tokenizer: Tokenizer,
        matcher: GrammarMatcher | None,
        index: int,
        whole_characters: bool,
        priority: int = 0,
    ) -> None:
        self.sequence = sequence
        self.matcher = matcher
        self.index = index
        self.priority = priority
        # Whether it is one of many prompts that a client has sent together, and so is in no hurry.
        self.is_bulk = False
        self.adapter: Adapter | None = None
        self.finish_reason: FinishReason | None = None
        self.error: NpuError | None = None
        self.ended = False
        # While set, `sequence.allowed` is out of date, and `constrain` must come before the next token.
        self._awaits_matcher = False
        params = sequence.params
        self._whole_characters = whole_characters and params.detokenize
        # How many of the sequence's tokens are in the prompt or have been put into an output.
        self._num_released = sequence.prompt_len
        self._tokenizer = tokenizer
        self._detokenizer = tokenizer.continuing(
            sequence.token_ids, params.skip_special_tokens, params.markers
        )
        self._stop_strings = (
            ContentStopStrings(params.stop, params.include_stop_str_in_output, params.markers)
            if params.markers and params.stop
            else StopStrings(params.stop, params.include_stop_str_in_output)
        )
        self._cumulative_logprob = 0.0
        self._has_logprobs = params.logprobs is not None
        # Whether an ordinary token needs nothing but its text.
        self._is_plain = params.detokenize and not (matcher or self._has_logprobs)
        self._has_stop_strings = bool(params.stop)
        self._budget = None
        if params.thinking_token_budget is not None:
            assert params.markers
            assert sequence.allowed
            closing_ids = tokenizer.encode_as_written(params.markers.reasoning_ends[0])
            self._budget = ReasoningBudget(params.markers, params.thinking_token_budget, closing_ids)
            self.constrain(sequence.allowed)
        self._untaken = self._empty_output()
        if params.prompt_logprobs is not None and sequence.leader is None:
            # No logits predict the first token.
            self._untaken.prompt_logprobs = [None]

    @property
    def has_output(self) -> bool:
        return bool(self._untaken.token_ids) or any(self._untaken.prompt_logprobs or ())

    def take_output(self) -> Completion:
        """Returns all that is new since the last call."""
        output = self._untaken
        self._untaken = self._empty_output()
        if output.prompt_logprobs is not None:
            self._untaken.prompt_logprobs = []
        # What the other answers reuse of the first one's prompt was not in the cache when the request came.
        output.num_cached_tokens = (self.sequence.leader or self.sequence).num_cached_tokens
        return output

    def fail(self, error: NpuError) -> None:
        self.error = error
        self.ended = True

    def add_prompt_scores(self, scores: list[list[ScoredToken]]) -> None:
        """Takes the scores of the prompt's next tokens. They are not computed again after a preemption."""
        assert self._untaken.prompt_logprobs is not None
        self._untaken.prompt_logprobs += map(self._describe, scores)
        self.sequence.unscored = self.sequence.unscored[len(scores) :]

    def append(self, token_id: int, scores: list[ScoredToken] | None) -> None:
        sequence = self.sequence
        output = self._untaken
        sequence.token_ids.append(token_id)
        length = len(sequence.token_ids)
        if self._is_plain and length < sequence.max_length and token_id not in sequence.stop_token_ids:
            decoded = self._detokenizer.add(token_id)
        else:
            decoded = self._decode(token_id)
            self._record_token(token_id, scores)
            if self._budget:
                self._budget.advance(token_id, decoded)
        output.text += self._apply_stop_strings(decoded) if self._has_stop_strings else decoded
        if decoded or self.finish_reason or not self._whole_characters:
            output.token_ids += sequence.token_ids[self._num_released :]
            self._num_released = length

    def keeps_sample(self, token_id: int, assumed: int | None) -> bool:
        """Whether to keep a token that followed a draft. It was chosen from `assumed`, or from all tokens.

        If a greedy choice from all tokens is allowed, it is also the best of the allowed ones.
        """
        allowed = self.sequence.allowed
        if allowed is None:
            return True
        if self._awaits_matcher:
            return False
        if assumed is None:
            return self.sequence.params.temperature == 0 and bool(allowed >> token_id & 1)
        return assumed == allowed

    def constrain(self, allowed: int) -> None:
        self.sequence.allowed = self._budget.narrow(allowed) if self._budget else allowed
        self._awaits_matcher = False

    def _record_token(self, token_id: int, scores: list[ScoredToken] | None) -> None:
        """Records the logprobs, advances the grammar matcher, and checks if the token ends the answer."""
        sequence = self.sequence
        output = self._untaken
        if scores and output.logprobs is not None:
            self._cumulative_logprob += scores[0].logprob
            output.cumulative_logprob = self._cumulative_logprob
            output.logprobs.append(self._describe(scores))
        completes_grammar = self.matcher is not None and self.matcher.advance(token_id)
        if completes_grammar or token_id in sequence.stop_token_ids:
            self._finish("stop")
        elif len(sequence.token_ids) >= sequence.max_length:
            self._finish("length")
        self._awaits_matcher = self.matcher is not None

    def _describe(self, scores: list[ScoredToken]) -> dict[int, Logprob]:
        tokenizer = self._tokenizer
        return {
            token_id: Logprob(logprob, rank, tokenizer.token_text(token_id), tokenizer.token_bytes(token_id))
            for token_id, logprob, rank in scores
        }

    def _apply_stop_strings(self, decoded: str) -> str:
        """Returns the text that cannot be part of a stop string, and ends the answer if it meets one."""
        sequence = self.sequence
        text, stopped = self._stop_strings.add(decoded, sequence.num_generated > sequence.params.min_tokens)
        if self.finish_reason:
            text += self._stop_strings.flush()
        if stopped or (self.finish_reason and self._stop_strings.found):
            self._finish("stop")
            self._untaken.stop_reason = self._stop_strings.found
        return text

    def _finish(self, reason: FinishReason) -> None:
        self.finish_reason = reason
        self._untaken.finish_reason = reason
        self.ended = True

    def _decode(self, token_id: int) -> str:
        params = self.sequence.params
        silent_stop = (
            token_id in self.sequence.stop_token_ids
            and not params.include_stop_str_in_output
            and (token_id in self._tokenizer.special_ids or token_id not in params.stop_token_ids)
        )
        return self._detokenizer.add(token_id) if params.detokenize and not silent_stop else ""

    def _empty_output(self) -> Completion:
        logprobs: list[dict[int, Logprob]] | None = [] if self._has_logprobs else None
        # Every token makes one, and positional arguments are the quickest.
        return Completion(self.sequence.prompt_len, "", [], None, logprobs, None, self.index)
