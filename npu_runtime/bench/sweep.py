"""Loads a server at one concurrency after another."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from npu_runtime.bench.analyzer import PerfAnalyzer
from npu_runtime.bench.figures import Level, summarise
from npu_runtime.bench.workload import InputMaker
from npu_runtime.errors import NpuError

# perf_analyzer exports stray memory for an output that a response lacks, and breaks off if it reads as NaN.
# It may also read Triton's statistics too early.
_ATTEMPTS = 4


@dataclass(frozen=True)
class Sweep:
    analyzer: PerfAnalyzer
    url: str
    model: str
    make_inputs: InputMaker
    prompts: Iterator[str]
    output_tokens: int

    def warm_up(self) -> None:
        self.analyzer.run(self.url, self.model, 1, [self.make_inputs("Hello", 2)])

    def measure(self, concurrency: int, count: int) -> Level:
        for _ in range(_ATTEMPTS):
            inputs = [self.make_inputs(prompt, self.output_tokens) for prompt in islice(self.prompts, count)]
            if requests := self.analyzer.run(self.url, self.model, concurrency, inputs):
                return summarise(concurrency, requests)
        raise NpuError(
            f"perf_analyzer failed in {_ATTEMPTS} attempts: its export was unreadable, or Triton's "
            f"statistics counted no request for {self.model!r} or for one of its steps"
        )
