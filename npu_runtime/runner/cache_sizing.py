"""Divides a budget of bytes into blocks and state slots, and shrinks the default limits to what fits."""

import bisect
import logging
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from npu_runtime.cache_spec import CacheLayout, CacheSpec, Sharing
from npu_runtime.config import EngineConfig
from npu_runtime.errors import ConfigError
from npu_runtime.runner.limits import Limits

logger = logging.getLogger(__name__)

# A token of prompt, and one of answer.
SHORTEST_REQUEST = 2
# One chat can use this many kept states: at a branch, at the ends of two prompts, and at its answer's end.
_KEPT_STATES_PER_SEQUENCE = 4
# Without sharing, running sequences' states take at most this part of the budget by default, and kept ones
# that part. The states of empty seats are used for kept ones too.
_RUNNING_STATES_SHARE = 1 / 2
_KEPT_STATES_SHARE = 1 / 16


class CacheBytes(NamedTuple):
    """What one layer needs for one block or one slot, in the platform's layout."""

    kv: int
    kv_scales: int  # of an int8 cache
    matrices: int
    conv_window: int
    head_kv: int  # for all layers of the head
    head_hidden: int
    index_keys: int = 0

    def per_block(self, spec: CacheSpec) -> int:
        index_bytes = len(spec.index_sizes) * self.index_keys
        return spec.layers_per_table * (self.kv + self.kv_scales) + index_bytes + self.head_kv

    def per_slot(self, spec: CacheSpec) -> int:
        return len(spec.state_layers) * (self.matrices + self.conv_window) + self.head_hidden


class Overlay(NamedTuple):
    """How one buffer serves as an attention layer's blocks and as the matrices of `layers` recurrent layers.

    A row of the buffer is one layer's matrices for one slot. The first `layers` rows are the padding slot.
    Two halves follow, for the keys and for the values. Each has `gap_rows` that end in the padding blocks,
    and then `page_rows` for each page.
    """

    layers: int
    gap_rows: int
    page_rows: int
    blocks_per_page: int

    @classmethod
    def of(cls, spec: CacheSpec, sizes: CacheBytes, padding_blocks: int) -> "Overlay":
        key_bytes = sizes.kv // 2
        layers = -(-len(spec.state_layers) // spec.layers_per_table)
        # A page must end on a row and on a block.
        step = math.lcm(key_bytes, sizes.matrices) // sizes.matrices
        page_rows = -(-layers // step) * step
        gap_rows = -(-padding_blocks * key_bytes // sizes.matrices)
        return cls(layers, gap_rows, page_rows, page_rows * sizes.matrices // key_bytes)

    def half_ends(self, pages: int) -> list[int]:
        half = self.gap_rows + pages * self.page_rows
        return [self.layers + half, self.layers + 2 * half]

    def total_rows(self, pages: int) -> int:
        return self.half_ends(pages)[1]

    def first_slots(self, pages: int) -> tuple[int, ...]:
        starts = [end - pages * self.page_rows for end in self.half_ends(pages)]
        offsets = range(0, self.page_rows - self.layers + 1, self.layers)
        return tuple(start + offset for start in starts for offset in offsets)


@dataclass(frozen=True)
class CacheSizer:
    """The runner and `triton-npu plan` both size the cache with this."""

    config: EngineConfig
    limits: Limits
    spec: CacheSpec
    sizes: CacheBytes
    sharing: Sharing

    def layout_for(self, budget: int) -> CacheLayout:
        if self.config.num_gpu_blocks_override:
            # As in vLLM's count, a block of the override has a place in every layer.
            blocks = self.config.num_gpu_blocks_override * len(self.spec.windows)
            kept = _KEPT_STATES_PER_SEQUENCE if self._keeps_states else 0
            return self._fixed(blocks, self._running_slots + kept)
        split = self._split(budget)
        if not self.spec.state_layers or self.sharing is Sharing.NONE:
            return split
        shared = self._overlaid(budget) if self.sharing is Sharing.OVERLAID else self._on_demand(budget)
        # Whole pages waste a little, which matters where there is barely room for one request.
        return max(shared, split, key=self.longest_request)

    def scratch_layout(self, blocks: int) -> CacheLayout:
        """With a state for every seat, for the profile run."""
        return self._fixed(blocks, self._running_slots)

    def bytes_of(self, layout: CacheLayout) -> int:
        """For a layout whose blocks and states share no memory."""
        block_bytes = layout.num_blocks * self.sizes.per_block(self.spec)
        return block_bytes + layout.slot_rows * self.sizes.per_slot(self.spec)

    def longest_request(self, layout: CacheLayout) -> int:
        """The most tokens, up to `max_model_len`, with which one sequence fits by itself."""

        def is_too_long(length: int) -> bool:
            return not layout.sequences_that_fit(length, self.limits.max_num_batched_tokens)

        return bisect.bisect_left(range(1, self.limits.max_model_len + 1), True, key=is_too_long)

    def fit_limits(self, layout: CacheLayout) -> Limits:
        """One request must fit in the cache by itself, or preemption could never make room for it."""
        config = self.config
        limits = self.limits
        longest = self.longest_request(layout)
        knob = "num_gpu_blocks_override" if config.num_gpu_blocks_override else "gpu_memory_utilization"
        if longest < SHORTEST_REQUEST:
            raise ConfigError(f"the weights and one step leave no memory for the KV cache; raise {knob!r}")
        if longest < limits.max_model_len:
            if config.max_model_len:
                raise ConfigError(
                    f"the KV cache holds {longest} tokens, fewer than 'max_model_len' "
                    f"({limits.max_model_len}); lower that, or raise {knob!r}"
                )
            logger.warning(
                "max_model_len is %d instead of the model's %d; for more, raise %r",
                longest,
                limits.max_model_len,
                knob,
            )
        seats = limits.max_num_seqs
        if layout.has_recurrent_state and not config.num_gpu_blocks_override:
            seats = min(seats, layout.sequences_that_fit(1, limits.max_num_batched_tokens))
        if seats < limits.max_num_seqs:
            level = logging.WARNING if config.max_num_seqs else logging.INFO
            logger.log(level, "max_num_seqs is %d, since no more sequences' recurrent state fits", seats)
        return replace(limits, max_model_len=longest, max_num_seqs=seats)

    @property
    def _keeps_states(self) -> bool:
        return bool(self.spec.state_layers) and self.config.enable_prefix_caching

    @property
    def _running_slots(self) -> int:
        return self.limits.max_num_seqs * self._fixed(0, 0).slots_per_sequence

    @property
    def _most_useful_slots(self) -> int:
        kept = _KEPT_STATES_PER_SEQUENCE * self.limits.max_num_seqs if self._keeps_states else 0
        return self._running_slots + kept

    @property
    def _most_useful_blocks(self) -> int:
        """For every seat at the full length. Blocks behind a window count too, since prefixes use them."""
        limits = self.limits
        return limits.max_num_seqs * limits.blocks_for(limits.max_positions) * len(self.spec.windows)

    def _fixed(self, blocks: int, slots: int) -> CacheLayout:
        return CacheLayout(
            block_size=self.limits.block_size,
            padding_blocks=self.limits.padding_blocks,
            block_pages=max(blocks, 0),
            state_pages=max(slots, 0),
            windows=self.spec.windows,
            max_depth=self.limits.max_depth,
            has_recurrent_state=bool(self.spec.state_layers),
            has_draft_head=bool(self.spec.head and self.spec.head.hidden_size),
        )

    def _without_padding(self, budget: int) -> int:
        blocks = self.limits.padding_blocks * self.sizes.per_block(self.spec)
        return budget - blocks - self.sizes.per_slot(self.spec)

    def _split(self, budget: int) -> CacheLayout:
        """Gives blocks and states a fixed part each."""
        block_bytes = self.sizes.per_block(self.spec)
        slot_bytes = self.sizes.per_slot(self.spec)
        budget = self._without_padding(budget)
        slots = self._count_split_slots(budget) if self.spec.state_layers else self._running_slots
        return self._fixed(min((budget - slots * slot_bytes) // block_bytes, self._most_useful_blocks), slots)

    def _count_split_slots(self, budget: int) -> int:
        limits = self.limits
        empty = self._fixed(0, 0)
        per_sequence = empty.slots_per_sequence
        slot_bytes = self.sizes.per_slot(self.spec)
        request_blocks = empty.blocks_for_sequence(limits.max_model_len, limits.max_num_batched_tokens)
        beside_request = (budget - request_blocks * self.sizes.per_block(self.spec)) // slot_bytes
        running = self._running_slots
        if not self.config.max_num_seqs or running * slot_bytes >= budget:
            running = min(running, int(budget * _RUNNING_STATES_SHARE) // slot_bytes)
        if self.config.max_model_len:
            running = min(running, beside_request)
        running = max(running // per_sequence, 1) * per_sequence
        # Kept states never shorten the longest request.
        kept = min(int(budget * _KEPT_STATES_SHARE) // slot_bytes, beside_request - running)
        return min(running + max(kept, 0), self._most_useful_slots)

    def _on_demand(self, budget: int) -> CacheLayout:
        """A page is as large as a block or a state, whichever is larger."""
        block_bytes = self.sizes.per_block(self.spec)
        slot_bytes = self.sizes.per_slot(self.spec)
        blocks = -(-slot_bytes // block_bytes)
        slots = blocks * block_bytes // slot_bytes
        pages = self._count_pages(self._without_padding(budget) // (blocks * block_bytes), blocks, slots)
        return self._shared(pages, blocks, tuple(range(1, 1 + slots)), slots)

    def _overlaid(self, budget: int) -> CacheLayout:
        sizes = self.sizes
        overlay = Overlay.of(self.spec, sizes, self.limits.padding_blocks)
        # The convolution's windows, the scales and a draft head's tensors have memory of their own.
        row_bytes = self.spec.layers_per_table * (sizes.matrices + sizes.conv_window) + sizes.head_hidden
        own_block_bytes = self.spec.layers_per_table * sizes.kv_scales + sizes.head_kv
        fixed_bytes = overlay.total_rows(0) * row_bytes + self.limits.padding_blocks * own_block_bytes
        page_bytes = 2 * overlay.page_rows * row_bytes + overlay.blocks_per_page * own_block_bytes
        affordable = (budget - fixed_bytes) // page_bytes
        pages = self._count_pages(affordable, overlay.blocks_per_page, len(overlay.first_slots(0)))
        return self._shared(pages, overlay.blocks_per_page, overlay.first_slots(pages), overlay.page_rows)

    def _count_pages(self, affordable: int, blocks_per_page: int, slots_per_page: int) -> int:
        for_blocks = -(-self._most_useful_blocks // blocks_per_page)
        for_slots = -(-self._most_useful_slots // slots_per_page)
        return max(min(affordable, for_blocks + for_slots), 0)

    def _shared(self, pages: int, blocks: int, first_slots: tuple[int, ...], slot_stride: int) -> CacheLayout:
        return replace(
            self._fixed(pages, pages),
            sharing=self.sharing,
            blocks_per_page=blocks,
            first_slots=first_slots,
            slot_stride=slot_stride,
        )
