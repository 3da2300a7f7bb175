"""PyTorch calls inside the graphs of the `cpu` platform."""

from dataclasses import replace

import pytest
import torch

from npu_runtime import EngineConfig, SamplingParams
from npu_runtime.platforms.capture_rules import CaptureError
from npu_runtime.platforms.cpu.library import Kernels
from npu_runtime.platforms.cpu.platform import CpuPlatform
from npu_runtime.platforms.operators import OPERATOR_NAMES, POOLING_OPERATOR_NAMES
from npu_runtime.runner.operator_sizes import TYPICAL_MODEL
from tests.support import checkpoints, oracle
from tests.support.checkpoints import random_prompts
from tests.support.steps import attention_step

FULL = pytest.mark.full
GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
SCORED = GREEDY.model_copy(update={"logprobs": 3})
RANDOM = SCORED.model_copy(update={"temperature": 0.8, "top_k": 9, "top_p": 0.9, "seed": 1})
ONE_GRAPH = {"cudagraph_capture_sizes": [1]}


@pytest.fixture
def platform():
    model = replace(TYPICAL_MODEL, dtype=torch.float32)
    return CpuPlatform(EngineConfig(model="unused", platform="cpu"), model)


@pytest.fixture
def step():
    return attention_step([1, 1], [1, 1], [[0], [0]], 16)


@pytest.mark.parametrize("name", [name for name in OPERATOR_NAMES if name not in POOLING_OPERATOR_NAMES])
def test_any_operator_can_fall_back_in_a_graph_that_equals_eager(tiny, load, name):
    variant = checkpoints.VARIANT_WITH.get(name, "qwen2")
    keys = {"dtype": "float16", "fallback_operators": name.upper()}
    graphed = load(variant, compilation_config=ONE_GRAPH, **keys)
    eager = load(variant, enforce_eager=True, **keys)
    assert name not in graphed._engine.runner.platform.ops.calls
    (prompt,) = random_prompts(20)
    for params in (GREEDY, RANDOM, SCORED):
        (replayed,) = graphed.generate([prompt], params)
        (expected,) = eager.generate([prompt], params)
        assert replayed.token_ids == expected.token_ids
        if params.logprobs:
            # PyTorch's attention sums over a longer row in a graph, and so in another order.
            assert replayed.cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=1e-4)
    assert graphed.stats.replayed_steps >= 9
    oracle.check_greedy_completion(tiny(variant), "float16", oracle.CPU_16_BIT_TOLERANCE, prompt, replayed)


@pytest.mark.parametrize("variant", ["qwen3.5-moe", pytest.param("deepseek-v3", marks=FULL)])
def test_all_operators_can_fall_back_at_once_in_a_padded_graph(tiny, load, variant):
    sizes = {"cudagraph_capture_sizes": [4]}
    llm = load(variant, fallback_operators=OPERATOR_NAMES, compilation_config=sizes)
    prompts = random_prompts(20, 3, 9)
    for prompt, completion in zip(prompts, llm.generate(prompts, SCORED), strict=True):
        oracle.check_greedy_completion(
            tiny(variant), "float32", oracle.TOLERANCES["float32"], prompt, completion
        )
    assert llm.stats.replayed_steps >= 3


@pytest.mark.parametrize(("name", "replays"), [("rotary", True), ("paged_attention", False)])
def test_by_default_only_a_fallback_for_attention_decodes_eagerly(load, name, replays):
    llm = load(fallback_operators=[name])
    llm.generate(random_prompts(5), GREEDY)
    assert (llm.stats.replayed_steps > 0) == replays


@pytest.mark.parametrize("variant", ["qwen3.5-moe", "deepseek-v3", "minimax-m2", "glm-5.2", "gpt-oss"])
def test_without_fallbacks_no_graph_holds_a_torch_call(load, monkeypatch, variant):
    host_calls = []
    monkeypatch.setattr(Kernels, "launch_on_host", lambda _, call: host_calls.append(call))
    llm = load(
        variant,
        speculative_config={"method": "ngram", "num_speculative_tokens": 2},
        # A piecewise graph calls its attention on the host.
        compilation_config={"cudagraph_mode": "FULL_DECODE_ONLY"},
    )
    llm.generate(random_prompts(5), GREEDY)
    assert llm.stats.replayed_steps > 0
    assert host_calls == []


@pytest.mark.parametrize("inference_mode", [False, True])
def test_kernels_and_torch_calls_feed_each_other_through_reused_buffers(platform, step, inference_mode):
    ops = platform.ops
    table = torch.arange(24.0).view(6, 4)

    def forward(step):
        x = ops.select_rows(table, step.token_ids + 1)
        for _ in range(10):
            # A kernel's indices, a copy that looks like a view, two results, and a change in place.
            best = ops.likeliest(x, None)
            x = x.T.reshape(2, 4) + table.index_select(0, best)
            x = ops.add(x, x.sort(descending=True).values.flip(0)).mul_(0.5)
        return x

    with torch.inference_mode(inference_mode):
        replay = platform.capture(forward, step)
        assert platform._kernels.activations.num_bytes < 10 * table[:2].nbytes
        for token_ids in ([3, 1], [0, 4]):
            step.token_ids.copy_(torch.tensor(token_ids))
            replayed = replay(step).clone()
            assert torch.equal(replayed, forward(step))


def test_a_write_happens_at_each_replay_and_not_during_capture(platform, step):
    counts = torch.zeros(3)
    replay = platform.capture(lambda step: counts.index_add_(0, step.token_ids + 1, torch.ones(2)), step)
    assert counts.tolist() == [0, 0, 0]
    step.token_ids.copy_(torch.tensor([0, 1]))
    replay(step)
    replay(step)
    assert counts.tolist() == [0, 2, 2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: (x + 1).sum().item(), "reads a value on the host"),
        (lambda x: (x + 1).nonzero(), "reads a value on the host"),
        (lambda x: torch.add(x, 1, out=torch.empty_like(x)), "use the form that returns its result"),
    ],
)
def test_after_a_refused_capture_the_kernels_still_run(platform, step, call, message):
    with pytest.raises(CaptureError, match=message):
        platform.capture(lambda step: call(step.positions), step)
    assert platform.ops.select_rows(torch.ones(1, 1), step.token_ids).tolist() == [[1], [1]]


def test_the_profile_covers_what_graphs_add_to_the_pool(load, monkeypatch):
    measured = []
    measure = CpuPlatform.measure

    def noting(platform, *steps):
        memory = measure(platform, *steps)
        measured.append(memory.largest - platform._kernels.scratch_bytes(platform.ops.most_in_features))
        return memory

    monkeypatch.setattr(CpuPlatform, "measure", noting)
    keys = {"max_num_seqs": 32, "max_num_batched_tokens": 32}
    llm = load("qwen3.5-moe", fallback_operators=["gated_delta_rule"], **keys)
    assert llm._engine.runner.platform._kernels.activations.num_bytes <= measured[0]
