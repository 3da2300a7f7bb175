"""Proposers that search text, and the choice of depth."""

import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from npu_runtime.config import SpeculativeConfig
from npu_runtime.speculation.acceptance import AcceptanceRates, Source, category
from npu_runtime.speculation.ngram import NgramProposer
from npu_runtime.speculation.policy import DepthPolicy, Forecast, Room
from npu_runtime.speculation.search_pauses import SearchPauses
from npu_runtime.speculation.suffix import SuffixProposer

DEPTHS = [0, 1, 2, 3, 5, 7, 11]
# Among them an id that is a surrogate as a character, and a large one.
TOKENS = st.lists(st.sampled_from([0, 1, 0xD800, 248_000]), min_size=1, max_size=40)


def plain_lookup(tokens, shortest, longest, count):
    for length in range(longest, shortest - 1, -1):
        for end in range(len(tokens) - 1, length - 1, -1):
            if tokens[end - length : end] == tokens[-length:]:
                return (tokens[end:] * count)[:count]
    return []


@given(tokens=TOKENS, shortest=st.integers(1, 3), extra=st.integers(0, 5))
def test_ngram_continues_the_latest_longest_match(tokens, shortest, extra):
    settings = SpeculativeConfig(
        method="ngram", prompt_lookup_min=shortest, prompt_lookup_max=shortest + extra
    )
    proposer = NgramProposer(settings)
    for end in range(1, len(tokens) + 1, 3):
        suggestion = proposer.suggest("request", tokens[:end], 4)
        assert list(suggestion.token_ids) == plain_lookup(tokens[:end], shortest, shortest + extra, 4)
        # Assumed tokens count for this search alone.
        further = proposer.suggest("request", tokens[:end], 4, None, [1, 0])
        assert list(further.token_ids) == plain_lookup([*tokens[:end], 1, 0], shortest, shortest + extra, 4)


def suffix_proposer(*outputs, **keys):
    proposer = SuffixProposer(SpeculativeConfig(method="suffix", **keys))
    for output in outputs:
        proposer.finish(object(), output)
    return proposer


def test_suffix_takes_the_longest_match_and_then_the_commonest_sequel():
    proposer = suffix_proposer([9, 1, 2, 3, 4], [9, 1, 2, 3, 5], [9, 1, 2, 3, 5], [1, 2, 6], [8, 1, 2, 7])
    assert proposer.suggest("a", [9, 1, 2], 5).token_ids == [3, 5]
    assert proposer.suggest("b", [8, 1, 2], 5).token_ids == [7]
    assert proposer.suggest("c", [7, 7, 9, 1, 2, 0, 7, 7, 9, 1, 2], 1).token_ids == [0]


@pytest.mark.parametrize(
    ("keys", "lengths"), [({}, [0, 11, 11, 11]), ({"suffix_decoding_max_spec_factor": 2}, [0, 4, 8, 11])]
)
def test_the_factor_limits_a_suffix_draft_by_the_length_of_its_match(keys, lengths):
    proposer = suffix_proposer(list(range(100)), **keys)
    drafts = [proposer.suggest(known, list(range(known)), 11).token_ids for known in (1, 2, 4, 9)]
    assert list(map(len, drafts)) == lengths


@pytest.mark.parametrize(("is_adaptive", "drafts"), [(True, [2, 3, 4]), (False, [])])
def test_one_token_of_the_request_itself_is_a_match_only_at_an_adaptive_depth(is_adaptive, drafts):
    proposer = suffix_proposer(adaptive_depth=is_adaptive)
    assert proposer.suggest("a", [1, 2, 3, 4, 1], 3).token_ids == drafts


def test_earlier_answers_outvote_the_request_itself_only_with_a_longer_match():
    proposer = suffix_proposer([9, 1, 2, 5], [9, 1, 2, 5])
    assert proposer.suggest("a", [1, 2, 3, 8, 1, 2], 1).token_ids == [3]
    assert proposer.suggest("b", [1, 2, 3, 9, 1, 2], 1).token_ids == [5]


def test_a_suffix_draft_goes_on_with_the_matches_that_won_each_vote():
    proposer = suffix_proposer([1, 2, 3, 4, 6, 7, 8], [1, 2, 3, 4, 6, 7, 8], [1, 2, 3, 5, 9, 9, 9])
    assert proposer.suggest("a", [1, 2], 4) == ([1, 0, 3, 4], [3, 4, 6, 7])


def test_a_suffix_draft_ends_where_too_few_matches_agree():
    disputed = suffix_proposer([1, 2, 3], [1, 2, 4], [1, 2, 5], suffix_decoding_min_token_prob=0.5)
    assert disputed.suggest("a", [1, 2], 5).token_ids == []


def simulate(policy, sequences, cost_of, chance, steps, source, rates=None):
    """Returns the tokens in a unit of time, and the depths chosen."""
    tokens, seconds, chosen = 0, 0, Counter()
    rates = AcceptanceRates() if rates is None else rates
    categories = [category(Source.PASS, 0, 0, place) for place in range(11)]
    for _ in range(steps):
        forecast = Forecast(rates.chances(categories), 0)
        depth = policy.choose(dict.fromkeys(DEPTHS, Room(sequences)), [forecast] * sequences)
        # Noise, and now and then a step that is held up.
        took = cost_of(depth) * source.uniform(0.9, 1.1)
        policy.record_time(sequences, depth, took * (3 if source.random() < 0.02 else 1))
        for _ in range(sequences):
            right = next((at for at in range(depth) if source.random() >= chance), depth)
            rates.record(categories[:depth], right)
            tokens += 1 + right
        seconds += took
        chosen[depth] += 1
    return tokens / sequences / seconds, chosen


def test_a_slow_head_does_not_look_as_cheap_as_a_deeper_step_without_it():
    policy = DepthPolicy()
    seconds = {0: 1, 1: 2, 3: 4, 5: 1.2}
    for depth, took in seconds.items():
        policy.record_time(1, depth, took)
    rooms = {depth: Room(1, has_head=depth <= 3) for depth in seconds}
    assert policy.choose(rooms, [Forecast([0.5, 0.25, 0.125], 0)], is_timed=False) == 0


@pytest.mark.parametrize(
    ("sequences", "cost_of", "chance"),
    [
        (1, lambda depth: 1 + 0.1 * depth, 0),
        (1, lambda depth: 1 + 0.1 * depth, 0.6),
        (1, lambda depth: 1 + 0.1 * depth, 0.95),
        (16, lambda depth: 1 + 0.9 * depth, 0.5),
    ],
)
def test_the_policy_comes_close_to_the_best_fixed_depth(sequences, cost_of, chance):
    best = max(sum(chance**at for at in range(depth + 1)) / cost_of(depth) for depth in DEPTHS)
    rate, chosen = simulate(DepthPolicy(), sequences, cost_of, chance, 4000, random.Random(0))
    assert rate > (0.97 if best == 1 else 0.93) * best, chosen


def test_the_policy_returns_from_depth_zero_when_drafts_improve():
    policy, source, rates = DepthPolicy(), random.Random(0), AcceptanceRates()
    for chance, deep in ((0, False), (0.9, True), (0, False)):
        _, chosen = simulate(policy, 1, lambda depth: 1 + 0.2 * depth, chance, 1500, source, rates)
        assert (chosen.most_common(1)[0][0] > 0) == deep


@pytest.mark.parametrize("stalled_depth", [0, 1])
def test_a_stall_in_a_depths_first_step_is_forgotten(stalled_depth):
    policy = DepthPolicy()
    for depth in range(stalled_depth + 1):
        policy.record_time(1, depth, 100 if depth == stalled_depth else 1)
    rate, _ = simulate(policy, 1, lambda depth: 1 + 0.1 * depth, 0.8, 2000, random.Random(0))
    assert rate > 2


def serve_one_that_copies(seconds_per_further_token):
    """Fifteen sequences have poor drafts. Returns the depths, and the further rows of each sequence."""
    policy = DepthPolicy()
    poor = Forecast([0.1, 0.01], 2, may_extend=True)
    forecasts = [poor] * 5 + [Forecast([0.99**at for at in range(1, 12)], 11, may_extend=True)] + [poor] * 10
    rooms = {depth: Room(16, 20, (11 - depth) // (1 + depth)) for depth in DEPTHS}
    depths, further = Counter(), Counter()
    for _ in range(500):
        depth = policy.choose(rooms, forecasts)
        rows = policy.share_rows(depth, rooms[depth], forecasts)
        tokens = sum(rows) * (1 + depth)
        policy.record_time(16, depth, 1 + 0.4 * depth + tokens * seconds_per_further_token, tokens)
        depths[depth] += 1
        further.update(dict(enumerate(rows)))
    return depths, +further


def test_a_sequence_that_copies_goes_deep_alone():
    depths, further = serve_one_that_copies(0.4 / 16)
    assert depths[0] > 480
    assert further.keys() == {5}
    assert further[5] > 10 * 480


def test_further_rows_that_cost_more_than_they_gain_become_rare():
    assert serve_one_that_copies(0.3)[1][5] < 500


@pytest.mark.parametrize(("chance", "is_taken"), [(0.7, False), (1, True)])
def test_further_rows_that_cost_nearly_a_token_each_are_taken_only_if_they_are_sure(chance, is_taken):
    policy = DepthPolicy()
    policy.record_time(16, 0, 1)
    policy.record_time(16, 1, 1.5)
    forecasts = [Forecast([chance] * 11, 11, may_extend=True)] + [Forecast([], 0)] * 15
    assert any(policy.share_rows(0, Room(16, 20, 11), forecasts)) == is_taken


def test_a_batch_that_drains_does_not_try_drafts_that_were_too_slow_when_it_was_larger():
    policy = DepthPolicy()
    for sequences, depth, seconds in ((16, 0, 1), (16, 1, 1.7), *[(12, 0, 0.8), (1, 0, 0.5)] * 3):
        policy.record_time(sequences, depth, seconds)

    def depth_of(size):
        return policy.choose(dict.fromkeys(DEPTHS, Room(size)), [Forecast([0.3], 1)] * size, is_timed=False)

    assert (depth_of(12), depth_of(1)) == (0, 1)


def test_one_slow_plain_step_does_not_make_drafts_look_cheap():
    policy = DepthPolicy()
    step = (dict.fromkeys((0, 1), Room(16)), [Forecast([0.65], 0)] * 16)
    depths = []
    for slowdown in (1.4, *[1] * 19):
        depths.append(policy.choose(*step))
        policy.record_time(16, depths[-1], slowdown * (1 + 0.7 * depths[-1]))
    assert sum(depths) == 1


def test_a_large_batch_seldom_probes_a_depth_that_only_breaks_even():
    _, chosen = simulate(DepthPolicy(), 16, lambda depth: 1 + 0.7 * depth, 0.6, 1000, random.Random(0))
    assert 0 < 1000 - chosen[0] < 15


def searches_in(steps, pauses, sequences):
    searches = 0
    for _ in range(steps):
        if not pauses.skips_step():
            searches += 1
            pauses.pause(sequences)
    return searches


def test_the_search_pauses_while_drafts_fail_and_returns_with_the_first_that_is_accepted():
    pauses = SearchPauses()
    assert searches_in(5, pauses, 1) == 4
    searches_in(5000, pauses, 1)
    assert searches_in(160, pauses, 1) == 10
    pauses.note_accepted_draft()
    assert searches_in(5, pauses, 1) == 4
    assert searches_in(18, SearchPauses(), 16) == 2


def test_a_pause_earns_probes_as_its_steps_would():
    policy = DepthPolicy()
    policy.record_time(1, 0, 1)
    policy.record_time(1, 1, 2)
    step = (dict.fromkeys(DEPTHS, Room(1)), [Forecast([0.5], 1)])
    assert policy.choose(*step) == 0
    policy.record_pause(1, 120)
    assert policy.choose(*step) == 1


@pytest.mark.parametrize(("sequences", "depth"), [(1, 1), (16, 0)])
def test_a_batch_passes_over_a_narrow_gain_that_a_lone_sequence_takes(sequences, depth):
    policy = DepthPolicy()
    policy.record_time(sequences, 0, 1)
    policy.record_time(sequences, 1, 1.5)
    rooms = dict.fromkeys((0, 1), Room(sequences))
    assert policy.choose(rooms, [Forecast([0.65], 0)] * sequences, is_timed=False) == depth
