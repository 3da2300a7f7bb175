"""Which drafts a sequence takes, of those that a head, a lookup and a grammar offer."""

from npu_runtime.sampling.matcher import token_set
from npu_runtime.speculation.acceptance import temperature_band
from npu_runtime.speculation.proposals import Constraint, DraftChooser, Guess
from npu_runtime.speculation.proposer import Suggestion

ANY = token_set(range(100))
GREEDY = temperature_band(0)
WARM = temperature_band(0.7)


def lookup_of(match_length, found_after):
    """`found_after` maps the assumed tokens to the drafts that follow them."""

    def look_up(assumed, depth):
        token_ids = found_after.get(tuple(assumed), [])[:depth]
        return Suggestion([match_length] * len(token_ids), token_ids)

    return look_up


def chooser_with_head():
    return DraftChooser(11, head_drafts=range(1, 3))


def test_a_sure_guess_beats_a_short_match_and_a_long_match_beats_a_weak_guess():
    chooser = chooser_with_head()
    assert chooser.propose(lookup_of(2, {(): [5]}), GREEDY, Guess(7, 0.9), None).token_ids == [7]
    assert chooser.propose(lookup_of(16, {(): [5, 6, 8]}), GREEDY, Guess(7, 0.3), None).token_ids == [5, 6, 8]


def test_a_lookup_continues_a_guess_unless_the_head_is_likelier_to_be_right():
    chooser = chooser_with_head()
    sure = chooser.propose(lookup_of(16, {(7,): [1, 2, 3, 4]}), GREEDY, Guess(7, 0.9), None)
    assert (sure.token_ids, sure.passes) == ([7, 1, 2, 3, 4], ())
    weak = chooser.propose(lookup_of(2, {(7,): [1, 2, 3, 4]}), GREEDY, Guess(7, 0.9), None)
    assert (weak.token_ids, len(weak.chances)) == ([7], 3)


def test_the_choice_follows_the_samples_even_of_drafts_that_were_not_chosen():
    chooser = chooser_with_head()
    offers = (lookup_of(2, {(): [5]}), GREEDY, Guess(7, 0.9), None)
    for _ in range(10):
        chooser.learn(chooser.propose(*offers), [5], verified=0)
    assert chooser.propose(*offers).token_ids == [5]
    assert chooser.propose(offers[0], WARM, *offers[2:]).token_ids == [7]


def test_drafts_that_fail_at_a_high_temperature_leave_the_chances_at_the_usual_ones_alone():
    chooser = chooser_with_head()

    def proposal_at(temperature):
        return chooser.propose(lookup_of(2, {}), temperature_band(temperature), Guess(7, 0.9), None)

    usual = [proposal_at(each).chances for each in (0, 0.7, 1)]
    for _ in range(30):
        chooser.learn(proposal_at(2), [5], verified=1)
    assert proposal_at(1.8).chances[0] < 0.1
    assert [proposal_at(each).chances for each in (0, 0.7, 1)] == usual


def test_a_guess_that_is_not_finite_is_only_a_poor_draft():
    proposal = chooser_with_head().propose(lookup_of(2, {}), GREEDY, Guess(7, float("nan")), None)
    assert proposal.token_ids == [7]


def test_a_grammar_forces_tokens_and_cuts_drafts_that_it_refuses():
    sets = {1: token_set([2]), 2: ANY, 3: token_set([8, 9])}
    constraint = Constraint(token_set([1]), sets.get)
    proposal = chooser_with_head().propose(lookup_of(16, {(1, 2): [3, 4]}), WARM, Guess(7, 0.9), constraint)
    assert (proposal.token_ids, proposal.allowed) == ([1, 2, 3], list(sets.values()))
    assert proposal.chances[:2] == [1, 1]
