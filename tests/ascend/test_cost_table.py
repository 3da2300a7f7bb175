"""The table of what a decode step costs: each of its columns can miss, and at released sizes none does."""

import json
import os
from pathlib import Path

import pytest
import torch

from npu_runtime import EngineConfig, SamplingParams
from npu_runtime.checkpoint.architecture import Architecture
from npu_runtime.diagnostics.needs import Load
from npu_runtime.platforms.ascend.operators import AscendOperators
from npu_runtime.platforms.ascend.traits import AscendTraits
from npu_runtime.step import EVERY_OPTION
from tests.ascend.costs import table, vllm_ascend
from tests.ascend.costs.kernels import Unit
from tests.ascend.costs.measure import measure
from tests.ascend.costs.meta_npu import Call
from tests.ascend.costs.meta_rank import MetaRank, start_rank
from tests.ascend.costs.tally import Tally

# A folder of released models' config.json files, each named OWNER--MODEL.json.
CONFIGS_VARIABLE = "RELEASED_CONFIGS"

DENSE = {
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "vocab_size": 4096,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 8192,
}
EXPERTS = DENSE | {
    "model_type": "qwen3_moe",
    "num_experts": 64,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1024,
}
KV_BYTES_PER_TOKEN = 4 * 2 * 4 * 128 * 2
THEIR_LAYERS = vllm_ascend.LAYERS["Qwen3-8B, A2"] | vllm_ascend.LAYERS["Qwen3-30B-A3B, 2 x A2"]
SLOW, NEEDLESS, BYTES, KERNELS, TOKENS = table.COLUMNS


@pytest.fixture
def costs_of(tmp_path):
    def costs_of(model=DENSE, sizes=(1, 32), total_bytes=None, **keys):
        (tmp_path / "config.json").write_text(json.dumps(model))
        usual = {
            "platform": "ascend_a2",
            "max_num_seqs": 32,
            "compilation_config": {"cudagraph_capture_sizes": sizes},
        }
        return measure(EngineConfig(model="m", **usual | keys), Architecture(tmp_path), total_bytes)

    return costs_of


def misses(costs):
    cells = zip(table.COLUMNS, table.judge(costs, THEIR_LAYERS), strict=True)
    return {column: cell.text for column, cell in cells if not cell.holds}


def test_a_sound_model_misses_nothing(costs_of):
    costs = costs_of()
    assert misses(costs) == {}
    for step in costs.steps.values():
        assert step.is_replayed
        assert step.needed_bytes < step.moved_bytes
        assert sum(operator == "npu_swiglu" for operator, _ in step.kernels) == 4


def test_a_kernel_on_the_ai_cpu_is_named_and_lengthens_its_layer(costs_of, monkeypatch):
    swiglu = AscendOperators.swiglu

    def with_int64_cumsum(ops, x):
        torch.empty(8, dtype=torch.int64, device=x.device).cumsum(0)
        return swiglu(ops, x)

    monkeypatch.setattr(AscendOperators, "swiglu", with_int64_cumsum)
    assert misses(costs_of()) == {
        SLOW: "4 `Cumsum` in `cumsum` (AI CPU)",
        KERNELS: "attention + MLP: 14 / 13",
    }


def test_attention_over_the_whole_block_table_grows(costs_of):
    assert "`index_select` grows by" in misses(costs_of(fallback_operators="paged_attention"))[NEEDLESS]


def test_a_graph_with_every_option_works_for_unused_ones(costs_of, monkeypatch):
    monkeypatch.setattr(AscendTraits, "graph_variants", (EVERY_OPTION,))
    found = misses(costs_of())[NEEDLESS]
    assert all(f"option `{name}`" in found for name in ("banned", "penalised", "random", "scored"))


def test_padding_rows_move_experts_that_are_not_needed(costs_of):
    costs = costs_of(EXPERTS, sizes=[32])
    alone, full = costs.steps[1, "greedy"], costs.steps[32, "greedy"]
    stack = 4 * 64 * 3 * 2048 * 1024 * 2
    for step in (alone, full):
        moved = step.bytes_by_operator()["npu_grouped_matmul"]
        assert moved == pytest.approx(stack * (1 - (60 / 64) ** 32), rel=0.01)
    assert full.moved_bytes < 1.05 * full.needed_bytes
    assert misses(costs).keys() == {BYTES}


def test_mc2_sends_no_padding_row_of_an_idle_replica(costs_of):
    layout = {"tensor_parallel_size": 2, "data_parallel_size": 2, "enable_expert_parallel": True}
    costs = costs_of(EXPERTS, sizes=[16], platform="ascend_a3", **layout)
    moved = costs.steps[1, "greedy"].bytes_by_operator()
    # One of a token's four experts is on this rank.
    assert moved["npu_grouped_matmul"] == pytest.approx(4 * 3 * 2048 * 1024 * 2, rel=0.01)
    assert moved["npu_moe_distribute_dispatch_v2"]
    # MC2's communicator, the tensor-parallel one, and that of a prefill's all-to-all.
    assert costs.memory.collectives == 3 * 2 * 200 << 20


@pytest.mark.parametrize("overcommits", [False, True])
def test_a_small_device_holds_too_few_tokens(costs_of, monkeypatch, overcommits):
    if overcommits:
        monkeypatch.setattr(AscendTraits, "cache_budget", lambda traits, memory, *reserves: memory.total)
    costs = costs_of(total_bytes=1100 << 20)
    assert misses(costs).keys() == {TOKENS}
    memory = costs.memory
    weights = 2 * (4 * 2048 * (40 * 128 + 3 * 8192) + 2 * 4096 * 2048)
    # A prefill holds at least the output of the MLP's first matmul.
    assert memory.eager_step > 2048 * 2 * 8192 * 2 > memory.graph_pool > 0
    assert weights + memory.eager_step + memory.cached_tokens * KV_BYTES_PER_TOKEN < memory.total


class _EmulatedRank(MetaRank):
    def _run(self, batch, depth, log):
        self.npu.emulated.ran.clear()
        self.runner.launch(batch, depth)
        self.runner.collect()
        return self.npu.emulated.ran


@pytest.mark.parametrize(
    ("chip", "model"), [("a2", "deepseek-v3"), pytest.param("310p", "qwen3.5-moe", marks=pytest.mark.full)]
)
def test_the_chip_without_memory_runs_the_kernels_of_the_emulated_one(
    emulate, load_emulated, checkpoint, chip, model
):
    load, params = Load(2, context=20), SamplingParams(temperature=1, top_p=0.9)
    npu = emulate(chip)
    runner = load_emulated(model, check_operators=False)._engine.runner
    emulated = _EmulatedRank(runner, npu).decode(load, params)
    config = runner.platform.traits.config.model_copy(update={"platform": f"ascend_{chip}"})
    counted = Tally()
    with start_rank(config, Architecture(checkpoint(model))) as rank:
        for call in rank.decode(load, params):
            if isinstance(call, Call):
                counted.add(call.operator, call.kernels)
    assert counted.kernels[Unit.AI_CORE] == emulated.kernels[Unit.AI_CORE] > 0
    assert counted.bytes[Unit.AI_CORE] == emulated.bytes[Unit.AI_CORE]


def test_the_command_marks_a_miss_and_fails(tmp_path, capsys, monkeypatch):
    config_file, settings, _ = table.SET_UPS["Qwen3-8B, A2"]
    (tmp_path / config_file).write_text(json.dumps(DENSE))
    cramped = settings | {"num_gpu_blocks_override": 300, "enforce_eager": True}
    monkeypatch.setattr(table, "SET_UPS", {"Qwen3-8B, A2": table.SetUp(config_file, cramped)})
    assert table.main([str(tmp_path), "8b", "--kernels"]) == 1
    printed = capsys.readouterr().out
    assert printed.endswith("| **Missed:** 38,400 |\n")
    assert "npu_fused_infer_attention_score" in printed


@pytest.mark.full
@pytest.mark.skipif(CONFIGS_VARIABLE not in os.environ, reason=f"{CONFIGS_VARIABLE} is not set")
@pytest.mark.parametrize("name", table.SET_UPS)
def test_the_targets_hold_at_released_sizes_as_the_docs_say(monkeypatch, name):
    # An earlier engine in this process may have set it, to a size that is too small for these set-ups.
    monkeypatch.delenv("HCCL_BUFFSIZE", raising=False)
    costs = table.measure_set_up(Path(os.environ[CONFIGS_VARIABLE]), name)
    cells = table.judge(costs, vllm_ascend.LAYERS[name])
    header, _, row = table.markdown({table.label(name, costs): cells}).splitlines()
    assert all(cell.holds for cell in cells), row
    assert {header, row} <= set((Path(__file__).parents[2] / "docs" / "ascend.md").read_text().splitlines())
