"""Times a model's matmuls for the few rows that speculation checks, over the least time they could take."""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

from benchmarks.contenders import Worker
from benchmarks.limit import BandwidthProbe, MatmulProbe, describe_hardware
from benchmarks.workloads import MODELS, QUANTIZATIONS, markdown_table, paired_ratio

_TIMED_SECONDS = 0.15
# Idle threads spin for a while before they sleep.
_PAUSE_SECONDS = 0.1


class Timing(NamedTuple):
    seconds: float
    touched_bytes: float
    operations: int


class Matmuls:
    """Every linear layer and every layer's experts of a loaded model, in one graph for each count of rows."""

    def __init__(self, model: str, bits: int) -> None:
        from benchmarks.model_work import ModelWork
        from npu_runtime import EngineConfig
        from npu_runtime.engine.engine import Engine

        settings = {"platform": "cpu", "max_model_len": 64, "enforce_eager": True, **QUANTIZATIONS[bits]}
        runner = Engine(EngineConfig.model_validate({"model": model, **settings})).runner
        self._platform = runner.platform
        self._work = ModelWork(runner.model)
        self._graphs: dict[int, tuple[Callable[[], object], float]] = {}

    def time(self, rows: int) -> Timing:
        """The median of the replays."""
        with self._platform.activate():
            if rows not in self._graphs:
                self._graphs[rows] = self._capture(rows)
            replay, touched_bytes = self._graphs[rows]
            replay()
            durations: list[float] = []
            while sum(durations) < _TIMED_SECONDS:
                started = time.perf_counter()
                replay()
                durations.append(time.perf_counter() - started)
        operations = rows * self._work.row_operations(self._work.model)
        return Timing(statistics.median(durations), touched_bytes, operations)

    def _capture(self, rows: int) -> tuple[Callable[[], object], float]:
        """Returns the replay, and the bytes of weights that it reads. Rows draw their experts at random."""
        import torch

        from benchmarks.model_work import find_matmuls, held_bytes
        from npu_runtime.platforms.operands import Experts
        from npu_runtime.step import Step

        torch.manual_seed(rows)
        top_k = self._work.top_k
        # One input for each width, so that inputs are in the cache, as they are in a step.
        inputs: dict[int, torch.Tensor] = {}
        calls: list[Callable[[], object]] = []
        touched_bytes = 0.0
        for matmul in find_matmuls(self._work.model):
            width = (matmul.gate_up if isinstance(matmul, Experts) else matmul.weight).in_features
            x = inputs.setdefault(width, torch.randn(rows, width))
            if isinstance(matmul, Experts):
                weights, ids = torch.rand(rows, matmul.total).topk(top_k)
                calls.append(partial(self._platform.ops.experts, x, weights, ids.int(), matmul))
                touched_bytes += held_bytes(matmul) * len(set(ids.flatten().tolist())) / matmul.total
            else:
                calls.append(partial(matmul, x))
                touched_bytes += held_bytes(matmul)

        def forward(step: Step) -> None:
            for call in calls:
                call()

        # Matmuls read nothing from the step.
        no_step = cast(Step, None)
        return partial(self._platform.capture(forward, no_step), no_step), touched_bytes


def measure(
    matmuls: Worker, bandwidth: BandwidthProbe, matmul_probe: Worker, bits: int, arguments: argparse.Namespace
) -> list[str]:
    """A cell for each count of rows. Each round measures both of the machine's limits anew."""
    durations: dict[int, list[float]] = {rows: [] for rows in arguments.rows}
    reading: dict[int, list[float]] = {rows: [] for rows in arguments.rows}
    arithmetic: dict[int, list[float]] = {rows: [] for rows in arguments.rows}
    for _ in range(arguments.rounds):
        time.sleep(_PAUSE_SECONDS)
        operations_per_second = matmul_probe.call("operations_per_second", bits)
        time.sleep(_PAUSE_SECONDS)
        bytes_per_second = bandwidth.bytes_per_second()
        for rows in durations:
            timing = matmuls.call("time", rows)
            durations[rows].append(timing.seconds)
            reading[rows].append(timing.touched_bytes / bytes_per_second)
            arithmetic[rows].append(timing.operations / operations_per_second)
    return [_cell(durations[rows], reading[rows], arithmetic[rows]) for rows in arguments.rows]


def _cell(durations: list[float], reading: list[float], arithmetic: list[float]) -> str:
    limits = [max(pair) for pair in zip(reading, arithmetic, strict=True)]
    mark = "†" if statistics.median(arithmetic) > statistics.median(reading) else ""
    return f"{statistics.median(durations) * 1e3:.1f}: {paired_ratio(durations, limits)}{mark}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", default=MODELS, help="hub ids or folders")
    add("--bits", type=int, nargs="+", choices=QUANTIZATIONS, default=list(QUANTIZATIONS))
    add("--rows", type=int, nargs="+", default=[1, 2, 4, 6, 8])
    add("--rounds", type=int, default=5)
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()

    start_worker = partial(Worker, threads=arguments.threads, cores=os.sched_getaffinity(0))
    table = []
    with tempfile.TemporaryDirectory() as scratch, closing(start_worker(MatmulProbe)) as matmul_probe:
        bandwidth = BandwidthProbe(Path(scratch), arguments.threads)
        for model in arguments.models:
            for bits in arguments.bits:
                with closing(start_worker(partial(Matmuls, model, bits))) as matmuls:
                    # Otherwise loading would come between the first round's limits and its times.
                    for rows in arguments.rows:
                        matmuls.call("time", rows)
                    cells = measure(matmuls, bandwidth, matmul_probe, bits, arguments)
                table.append([f"{Path(model).name}, {bits} bits", *cells])
    header = [f"{rows} row{'s' * (rows > 1)}" for rows in arguments.rows]
    print(markdown_table(["ms: over the limit (range)", *header], table))
    print(f"\n- {describe_hardware(arguments.threads)}")
    print("- The limit is the time to read the weights, or with † the time of the arithmetic.")


if __name__ == "__main__":
    main()
