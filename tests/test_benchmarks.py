"""What the benchmarks count, and how they go on after a peer fails. Nothing here times anything."""

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.contenders import OURS
from benchmarks.drivers import Driver
from benchmarks.model_work import ModelWork
from benchmarks.peers import Entrant, Setup
from benchmarks.report import Entry, Group, Results, publish
from benchmarks.workloads import CASES
from npu_runtime import EngineConfig
from npu_runtime.engine.engine import Engine
from tests.support import checkpoints

# The kernels pad none of these sizes, except the router's eight outputs.
_SIZES = {"vocab_size": 320, "hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4}
_ROUTER_PADDING = 2 * (64 - 8) * 128


def test_a_token_counts_its_own_experts_and_the_tied_embedding_once(tmp_path):
    folder = checkpoints.write(tmp_path, "granite-moe", **_SIZES)
    matrices = {name: each for name, each in load_file(folder / "model.safetensors").items() if each.ndim > 1}
    # A token uses two of the eight experts, which are stacked.
    used = sum(each.numel() // 4 if each.ndim == 3 else each.numel() for each in matrices.values())
    norms = 5 * 128
    config = EngineConfig(model=str(folder), platform="cpu", dtype="float32", enforce_eager=True)
    work = ModelWork(Engine(config).runner.model)
    assert work.row_operations(work.model) == 2 * used
    assert work.token_bytes() == torch.float32.itemsize * (used + norms + _ROUTER_PADDING)


@pytest.mark.parametrize(
    ("on_decode", "cell"),
    [("kill -ILL $$", "crashed (SIGILL)"), ("exit 1", "failed"), ("read -r never", "timed out")],
)
def test_a_peer_that_fails_one_case_is_reported_there_and_runs_the_next(tmp_path, on_decode, cell):
    script = f'while read -r word rest; do if [ "$word" = decode ]; then {on_decode}; fi; echo 2 >&"$0"; done'
    setup = Setup(lambda: Driver(["bash", "-c", script], [], {}, timeout=2), files=[])
    cases = [CASES["batch"], CASES["prefill"]]
    entrant = Entrant("peer", dict.fromkeys(cases, setup), vocab_size=100)
    for case in cases:
        entrant.warm_up(case, rounds=1)
        entrant.run_round(case, 0)
    entrant.close()

    ours = Entry(rates={case.name: [512.0] for case in cases})
    group = Group(
        "model", 16, 1, 512, matmul_rates=[1024.0], entries={OURS: ours, "llama.cpp": entrant.entry}
    )
    publish(Results("a CPU", [group]), tmp_path)
    assert f"| 512 ({cell}) | 512 (2.00) | 50% |" in (tmp_path / "peers.md").read_text()
