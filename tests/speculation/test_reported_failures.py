"""Ways in which speculation has failed for the users of other engines."""

import pytest

from npu_runtime import SamplingParams
from npu_runtime.speculation.proposer import Suggestion
from tests.emulator.scenarios import FIXED_DEPTH
from tests.support import drafts, oracle
from tests.support.checkpoints import VOCAB_SIZE, random_prompts

SMALL = {"max_num_seqs": 4, "compilation_config": {"cudagraph_capture_sizes": [2]}}


def greedy(max_tokens):
    return SamplingParams(temperature=0, max_tokens=max_tokens, logprobs=1, ignore_eos=True)


def check_short_last_steps(load, monkeypatch, settings, same):
    """A prompt's step gives one token, and a full acceptance four. Then one, two or three remain."""
    keys, (short, *long) = {**SMALL, "max_model_len": 32}, random_prompts(5, 26, 25, 24)
    by_max_tokens = [(short, greedy(count)) for count in (6, 7, 8)]
    by_context = [(prompt, greedy(None)) for prompt in long]
    plain = load(enforce_eager=True, **keys)
    drafts.let_scripts_overrule_heads(monkeypatch)
    llm = load(speculative_config=settings | FIXED_DEPTH, **keys)
    for prompt, params in by_max_tokens + by_context:
        (expected,), before = plain.generate([prompt], params), llm.stats
        drafts.script(llm, monkeypatch, [prompt], [expected], 1)
        (completion,) = llm.generate([prompt], params)
        assert same(completion) == same(expected)
        assert llm.stats.accepted_by_position[2] > before.accepted_by_position[2]
        piecewise = llm.stats.piecewise_steps - before.piecewise_steps
        assert llm.stats.replayed_steps - piecewise == before.replayed_steps + 2


def test_a_short_last_step_follows_a_full_acceptance(speculating, load, monkeypatch):
    folder, _, settings = speculating("qwen3.5", "mtp")
    check_short_last_steps(lambda **keys: load(folder, **keys), monkeypatch, settings, lambda whole: whole)


def test_more_requests_than_the_largest_graph_draft_eagerly(speculating, load, monkeypatch):
    folder, head, settings = speculating("qwen3.5", "mtp")
    prompts, log = random_prompts(4, 9, 2), drafts.DraftLog(monkeypatch)
    llm = load(folder, speculative_config=settings | FIXED_DEPTH, **SMALL)
    entries = log.follow(llm, monkeypatch)
    assert llm.generate(prompts, greedy(3)) == load(folder, **SMALL).generate(prompts, greedy(3))
    assert (len(entries), llm.stats.replayed_steps) == (6, 0)
    for token_ids, drafted, logits in entries:
        expected = head.draft_logits(token_ids, drafted)
        assert (logits - expected).abs().max() <= oracle.TOLERANCES["float32"] * expected.abs().max()


@pytest.mark.parametrize("eager", [False, pytest.param(True, marks=pytest.mark.full)])
def test_requests_with_and_without_drafts_share_a_sampled_batch(load, monkeypatch, eager):
    """The prompts' lengths say how many drafts each gets. The reference checks every index."""
    prompts = random_prompts(4, 1, 3)
    keys = {"platform": "reference", "max_num_seqs": 4, "max_model_len": 32, "enforce_eager": eager}
    keys["compilation_config"] = {"cudagraph_capture_sizes": [4]}
    params = SamplingParams(seed=7, top_k=30, frequency_penalty=1, max_tokens=9, ignore_eos=True)
    expected = [each.token_ids for each in load(**keys).generate(prompts, params)]
    answers = dict(zip(map(len, prompts), expected, strict=True))
    llm = load(speculative_config={"method": "ngram", **FIXED_DEPTH}, **keys)
    runner, counts, steps = llm._engine.runner, set(), []
    launch = runner.launch

    def suggest(sequence, token_ids, depth, salt, assumed):
        right = answers[sequence.prompt_len][sequence.num_generated :][: sequence.prompt_len % 4]
        return Suggestion(range(len(right)), right)

    def launch_and_check(batch, depth):
        counts.add(tuple(len(each.token_ids) for each in batch.drafts))
        launch(batch, depth)
        assert 0 <= steps[-1].token_ids.min() <= steps[-1].token_ids.max() < VOCAB_SIZE

    monkeypatch.setattr(llm._engine.speculator.proposer, "suggest", suggest)
    monkeypatch.setattr(runner, "launch", launch_and_check)
    monkeypatch.setattr(runner.platform.ops, "check_step", lambda step, cache: steps.append(step))
    assert [each.token_ids for each in llm.generate(prompts, params)] == expected
    assert (0, 1, 3) in counts
