"""The output of a request."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str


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

    def extend(self, later: "Completion") -> None:
        """Appends the next part of the same answer."""
        self.text += later.text
        self.token_ids += later.token_ids
        self.finish_reason = later.finish_reason
        if later.cumulative_logprob is not None:
            self.cumulative_logprob = later.cumulative_logprob
        if self.logprobs is not None:
            self.logprobs += later.logprobs or []
