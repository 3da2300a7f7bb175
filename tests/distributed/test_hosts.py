"""Two hosts, as two network namespaces that reach only each other."""

import os
import subprocess

import pytest

from npu_runtime import ConfigError, EngineConfig, SamplingParams
from npu_runtime.runner.worker import TorchrunPlace
from tests.server.harness import COMMAND, PATIENCE
from tests.support.ranks import layout, torchrun, write_settings

ADDRESSES = ("10.77.0.1", "10.77.0.2")


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@pytest.fixture
def hosts():
    """For each, the words that run a command on it."""
    names = [f"npu-test-{os.getpid()}-{side}" for side in "ab"]
    try:
        ip("netns", "add", names[0])
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("network namespaces need root and the ip command")
    try:
        ip("netns", "add", names[1])
        ip("link", "add", "wire", "netns", names[0], "type", "veth", "peer", "wire", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/30", "dev", "wire")
            for link in ("lo", "wire"):
                ip("-n", name, "link", "set", link, "up")
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            ip("netns", "delete", name)


@pytest.mark.full
def test_four_ranks_on_two_hosts(hosts, tiny, load, tmp_path):
    folder, prompt = tiny("qwen3.5-moe"), "the quick brown fox jumps over a lazy dog"
    keys = {"nnodes": 2, "master_addr": ADDRESSES[0], "max_num_seqs": 2, **layout(tp=2, dp=2, ep=True)}
    settings = write_settings(tmp_path / "model.json", model=folder, platform="cpu", **keys)
    (expected,) = load(folder).generate(prompt, SamplingParams(temperature=0, max_tokens=20))
    with torchrun(
        2, 29500, "--no-python", COMMAND, "worker", f"{ADDRESSES[0]}:29501", prefix=hosts[1]
    ) as job:
        command = [*hosts[0], COMMAND, "generate", settings, prompt, "--raw", "--max-tokens=20"]
        answer = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=PATIENCE).stdout
    assert answer.decode() == expected.text + "\n"
    assert job.returncode == 0


def test_a_torchrun_job_of_the_wrong_size_is_refused():
    config = EngineConfig(model="m", nnodes=3, master_addr="a", **layout(tp=4, dp=3))
    assert TorchrunPlace(rank=5, world_size=8, local_world_size=4).rank_in(config) == 9
    with pytest.raises(ConfigError, match="needs --nnodes 2 --nproc-per-node 4"):
        TorchrunPlace(rank=0, world_size=4, local_world_size=4).rank_in(config)
