"""The one owner of a replica's cache: which blocks and state slots each sequence has, and what stays cached.

It works on ids alone. What has to happen to the tensors goes into `commands`, which the runner carries out
in order before its next step.
"""

from collections import deque
from dataclasses import dataclass, field

from npu_runtime.cache_spec import CacheLayout, Sharing, first_needed_block
from npu_runtime.engine.pool import Pages, Pool
from npu_runtime.engine.prefixes import Match, PrefixIndex
from npu_runtime.runner.batch import CacheCommand, ClearState, CopyState, ResetPage, Sequence

# A chat template may end a prompt with a few tokens that it leaves out of the history, such as "<think>".
_PROMPT_END_MARGIN = 16
# Where a prompt leaves a cached one, its state is kept if a later prompt would gain this many blocks.
_MIN_BRANCH_GAIN_BLOCKS = 2
# Keeping a state cuts a prefill into two steps. With `avoids_small_cuts`, it must save more tokens than this.
_SMALL_GAIN_TOKENS = 64
# In a block table, in place of a block behind the window. The runner never reads that column.
_FREED = 0


@dataclass
class _Allocation:
    """What the manager knows of a running sequence beyond the sequence's own fields."""

    first_columns: list[int]  # by block table: the blocks before this column have been freed
    # The positions at which its prefill has yet to end a chunk, so that the state there can be kept.
    cuts: list[int] = field(default_factory=list)
    kept_keys: list[bytes] = field(default_factory=list)
    # The position of the last state that it has copied, or tried to. While the step that computes that state
    # is still in flight, the copy's slot is unpublished.
    copied_at: int = 0
    unpublished_slot: int | None = None
    # The state that it kept while decoding. The one at the next block boundary replaces it.
    answer_key: bytes | None = None
    # A kept state that it holds, to resume from after a preemption. That is the one at its prompt's end,
    # which the next turn of a chat needs too, or after a short prompt the one in its answer.
    resume_slot: int | None = None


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
        self._states = Pool(block_pages if self._shares_pages else Pages(layout.state_pages), layout.slots_of)
        self._index = PrefixIndex(layout, self._blocks, self._states)
        self._allocations: dict[Sequence, _Allocation] = {}

    @property
    def usage(self) -> float:
        """The share of the blocks' memory that running sequences hold."""
        states = self._states.num_held / self.layout.num_slots if self._shares_pages else 0
        return self._blocks.num_held / self.layout.num_blocks + states

    @property
    def available_blocks(self) -> int:
        return self._blocks.num_available

    def cached_tokens(self, sequence: Sequence) -> int:
        """How many of its tokens a prefill would skip now."""
        return self._match(sequence).usable * self.layout.block_size

    def reusable_tokens(self, sequence: Sequence) -> int:
        """The most that `cached_tokens` can become."""
        return self._index.reusable_blocks(sequence) * self.layout.block_size if self.prefix_caching else 0

    def awaits_state(self, sequence: Sequence) -> bool:
        """Whether a running prefill is about to keep a state that this sequence can start from."""
        size = self.layout.block_size
        return self.keeps_states and any(
            self._index.state_key(other, cut // size) == self._index.state_key(sequence, cut // size)
            for other, allocation in self._allocations.items()
            for cut in allocation.cuts
            if cut < len(sequence.token_ids)
        )

    def cuts_of(self, sequence: Sequence) -> list[int]:
        """The positions, ascending, that no chunk of this sequence may cross."""
        return self._allocations[sequence].cuts

    def admit(self, sequence: Sequence, avoids_small_cuts: bool = False) -> bool:
        """Gives a sequence its cached prefix, its state and the blocks for its prefill, or else nothing."""
        match = self._match(sequence)
        fits = self._allocate(sequence, match.usable)
        if not fits and not self._allocations:
            # Its prefix is spread over so many pages that no page is left for its state.
            fits = self._allocate(sequence, 0)
        if not fits:
            return False
        if self.keeps_states:
            self._allocations[sequence].cuts = self._choose_cuts(sequence, match.in_blocks, avoids_small_cuts)
        return True

    def grow(self, sequence: Sequence, ahead: int = 0) -> bool:
        """Gives it the blocks for its next step, or with `ahead` for the one after. Says whether they fit."""
        if not self._has_windows:
            return self._grow_single_table(sequence, ahead)
        self._free_behind_windows(sequence, self._allocations[sequence])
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
        allocation = self._allocations[sequence]
        if allocation.cuts and allocation.cuts[0] == end:
            del allocation.cuts[0]
            self._let_go_of_resume_state(allocation)
            self._copy_state(sequence, allocation, end, sequence.state_slots[0])
            if key := self._publish_state(sequence, allocation):
                allocation.kept_keys.append(key)

    def commit_decode(self, sequences: list[Sequence]) -> None:
        """Records a step of these decoding sequences, whose new tokens must have been appended."""
        size = self.layout.block_size
        for sequence in sequences:
            begin = sequence.num_computed
            end = len(sequence.token_ids) - 1
            sequence.num_computed = end
            if end % size < end - begin:
                self._finish_blocks(sequence, begin, end)
            if end - begin > 1 and sequence.state_slots:
                # The step wrote the state after each of its tokens to the next slot. The state after the
                # last accepted one becomes the current state, and rejected drafts need no undoing.
                slots = sequence.state_slots
                accepted = end - begin - 1
                sequence.state_slots = slots[accepted:] + slots[:accepted]
                sequence.mark_changed()

    def prepare_to_run_ahead(self, sequences: list[Sequence]) -> None:
        """Their next step will start before the one in flight is committed, and overwrite its states."""
        size = self.layout.block_size
        for sequence in sequences if self.keeps_states else ():
            if (sequence.num_computed + 1) % size == 0:
                self._copy_answer_state(sequence, sequence.num_computed + 1, sequence.state_slots[0])

    def release(self, sequence: Sequence) -> None:
        allocation = self._allocations.pop(sequence)
        self._let_go_of_resume_state(allocation)
        if allocation.unpublished_slot is not None:
            self._states.release(allocation.unpublished_slot)
        # A state is of no use without the blocks before it, so both get the same age.
        for key in filter(None, [*allocation.kept_keys, allocation.answer_key]):
            self._states.touch(key)
        self._release_blocks(sequence.block_tables, allocation.first_columns)
        for slot in sequence.state_slots:
            self._states.release(slot)
        sequence.block_tables = []
        sequence.state_slots = ()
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
        self._allocations[sequence] = _Allocation(first_columns)
        sequence.block_tables = tables
        sequence.num_computed = begin
        # The state comes first, since taking blocks may give the page of a kept state away.
        self._start_state(sequence, cached_blocks)
        self._extend_tables(sequence, lengths)
        return True

    def _can_take(self, blocks: int, slots: int) -> bool:
        state_pages = self._states.pages_to_take(slots) if self._shares_pages else 0
        available_blocks = self._blocks.num_available - state_pages * self._blocks.per_page
        return slots <= self._states.num_available and blocks <= available_blocks

    # Blocks.

    def _hold_block(self, sequence: Sequence, table: int, column: int) -> int:
        block = self._blocks.find(self._index.block_key(sequence, table, column))
        assert block is not None
        self._blocks.hold(block)
        return block

    def _grow_single_table(self, sequence: Sequence, ahead: int) -> bool:
        """`grow` for a model without windows, in few calls, since a large batch needs it in each step."""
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

    def _free_behind_windows(self, sequence: Sequence, allocation: _Allocation) -> None:
        for table, window in enumerate(self.layout.windows):
            blocks = sequence.block_tables[table]
            first = first_needed_block(sequence.num_computed, window, self.layout.block_size)
            for column in range(allocation.first_columns[table], first):
                self._blocks.release(blocks[column])
                blocks[column] = _FREED
            allocation.first_columns[table] = first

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
        """For a decode step that crossed a block boundary."""
        self._publish_blocks(sequence, begin, end)
        if self.keeps_states:
            # Any token may be the answer's last, so the state at its latest boundary is always kept.
            boundary = end - end % self.layout.block_size
            self._copy_answer_state(sequence, boundary, sequence.state_slots[boundary - begin - 1])
            allocation = self._allocations[sequence]
            allocation.answer_key = self._publish_state(sequence, allocation)

    # Recurrent state.

    def _start_state(self, sequence: Sequence, cached_blocks: int) -> None:
        kept = None
        if self.keeps_states and cached_blocks:
            key = self._index.state_key(sequence, cached_blocks)
            kept = self._states.find(key)
            self._states.touch(key)
            self._allocations[sequence].kept_keys.append(key)
        # This may evict the kept state. Its contents last until a later command or step overwrites them.
        sequence.state_slots = tuple(self._states.take() for _ in range(self.layout.slots_per_sequence))
        if not self.layout.has_recurrent_state:
            return
        current = sequence.state_slots[0]
        if kept is None:
            self.commands.append(ClearState(current))
        elif kept != current:
            self.commands.append(CopyState(kept, current))

    def _choose_cuts(self, sequence: Sequence, matched_blocks: int, avoids_small_cuts: bool) -> list[int]:
        """Near the prompt's end, for the next turn of a chat, and where the prompt leaves a cached one."""
        size = self.layout.block_size
        begin = sequence.num_computed
        near_end = (len(sequence.token_ids) - _PROMPT_END_MARGIN) // size * size
        if near_end - begin <= (_SMALL_GAIN_TOKENS if avoids_small_cuts else 0):
            return []
        branch = matched_blocks * size
        return (
            [branch, near_end] if begin + _MIN_BRANCH_GAIN_BLOCKS * size <= branch < near_end else [near_end]
        )

    def _copy_answer_state(self, sequence: Sequence, position: int, source: int) -> None:
        allocation = self._allocations[sequence]
        if allocation.copied_at >= position:
            return
        # The next turn of a chat needs the state at the prompt's end, however long the answer takes.
        for key in allocation.kept_keys:
            self._states.touch(key)
        if allocation.answer_key:
            if self._states.find(allocation.answer_key) == allocation.resume_slot:
                self._let_go_of_resume_state(allocation)
            self._states.forget(allocation.answer_key)
            allocation.answer_key = None
        elif self._states.num_available <= len(self._allocations):
            # The few slots that are left go to the running sequences' prompts, which are reused more often.
            allocation.copied_at = position
            return
        self._copy_state(sequence, allocation, position, source)

    def _copy_state(self, sequence: Sequence, allocation: _Allocation, position: int, source: int) -> None:
        """Copies the state at `position` to a slot of its own, if there is room."""
        allocation.copied_at = position
        if self._states.num_available:
            allocation.unpublished_slot = self._states.take()
            self.commands.append(CopyState(source, allocation.unpublished_slot))

    def _publish_state(self, sequence: Sequence, allocation: _Allocation) -> bytes | None:
        """Offers the last copy to later requests. Returns its key, unless that state was cached already."""
        slot = allocation.unpublished_slot
        allocation.unpublished_slot = None
        if slot is None:
            return None
        num_blocks = allocation.copied_at // self.layout.block_size
        key = self._index.state_key(sequence, num_blocks)
        self._states.publish(slot, key)
        is_new = self._states.find(key) == slot
        # With shared pages, everything that nobody holds is evicted before a sequence is preempted. Holding
        # the state is worth its memory once the blocks before it take as much.
        is_worth_holding = num_blocks * self._states.per_page >= self._blocks.per_page
        if is_new and self._shares_pages and is_worth_holding and allocation.resume_slot is None:
            allocation.resume_slot = slot
        else:
            self._states.release(slot)
        return key if is_new else None

    def _make_room(self, blocks: int) -> bool:
        """Gives up the states that sequences hold to resume from, until this many blocks are available.

        The last in precedence keeps its state, since it is preempted next, unless it is the only one running.
        """
        running = sorted(self._allocations, key=Sequence.precedence)
        for sequence in running[:-1] or running:
            self._let_go_of_resume_state(self._allocations[sequence])
            if blocks <= self._blocks.num_available:
                return True
        return False

    def _let_go_of_resume_state(self, allocation: _Allocation) -> None:
        if allocation.resume_slot is not None:
            self._states.release(allocation.resume_slot)
            allocation.resume_slot = None
