"""The decode step as torchair takes it. Its engine needs a device, so nothing is compiled."""

from collections import Counter
from dataclasses import replace

import pytest
import torch_npu
from torchair._ge_concrete_graph import compat_ir, fx2ge_converter
from torchair.core import _torchair

from npu_runtime.platforms.ascend.device import NpuDevice
from tests.ascend.conftest import MODELS
from tests.ascend.emulated_npu import EmulatedNpu
from tests.emulator import scenarios
from tests.support import checkpoints, heads, sliding


def torchair(**keys):
    return {
        "additional_config": {
            "torchair_graph_config": {"enabled": "true", "graph_batch_sizes": [2, 5], **keys}
        }
    }


@pytest.mark.parametrize(
    "model",
    [
        "llama-128",
        *(pytest.param(name, marks=pytest.mark.full) for name in ("qwen3-64", "qwen3.5-moe", "deepseek-v3")),
    ],
)
def test_each_graph_traces_whole_once_and_gives_the_right_tokens(emulate, load_emulated, checkpoint, model):
    npu = emulate("a2")
    llm = load_emulated(model, dtype="bfloat16" if "3.5" in model else "float16", **torchair())
    assert len(npu.traced_graphs) == 4
    scenarios.check_crowded_batch(llm, checkpoint(model))
    scenarios.check_sampling_options(llm)
    assert len(npu.traced_graphs) == 4
    assert scenarios.count_steps(llm, npu.emulated, temperature=0)[1] == {
        "launches": 3,
        "synchronisations": 1,
    }


class WithRealTorchair(EmulatedNpu):
    def compile(self, method, options, cache):
        compiled = NpuDevice.compile(self, method, options, cache)

        def launch(step):
            with self.emulated.untracked():
                return compiled(step)

        return launch


@pytest.fixture
def frozen():
    """Gains a flag for each input of the converted graph."""
    return []


@pytest.fixture
def convert(emulate, load_emulated, monkeypatch, tmp_path, frozen):
    """Returns the nodes of the largest graph: each one's type and inputs, by its name."""
    converted = {}
    optimise = fx2ge_converter.GeConcreteGraph.optimize_graph_without_runtime

    def stop_before_the_engine(graph, *args, **kwargs):
        optimise(graph, *args, **kwargs)
        converted.update({node.name: (node.type, list(node.input)) for node in graph.graph.op})
        # torchair freezes no input on the host, where the emulated tensors really are.
        inputs = [replace(each, device_type="NPU") for each in graph._input_info_list]
        frozen.extend(fx2ge_converter.get_frozen_flag(inputs))
        raise SystemExit

    # These four call into CANN.
    monkeypatch.setattr(torch_npu.npu, "get_device_name", lambda: "Ascend910B3")
    monkeypatch.setattr(compat_ir, "is_cann_compat", lambda *args, **kwargs: "")
    monkeypatch.setattr(_torchair, "get_registered_ir_def", lambda kind: ("SUCCESS", [], [], []))
    monkeypatch.setattr(fx2ge_converter, "initialize_graph_engine", lambda *options: None)
    monkeypatch.setattr(
        fx2ge_converter.GeConcreteGraph, "optimize_graph_without_runtime", stop_before_the_engine
    )
    monkeypatch.setenv("TORCHAIR_CACHE_HOME", str(tmp_path))
    emulate(WithRealTorchair("a2"))

    def convert(model, **keys):
        with pytest.raises(SystemExit):
            load_emulated(model, **keys)
        return converted

    return convert


@pytest.mark.full
def test_it_converts_sliding_layers(convert, tmp_path):
    converted = convert(sliding.write(tmp_path / "model", "sliding-first"), dtype="float16", **torchair())
    assert Counter(kind for kind, _ in converted.values())["FusedInferAttentionScore"] == 3


@pytest.mark.parametrize(
    ("model", "attention_layers"),
    [("deepseek-v3", 3), pytest.param("qwen3.5-moe", 1, marks=pytest.mark.full)],
)
def test_it_converts_a_step_with_mtp(convert, checkpoint, tmp_path, model, attention_layers):
    _, settings = heads.add_head(checkpoint(model), tmp_path / "model", "mtp")
    converted = convert(tmp_path / "model", speculative_config=settings, **torchair())
    assert Counter(kind for kind, _ in converted.values())["FusedInferAttentionScore"] == attention_layers + 3


@pytest.mark.parametrize(
    ("model", "cached", "attention_layers"),
    [
        ("qwen3-64", True, 2),
        ("qwen3.5-moe", False, 1),
        pytest.param("llama-128", False, 2, marks=pytest.mark.full),
        pytest.param("deepseek-v3", False, 3, marks=pytest.mark.full),
        pytest.param("qwen2-48", False, 2, marks=pytest.mark.full),
        pytest.param("granite-moe", False, 2, marks=pytest.mark.full),
    ],
)
def test_the_real_torchair_converts_every_operator(convert, frozen, model, cached, attention_layers):
    converted = convert(model, **torchair(use_cached_graph=cached))
    counts = Counter(kind for kind, _ in converted.values())
    assert counts["FusedInferAttentionScore"] == attention_layers
    # A layer has at least four matrices and two norms, and the step's own inputs are never frozen.
    assert 6 * attention_layers <= sum(frozen) < len(frozen)

    def writes_in_place(node_type, at):
        targets = [inputs[at] for kind, inputs in converted.values() if kind == node_type]
        return sum(converted[target.split(":")[0]][0] in ("Data", "RefData") for target in targets)

    # Each write goes to the graph's own input. Anything between them would copy a whole cache in every step.
    assert writes_in_place("ScatterNdUpdate", 0) == 2 * attention_layers
    assert writes_in_place("RecurrentGatedDeltaRule", 4) == counts["RecurrentGatedDeltaRule"]
    assert counts["RecurrentGatedDeltaRule"] == 2 * ("3.5" in model)


def test_the_cache_folder_changes_with_whatever_the_graph_depends_on(
    emulate, load_emulated, monkeypatch, tmp_path
):
    def folder(model="llama-128", **keys):
        npu = emulate("a2")
        monkeypatch.setattr(npu, "compile", lambda method, options, cache: npu.caches.append(cache) or method)
        load_emulated(model, **torchair(use_cached_graph=True, graph_batch_sizes=[2]), **keys)
        return npu.caches[0]

    other_epsilon = checkpoints.write(tmp_path, "llama", **MODELS["llama-128"][1], rms_norm_eps=1e-3)
    assert folder() == folder()
    assert (
        len({folder(), folder(other_epsilon), folder(dtype="float16"), folder(num_gpu_blocks_override=41)})
        == 4
    )
