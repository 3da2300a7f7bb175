"""Properties of the scheduler and the cache manager, with no model."""

import copy
from dataclasses import replace
from unittest import mock

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from npu_runtime.cache_spec import CacheLayout, Sharing
from npu_runtime.engine import states
from npu_runtime.engine.cache_manager import CacheManager
from npu_runtime.engine.routing import choose_replica
from npu_runtime.engine.scheduler import Scheduler
from tests.engine.serving import Server, scheduler_of, sequence_of

MAX_LENGTH = 30
RECURRENT = {"has_recurrent_state": True, "state_pages": 12}


class Serving(RuleBasedStateMachine):
    """Every kind of cache, in the least memory that holds one request, and a little more."""

    @initialize(
        block_size=st.integers(1, 5),
        windows=st.sampled_from([(0,), (0,), (3,), (0, 5), (0, 0, 2, 2)]),
        state=st.sampled_from([None, "apart", (1, 1), (3, 1), (4, 2), (1, 3)]),
        has_head=st.booleans(),
        depth=st.integers(0, 3),
        spare_pages=st.sampled_from([0, 1, 2, 5, 30]),
        seats=st.integers(1, 4),
        spare_tokens=st.integers(0, 12),
        caching=st.sampled_from([True, True, True, False]),
    )
    def start(self, block_size, windows, state, has_head, depth, spare_pages, seats, spare_tokens, caching):
        # The margins are cut down to the size of these sequences.
        self.margins = mock.patch.multiple(states, _PROMPT_END_MARGIN=1, _SMALL_GAIN_TOKENS=2)
        self.margins.start()
        self.seats, self.budget = seats, seats + spare_tokens
        layout = CacheLayout(
            block_size,
            2,
            1,
            1,
            windows,
            max_depth=depth,
            has_recurrent_state=bool(state),
            has_draft_head=has_head,
        )
        if isinstance(state, tuple):
            blocks, slots = state
            first_slots = tuple(range(1, 1 + slots))
            layout = replace(
                layout,
                sharing=Sharing.OVERLAID,
                blocks_per_page=blocks,
                first_slots=first_slots,
                slot_stride=slots,
            )

        def with_pages(count):
            apart = layout.slots_per_sequence + spare_pages
            return replace(
                layout, block_pages=count, state_pages=count if isinstance(state, tuple) else apart
            )

        least = next(n for n in range(1, 999) if with_pages(n).sequences_that_fit(MAX_LENGTH, self.budget))
        self.cache = CacheManager(with_pages(least + spare_pages), self.budget, caching)
        self.scheduler = Scheduler(self.cache, seats, self.budget)
        self.server = Server(self.scheduler)
        self.earlier = [sequence_of([])]

    @rule(
        data=st.data(),
        tail=st.lists(st.integers(0, 1), min_size=1, max_size=8),
        new_tokens=st.integers(1, 12),
        priority=st.sampled_from([0, 0, 1, 2]),
        salt=st.sampled_from([None, None, None, "tenant"]),
        answers=st.sampled_from([1, 1, 2]),
    )
    def arrive(self, data, tail, new_tokens, priority, salt, answers):
        """Most prompts continue an earlier sequence, or leave it somewhere."""
        shared = data.draw(st.sampled_from(self.earlier)).token_ids[
            : data.draw(st.sampled_from([18, 10, 6, 0]))
        ]
        prompt = (shared + tail)[:20]
        leader = None
        for _ in range(answers):
            sequence = sequence_of(prompt, min(len(prompt) + new_tokens, MAX_LENGTH), salt)
            sequence.leader = leader
            leader = self.server.add(sequence, priority)
        self.earlier.append(sequence)

    @precondition(lambda self: self.server.live)
    @rule(data=st.data())
    def cancel(self, data):
        self.server.remove(data.draw(st.sampled_from(self.server.live)))

    @precondition(lambda self: self.server.live)
    @rule(
        allowance=st.integers(0, 16),
        accepted=st.none() | st.integers(0, 3),
        looks_ahead=st.booleans(),
        launches_ahead=st.sampled_from([True, True, False]),
        steps=st.integers(1, 6),
    )
    def step(self, allowance, accepted, looks_ahead, launches_ahead, steps):
        for _ in range(steps):
            if not self.server.live:
                return
            was_in_flight = self.server.in_flight is not None
            decoding, preemptions = set(self.scheduler.decoding), self.scheduler.preemptions
            batch = self.server.step(allowance, accepted, looks_ahead, launches_ahead)
            assert batch.num_tokens <= self.budget
            assert batch.num_tokens or not allowance or was_in_flight, "the step was idle"
            if allowance or not self.cache.keeps_states:
                assert sum(end - begin for _, begin, end in batch.chunks) <= allowance
            if self.scheduler.preemptions == preemptions:
                assert decoding <= set(batch.decoding), "a decoding sequence was left out"

    @invariant()
    def seats_and_blocks_add_up(self):
        running = [*self.scheduler.decoding, *self.scheduler.prefilling]
        assert len({sequence.seat for sequence in running} & set(range(self.seats))) == len(running)
        assert sorted(map(id, [*running, *self.scheduler.waiting])) == sorted(map(id, self.server.live))
        held = {block for each in self.server.live for blocks in each.block_tables for block in blocks}
        assert self.cache._blocks.num_held == len(held - {0})
        slots = [slot for sequence in running for slot in sequence.state_slots]
        assert len(set(slots)) == len(slots) == len(running) * self.cache.layout.slots_per_sequence

    @invariant()
    def each_kept_state_is_the_one_that_its_key_names(self):
        memory = copy.copy(self.server.memory)
        memory.states = dict(memory.states)
        memory.carry_out(self.cache.commands.copy())
        for key, slot in self.cache._slots._id_of.items():
            salt, tokens = memory.states[slot]
            blocks, rest = divmod(len(tokens), self.cache.layout.block_size)
            sequels = (sequence_of([*tokens, following], salt=salt) for following in (0, 1))
            assert not rest
            assert key in [self.cache._index.state_key(sequel, blocks) for sequel in sequels]

    def teardown(self):
        if not hasattr(self, "server"):
            return
        try:
            # Each sequence may be recomputed, a token at a time, for each of those that go before it.
            for _ in range((len(self.server.live) + 1) ** 2 * MAX_LENGTH):
                if self.server.live:
                    self.server.step(self.budget)
            assert not self.server.live
            assert self.cache.usage == self.cache._slots.num_held == 0
        finally:
            self.margins.stop()


TestServing = Serving.TestCase
TestServing.settings = settings(max_examples=200, stateful_step_count=30)


@pytest.mark.full
class TestServingAtLength(Serving.TestCase):
    settings = settings(max_examples=3000, stateful_step_count=50)


def test_a_long_prompt_is_cut_to_what_decoding_sequences_leave():
    server = Server(scheduler_of(20))
    server.add(sequence_of([1]))
    server.step(8)
    long = server.add(sequence_of([2] * 30))
    assert server.step(8).chunks == [(long, 0, 7)]


def test_a_sequence_that_leaves_moves_only_the_last_row():
    server = Server(scheduler_of(20, seats=5))
    sequences = [server.add(sequence_of([1])) for _ in range(5)]
    server.step(8)
    server.remove(sequences[1])
    assert server.step(8).decoding == [sequences[row] for row in (0, 4, 2, 3)]


def test_a_block_that_decoding_fills_is_offered_to_later_requests_with_the_same_salt():
    server = Server(scheduler_of(20))
    first = server.add(sequence_of([1, 1, 1], max_length=5, salt="a"))
    server.finish(8)
    hits = [server.scheduler.cache.cached_tokens(sequence_of(first.token_ids, salt=salt)) for salt in "ab"]
    assert [*hits, server.scheduler.cache.cached_tokens(sequence_of(first.token_ids))] == [4, 0, 0]


def test_the_queue_goes_by_priority_then_the_preempted_and_then_by_arrival():
    server = Server(scheduler_of(2, block_size=2, seats=2, caching=False))
    oldest, preempted = (server.add(sequence_of([1, 1])) for _ in range(2))
    server.step(8)
    later = [server.add(sequence_of([1]), priority) for priority in (0, 2, 1, 2, 0)]
    assert server.step(8).decoding == [oldest]
    assert list(server.scheduler.waiting) == [later[2], later[1], later[3], preempted, later[0], later[4]]


def test_preemption_takes_the_lowest_priority_even_if_it_is_the_oldest():
    server = Server(scheduler_of(3, block_size=2, caching=False))
    sequences = []
    for priority in (2, 0, 1):
        sequences.append(server.add(sequence_of([1]), priority))
        server.scheduler.schedule(8)
    server.step(8), server.step(8), server.step(8)
    assert sequences[2] in server.scheduler.decoding
    assert list(server.scheduler.waiting) == sequences[:2]


@pytest.mark.parametrize("layout", [{}, RECURRENT])
@pytest.mark.parametrize(("priority", "tokens", "steps"), [(0, 20, 1), (0, 300, 2), (1, 700, 3)])
def test_a_short_request_overtakes_long_prompts(layout, priority, tokens, steps):
    server = Server(scheduler_of(2000, block_size=16, max_tokens=512, **layout))
    long, *_ = (server.add(sequence_of([token] * 2500)) for token in range(3))
    server.step(512)
    short = server.add(sequence_of([7] * tokens), priority)
    for _ in range(steps):
        before = long.num_computed
        server.step(512)
        assert long.num_computed >= before + 128
    assert short.num_generated


def test_a_flood_of_urgent_requests_does_not_starve_a_long_prompt():
    server = Server(scheduler_of(200, max_tokens=16, seats=8))
    long = server.add(sequence_of([2] * 100))
    server.step(16)
    for _ in range(100 // 4):
        for _ in range(4):
            server.add(sequence_of([3] * 6, max_length=7, salt=str(len(server.live))), priority=1)
        server.step(16)
    assert long.num_generated


def test_prompts_of_a_similar_length_keep_their_order_and_so_share_their_prefix():
    server = Server(scheduler_of(400, max_tokens=16))
    for tail in (20, 12, 4):
        server.add(sequence_of([1] * 160 + [2] * tail, max_length=161 + tail))
    server.finish(16)
    assert server.computed_tokens <= 160 + 20 + 12 + 4 + 2 * 4


def test_a_sliding_window_needs_the_same_few_blocks_at_any_length():
    server = Server(scheduler_of(6, windows=(8,)))
    sequence = server.add(sequence_of([1] * 100, max_length=200))
    server.finish(8)
    assert (len(sequence.token_ids), server.scheduler.preemptions) == (200, 0)


def test_a_state_is_kept_where_prompts_diverge_and_near_the_end_of_an_answer():
    server = Server(scheduler_of(400, max_tokens=64, **RECURRENT))
    cache = server.scheduler.cache
    first, second, third = (sequence_of([1] * 42 + [token] * 40, max_length=110) for token in (2, 3, 4))
    for sequence, hit in ((first, 0), (second, 0), (third, 40)):
        assert cache.cached_tokens(sequence) == hit
        server.add(sequence)
        server.finish(64)
    assert cache.cached_tokens(sequence_of([*third.token_ids, 5])) == 108
    assert cache.cached_tokens(sequence_of([*third.token_ids[:80], 5])) == 64


def test_a_burst_of_prompts_computes_a_shared_prefix_twice_at_most():
    server = Server(scheduler_of(2000, max_tokens=64, seats=8, **RECURRENT))
    for token in range(2, 10):
        server.add(sequence_of([1] * 400 + [token] * 40, max_length=441))
    server.finish(64)
    assert server.computed_tokens <= 2 * 400 + 8 * 40 + 64


@pytest.mark.parametrize("layout", [RECURRENT, {**RECURRENT, "sharing": Sharing.OVERLAID, "state_pages": 30}])
def test_a_preempted_sequence_resumes_from_its_last_kept_state(layout):
    server = Server(scheduler_of(30, max_tokens=64, **layout))
    server.add(sequence_of([1] * 30, max_length=52))
    victim = server.add(sequence_of([2] * 60, max_length=80))
    while not server.scheduler.preemptions:
        server.step(64)
    server.remove(server.live[0])
    (chunk,) = server.step(64).chunks
    assert chunk.sequence is victim
    # The first state that it kept is near the end of its prompt.
    assert chunk.begin >= 44


def test_states_and_blocks_take_turns_in_one_budget():
    shared = {"sharing": Sharing.ON_DEMAND, "state_pages": 10, "blocks_per_page": 4}
    server = Server(scheduler_of(10, seats=16, max_tokens=64, **RECURRENT | shared))
    for token in range(12):
        server.add(sequence_of([token], max_length=3))
    assert len(server.step(64)) == 8
    server.finish(64)
    server.add(sequence_of([1] * 140, max_length=9 * 4 * 4))
    server.finish(64)
    assert server.scheduler.preemptions == 0


def test_a_request_goes_to_the_replica_with_its_prefix_unless_that_is_much_busier():
    servers = [Server(scheduler_of(100)) for _ in range(2)]
    schedulers = [server.scheduler for server in servers]
    servers[1].add(sequence_of([1] * 20, max_length=21))
    servers[1].finish(8)
    chosen = []
    for _ in range(7):
        sequence = sequence_of([1] * 30)
        scheduler = choose_replica(schedulers, sequence)
        scheduler.add(sequence)
        chosen.append(schedulers.index(scheduler))
    assert chosen == [1, 1, 1, 1, 1, 0, 1]
    assert choose_replica(schedulers, sequence_of([2] * 30)) is schedulers[0]


def test_a_slowly_growing_answer_leaves_whole_pages_for_new_states():
    shared = {"sharing": Sharing.OVERLAID, "state_pages": 11, "blocks_per_page": 18, "block_size": 2}
    server = Server(
        scheduler_of(11, max_tokens=64, **RECURRENT | shared | {"first_slots": (1, 2), "slot_stride": 2})
    )
    for token in range(2):
        server.add(sequence_of([token], max_length=64))
    for token in range(2, 32):
        arrival = server.add(sequence_of([token] * 30, max_length=31))
        server.step(64), server.step(64)
        assert arrival.num_generated


def test_a_request_that_did_not_fit_is_admitted_once_a_window_has_freed_enough():
    server = Server(scheduler_of(14, max_tokens=32, windows=(8,)))
    first, second = (server.add(sequence_of([token] * 31, max_length=200)) for token in range(2))
    for _ in range(6):
        server.step(32)
    assert first.num_generated > second.num_generated > 0


def test_the_state_at_a_prompts_end_outlasts_a_long_answer_beside_other_traffic():
    server = Server(scheduler_of(2000, max_tokens=128, **RECURRENT))
    chat = server.add(sequence_of([1] * 100, max_length=200))
    for token in range(2, 52):
        server.step(128), server.step(128)
        server.add(sequence_of([token] * 90, max_length=92))
    assert len(chat.token_ids) > 190
    assert server.scheduler.cache.cached_tokens(sequence_of([1] * 98 + [2] * 20)) == 84


def test_a_prompt_that_waits_for_a_state_holds_no_short_one_up():
    server = Server(scheduler_of(2000, max_tokens=64, **RECURRENT))
    server.add(sequence_of([1] * 600))
    server.step(64)
    duplicate = server.add(sequence_of([1] * 600), priority=1)
    short = server.add(sequence_of([2] * 10))
    server.step(64)
    assert short.num_generated
    assert duplicate in server.scheduler.waiting


def test_a_step_looks_at_few_sequences_however_many_wait_for_their_leaders(monkeypatch):
    server = Server(scheduler_of(2000, max_tokens=64))
    for token in range(500):
        leader = server.add(sequence_of([token] * 200))
        follower = sequence_of(leader.token_ids)
        follower.leader = leader
        server.add(follower)
    looked_at, is_ready = [], Scheduler._is_ready
    monkeypatch.setattr(Scheduler, "_is_ready", lambda *args: looked_at.append(args) or is_ready(*args))
    short = server.add(sequence_of([7] * 10))
    server.step(64)
    assert short.num_generated
    assert len(looked_at) < 10
