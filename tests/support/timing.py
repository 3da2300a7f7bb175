"""Takes the host's speed out of the engine's decisions, so that a test gets the same steps on every run."""

from concurrent.futures import ThreadPoolExecutor, wait
from itertools import count
from types import SimpleNamespace

from npu_runtime.engine.pacer import Pacer


class _WaitingExecutor(ThreadPoolExecutor):
    """A task still runs on another thread, but has ended when `submit` returns."""

    def submit(self, *task):
        future = super().submit(*task)
        wait([future])
        return future


def wait_for_adapter_files(monkeypatch):
    """Engines that load after this run no step while an adapter is read."""
    monkeypatch.setattr("npu_runtime.runner.adapter_loader.ThreadPoolExecutor", _WaitingExecutor)


def wait_for_slow_matchers(monkeypatch):
    """Engines that load after this run no step while a grammar matcher works on another thread."""
    monkeypatch.setattr("npu_runtime.engine.matchers.ThreadPoolExecutor", _WaitingExecutor)


def pace_by_made_up_times(monkeypatch):
    """A decode step takes a millisecond, and each hundred tokens of a prefill take one more."""
    record = Pacer.record

    def record_made_up(pacer, load, prefill_tokens, seconds):
        record(pacer, load, prefill_tokens, (1 + prefill_tokens / 100) / 1000)

    monkeypatch.setattr(Pacer, "record", record_made_up)


def train_by_steps(monkeypatch):
    """A second of training is 64 readings of the clock, and so about as many steps."""
    clock = SimpleNamespace(monotonic=count(0, 1 / 64).__next__)
    for module in ("train", "recorder"):
        monkeypatch.setattr(f"npu_runtime.training.{module}.time", clock)
