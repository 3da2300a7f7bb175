"""Runs the engine beside llama.cpp and transformers in one interleaved run. See docs/performance.md."""

import argparse
import os
import statistics
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path

from benchmarks.contenders import Contender, LlamaCpp, Ours, Transformers, Worker
from benchmarks.workloads import CASES, markdown_table, paired_ratio
from npu_runtime.triton.repository import default_config

OURS = "triton-npu"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=default_config().model)
    parser.add_argument("--llama-batched-bench", type=Path, metavar="BINARY", help="from a native build")
    parser.add_argument("--gguf", type=Path, nargs="+", default=[], help="the same model at 16 bits")
    parser.add_argument("--transformers", nargs="*", default=["bfloat16", "float32"], metavar="DTYPE")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    if bool(arguments.llama_batched_bench) != bool(arguments.gguf):
        parser.error("--llama-batched-bench and --gguf go together")
    return arguments


def create_contenders(arguments: argparse.Namespace) -> dict[str, Contender]:
    worker = partial(Worker, threads=arguments.threads, cores=os.sched_getaffinity(0))
    contenders: dict[str, Contender] = {
        OURS: worker(partial(Ours, arguments.model, eager=False)),
        f"{OURS}, eager": worker(partial(Ours, arguments.model, eager=True)),
    }
    for weights in arguments.gguf:
        for flash in ("on", "off"):
            name = f"llama.cpp, {weights.stem}, flash attention {flash}"
            contenders[name] = LlamaCpp(arguments.llama_batched_bench, weights, flash, arguments.threads)
    for dtype in arguments.transformers:
        contenders[f"transformers, {dtype}"] = worker(partial(Transformers, arguments.model, dtype))
    return contenders


def main() -> None:
    arguments = parse_arguments()
    contenders = create_contenders(arguments)
    rates: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    # Round 0 loads and warms up. The order flips each round, so that drift favours nobody.
    for number in range(arguments.rounds + 1):
        print(f"round {number} of {arguments.rounds}", file=sys.stderr)
        for case in CASES:
            for name in list(contenders)[:: 1 if number % 2 else -1]:
                rate = contenders[name].rate(case, seed=number)
                if number:
                    rates[name, case.name].append(rate)

    header = [case.name for case in CASES]
    speeds, ratios = [], []
    for name, contender in contenders.items():
        print(f"{name}: {contender.describe()}")
        medians = [f"{statistics.median(rates[name, case]):.0f}" for case in header]
        speeds.append([name, *medians, f"{contender.peak_bytes() / 1e6:.0f}"])
        if name != OURS:
            ratios.append([name, *(paired_ratio(rates[OURS, case], rates[name, case]) for case in header)])
    print("\n" + markdown_table(["Tokens/s", *header, "peak MB"], speeds))
    print("\n" + markdown_table([f"{OURS} over", *header], ratios))


if __name__ == "__main__":
    main()
