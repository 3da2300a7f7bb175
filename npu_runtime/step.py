"""The description of one step. The model gets the same object in eager mode and in a graph.

Shapes: T tokens, B sequences, R sampled rows, V vocabulary size. A sequence with drafts samples at each of
its tokens, and any other only at its last. Integer tensors are int32 and the others float32.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

# No request owns this block. Padding rows read it, and write from its first slot on, so every index is valid.
PADDING_BLOCK = 0
# The state slot of all padding rows, which no request owns either.
PADDING_SLOT = 0

# The adapter slot of a row that has no LoRA adapter. The real slots follow it.
NO_ADAPTER = 0
FIRST_ADAPTER_SLOT = 1

# Sampled for a row whose logits are not finite.
NO_TOKEN = -1
# In place of a token that was sampled after a wrong draft.
REJECTED = -2
# In place of NO_TOKEN there. The sequence goes on, but that row has left NaN in the cache.
REJECTED_NO_TOKEN = -3

# A step's result is one float32 row per sampled row, which holds token ids exactly. After these three columns
# come `max_logprobs` ids, likeliest first, and then their logprobs. Unless the step is `scored`, only the
# first column need be there.
TOKEN_COLUMN, LOGPROB_COLUMN, RANK_COLUMN, TOP_COLUMN = range(4)
# A step with a `guess_pass` ends each row with the head's guess at the token after it, and its probability.
GUESS_COLUMNS = slice(-2, None)


class SamplingOptions(NamedTuple):
    """What any row of a batch may ask for. Operators may skip the work of the rest."""

    banned: bool = False
    biased: bool = False
    penalised: bool = False
    random: bool = False
    min_p: bool = False
    top_k: bool = False
    top_p: bool = False
    scored: bool = False


GREEDY = SamplingOptions()
EVERY_OPTION = SamplingOptions(*[True] * len(SamplingOptions._fields))


class Purpose(Enum):
    SERVE = auto()
    PROFILE = auto()
    CAPTURE = auto()


@dataclass(frozen=True)
class SamplingBatch:
    """How to choose each sampled row's next token. Tensors are [R] unless noted.

    A running request has a seat: its row in the tables that stay on the device between steps.
    """

    seats: Tensor
    lengths: Tensor  # tokens so far, which is the position of the token to choose
    prompt_lens: Tensor
    ban_rows: Tensor  # its row of `banned`, which is its seat's unless it follows a draft
    ban_until: Tensor  # that row applies while the length is below this
    top_k: Tensor  # V when off
    num_biases: Tensor
    num_logprobs: Tensor  # -1 when none are wanted
    temperature: Tensor  # 0 for greedy
    top_p: Tensor
    min_p: Tensor
    repetition: Tensor
    presence: Tensor
    frequency: Tensor
    uniform: Tensor  # the row's random number, in [0, 1)
    history: Tensor  # [seats, positions] token ids; complete only for requests with penalties
    banned: Tensor  # [rows, V] bool
    bias_ids: Tensor  # [seats, most] the first `num_biases` count
    biases: Tensor  # [seats, most]
    max_logprobs: int
    options: SamplingOptions
    longest: int  # no row's length is above this; in a graph that samples, it is the limit of the context


# A layer's work on whole sequences. It takes the step and [T, ...] inputs, and returns a [T, ...] output.
EagerWork = Callable[["Step", Sequence[Tensor]], Tensor]
# Ends the piece of a graph that is being captured, and begins the next. It takes the work that a replay does
# between the two, the work's padded inputs, and the shape of one token's output. It returns that output.
Cut = Callable[[EagerWork, Sequence[Tensor], tuple[int, ...]], Tensor]


class ImageRows(NamedTuple):
    """The N tokens that a step has of one image."""

    rows: Tensor  # [N] their places along T
    # [levels, N, width] from the tower. The first replaces their embeddings, and level n + 1 is added to the
    # output of layer n.
    features: Tensor


@dataclass(frozen=True)
class Step:
    """Sequences lie end to end along T. Each attends to its cached context and to its own new tokens."""

    purpose: Purpose
    depth: int  # above zero, each decoding sequence has its last token and this many drafts
    token_ids: Tensor  # [T] with -1 - n in place of draft n of those that the step makes itself
    next_token_ids: Tensor  # [T] for a draft head: the token after each, or -1 - r for that of sampled row r
    positions: Tensor  # [T]
    slots: Tensor  # [T] block * block_size + offset, where each token's key and value go
    active: Tensor  # [T] 1, or 0 for the padding that follows the real tokens
    query_ends: Tensor  # [B] cumulative token counts
    query_lens: Tensor  # [B]
    last_rows: Tensor  # [R] the rows whose logits are sampled
    context_lens: Tensor  # [B] including the new tokens
    block_table: Tensor  # [B, width] padded with PADDING_BLOCK
    state_slots: Tensor  # [B] where each sequence's recurrent state is.
    row_slots: Tensor  # [R] where the state after each sampled row goes. A sequence's first is its own slot
    history_places: Tensor  # [R] with drafts, each token's index in the flattened history
    sampling: SamplingBatch
    peer_tokens: int  # the largest T among the replicas that share their experts with this one
    # For operators that take lengths on the host. The query ends are fixed in a graph, but the context
    # lengths are not: an operator that uses them needs a graph that passes it the new ones at each replay.
    host_query_ends: tuple[int, ...]
    host_context_lens: tuple[int, ...]
    host_block_table: NDArray[np.int32]
    # A draft head's one-token steps, which come before the model's. Only their attention fields are valid.
    # A head that drafts a block has two views of its one pass instead: see runner/block_pass.py.
    draft_passes: tuple["Step", ...]
    anchors: Tensor | None = None  # [B] in such a pass, the token that starts each block
    # The same tokens, for a head that goes over them after the model, to guess the next step's first drafts.
    guess_pass: "Step | None" = None
    # In a step with drafts, this many sequences at the end are chunks of prefills, and have none.
    num_prefills: int = 0
    # Above zero, a query sees only this many keys, its own included. The blocks before them may have been
    # freed, and their columns of the table then hold PADDING_BLOCK.
    window: int = 0
    # A model with both full and sliding layers has several block tables. This is the same step with the
    # slots, the table and the window of each further one.
    other_tables: tuple["Step", ...] = ()
    # The slot of each token's LoRA adapter, and of each sampled row's. Without them, no row has an adapter.
    adapter_slots: Tensor | None = None  # [T]
    sampled_adapter_slots: Tensor | None = None  # [R]
    # In a model whose RoPE has three axes, an image takes fewer positions than tokens. These are then the
    # rows of the rotary table, in place of `positions`.
    rotary_positions: Tensor | None = None  # [T]
    # Only an eager step has images. With such a RoPE it also brings its own rotary table.
    images: tuple[ImageRows, ...] = ()
    cos_sin: Tensor | None = None  # [T, rotary size]
    # Set while the model is captured in pieces. Only `token_ids`, `positions`, `active` and `adapter_slots`
    # are then valid, and the other tensors may be read only inside `run_on_sequences`.
    cut: Cut | None = None

    @property
    def verified_tokens(self) -> int:
        """How many tokens belong to sequences with drafts. They are the first along both T and R."""
        return self.row_slots.shape[0] - self.num_prefills if self.depth else 0

    def run_on_sequences(
        self, work: EagerWork, inputs: Sequence[Tensor], token_shape: tuple[int, ...]
    ) -> Tensor:
        """Runs the part of a layer that uses its cache. A piecewise graph leaves that part eager."""
        return work(self, inputs) if self.cut is None else self.cut(work, inputs, token_shape)

    def on_table(self, table: int) -> "Step":
        return self.other_tables[table - 1] if table else self

    def within(self, window: int) -> "Step":
        """For a layer of a draft head, whose window may be narrower than that of the table it borrows."""
        return replace(self, window=window) if 0 < window < (self.window or window + 1) else self


@dataclass(frozen=True)
class TextStep:
    """A step of a pooling model. B whole texts lie end to end along T, and there is no cache."""

    token_ids: Tensor  # [T]
    positions: Tensor  # [T] with an offset for the second text of a pair, in a model that has token types
    owners: Tensor  # [T] the text that each token belongs to
    query_ends: Tensor  # [B] cumulative token counts
    query_lens: Tensor  # [B]
    first_rows: Tensor  # [B]
    last_rows: Tensor  # [B]
    host_query_ends: tuple[int, ...]
    # Set while the model is captured in pieces. Only `token_ids` and `positions` are then valid.
    cut: Cut | None = None

    def run_on_texts(
        self, work: Callable[["TextStep", Sequence[Tensor]], Tensor], inputs: Sequence[Tensor]
    ) -> Tensor:
        """Runs attention, whose output has its first input's shape. A piecewise graph leaves it eager."""
        if self.cut is None:
            return work(self, inputs)
        return self.cut(cast(EagerWork, work), inputs, inputs[0].shape[1:])
