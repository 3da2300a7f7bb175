"""Every architecture against transformers, through the whole engine."""

import itertools

import pytest
import torch

from npu_runtime import SamplingParams
from npu_runtime.platforms.cpu.library import best_instruction_set
from npu_runtime.runner.batch import Chunk, Sequence
from npu_runtime.step import Purpose
from tests.support import oracle
from tests.support.checkpoints import VARIANTS, random_prompts

PLATFORMS = ["cpu", "reference"]
DTYPES = list(oracle.TOLERANCES)
SMOLLM_TEXT = (
    "A lighthouse keeper wrote 3 letters in 1902: «Привет», 你好, and one about `for i in range(10)`. "
    "Nobody answered them, so she counted the ships instead. "
) * 7


def matrix():
    """All combinations. Those outside a selection that covers every pair of factors are marked `full`."""
    for (v, variant), (d, dtype), (p, platform) in itertools.product(
        *map(enumerate, (VARIANTS, DTYPES, PLATFORMS))
    ):
        yield pytest.param(variant, dtype, platform, marks=[pytest.mark.full] * ((v + d + p) % 2))


@pytest.mark.parametrize(("variant", "dtype", "platform"), list(matrix()))
def test_tiny_checkpoints_agree_with_transformers(tiny, load, variant, dtype, platform):
    llm = load(variant, platform=platform, dtype=dtype, max_num_batched_tokens=100, max_logprobs=-1)
    prompts = random_prompts(1, 37, 300)
    completions = llm.generate(
        prompts, SamplingParams(temperature=0, max_tokens=8, logprobs=-1, ignore_eos=True)
    )
    for prompt, completion in zip(prompts, completions, strict=True):
        oracle.check_greedy_completion(
            tiny(variant), dtype, oracle.tolerance(platform, dtype), prompt, completion
        )
    assert llm.stats.replayed_steps > 0


@pytest.mark.parametrize(
    ("platform", "dtype"),
    [
        ("cpu", "float32"),
        pytest.param("cpu", "bfloat16", marks=pytest.mark.full),
        pytest.param("cpu", "float16", marks=pytest.mark.full),
        pytest.param("reference", "float32", marks=pytest.mark.full),
    ],
)
def test_smollm_agrees_with_transformers_at_every_position(smollm, load, platform, dtype):
    llm = load(smollm, platform=platform, dtype=dtype, max_model_len=512, max_num_seqs=1)
    runner, share = llm._engine.runner, oracle.tolerance(platform, dtype)
    prompt = llm._engine.tokenizer.encode(SMOLLM_TEXT)
    sequence = Sequence(
        prompt, len(prompt), SamplingParams(), 0, frozenset(), block_tables=[list(range(1, 33))], seat=0
    )
    chunks = [Chunk(sequence, begin, end) for begin, end in itertools.pairwise([0, 1, 200, len(prompt)])]
    steps = (runner.describe([chunk], Purpose.SERVE) for chunk in chunks)
    hidden = [runner.model.forward(step.token_ids, step, runner.caches.layers).hidden for step in steps]
    expected = oracle.logits(smollm, dtype, prompt)
    error = (runner.model.logits(torch.cat(hidden)) - expected).abs().max() / expected.abs().max()
    print(f"{len(prompt)} positions, largest error {error:.1e} of the largest logit")
    assert error <= share

    (completion,) = llm.generate([prompt[:40]], SamplingParams(temperature=0, max_tokens=16, logprobs=20))
    oracle.check_greedy_completion(smollm, dtype, share, prompt[:40], completion)


@pytest.mark.parametrize("variant", ["qwen3.5-moe", "deepseek-v3"])
def test_bf16_products_have_the_tolerance_of_devices_and_ignore_the_batch(tiny, load, variant):
    keys = {"platform": "cpu", "dtype": "bfloat16", "max_logprobs": -1, "enable_prefix_caching": False}
    llm, prompts = load(variant, allow_bf16_products=True, **keys), random_prompts(1, 37, 300)
    params = SamplingParams(temperature=0, max_tokens=8, logprobs=-1, ignore_eos=True)
    completions = llm.generate(prompts, params)
    for prompt, completion in zip(prompts, completions, strict=True):
        assert llm.generate([prompt], params) == [completion]
        oracle.check_greedy_completion(
            tiny(variant), "bfloat16", oracle.TOLERANCES["bfloat16"], prompt, completion
        )
    has_effect = completions != load(variant, **keys).generate(prompts, params)
    assert has_effect == (best_instruction_set() == "zen4")


def test_the_comparison_can_fail(tiny, load):
    """These two checkpoints have the same weights, and differ only in their RoPE scaling."""
    (prompt,) = random_prompts(100)
    (completion,) = load("llama").generate([prompt], SamplingParams(temperature=0, logprobs=20))
    with pytest.raises(oracle.MismatchError):
        oracle.check_greedy_completion(
            tiny("llama-yarn"), "float32", oracle.TOLERANCES["bfloat16"], prompt, completion
        )
