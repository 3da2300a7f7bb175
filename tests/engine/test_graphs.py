import gc
import sys
from dataclasses import replace

import pytest
import torch

from npu_runtime import EngineConfig, SamplingParams
from npu_runtime.platforms.capture_rules import CaptureError, OperatorInterceptor
from npu_runtime.platforms.cpu.graph import NativeGraph
from npu_runtime.platforms.cpu.library import Kernels
from npu_runtime.platforms.host import peak_tensor_bytes
from npu_runtime.platforms.registry import create_platform
from npu_runtime.platforms.traits import spaced_sizes
from npu_runtime.runner.operator_sizes import TYPICAL_MODEL
from npu_runtime.step import Purpose
from tests.support import oracle
from tests.support.checkpoints import random_prompts
from tests.support.steps import attention_step

GREEDY = SamplingParams(temperature=0, max_tokens=10, ignore_eos=True, logprobs=4)


@pytest.fixture(params=["cpu", "reference"])
def platform(request):
    return create_platform(
        EngineConfig(model="unused", platform=request.param), replace(TYPICAL_MODEL, dtype=torch.float32)
    )


@pytest.fixture
def step():
    return attention_step([1, 1], [1, 1], [[0], [0]], 16)


@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_each_decode_step_is_one_replay_that_equals_eager(load, name):
    prompts = random_prompts(5, 20, 33, 2)
    graphed = load(platform=name, compilation_config={"cudagraph_mode": "FULL_DECODE_ONLY"})
    eager = load(platform=name, enforce_eager=True)
    replayed, expected = graphed.generate(prompts, GREEDY), eager.generate(prompts, GREEDY)
    assert (graphed.stats.eager_steps, graphed.stats.replayed_steps) == (1, 9)
    assert (eager.stats.eager_steps, eager.stats.replayed_steps) == (10, 0)
    for ours, theirs in zip(replayed, expected, strict=True):
        assert ours.token_ids == theirs.token_ids
        assert ours.cumulative_logprob == pytest.approx(theirs.cumulative_logprob, abs=1e-4)


def test_a_batch_above_the_largest_graph_runs_in_pieces_until_it_shrinks(tiny, load):
    llm, prompts = load(platform="reference", max_num_seqs=12), random_prompts(*[6] * 10)
    params = [GREEDY.model_copy(update={"max_tokens": 3 + index}) for index in range(10)]
    for prompt, completion in zip(prompts, llm.generate(prompts, params), strict=True):
        oracle.check_greedy_completion(tiny(), "float32", oracle.TOLERANCES["float32"], prompt, completion)
    assert (llm.stats.eager_steps, llm.stats.piecewise_steps, llm.stats.replayed_steps) == (1, 3, 11)


def test_a_cpu_decode_step_runs_no_model_code_and_no_torch_arithmetic(load):
    stream = load(platform="cpu").stream("the fox", GREEDY)
    # The prefill, and the step that captures the graph.
    next(stream)
    next(stream)
    functions, operators = [], []

    def note(operator, args, kwargs):
        operators.append(operator)
        return operator(*args, **kwargs)

    with OperatorInterceptor(note):
        sys.setprofile(lambda frame, event, _: event == "call" and functions.append(frame.f_code))
        next(stream)
        sys.setprofile(None)
    assert all(operator.is_view for operator in operators)
    assert [code.co_name for code in functions if "/platforms/cpu/" in code.co_filename] == [
        "__call__",
        "__call__",
        "run",
    ]
    assert not [code for code in functions if "npu_runtime/models/" in code.co_filename]


def test_a_replay_reads_the_captured_addresses_and_keeps_them_alive(platform, step):
    tables = [torch.arange(8.0).view(4, 2)]
    replay = platform.capture(lambda step: platform.ops.select_rows(tables[0], step.token_ids), step)
    tables[0] = torch.zeros(4, 2)
    gc.collect()
    overwriters = [torch.full((4, 2), -1.0) for _ in range(50)]
    step.token_ids.copy_(torch.tensor([3, 1]))
    assert replay(step).tolist() == [[6, 7], [2, 3]]
    assert all((tensor == -1).all() for tensor in overwriters)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x[0].item(),
        lambda x: bool(x[0]),
        lambda x: x.tolist(),
        lambda x: x.numpy(),
        lambda x: x[x > 0],
    ],
    ids=["item", "bool", "tolist", "numpy", "mask"],
)
def test_capture_refuses_a_read_on_the_host(platform, step, read):
    with pytest.raises(CaptureError):
        platform.capture(lambda step: read(step.context_lens), step)


def test_graph_sizes_cover_every_batch_with_little_padding():
    assert spaced_sizes(11, per_doubling=1) == [1, 2, 4, 8, 11]
    sizes = spaced_sizes(300, per_doubling=8)
    assert all(min(size for size in sizes if size >= batch) <= batch * 1.125 for batch in range(1, 301))


def test_the_reference_profile_measures_the_peak_and_not_the_sum():
    def chain():
        x = torch.zeros(1000)
        for _ in range(5):
            x = (x + 1).view(-1)

    assert peak_tensor_bytes(chain) == 2 * 4000


def test_a_cpu_captures_a_smaller_graph_once_and_only_when_a_step_needs_it(load, monkeypatch):
    captured_sizes = []
    capture = NativeGraph.__init__

    def note_and_capture(graph, kernels, forward, step):
        if step.purpose is Purpose.CAPTURE:
            captured_sizes.append(len(step.token_ids))
        capture(graph, kernels, forward, step)

    monkeypatch.setattr(NativeGraph, "__init__", note_and_capture)
    llm = load(compilation_config={"cudagraph_mode": "FULL_DECODE_ONLY"})
    assert captured_sizes == [8]
    llm.generate(random_prompts(5, 6, 7), GREEDY)
    assert captured_sizes == [8, 3]


@pytest.mark.parametrize("name", ["llama", "qwen3.5-moe"])
def test_a_long_cpu_prefill_is_one_native_call_that_equals_eager(load, name, monkeypatch):
    prompts = random_prompts(70, 31)
    params = GREEDY.model_copy(update={"max_tokens": 1})
    # Without kept states, a recurrent model's prefill is not cut.
    llm = load(name, enable_prefix_caching=False)
    expected = load(name, enforce_eager=True).generate(prompts, params)
    native_calls = []
    run = Kernels.run
    monkeypatch.setattr(Kernels, "run", lambda kernels, code: native_calls.append(run(kernels, code)))
    assert [each.logprobs for each in llm.generate(prompts, params)] == [each.logprobs for each in expected]
    assert len(native_calls) == 1
