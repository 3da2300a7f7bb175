"""A rank that fails, at any time, gives an error that names it, and leaves no process behind."""

import gc
import subprocess
import sys
import threading
import time
from contextlib import closing

import psutil
import pytest

from npu_runtime import ConfigError, SamplingParams, UnavailableError
from npu_runtime.distributed.heartbeat import LONGEST_SILENCE
from tests.server.harness import Server, text_of, wait_for, write_repository
from tests.support import checkpoints
from tests.support.ranks import layout, workers_under

LONG = {"max_tokens": 600, "ignore_eos": True}
SMALL = {"max_num_seqs": 2, "num_gpu_blocks_override": 80}


def listening_ports():
    return {each.laddr for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}


@pytest.mark.parametrize(
    ("stop", "message"),
    [
        (psutil.Process.kill, r"rank 1 died \(Killed\)"),
        pytest.param(psutil.Process.suspend, "a rank is gone", marks=pytest.mark.full),
    ],
    ids=["killed", "frozen"],
)
def test_a_lost_rank_fails_running_and_later_requests(load, stop, message):
    before = listening_ports()
    with closing(load("granite-moe", **SMALL, **layout(tp=2))) as llm:
        port = llm._engine.replicas._team._rendezvous.address.port
        assert {address.ip for address in listening_ports() - before} == {"127.0.0.1"}
        with pytest.raises(ConfigError, match="close the other engine first"):
            load(**layout(tp=2))
        stream = llm.stream("the", SamplingParams(**LONG))
        next(stream)
        stop(*workers_under())
        with pytest.raises(UnavailableError, match=message):
            list(stream)
        with pytest.raises(UnavailableError, match=message):
            llm.generate("the")
    assert not workers_under()
    # The heartbeat's thread may hold its group a little longer.
    wait_for(lambda: gc.collect() >= 0 and port not in {address.port for address in listening_ports()})


def test_a_rank_reads_only_its_own_experts(load, tmp_path):
    """The last expert is missing, which only the last rank can notice."""
    folder = checkpoints.write(tmp_path, "deepseek-v3")
    checkpoints.edit_tensors(
        folder, lambda tensors: tensors.pop("model.layers.2.mlp.experts.15.up_proj.weight")
    )
    with pytest.raises(ConfigError, match=r"rank 1 failed: .* has no tensor .*experts\.15"):
        load(folder, **SMALL, **layout(dp=2, ep=True))
    assert not workers_under()


@pytest.mark.full
def test_a_worker_that_dies_before_it_joins_fails_the_load(load):
    killer = threading.Thread(target=lambda: wait_for(workers_under) or workers_under()[0].kill())
    killer.start()
    with pytest.raises(ConfigError, match="rank 1 died"):
        load(**layout(tp=2))
    killer.join()


@pytest.mark.full
@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"])
def test_workers_end_with_their_engine(tiny, ending):
    program = (
        "import os, sys; from npu_runtime import LLM, EngineConfig\n"
        "llm = LLM(EngineConfig(model=sys.argv[1], tensor_parallel_size=2, max_num_seqs=2))\n"
        f"print(flush=True); input(); {ending}"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, tiny()], **pipes) as process:
        process.stdout.readline()
        (worker,) = workers_under(process.pid)
        process.communicate(b"\n", timeout=60)
    assert process.returncode == (0 if ending == "pass" else -9)
    wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.full
def test_a_worker_ends_if_its_engine_dies_before_it_joins(tiny):
    program = "import sys, npu_runtime as n; n.LLM(n.EngineConfig(model=sys.argv[1], tensor_parallel_size=2))"
    with subprocess.Popen([sys.executable, "-c", program, tiny()]) as process:
        wait_for(lambda: workers_under(process.pid))
        (worker,) = workers_under(process.pid)
        process.kill()
    wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.full
def test_an_idle_engine_outlives_the_longest_silence(load):
    with closing(load(**SMALL, **layout(dp=2))) as llm:
        time.sleep(LONGEST_SILENCE.total_seconds() + 2)
        assert all(each.finish_reason for each in llm.generate(["the", "a"]))
    assert not listening_ports()


def test_triton_serves_two_ranks_and_answers_unavailable_once_one_dies(tiny, load, tmp_path):
    settings = {"model": tiny("granite-moe"), "platform": "cpu", **SMALL, **layout(tp=2, ep=True)}
    params = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
    (expected,) = load("granite-moe").generate("the lazy dog", SamplingParams(**params))
    repository = write_repository(tmp_path, llm=settings)
    with Server("--model-repository", repository).wait_until_ready() as server, server.grpc() as stream:
        assert text_of(stream.ask("the lazy dog", stream=True, sampling_parameters=params)) == expected.text
        # So many answers that it is still running at the kill, however late that comes.
        stream.send("the", stream=True, sampling_parameters=LONG | {"n": 128})
        stream.receive()
        (worker,) = workers_under(server.process.pid)
        worker.kill()
        assert "rank 1 died" in stream.until_final()[-1].error
        assert "rank 1 died" in stream.ask("the")[-1].error
        assert stream.ask("the", return_error_code=True)[-1].error.startswith("[UNAVAILABLE]")
    assert server.process.returncode == 0
