"""On the cpu platform, nothing but a request's own prompt and parameters changes a bit of its output."""

import pytest

from npu_runtime import SamplingParams
from tests.support.checkpoints import random_prompts

ALONE = {
    "max_num_seqs": 1,
    "enforce_eager": True,
    "enable_prefix_caching": False,
    "max_num_batched_tokens": 2048,
}
OPTIONS = [
    {"temperature": 0},
    {"temperature": 0, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
    {"seed": 1, "top_p": 0.9, "presence_penalty": 1},
    {"seed": 2, "top_k": 20, "min_tokens": 10, "stop_token_ids": list(range(40))},
]
# Settings, and the counter which proves that the run took the path in question.
CONDITIONS = {
    "graphs": (ALONE | {"enforce_eager": False}, "replayed_steps"),
    "eager batches": (ALONE | {"max_num_seqs": 19}, "eager_steps"),
    "padded graph batches": ({"max_num_seqs": 19}, "replayed_steps"),
    "small chunks": ({"max_num_seqs": 5, "max_num_batched_tokens": 7}, "piecewise_steps"),
    "prefix hits": ({"max_num_seqs": 3, "block_size": 32}, "prefix_hit_tokens"),
    "preemption": ({"num_gpu_blocks_override": 21, "enable_prefix_caching": False}, "preemptions"),
    "preemption with prefix hits": ({"num_gpu_blocks_override": 21}, "preemptions"),
}


def workload():
    shared, *own = random_prompts(280, *range(1, 37, 2))
    prompts = [shared[: (0, 0, 48, 280)[index % 7 % 4]] + tail for index, tail in enumerate(own)] + [
        shared[:64]
    ]
    params = [
        SamplingParams(
            max_tokens=20 + index * 7 % 30, logprobs=3, ignore_eos=True, **OPTIONS[index % len(OPTIONS)]
        )
        for index in range(len(prompts))
    ]
    return prompts, params


@pytest.fixture(
    scope="module",
    params=[
        ("llama", "bfloat16"),
        ("qwen3", "float32"),
        ("qwen3.5-moe", "float16"),
        ("deepseek-v3", "bfloat16"),
    ],
    ids="-".join,
)
def run(request, load):
    def run(settings):
        llm = load(
            request.param[0], platform="cpu", dtype=request.param[1], **{"max_model_len": 336, **settings}
        )
        return llm.generate(*workload()), llm.stats

    return run


@pytest.fixture(scope="module")
def alone(run):
    completions, stats = run(ALONE)
    assert stats.replayed_steps == stats.preemptions == stats.prefix_hit_tokens == 0
    return completions


@pytest.mark.parametrize("condition", CONDITIONS)
def test_tokens_and_logprobs_are_bit_exact(run, alone, condition):
    settings, counter = CONDITIONS[condition]
    completions, stats = run(settings)
    assert getattr(stats, counter) > 0
    assert completions == alone


@pytest.mark.full
def test_smollm_is_bit_exact_under_every_condition_at_once(smollm, load):
    preamble = "You answer questions about the natural world, briefly and without any jargon at all. " * 2
    prompts = [
        f"{preamble}Why {topic}?" for topic in ("is the sky blue", "do cats purr", "does ice float", "so")
    ]
    params = SamplingParams(temperature=0, max_tokens=30, logprobs=2, ignore_eos=True)
    crowded = load(smollm, platform="cpu", max_num_batched_tokens=24, num_gpu_blocks_override=7)
    assert crowded.generate(prompts, params) == load(smollm, platform="cpu", **ALONE).generate(
        prompts, params
    )
    assert min(crowded.stats.preemptions, crowded.stats.prefix_hit_tokens, crowded.stats.replayed_steps) > 0
