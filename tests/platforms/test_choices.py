"""Choosing a chip, a device, graph sizes and fallbacks. None of it needs a device."""

import json
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import pytest

from npu_runtime import ConfigError, EngineConfig, SamplingParams
from npu_runtime.platforms.accelerator.device import choose_index
from npu_runtime.platforms.ascend.chips import chip_for
from npu_runtime.platforms.ascend.stack import Stack
from npu_runtime.platforms.registry import create_platform
from npu_runtime.runner.operator_sizes import TYPICAL_MODEL
from npu_runtime.step import EVERY_OPTION, SamplingOptions
from npu_runtime.triton.placement import place_instance
from tests.server.harness import COMMAND
from tests.support.checkpoints import random_prompts

HEALTHY = Stack("2.10.0+cpu", False, "2.10.0.post4", "9.1.0", "9.1.0", "25.5.1", 8, True, "0,1")


@pytest.mark.parametrize(
    ("soc_version", "name"),
    [
        (200, "ascend_310p"),
        (205, "ascend_310p"),
        (220, "ascend_a2"),
        (225, "ascend_a2"),
        (250, "ascend_a3"),
        (256, "ascend_a3"),
    ],
)
def test_the_soc_version_names_the_chip(soc_version, name):
    assert chip_for(soc_version).name == name


@pytest.mark.parametrize("soc_version", [104, 240, 260])
def test_other_chips_are_refused(soc_version):
    with pytest.raises(ConfigError, match=f"SoC version {soc_version}, which is none of"):
        chip_for(soc_version)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"torch_npu": None}, "[ascend]"),
        ({"torch": "2.11.0"}, "needs the same release of torch"),
        ({"torch_has_cuda": True}, "needs the CPU build"),
        ({"cann": None}, "set_env.sh"),
        ({"nnal": "8.5.0"}, "does not match CANN 9.1.0"),
        ({"missing_modules": ("tbe",)}, "needs the Python modules tbe"),
        ({"device_nodes": 0}, "pass them into the container"),
        ({"devices_accessible": False}, "HwHiAiUser"),
        ({"visible_devices": ""}, "ASCEND_RT_VISIBLE_DEVICES"),
    ],
)
def test_each_fault_of_a_set_up_is_named(fault, cause):
    assert HEALTHY.problems() == []
    (problem,) = replace(HEALTHY, **fault).problems()
    assert cause in problem


def test_an_old_cann_is_pointed_out_and_is_no_fault():
    facts, problems = replace(HEALTHY, cann="8.5.0", nnal=None).survey()
    assert "older than the tested releases" in facts["CANN"]
    assert problems == []


def test_versions_are_read_from_an_installation(tmp_path, monkeypatch):
    files = {
        "dev/davinci_manager": "",
        "dev/davinci3": "",
        "usr/local/Ascend/driver/version.info": "Version=25.5.1\nascendhal_version=7.35.23\n",
        "cann/aarch64-linux/ascend_toolkit_install.info": "innerversion=1.0\nversion=9.1.0\n",
        "atb/latest/version.info": "Ascend-cann-atb Version : 9.1.0.B070\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path / "cann"))
    monkeypatch.setenv("ATB_HOME_PATH", str(tmp_path / "atb/latest/atb/cxx_abi_1"))
    stack = Stack.inspect(tmp_path)
    assert (stack.cann, stack.nnal, stack.driver, stack.device_nodes) == ("9.1.0", "9.1.0.B070", "25.5.1", 1)
    assert stack.is_present


def test_a_forced_chip_never_falls_back_to_the_cpu(load):
    with pytest.raises(ConfigError, match=r"the NPU cannot start.*torch_npu is not installed"):
        load(platform="Ascend_A2")


def instance(name, kind="MODEL", counts=(2, 1)):
    groups = [
        {"name": f"llm_{index}", "kind": f"KIND_{kind}", "count": count} for index, count in enumerate(counts)
    ]
    return {
        "model_instance_name": name,
        "model_instance_kind": kind,
        "model_instance_device_id": "5",
        "model_config": json.dumps({"instance_group": groups}),
    }


def test_instances_take_the_listed_devices_in_order():
    listed, unlisted = EngineConfig(model="m", device_ids="4, 6,7"), EngineConfig(model="m")
    names = ["llm_0_0", "llm_0_1", "llm_1_0"]
    assert [place_instance(listed, instance(name)).device_ids for name in names] == [(4,), (6,), (7,)]
    assert [place_instance(unlisted, instance(name)).device_ids for name in names] == [(0,), (1,), (2,)]
    assert place_instance(unlisted, instance("llm_0_0", "GPU")).device_ids == (5,)
    paired = EngineConfig(model="m", tensor_parallel_size=2)
    assert [place_instance(paired, instance(name)).device_ids for name in names] == [(0, 1), (2, 3), (4, 5)]
    assert place_instance(paired, instance(names[1])).on_device(1).device_ids == (3,)
    with pytest.raises(ConfigError, match=r"has 3 entries, but the instance count in config\.pbtxt is 1"):
        place_instance(listed, instance("llm_0_0", counts=[1]))


def test_a_device_must_be_visible_and_the_only_one_of_its_process():
    def choose(device_ids, current=None):
        runtime = SimpleNamespace(
            device_count=lambda: 2, is_initialized=lambda: current is not None, current_device=lambda: current
        )
        return choose_index(EngineConfig(model="m", device_ids=device_ids), runtime, "VISIBLE")

    assert (choose(None), choose(1), choose(None, current=1)) == (0, 1, 1)
    with pytest.raises(ConfigError, match=r"no device 2: this process sees 2, .* VISIBLE"):
        choose([2])
    with pytest.raises(ConfigError, match="uses device 0 already"):
        choose([1], current=0)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"compilation_config": {"cudagraph_mode": "FULL_DECODE"}},
            "nearest valid value is 'FULL_DECODE_ONLY'",
        ),
        ({"compilation_config": {"capture_sizes": [1]}}, "nearest valid key is 'cudagraph_capture_sizes'"),
        ({"compilation_config": {"cudagraph_capture_sizes": [0]}}, "'cudagraph_capture_sizes' cannot be 0"),
        ({"fallback_operators": ["rope"]}, "cannot hold 'rope': the nearest valid value is"),
    ],
)
def test_wrong_graph_and_fallback_settings_are_named(load, keys, message):
    with pytest.raises(ConfigError, match=message):
        load(platform="cpu", **keys)


@pytest.mark.parametrize(
    ("compilation", "steps"),
    [({"cudagraph_mode": "none"}, (4, 0)), ({"cudagraph_capture_sizes": ["2", 1]}, (2, 2))],
)
def test_compilation_config_decides_what_is_replayed(load, compilation, steps):
    llm = load(platform="cpu", compilation_config=compilation)
    llm.generate(
        random_prompts(3, 3, 3), [SamplingParams(max_tokens=count, ignore_eos=True) for count in (2, 3, 4)]
    )
    assert (llm.stats.eager_steps, llm.stats.replayed_steps) == steps


def plan(max_graphs, sizes=()):
    config = EngineConfig(
        model="m", platform="reference", compilation_config={"cudagraph_capture_sizes": sizes}
    )
    traits = create_platform(config, TYPICAL_MODEL).traits
    traits.max_graphs, traits.graph_variants = max_graphs, (SamplingOptions(), EVERY_OPTION)
    return traits.plan_graphs(8)


def test_graphs_stay_within_the_budget():
    assert plan(8) == ([1, 2, 4, 8], (SamplingOptions(), EVERY_OPTION))
    assert plan(7) == ([1, 2, 4, 8], (EVERY_OPTION,))
    assert plan(2) == ([1, 8], (EVERY_OPTION,))
    assert plan(2, sizes=[100, 3, 8]) == ([3, 8], (EVERY_OPTION,))
    with pytest.raises(ConfigError, match="asks for 3 graph sizes, but this device has room for 2"):
        plan(2, sizes=[1, 2, 3])


@pytest.mark.full
def test_doctor_and_selftest_as_commands(tiny, tmp_path):
    def run(*arguments):
        return subprocess.run([COMMAND, *arguments], cwd=tmp_path, capture_output=True, text=True)

    settings = tmp_path / "model.json"
    settings.write_text(
        json.dumps({"model": str(tiny()), "platform": "cpu", "fallback_operators": ["swiglu"]})
    )
    doctor = run("doctor", settings)
    assert doctor.returncode == 0
    assert ["operator", "swiglu", "PyTorch"] in map(str.split, doctor.stdout.splitlines())

    assert run("selftest", tiny()).returncode == 0
    assert "graph against eager  ok" in (tmp_path / "triton-npu-selftest.txt").read_text()
    # With no model to be had, the operators are still checked.
    assert run("selftest", "./absent", "--report", "partial.txt").returncode == 1
    assert "paged_attention      ok" in (tmp_path / "partial.txt").read_text()
