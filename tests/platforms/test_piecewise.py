"""Steps that replay in pieces around attention, on the platforms other than Ascend."""

import io

import pytest

from npu_runtime import EngineConfig, SamplingParams
from npu_runtime.diagnostics.selftest import Selftest
from npu_runtime.platforms.accelerator import piecewise_graph
from npu_runtime.platforms.accelerator.platform import AcceleratorPlatform
from npu_runtime.platforms.registry import create_traits
from npu_runtime.runner.operator_sizes import TYPICAL_MODEL
from tests.emulator import hazards, piecewise, scenarios
from tests.platforms.test_cuda import needs_gpu
from tests.support import checkpoints, heads
from tests.support.checkpoints import random_prompts

pytestmark = pytest.mark.usefixtures("gpu")

FULL = pytest.mark.full
SETTINGS = scenarios.CROWDED | piecewise.IN_PIECES
GREEDY = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=3)


@pytest.mark.parametrize(
    ("platform", "variant"),
    [
        ("reference", "qwen3.5-moe"),
        ("emulated_cuda", "deepseek-v3"),
        pytest.param("reference", "deepseek-v3", marks=FULL),
        pytest.param("emulated_cuda", "qwen3.5-moe", marks=FULL),
        pytest.param("emulated_cuda", "glm-5.2", marks=FULL),
        pytest.param("cuda", "deepseek-v3", marks=needs_gpu),
        pytest.param("cuda", "glm-5.2", marks=needs_gpu),
        pytest.param("cuda", "qwen3.5-moe", marks=needs_gpu),
    ],
)
def test_mixed_steps_agree_with_transformers(tiny, load, platform, variant):
    piecewise.check_mixed_steps(load(variant, platform=platform, **SETTINGS), tiny(variant))


@pytest.mark.parametrize("platform", ["reference", "emulated_cuda", pytest.param("cuda", marks=needs_gpu)])
def test_padding_writes_no_cache_and_no_state(tiny, load, platform):
    llm = load("qwen3.5", platform=platform, enable_prefix_caching=False, **SETTINGS)
    piecewise.check_padding_writes_nothing(llm, tiny("qwen3.5"))


def test_a_failed_request_leaves_no_nan_in_the_padding(tiny, load, tmp_path):
    llm = hazards.load_poisoned(load, tiny(), tmp_path / "model", platform="emulated_cuda", **SETTINGS)
    hazards.check_failures_stay_alone(llm)
    assert llm.stats.eager_steps == 0


@pytest.mark.parametrize(
    ("platform", "variant", "layers", "method"),
    [("reference", "qwen3", 4, "eagle3"), pytest.param("emulated_cuda", "qwen3.5-moe", 3, "mtp", marks=FULL)],
)
def test_a_head_observes_and_drafts_beside_the_pieces(
    load, tmp_path, monkeypatch, platform, variant, layers, method
):
    folder = tmp_path / "model"
    source = checkpoints.write(tmp_path / "source", variant, num_hidden_layers=layers)
    _, settings = heads.add_head(source, folder, method)

    def load_with_head(**keys):
        return load(folder, platform=platform, **SETTINGS | keys)

    llm = scenarios.check_speculation(load_with_head, folder, settings, monkeypatch)
    assert llm.stats.eager_steps == 0


def test_every_sampling_option_works_after_the_pieces(load):
    llm = load(compilation_config={"cudagraph_mode": "PIECEWISE"})
    scenarios.check_sampling_options(llm)
    assert llm.stats.eager_steps == 0


@pytest.mark.parametrize("fallbacks", [[], ["swiglu", "rotary", "gated_delta_rule"]])
def test_cpu_pieces_are_bit_exact_even_with_padding(load, fallbacks):
    keys = {"fallback_operators": fallbacks, "enable_prefix_caching": False}
    # With fallbacks, only this mode captures pieces.
    mode = {"compilation_config": {"cudagraph_mode": "PIECEWISE"}} if fallbacks else {}
    llm = load("qwen3.5-moe", **keys, **mode)
    eager = load("qwen3.5-moe", enforce_eager=True, **keys)
    prompts = random_prompts(9, 20, 2)
    expected = eager.generate(prompts, GREEDY)
    # The first call captures the graph, and the second finds it.
    assert llm.generate(prompts, GREEDY) == expected
    assert llm.generate(prompts, GREEDY) == expected
    if not fallbacks:
        # A replica in lockstep pads to the tokens of its busiest peer.
        del llm._engine.runner.piecewise_graphs[:-1]
        assert llm.generate(prompts, GREEDY) == expected
    assert llm.stats.eager_steps == 0


@pytest.mark.parametrize(
    ("mode", "eager_whole_and_piecewise"),
    [
        (None, (0, 2, 1)),
        ("full_and_piecewise", (0, 2, 1)),
        ("FULL", (0, 2, 1)),
        ("FULL_DECODE_ONLY", (1, 2, 0)),
        ("PIECEWISE", (0, 0, 3)),
        ("NONE", (3, 0, 0)),
    ],
)
def test_the_mode_decides_what_is_replayed(load, mode, eager_whole_and_piecewise):
    llm = load(compilation_config={"cudagraph_mode": mode} if mode else {})
    llm.generate(random_prompts(9), GREEDY)
    stats = llm.stats
    whole = stats.replayed_steps - stats.piecewise_steps
    assert (stats.eager_steps, whole, stats.piecewise_steps) == eager_whole_and_piecewise


@pytest.mark.parametrize(
    ("platform", "listed", "max_tokens", "sizes"),
    [
        ("cuda", [], 2048, [32, 64, 128, 192, 256, 320, 384]),
        ("cuda", [], 100, [32, 64, 100]),
        ("cuda", [4, 512, 4096], 2048, [4, 512, 2048]),
        ("cpu", [], 512, list(range(1, 65))),
        ("cpu", [1, 8], 512, list(range(1, 9))),
    ],
)
def test_sizes(platform, listed, max_tokens, sizes):
    config = EngineConfig(
        model="unused", platform=platform, compilation_config={"cudagraph_capture_sizes": listed}
    )
    assert create_traits(config, TYPICAL_MODEL).plan_piecewise_sizes(max_tokens, whole_graphs=4) == sizes


def test_the_profile_run_counts_the_memory_of_the_pieces(load, monkeypatch):
    measured = []
    cache_budget = AcceleratorPlatform.cache_budget

    def note_step_memory(platform, step):
        measured.append(step.decode)
        return cache_budget(platform, step)

    monkeypatch.setattr(AcceleratorPlatform, "cache_budget", note_step_memory)
    for mode in ("FULL_DECODE_ONLY", "FULL_AND_PIECEWISE"):
        graphs = {"cudagraph_mode": mode}
        llm = load(platform="emulated_cuda", max_num_seqs=1, max_model_len=16, compilation_config=graphs)
    runner = llm._engine.runner
    # Each size keeps its hidden states, and at least as much again to hand over to attention.
    kept_bytes = sum(2 * graph.size * runner.model.spec.hidden_size * 4 for graph in runner.piecewise_graphs)
    assert measured[0] < kept_bytes <= measured[1]


def test_selftest_notices_pieces_that_read_stale_inputs(tiny, monkeypatch):
    def run_selftest():
        settings = scenarios.CROWDED | {"compilation_config": {"cudagraph_capture_sizes": [24]}}
        selftest = Selftest(
            EngineConfig(model=tiny(), platform="emulated_cuda", **settings), io.StringIO(), io.StringIO()
        )
        selftest.run()
        return selftest.failed

    def attend_to_zeros(work, step, inputs):
        return work(step, [each[: step.host_query_ends[-1]] * 0 for each in inputs])

    monkeypatch.setattr(piecewise_graph, "run_on_real_tokens", attend_to_zeros)
    assert run_selftest() == ["graph against eager"]
