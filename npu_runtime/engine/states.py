"""The cache manager's part for state slots: those of running sequences, and the states that are kept."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from npu_runtime.cache_spec import CacheLayout, Sharing
from npu_runtime.engine.pool import Pool
from npu_runtime.engine.prefixes import PrefixIndex
from npu_runtime.runner.batch import CacheCommand, ClearState, CopyState, Sequence

# A chat template may end a prompt with a few tokens that it leaves out of the history, such as "<think>".
_PROMPT_END_MARGIN = 16
# Where a prompt leaves a cached one, its state is kept if a later prompt would gain this many blocks.
_MIN_BRANCH_GAIN_BLOCKS = 2
# Keeping a state cuts a prefill into two steps. With `avoids_small_cuts`, it must save more tokens than this.
_SMALL_GAIN_TOKENS = 64


@dataclass
class _Kept:
    """The kept states of one running sequence."""

    # The positions at which its prefill has yet to end a chunk, so that the state there can be kept.
    cuts: list[int] = field(default_factory=list)
    # The state that it started from, and those that it kept in its prefill.
    prompt_keys: list[bytes] = field(default_factory=list)
    # The state that it kept while decoding. The one at the next block boundary replaces it.
    answer_key: bytes | None = None
    # The position of the last state that it has copied, or tried to. While the step that computes that state
    # is still in flight, the copy's slot is unpublished.
    copied_at: int = 0
    unpublished_slot: int | None = None
    # A kept state that it holds, to resume from after a preemption. That is the one at its prompt's end,
    # which the next turn of a chat needs too, or after a short prompt the one in its answer.
    resume_slot: int | None = None


class StateSlots:
    def __init__(
        self, layout: CacheLayout, pool: Pool, index: PrefixIndex, commands: deque[CacheCommand]
    ) -> None:
        self._layout = layout
        self._pool = pool
        self._index = index
        self._commands = commands
        self._kept: dict[Sequence, _Kept] = {}

    def start(self, sequence: Sequence) -> None:
        """Gives a sequence its slots, with the state at its `num_computed`. The slots must be available."""
        self._kept[sequence] = _Kept()
        source = None
        if self._layout.has_recurrent_state and sequence.num_computed:
            key = self._key_at(sequence, sequence.num_computed)
            source = self._pool.find(key)
            self._pool.touch(key)
            self._kept[sequence].prompt_keys.append(key)
        # This may evict the source. Its contents last until a later command or step overwrites them.
        sequence.state_slots = tuple(self._pool.take() for _ in range(self._layout.slots_per_sequence))
        if not self._layout.has_recurrent_state:
            return
        current = sequence.state_slots[0]
        if source is None:
            self._commands.append(ClearState(current))
        elif source != current:
            self._commands.append(CopyState(source, current))

    def plan_cuts(self, sequence: Sequence, branch: int, avoids_small_cuts: bool) -> None:
        """Cuts a prefill near its end, and at `branch`, where its prompt leaves a cached one."""
        size = self._layout.block_size
        begin = sequence.num_computed
        near_end = (len(sequence.token_ids) - _PROMPT_END_MARGIN) // size * size
        if near_end - begin <= (_SMALL_GAIN_TOKENS if avoids_small_cuts else 0):
            return
        cuts = self._kept[sequence].cuts
        if begin + _MIN_BRANCH_GAIN_BLOCKS * size <= branch < near_end:
            cuts.append(branch)
        cuts.append(near_end)

    def cuts_of(self, sequence: Sequence) -> list[int]:
        return self._kept[sequence].cuts

    def is_about_to_keep_state_for(self, sequence: Sequence) -> bool:
        return any(
            self._key_at(other, cut) == self._key_at(sequence, cut)
            for other, kept in self._kept.items()
            for cut in kept.cuts
            if cut <= sequence.longest_prefix_hit
        )

    def commit_chunk(self, sequence: Sequence) -> None:
        """Keeps the state if the chunk has ended at a cut."""
        kept = self._kept[sequence]
        if kept.cuts and kept.cuts[0] == sequence.num_computed:
            del kept.cuts[0]
            self._let_go_of_resume_state(kept)
            self._copy(kept, sequence.num_computed, sequence.state_slots[0])
            if key := self._publish_copy(sequence, kept):
                kept.prompt_keys.append(key)

    def copy_answer_state(self, sequence: Sequence, position: int, source: int) -> None:
        """Copies the state at a block boundary, once. Any token may be the answer's last."""
        kept = self._kept[sequence]
        if kept.copied_at >= position:
            return
        if kept.unpublished_slot is not None:
            # One step has passed two boundaries.
            self._pool.release(kept.unpublished_slot)
            kept.unpublished_slot = None
        # The next turn of a chat needs the state at the prompt's end, however long the answer takes.
        for key in kept.prompt_keys:
            self._pool.touch(key)
        if kept.answer_key:
            if self._pool.find(kept.answer_key) == kept.resume_slot:
                self._let_go_of_resume_state(kept)
            self._pool.forget(kept.answer_key)
            kept.answer_key = None
        elif self._pool.num_available <= len(self._kept):
            # The few slots that are left go to the running sequences' prompts, which are reused more often.
            kept.copied_at = position
            return
        self._copy(kept, position, source)

    def publish_answer_state(self, sequence: Sequence) -> None:
        """Call once the step that computed the copied state has succeeded."""
        kept = self._kept[sequence]
        # A copy that was made ahead may lie past a stop string.
        if kept.copied_at <= sequence.num_computed:
            kept.answer_key = self._publish_copy(sequence, kept)

    def give_up_resume_states(self, until: Callable[[], bool]) -> bool:
        """Makes held states evictable one by one, and returns whether `until` became true.

        The last sequence in precedence keeps its own, since it is preempted next, unless it runs alone.
        """
        running = sorted(self._kept, key=Sequence.precedence)
        for sequence in running[:-1] or running:
            self._let_go_of_resume_state(self._kept[sequence])
            if until():
                return True
        return False

    def release(self, sequence: Sequence) -> None:
        kept = self._kept.pop(sequence)
        self._let_go_of_resume_state(kept)
        if kept.unpublished_slot is not None:
            self._pool.release(kept.unpublished_slot)
        # A state is of no use without the blocks before it, so both get the same age.
        for key in filter(None, [*kept.prompt_keys, kept.answer_key]):
            self._pool.touch(key)
        for slot in sequence.state_slots:
            self._pool.release(slot)
        sequence.state_slots = ()

    def _key_at(self, sequence: Sequence, position: int) -> bytes:
        return self._index.state_key(sequence, position // self._layout.block_size)

    def _copy(self, kept: _Kept, position: int, source: int) -> None:
        """Copies the state at `position` to a slot of its own, if there is room."""
        kept.copied_at = position
        if self._pool.num_available:
            kept.unpublished_slot = self._pool.take()
            self._commands.append(CopyState(source, kept.unpublished_slot))

    def _publish_copy(self, sequence: Sequence, kept: _Kept) -> bytes | None:
        """Offers the last copy to later requests. Returns its key, unless that state was cached already."""
        slot = kept.unpublished_slot
        kept.unpublished_slot = None
        if slot is None:
            return None
        key = self._key_at(sequence, kept.copied_at)
        self._pool.publish(slot, key)
        is_new = self._pool.find(key) == slot
        if is_new and kept.resume_slot is None and self._is_worth_holding(kept.copied_at):
            kept.resume_slot = slot
        else:
            self._pool.release(slot)
        return key if is_new else None

    def _is_worth_holding(self, position: int) -> bool:
        """With shared pages, everything that nobody holds is evicted before a sequence is preempted.

        Holding a state is worth its memory once the blocks before it take as much.
        """
        layout = self._layout
        blocks = position // layout.block_size
        return layout.sharing is not Sharing.NONE and blocks * self._pool.per_page >= layout.blocks_per_page

    def _let_go_of_resume_state(self, kept: _Kept) -> None:
        if kept.resume_slot is not None:
            self._pool.release(kept.resume_slot)
            kept.resume_slot = None
