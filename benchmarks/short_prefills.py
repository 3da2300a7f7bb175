"""A short prefill in pieces against the same one run eagerly: `python -m benchmarks.short_prefills`."""

import argparse
import random
import statistics
import time

from benchmarks.workloads import markdown_table
from npu_runtime import EngineConfig, SamplingParams
from npu_runtime.engine.engine import Engine

_PROMPT_TOKENS = (8, 16, 32, 64)


def time_prefill(engine: Engine, prompt: list[int], in_pieces: bool) -> float:
    """In milliseconds."""
    graphs = engine.runner.piecewise_graphs
    engine.runner.piecewise_graphs = graphs if in_pieces else []
    (request,) = engine.intake.accept(prompt, SamplingParams(temperature=0, max_tokens=1))
    engine.add(request)
    started = time.perf_counter()
    while engine.has_work:
        engine.step()
    seconds = time.perf_counter() - started
    engine.runner.piecewise_graphs = graphs
    return 1000 * seconds


def measure(engine: Engine, tokens: int, rounds: int) -> list[str]:
    prompt = random.Random(0).choices(range(engine.runner.limits.vocab_size), k=tokens)
    # A CPU captures a size at its first use.
    time_prefill(engine, prompt, in_pieces=True)
    times: dict[bool, list[float]] = {False: [], True: []}
    for turn in range(rounds):
        for in_pieces in (False, True) if turn % 2 else (True, False):
            times[in_pieces].append(time_prefill(engine, prompt, in_pieces))
    ratios = [pieces / eager for eager, pieces in zip(times[False], times[True], strict=True)]
    return [
        str(tokens),
        f"{statistics.median(times[False]):.1f}",
        f"{statistics.median(times[True]):.1f}",
        f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=41)
    arguments = parser.parse_args()
    engine = Engine(EngineConfig(model=arguments.model, max_num_seqs=1, enable_prefix_caching=False))
    rows = [measure(engine, tokens, arguments.rounds) for tokens in _PROMPT_TOKENS]
    print(markdown_table(["Prompt tokens", "eager, ms", "in pieces, ms", "ratio"], rows))


if __name__ == "__main__":
    main()
