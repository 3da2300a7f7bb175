"""Replicas that share experts take part in each other's steps."""

from npu_runtime import SamplingParams
from npu_runtime.platforms import group
from tests.distributed.noting_worker import NotedCollectives
from tests.support import checkpoints, routers
from tests.support.checkpoints import random_prompts
from tests.support.ranks import layout


def test_an_idle_replica_issues_the_same_collectives(load, load_on_two_hosts, tmp_path, monkeypatch):
    """Every token goes to rank 0, and the prompts are longer than the capacity."""
    folder, issued = checkpoints.write(tmp_path, "granite-moe", routers.make_skewed), []
    monkeypatch.setattr(group, "_collectives", NotedCollectives(issued.append))
    llm, worker = load_on_two_hosts("noting_worker", folder, **layout(dp=2, ep=True))
    alone, prompts = load(folder, enforce_eager=True), random_prompts(40, 30)
    short, long = (SamplingParams(temperature=0, max_tokens=count, ignore_eos=True) for count in (1, 6))
    # First the worker is idle, and then rank 0.
    for arguments in ((prompts[:1], long), (prompts, [short, long])):
        assert llm.generate(*arguments) == alone.generate(*arguments)
    llm.close()
    assert worker.stdout.read().split() == issued
    assert {"all_to_all_single", "all_gather_into_tensor"} < set(issued)
