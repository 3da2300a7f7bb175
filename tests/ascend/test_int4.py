"""Whole 4-bit models on each emulated chip, against transformers on the dequantised weights."""

import logging
from collections import Counter
from contextlib import closing
from functools import cache, partial

import pytest

from npu_runtime import EngineConfig
from npu_runtime.checkpoint.architecture import Architecture
from npu_runtime.diagnostics.outline import Outline
from npu_runtime.platforms.ascend import int4 as layouts
from tests.ascend.conftest import MODELS
from tests.ascend.costs.kernels import Unit
from tests.ascend.test_int8 import GREEDY, ONE_SIZE, PROMPTS
from tests.ascend.test_ranks import GATHER, MC2, WIDE
from tests.ascend.test_torchair import convert, frozen, torchair  # noqa: F401
from tests.emulator import piecewise, scenarios
from tests.support import checkpoints, heads, int4, oracle, routers
from tests.support.int4 import Rule
from tests.support.ports import reserve_port
from tests.support.quantised import W8A8_TOLERANCE
from tests.support.ranks import layout, record_strategies, torchrun

full = pytest.mark.full
DENSE = {"npu_weight_quant_batchmatmul"}
# The routing call or MC2 quantises the rows of the first W4A8 matmul, and this call those of the second.
W4A8 = DENSE | {"npu_dynamic_quant"}
INT8_310P = {"npu_quant_grouped_matmul_dequant"}
# The first two of the 16 experts have orders of their own.
_ORDERS = {r"experts\.0\.": Rule(shuffle=2), r"experts\.1\.": Rule(shuffle=3)}
STORED = {
    "awq": ("qwen2-48", partial(int4.awq, rule=Rule(64))),
    "awq-moe": ("qwen3-moe", int4.awq),
    "gptq-head": ("llama-128", partial(int4.gptq, rule=Rule(shuffle=1), rules={"lm_head": Rule(None)})),
    "gptq-moe": ("qwen3-moe", partial(int4.gptq, rule=Rule(shuffle=1), rules=_ORDERS)),
    "w4a16-hybrid": ("qwen3.5-moe", partial(int4.compressed, rule=Rule(symmetric=True))),
    "w4a8": ("qwen3-moe", int4.modelslim),
    "w4a8-groups": ("qwen3-moe", partial(int4.compressed, rule=Rule(64, symmetric=True), int8_inputs=True)),
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    @cache
    def stored(name, wide=False):
        model, write = STORED[name]
        family, keys = MODELS[model]
        if "moe" in model:
            keys = keys | {"moe_intermediate_size": 64} | (WIDE if wide else {})
        folder = tmp_path_factory.mktemp(name)
        return write(checkpoints.write(folder / "source", family, routers.make_decisive, **keys), folder)

    return stored


def quantised_calls(memory):
    return {name for name in memory.calls if "quant" in name}


def check(llm, dequantised, calls):
    """Where the inputs stay in floats, the tolerance is that of a float model."""
    tolerance = oracle.TOLERANCES[scenarios.dtype_of(llm)] if calls <= DENSE else W8A8_TOLERANCE
    completions = llm.generate(PROMPTS, GREEDY)
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        oracle.check_greedy_completion(dequantised, "float32", tolerance, prompt, completion)
    return completions


@pytest.mark.parametrize(
    ("chip", "dtype", "name", "calls"),
    [
        ("a2", "float16", "gptq-moe", DENSE),
        ("a3", "bfloat16", "w4a8", W4A8),
        pytest.param("310p", "float16", "awq-moe", INT8_310P, marks=full),
        pytest.param("a3", "float16", "awq", DENSE, marks=full),
        pytest.param("a2", "bfloat16", "gptq-head", DENSE, marks=full),
        pytest.param("a3", "bfloat16", "w4a16-hybrid", DENSE, marks=full),
        pytest.param("a2", "float16", "w4a8-groups", W4A8, marks=full),
        pytest.param("310p", "float16", "w4a8", INT8_310P, marks=full),
        pytest.param("310p", "float16", "gptq-moe", INT8_310P, marks=full),
    ],
)
def test_checkpoints_agree_with_transformers(emulate, load_emulated, stored, chip, dtype, name, calls):
    memory = emulate(chip).emulated
    folder, dequantised = stored(name)
    llm = load_emulated(folder, dtype=dtype, **ONE_SIZE)
    check(llm, dequantised, calls)
    assert llm.stats.replayed_steps > 0
    assert quantised_calls(memory) == calls
    memory.ran.clear()
    assert scenarios.count_steps(llm, memory, temperature=0)[1] == {
        "launches": 3,
        "synchronisations": 1,
    } | ({} if chip == "310p" else {"refreshes": len(llm._engine.runner.caches.kv)})
    assert memory.ran.kernels[Unit.AI_CPU] == memory.ran.kernels[Unit.LEGACY] == 0


@full
@pytest.mark.parametrize(("name", "calls"), [("gptq-moe", DENSE), ("w4a8-groups", W4A8)])
@pytest.mark.parametrize(
    "mode", [{"enforce_eager": True}, piecewise.IN_PIECES, torchair()], ids=["eager", "pieces", "torchair"]
)
def test_eager_steps_pieces_and_torchair(emulate, load_emulated, stored, name, calls, mode):
    memory = emulate("a2").emulated
    folder, dequantised = stored(name)
    llm = load_emulated(folder, dtype="float16", **mode)
    check(llm, dequantised, calls)
    assert (llm.stats.replayed_steps == 0) == ("enforce_eager" in mode)
    assert quantised_calls(memory) == calls


@full
@pytest.mark.parametrize("name", ["gptq-moe", "w4a8"])
def test_the_real_torchair_converts_the_4_bit_calls(convert, stored, name):  # noqa: F811
    converted = convert(stored(name).quantised, dtype="bfloat16", **torchair())
    kinds = Counter(kind for kind, _ in converted.values())
    # Three layers, of which two have experts.
    assert (kinds["WeightQuantBatchMatmulV2"], kinds["GroupedMatmul"]) == (8, 4)


@full
def test_int4_at_load_with_an_mtp_head(emulate, load_emulated, checkpoint, tmp_path):
    memory = emulate("a3").emulated
    _, settings = heads.add_head(checkpoint("deepseek-v3"), tmp_path / "model", "mtp")
    keys = {
        "dtype": "float16",
        "quantization": "int4",
        "speculative_config": settings | scenarios.FIXED_DEPTH,
    }
    llm = load_emulated(tmp_path / "model", **keys, **ONE_SIZE)
    check(llm, int4.as_loaded(checkpoint("deepseek-v3"), tmp_path / "twin", int8_vocabulary=False), DENSE)
    assert llm.stats.drafted_tokens > 0
    assert quantised_calls(memory) == DENSE


def test_on_the_310p_int4_is_int8_and_the_log_says_so_once(emulate, load_emulated, caplog):
    emulate("310p")
    with caplog.at_level(logging.INFO):
        asked = load_emulated("granite-moe", quantization="int4", enforce_eager=True)
    assert caplog.text.count("int8 (in place of int4") == 1
    plain = load_emulated("granite-moe", quantization="int8", enforce_eager=True)
    assert asked.generate(PROMPTS[:2], GREEDY) == plain.generate(PROMPTS[:2], GREEDY)


@full
@pytest.mark.parametrize(
    ("chip", "name"), [("a2", "awq-moe"), ("a2", "w4a8"), ("a3", "awq"), ("310p", "awq-moe")]
)
def test_plan_counts_what_the_chip_holds(emulate, load_emulated, stored, chip, name):
    """Whatever is no weight takes the same memory with the float twin, so the two differences are equal."""
    held, planned = [], []
    for folder in stored(name):
        memory = emulate(chip).emulated
        with closing(load_emulated(folder, dtype="float16", enforce_eager=True)):
            held.append(memory.allocated)
        config = EngineConfig(model=folder, platform=f"ascend_{chip}", dtype="float16")
        planned.append(Outline(config, Architecture(folder)).weight_bytes)
    assert held[1] - held[0] == planned[1] - planned[0] > 0


@full
@pytest.mark.parametrize(
    ("lacks", "fallbacks"),
    [(tuple(DENSE), ["experts"]), ((), ["linear", "experts"])],
    ids=["missing", "named"],
)
def test_without_the_4_bit_calls_pytorch_widens_the_weights(emulate, load_emulated, stored, lacks, fallbacks):
    memory = emulate("a2", lacks=lacks).emulated
    folder, dequantised = stored("gptq-moe")
    check(
        load_emulated(folder, dtype="float16", fallback_operators=fallbacks, **ONE_SIZE), dequantised, set()
    )
    assert not (DENSE | {"npu_grouped_matmul"}) & memory.calls.keys()


@full
def test_the_trial_at_load_catches_a_wrong_w4a8_product(emulate, load_emulated, stored, monkeypatch, caplog):
    emulate("a2")
    monkeypatch.setattr(layouts, "_INPUT_SHIFT", 0)
    folder, dequantised = stored("w4a8")
    check(
        load_emulated(folder, dtype="float16", check_operators=True, enforce_eager=True), dequantised, DENSE
    )
    assert "experts runs on its slow PyTorch fallback" in caplog.text
    assert "linear runs on" not in caplog.text


@full
@pytest.mark.parametrize(
    ("chip", "name", "by_expert", "strategies", "calls"),
    [
        ("a3", "w4a8", True, MC2, W4A8),
        ("a3", "gptq-moe", True, MC2, DENSE),
        ("a2", "w4a8-groups", True, GATHER, W4A8),
        ("a2", "gptq-moe", False, GATHER, DENSE),
    ],
)
def test_ranks(emulate, load_emulated, stored, monkeypatch, chip, name, by_expert, strategies, calls):
    folder, dequantised = stored(name, wide=chip == "a3")
    port, torchrun_port = reserve_port(), reserve_port()
    hosts = {"nnodes": 2, "master_addr": "127.0.0.1", "master_port": port}
    memory = emulate(chip).emulated
    seen = record_strategies(monkeypatch)
    keys = {"dtype": "float16", **layout(tp=2, ep=by_expert), **hosts, **ONE_SIZE}
    with (
        torchrun(1, torchrun_port, "-m", "tests.ascend.emulated_worker", chip, f"127.0.0.1:{port}"),
        closing(load_emulated(folder, **keys)) as llm,
    ):
        check(llm, dequantised, calls)
    assert seen == strategies
    assert quantised_calls(memory) == calls
