"""One request's progress: turns its sampled tokens into text, and decides when it ends."""

from npu_runtime.engine.completion import Completion, FinishReason, Logprob
from npu_runtime.engine.stop_strings import StopStrings
from npu_runtime.engine.tokenizer import Tokenizer
from npu_runtime.errors import NpuError
from npu_runtime.runner.batch import ScoredToken, Sequence
from npu_runtime.sampling.matcher import GrammarMatcher


class Request:
    """One answer. With `whole_characters`, a token is released only once its text is."""

    def __init__(
        self,
        sequence: Sequence,
        tokenizer: Tokenizer,
        matcher: GrammarMatcher | None,
        index: int,
        whole_characters: bool,
        priority: int = 0,
    ) -> None:
        self.sequence, self.matcher, self.index, self.priority = sequence, matcher, index, priority
        self.finish_reason: FinishReason | None = None
        self.error: NpuError | None = None
        self.ended = False
        # While set, `sequence.allowed` is out of date, and `constrain` must come before the next token.
        self._awaits_matcher = False
        params = sequence.params
        self._whole_characters = whole_characters and params.detokenize
        self._released = sequence.prompt_len
        self._tokenizer = tokenizer
        self._detokenizer = tokenizer.continuing(sequence.token_ids, params.skip_special_tokens)
        self._stop_strings = StopStrings(params.stop, params.include_stop_str_in_output)
        self._cumulative_logprob = 0.0
        self._is_scored = params.logprobs is not None
        self._is_plain = params.detokenize and not (matcher or self._is_scored)
        self._has_stop_strings = bool(params.stop)
        self._untaken = self._empty_output()

    @property
    def has_output(self) -> bool:
        return bool(self._untaken.token_ids)

    def take_output(self) -> Completion:
        """All that is new since the last call."""
        output, self._untaken = self._untaken, self._empty_output()
        return output

    def fail(self, error: NpuError) -> None:
        self.error, self.ended = error, True

    def append(self, token_id: int, scores: list[ScoredToken] | None) -> None:
        sequence, output = self.sequence, self._untaken
        sequence.token_ids.append(token_id)
        length = len(sequence.token_ids)
        if self._is_plain and length < sequence.max_length and token_id not in sequence.stop_token_ids:
            text = decoded = self._detokenizer.add(token_id)
        else:
            text = decoded = self._decode(token_id)
            self._follow(token_id, scores)
        if self._has_stop_strings:
            text = self._cut(decoded)
        output.text += text
        if decoded or self.finish_reason or not self._whole_characters:
            output.token_ids += sequence.token_ids[self._released :]
            self._released = length

    def keeps_free_sample(self, token_id: int) -> bool:
        """Whether a token that was sampled without its constraints is the one that they would have given."""
        sequence = self.sequence
        return sequence.allowed is None or (
            sequence.can_use_drafts and not self._awaits_matcher and bool(sequence.allowed >> token_id & 1)
        )

    def constrain(self, allowed: int) -> None:
        self.sequence.allowed, self._awaits_matcher = allowed, False

    def _follow(self, token_id: int, scores: list[ScoredToken] | None) -> None:
        """Its logprobs, the grammar, and the ends that a token itself brings."""
        sequence, output = self.sequence, self._untaken
        if scores and output.logprobs is not None:
            self._cumulative_logprob += scores[0].logprob
            output.cumulative_logprob = self._cumulative_logprob
            text_of = self._tokenizer.token_text
            output.logprobs.append(
                {token: Logprob(logprob, rank, text_of(token)) for token, logprob, rank in scores}
            )
        completes_grammar = self.matcher is not None and self.matcher.advance(token_id)
        if completes_grammar or token_id in sequence.stop_token_ids:
            self._finish("stop")
        elif len(sequence.token_ids) >= sequence.max_length:
            self._finish("length")
        self._awaits_matcher = self.matcher is not None

    def _cut(self, decoded: str) -> str:
        """The text that the stop strings release."""
        sequence = self.sequence
        text, stopped = self._stop_strings.add(decoded, sequence.num_generated > sequence.params.min_tokens)
        if stopped:
            self._finish("stop")
        return text + self._stop_strings.flush() if self.finish_reason else text

    def _finish(self, reason: FinishReason) -> None:
        self.finish_reason = self._untaken.finish_reason = reason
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
        return Completion(
            self.sequence.prompt_len, logprobs=[] if self._is_scored else None, index=self.index
        )
