"""Decides which sequences each step computes, and how many of their tokens.

Every decoding sequence has a token in every step, unless it waits for its grammar matcher. Prefills share
what is left of the step. Chunks, prefix hits and recomputation after a preemption differ only in where
`num_computed` stands. The cache manager says whether a sequence fits.
"""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import count, filterfalse, islice
from typing import TYPE_CHECKING

from npu_runtime.engine.cache_manager import CacheManager
from npu_runtime.engine.waiting import WaitingQueue
from npu_runtime.runner.batch import NO_SEAT, Batch, Chunk, Sequence

if TYPE_CHECKING:
    from npu_runtime.engine.tower_queue import TowerQueue

# The prefill that was admitted first always gets one in this many of a step's prefill tokens.
_OLDEST_PREFILL_SHARE = 4
# A waiting sequence overtakes a prefill that has this many times as much left. Prompts of a similar length
# keep their order, since the later one often finds its prefix in the cache then.
_OVERTAKING_RATIO = 2
# The search for a sequence that can overtake ends after this many that are not ready.
_MAX_OVERTAKING_CANDIDATES = 64
# A prefill with at most this many tokens left is short.
_SHORT_PREFILL_TOKENS = 256
# A chunk gives at most this many prompt logprobs, or those of one token. Each becomes a Python object between
# two steps, and about 80 bytes of a response.
_MAX_CHUNK_LOGPROBS = 8192


class Scheduler:
    def __init__(
        self,
        cache: CacheManager,
        max_sequences: int,
        max_tokens: int,
        paused: Collection[Sequence] = (),
        tower: "TowerQueue | None" = None,
    ) -> None:
        """`paused` is a live view of the sequences that wait for their grammar matchers."""
        self.cache = cache
        self.tower = tower
        self.waiting = WaitingQueue()
        # In the order of their rows in a batch. Few rows change when a sequence leaves.
        self.decoding: list[Sequence] = []
        # In the order of their admission, each with the position at which its prefill ends.
        self.prefilling: dict[Sequence, int] = {}
        self.preemptions = 0
        self.prefix_hit_tokens = 0
        self.prefix_query_tokens = 0
        self._paused = paused
        self._max_tokens = max_tokens
        self._arrivals = count(1)
        self._free_seats = list(reversed(range(max_sequences)))
        # The sequences that did not fit, each with the blocks that were available then. One is tried again
        # once there are more, or a sequence leaves, or a prefill advances.
        self._refused: dict[Sequence, int] = {}
        # By leader: the waiting sequences that will reuse its prompt.
        self._followers: defaultdict[Sequence, list[Sequence]] = defaultdict(list)
        # Prefills that the last step cut just before their end, to keep a recurrent state there.
        self._cut_near_end: list[Sequence] = []

    def __len__(self) -> int:
        return self.num_running + len(self.waiting)

    @property
    def num_running(self) -> int:
        return len(self.decoding) + len(self.prefilling)

    def add(self, sequence: Sequence, priority: int = 0) -> None:
        """As in Triton, 1 is the highest priority, and 0 is none."""
        sequence.priority = priority or math.inf
        sequence.arrival = next(self._arrivals)
        if sequence.leader and self._awaits_leader(sequence):
            self._followers[sequence.leader].append(sequence)
        self._enqueue(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._followers.pop(sequence, None)
        if sequence in self.waiting:
            self.waiting.remove(sequence)
            self._refused.pop(sequence, None)
        else:
            self._evict(sequence)

    def preempt(self, sequence: Sequence) -> None:
        self._evict(sequence)
        self._enqueue(sequence)
        self.preemptions += 1

    def ready_to_decode(self) -> list[Sequence]:
        if self._paused:
            return list(filterfalse(self._paused.__contains__, self.decoding))
        return self.decoding.copy()

    def count_ready_to_decode(self) -> int:
        return len(self.ready_to_decode() if self._paused else self.decoding)

    def has_short_prefill_behind_long(self) -> bool:
        """Whether a short prompt is passing a long one, or could start to in the next step."""
        if not self.prefilling:
            return False
        long = max(self.prefilling, key=self._remaining)
        if self._remaining(long) <= _SHORT_PREFILL_TOKENS:
            return False
        if any(self._remaining(sequence) <= _SHORT_PREFILL_TOKENS for sequence in self.prefilling):
            return True
        candidate = self._first_admissible(self._candidates_before(long))
        return candidate is not None and self.waiting.size_of(candidate) <= _SHORT_PREFILL_TOKENS

    def schedule(self, prefill_tokens: int) -> Batch:
        """The next step, with at most this many tokens of prefills.

        A prefill that was cut near its end finishes even under a limit of zero, so that keeping a state
        delays its first token by just one step.
        """
        preemptions = self.preemptions
        self._grow_or_preempt()
        decoding = self.ready_to_decode()
        room = self._max_tokens - len(decoding)
        if prefill_tokens:
            # A sequence that was just preempted would only take the blocks back that it has freed.
            may_admit = self.preemptions == preemptions or not self.num_running
            chunks = self._share(min(prefill_tokens, room), may_admit)
        else:
            chunks = self._finish_cut_prefills(room) if self._cut_near_end else []
        positions = [sequence.num_computed for sequence in decoding]
        token_ids = [sequence.token_ids[-1] for sequence in decoding]
        return Batch(decoding, positions, token_ids, chunks, self.cache.commands)

    def schedule_ahead(self, prefill_tokens: int, drafts: int = 0) -> Batch | None:
        """The step after the one in flight, which must have no chunks, and up to `drafts` for a sequence.

        The batch lacks its token ids, and its positions hold if no draft is accepted.
        Returns None if it has to wait for that step: for a grammar's next tokens, a preemption or a prefill.
        """
        decoding = self.decoding.copy()
        outgrowing = []
        for sequence in self.decoding:
            if sequence.allowed is not None:
                return None
            if sequence.num_computed + 2 >= sequence.max_length:
                _vacate_row(decoding, sequence)
            elif sequence.num_computed + 1 + drafts >= sequence.capacity:
                outgrowing.append(sequence)
        for sequence in outgrowing:
            ahead = min(1 + drafts, sequence.max_length - 1 - len(sequence.token_ids))
            if not self.cache.grow(sequence, ahead):
                return None
        if prefill_tokens and (self.prefilling or self._admit_first(self.waiting)):
            return None
        self.cache.prepare_to_run_ahead(decoding)
        positions = [sequence.num_computed + 1 for sequence in decoding]
        return Batch(decoding, positions, cache_commands=self.cache.commands)

    def commit(self, chunks: list[Chunk]) -> None:
        """Records a finished step with these chunks. Its tokens must have been appended."""
        self.cache.commit_decode(self.decoding)
        self._cut_near_end = []
        for sequence, _, end in chunks:
            # It may have failed in this step.
            if sequence not in self.prefilling:
                continue
            if self.cache.cuts_of(sequence) == [end]:
                self._cut_near_end.append(sequence)
            self.cache.commit_chunk(sequence, end)
            self._refused.clear()
            if end == self.prefilling[sequence]:
                del self.prefilling[sequence]
                self.decoding.append(sequence)
                self._shorten_followers(sequence)

    def _shorten_followers(self, leader: Sequence) -> None:
        """Their prompt is cached now, so they may overtake longer ones."""
        for follower in self._followers.pop(leader, []):
            if follower in self.waiting:
                self.waiting.remove(follower)
                self._enqueue(follower)

    def _grow_or_preempt(self) -> None:
        outgrowing = [sequence for sequence in self.decoding if sequence.num_computed >= sequence.capacity]
        for sequence, end in self.prefilling.items():
            if min(end, sequence.num_computed + self._max_tokens) > sequence.capacity:
                outgrowing.append(sequence)
        for sequence in outgrowing:
            while sequence.seat != NO_SEAT and not self.cache.grow(sequence):
                running = [*self.decoding, *self.prefilling]
                self.preempt(max(running, key=Sequence.precedence))

    def _share(self, budget: int, may_admit: bool) -> list[Chunk]:
        """The oldest prefill gets its fixed share. The rest goes by priority, and then to the shortest."""
        if budget <= 0 or not (self.prefilling or (may_admit and self._admit_first(self.waiting))):
            return []
        oldest = next(iter(self.prefilling))
        tokens = {oldest: min(-(-budget // _OLDEST_PREFILL_SHARE), self._wanted_by(oldest))}
        budget -= tokens[oldest]
        unserved = list(self.prefilling)
        while budget:
            sequence = min(unserved, key=self._urgency, default=None)
            if may_admit and (admitted := self._admit_first(self._candidates_before(sequence))):
                unserved.append(admitted)
                continue
            if sequence is None:
                break
            unserved.remove(sequence)
            given = tokens.get(sequence, 0)
            tokens[sequence] = min(self._wanted_by(sequence), given + budget)
            budget -= tokens[sequence] - given
        return [
            Chunk(each, each.num_computed, each.num_computed + tokens[each])
            for each in tokens
            if tokens[each]
        ]

    def _finish_cut_prefills(self, budget: int) -> list[Chunk]:
        chunks = []
        for sequence in self._cut_near_end:
            tokens = self._wanted_by(sequence)
            if 0 < tokens <= budget:
                budget -= tokens
                chunks.append(Chunk(sequence, sequence.num_computed, sequence.num_computed + tokens))
        return chunks

    def _wanted_by(self, sequence: Sequence) -> int:
        """The most tokens that its next chunk can have. Zero while the sequence waits for an image."""
        end = min([self.prefilling[sequence], *self.cache.cuts_of(sequence)])
        if sequence.unscored:
            most_scored = max(_MAX_CHUNK_LOGPROBS // (1 + sequence.num_prompt_logprobs), 1)
            if len(sequence.unscored) > most_scored:
                end = min(end, sequence.unscored[most_scored])
        if self.tower and sequence.images:
            end = self.tower.chunk_end(sequence, end)
        return end - sequence.num_computed

    def _remaining(self, sequence: Sequence) -> int:
        return self.prefilling[sequence] - sequence.num_computed

    def _urgency(self, sequence: Sequence) -> tuple[float, int]:
        """The lowest is served first."""
        return sequence.priority, self._remaining(sequence)

    def _candidates_before(self, prefill: Sequence | None) -> Iterable[Sequence]:
        """The waiting sequences that should be served before this prefill, or all if none is left."""
        if prefill is None:
            return self.waiting
        priority, remaining = self._urgency(prefill)
        smaller = self.waiting.smaller_than(priority, remaining // _OVERTAKING_RATIO + 1)
        return filterfalse(self.cache.awaits_state, islice(smaller, _MAX_OVERTAKING_CANDIDATES))

    def _first_admissible(self, candidates: Iterable[Sequence]) -> Sequence | None:
        """The first that is ready. If it is known not to fit, the others wait too, so it is not starved."""
        if self.tower:
            candidates = self._without_image_backlog(self.tower, candidates)
        sequence = next(filter(self._is_ready, candidates), None) if self._free_seats else None
        if sequence is None or self._refused.get(sequence, -1) >= self.cache.available_blocks:
            return None
        return None if self.cache.awaits_state(sequence) else sequence

    def _without_image_backlog(
        self, tower: "TowerQueue", candidates: Iterable[Sequence]
    ) -> Iterable[Sequence]:
        """Prefills that wait for the tower use up no budget, so nothing else would limit their number.

        Once they fill a step, further sequences with new images stay out. These then take no seats from
        others, and may find their prefix cached later.
        """
        blocked = [sequence for sequence in self.prefilling if sequence.images and tower.awaited_by(sequence)]
        if sum(map(self._remaining, blocked)) < self._max_tokens:
            return candidates
        priority = min(sequence.priority for sequence in blocked)

        def may_pass(sequence: Sequence) -> bool:
            cached = len(sequence.token_ids) - self.waiting.size_of(sequence)
            return sequence.priority < priority or not tower.first_missing(sequence, cached)

        return filter(may_pass, candidates)

    def _admit_first(self, candidates: Iterable[Sequence]) -> Sequence | None:
        sequence = self._first_admissible(candidates)
        if sequence is None:
            return None
        # Beside decoding sequences steps are paced, so one more step delays a first token noticeably.
        if not self.cache.admit(sequence, avoids_small_cuts=bool(self.decoding)):
            self._refused[sequence] = self.cache.available_blocks
            return None
        self.waiting.remove(sequence)
        sequence.seat = self._free_seats.pop()
        if not sequence.admissions:
            sequence.first_admitted_at = time.monotonic()
            sequence.num_cached_tokens = sequence.num_computed
        sequence.admissions += 1
        self.prefilling[sequence] = len(sequence.token_ids)
        if self.cache.prefix_caching:
            self.prefix_hit_tokens += sequence.num_computed
            self.prefix_query_tokens += len(sequence.token_ids)
        return sequence

    def _is_ready(self, sequence: Sequence) -> bool:
        return sequence not in self._paused and not self._awaits_leader(sequence)

    def _awaits_leader(self, sequence: Sequence) -> bool:
        """Whether another answer to the same prompt has yet to score it, or to compute blocks to reuse."""
        leader = sequence.leader
        if (
            leader is None
            or leader.num_generated
            or not (leader in self.prefilling or leader in self.waiting)
        ):
            return False
        if leader.unscored:
            # A stream has all of the prompt's logprobs before any answer's first token.
            return True
        return leader.num_computed < min(self.cache.reusable_tokens(sequence), leader.prompt_len)

    def _enqueue(self, sequence: Sequence) -> None:
        self.waiting.add(sequence, len(sequence.token_ids) - self.cache.cached_tokens(sequence))

    def _evict(self, sequence: Sequence) -> None:
        """Takes a running sequence's seat and cache away."""
        if self.prefilling.pop(sequence, None) is None:
            _vacate_row(self.decoding, sequence)
        if sequence in self._cut_near_end:
            self._cut_near_end.remove(sequence)
        self.cache.release(sequence)
        self._refused.clear()
        self._free_seats.append(sequence.seat)
        sequence.seat = NO_SEAT


def _vacate_row(rows: list[Sequence], sequence: Sequence) -> None:
    """The last sequence takes its row, so that all others keep theirs."""
    rows[rows.index(sequence)] = rows[-1]
    rows.pop()
