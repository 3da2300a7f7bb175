"""What the engine hands to the runner and gets back, in plain Python."""

import math
import sys
from collections import abc, deque
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from npu_runtime.sampling.params import SamplingParams

NO_SEAT = -1
# The rows after a step's drafts may be sampled under this many different sets of allowed tokens.
MOST_DRAFT_MASKS = 32
# No two sequences ever have the same revision, and none has 0.
_next_revision = count(1).__next__


class PlacedImage(NamedTuple):
    """An image in a prompt."""

    key: str  # names its content
    # From its first token that the tower fills to its last. Tiles have text between them.
    begin: int
    end: int
    tiles: tuple[int, int, int]  # their number, and the rows and columns of tokens in each
    rotary_offset: int  # what the tokens after it add to their positions for RoPE
    pixels: bytearray | None = None  # only rank 0 has them

    @property
    def tokens(self) -> int:
        return math.prod(self.tiles)


@dataclass(eq=False, slots=True)
class Sequence:
    token_ids: list[int]  # the prompt, then the tokens generated so far
    prompt_len: int
    params: SamplingParams
    seed: int
    stop_token_ids: frozenset[int]  # with the end-of-sequence tokens, unless those are ignored
    max_length: int = sys.maxsize  # it ends with this many tokens, if not before
    leader: "Sequence | None" = None  # another answer to the same prompt, which computes that prompt first
    allowed: int | None = None  # if its next token is constrained, a bit for each token that it may be
    # For prompt logprobs: the positions whose logits have yet to score the prompt token after them.
    unscored: range = range(0)
    num_prompt_logprobs: int = 0  # how many of the likeliest tokens to report at each of those
    images: tuple[PlacedImage, ...] = ()

    # Set before it is scheduled, if it has a LoRA adapter. The digest stands for that one's name and weights.
    adapter_slot: int = 0  # NO_ADAPTER of step.py, which imports torch
    adapter_digest: bytes = b""

    # The scheduler writes these.
    priority: float = math.inf  # the lowest number goes first
    arrival: int = 0
    seat: int = NO_SEAT
    admissions: int = 0  # each admission gives it other blocks, and maybe another seat
    first_admitted_at: float = 0  # on the monotonic clock
    num_cached_tokens: int = 0  # the prefix hit of its first admission

    # The cache manager writes these.
    num_computed: int = 0  # the tokens that the cache holds for it
    block_tables: list[list[int]] = field(default_factory=list)
    capacity: int = 0  # the tokens that every table has blocks for, with room for drafts after them
    state_slots: tuple[int, ...] = ()  # the first has the current state, and the others take those of drafts
    revision: int = field(default_factory=_next_revision)  # changes with `block_tables` and `state_slots`
    block_digests: list[bytes] = field(default_factory=list)

    def mark_changed(self) -> None:
        self.revision = _next_revision()

    def precedence(self) -> tuple[float, int]:
        """The sequence with the highest value is preempted first."""
        return self.priority, self.arrival

    def rotary_offset_at(self, position: int) -> int:
        """For a token of text, or the first of an image."""
        for image in reversed(self.images):
            if image.end <= position:
                return image.rotary_offset
        return 0

    @property
    def num_generated(self) -> int:
        return len(self.token_ids) - self.prompt_len

    @property
    def longest_prefix_hit(self) -> int:
        """A prefill must compute each position whose logits are needed, and so always the last one."""
        return self.unscored.start if self.unscored else len(self.token_ids) - 1


class Chunk(NamedTuple):
    """The tokens of a prefill that one step computes. After a preemption, they include the answer so far."""

    sequence: Sequence
    begin: int
    end: int

    @property
    def samples(self) -> bool:
        """Whether the step yields a token for this chunk. Ask before that token is appended."""
        return self.end == len(self.sequence.token_ids)

    @property
    def images(self) -> list[PlacedImage]:
        """Those that it has a part of."""
        return [image for image in self.sequence.images if image.begin < self.end and self.begin < image.end]

    @property
    def scored_positions(self) -> range:
        """The positions whose logits give prompt logprobs. Ask before the request is given those."""
        unscored = self.sequence.unscored
        return range(max(self.begin, unscored.start), min(self.end, unscored.stop))


class RowDrafts(NamedTuple):
    """What follows the first token of a decoding row."""

    token_ids: abc.Sequence[int] = ()  # up to the step's depth; a head fills in the rest
    # Above zero, this is a further row of its sequence, and earlier rows hold this many of its tokens.
    place: int = 0
    # For a constrained sequence: the set of tokens that each of the row's samples is chosen from, or None.
    allowed: abc.Sequence[int | None] = ()


class ClearState(NamedTuple):
    slot: int


class CopyState(NamedTuple):
    source: int
    target: int


class ResetPage(NamedTuple):
    """The page changes from blocks to states, or back."""

    page: int


CacheCommand = ClearState | CopyState | ResetPage


@dataclass(eq=False)
class Batch:
    """What one step computes: a token of each decoding sequence, and then the chunks."""

    decoding: list[Sequence] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    # Empty while the step that samples them is still in flight.
    token_ids: list[int] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    # The cache manager's own queue. Each command leaves it once it is carried out, so none is lost with a
    # batch that fails or is never launched.
    cache_commands: deque[CacheCommand] = field(default_factory=deque)
    # Empty, or one for each decoding row. A sequence with more drafts than the step's depth has several rows.
    drafts: list[RowDrafts] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.decoding) + len(self.chunks)

    @property
    def sequences(self) -> list[Sequence]:
        return self.decoding + [chunk.sequence for chunk in self.chunks] if self.chunks else self.decoding

    @property
    def scores_prompts(self) -> bool:
        return bool(self.chunks) and any(chunk.scored_positions for chunk in self.chunks)

    @property
    def has_images(self) -> bool:
        return bool(self.chunks) and any(chunk.images for chunk in self.chunks)

    @property
    def has_adapters(self) -> bool:
        return any(sequence.adapter_slot for sequence in self.sequences)

    @property
    def num_tokens(self) -> int:
        return len(self.decoding) + sum(end - begin for _, begin, end in self.chunks)


class SwapOrder(NamedTuple):
    """Tells every rank to go on loading a LoRA adapter. A new number begins another swap."""

    number: int
    folder: str
    slot: int  # NO_ADAPTER while it is only to be read
    is_idle: bool  # whether the engine has no step to run, so that a rank may wait a little


class SwapReport(NamedTuple):
    digest: str | None = None  # of the weights, once they are read
    is_copied: bool = False
    error: str | None = None


class TowerOrder(NamedTuple):
    """Tells a replica's ranks to go on with an image, or to begin one in its place."""

    key: str
    tiles: tuple[int, int, int]
    is_new: bool
    dropped: list[str]  # the keys of the outputs to free first
    multiplications: int = 0  # the most that it may take, unless its first slice takes more


class TowerReport(NamedTuple):
    multiplications: int
    is_finished: bool


class ScoredToken(NamedTuple):
    token_id: int
    logprob: float
    rank: int


# By row of a batch, for each of its tokens: the token's own score, then those of the likeliest others.
ScoresByRow = dict[int, list[list[ScoredToken]]]


class Samples(NamedTuple):
    """By row of a batch. A row has one token, and one more for each accepted draft."""

    token_ids: list[list[int]]  # negative if the logits were not finite
    scores: ScoresByRow  # of the sampled tokens, for the rows that ask for logprobs
    prompt_scores: ScoresByRow  # of the prompt tokens that follow each chunk's `scored_positions`
    # After a guess pass, for each token: the head's guess at the one after it, and that guess's probability.
    guesses: abc.Sequence[list[list[float]]] = ()
