"""What a chip cannot run is refused at load, and a bad step before it reaches a kernel."""

import os
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch

from npu_runtime import ConfigError, EngineConfig, NpuError, SamplingParams
from npu_runtime.platforms.ascend.chips import chip_for
from npu_runtime.platforms.ascend.preflight import PreflightError
from npu_runtime.platforms.operands import CacheShape, Routing
from npu_runtime.runner.operator_sizes import TYPICAL_MODEL
from tests.ascend.emulated_npu import EmulatedNpu
from tests.emulator import scenarios
from tests.emulator.memory import DEVICE
from tests.server.harness import COMMAND
from tests.support import checkpoints
from tests.support.steps import attention_step

TORCHAIR = {"torchair_graph_config": {"enabled": True}}


def start(chip, keys=(), forced=None, **model):
    npu = chip if isinstance(chip, EmulatedNpu) else EmulatedNpu(chip)
    return npu.start(EngineConfig(model="unused", **dict(keys)), replace(TYPICAL_MODEL, **model), forced)


@pytest.mark.parametrize(
    ("chip", "keys", "model", "message"),
    [
        ("310p", {"dtype": "bf16"}, {}, "cannot be 'bfloat16' on ascend_310p; choose from auto, float16"),
        ("a2", {"dtype": "float32"}, {}, "cannot be 'float32' on ascend_a2"),
        ("a3", {"block_size": 16}, {}, "cannot be 16 on ascend_a3.*nearest valid value is 128"),
        ("310p", {"block_size": 128}, {"head_size": 256}, "heads of size 256: the nearest valid value is 64"),
        ("310p", {}, {"head_size": 512}, "in steps of 16 up to 256, not 512.*fallback_operators"),
        ("a2", {}, {"head_size": 12}, "in steps of 16"),
        ("310p", {}, {"heads": 144}, "up to 128 heads of this size, not 144"),
        ("310p", {"max_num_seqs": 2001}, {}, "largest valid 'max_num_seqs' on ascend_310p is 2000"),
        ("a2", {"max_num_seqs": 5000}, {}, "largest valid 'max_num_seqs'"),
        ("310p", {"additional_config": TORCHAIR}, {}, "torchair cannot compile the attention calls"),
        (
            "a2",
            {"additional_config": {"torchair_config": {}}},
            {},
            "nearest valid key is 'torchair_graph_config'",
        ),
        (
            "a2",
            {"additional_config": {"torchair_graph_config": {"enable": 1}}},
            {},
            "nearest valid key is 'enabled'",
        ),
    ],
)
def test_what_a_chip_cannot_run_is_refused(chip, keys, model, message):
    with pytest.raises(ConfigError, match=message):
        start(chip, keys, **model)


@pytest.mark.parametrize("chip", ["a2", "310p"])
def test_the_advice_for_an_odd_head_size_works(emulate, load_emulated, tiny, chip):
    emulate(chip)
    scenarios.check_crowded_batch(load_emulated(tiny(), fallback_operators=["paged_attention"]), tiny())


@pytest.mark.parametrize(("head_size", "block_size"), [(64, 128), (128, 128), (192, 64), (256, 64)])
def test_the_310p_block_size_follows_the_head_size(head_size, block_size):
    assert start("310p", head_size=head_size).traits.block_size == block_size


@pytest.mark.parametrize(("experts", "falls_back"), [(1024, False), (1056, True)])
def test_more_experts_than_the_grouped_product_takes_fall_back(experts, falls_back):
    assert ("experts" in start("a2", routing=Routing(experts, top_k=8)).traits.fallbacks) == falls_back


def test_a_bfloat16_checkpoint_that_overflows_is_refused_on_the_310p(emulate, load_emulated, tmp_path):
    emulate("310p")
    folder = checkpoints.write(tmp_path, "qwen3")
    checkpoints.edit_tensors(
        folder, lambda tensors: tensors.update({"model.norm.weight": torch.full((72,), 1e6).bfloat16()})
    )
    with pytest.raises(ConfigError, match=r"model\.norm\.weight overflows float16"):
        load_emulated(folder)


def test_a_forced_chip_overrides_the_soc_version(caplog):
    assert start("a3", forced=chip_for(220)).chip.name == "ascend_a2"
    assert "running SoC version 253 as ascend_a2" in caplog.text


def test_graphs_on_the_310p_wait_for_cann_9(caplog):
    assert start(EmulatedNpu("310p", cann="8.5.1")).traits.plan_graphs(8).sizes == []
    assert "need CANN 9.0" in caplog.text
    assert start(EmulatedNpu("a2", cann="8.5.1")).traits.plan_graphs(8).sizes


def test_an_environment_that_breaks_capture_is_named(monkeypatch):
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
    with pytest.raises(ConfigError, match="TASK_QUEUE_ENABLE=2 breaks graph capture"):
        start("a2")
    assert not start("a2", {"enforce_eager": True}).traits.captures_graphs


@pytest.mark.parametrize(
    ("chip", "layers", "streams"), [("a2", 28, 1800), ("a3", 400, 1800), ("310p", 400, 900)]
)
def test_graphs_fit_the_stream_budget(chip, layers, streams):
    sizes, variants = start(chip, layers=layers).traits.plan_graphs(4096)
    assert sizes[-1] == 4096
    assert len(sizes) * len(variants) * (1 + layers // 20) <= streams


def attend(change):
    platform = start("310p")
    with platform.activate():
        cache = platform.ops.allocate_kv(CacheShape(blocks=2, block_size=128, kv_heads=2, head_size=64))
        step = attention_step([1], [130], [[0, 1]], 128)
        step = replace(
            step, block_table=step.block_table.to(DEVICE), context_lens=step.context_lens.to(DEVICE)
        )
        query = torch.zeros(1, 4, 64, dtype=torch.float16, device=DEVICE)
        given = {"query": query, "key": query[:, :2], "value": query[:, :2], "cache": cache, "step": step}
        given |= change(**given)
        platform.ops.check_step(given["step"], cache.shape)
        return platform.ops.paged_attention(**given, scale=1.0).shape


def changed_step(**fields):
    return lambda step, **_: {
        "step": replace(step, **{name: change(step) for name, change in fields.items()})
    }


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        (lambda query, **_: {"query": query.flatten(1)}, r"make it \[tokens, a multiple of 2, 64\]"),
        (lambda query, **_: {"query": query.float()}, "query is torch.float32; convert it to torch.float16"),
        (
            lambda cache, **_: {"cache": replace(cache, keys=cache.keys.transpose(1, 2))},
            r"allocate it as \[2, 8, 128, 16\]",
        ),
        (
            changed_step(context_lens=lambda step: step.context_lens.cpu()),
            "context lengths is on cpu; move it to",
        ),
        (changed_step(block_table=lambda step: step.block_table.long()), "convert it to torch.int32"),
        (
            changed_step(block_table=lambda step: step.block_table[0]),
            "give it and the context lengths 1 rows",
        ),
        (changed_step(host_block_table=lambda _: np.array([[0, 2]])), "use ids from 0 to 1"),
        (changed_step(host_context_lens=lambda _: (257,)), "widen the table"),
        (changed_step(host_context_lens=lambda _: (0,)), "count its new tokens"),
        (changed_step(host_query_ends=lambda _: (2,)), "count every token"),
    ],
    ids=range(10),
)
def test_preflight_says_what_to_change(change, advice):
    assert attend(lambda **_: {}) == (1, 4, 64)
    with pytest.raises(PreflightError, match=advice):
        attend(change)


def test_preflight_guards_a_replayed_step_without_a_synchronisation(emulate, load_emulated):
    memory = emulate("310p").emulated
    llm = load_emulated()
    assert scenarios.count_steps(llm, memory)[1] == {"launches": 3, "synchronisations": 1}
    stream = llm.stream([5, 6], SamplingParams(ignore_eos=True))
    next(stream)
    (scheduler,) = llm._engine._schedulers
    scheduler.decoding[-1].block_tables = [[999]]
    scheduler.decoding[-1].mark_changed()
    # The pool never lent that block, so it could not take it back.
    scheduler.cache.release = lambda sequence: None
    with pytest.raises(NpuError, match="names a block outside the cache"):
        next(stream)


@pytest.mark.parametrize(
    ("command", "libraries"),
    [
        ("generate", "none"),
        ("doctor", "placeholders"),
        pytest.param("generate", "placeholders", marks=pytest.mark.full),
        pytest.param("doctor", "none", marks=pytest.mark.full),
    ],
)
def test_auto_names_why_an_installed_torch_npu_cannot_start(tiny, command, libraries):
    environment = os.environ | ({"LD_LIBRARY_PATH": ""} if libraries == "none" else {})
    environment.pop("TORCH_DEVICE_BACKEND_AUTOLOAD", None)
    arguments = [tiny(), "the"] if command == "generate" else []
    result = subprocess.run([COMMAND, command, *arguments], env=environment, capture_output=True, text=True)
    output = result.stdout + result.stderr
    assert result.returncode == 1
    assert "the NPU cannot start" in output
    assert "source /usr/local/Ascend/ascend-toolkit/set_env.sh" in output
    assert "Traceback" not in output
    assert (result.stdout == "") == (command == "generate")
