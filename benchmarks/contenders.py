"""What a measured engine offers, and ours as one. Each has its own process, threads and memory."""

import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from benchmarks.workloads import Case, Rows

if TYPE_CHECKING:
    from npu_runtime.engine.request import Request

OURS = "triton-npu"


class Contender(Protocol):
    def reserve(self, case: Case, longest: int) -> None:
        """Makes ready for the case's streams, of up to `longest` tokens each."""

    def prefill(self, prompts: Rows) -> float:
        """Drops the earlier streams. Returns the seconds until each prompt has its first token."""

    def decode(self, fed: Rows) -> float:
        """The seconds for a step for each of a row's tokens, which take the place of the sampled ones."""

    def describe(self) -> str: ...

    def peak_bytes(self) -> int: ...

    def close(self) -> None: ...


class ModelFacts(NamedTuple):
    token_bytes: int  # of the weights that one token reads
    prefill_operations: int


def peak_resident_bytes(pid: int) -> int:
    # ru_maxrss would start from the size of the parent process.
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


class Ours:
    """Whole engine steps: scheduling, the model, greedy sampling and detokenizing."""

    def __init__(self, model: str, **settings: Any) -> None:
        from npu_runtime import EngineConfig
        from npu_runtime.garbage import collector_paused

        # The Python API, the commands and the backend import it in the same way.
        with collector_paused():
            from npu_runtime.engine.engine import Engine

        self._engine = Engine(EngineConfig(model=model, enable_prefix_caching=False, **settings))
        self._requests: list[Request] = []

    def prefill(self, prompts: list[Any], max_tokens: int) -> float:
        from npu_runtime import SamplingParams

        engine = self._engine
        for request in self._requests:
            engine.remove(request)
        params = SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True)
        started = time.perf_counter()
        self._requests = [engine.intake.accept(prompt, params)[0] for prompt in prompts]
        for request in self._requests:
            engine.add(request)
        while not all(request.has_output for request in self._requests):
            self._step()
        return time.perf_counter() - started

    def decode(self, fed: Rows) -> float:
        sequences = [request.sequence for request in self._requests]
        expected = [sequence.num_generated + len(fed[0]) for sequence in sequences]
        started = time.perf_counter()
        for tokens in zip(*fed, strict=True):
            for sequence, token in zip(sequences, tokens, strict=True):
                sequence.token_ids[-1] = token
            self._step()
        seconds = time.perf_counter() - started
        if [sequence.num_generated for sequence in sequences] != expected:
            raise RuntimeError("a step did not give each stream one token")
        return seconds

    def generate(self, prompts: list[Any], max_tokens: int) -> float:
        """The seconds for whole answers."""
        started = time.perf_counter()
        self.prefill(prompts, max_tokens)
        while self._engine.has_work:
            self._step()
        return time.perf_counter() - started

    def model_facts(self, prompt_tokens: int) -> ModelFacts:
        from benchmarks.model_work import ModelWork

        work = ModelWork(self._engine.runner.model)
        return ModelFacts(work.token_bytes(), work.prefill_operations(prompt_tokens))

    def describe(self) -> str:
        import torch

        from npu_runtime.version import VERSION

        platform = self._engine.runner.platform
        return f"{VERSION}, torch {torch.__version__}, {platform.describe()}, {platform.ops.dtype}"

    def _step(self) -> None:
        if not self._engine.has_work:
            raise RuntimeError("a request ended early")
        for request in self._engine.step():
            if request.error:
                raise request.error


_resident: Any = None


def _settle(create: Callable[[], object], threads: int, cores: set[int]) -> None:
    global _resident
    os.environ["OMP_NUM_THREADS"] = str(threads)
    os.sched_setaffinity(0, cores)
    _resident = create()


def _call(method: str, arguments: tuple[Any, ...]) -> Any:
    return getattr(_resident, method)(*arguments)


class Worker:
    """An object in a fresh process. With `Ours`, it is a `Contender`."""

    def __init__(self, create: Callable[[], object], threads: int, cores: set[int]) -> None:
        context = multiprocessing.get_context("spawn")
        self._process = ProcessPoolExecutor(1, context, _settle, (create, threads, cores))
        self._longest = 0

    def call(self, method: str, *arguments: Any) -> Any:
        return self._process.submit(_call, method, arguments).result()

    def reserve(self, case: Case, longest: int) -> None:
        self._longest = longest

    def prefill(self, prompts: Rows) -> float:
        return float(self.call("prefill", prompts, self._longest - len(prompts[0])))

    def decode(self, fed: Rows) -> float:
        return float(self.call("decode", fed))

    def describe(self) -> str:
        return str(self.call("describe"))

    def peak_bytes(self) -> int:
        return peak_resident_bytes(self._process.submit(os.getpid).result())

    def close(self) -> None:
        self._process.shutdown()
