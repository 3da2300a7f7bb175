"""The CUDA platform on emulated memory, and on a real GPU where there is one."""

import io
from functools import partial

import pytest
import torch

from npu_runtime import ConfigError, EngineConfig, SamplingParams
from npu_runtime.diagnostics.selftest import Selftest
from npu_runtime.platforms.cuda.platform import CudaDevice, CudaPlatform
from tests.emulator import scenarios
from tests.emulator.runtime import EmulatedDevice
from tests.support import checkpoints, heads, int4, oracle, pooling, prompt_logprobs, quantised

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
ON_BOTH = pytest.mark.parametrize("platform", ["emulated_cuda", pytest.param("cuda", marks=needs_gpu)])


class EmulatedGpu(EmulatedDevice, CudaDevice):
    runs_kernels = False


@pytest.fixture(autouse=True)
def memory(gpu):
    return gpu.runtime.memory


@ON_BOTH
@pytest.mark.parametrize(
    ("variant", "dtype", "eager"),
    [
        ("llama", "float32", False),
        ("qwen3", "bfloat16", False),
        ("qwen2", "float16", True),
        ("qwen3.5-moe", "float16", False),
        ("deepseek-v3", "float32", False),
    ],
)
def test_a_crowded_batch_agrees_with_transformers(tiny, load, platform, variant, dtype, eager):
    llm = load(
        variant,
        platform=platform,
        dtype=dtype,
        enforce_eager=eager,
        **scenarios.CROWDED,
        **scenarios.TWO_SIZES,
    )
    scenarios.check_crowded_batch(llm, tiny(variant))
    assert (llm.stats.replayed_steps == 0) == eager


@needs_gpu
@pytest.mark.full
@pytest.mark.parametrize("variant", checkpoints.VARIANTS)
def test_every_family_agrees_with_transformers_on_a_gpu(tiny, load, variant):
    llm = load(variant, platform="cuda", dtype="float32", **scenarios.CROWDED, **scenarios.TWO_SIZES)
    prompts = checkpoints.random_prompts(300, 124, 7, 1)
    params = SamplingParams(temperature=0, max_tokens=12, logprobs=5, ignore_eos=True)
    for prompt, completion in zip(prompts, llm.generate(prompts, params), strict=True):
        oracle.check_greedy_completion(
            tiny(variant), "float32", oracle.TOLERANCES["float32"], prompt, completion
        )


@ON_BOTH
@pytest.mark.parametrize(("name", "dtype"), [("bert", "float16"), ("qwen3", "float32")])
def test_an_embedder_replays_short_steps_and_runs_long_ones(
    tiny_pooling, load_pooling, platform, name, dtype
):
    llm = load_pooling(name, platform=platform, dtype=dtype, max_num_batched_tokens=64)
    pooling.check_outputs(llm, tiny_pooling(name), name, 1e-2, (1, 3, 3, 7, 70, 9))
    assert min(llm.stats.replayed_steps, llm.stats.eager_steps) > 0


@ON_BOTH
@pytest.mark.full
def test_a_crowded_batch_on_an_int8_cache_agrees_with_transformers(tiny, load, platform):
    keys = {"kv_cache_dtype": "int8", "dtype": "float16", **scenarios.CROWDED, **scenarios.TWO_SIZES}
    llm = load("qwen3", platform=platform, **keys)
    assert llm._engine.runner.caches.kv[0].keys.dtype == torch.int8
    scenarios.check_crowded_batch(llm, tiny("qwen3"))
    assert llm.stats.replayed_steps > 0


@ON_BOTH
def test_prompt_logprobs_agree_with_transformers(tiny, load, platform):
    llm = load(platform=platform, dtype="float32", **scenarios.CROWDED, **scenarios.TWO_SIZES)
    prompt_logprobs.check_crowded_batch(llm, tiny())


@ON_BOTH
def test_experts_in_bfloat16_take_the_grouped_product(load, tmp_path, memory, platform):
    folder = checkpoints.write(tmp_path, "qwen3-moe", moe_intermediate_size=40)
    llm = load(folder, platform=platform, dtype="bfloat16", **scenarios.CROWDED, **scenarios.TWO_SIZES)
    scenarios.check_crowded_batch(llm, folder)
    assert platform == "cuda" or memory.calls["_grouped_mm"]


@ON_BOTH
@pytest.mark.parametrize("variant", ["granite-moe", pytest.param("qwen3.5-moe", marks=pytest.mark.full)])
def test_int8(tiny, load, tmp_path, platform, variant):
    llm = load(variant, platform=platform, quantization="int8", **scenarios.CROWDED, **scenarios.TWO_SIZES)
    # Only the weights are rounded here, so the float model with those weights agrees to float32's tolerance.
    scenarios.check_crowded_batch(llm, quantised.as_loaded(tiny(variant), tmp_path / "twin", False))
    assert llm.stats.replayed_steps > 0


@ON_BOTH
@pytest.mark.full
def test_4_bit_weights_with_reordered_groups(tiny, load, tmp_path, platform):
    pair = int4.gptq(tiny("qwen3-moe"), tmp_path, int4.Rule(shuffle=0), {"k_proj": None})
    llm = load(pair.quantised, platform=platform, **scenarios.CROWDED, **scenarios.TWO_SIZES)
    scenarios.check_crowded_batch(llm, pair.dequantised)
    assert llm.stats.replayed_steps > 0


@ON_BOTH
def test_speculation(tiny, load, tmp_path, monkeypatch, platform):
    folder = tmp_path / "model"
    head, settings = heads.add_head(tiny("qwen3.5"), folder, "mtp")
    load_it = partial(load, folder, platform=platform, **scenarios.CROWDED, **scenarios.TWO_SIZES)
    with monkeypatch.context() as patch:
        scenarios.check_speculation(load_it, folder, settings, patch)
    scenarios.check_draft_logits(load_it, head, settings, monkeypatch)


@pytest.mark.full
@ON_BOTH
@pytest.mark.parametrize(("variant", "method"), [("qwen3.5", "mtp"), ("llama", "eagle")])
def test_a_head_beside_a_lookup(tiny, load, tmp_path, monkeypatch, platform, variant, method):
    folder = tmp_path / "model"
    head, settings = heads.add_head(tiny(variant), folder, method)
    load_it = partial(load, folder, platform=platform)
    scenarios.check_auto(load_it, folder, head, settings, monkeypatch)


@pytest.mark.full
@ON_BOTH
@pytest.mark.parametrize("method", scenarios.METHODS)
def test_every_proposer(load, tmp_path, monkeypatch, platform, method):
    variant, keys = ("qwen3.5-moe", {}) if method == "mtp" else ("llama", {"num_hidden_layers": 5})
    source = checkpoints.write(tmp_path / "source", variant, **keys)
    load_it = partial(load, platform=platform, **scenarios.CROWDED, **scenarios.TWO_SIZES)
    scenarios.check_proposer(load_it, source, method, tmp_path, monkeypatch)


@pytest.mark.parametrize(
    "method", ["dspark", *(pytest.param(each, marks=pytest.mark.full) for each in ("dflash", "draft_model"))]
)
def test_drafters_of_many_layers(tiny, load, memory, tmp_path, monkeypatch, method):
    load_it = partial(load, platform="emulated_cuda")
    assert scenarios.check_drafter(load_it, tiny(), memory, method, tmp_path, monkeypatch)["launches"] <= 4


@ON_BOTH
def test_sampling_options(load, platform):
    scenarios.check_sampling_options(load(platform=platform, **scenarios.CROWDED, **scenarios.TWO_SIZES))


@ON_BOTH
@pytest.mark.parametrize("variant", ["qwen3.5-moe", "deepseek-v3"])
def test_selftest_passes(tiny, platform, variant):
    report = io.StringIO()
    selftest = Selftest(
        EngineConfig(model=tiny(variant), platform=platform, max_num_seqs=3, max_num_batched_tokens=64),
        report,
        io.StringIO(),
    )
    selftest.run()
    assert not selftest.failed, report.getvalue()


def test_a_step_waits_for_the_device_once(load, memory):
    llm = load(platform="emulated_cuda", **scenarios.CROWDED, **scenarios.TWO_SIZES)
    first, decode = scenarios.count_steps(llm, memory, **scenarios.ALL_OPTIONS)
    assert first["synchronisations"] == decode["synchronisations"] == 1
    for keys in ({"temperature": 0}, {}, {"top_p": 0.9}):
        # Two uploads and the replay.
        assert scenarios.count_steps(llm, memory, **keys)[1] == {"launches": 3, "synchronisations": 1}


@pytest.mark.parametrize("utilization", [0.35, 0.45])
def test_the_cache_leaves_room_for_the_largest_step(load, memory, utilization):
    keys = {"max_num_seqs": 256, "max_num_batched_tokens": 256, "enforce_eager": True}
    llm = load(platform="emulated_cuda", gpu_memory_utilization=utilization, **keys)
    budget = utilization * (256 << 20)
    # With its prefix cached, the long prompt decodes beside all the short ones.
    llm.generate([[5] * 630], SamplingParams(max_tokens=1))
    memory.peak = loaded = memory.allocated
    llm.generate(
        [[5] * 630] + [[6]] * 255, SamplingParams(max_tokens=6, ignore_eos=True, **scenarios.ALL_OPTIONS)
    )
    assert loaded < 0.8 * budget < memory.peak <= budget


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_asking_for_a_missing_gpu_is_an_error(load):
    with pytest.raises(ConfigError, match="the cuda platform cannot start"):
        load(platform="cuda")


def test_a_stated_length_that_fits_only_without_piecewise_graphs_still_starts(load, monkeypatch, caplog):
    def budget(platform, step):
        return 100_000 if platform.traits.captures_pieces else 1_000_000

    monkeypatch.setattr(CudaPlatform, "cache_budget", budget)
    runner = load(platform="emulated_cuda", max_model_len=600, **scenarios.TWO_SIZES)._engine.runner
    assert runner.graphs
    assert not runner.piecewise_graphs
    assert "prefills run eagerly" in caplog.text


def test_an_old_gpu_runs_without_the_kernels_and_says_why(gpu, monkeypatch, caplog):
    monkeypatch.setattr(gpu.runtime, "get_device_capability", lambda device: (7, 5))
    assert not CudaDevice(gpu.runtime, gpu.torch_device).runs_kernels
    assert "the kernels need compute capability 8.0 or later" in caplog.text
