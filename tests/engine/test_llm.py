"""The Python API, and through it the engine's handling of requests."""

import math
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from npu_runtime import InvalidRequestError, NpuError, SamplingParams
from tests.support.checkpoints import CONTEXT, EOS, VOCAB_SIZE, edit_tensors, random_prompts

PROMPT = "the quick fox"


def greedy(**params):
    return SamplingParams(**{"temperature": 0, "ignore_eos": True, **params})


@pytest.fixture(scope="module", params=["cpu", "reference"])
def llm(request, load):
    return load(platform=request.param)


def test_a_stream_joins_to_the_whole_answer(llm):
    params = SamplingParams(seed=3, max_tokens=60, logprobs=1, stop="never appears", ignore_eos=True)
    joined, *rest = llm.stream(PROMPT, params)
    for part in rest:
        assert joined.finish_reason is None
        joined.extend(part)
    assert [joined] == llm.generate(PROMPT, params)
    assert (joined.finish_reason, len(joined.token_ids)) == ("length", 60)


def test_stop_ids_end_an_answer_but_not_before_min_tokens(llm):
    first, second, *_ = llm.generate(PROMPT, greedy())[0].token_ids
    (stopped,) = llm.generate(PROMPT, greedy(stop_token_ids=[second]))
    assert (stopped.token_ids, stopped.finish_reason) == ([first, second], "stop")
    assert llm.generate(PROMPT, greedy(stop_token_ids=[second], min_tokens=1))[0].token_ids == [first, second]
    assert second not in llm.generate(PROMPT, greedy(stop_token_ids=[second], min_tokens=2))[0].token_ids[:2]


def test_the_end_of_sequence_token_stops_unless_ignored(load):
    llm, params = load(), {"temperature": 2, "seed": 0, "max_tokens": 600}
    prompts = random_prompts(*[2] * 8)
    endless = llm.generate(prompts, SamplingParams(**params, ignore_eos=True))
    ended = llm.generate(prompts, SamplingParams(**params))
    assert {completion.finish_reason for completion in endless} == {"length"}
    assert any(EOS in completion.token_ids[:-1] for completion in endless)
    for completion in ended:
        assert EOS not in completion.token_ids[:-1]
        assert (completion.token_ids[-1] == EOS) == (completion.finish_reason == "stop")


def test_the_context_limit_ends_an_answer(llm):
    (completion,) = llm.generate(random_prompts(CONTEXT - 3), greedy(max_tokens=None, presence_penalty=1))
    assert (len(completion.token_ids), completion.finish_reason) == (3, "length")


def test_penalties_count_the_right_tokens(llm):
    (prompt,) = random_prompts(30)
    (completion,) = llm.generate([prompt], greedy(max_tokens=40, repetition_penalty=1e6))
    assert len(set(completion.token_ids) - set(prompt)) == 40

    # Presence and frequency leave the prompt's tokens alone, so they cannot change the first token.
    (plain,) = llm.generate([prompt], greedy(max_tokens=40, logprobs=20))
    (penalised,) = llm.generate(
        [prompt], greedy(max_tokens=40, logprobs=20, presence_penalty=1, frequency_penalty=0.5)
    )
    assert penalised.token_ids != plain.token_ids
    for position, top in enumerate(penalised.logprobs):
        counts = Counter(penalised.token_ids[:position])
        best = max(top, key=lambda token: top[token].logprob - (token in counts) - 0.5 * counts[token])
        assert best == penalised.token_ids[position]


def test_logprobs_list_the_sampled_token_first(llm):
    (completion,) = llm.generate(PROMPT, SamplingParams(temperature=2, seed=0, logprobs=2, ignore_eos=True))
    sampled = [top[token_id] for token_id, top in zip(completion.token_ids, completion.logprobs, strict=True)]
    assert [next(iter(top)) for top in completion.logprobs] == completion.token_ids
    assert [len(top) for top in completion.logprobs] == [2 if entry.rank <= 2 else 3 for entry in sampled]
    assert completion.cumulative_logprob == pytest.approx(sum(entry.logprob for entry in sampled))


def test_seeds_and_positions_give_independent_draws_from_the_distribution(load):
    llm, draws = load(max_num_seqs=64, max_logprobs=-1), 3000
    params = [
        SamplingParams(seed=seed, max_tokens=2, top_k=2, logprobs=2, ignore_eos=True) for seed in range(draws)
    ]
    observed, expected = Counter(), {}
    for completion in llm.generate([PROMPT] * draws, params):
        observed[tuple(completion.token_ids)] += 1
        weights = [[math.exp(entry.logprob) for entry in top.values()] for top in completion.logprobs]
        expected[tuple(completion.token_ids)] = draws * math.prod(each[0] / sum(each) for each in weights)
    assert len(observed) == 4
    # Chi-squared with three degrees of freedom exceeds 16.3 once in a thousand times.
    assert sum((observed[pair] - count) ** 2 / count for pair, count in expected.items()) < 16.3


def test_the_engine_seed_repeats_requests_that_have_none(load):
    runs = [load(seed=seed).generate([PROMPT] * 2, SamplingParams(ignore_eos=True)) for seed in (1, 1, 2)]
    assert runs[0] == runs[1] != runs[2]
    assert runs[0][0] != runs[0][1]


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        (b"the", {}, "a text or a list of token ids"),
        (5, {}, "a text or a list of token ids"),
        (PROMPT, {"min_tokens": 1, "stop_token_ids": range(VOCAB_SIZE)}, "cannot be met"),
        ([5] * CONTEXT, {}, f"it has {CONTEXT} tokens"),
        ("x" * 10**6, {}, "it has 1000000 characters"),
        ("a\ud800", {}, "not valid UTF-8"),
        ([VOCAB_SIZE], {}, f"holds {VOCAB_SIZE}"),
        (PROMPT, {"stop_token_ids": [VOCAB_SIZE]}, "'stop_token_ids' holds"),
        (PROMPT, {"logprobs": 21}, "'max_logprobs' in model.json allows 20"),
    ],
    ids=range(11),
)
def test_a_bad_request_is_explained(llm, prompt, params, message):
    with pytest.raises(InvalidRequestError, match=message):
        llm.generate([PROMPT, prompt], SamplingParams(**params))


def test_token_ids_may_be_a_numpy_array(llm):
    assert llm.generate([np.array([5, 6])], greedy()) == llm.generate([[5, 6]], greedy())


def test_huge_numbers_mean_no_limit(llm):
    huge = SamplingParams(top_k=10**30, seed=-(10**30), max_tokens=10**30, min_tokens=10**29)
    assert len(llm.generate(random_prompts(CONTEXT - 2), huge)[0].token_ids) == 2


def test_a_dropped_stream_frees_its_seat(load):
    llm = load(max_num_seqs=1)
    next(llm.stream(PROMPT, greedy(max_tokens=500)))
    llm.generate(PROMPT, greedy(max_tokens=5))
    assert llm.stats.eager_steps + llm.stats.replayed_steps == 6


def test_threads_share_one_engine(load):
    llm, prompts = load(), random_prompts(*range(1, 13))
    with ThreadPoolExecutor(6) as threads:
        answers = list(threads.map(lambda prompt: llm.generate([prompt], greedy())[0], prompts))
    assert answers == llm.generate(prompts, greedy())


@pytest.mark.parametrize("platform", ["cpu", "reference"])
def test_logits_that_are_not_finite_fail_only_their_request(tiny, load, tmp_path, platform):
    folder = shutil.copytree(tiny(), tmp_path / "poisoned")
    edit_tensors(folder, lambda tensors: tensors["model.embed_tokens.weight"][EOS].fill_(math.nan))
    llm = load(folder, platform=platform, enable_prefix_caching=False)
    params = greedy(ignore_eos=False, min_tokens=16)
    (expected,) = llm.generate(PROMPT, params)
    neighbour = llm.stream(PROMPT, params)
    token_ids = next(neighbour).token_ids
    with pytest.raises(NpuError, match="not finite"):
        llm.generate([[EOS] * 40])
    assert token_ids + [token for part in neighbour for token in part.token_ids] == expected.token_ids
    # This one gets the blocks that the failed request filled with NaN.
    assert llm.generate([PROMPT] * 3, params)[2].token_ids == expected.token_ids


@pytest.mark.parametrize(("utilization", "most"), [(None, 0.25), (0.5, 0.5)])
def test_the_cache_is_sized_within_its_share_of_memory_and_starts_untouched(smollm, load, utilization, most):
    before = psutil.Process().memory_info().rss
    runner = load(
        smollm, max_num_seqs=256, gpu_memory_utilization=utilization, enforce_eager=True
    )._engine.runner
    cache_bytes = sum(cache.keys.nbytes + cache.values.nbytes for cache in runner.caches.layers)
    assert 0 < cache_bytes <= most * psutil.virtual_memory().total
    assert psutil.Process().memory_info().rss - before < 600e6
