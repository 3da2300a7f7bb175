"""The output of a request."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str
    # Set only for a token that holds part of a character, which `decoded_token` shows as U+FFFD.
    bytes: list[int] | None = field(default=None, hash=False)


@dataclass
class Completion:
    """A whole answer, or in a stream the part of it that is new."""

    num_prompt_tokens: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    # One entry per token, with the sampled token first. None unless the `logprobs` parameter is set.
    logprobs: list[dict[int, Logprob]] | None = None
    # The sum over the whole answer so far, also in a stream.
    cumulative_logprob: float | None = None
    # Which of the prompt's `n` answers this is.
    index: int = 0
    # The prompt tokens that the prefix cache saved. All `n` answers have the same count.
    # It says how an answer was computed, so equal answers may differ in it.
    num_cached_tokens: int = field(default=0, compare=False)
    # The stop string that ended the answer.
    stop_reason: str | None = None
    # None for the prompt's first token, and then an entry like those of `logprobs` for each of the others.
    # It is None unless the `prompt_logprobs` parameter is set. In a stream, only the first answer has it.
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None

    def extend(self, later: "Completion") -> None:
        """Appends the next part of the same answer."""
        self.text += later.text
        self.token_ids += later.token_ids
        self.finish_reason = later.finish_reason
        self.stop_reason = later.stop_reason
        self.num_cached_tokens = later.num_cached_tokens
        if later.cumulative_logprob is not None:
            self.cumulative_logprob = later.cumulative_logprob
        if self.logprobs is not None:
            self.logprobs += later.logprobs or []
        if self.prompt_logprobs is not None:
            self.prompt_logprobs += later.prompt_logprobs or []
