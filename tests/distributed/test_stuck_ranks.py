"""A rank on another host cannot be killed from here, and one that hangs closes no connection."""

import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from npu_runtime import SamplingParams, UnavailableError
from npu_runtime.distributed import heartbeat
from tests.support.ranks import layout

PATIENCE = 60


@pytest.fixture
def generating(load_on_two_hosts):
    """Returns an engine, its worker, and the future of a call that is waiting for that worker."""

    def start(sizes):
        llm, worker = load_on_two_hosts("stuck_worker", **sizes)
        answer = ThreadPoolExecutor().submit(llm.generate, ["the", "a"], SamplingParams(ignore_eos=True))
        assert worker.stdout.readline() == "stuck\n"
        return llm, worker, answer

    return start


@pytest.mark.parametrize("sizes", [layout(tp=2), pytest.param(layout(dp=2), marks=pytest.mark.full)])
def test_a_step_that_never_ends_fails_its_requests_and_ends_the_worker(generating, monkeypatch, sizes):
    monkeypatch.setattr(heartbeat, "LONGEST_STEP", timedelta(seconds=3))
    _, worker, answer = generating(sizes)
    with pytest.raises(UnavailableError, match="a step has not ended within 3 s"):
        answer.result(PATIENCE)
    assert worker.wait(PATIENCE) == 1


@pytest.mark.full
@pytest.mark.parametrize("sizes", [layout(tp=2), layout(dp=2)])
def test_a_silent_host_fails_the_call_that_waits_for_it(generating, sizes):
    _, worker, answer = generating(sizes)
    worker.send_signal(signal.SIGSTOP)
    with pytest.raises(UnavailableError, match="a rank is gone"):
        answer.result(PATIENCE)


@pytest.mark.full
def test_an_unload_does_not_wait_for_a_stuck_step(generating):
    llm, worker, answer = generating(layout(tp=2))
    llm._engine.replicas.close()
    with pytest.raises(UnavailableError, match="the engine is closed"):
        answer.result(PATIENCE)
    assert worker.wait(PATIENCE) == 1
