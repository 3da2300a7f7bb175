"""One request's progress: turns its sampled tokens into text, and decides when it ends."""

from npu_runtime.engine.completion import Completion, FinishReason, Logprob
from npu_runtime.engine.stop_strings import StopStrings
from npu_runtime.engine.tokenizer import Tokenizer
from npu_runtime.errors import NpuError
from npu_runtime.runner.batch import ScoredToken, Sequence
from npu_runtime.sampling.guide import Guide


class Request:
    """One answer. With `whole_characters`, a token is released only once its text is."""

    def __init__(
        self,
        sequence: Sequence,
        tokenizer: Tokenizer,
        max_length: int,
        guide: Guide | None,
        index: int,
        whole_characters: bool,
    ) -> None:
        self.sequence, self.index = sequence, index
        self.finish_reason: FinishReason | None = None
        self.error: NpuError | None = None
        params = sequence.params
        self._guide = guide
        self._whole_characters = whole_characters and params.detokenize
        self._released = sequence.prompt_len
        self._tokenizer = tokenizer
        self._max_length = max_length
        self._detokenizer = tokenizer.continuing(sequence.token_ids, params.skip_special_tokens)
        self._stop_strings = StopStrings(params.stop, params.include_stop_str_in_output)
        self._cumulative_logprob = 0.0
        self._untaken = self.empty_output()

    @property
    def ended(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    @property
    def has_output(self) -> bool:
        return bool(self._untaken.token_ids)

    def take_output(self) -> Completion:
        """All that is new since the last call."""
        output, self._untaken = self._untaken, self.empty_output()
        return output

    def append(self, token_id: int, scores: list[ScoredToken] | None) -> None:
        sequence, output = self.sequence, self._untaken
        sequence.token_ids.append(token_id)
        if scores and output.logprobs is not None:
            self._cumulative_logprob += scores[0].logprob
            output.cumulative_logprob = self._cumulative_logprob
            text_of = self._tokenizer.token_text
            output.logprobs.append(
                {token: Logprob(logprob, rank, text_of(token)) for token, logprob, rank in scores}
            )

        may_stop = sequence.num_generated > sequence.params.min_tokens
        decoded = self._decode(token_id)
        text, met_stop_string = self._stop_strings.add(decoded, may_stop)
        completes_grammar = self._guide is not None and self._guide.advance(token_id)
        if met_stop_string or completes_grammar or token_id in sequence.stop_token_ids:
            self.finish_reason = "stop"
        elif len(sequence.token_ids) >= self._max_length:
            self.finish_reason = "length"
        elif self._guide:
            try:
                sequence.allowed = self._guide.allowed()
            except NpuError as error:
                self.error = error
        if decoded or self.finish_reason or not self._whole_characters:
            output.token_ids += sequence.token_ids[self._released :]
            self._released = len(sequence.token_ids)
        output.text += text + self._stop_strings.flush() if self.finish_reason else text
        output.finish_reason = self.finish_reason

    def keeps_free_sample(self, token_id: int) -> bool:
        """Whether a token that was sampled without its constraints is the one that they would have given."""
        sequence = self.sequence
        return sequence.allowed is None or (
            sequence.can_use_drafts and bool(sequence.allowed >> token_id & 1)
        )

    def _decode(self, token_id: int) -> str:
        params = self.sequence.params
        silent_stop = (
            token_id in self.sequence.stop_token_ids
            and not params.include_stop_str_in_output
            and (token_id in self._tokenizer.special_ids or token_id not in params.stop_token_ids)
        )
        return self._detokenizer.add(token_id) if params.detokenize and not silent_stop else ""

    def empty_output(self) -> Completion:
        logprobs: list[dict[int, Logprob]] | None = None if self.sequence.params.logprobs is None else []
        return Completion(self.sequence.prompt_len, logprobs=logprobs, index=self.index)
