"""The share of the engine's own rate that perf_analyzer sees through Triton. See docs/performance.md."""

import argparse
import os
import statistics
from functools import partial
from itertools import islice
from pathlib import Path

import psutil

from benchmarks.contenders import Ours, Worker
from benchmarks.workloads import markdown_table, paired_ratio
from client_examples.demo import running_server
from client_examples.stream_chat import DEFAULT_MODEL
from npu_runtime.bench import workload
from npu_runtime.bench.analyzer import PerfAnalyzer
from npu_runtime.bench.sweep import Sweep

PROMPT_WORDS, NEW_TOKENS = 8, 64
STREAM_COUNTS = (1, 16, 64)


def move_engine(serve_pid: int, core: int) -> None:
    """The whole backend process, with the thread that sends responses."""
    processes = psutil.Process(serve_pid).children(recursive=True)
    (backend,) = (each for each in processes if "llm_0_0" in each.cmdline())
    for thread in backend.threads():
        os.sched_setaffinity(thread.id, {core})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--perf-analyzer", type=Path)
    arguments = parser.parse_args()

    analyzer, prompts = PerfAnalyzer(arguments.perf_analyzer), workload.random_prompts(PROMPT_WORDS)
    engine_core, server_core = sorted(os.sched_getaffinity(0))[:2]
    alone = Worker(partial(Ours, arguments.model), threads=1, cores={engine_core})
    os.sched_setaffinity(0, {server_core})
    rows = []
    with running_server(arguments.model) as (server, url):
        move_engine(server.pid, engine_core)
        sweep = Sweep(analyzer, url, "llm", workload.for_engine, prompts, NEW_TOKENS)

        def rate(streams: int, is_served: bool) -> float:
            if is_served:
                return sweep.measure(streams, streams).tokens_per_second
            return (
                streams * NEW_TOKENS / float(alone.call("generate", [*islice(prompts, streams)], NEW_TOKENS))
            )

        for is_served in (False, True):
            rate(2, is_served)
        for streams in STREAM_COUNTS:
            rates: dict[bool, list[float]] = {False: [], True: []}
            for number in range(arguments.rounds):
                for is_served in sorted(rates, reverse=number % 2 == 0):
                    rates[is_served].append(rate(streams, is_served))
            medians = [f"{statistics.median(each):.1f}" for each in rates.values()]
            rows.append([str(streams), *medians, paired_ratio(rates[True], rates[False])])
    print(markdown_table(["Streams", "Engine alone, tokens/s", "Through Triton, tokens/s", "Ratio"], rows))


if __name__ == "__main__":
    main()
