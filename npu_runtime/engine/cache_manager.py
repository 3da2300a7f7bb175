"""The one owner of a replica's cache: which blocks and state slots each sequence has, and what stays cached.

It works on ids alone. What has to happen to the tensors goes into `commands`, which the runner carries out
in order before its next step. `states.py` has the part for recurrent state.
"""

from collections import deque

from npu_runtime.cache_spec import CacheLayout, Sharing, first_needed_block
from npu_runtime.engine.pool import Pages, Pool
from npu_runtime.engine.prefixes import Match, PrefixIndex
from npu_runtime.engine.states import StateSlots
from npu_runtime.runner.batch import CacheCommand, ResetPage, Sequence

# In a block table, in place of a block behind the window. The runner never reads that column.
_FREED = 0


class CacheManager:
    def __init__(self, layout: CacheLayout, max_chunk: int, prefix_caching: bool) -> None:
        self.layout = layout
        self.prefix_caching = prefix_caching
        self.keeps_states = prefix_caching and layout.has_recurrent_state
        self.commands: deque[CacheCommand] = deque()
        self._max_chunk = max_chunk
        self._has_windows = any(layout.windows)
        self._shares_pages = layout.sharing is not Sharing.NONE
        block_pages = Pages(layout.block_pages, lambda page: self.commands.append(ResetPage(page)))
        self._blocks = Pool(block_pages, layout.blocks_of)
        self._slots = Pool(block_pages if self._shares_pages else Pages(layout.state_pages), layout.slots_of)
        self._index = PrefixIndex(layout, self._blocks, self._slots)
        self._states = StateSlots(layout, self._slots, self._index, self.commands)
        # For each running sequence, by block table: the blocks before this column have been freed.
        self._first_columns: dict[Sequence, list[int]] = {}
        # The sequences whose state slots are already those of the step after the one to be committed.
        self._turned_ahead: set[Sequence] = set()

    @property
    def usage(self) -> float:
        """The share of the blocks' memory that running sequences hold."""
        states = self._slots.num_held / self.layout.num_slots if self._shares_pages else 0
        return self._blocks.num_held / self.layout.num_blocks + states

    @property
    def available_blocks(self) -> int:
        return self._blocks.num_available

    def cached_tokens(self, sequence: Sequence) -> int:
        """How many of the sequence's tokens a prefill would find in the cache now."""
        return self._match(sequence).usable * self.layout.block_size

    def reusable_tokens(self, sequence: Sequence) -> int:
        """The most that `cached_tokens` can become."""
        return self._index.reusable_blocks(sequence) * self.layout.block_size if self.prefix_caching else 0

    def awaits_state(self, sequence: Sequence) -> bool:
        """Whether a running prefill is about to keep a state that this sequence can start from."""
        return self.keeps_states and self._states.is_about_to_keep_state_for(sequence)

    def cuts_of(self, sequence: Sequence) -> list[int]:
        """The positions, ascending, that no chunk of this sequence may cross."""
        return self._states.cuts_of(sequence)

    def admit(self, sequence: Sequence, avoids_small_cuts: bool = False) -> bool:
        """Gives a sequence its cached prefix, its state and the blocks for its prefill, or else nothing."""
        match = self._match(sequence)
        fits = self._allocate(sequence, match.usable)
        if not fits and not self._first_columns:
            # Nothing else is running, so the cached prefix must span so many pages that none is left for
            # the state. Without its prefix, the sequence fits.
            fits = self._allocate(sequence, 0)
        if not fits:
            return False
        if self.keeps_states:
            self._states.plan_cuts(sequence, match.in_blocks * self.layout.block_size, avoids_small_cuts)
        return True

    def grow(self, sequence: Sequence, ahead: int = 0) -> bool:
        """Gives a sequence the blocks for its next step, and returns whether they fit.

        With `ahead`, the blocks are for the step after the one in flight, which may add that many tokens.
        """
        if not self._has_windows:
            return self._grow_single_table(sequence, ahead)
        self._free_behind_windows(sequence)
        lengths = self._table_lengths(sequence, sequence.num_computed, ahead)
        pairs = zip(lengths, sequence.block_tables, strict=True)
        missing = sum(max(length - len(blocks), 0) for length, blocks in pairs)
        if missing > self._blocks.num_available and not self._make_room(missing):
            return False
        self._extend_tables(sequence, lengths)
        return True

    def commit_chunk(self, sequence: Sequence, end: int) -> None:
        """Records that a prefill has reached `end`. A token that it sampled must have been appended."""
        begin = sequence.num_computed
        sequence.num_computed = end
        self._publish_blocks(sequence, begin, end)
        self._states.commit_chunk(sequence)

    def commit_decode(self, sequences: list[Sequence]) -> None:
        """Records a step of these decoding sequences, whose new tokens must have been appended."""
        size = self.layout.block_size
        for sequence in sequences:
            begin = sequence.num_computed
            end = len(sequence.token_ids) - 1
            sequence.num_computed = end
            if end % size < end - begin:
                self._finish_blocks(sequence, begin, end)
            if end - begin > 1 and sequence not in self._turned_ahead:
                _turn_state_slots(sequence, end - begin - 1)
        self._turned_ahead.clear()

    def accept_ahead(self, sequence: Sequence, accepted: int) -> None:
        """Readies the state for the next step, before the step that accepted these drafts is committed."""
        self._copy_state_at_boundary(sequence, sequence.num_computed, sequence.num_computed + 1 + accepted)
        _turn_state_slots(sequence, accepted)
        self._turned_ahead.add(sequence)

    def prepare_to_run_ahead(self, sequences: list[Sequence]) -> None:
        """Copies the states that the step in flight leaves at a block boundary.

        The next step of these sequences overwrites those states before the step in flight is committed.
        """
        for sequence in sequences if self.keeps_states else ():
            self._copy_state_at_boundary(sequence, sequence.num_computed, sequence.num_computed + 1)

    def release(self, sequence: Sequence) -> None:
        self._states.release(sequence)
        self._release_blocks(sequence.block_tables, self._first_columns.pop(sequence))
        sequence.block_tables = []
        sequence.num_computed = 0
        sequence.capacity = 0

    def _match(self, sequence: Sequence) -> Match:
        return self._index.match(sequence) if self.prefix_caching else Match(0, 0)

    def _allocate(self, sequence: Sequence, cached_blocks: int) -> bool:
        """Starts a sequence after its first `cached_blocks` blocks, if all that it needs fits."""
        layout = self.layout
        begin = cached_blocks * layout.block_size
        first_columns = [first_needed_block(begin, window, layout.block_size) for window in layout.windows]
        tables = [
            [_FREED] * first
            + [self._hold_block(sequence, table, each) for each in range(first, cached_blocks)]
            for table, first in enumerate(first_columns)
        ]
        lengths = self._table_lengths(sequence, begin, ahead=0)
        if not self._can_take(sum(lengths) - cached_blocks * len(tables), layout.slots_per_sequence):
            self._release_blocks(tables, first_columns)
            return False
        self._first_columns[sequence] = first_columns
        sequence.block_tables = tables
        sequence.num_computed = begin
        # The state comes first, since taking blocks may give the page of a kept state away.
        self._states.start(sequence)
        self._extend_tables(sequence, lengths)
        return True

    def _can_take(self, blocks: int, slots: int) -> bool:
        state_pages = self._slots.pages_to_take(slots) if self._shares_pages else 0
        available_blocks = self._blocks.num_available - state_pages * self._blocks.per_page
        return slots <= self._slots.num_available and blocks <= available_blocks

    def _make_room(self, blocks: int) -> bool:
        """Gives up held states until this many blocks are available. Returns whether they are."""
        return self._states.give_up_resume_states(until=lambda: blocks <= self._blocks.num_available)

    def _hold_block(self, sequence: Sequence, table: int, column: int) -> int:
        block = self._blocks.find(self._index.block_key(sequence, table, column))
        assert block is not None
        self._blocks.hold(block)
        return block

    def _grow_single_table(self, sequence: Sequence, ahead: int) -> bool:
        """The fast path of `grow` for a model without windows. A large batch runs it in every step."""
        while sequence.capacity < len(sequence.token_ids) + ahead:
            if not (self._blocks.num_available or self._make_room(1)):
                return False
            sequence.block_tables[0].append(self._blocks.take())
            sequence.capacity += self.layout.block_size
            sequence.mark_changed()
        return True

    def _table_lengths(self, sequence: Sequence, num_computed: int, ahead: int) -> list[int]:
        """A full layer gets blocks for all known tokens, so that no prefill is begun in vain.

        A sliding layer gets them one chunk at a time.
        """
        layout = self.layout
        size = layout.block_size
        # The step may add drafts, and a block that is partly used counts too.
        margin = ahead + layout.max_depth + size - 1
        whole = (len(sequence.token_ids) + margin) // size
        next_chunk = min(whole, (num_computed + self._max_chunk + margin) // size)
        return [next_chunk if window else whole for window in layout.windows]

    def _extend_tables(self, sequence: Sequence, lengths: list[int]) -> None:
        for blocks, length in zip(sequence.block_tables, lengths, strict=True):
            while len(blocks) < length:
                blocks.append(self._blocks.take())
        shortest = min(map(len, sequence.block_tables))
        sequence.capacity = shortest * self.layout.block_size - self.layout.max_depth
        sequence.mark_changed()

    def _free_behind_windows(self, sequence: Sequence) -> None:
        first_columns = self._first_columns[sequence]
        for table, window in enumerate(self.layout.windows):
            blocks = sequence.block_tables[table]
            first = first_needed_block(sequence.num_computed, window, self.layout.block_size)
            for column in range(first_columns[table], first):
                self._blocks.release(blocks[column])
                blocks[column] = _FREED
            first_columns[table] = first

    def _release_blocks(self, tables: list[list[int]], first_columns: list[int]) -> None:
        # Last column first: a prefix is useful without its end, so its end is evicted sooner.
        for column in reversed(range(min(first_columns), max(map(len, tables)))):
            for blocks, first in zip(tables, first_columns, strict=True):
                if first <= column < len(blocks):
                    self._blocks.release(blocks[column])

    def _publish_blocks(self, sequence: Sequence, begin: int, end: int) -> None:
        size = self.layout.block_size
        for table, blocks in enumerate(sequence.block_tables if self.prefix_caching else ()):
            for column in range(begin // size, end // size):
                self._blocks.publish(blocks[column], self._index.block_key(sequence, table, column))

    def _finish_blocks(self, sequence: Sequence, begin: int, end: int) -> None:
        """Publishes the blocks that a decode step has filled, and keeps the state at their end."""
        self._publish_blocks(sequence, begin, end)
        if self.keeps_states:
            self._copy_state_at_boundary(sequence, begin, end)
            self._states.publish_answer_state(sequence)

    def _copy_state_at_boundary(self, sequence: Sequence, begin: int, end: int) -> None:
        """If a step from `begin` to `end` reaches the end of a block, copies the state there, once."""
        boundary = end - end % self.layout.block_size
        if self.keeps_states and boundary > begin:
            self._states.copy_answer_state(sequence, boundary, sequence.state_slots[boundary - begin - 1])


def _turn_state_slots(sequence: Sequence, accepted: int) -> None:
    """Makes the state after the last accepted draft the current one.

    A step writes the state after each of its tokens to the next slot, so rejected drafts need no undoing.
    """
    if slots := sequence.state_slots:
        sequence.state_slots = slots[accepted:] + slots[:accepted]
        sequence.mark_changed()
