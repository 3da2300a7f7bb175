"""Every request that the engine's thread takes gets exactly one last update."""

import queue
import threading

import pytest

from npu_runtime import EngineConfig, NpuError, SamplingParams
from npu_runtime.engine.engine import Engine
from npu_runtime.engine.thread import EngineThread
from npu_runtime.errors import UnavailableError
from npu_runtime.runner.replicas import Replicas
from tests.server.harness import wait_for


class Harness:
    def __init__(self, folder):
        self.engine = Engine(EngineConfig(model=folder, max_num_seqs=2))
        self.updates = queue.SimpleQueue()
        self.thread = EngineThread(
            self.engine, lambda updates: [self.updates.put(update) for update in updates]
        )

    def request(self, max_tokens=3):
        return self.engine.intake.accept("the", SamplingParams(max_tokens=max_tokens, ignore_eos=True))[0]

    def outcome(self, request):
        self.thread.submit([request])
        while True:
            updated, update = self.updates.get(timeout=60)
            assert updated is request
            if isinstance(update, NpuError):
                return update
            if update.finish_reason:
                return update.finish_reason


@pytest.fixture
def harness(tiny):
    harness = Harness(tiny())
    yield harness
    harness.thread.stop(0)
    assert harness.updates.empty()


def test_a_failed_step_fails_its_requests_and_the_engine_serves_on(harness):
    corrupt = harness.request()
    corrupt.sequence.token_ids[0] = 10**6
    assert "outside the vocabulary" in str(harness.outcome(corrupt))
    assert harness.outcome(harness.request()) == "length"


def test_after_a_fault_outside_a_step_requests_are_refused_and_never_hang(harness):
    corrupt = harness.request()
    corrupt.sequence.token_ids = None
    assert isinstance(harness.outcome(corrupt), UnavailableError)
    assert isinstance(harness.outcome(harness.request()), UnavailableError)


def test_a_lost_rank_ends_requests_while_a_step_is_stuck(tiny, monkeypatch):
    """As when a device waits in a collective for a rank that is gone."""
    listeners, stuck, released = [], threading.Event(), threading.Event()
    monkeypatch.setattr(Replicas, "on_loss", lambda replicas, action: listeners.append(action))
    harness = Harness(tiny())
    step = harness.engine.step
    monkeypatch.setattr(harness.engine, "step", lambda: stuck.set() or (released.wait() and step()))
    running, loss = harness.request(), UnavailableError("rank 1 died")
    harness.thread.submit([running])
    stuck.wait()
    listeners[0](loss)
    assert harness.updates.get(timeout=60) == (running, loss)
    assert harness.outcome(harness.request()) is loss
    assert harness.thread.is_broken
    harness.thread.stop(0)
    released.set()


@pytest.mark.parametrize(("drain_seconds", "all_finish"), [(300, True), (0, False)])
def test_stopping_ends_each_request_once(harness, monkeypatch, drain_seconds, all_finish):
    requests = [harness.request(max_tokens=300) for _ in range(20)]
    step = harness.engine.step

    def step_unless_it_outruns_the_deadline():
        if not all_finish and requests[-1].sequence.num_generated:
            wait_for(lambda: not harness.thread._live)
        return step()

    monkeypatch.setattr(harness.engine, "step", step_unless_it_outruns_the_deadline)
    for request in requests:
        harness.thread.submit([request])
    harness.thread.stop(drain_seconds)
    updates = [harness.updates.get() for _ in range(harness.updates.qsize())]
    failed = [request for request, update in updates if isinstance(update, UnavailableError)]
    finished = [request for request, update in updates if getattr(update, "finish_reason", None)]
    assert sorted(failed + finished, key=id) == sorted(requests, key=id)
    assert (not failed) == all_finish


def test_a_drain_ends_requests_while_a_step_is_stuck(harness, monkeypatch):
    stuck, released, step = threading.Event(), threading.Event(), harness.engine.step
    monkeypatch.setattr(harness.engine, "step", lambda: stuck.set() or (released.wait() and step()))
    harness.thread.submit([harness.request()])
    stuck.wait()
    harness.thread.drain(0)
    assert "shutting down" in str(harness.updates.get(timeout=60)[1])
    released.set()


def test_a_panic_in_native_code_hangs_no_request(harness, monkeypatch):
    def panic():
        raise BaseException("as pyo3 raises it")

    monkeypatch.setattr(harness.engine, "step", panic)
    assert isinstance(harness.outcome(harness.request()), UnavailableError)


def test_a_cancellation_that_overtakes_its_request_leaves_nothing_in_the_engine(harness):
    released, overtaken = threading.Event(), harness.request(max_tokens=300)
    harness.thread._commands.put(released.wait)
    harness.thread.cancel(overtaken)
    harness.thread.submit([overtaken])
    released.set()
    assert harness.outcome(harness.request()) == "length"
    assert not harness.engine.has_work
