"""Calls into one LLM do not harm each other: not by keeping the engine, and not by being interrupted."""

import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

import npu_runtime
from npu_runtime import NpuError, SamplingParams
from tests.server.harness import wait_for

PATIENCE = 60
PACKAGE = str(Path(npu_runtime.__file__).parent)


def greedy(max_tokens):
    return SamplingParams(temperature=0, ignore_eos=True, max_tokens=max_tokens, logprobs=0)


def joined(parts):
    whole, *rest = parts
    for part in rest:
        whole.extend(part)
    return whole


def steps_of(llm):
    return llm.stats.eager_steps + llm.stats.replayed_steps


def open_calls_of(llm):
    return sum(not call.is_done for call in llm._shared._calls.copy())


@contextmanager
def before_each_step(llm, action):
    step = llm._engine.step

    def step_after_action():
        action()
        return step()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(llm._engine, "step", step_after_action)
        yield


@contextmanager
def sigint_handler(handler):
    previous = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.fixture(autouse=True)
def _ctrl_c_raises():
    """A test process that was started in the background ignores SIGINT."""
    with sigint_handler(signal.default_int_handler):
        yield


@pytest.fixture(scope="module")
def llm(load):
    return load(max_num_seqs=16)


@pytest.mark.parametrize("call", ["generate", "stream", "close"])
def test_a_call_waits_only_for_its_own_steps_however_many_threads_are_generating(load, call):
    llm = load(max_num_seqs=16)
    calls = {
        "generate": lambda: llm.generate([[7, 8]], greedy(3)),
        "stream": lambda: list(llm.stream([7, 8], greedy(3))),
        "close": llm.close,
    }
    has_returned = threading.Event()

    def wait_for_the_callers():
        """Steps run only while the threads wait for them, so a thread that is descheduled misses none."""
        callers = 12 if llm.stats.running < 12 else 13
        wait_for(lambda: has_returned.is_set() or open_calls_of(llm) >= callers)

    with ThreadPoolExecutor(12) as threads, before_each_step(llm, wait_for_the_callers):
        others = [threads.submit(llm.generate, [[5, 6]], greedy(100)) for _ in range(12)]
        wait_for(lambda: llm.stats.running == 12)
        before = steps_of(llm)
        calls[call]()
        waited = steps_of(llm) - before
        has_returned.set()
        answers = [other.result(PATIENCE) for other in others]
    assert before < 20
    assert waited < 12
    assert answers == [llm.generate([[5, 6]], greedy(100))] * 12


@contextmanager
def ctrl_c_at(bytecode):
    """Sends SIGINT before the package's bytecode of this number. Yields a list that holds how many ran."""
    count = [0]

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        frame.f_trace_opcodes = True
        if event == "opcode":
            count[0] += 1
            if count[0] == bytecode:
                signal.raise_signal(signal.SIGINT)
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        yield count
    finally:
        sys.settrace(previous)


NGRAM = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}


@pytest.mark.parametrize(
    ("keys", "places"),
    [
        ({}, 60),
        pytest.param({}, 1500, marks=pytest.mark.full),
        pytest.param(NGRAM, 300, marks=pytest.mark.full),
    ],
)
def test_ctrl_c_at_any_bytecode_leaves_the_other_streams_of_a_recurrent_model_exact(load, keys, places):
    llm = load("qwen3.5", **keys)
    (expected,) = llm.generate([[5, 6, 7]], greedy(12))

    def interrupt_a_neighbour(bytecode):
        stream = llm.stream([5, 6, 7], greedy(12))
        first = next(stream)
        # The interrupted call also removes this one.
        next(llm.stream([9], greedy(12)))
        was_raised = False
        try:
            with ctrl_c_at(bytecode) as count:
                llm.generate([[8, 9]], greedy(3))
        except KeyboardInterrupt:
            was_raised = True
        assert was_raised == (0 < bytecode <= count[0])
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        assert joined([first, *stream]) == expected, bytecode
        assert (llm.stats.running, llm.stats.waiting, llm.stats.kv_cache_usage) == (0, 0, 0)
        return count[0]

    total = interrupt_a_neighbour(0)
    assert total > places
    for bytecode in range(1, total, total // places):
        interrupt_a_neighbour(bytecode)


def test_ctrl_c_ends_a_call_after_the_step_that_is_running(llm):
    before = steps_of(llm)
    with before_each_step(llm, lambda: signal.raise_signal(signal.SIGINT)), pytest.raises(KeyboardInterrupt):
        llm.generate([[5, 6]], greedy(100))
    assert steps_of(llm) == before + 1


def test_ctrl_c_ends_a_call_that_waits_for_the_step_of_another_thread(llm):
    expected = llm.generate([[5, 6]], greedy(5))
    is_stepping, may_go_on = threading.Event(), threading.Event()

    def hang():
        if not is_stepping.is_set():
            is_stepping.set()
            wait_for(lambda: open_calls_of(llm) == 2)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        assert may_go_on.wait(PATIENCE)

    with ThreadPoolExecutor(1) as threads, before_each_step(llm, hang):
        other = threads.submit(llm.generate, [[5, 6]], greedy(5))
        assert is_stepping.wait(PATIENCE)
        with pytest.raises(KeyboardInterrupt):
            llm.generate([[7, 8]], greedy(100))
        may_go_on.set()
        assert other.result(PATIENCE) == expected
    assert (llm.stats.running, llm.stats.waiting) == (0, 0)


def test_a_second_ctrl_c_gets_out_of_a_stuck_step_and_fails_its_requests(llm, monkeypatch):
    expected = llm.generate([[5, 6]], greedy(5))
    stream = llm.stream([5, 6], greedy(50))
    next(stream)
    presses = []

    def hang():
        for press in range(3):
            presses.append(press)
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(llm._engine.replicas, "collect", hang)
        with pytest.raises(KeyboardInterrupt):
            llm.generate([[7, 8]], greedy(5))
    assert len(presses) == 2
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    with pytest.raises(NpuError, match="interrupted"):
        list(stream)
    assert llm.generate([[5, 6]], greedy(5)) == expected


def test_a_handler_of_the_program_runs_between_steps_and_may_use_the_engine(llm):
    expected = llm.generate([[5, 6]], greedy(5))
    presses, answers = [signal.SIGINT], []

    def handler(number, frame):
        answers.append(llm.generate([[5, 6]], greedy(5)))

    with (
        sigint_handler(handler),
        before_each_step(llm, lambda: presses and signal.raise_signal(presses.pop())),
    ):
        assert llm.generate([[5, 6]], greedy(5)) == expected
        assert signal.getsignal(signal.SIGINT) is handler
    assert answers == [expected]


def test_an_ignored_sigint_stays_ignored(llm):
    with sigint_handler(signal.SIG_IGN), before_each_step(llm, lambda: signal.raise_signal(signal.SIGINT)):
        assert len(llm.generate([[5, 6]], greedy(5))[0].token_ids) == 5
        assert signal.getsignal(signal.SIGINT) is signal.SIG_IGN
