"""Emulated chips in several real processes, each of which counts as a host."""

from contextlib import closing

import pytest

from tests.ascend.conftest import write
from tests.emulator import scenarios
from tests.support import oracle, prompt_logprobs, routers
from tests.support.ports import reserve_port
from tests.support.ranks import layout, record_strategies, torchrun, workload

WIDE = {"hidden_size": 1024, "initializer_range": 0.04, "num_attention_heads": 4, "num_key_value_heads": 4}
EXTRA_KEYS = {
    "graph": {},
    "ngram": {"speculative_config": {"method": "ngram", "prompt_lookup_min": 1, **scenarios.FIXED_DEPTH}},
    # MC2's capacity follows `max_num_seqs`, and bounds the pieces.
    "pieces": {
        "max_num_seqs": 32,
        "compilation_config": {"cudagraph_mode": "PIECEWISE", "cudagraph_capture_sizes": [8, 100]},
    },
    "eager": {"enforce_eager": True},
    "torchair": {"additional_config": {"torchair_graph_config": {"enabled": True, "graph_batch_sizes": [5]}}},
}
MC2, GATHER = {"MC2", "all-to-all"}, {"all-gather"}


def case(chip, model, strategies, *, mode="graph", full=True, skewed=False, **sizes):
    name = "-".join(
        [chip, model, mode, *(f"{key}{value:d}" for key, value in sizes.items()), *["skewed"] * skewed]
    )
    return pytest.param(
        chip, model, layout(**sizes), mode, skewed, strategies, id=name, marks=[pytest.mark.full] * full
    )


CASES = [
    case("a3", "deepseek-v3", MC2, tp=2, ep=True),
    case("310p", "qwen3.5-moe", GATHER, tp=2, ep=True),
    case("a3", "granite-moe", MC2, dp=2, ep=True, skewed=True, full=False),
    case("a3", "granite-moe", MC2, tp=2, dp=2, ep=True, skewed=True, mode="eager"),
    case("a3", "qwen3-moe", MC2, tp=2, dp=2, ep=True),
    case("a3", "qwen3-moe", MC2, tp=2, ep=True, mode="torchair"),
    case("a2", "qwen3-moe", GATHER, dp=2, ep=True, skewed=True),
    case("a3", "granite-moe", MC2, tp=2, ep=True, mode="ngram"),
    case("a2+mc2", "qwen3-moe", {"MC2", "all-gather"}, tp=2, ep=True),
    case("310p", "granite-moe", GATHER, dp=2, ep=True, skewed=True),
    case("a2", "deepseek-v3", GATHER, tp=2, dp=2),
    case("a3", "granite-moe", MC2, tp=2, dp=2, ep=True, mode="pieces"),
    case("310p", "qwen3.5-moe", GATHER, dp=2, ep=True, mode="pieces"),
    case("310p", "qwen3.5-moe", GATHER, tp=2),
    case("a3", "gpt-oss", MC2, tp=2, ep=True),
    case("a2", "minimax-m2", GATHER, tp=2),
    case("a3", "glm-5.2", MC2, tp=2, ep=True),
]


@pytest.mark.parametrize(("chip", "model", "sizes", "mode", "skewed", "strategies"), CASES)
def test_ranks_agree_with_transformers(
    emulate, load_emulated, tmp_path, monkeypatch, chip, model, sizes, mode, skewed, strategies
):
    router = routers.make_skewed if skewed else routers.make_decisive
    folder = write(tmp_path, model, router, **WIDE if chip == "a3" else {})
    ranks = sizes["tensor_parallel_size"] * sizes["data_parallel_size"]
    port, torchrun_port = reserve_port(), reserve_port()
    hosts = {"nnodes": ranks, "master_addr": "127.0.0.1", "master_port": port}
    memory, (prompts, params) = emulate(chip).emulated, workload()
    worker = ["-m", "tests.ascend.emulated_worker", chip, f"127.0.0.1:{port}"]
    seen = record_strategies(monkeypatch)
    settings = {"dtype": "float16", "num_gpu_blocks_override": None, **sizes, **hosts, **EXTRA_KEYS[mode]}
    with (
        torchrun(ranks - 1, torchrun_port, *worker) as job,
        closing(load_emulated(folder, **settings)) as llm,
    ):
        completions = llm.generate(prompts, params)
        assert (llm.stats.replayed_steps > 0) == (mode != "eager")
        assert seen == strategies
        assert (memory.calls["npu_moe_distribute_combine_v2"] > 0) == ("MC2" in strategies)
        assert scenarios.count_steps(llm, memory, temperature=0)[1]["synchronisations"] == 1
        (scored,) = llm.generate(prompts[3:4], prompt_logprobs.scoring(max_tokens=1))
    assert job.returncode == 0
    prompt_logprobs.check_prompt(folder, prompts[3], scored.prompt_logprobs, 3, "float16")
    for prompt, completion in zip(prompts, completions, strict=True):
        oracle.check_greedy_completion(folder, "float16", oracle.TOLERANCES["float16"], prompt, completion)
