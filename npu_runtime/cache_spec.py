"""What a model keeps between steps, and how the cache's memory is divided, as plain data.

`triton-npu plan`, the runner and the engine all size the cache from these descriptions.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

# Each block table costs host time in every step.
_MAX_TABLES = 8


@dataclass(frozen=True)
class KvSpec:
    """A layer that keeps a key and a value for each token, in blocks."""

    kv_heads: int
    head_size: int
    rope_size: int = 0  # above zero in a latent cache
    window: int = 0  # above zero, the layer needs only this many of the latest tokens
    int8: bool = False
    index_size: int = 0  # above zero, the layer also keeps a key of this size for its indexer


@dataclass(frozen=True)
class StateSpec:
    """A recurrent layer, which keeps one state of a fixed size for each sequence."""

    taps: int
    channels: int
    value_heads: int
    key_size: int
    value_size: int


class HeadSpec(NamedTuple):
    """A draft head keeps its layers' keys and values."""

    kv: KvSpec  # of each layer
    # Above zero, it pairs each token with the state before, and keeps one such state for each sequence.
    hidden_size: int = 0
    layers: int = 1


class KvPlace(NamedTuple):
    """Where an attention layer's keys and values are."""

    table: int  # the block table that the layer reads
    tensor: int  # layers of different tables share a tensor, and use different blocks of it


@dataclass(frozen=True)
class CacheSpec:
    """What one rank's model keeps.

    Attention layers form groups of one size, each with one window and a block table of its own. So a block
    has the same bytes in any table, and the blocks that a sliding layer frees can serve a full one.
    """

    layers: tuple[KvSpec | StateSpec, ...]
    head: HeadSpec | None = None

    @cached_property
    def kv_layers(self) -> list[KvSpec]:
        return [layer for layer in self.layers if isinstance(layer, KvSpec)]

    @cached_property
    def state_layers(self) -> list[StateSpec]:
        return [layer for layer in self.layers if isinstance(layer, StateSpec)]

    @property
    def kv(self) -> KvSpec:
        """The shape that all attention layers have, without an indexer's keys."""
        (shape,) = {replace(layer, window=0, index_size=0) for layer in self.kv_layers}
        return shape

    @cached_property
    def index_sizes(self) -> list[int]:
        """One for each layer that has an indexer. Such a model has no windows and no recurrent state."""
        return [layer.index_size for layer in self.kv_layers if layer.index_size]

    @cached_property
    def layers_per_table(self) -> int:
        """The group size that leaves the fewest places empty, within the limit on tables."""
        counts = Counter(layer.window for layer in self.kv_layers).values()

        def cost(size: int) -> tuple[bool, int, int]:
            tables = sum(-(-count // size) for count in counts)
            return tables > _MAX_TABLES, tables * size, tables

        return min(range(1, max(counts) + 1), key=cost)

    @cached_property
    def windows(self) -> tuple[int, ...]:
        """The window of each block table, or 0 for full attention, which comes first."""
        counts = Counter(layer.window for layer in self.kv_layers)
        size = self.layers_per_table
        return tuple(window for window in sorted(counts) for _ in range(0, counts[window], size))

    def kv_places(self) -> list[KvPlace]:
        """One for each of `kv_layers`."""
        seen: Counter[int] = Counter()
        places = []
        for layer in self.kv_layers:
            group, tensor = divmod(seen[layer.window], self.layers_per_table)
            places.append(KvPlace(self.windows.index(layer.window) + group, tensor))
            seen[layer.window] += 1
        return places


class Sharing(Enum):
    """How a platform lets blocks and recurrent state take turns in the same memory."""

    NONE = auto()  # each has a fixed part of the budget
    OVERLAID = auto()  # their tensors are views of the same bytes
    ON_DEMAND = auto()  # their tensors take memory only where they are written, and can give it back


@dataclass(frozen=True)
class CacheLayout:
    """The ids of blocks and state slots, page by page.

    A page holds either `blocks_per_page` blocks or `len(first_slots)` states. With sharing, each page can
    change between the two. Without it, blocks and states have pages of their own, with one in each.
    """

    block_size: int
    padding_blocks: int  # the first ids, which no sequence owns
    block_pages: int
    state_pages: int = 0
    windows: tuple[int, ...] = (0,)
    sharing: Sharing = Sharing.NONE
    blocks_per_page: int = 1
    # The slots of page 0, and the distance to those of the next page. Slot 0 belongs to padding rows.
    first_slots: tuple[int, ...] = (1,)
    slot_stride: int = 1
    max_depth: int = 0
    has_recurrent_state: bool = False
    has_draft_head: bool = False  # one that pairs tokens with states

    @property
    def num_blocks(self) -> int:
        return self.block_pages * self.blocks_per_page

    @property
    def num_tokens(self) -> int:
        """How many tokens fit, if every layer keeps each of them and no page holds a state."""
        return self.num_blocks // len(self.windows) * self.block_size

    @property
    def num_slots(self) -> int:
        return self.state_pages * len(self.first_slots)

    @property
    def slot_rows(self) -> int:
        """The length of a tensor that every slot can index."""
        return max(self.slots_of(self.state_pages - 1)) + 1 if self.state_pages else 1

    @property
    def slots_per_sequence(self) -> int:
        """A step with drafts keeps the state after each of its tokens, since any may be the last accepted."""
        return 1 + self.max_depth if self.has_recurrent_state or self.has_draft_head else 0

    def blocks_of(self, page: int) -> Sequence[int]:
        first = self.padding_blocks + page * self.blocks_per_page
        return range(first, first + self.blocks_per_page)

    def slots_of(self, page: int) -> Sequence[int]:
        return [slot + page * self.slot_stride for slot in self.first_slots]

    def blocks_for_sequence(self, length: int, max_chunk: int) -> int:
        """The most blocks that a sequence of this many tokens holds at one time, over all tables."""

        def blocks_for(tokens: int) -> int:
            return -(-(tokens + self.max_depth) // self.block_size)

        whole = blocks_for(length)
        # A window can start in the middle of a block, and the next step may be scheduled one token ahead.
        sliding = [min(whole, blocks_for(window + max_chunk + 1) + 1) for window in self.windows if window]
        return whole * self.windows.count(0) + sum(sliding)

    def sequences_that_fit(self, length: int, max_chunk: int) -> int:
        """How many sequences of this length can run at once, with no prefix in common."""
        blocks = self.blocks_for_sequence(length, max_chunk)
        count = self.num_blocks // blocks
        if self.slots_per_sequence:
            count = min(count, self.num_slots // self.slots_per_sequence)
        if self.sharing is Sharing.NONE:
            return count

        def pages_for(sequences: int) -> int:
            block_pages = -(-sequences * blocks // self.blocks_per_page)
            return block_pages - (-sequences * self.slots_per_sequence // len(self.first_slots))

        while pages_for(count) > self.block_pages:
            count -= 1
        return count


def first_needed_block(position: int, window: int, block_size: int) -> int:
    """The first column of a block table that a step from `position` on reads.

    It covers one token more than the window, since a draft head starts one position earlier.
    """
    return max(position - window, 0) // block_size if window else 0
