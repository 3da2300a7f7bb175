"""What the scheduler hands to the runner and gets back, in plain Python."""

from dataclasses import dataclass, field
from typing import NamedTuple

from npu_runtime.sampling.params import SamplingParams

NO_SEAT = -1


@dataclass(eq=False)
class Sequence:
    token_ids: list[int]  # the prompt, then the tokens generated so far
    prompt_len: int
    params: SamplingParams
    seed: int
    stop_token_ids: frozenset[int]  # with the end-of-sequence tokens, unless those are ignored
    num_computed: int = 0  # the tokens whose keys and values are in `blocks`
    blocks: list[int] = field(default_factory=list)
    block_digests: list[bytes] = field(default_factory=list)
    seat: int = NO_SEAT
    drafts: list[int] = field(default_factory=list)  # the host's guess at what follows
    admissions: int = 0  # each gives it other blocks, and maybe another seat
    allowed: int | None = None  # if its next token is constrained, a bit for each that it may be
    leader: "Sequence | None" = None  # has the same prompt, and computes it first

    @property
    def num_generated(self) -> int:
        return len(self.token_ids) - self.prompt_len

    @property
    def can_use_drafts(self) -> bool:
        """A constraint changes every random draw, but a greedy choice only if it rules that token out."""
        return self.allowed is None or self.params.temperature == 0


class Chunk(NamedTuple):
    """The tokens of a sequence that one step computes."""

    sequence: Sequence
    begin: int
    end: int

    @property
    def samples(self) -> bool:
        """Whether the step yields a token for it. Ask before that token is appended."""
        return self.end == len(self.sequence.token_ids)

    @property
    def decodes(self) -> bool:
        """Whether it is just the token that the step before yielded."""
        return self.samples and self.begin == self.end - 1 and self.sequence.num_generated > 0


class ScoredToken(NamedTuple):
    token_id: int
    logprob: float
    rank: int


class Sample(NamedTuple):
    token_id: int | None  # None if the logits were not finite
    scores: list[ScoredToken] | None = None  # the sampled token, then the likeliest others
