"""What the scheduler hands to the runner and gets back, in plain Python."""

import sys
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
    max_length: int = sys.maxsize  # it ends with this many tokens, if not before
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
    """The tokens of a prompt that one step computes. After a preemption, the answer so far counts too."""

    sequence: Sequence
    begin: int
    end: int

    @property
    def samples(self) -> bool:
        """Whether the step yields a token for it. Ask before that token is appended."""
        return self.end == len(self.sequence.token_ids)


@dataclass(eq=False)
class Batch:
    """What one step computes: a token of each sequence that decodes, and then the chunks."""

    decoding: list[Sequence] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    # Empty while the step that samples them is still running.
    token_ids: list[int] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.decoding) + len(self.chunks)

    @property
    def sequences(self) -> list[Sequence]:
        return self.decoding + [chunk.sequence for chunk in self.chunks] if self.chunks else self.decoding

    @property
    def num_tokens(self) -> int:
        return len(self.decoding) + sum(end - begin for _, begin, end in self.chunks)


class ScoredToken(NamedTuple):
    token_id: int
    logprob: float
    rank: int


class Samples(NamedTuple):
    """By row of a batch. A row has one token, and one more for each accepted draft."""

    token_ids: list[list[int]]  # negative if the logits were not finite
    # Of the rows that ask for logprobs. For each token: its own score, then those of the likeliest others.
    scores: dict[int, list[list[ScoredToken]]]
