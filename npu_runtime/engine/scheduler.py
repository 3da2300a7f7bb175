"""Decides which tokens each step computes.

Every sequence that decodes has a token in every step, unless it is held. Prompts get what they are allowed of
the rest. Chunks, prefix hits and recomputation after preemption differ only in where `num_computed` stands.
"""

from collections.abc import Collection
from itertools import filterfalse
from typing import NamedTuple

from npu_runtime.engine.block_pool import BlockPool, block_digest
from npu_runtime.engine.waiting import WaitingLine
from npu_runtime.runner.batch import NO_SEAT, Batch, Chunk, Sequence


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
        held: Collection[Sequence] = (),
    ) -> None:
        """`held` has, at any time, the sequences that may not sample yet."""
        self._drafts, self._held = drafts, held
        self.running: list[Sequence] = []  # oldest first
        # Those of `running` that are past their prompts, by row. Few rows change when one leaves.
        self.decoding: list[Sequence] = []
        self._prefilling: list[Sequence] = []
        self.waiting = WaitingLine()
        self.preemptions = self.prefix_hit_tokens = self.prefix_query_tokens = 0
        self._pool = pool
        self._block_size = block_size
        self._max_tokens = max_tokens
        self._prefix_caching = prefix_caching
        self._free_seats = list(reversed(range(max_sequences)))
        # It did not fit. Its prefix is not looked up again until blocks are freed or a prompt adds to them.
        self._too_large: Sequence | None = None

    def __len__(self) -> int:
        return len(self.running) + len(self.waiting)

    @property
    def cache_usage(self) -> float:
        return 1 - self._pool.num_free / self._pool.num_blocks

    def add(self, sequence: Sequence, priority: int = 0) -> None:
        self.waiting.add(sequence, priority)

    def streams(self) -> list[Sequence]:
        """Those that decode in the next step."""
        return [*filterfalse(self._held.__contains__, self.decoding)] if self._held else self.decoding.copy()

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        else:
            self._unseat(sequence)

    def preempt(self, sequence: Sequence) -> None:
        self._unseat(sequence)
        self.waiting.put_back(sequence)
        self.preemptions += 1

    def schedule(self, prompt_tokens: int) -> Batch:
        """With at most this many tokens of prompts."""
        preemptions = self.preemptions
        for sequence in self._outgrowing(self.decoding, ahead=0):
            while sequence.seat != NO_SEAT and not self._grow(sequence, ahead=0):
                self.preempt(self.running[-1])
        decoding = self.streams()
        chunks: list[Chunk] = []
        budget = min(prompt_tokens, self._max_tokens - len(decoding))
        while budget > 0:
            if len(chunks) == len(self._prefilling) and (self.preemptions > preemptions or not self._admit()):
                break
            sequence = self._prefilling[len(chunks)]
            end = min(len(sequence.token_ids), sequence.num_computed + budget)
            chunks.append(Chunk(sequence, sequence.num_computed, end))
            budget -= end - sequence.num_computed
        positions = [sequence.num_computed for sequence in decoding]
        return Batch(decoding, positions, [sequence.token_ids[-1] for sequence in decoding], chunks)

    def schedule_ahead(self, prompt_tokens: int) -> Batch | None:
        """The batch after a running one that has no chunks and no drafts. It lacks its token ids.

        None if it has to wait for that step: for a constraint's next tokens, a preemption or a prompt.
        """
        decoding = self.decoding.copy()
        for sequence in self.decoding:
            if sequence.allowed is not None:
                return None
            if sequence.num_computed + 2 >= sequence.max_length:
                _vacate(decoding, sequence)
        if not all(self._grow(sequence, ahead=1) for sequence in self._outgrowing(decoding, ahead=1)):
            return None
        if prompt_tokens and (self._prefilling or self._admit()):
            return None
        return Batch(decoding, [sequence.num_computed + 1 for sequence in decoding])

    def mark_computed(self, chunk: Chunk) -> None:
        """Before the token that it yields is appended."""
        if chunk.samples:
            self._prefilling.remove(chunk.sequence)
            self.decoding.append(chunk.sequence)
        chunk.sequence.num_computed, self._too_large = chunk.end, None
        self._publish(*chunk)

    def mark_decoded(self) -> None:
        """Once the sequences that decode have been given a step's tokens."""
        size = self._block_size
        for sequence in self.decoding:
            begin = sequence.num_computed
            sequence.num_computed = end = len(sequence.token_ids) - 1
            if end % size < end - begin:
                self._publish(sequence, begin, end)

    def _publish(self, sequence: Sequence, begin: int, end: int) -> None:
        if self._prefix_caching:
            for index in range(begin // self._block_size, end // self._block_size):
                self._pool.publish(sequence.blocks[index], self._digest(sequence, index))

    def _admit(self) -> bool:
        """Seats the first ready sequence if all its tokens fit, so that no prefill is begun in vain."""
        sequence = next(filter(self._is_ready, self.waiting), None) if self._free_seats else None
        if sequence is None or sequence is self._too_large:
            return False
        reusable = self._reusable_blocks(sequence)
        cached = self._pool.cached_prefix(self._digest(sequence, index) for index in range(reusable))
        cached = cached[:-1] if self._drafts.by_head else cached
        blocks = self._pool.acquire(cached, self._blocks_needed(sequence) - len(cached))
        if blocks is None:
            self._too_large = sequence
            return False
        self.waiting.remove(sequence)
        sequence.blocks, sequence.seat = blocks, self._free_seats.pop()
        sequence.admissions += 1
        sequence.num_computed = len(cached) * self._block_size
        self.prefix_hit_tokens += sequence.num_computed
        self.prefix_query_tokens += len(sequence.token_ids) if self._prefix_caching else 0
        self.running.append(sequence)
        self._prefilling.append(sequence)
        return True

    def _reusable_blocks(self, sequence: Sequence) -> int:
        # The last token is always computed, since its logits are needed.
        return (len(sequence.token_ids) - 1) // self._block_size if self._prefix_caching else 0

    def _is_ready(self, sequence: Sequence) -> bool:
        return sequence not in self._held and not self._awaits_leader(sequence)

    def _awaits_leader(self, sequence: Sequence) -> bool:
        """Whether another is computing blocks that this one can then take from the cache."""
        leader = sequence.leader
        if leader is None or leader.seat == NO_SEAT:
            return False
        return leader.num_computed < min(
            self._reusable_blocks(sequence) * self._block_size, leader.prompt_len
        )

    def _outgrowing(self, sequences: list[Sequence], ahead: int) -> list[Sequence]:
        size, reach = self._block_size, self._drafts.most + ahead
        return [each for each in sequences if each.num_computed + reach >= len(each.blocks) * size]

    def _grow(self, sequence: Sequence, ahead: int) -> bool:
        while len(sequence.blocks) < self._blocks_needed(sequence, ahead):
            if not self._pool.num_free:
                return False
            sequence.blocks.append(self._pool.take())
        return True

    def _unseat(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        if sequence in self._prefilling:
            self._prefilling.remove(sequence)
        else:
            _vacate(self.decoding, sequence)
        self._pool.release(sequence.blocks)
        self._too_large = None
        self._free_seats.append(sequence.seat)
        sequence.blocks, sequence.seat, sequence.num_computed = [], NO_SEAT, 0

    def _blocks_needed(self, sequence: Sequence, ahead: int = 0) -> int:
        return -(-(len(sequence.token_ids) + ahead + self._drafts.most) // self._block_size)

    def _digest(self, sequence: Sequence, index: int) -> bytes:
        digests = sequence.block_digests
        while len(digests) <= index:
            begin = len(digests) * self._block_size
            tokens = sequence.token_ids[begin : begin + self._block_size]
            digests.append(block_digest(digests[-1] if digests else b"", tokens))
        return digests[index]


def _vacate(rows: list[Sequence], sequence: Sequence) -> None:
    """The last takes its row, so that all others keep theirs."""
    rows[rows.index(sequence)] = rows[-1]
    rows.pop()
