"""Every architecture against transformers, through the whole engine."""

import itertools

import pytest
import torch
from transformers import AutoModelForCausalLM

from npu_runtime import SamplingParams
from npu_runtime.errors import ConfigError
from npu_runtime.platforms.cpu.library import BFLOAT16_BUILDS, best_instruction_set
from npu_runtime.runner.batch import Chunk, Sequence
from npu_runtime.step import Purpose
from tests.support import oracle
from tests.support.checkpoints import CORE_VARIANTS, VARIANTS, random_prompts

PLATFORMS = ["cpu", "reference"]
ONE_SEQUENCE = {"max_model_len": 512, "max_num_seqs": 1}
DTYPES = list(oracle.TOLERANCES)
SMOLLM_TEXT = (
    "A lighthouse keeper wrote 3 letters in 1902: «Привет», 你好, and one about `for i in range(10)`. "
    "Nobody answered them, so she counted the ships instead. "
) * 7


def matrix():
    """A core variant runs in all combinations, and another in a half that covers every pair of factors."""
    for (v, variant), (d, dtype), (p, platform) in itertools.product(
        *map(enumerate, (VARIANTS, DTYPES, PLATFORMS))
    ):
        is_core = variant in CORE_VARIANTS
        is_in_half = (v + d + p) % 2 == 0
        if is_core or is_in_half:
            is_default = is_in_half and (is_core or dtype == "float32")
            yield pytest.param(variant, dtype, platform, marks=[] if is_default else [pytest.mark.full])


@pytest.mark.parametrize(("variant", "dtype", "platform"), list(matrix()))
def test_tiny_checkpoints_agree_with_transformers(tiny, load, variant, dtype, platform):
    keys = {"max_num_batched_tokens": 100, "max_logprobs": -1, "allow_bf16_products": False}
    llm = load(variant, platform=platform, dtype=dtype, **keys)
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
    llm = load(smollm, platform=platform, dtype=dtype, allow_bf16_products=False, **ONE_SEQUENCE)
    share = oracle.tolerance(platform, dtype)
    prompt = llm._engine.tokenizer.encode(SMOLLM_TEXT)
    expected = oracle.logits(smollm, dtype, prompt)
    error = (logits_at_every_position(llm, prompt) - expected).abs().max() / expected.abs().max()
    print(f"{len(prompt)} positions, largest error {error:.1e} of the largest logit")
    assert error <= share

    (completion,) = llm.generate([prompt[:40]], SamplingParams(temperature=0, max_tokens=16, logprobs=20))
    oracle.check_greedy_completion(smollm, dtype, share, prompt[:40], completion)


@pytest.mark.full
def test_the_default_arithmetic_errs_no_more_than_transformers_in_bfloat16(smollm, load):
    llm = load(smollm, **ONE_SEQUENCE)
    prompt = llm._engine.tokenizer.encode(SMOLLM_TEXT)
    exact = oracle.logits(smollm, "bfloat16", prompt)
    with torch.no_grad():
        theirs = AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.bfloat16)(torch.tensor([prompt]))
    our_errors = (logits_at_every_position(llm, prompt) - exact).abs()
    their_errors = (theirs.logits[0] - exact).abs()
    assert our_errors.max() <= their_errors.max()
    assert our_errors.mean() <= their_errors.mean()


def logits_at_every_position(llm, prompt):
    runner = llm._engine.runner
    sequence = Sequence(
        prompt, len(prompt), SamplingParams(), 0, frozenset(), block_tables=[list(range(1, 33))], seat=0
    )
    chunks = [Chunk(sequence, begin, end) for begin, end in itertools.pairwise([0, 1, 200, len(prompt)])]
    steps = (runner.describe([chunk], Purpose.SERVE) for chunk in chunks)
    hidden = [runner.model.forward(step.token_ids, step, runner.caches.layers).hidden for step in steps]
    return runner.model.logits(torch.cat(hidden))


@pytest.mark.parametrize("variant", ["qwen3.5-moe", "deepseek-v3"])
def test_bf16_products_have_the_tolerance_of_devices_and_ignore_the_batch(tiny, load, variant):
    keys = {"platform": "cpu", "dtype": "bfloat16", "max_logprobs": -1, "enable_prefix_caching": False}
    llm, prompts = load(variant, **keys), random_prompts(1, 37, 300)
    params = SamplingParams(temperature=0, max_tokens=8, logprobs=-1, ignore_eos=True)
    completions = llm.generate(prompts, params)
    for prompt, completion in zip(prompts, completions, strict=True):
        assert llm.generate([prompt], params) == [completion]
        oracle.check_greedy_completion(
            tiny(variant), "bfloat16", oracle.TOLERANCES["bfloat16"], prompt, completion
        )
    has_effect = completions != load(variant, allow_bf16_products=False, **keys).generate(prompts, params)
    assert has_effect == (best_instruction_set() in BFLOAT16_BUILDS)


def test_a_variable_chooses_the_build_of_the_kernels(load, monkeypatch):
    monkeypatch.setenv("TRITON_NPU_CPU_KERNELS", "Portable")
    assert "(portable," in load()._engine.runner.platform.describe()
    monkeypatch.setenv("TRITON_NPU_CPU_KERNELS", "sse2")
    with pytest.raises(ConfigError, match=r"TRITON_NPU_CPU_KERNELS is 'sse2', but .* portable"):
        load()


def test_the_comparison_can_fail(tiny, load):
    """These two checkpoints have the same weights, and differ only in their RoPE scaling."""
    (prompt,) = random_prompts(100)
    (completion,) = load("llama").generate([prompt], SamplingParams(temperature=0, logprobs=20))
    with pytest.raises(oracle.MismatchError):
        oracle.check_greedy_completion(
            tiny("llama-yarn"), "float32", oracle.TOLERANCES["bfloat16"], prompt, completion
        )
