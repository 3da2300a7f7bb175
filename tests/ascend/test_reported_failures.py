"""Ways in which other engines have failed on these chips."""

from functools import partial
from operator import attrgetter

import pytest
import torch

from npu_runtime import SamplingParams
from tests.emulator import scenarios
from tests.speculation.test_reported_failures import check_short_last_steps, greedy
from tests.support import drafts, heads, oracle
from tests.support.checkpoints import random_prompts

FULL = pytest.mark.full
ONE_DRAFT = {"num_speculative_tokens": 1, "adaptive_depth": False}


@pytest.fixture(scope="module")
def hybrid(checkpoint, tmp_path_factory):
    """A checkpoint with an MTP head, and its `speculative_config`."""
    folder = tmp_path_factory.mktemp("hybrid") / "model"
    return folder, heads.add_head(checkpoint("qwen3.5"), folder, "mtp")[1]


@FULL
@pytest.mark.parametrize("chip", ["a2", "310p"])
def test_a_short_last_step_follows_a_full_acceptance(emulate, load_emulated, hybrid, monkeypatch, chip):
    emulate(chip)
    folder, settings = hybrid
    check_short_last_steps(partial(load_emulated, folder), monkeypatch, settings, attrgetter("token_ids"))


@pytest.mark.parametrize("model", ["qwen3.5", pytest.param("qwen3-64", marks=FULL)])
def test_on_the_310p_the_first_of_three_requests_ends_early(emulate, load_emulated, model):
    emulate("310p")
    llm = load_emulated(model, compilation_config={"cudagraph_capture_sizes": [3]})
    prompts, params = random_prompts(6, 11, 3), greedy(8)
    first, *solo = (llm.generate([prompt], params)[0].token_ids for prompt in prompts)
    # A stop token shows only when the next step is running already, and a length before that.
    for ending in ({"max_tokens": 3}, {"stop_token_ids": (first[2],)}):
        early, *others = llm.generate(prompts, [params.model_copy(update=ending), params, params])
        assert 2 <= len(early.token_ids) <= 3
        assert [each.token_ids for each in others] == solo


def recurrent_state(llm):
    """After the last step of the only request, which had the first slot and accepted no draft."""
    runner = llm._engine.runner
    (slot,) = runner.caches.layout.slots_of(0)
    with runner.platform.activate():
        tables = [table for state in runner.caches.states for table in (state.window, state.matrices)]
        return [table.cpu()[slot].float() for table in tables]


def test_on_the_310p_rejected_drafts_leave_no_trace_in_the_state(emulate, load_emulated, hybrid, monkeypatch):
    emulate("310p")
    (folder, settings), prompts = hybrid, random_prompts(6)
    plain = load_emulated(folder, max_num_seqs=1, enforce_eager=True)
    expected = plain.generate(prompts, greedy(7))
    drafts.let_scripts_overrule_heads(monkeypatch)
    llm = load_emulated(folder, max_num_seqs=1, speculative_config=settings | ONE_DRAFT)
    drafts.script(llm, monkeypatch, prompts, expected, 0)
    assert llm.generate(prompts, greedy(7))[0].token_ids == expected[0].token_ids
    assert (scenarios.dtype_of(llm), llm.stats.drafted_tokens, llm.stats.accepted_tokens) == ("float16", 6, 0)
    for ours, theirs in zip(recurrent_state(llm), recurrent_state(plain), strict=True):
        assert torch.dist(ours, theirs, torch.inf) < oracle.TOLERANCES["float16"] * theirs.abs().max()


@FULL
@pytest.mark.parametrize("with_mtp", [False, True])
def test_on_the_310p_every_sampling_option_works(emulate, load_emulated, hybrid, with_mtp):
    emulate("310p")
    folder, settings = hybrid
    llm = load_emulated(
        folder,
        speculative_config=settings | ONE_DRAFT if with_mtp else None,
        compilation_config={"cudagraph_capture_sizes": [5]},
    )
    scenarios.check_sampling_options(llm)

    # The options that those leave out. The bias makes one token the likeliest by far.
    (letter,) = llm.generate([[5]], SamplingParams(structured_outputs={"choice": ["z"]}, max_tokens=1))
    (favourite,), common = letter.token_ids, {"temperature": 0, "max_tokens": 5, "ignore_eos": True}
    stopped, banned = llm.generate(
        [[5]] * 2,
        [
            SamplingParams(logit_bias={favourite: 100}, **common, **keys)
            for keys in ({"stop": "zz"}, {"bad_words": ["z"]})
        ],
    )
    assert (stopped.token_ids, favourite in banned.token_ids) == ([favourite] * 2, False)
    (plain,) = llm.generate([[5]], SamplingParams(**common))
    for penalty in ("presence_penalty", "frequency_penalty"):
        (repetitive,) = llm.generate([[5]], SamplingParams(**common, **{penalty: -2}))
        assert len(set(repetitive.token_ids)) < len(set(plain.token_ids))
    assert (llm.stats.drafted_tokens > 0) == with_mtp
