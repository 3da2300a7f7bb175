"""Properties of the block pool and the scheduler, with no model."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from npu_runtime import SamplingParams
from npu_runtime.engine.block_pool import BlockPool
from npu_runtime.engine.scheduler import Scheduler
from npu_runtime.runner.batch import Chunk, Sequence

MAX_LENGTH = 24


def sequence_of(tokens, max_length=100):
    return Sequence(list(tokens), len(tokens), SamplingParams(), 0, frozenset(), max_length)


@given(st.data(), st.integers(1, 8))
def test_the_pool_never_lends_a_block_twice_or_forgets_one(data, size):
    pool, holdings, contents = BlockPool(range(1, size + 1)), [], {}
    digests = st.sampled_from([b"a", b"b", b"c"])
    for _ in range(40):
        held = {block for blocks in holdings for block in blocks}
        assert pool.num_free == size - len(held)
        if holdings and data.draw(st.booleans()):
            pool.release(holdings.pop(data.draw(st.integers(0, len(holdings) - 1))))
            continue
        wanted = data.draw(st.lists(digests, unique=True))
        cached, num_new = pool.cached_prefix(wanted), data.draw(st.integers(0, 3))
        assert [contents[block] for block in cached] == wanted[: len(cached)]
        blocks = pool.acquire(cached, num_new)
        assert (blocks is not None) == (len(held | set(cached)) + num_new <= size)
        if blocks is not None:
            new = set(blocks[len(cached) :])
            assert len(new) == num_new
            assert new <= set(range(1, size + 1)) - held - set(cached)
            for block in sorted(new):
                contents[block] = data.draw(digests)
                pool.publish(block, contents[block])
            holdings.append(blocks)


def test_the_pool_evicts_blank_blocks_then_the_oldest_tails():
    pool = BlockPool(range(4))
    blocks = pool.acquire([], 3)
    for block, digest in zip(blocks, [b"a", b"b", b"c"], strict=True):
        pool.publish(block, digest)
    pool.release(blocks)
    pool.acquire([], 2)
    assert pool.cached_prefix([b"a", b"b", b"c"]) == blocks[:2]


class Serving(RuleBasedStateMachine):
    """Stands in for the model: a slot holds the tokens that its key depends on, so any stale read shows."""

    @initialize(
        block_size=st.integers(1, 5),
        spare_blocks=st.integers(0, 6),
        seats=st.integers(1, 4),
        spare_tokens=st.integers(0, 12),
        caching=st.booleans(),
    )
    def start(self, block_size, spare_blocks, seats, spare_tokens, caching):
        self.block_size, self.seats, self.budget = block_size, seats, seats + spare_tokens
        self.pool = BlockPool(range(-(-MAX_LENGTH // block_size) + spare_blocks))
        self.scheduler = Scheduler(self.pool, block_size, seats, self.budget, caching)
        self.final_lengths, self.cache, self.ahead = {}, {}, None

    @rule(prompt=st.lists(st.integers(0, 1), min_size=1, max_size=12), new_tokens=st.integers(1, 12))
    def arrive(self, prompt, new_tokens):
        sequence = sequence_of(prompt, len(prompt) + new_tokens)
        self.final_lengths[sequence] = len(prompt) + new_tokens
        self.scheduler.add(sequence)

    @precondition(lambda self: self.final_lengths)
    @rule(data=st.data())
    def cancel(self, data):
        self.finish(data.draw(st.sampled_from(list(self.final_lengths))))

    @precondition(lambda self: self.final_lengths)
    @rule(allowance=st.integers(0, 16), looks_ahead=st.booleans())
    def step(self, allowance, looks_ahead):
        scheduler, batch, self.ahead = self.scheduler, self.ahead, None
        if not batch:
            batch = scheduler.schedule(allowance)
            assert bool(allowance or scheduler.decoding) == (0 < batch.num_tokens <= self.budget)
            assert sum(end - begin for _, begin, end in batch.chunks) <= allowance
            assert batch.token_ids == [sequence.token_ids[-1] for sequence in batch.decoding]
        live = [Chunk(each, at, at + 1) for each, at in zip(batch.decoding, batch.positions, strict=True)]
        live = [chunk for chunk in live if chunk.sequence in self.final_lengths]
        assert {chunk.sequence for chunk in live} == set(scheduler.decoding), "a stream was left out"
        assert all(chunk.samples for chunk in live)
        assert set(batch.sequences) >= set(list(self.final_lengths)[: len(live) + len(batch.chunks)])
        if looks_ahead and not batch.chunks:
            self.ahead = scheduler.schedule_ahead(allowance)
        chunks = live + batch.chunks
        holders = Counter(block for sequence in scheduler.running for block in sequence.blocks)
        for sequence, begin, end in chunks:
            for at in range(begin, end):
                assert holders[self.slot(sequence, at)[0]] == 1
                self.cache[self.slot(sequence, at)] = sequence.token_ids[: at + 1]
        for sequence, _, end in chunks:
            assert all(
                self.cache[self.slot(sequence, at)] == sequence.token_ids[: at + 1] for at in range(end)
            )
        for chunk in batch.chunks:
            scheduler.mark_computed(chunk)
        sampled = [chunk.sequence for chunk in chunks if chunk.samples]
        for sequence in sampled:
            sequence.token_ids.append(sum(sequence.token_ids) % 2)
        scheduler.mark_decoded()
        for sequence in sampled:
            if len(sequence.token_ids) == self.final_lengths[sequence]:
                assert not self.ahead or sequence not in self.ahead.decoding
                self.finish(sequence)

    @invariant()
    def seats_and_blocks_add_up(self):
        running = self.scheduler.running
        assert len({sequence.seat for sequence in running} & set(range(self.seats))) == len(running)
        assert running + list(self.scheduler.waiting) == list(self.final_lengths)
        held = {block for sequence in self.final_lengths for block in sequence.blocks}
        assert self.pool.num_free == self.pool.num_blocks - len(held)

    def teardown(self):
        if not hasattr(self, "pool"):
            return
        # The oldest sequence advances in every step, which bounds the steps that are left.
        for _ in range(len(self.final_lengths) * MAX_LENGTH + 1):
            if self.final_lengths:
                self.step(self.budget, looks_ahead=False)
        assert not self.final_lengths
        assert self.pool.num_free == self.pool.num_blocks

    def slot(self, sequence, position):
        return sequence.blocks[position // self.block_size], position % self.block_size

    def finish(self, sequence):
        self.scheduler.remove(sequence)
        del self.final_lengths[sequence]


TestServing = Serving.TestCase
TestServing.settings = settings(max_examples=200, stateful_step_count=40)


def test_a_long_prompt_is_cut_to_what_running_streams_leave():
    scheduler = Scheduler(
        BlockPool(range(20)), block_size=4, max_sequences=2, max_tokens=8, prefix_caching=True
    )
    decoding, long = sequence_of([1]), sequence_of([2] * 30)
    scheduler.add(decoding)
    scheduler.add(long)
    assert scheduler.schedule(8).chunks == [(decoding, 0, 1), (long, 0, 7)]


def test_a_stream_that_leaves_moves_only_the_last_row():
    scheduler = Scheduler(BlockPool(range(20)), 4, max_sequences=5, max_tokens=8, prefix_caching=False)
    sequences = [sequence_of([1]) for _ in range(5)]
    for sequence in sequences:
        scheduler.add(sequence)
    for chunk in scheduler.schedule(8).chunks:
        scheduler.mark_computed(chunk)
        chunk.sequence.token_ids.append(1)
    scheduler.remove(sequences[1])
    assert scheduler.schedule(8).decoding == [sequences[row] for row in (0, 4, 2, 3)]


def test_a_block_that_decoding_fills_is_offered_to_later_requests():
    scheduler = Scheduler(BlockPool(range(20)), 4, max_sequences=2, max_tokens=8, prefix_caching=True)
    first = sequence_of([1, 1, 1])
    scheduler.add(first)
    scheduler.mark_computed(*scheduler.schedule(8).chunks)
    first.token_ids.append(2)
    scheduler.schedule(8)
    first.token_ids.append(3)
    scheduler.mark_decoded()
    scheduler.add(second := sequence_of(first.token_ids))
    assert scheduler.schedule(8).chunks == [(second, 4, 5)]


def test_seats_go_to_the_preempted_then_by_priority_and_then_by_arrival():
    scheduler = Scheduler(BlockPool(range(2)), 2, max_sequences=2, max_tokens=8, prefix_caching=False)
    oldest, preempted = sequence_of([1, 1]), sequence_of([1, 1])
    scheduler.add(oldest)
    scheduler.add(preempted)
    for chunk in scheduler.schedule(8).chunks:
        scheduler.mark_computed(chunk)
        chunk.sequence.token_ids.append(1)
    later = [sequence_of([1]) for _ in range(5)]
    for sequence, priority in zip(later, (0, 2, 1, 2, 0), strict=True):
        scheduler.add(sequence, priority)
    assert scheduler.schedule(8).decoding == [oldest]
    assert list(scheduler.waiting) == [preempted, *(later[index] for index in (2, 1, 3, 0, 4))]
