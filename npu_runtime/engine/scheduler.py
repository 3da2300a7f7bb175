"""Decides which tokens each step computes.

Prefill and decode are one thing here: a sequence has some tokens and has computed fewer, and a step spends
its token budget on closing those gaps, oldest sequence first. Chunked prefill, prefix hits and
recomputation after preemption differ only in where `num_computed` stands.
"""

from collections import OrderedDict
from itertools import filterfalse
from typing import NamedTuple

from npu_runtime.engine.block_pool import BlockPool, block_digest
from npu_runtime.runner.batch import NO_SEAT, Chunk, Sequence


class Drafts(NamedTuple):
    """What speculation asks of the blocks."""

    most: int = 0
    # A head's cache entry depends on the token after it, so a prefix's last block does not fit every sequel.
    by_head: bool = False


NO_DRAFTS = Drafts()


class Scheduler:
    def __init__(
        self,
        pool: BlockPool,
        block_size: int,
        max_sequences: int,
        max_tokens: int,
        prefix_caching: bool,
        drafts: Drafts = NO_DRAFTS,
    ) -> None:
        self._drafts = drafts
        self.running: list[Sequence] = []
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.preemptions = self.prefix_hit_tokens = self.prefix_query_tokens = 0
        self._pool = pool
        self._block_size = block_size
        self._max_tokens = max_tokens
        self._prefix_caching = prefix_caching
        self._free_seats = list(reversed(range(max_sequences)))

    def __len__(self) -> int:
        return len(self.running) + len(self.waiting)

    @property
    def cache_usage(self) -> float:
        return 1 - self._pool.num_free / self._pool.num_blocks

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.waiting:
            del self.waiting[sequence]
        else:
            self._unseat(sequence)

    def schedule(self) -> list[Chunk]:
        chunks: list[Chunk] = []
        budget, preemptions = self._max_tokens, self.preemptions
        while budget > 0:
            if len(chunks) == len(self.running) and (self.preemptions > preemptions or not self._admit()):
                break
            sequence = self.running[len(chunks)]
            if not self._grow(sequence):
                self._preempt(self.running[-1])
                continue
            end = min(len(sequence.token_ids), sequence.num_computed + budget)
            chunks.append(Chunk(sequence, sequence.num_computed, end))
            budget -= end - sequence.num_computed
        return chunks

    def mark_computed(self, chunk: Chunk) -> None:
        sequence = chunk.sequence
        sequence.num_computed = chunk.end
        if self._prefix_caching:
            for index in range(chunk.begin // self._block_size, chunk.end // self._block_size):
                self._pool.publish(sequence.blocks[index], self._digest(sequence, index))

    def _admit(self) -> bool:
        """Seats the first ready sequence if all its tokens fit, so that no prefill is begun in vain."""
        sequence = next(filterfalse(self._awaits_leader, self.waiting), None) if self._free_seats else None
        if sequence is None:
            return False
        reusable = self._reusable_blocks(sequence)
        cached = self._pool.cached_prefix(self._digest(sequence, index) for index in range(reusable))
        cached = cached[:-1] if self._drafts.by_head else cached
        blocks = self._pool.acquire(cached, self._blocks_needed(sequence) - len(cached))
        if blocks is None:
            return False
        del self.waiting[sequence]
        sequence.blocks, sequence.seat = blocks, self._free_seats.pop()
        sequence.admissions += 1
        sequence.num_computed = len(cached) * self._block_size
        self.prefix_hit_tokens += sequence.num_computed
        self.prefix_query_tokens += len(sequence.token_ids) if self._prefix_caching else 0
        self.running.append(sequence)
        return True

    def _reusable_blocks(self, sequence: Sequence) -> int:
        # The last token is always computed, since its logits are needed.
        return (len(sequence.token_ids) - 1) // self._block_size if self._prefix_caching else 0

    def _awaits_leader(self, sequence: Sequence) -> bool:
        """Whether another is computing blocks that this one can then take from the cache."""
        leader = sequence.leader
        if leader is None or leader.seat == NO_SEAT:
            return False
        return leader.num_computed < min(
            self._reusable_blocks(sequence) * self._block_size, leader.prompt_len
        )

    def _grow(self, sequence: Sequence) -> bool:
        if missing := self._blocks_needed(sequence) - len(sequence.blocks):
            blocks = self._pool.acquire([], missing)
            if blocks is None:
                return False
            sequence.blocks += blocks
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self._unseat(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)
        self.preemptions += 1

    def _unseat(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._pool.release(sequence.blocks)
        self._free_seats.append(sequence.seat)
        sequence.blocks, sequence.seat, sequence.num_computed = [], NO_SEAT, 0

    def _blocks_needed(self, sequence: Sequence) -> int:
        return -(-(len(sequence.token_ids) + self._drafts.most) // self._block_size)

    def _digest(self, sequence: Sequence, index: int) -> bytes:
        digests = sequence.block_digests
        while len(digests) <= index:
            begin = len(digests) * self._block_size
            tokens = sequence.token_ids[begin : begin + self._block_size]
            digests.append(block_digest(digests[-1] if digests else b"", tokens))
        return digests[index]
