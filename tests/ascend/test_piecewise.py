"""Steps with a prefill, which replay in pieces around attention."""

from dataclasses import replace
from pathlib import Path

import pytest

from npu_runtime import ConfigError, EngineConfig, SamplingParams
from npu_runtime.platforms.registry import create_traits
from npu_runtime.runner.operator_sizes import TYPICAL_MODEL
from tests.ascend.test_engine import OLDER_NNAL
from tests.emulator import piecewise
from tests.support import checkpoints, sliding
from tests.support.checkpoints import random_prompts

FULL = pytest.mark.full
MANUAL = Path(__file__).parents[2] / "docs" / "ascend.md"
TORCHAIR = {"additional_config": {"torchair_graph_config": {"enabled": True}}}


@pytest.mark.parametrize(
    ("chip", "lacks", "model"),
    [
        ("a2", (), "qwen3.5-moe"),
        ("310p", (), "qwen3-64"),
        pytest.param("a3", (), "deepseek-v3", marks=FULL),
        pytest.param("a3", (), "llama3-256", marks=FULL),
        pytest.param("310p", (), "qwen3.5-moe", marks=FULL),
        pytest.param("310p", OLDER_NNAL, "granite-moe", marks=FULL),
    ],
)
def test_mixed_steps_agree_with_transformers(emulate, load_emulated, checkpoint, chip, lacks, model):
    emulate(chip, lacks=lacks)
    piecewise.check_mixed_steps(load_emulated(model, **piecewise.IN_PIECES), checkpoint(model))


@pytest.mark.parametrize("chip", ["a2", pytest.param("310p", marks=FULL)])
def test_each_layer_attends_through_its_own_block_table(emulate, load_emulated, tmp_path, chip):
    emulate(chip)
    folder = sliding.write(tmp_path, "sliding-first", head_dim=64)
    llm = load_emulated(folder, dtype="float16", **piecewise.IN_PIECES)
    sliding.check_answers(llm, folder, random_prompts(15, 270), 4, "float16")
    assert llm.stats.eager_steps == 0


def traits_of(platform, layers, **keys):
    config = EngineConfig(model="unused", platform=platform, **keys)
    return create_traits(config, replace(TYPICAL_MODEL, layers=layers))


@pytest.mark.parametrize(
    ("platform", "layers", "ranks", "whole_graphs", "sizes"),
    [
        ("ascend_a2", 36, 1, 64, [32, 64, 128, 192, 256, 320, 384]),
        # A whole graph takes 12 of the 1,800 streams, and each of the 65 pieces takes 9.
        ("ascend_a2", 64, 8, 64, [128]),
        ("ascend_a2", 64, 8, 0, [64, 128, 256]),
        ("ascend_a2", 64, 8, 102, []),
        # A size takes 390 of the 900 events, whether it is whole or in pieces.
        ("ascend_310p", 64, 2, 2, []),
        ("ascend_310p", 64, 2, 1, [128]),
    ],
)
def test_pieces_get_the_room_that_decode_graphs_leave(platform, layers, ranks, whole_graphs, sizes):
    traits = traits_of(platform, layers, tensor_parallel_size=ranks)
    assert traits.plan_piecewise_sizes(2048, whole_graphs) == sizes


def test_torchair_compiles_no_pieces():
    assert traits_of("ascend_a2", 4, **TORCHAIR).plan_piecewise_sizes(2048, 0) == []
    with pytest.raises(ConfigError, match="torchair compiles only whole decode steps"):
        traits_of("ascend_a2", 4, compilation_config={"cudagraph_mode": "PIECEWISE"}, **TORCHAIR)


@pytest.mark.parametrize("chip", ["a2", pytest.param("310p", marks=FULL)])
def test_the_launches_of_an_arrival_in_the_docs_are_true(emulate, load_emulated, tmp_path, chip):
    """The layers are Qwen3-8B's in number, kind and head size. Their widths change no launch."""
    folder = checkpoints.write(tmp_path, "qwen3", head_dim=128, intermediate_size=96, num_hidden_layers=36)
    memory = emulate(chip).emulated
    llm = load_emulated(
        folder, compilation_config={"cudagraph_mode": "PIECEWISE", "cudagraph_capture_sizes": [32]}
    )
    engine = llm._engine
    greedy = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)

    def count_arrival(first, second):
        """The launches of the step in which the second prompt joins the first one's stream."""
        requests = [engine.intake.accept(prompt, greedy)[0] for prompt in (first, second)]
        engine.add(requests[0])
        engine.step()
        engine.add(requests[1])
        memory.counts.clear()
        assert engine.step() == requests
        assert memory.counts["synchronisations"] == 1
        for request in requests:
            engine.remove(request)
        return memory.counts["launches"]

    prompts = random_prompts(5, 16, 6, 15)
    in_pieces = count_arrival(*prompts[:2])
    engine.runner.piecewise_graphs = []
    eager = count_arrival(*prompts[2:])
    family = "310P" if chip == "310p" else "A2, A3"
    assert f"| {family} | {eager} | {in_pieces} |" in MANUAL.read_text().splitlines()
