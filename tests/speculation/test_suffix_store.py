"""Which earlier outputs suffix decoding keeps, and which requests may draft from them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from npu_runtime import SamplingParams
from npu_runtime.config import SpeculativeConfig
from npu_runtime.speculation import suffix
from npu_runtime.speculation.suffix import SuffixProposer
from tests.support.checkpoints import random_prompts

SALTS = [None, "a", "b"]


def greedy(**keys):
    return SamplingParams(temperature=0, ignore_eos=True, **{"max_tokens": 30, **keys})


def load_suffix(load, **keys):
    return load(speculative_config={"method": "suffix", "adaptive_depth": False, **keys})


def accepted(llm, prompt, **keys):
    before = llm.stats.accepted_tokens
    llm.generate([prompt], greedy(**keys))
    return llm.stats.accepted_tokens - before


def cancel_after(llm, prompt, num_tokens, **keys):
    stream = llm.stream(prompt, greedy(max_tokens=100, **keys))
    while num_tokens > 0:
        num_tokens -= len(next(stream).token_ids)
    stream.close()


@pytest.mark.parametrize("others", ["cancelled at once", "cancelled later", "short"])
def test_other_requests_do_not_push_a_real_answer_out(load, others):
    llm = load_suffix(load, suffix_decoding_max_cached_requests=2)
    prompt, *other_prompts = random_prompts(*range(5, 10))
    unaided = accepted(llm, prompt)
    for other in other_prompts:
        if others == "short":
            llm.generate([other], greedy(max_tokens=3))
        else:
            cancel_after(llm, other, 1 if others == "cancelled at once" else 10)
    assert accepted(llm, prompt) > unaided + 10


def test_an_answer_that_its_client_cancelled_still_gives_drafts_but_only_under_its_salt(load):
    llm = load_suffix(load)
    (prompt,) = random_prompts(5)
    unaided = accepted(llm, prompt, cache_salt="first")
    cancel_after(llm, prompt, 30, cache_salt="cancels")
    assert accepted(llm, prompt) == unaided
    assert accepted(llm, prompt, cache_salt="cancels") > unaided + 10


def test_requests_draft_only_from_answers_with_their_own_salt(load):
    llm = load_suffix(load)
    (prompt,) = random_prompts(5)
    first_round = [accepted(llm, prompt, cache_salt=salt) for salt in SALTS]
    assert len(set(first_round)) == 1
    assert all(accepted(llm, prompt, cache_salt=salt) > first_round[0] + 10 for salt in SALTS)


OUTPUTS = st.lists(
    st.tuples(st.lists(st.integers(0, 3), max_size=40), st.sampled_from(SALTS), st.booleans()), max_size=15
)


@given(outputs=OUTPUTS, most_outputs=st.integers(0, 5))
def test_the_stores_stay_within_their_bounds_and_cancelled_outputs_evict_no_finished_one(
    outputs, most_outputs
):
    settings = SpeculativeConfig(method="suffix", suffix_decoding_max_cached_requests=most_outputs)
    proposer, without_cancelled = SuffixProposer(settings), SuffixProposer(settings)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(suffix, "MOST_STORED_TOKENS", 60)
        patch.setattr(suffix, "EXTRA_CANCELLED_TOKENS", 20)
        for output_ids, salt, was_cancelled in outputs:
            proposer.finish(object(), output_ids, salt, was_cancelled)
            if not was_cancelled:
                without_cancelled.finish(object(), output_ids, salt)
    assert vars(proposer.finished) == vars(without_cancelled.finished)
    assert proposer.finished.num_tokens <= 60
    assert proposer.finished.num_tokens + proposer.cancelled.num_tokens <= 80
    for store in (proposer.finished, proposer.cancelled):
        assert len(store) <= most_outputs
        assert store.num_tokens == sum(len(output) for _, output in store._outputs)
        # An evicted output leaves nothing behind, not even its salt's index.
        assert store._indexes.keys() == {digest for digest, _ in store._outputs}
        kept = {(digest, id(output)) for digest, output in store._outputs}
        for digest, index in store._indexes.items():
            assert all((digest, id(output)) in kept for found in index.values() for output, _ in found)
