"""A head beside a lookup, a depth for each request, and drafts in every kind of step."""

import json
import random

import pytest
import torch

from npu_runtime import SamplingParams
from npu_runtime.engine.speculator import Speculator
from npu_runtime.platforms.registry import PLATFORMS
from tests.engine.test_overlap import AsynchronousCpu, serve
from tests.speculation.test_lossless import CROWDED, workload
from tests.support import drafts
from tests.support.checkpoints import random_prompts

FULL = pytest.mark.full
ROOMY = CROWDED | {"max_num_seqs": 12, "max_num_batched_tokens": 48}
SCHEMA = {
    "type": "object",
    "properties": {"a long key": {"type": "string", "maxLength": 12}, "another": {"type": "integer"}},
    "required": ["a long key", "another"],
    "additionalProperties": False,
}


@pytest.fixture(autouse=True)
def _asynchronous(monkeypatch):
    monkeypatch.setitem(PLATFORMS, "asynchronous", AsynchronousCpu)


@pytest.mark.parametrize(
    ("variant", "method", "guesses"),
    [
        ("qwen3.5", "mtp", True),
        ("llama", "eagle", True),
        ("qwen3", "eagle3", True),
        ("glm-5.2", "mtp", False),
        ("llama", "suffix", False),
    ],
)
def test_auto_finds_the_head_and_adds_the_lookup(speculating, load, variant, method, guesses):
    folder, _, settings = speculating(variant, method)
    engine = load(folder, speculative_config=settings | {"method": "auto"}, enforce_eager=True)._engine
    limits = engine.runner.limits
    assert (limits.head_depth, limits.head_guesses) == (0 if method == "suffix" else 3, guesses)
    assert limits.max_depth == (3 if variant == "qwen3.5" else 11)
    assert engine.speculator.proposer.suggest("request", [1, 2, 3, 1, 2], 1).token_ids == [3]


@pytest.mark.parametrize(
    ("variant", "method", "platform"),
    [
        ("qwen3.5-moe", "mtp", "cpu"),
        ("qwen3", "eagle3", "asynchronous"),
        pytest.param("deepseek-v3", "mtp", "cpu", marks=FULL),
        pytest.param("deepseek-v3.2", "mtp", "cpu", marks=FULL),
        pytest.param("llama", "eagle", "reference", marks=FULL),
    ],
)
def test_guesses_and_the_drafts_after_them_are_those_of_transformers_layers(
    speculating, load, monkeypatch, variant, method, platform
):
    folder, head, settings = speculating(variant, method)
    prompts = random_prompts(30, 5, 21, 9)
    params = [SamplingParams(temperature=0, max_tokens=count, ignore_eos=True) for count in (24, 9, 16, 12)]
    expected = load(folder).generate(prompts, params)
    keys = ROOMY | {"platform": platform, "max_num_batched_tokens": 28, "num_gpu_blocks_override": 30}
    if platform == "reference":
        keys["compilation_config"] = {"cudagraph_capture_sizes": [6]}
    llm = load(folder, speculative_config=settings | {"method": "auto"}, **keys)
    drafts.script(llm, monkeypatch, prompts, expected, 0.7)
    drafts.choose_depths_at_random(llm, monkeypatch)
    guesses = drafts.guesses_of(llm, monkeypatch)
    llm.generate(prompts, params)
    assert len(guesses) > 8
    for token_ids, guess in guesses:
        probability, best = head.draft_logits(token_ids, [0])[0].softmax(0).max(0)
        assert guess.token_id == (best + head.d2t[best] if method == "eagle3" else best)
        assert guess.probability == pytest.approx(probability.item(), rel=1e-3)


def test_a_head_goes_on_from_the_first_draft_that_the_host_chose(speculating, load, monkeypatch):
    folder, head, settings = speculating("llama", "eagle")
    log = drafts.DraftLog(monkeypatch)
    llm = load(folder, speculative_config=settings | {"method": "auto", "adaptive_depth": False})
    entries = log.follow(llm, monkeypatch)
    llm.generate(random_prompts(14, 3), SamplingParams(temperature=0, max_tokens=8, ignore_eos=True))
    # A sequence has no guess in its first step with drafts.
    assert len(entries[2:]) > 8
    for token_ids, drafted, logits in entries[2:]:
        own = [drafted[0], *logits[:2].argmax(-1).tolist()]
        torch.testing.assert_close(logits[:2], head.draft_logits(token_ids, own)[1:], atol=1e-3, rtol=0)
    assert any(drafted[1:] == logits[:2].argmax(-1).tolist() for _, drafted, logits in entries[2:])


@pytest.mark.parametrize(
    ("variant", "method", "platform"),
    [
        ("llama", "eagle", "cpu"),
        ("gpt-oss", "suffix", "asynchronous"),
        ("qwen3.5", "mtp", "asynchronous"),
        pytest.param("deepseek-v3", "mtp", "asynchronous", marks=FULL),
        pytest.param("glm-5.2", "mtp", "cpu", marks=FULL),
        pytest.param("qwen3", "eagle3", "asynchronous", marks=FULL),
    ],
)
def test_no_bit_changes_whatever_depth_each_request_has(
    speculating, load, monkeypatch, variant, method, platform
):
    folder, _, settings = speculating(variant, method)
    prompts, params = workload()
    keys = ROOMY | {"num_gpu_blocks_override": 22}
    expected = load(folder, **keys).generate(prompts, params)
    llm = load(folder, speculative_config=settings | {"method": "auto"}, platform=platform, **keys)
    drafts.script(llm, monkeypatch, prompts, expected, 0.9)
    drafts.choose_depths_at_random(llm, monkeypatch)
    launched = drafts.launches_of(llm, monkeypatch)
    assert llm.generate(prompts, params) == expected
    assert any(depth and batch.chunks for batch, depth in launched)
    further = {depth for batch, depth in launched for each in batch.drafts if each.place}
    assert len(further) == 0 if variant == "qwen3.5" else len(further) > 1
    assert llm.stats.accepted_by_position[2] > 0


def test_one_request_goes_deeper_than_the_step(load, monkeypatch):
    prompts = random_prompts(5, 6, 7)
    params = SamplingParams(temperature=0, max_tokens=25, ignore_eos=True)
    expected = load().generate(prompts, params)
    llm = load(speculative_config={"method": "auto"}, max_num_seqs=16)
    drafts.script(llm, monkeypatch, prompts, expected, 1)
    policy = llm._engine.speculator._policy
    monkeypatch.setattr(policy, "choose", lambda *_: 1)
    monkeypatch.setattr(
        policy, "share_rows", lambda depth, room, all_: [5 * (len(all_) == 3), 0, 0][: len(all_)]
    )
    launched = drafts.launches_of(llm, monkeypatch)
    assert llm.generate(prompts, params) == expected
    # It takes two steps of twelve tokens, and the others twelve steps of two.
    assert [len(batch) for batch, _ in launched[1:]] == [8, 8] + [2] * 10
    assert llm.stats.replayed_steps - llm.stats.piecewise_steps == 12


def test_prompt_logprobs_are_the_same_beside_drafts(load, monkeypatch):
    first, second = random_prompts(4, 12)
    params = SamplingParams(temperature=0, max_tokens=60, ignore_eos=True)
    scored = SamplingParams(temperature=0, max_tokens=2, prompt_logprobs=2, logprobs=2)
    expected = load().generate([first, second], [params, scored])
    llm = load(speculative_config={"method": "auto"})
    drafts.script(llm, monkeypatch, [first, second], expected, 1)
    drafts.choose_depths_at_random(llm, monkeypatch, [1])
    monkeypatch.setattr(
        llm._engine.speculator._policy,
        "share_rows",
        lambda depth, room, forecasts: [int(each.num_known > 1) for each in forecasts],
    )
    launched = drafts.launches_of(llm, monkeypatch)
    streams = [llm.stream(first, params) for _ in range(2)]
    assert all(map(next, streams))
    assert llm.generate([second], scored) == expected[1:]
    assert any(depth and batch.chunks and batch.drafts[-1].place for batch, depth in launched)


@pytest.mark.parametrize(
    ("variant", "method", "seed"),
    [
        ("qwen3.5", "mtp", 0),
        ("llama", "eagle", 1),
        *(pytest.param("qwen3.5-moe", "suffix", seed, marks=FULL) for seed in (2, 3)),
        *(pytest.param("gpt-oss", "suffix", seed, marks=FULL) for seed in (4, 5)),
    ],
)
def test_random_traffic_runs_ahead_with_drafts(speculating, load, monkeypatch, variant, method, seed):
    folder, _, settings = speculating(variant, method)
    alone = load(folder, max_num_seqs=1, max_model_len=160)
    keys = {"num_gpu_blocks_override": 24, "max_model_len": 160, "max_num_batched_tokens": 40}
    llm = load(folder, platform="asynchronous", speculative_config=settings | {"method": "auto"}, **keys)
    answers = {}
    source = random.Random(seed)

    def suggest(sequence, token_ids, depth, salt, assumed):
        if sequence not in answers:
            prompt = token_ids[: sequence.prompt_len]
            unstopped = sequence.params.model_copy(update={"stop": ()})
            answers[sequence] = prompt + alone.generate([prompt], unstopped)[0].token_ids
        right = answers[sequence][len(token_ids) + len(assumed) :][:depth]
        return drafts.Suggestion([16] * len(right), [each * (source.random() < 0.9) for each in right])

    engine = llm._engine
    monkeypatch.setattr(engine.speculator.proposer, "suggest", suggest)
    drafts.choose_depths_at_random(llm, monkeypatch)
    accepted_ahead = []
    plan = Speculator.plan

    def note_and_plan(speculator, batches, *unappended):
        accepted_ahead.extend(len(own) - 1 for each in unappended for own in each.values())
        return plan(speculator, batches, *unappended)

    monkeypatch.setattr(Speculator, "plan", note_and_plan)
    served, _ = serve(engine, seed, requests=35)
    assert sum(accepted_ahead) > 50
    for prompt, params, output in served:
        (expected,) = alone.generate([prompt], params)
        assert output.token_ids == expected.token_ids[: len(output.token_ids)]
        assert (output.text, output.logprobs) == (
            expected.text,
            expected.logprobs,
        ) or not output.finish_reason
        # The blocks and the states that the answer has left behind are right too.
        longer = prompt + output.token_ids + [5]
        again = SamplingParams(temperature=0, max_tokens=1, logprobs=0)
        assert llm.generate([longer], again)[0].logprobs == alone.generate([longer], again)[0].logprobs


def constrained(temperature):
    keys = {"structured_outputs": {"json": SCHEMA}, "max_tokens": 60, "logprobs": 1}
    return [SamplingParams(temperature=temperature, seed=seed, **keys) for seed in range(4)]


@pytest.mark.parametrize("temperature", [0, 1])
def test_the_tokens_that_a_grammar_forces_are_drafts_that_are_always_right(load, monkeypatch, temperature):
    prompts = random_prompts(3, 4, 5, 6)
    expected = load().generate(prompts, constrained(temperature))
    drafts.ignore_the_matchers_time(monkeypatch)
    llm = load(speculative_config={"method": "ngram", "adaptive_depth": False})
    monkeypatch.setattr(llm._engine.speculator.proposer, "suggest", lambda *_: drafts.Suggestion())
    completions = llm.generate(prompts, constrained(temperature))
    assert completions == expected
    assert llm.stats.accepted_tokens == llm.stats.drafted_tokens > 4 * 4
    assert all(json.loads(each.text) for each in completions if each.finish_reason == "stop")


@pytest.mark.parametrize("most_masks", [32, 1])
def test_a_sampled_request_takes_drafts_under_a_grammar(load, monkeypatch, most_masks):
    monkeypatch.setattr("npu_runtime.engine.speculator.MOST_DRAFT_MASKS", most_masks)
    monkeypatch.setattr("npu_runtime.runner.seats.MOST_DRAFT_MASKS", most_masks)
    prompts = random_prompts(3, 4, 5, 6)
    expected = load().generate(prompts, constrained(1))
    llm = load(speculative_config={"method": "auto"}, max_num_seqs=16)
    drafts.script(llm, monkeypatch, prompts, expected, 0.95)
    drafts.choose_depths_at_random(llm, monkeypatch, [1, 2])
    assert llm.generate(prompts, constrained(1)) == expected
    tokens = sum(len(each.token_ids) for each in expected)
    assert llm.stats.accepted_tokens > tokens * (0.4 if most_masks > 1 else 0.05)
