"""Whatever is drafted, the output is that of plain decoding."""

from collections import Counter
from itertools import product

import pytest
import torch

from npu_runtime import SamplingParams
from npu_runtime.platforms.pytorch.operators import TorchOperators
from npu_runtime.speculation.proposer import Suggestion
from tests.support import drafts, oracle
from tests.support.checkpoints import CORE_VARIANTS, random_prompts

OPTIONS = [
    {"temperature": 0},
    {"temperature": 0, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
    {"seed": 1, "top_p": 0.9, "presence_penalty": 1},
    {"seed": 2, "top_k": 20, "min_tokens": 9, "stop_token_ids": list(range(0, 331, 4))},
    {"seed": 3, "stop": ["e", "o"]},
    {"temperature": 0, "max_tokens": None},
]
# Chunked prompts, prefix hits, preemption, and a request that ends at the length limit.
CROWDED = {
    "max_num_seqs": 4,
    "max_num_batched_tokens": 24,
    "max_model_len": 96,
    "num_gpu_blocks_override": 11,
}
WITH_HEADS = [
    ("deepseek-v3", "mtp"),
    ("qwen3.5", "mtp"),
    ("qwen3.5-moe", "mtp"),
    ("llama", "eagle"),
    ("qwen3", "eagle3"),
]
QUICK = [*WITH_HEADS, ("qwen3.5-moe", "suffix"), ("granite-moe", "ngram")]
QUICK += [("qwen3.5", "dflash"), ("qwen3-moe", "dspark"), ("llama", "draft_model")]
ARCHITECTURES = [
    "llama",
    "qwen2",
    "qwen3",
    "qwen3-moe",
    "granite-moe",
    "qwen3.5",
    "qwen3.5-moe",
    "deepseek-v3",
]
EVERY = [
    *product([*CORE_VARIANTS, "gpt-oss", "minimax-m2", "qwen3-next"], ["ngram"]),
    *product(ARCHITECTURES, ["suffix", "eagle", "eagle3"]),
    ("deepseek-v3.2", "mtp"),
    ("glm-5.2", "mtp"),
    ("kimi-k2.5", "eagle3"),
    *product(["deepseek-v3", "gpt-oss", "qwen3.5-moe"], ["dflash", "dspark", "draft_model"]),
]
CASES = [
    *((*case, False) for case in QUICK),
    *(pytest.param(*case, True, marks=pytest.mark.full) for case in QUICK),
    *(pytest.param(*case, False, marks=pytest.mark.full) for case in EVERY if case not in QUICK),
]


def workload():
    shared, *own = random_prompts(48, 1, 2, 9, 14, 5, 20, 3, 17)
    prompts = [shared[: (0, 48)[index % 2]] + tail for index, tail in enumerate(own)]
    keys = [{"max_tokens": 17 + 5 * index, **OPTIONS[index % len(OPTIONS)]} for index in range(len(prompts))]
    return prompts, [SamplingParams(logprobs=2, ignore_eos=True, **each) for each in keys]


@pytest.mark.parametrize(("variant", "method", "eager"), CASES)
def test_on_the_cpu_no_bit_changes(speculating, load, monkeypatch, variant, method, eager):
    folder, _, settings = speculating(variant, method)
    prompts, params = workload()
    expected = load(folder, **CROWDED).generate(prompts, params)
    keys = {**CROWDED, "enforce_eager": eager}

    adaptive = load(folder, speculative_config=settings | {"num_speculative_tokens": 5}, **keys)
    assert adaptive.generate(prompts, params) == expected

    drafts.let_scripts_overrule_heads(monkeypatch)
    fixed = settings | {"num_speculative_tokens": 3, "adaptive_depth": False}
    preemptions = 0
    for chance_right in (1, 0, 0.7):
        llm = load(folder, speculative_config=fixed, **keys)
        drafts.script(llm, monkeypatch, prompts, expected, chance_right)
        assert llm.generate(prompts, params) == expected
        stats = llm.stats
        share = stats.accepted_tokens / stats.drafted_tokens
        assert share == chance_right if chance_right in (0, 1) else 0.2 < share < 0.8
        assert (stats.replayed_steps == 0) == eager
        preemptions += stats.preemptions
    assert preemptions > 0


@pytest.mark.parametrize(
    ("variant", "method"),
    [
        ("qwen3.5-moe", "mtp"),
        ("deepseek-v3", "ngram"),
        pytest.param("glm-5.2", "mtp", marks=pytest.mark.full),
        *(pytest.param("llama", method, marks=pytest.mark.full) for method in ("suffix", "eagle", "eagle3")),
    ],
)
def test_on_the_reference_tokens_and_logits_agree(speculating, load, monkeypatch, variant, method):
    folder, _, settings = speculating(variant, method)
    prompts, params = workload()
    keys = {**CROWDED, "platform": "reference", "compilation_config": {"cudagraph_capture_sizes": [3]}}
    expected = load(folder, **CROWDED).generate(prompts, params)
    drafts.let_scripts_overrule_heads(monkeypatch)
    llm = load(
        folder, speculative_config=settings | {"num_speculative_tokens": 3, "adaptive_depth": False}, **keys
    )
    drafts.script(llm, monkeypatch, prompts, expected, 0.7)
    completions = llm.generate(prompts, params)
    assert [each.token_ids for each in completions] == [each.token_ids for each in expected]
    assert min(llm.stats.accepted_by_position) > 0
    oracle.check_greedy_completion(
        folder, "float32", oracle.TOLERANCES["float32"], prompts[0], completions[0]
    )


def test_the_depth_may_change_at_every_step(speculating, load, monkeypatch):
    """A shallow step follows a full acceptance, so the recurrent state is found in any slot of its ring."""
    folder, _, settings = speculating("qwen3.5", "mtp")
    prompts, params = workload()
    expected = load(folder, **CROWDED).generate(prompts, params)
    drafts.let_scripts_overrule_heads(monkeypatch)
    llm = load(folder, speculative_config=settings, **CROWDED)
    drafts.script(llm, monkeypatch, prompts, expected, 1)
    depths = iter([3, 0, 3, 1, 2, 0, 0] * 100)
    monkeypatch.setattr(llm._engine.speculator._policy, "choose", lambda *_: next(depths))
    assert llm.generate(prompts, params) == expected


def chi_square_of_second_tokens(load, folder, monkeypatch):
    """After the likeliest first token. The draft is the likeliest second, which a biased rule favours."""
    (prompt,), count = random_prompts(6), 2000
    first = oracle.logits(folder, "float32", prompt)[-1].argmax().item()
    logits = oracle.logits(folder, "float32", [*prompt, first])[-1]
    top = logits.topk(6)
    settings = {"method": "ngram", "num_speculative_tokens": 1, "adaptive_depth": False}
    keys = {"max_num_seqs": 200, "max_model_len": 16, "max_num_batched_tokens": 2000, "enforce_eager": True}
    llm = load(folder, platform="reference", speculative_config=settings, **keys)
    monkeypatch.setattr(
        llm._engine.speculator.proposer, "suggest", lambda *_: Suggestion([0], [top.indices[0].item()])
    )
    params = [SamplingParams(seed=seed, top_k=6, max_tokens=2, ignore_eos=True) for seed in range(count)]
    # In waves, since a step that is full of prompts has no room for drafts.
    waves = (llm.generate([prompt] * 200, params[start : start + 200]) for start in range(0, count, 200))
    completions = [each for wave in waves for each in wave]
    assert llm.stats.drafted_tokens == count
    seconds = Counter(each.token_ids[1] for each in completions if each.token_ids[0] == first)
    observed = torch.tensor([seconds[token] for token in top.indices.tolist()])
    expected = top.values.softmax(0) * seconds.total()
    return ((observed - expected).square() / expected).sum()


# Exceeded by chance once in a thousand, with five degrees of freedom.
CRITICAL = 20.5


def test_samples_follow_the_models_distribution(tiny, load, monkeypatch):
    assert chi_square_of_second_tokens(load, tiny(), monkeypatch) < CRITICAL


def test_that_fails_if_drafts_are_accepted_too_readily(tiny, load, monkeypatch):
    def accept_half_anyway(ops, token_ids, sampled, depth):
        sampled = sampled.clone()
        sampled[::4] = token_ids[1::4]
        return accept(ops, token_ids, sampled, depth)

    accept = TorchOperators.accept
    monkeypatch.setattr(TorchOperators, "accept", accept_half_anyway)
    assert chi_square_of_second_tokens(load, tiny(), monkeypatch) > CRITICAL
