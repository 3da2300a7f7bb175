"""Prompts beside running streams: `python -m benchmarks.mixed_traffic`.

Three scenes on one engine, with random tokens as prompts and no prefix caching:
a long prompt arrives while streams run, requests arrive at a steady rate, and more arrive than can be served.
"""

import argparse
import random
import statistics
import time
from collections import deque
from dataclasses import dataclass, field
from itertools import pairwise

from benchmarks.workloads import markdown_table
from npu_runtime import EngineConfig, SamplingParams
from npu_runtime.engine.engine import Engine
from npu_runtime.engine.request import Request

_STREAMS, _LONG_PROMPT = 4, 4000
# One request in eight has a long prompt.
_PROMPTS, _ANSWER = (24, 48, 16, 64, 32, 400, 16, 40), 24


@dataclass
class Traffic:
    engine: Engine
    # When each request arrived, and when it got each token.
    times: dict[Request, list[float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._source, self._before = random.Random(0), self.engine.stats

    def add(self, prompt_tokens: int, max_tokens: int | None, arrived: float) -> Request:
        prompt = self._source.choices(range(self.engine.runner.limits.vocab_size), k=prompt_tokens)
        params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
        (request,) = self.engine.intake.accept(prompt, params)
        self.engine.add(request)
        self.times[request] = [arrived]
        return request

    def step(self) -> None:
        for request in self.engine.step():
            if request.error:
                raise request.error
            self.times[request].append(time.perf_counter())

    def figures(self) -> list[str]:
        gaps = [later - earlier for own in self.times.values() for earlier, later in pairwise(own[1:])]
        replayed = self.engine.stats.replayed_steps - self._before.replayed_steps
        eager = self.engine.stats.eager_steps - self._before.eager_steps
        piecewise = self.engine.stats.piecewise_steps - self._before.piecewise_steps
        waits = [own[1] - own[0] for own in self.times.values()]
        seconds = max(own[-1] for own in self.times.values()) - min(own[0] for own in self.times.values())
        return [
            f"{1e3 * max(gaps):.0f}",
            f"{1e3 * statistics.median(gaps):.0f}",
            f"{(replayed - piecewise) / (replayed + eager):.0%}",
            f"{sum(len(own) - 1 for own in self.times.values()) / seconds:.1f}",
            f"{max(waits):.2f}",
        ]


def long_prompt(engine: Engine, tokens: int) -> Traffic:
    """From its arrival to its first token."""
    warming = Traffic(engine)
    streams = [warming.add(16, None, 0) for _ in range(_STREAMS)]
    for _ in range(20):
        warming.step()
    now = time.perf_counter()
    traffic = Traffic(engine, {stream: [now, now] for stream in streams})
    long = traffic.add(tokens, 1, now)
    while not long.ended:
        traffic.step()
    for stream in streams:
        engine.remove(stream)
    return traffic


def arrivals(engine: Engine, requests: int, per_second: float) -> Traffic:
    """A Poisson process, until the last answer is complete."""
    traffic, source, at = Traffic(engine), random.Random(0), time.perf_counter()
    due: deque[tuple[float, int]] = deque()
    for index in range(requests):
        due.append((at, _PROMPTS[index % len(_PROMPTS)]))
        at += source.expovariate(per_second)
    while due or engine.has_work:
        if not engine.has_work:
            time.sleep(max(due[0][0] - time.perf_counter(), 0))
        while due and due[0][0] <= time.perf_counter():
            arrived, tokens = due.popleft()
            traffic.add(tokens, _ANSWER, arrived)
        traffic.step()
    return traffic


def capacity(engine: Engine, requests: int) -> tuple[Traffic, float]:
    """The same requests as one batch, which nothing paces, and how many of them that serves in a second."""
    traffic, started = Traffic(engine), time.perf_counter()
    for index in range(requests):
        traffic.add(_PROMPTS[index % len(_PROMPTS)], _ANSWER, started)
    while engine.has_work:
        traffic.step()
    return traffic, requests / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--long-prompt", type=int, default=_LONG_PROMPT, metavar="TOKENS")
    parser.add_argument("--requests", type=int, default=32, help="in each scene with arrivals")
    options = parser.parse_args()
    engine = Engine(EngineConfig(model=options.model, enable_prefix_caching=False))
    title = f"a {options.long_prompt:,}-token prompt beside {_STREAMS} streams"
    rows = [[title, *long_prompt(engine, options.long_prompt).figures()]]
    batch, most = capacity(engine, options.requests)
    rows.append([f"{options.requests} requests at once: {most:.1f} a second", *batch.figures()])
    for share in (0.6, 3):
        traffic = arrivals(engine, options.requests, share * most)
        rows.append([f"arrivals at {share:.0%} of that rate", *traffic.figures()])
    header = ["longest gap, ms", "median gap, ms", "whole replays", "tokens/s", "longest first token, s"]
    print(f"{options.model} on {engine.runner.platform.describe()}\n")
    print(markdown_table(["Scene", *header], rows))


if __name__ == "__main__":
    main()
