"""A step that hangs on the only device ends in UNAVAILABLE."""

import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest

from npu_runtime import SamplingParams, UnavailableError
from npu_runtime.distributed import heartbeat
from npu_runtime.engine.thread import EngineThread
from npu_runtime.runner.runner import Runner

PATIENCE = 60
LIMIT = timedelta(seconds=1)
STUCK = "a step has not ended within 1 s"
PARAMS = SamplingParams(max_tokens=8, ignore_eos=True)
ON_A_DEVICE = {"platform": "emulated_cuda", "enforce_eager": True, "check_operators": False}


@pytest.fixture
def hang(monkeypatch):
    """Makes a method of the runner wait for `hang.ends`. `hang.began` tells when it does."""

    def hang(method):
        real = getattr(Runner, method)

        def hanging(runner, *arguments):
            hang.began.set()
            hang.ends.wait(PATIENCE)
            return real(runner, *arguments)

        monkeypatch.setattr(Runner, method, hanging)
        monkeypatch.setattr(heartbeat, "LONGEST_STEP", LIMIT)
        # Time passes only with the hang, so no step before it is overdue on a slow host.
        clock = SimpleNamespace(monotonic=lambda: 2 * LIMIT.total_seconds() * hang.began.is_set())
        monkeypatch.setattr(heartbeat, "time", clock)

    hang.began = threading.Event()
    hang.ends = threading.Event()
    yield hang
    hang.ends.set()


@pytest.mark.parametrize("method", ["launch", "collect", "take_expert_load"])
def test_the_engine_thread_fails_the_requests_and_later_ones(gpu, load, hang, method):
    engine = load("qwen3-moe", num_gpu_blocks_override=20, **ON_A_DEVICE)._engine
    updates = queue.SimpleQueue()
    thread = EngineThread(engine, lambda given: [updates.put(each) for _, each in given])
    hang(method)
    for _ in ("the request of that step", "a later one"):
        thread.submit(engine.intake.accept("the", PARAMS))
        while not isinstance(update := updates.get(timeout=PATIENCE), UnavailableError):
            assert not update.finish_reason
        assert STUCK in str(update)
    assert hang.began.is_set()
    assert thread.is_broken
    thread.stop(0)


def test_in_the_python_api_only_the_stuck_call_waits(gpu, load, hang):
    llm = load(num_gpu_blocks_override=20, **ON_A_DEVICE)
    hang("collect")
    stuck = ThreadPoolExecutor().submit(llm.generate, "the", PARAMS)
    assert hang.began.wait(PATIENCE)
    with pytest.raises(UnavailableError, match=STUCK):
        llm.generate("a", PARAMS)
    llm.close()
    assert not stuck.done()
    hang.ends.set()
    for call in (stuck.result, lambda: llm.generate("a", PARAMS)):
        with pytest.raises(UnavailableError, match=STUCK):
            call()


def test_a_long_step_on_the_cpu_is_no_hang(load, hang):
    llm = load()
    hang("collect")
    slow = ThreadPoolExecutor().submit(llm.generate, "the", PARAMS)
    assert hang.began.wait(PATIENCE)
    time.sleep(LIMIT.total_seconds() + 2 * heartbeat.INTERVAL_SECONDS)
    hang.ends.set()
    assert slow.result(PATIENCE)[0].finish_reason == "length"
