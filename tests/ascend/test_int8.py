"""W8A8 on each emulated chip."""

import io
from contextlib import closing
from dataclasses import replace
from functools import cache, partial

import pytest
import torch

from npu_runtime import EngineConfig, SamplingParams
from npu_runtime.diagnostics.selftest import Selftest
from npu_runtime.platforms.ascend.atb_operators import AtbOperators
from npu_runtime.platforms.operands import StaticInput
from npu_runtime.platforms.quantisers import quantise_int8
from npu_runtime.runner.operator_checks import INT8_CHECKS, check_operator
from npu_runtime.runner.operator_sizes import TYPICAL_MODEL, OperatorSizes
from tests.ascend.conftest import MODELS
from tests.ascend.test_ranks import GATHER, MC2, WIDE
from tests.ascend.test_torchair import convert, frozen, torchair  # noqa: F401
from tests.emulator import scenarios
from tests.support import checkpoints, heads, oracle, quantised
from tests.support.checkpoints import random_prompts
from tests.support.ports import reserve_port
from tests.support.quantised import W8A8_TOLERANCE, compressed, modelslim
from tests.support.ranks import layout, record_strategies, torchrun

full = pytest.mark.full
PROMPTS = random_prompts(1, 9, 110)
GREEDY = SamplingParams(temperature=0, max_tokens=4, logprobs=5, ignore_eos=True)
ONE_SIZE = {"compilation_config": {"cudagraph_capture_sizes": [3]}}
STATIC = {"npu_quantize", "npu_quant_matmul"}
DYNAMIC = {"npu_dynamic_quant", "npu_quant_matmul"}
# On the A2 and A3, the routing call or MC2 quantises the experts' rows, and this call their hidden states.
SWIGLU = {"npu_grouped_matmul_swiglu_quant_v2"}
FUSED = {"npu_quant_grouped_matmul_dequant"}
STORED = {
    "static": ("qwen3-moe", {"attention_bias": True}, partial(modelslim, kind="W8A8", int64_scales=True)),
    "smoothed": ("qwen3-moe", {}, partial(modelslim, kind="W8A8", shifted=True)),
    "dynamic": ("qwen3.5-moe", {}, partial(modelslim, kind="W8A8_DYNAMIC")),
    "compressed": ("qwen3-moe", {"attention_bias": True}, partial(compressed, static=True)),
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    @cache
    def stored(name):
        (model, keys, write), folder = STORED[name], tmp_path_factory.mktemp(name)
        return write(checkpoints.write(folder / "source", model, **MODELS[model][1] | keys), folder)

    return stored


def check(llm, dequantised):
    completions = llm.generate(PROMPTS, GREEDY)
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        oracle.check_greedy_completion(dequantised, "float32", W8A8_TOLERANCE, prompt, completion)
    return completions


def int8_calls(memory):
    return {name for name in memory.calls if "quant" in name} - {"npu_trans_quant_param"}


def start(npu, dtype):
    return npu.start(EngineConfig(model="unused", dtype=dtype), replace(TYPICAL_MODEL, hidden_size=128))


@pytest.mark.parametrize(("chip", "dtype"), [("a2", "bfloat16"), ("a3", "float16"), ("310p", "float16")])
class TestOperators:
    def test_they_agree_with_the_reference(self, emulate, chip, dtype):
        platform = start(emulate(chip), dtype)
        sizes = OperatorSizes.typical(replace(TYPICAL_MODEL, hidden_size=128, int8=True))
        for name in INT8_CHECKS:
            outcome = check_operator(name, platform, sizes)
            assert outcome.passed, (name, outcome)
            assert any("quant" in call for call in outcome.vendor_calls)

    def test_a_static_layer_rounds_and_clips_as_it_was_calibrated(self, emulate, chip, dtype):
        torch.manual_seed(0)
        weight = replace(
            quantise_int8(torch.randn(64, 32)), static_input=StaticInput(scale=1 / 64, offset=60)
        )
        x, bias = torch.randn(5, 32).to(getattr(torch, dtype)).float(), torch.randn(64)
        platform = start(emulate(chip), dtype)
        with platform.activate():
            actual = platform.ops.pack_linear(weight, bias)(platform.ops.place(x)).cpu()
        seen = ((x * 64 + 60).round().clamp(-128, 127) - 60) / 64
        expected, unclipped = (each @ weight.values.float().T * weight.scales + bias for each in (seen, x))
        allowed = 5e-3 * expected.abs().max()
        assert (actual - expected).abs().max() < allowed < (unclipped - expected).abs().max() / 10


@pytest.mark.parametrize(
    ("chip", "name", "calls"),
    [
        ("a2", "static", STATIC | SWIGLU),
        ("310p", "smoothed", STATIC | FUSED),
        pytest.param("a3", "compressed", STATIC | SWIGLU, marks=full),
        pytest.param("a2", "dynamic", DYNAMIC | SWIGLU, marks=full),
        pytest.param("310p", "dynamic", FUSED, marks=full),
    ],
)
def test_checkpoints_agree_with_transformers_and_graphs_with_eager_steps(
    emulate, load_emulated, stored, chip, name, calls
):
    memory, (folder, dequantised) = emulate(chip).emulated, stored(name)
    load = partial(load_emulated, folder, dtype="bfloat16" if chip == "a2" else "float16", **ONE_SIZE)
    completions = check(llm := load(), dequantised)
    assert llm.stats.replayed_steps > 0
    assert int8_calls(memory) == calls
    assert check(load(enforce_eager=True), dequantised) == completions


@pytest.mark.parametrize(
    ("chip", "model", "calls"),
    [
        pytest.param("a3", "deepseek-v3", DYNAMIC, marks=full),
        pytest.param("310p", "qwen3.5-moe", FUSED, marks=full),
    ],
)
def test_int8_at_load_with_an_mtp_head(emulate, load_emulated, checkpoint, tmp_path, chip, model, calls):
    memory = emulate(chip).emulated
    _, settings = heads.add_head(checkpoint(model), tmp_path / "model", "mtp")
    settings |= scenarios.FIXED_DEPTH
    llm = load_emulated(
        tmp_path / "model", dtype="float16", quantization="int8", speculative_config=settings, **ONE_SIZE
    )
    check(llm, quantised.as_loaded(checkpoint(model), tmp_path / "twin", ends=False))
    assert llm.stats.drafted_tokens > 0
    assert int8_calls(memory) == calls


@pytest.mark.parametrize(
    ("chip", "lacks", "fallbacks"),
    [("310p", tuple(FUSED), []), pytest.param("a2", (), ["linear", "experts"], marks=full)],
)
def test_without_the_int8_calls_pytorch_widens_the_weights(
    emulate, load_emulated, stored, chip, lacks, fallbacks
):
    memory, (folder, dequantised) = emulate(chip, lacks=lacks).emulated, stored("static")
    check(load_emulated(folder, fallback_operators=fallbacks, **ONE_SIZE), dequantised)
    assert int8_calls(memory) == set()


@full
def test_selftest_names_a_wrong_int8_product(emulate, checkpoint, monkeypatch):
    emulate("310p")
    pack = AtbOperators._pack_int8
    monkeypatch.setattr(
        AtbOperators, "_pack_int8", lambda ops, values, scales: pack(ops, values, scales.flip(1))
    )
    keys = scenarios.CROWDED | {"quantization": "int8", "enforce_eager": True}
    config = EngineConfig(model=checkpoint("granite-moe"), platform="emulated", **keys)
    monkeypatch.setattr(Selftest, "_load", lambda selftest: (False, "left out"))
    Selftest(config, io.StringIO(), console := io.StringIO()).run()
    assert '"fallback_operators": ["linear", "experts"]' in console.getvalue()


@pytest.mark.parametrize("dtype", ["float16", pytest.param("bfloat16", marks=full)])
def test_the_real_torchair_converts_the_int8_calls(convert, stored, dtype):  # noqa: F811
    kinds = [kind for kind, _ in convert(stored("static").quantised, dtype=dtype, **torchair()).values()]
    # Three layers, of which two have experts.
    expected = {
        "QuantBatchMatmulV3": 8,
        "GroupedMatmulSwigluQuantV2": 2,
        "GroupedMatmul": 2,
        "DynamicQuant": 0,
    }
    assert {kind: kinds.count(kind) for kind in expected} == expected


@full
@pytest.mark.parametrize(
    ("chip", "kind", "strategies"), [("a3", "W8A8", MC2), ("310p", "W8A8_DYNAMIC", GATHER)]
)
def test_ranks(emulate, load_emulated, tmp_path, monkeypatch, chip, kind, strategies):
    keys = MODELS["qwen3-moe"][1] | {"attention_bias": True} | (WIDE if chip == "a3" else {})
    source = checkpoints.write(tmp_path / "source", "qwen3-moe", **keys)
    folder, dequantised = modelslim(source, tmp_path, kind)
    port, torchrun_port = reserve_port(), reserve_port()
    hosts = {"nnodes": 2, "master_addr": "127.0.0.1", "master_port": port}
    memory, seen = emulate(chip).emulated, record_strategies(monkeypatch)
    with (
        torchrun(1, torchrun_port, "-m", "tests.ascend.emulated_worker", chip, f"127.0.0.1:{port}"),
        closing(load_emulated(folder, dtype="float16", **layout(tp=2, ep=True), **hosts, **ONE_SIZE)) as llm,
    ):
        check(llm, dequantised)
    assert seen == strategies
    assert int8_calls(memory) == (FUSED if chip == "310p" else STATIC | SWIGLU)
