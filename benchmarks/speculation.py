"""Decoding with each proposer beside plain decoding, in one interleaved run. See docs/performance.md."""

import argparse
import json
import math
import random
import statistics
import sys
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from benchmarks import editing
from benchmarks.workloads import markdown_table
from npu_runtime import EngineConfig, SamplingParams
from npu_runtime.engine.engine import Engine
from npu_runtime.engine.request import Request
from npu_runtime.models.decoder import States
from npu_runtime.runner.batch import Batch
from npu_runtime.runner.runner import Graph
from npu_runtime.speculation.proposer import HeadCache, HeadProposer
from npu_runtime.step import Purpose, Step
from npu_runtime.triton.repository import default_config

PLAIN = "plain"
_BUSY_STREAMS = 16
_TURN_TOKENS = 24
# Until the threads of the engine before have stopped spinning.
_PAUSE_SECONDS = 0.003
_EAGER_HEAD = "mtp, eager head"
# Spec-Bench's own categories. Its other prompts come from MT-Bench, and count as chat.
_CATEGORIES = ("translation", "summarization", "qa", "math_reasoning", "rag")


class Trial(NamedTuple):
    row: str
    prompts: list[str]
    params: SamplingParams


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=default_config().model)
    parser.add_argument("--prompts", type=Path, required=True, help="Spec-Bench as JSON lines")
    parser.add_argument("--head", help="a folder from train-mtp")
    parser.add_argument("--per-category", type=int, default=8)
    parser.add_argument("--max-tokens", type=int, default=128)
    return parser.parse_args()


def plan_trials(arguments: argparse.Namespace) -> list[Trial]:
    """No prompt comes twice, since suffix decoding would remember its answer."""
    by_category: defaultdict[str, list[str]] = defaultdict(list)
    for entry in map(json.loads, arguments.prompts.read_text(encoding="utf-8").splitlines()):
        by_category[entry["category"] if entry["category"] in _CATEGORIES else "chat"].append(entry["prompt"])
    count, greedy = arguments.per_category, SamplingParams(temperature=0, max_tokens=arguments.max_tokens)
    trials, spare = [], []
    for category, prompts in by_category.items():
        random.Random(0).shuffle(prompts)
        trials += [Trial(category, [prompt], greedy) for prompt in prompts[:count]]
        spare += prompts[count:]
    trials += [Trial("editing", [prompt], greedy) for prompt in editing.PROMPTS]
    spare.sort(key=len)
    unending = greedy.model_copy(update={"ignore_eos": True})
    noise = unending.model_copy(update={"temperature": 2, "seed": 0})
    trials += [Trial("temperature 2", [spare.pop(0)], noise) for _ in range(count)]
    short = unending.model_copy(update={"max_tokens": arguments.max_tokens // 2})
    batches = (
        [spare.pop(0) for _ in range(_BUSY_STREAMS)]
        for _ in range(min(count, len(spare) // 2 // _BUSY_STREAMS))
    )
    return trials + [Trial(f"{_BUSY_STREAMS} streams", batch, short) for batch in batches]


def decode(engines: dict[str, Engine], trial: Trial) -> dict[str, float]:
    """Each engine's seconds from when every prompt has its first token to the end.

    They take short turns in a random order, so that the machine's drift meets all alike.
    """
    started = {name: start(engine, trial) for name, engine in engines.items()}
    seconds, goal = dict.fromkeys(engines, 0.0), 0
    while busy := [name for name, engine in engines.items() if engine.has_work]:
        goal += max(_TURN_TOKENS, 4 * len(trial.prompts))
        for name in random.sample(busy, len(busy)):
            engine, sequences = engines[name], [request.sequence for request in started[name]]
            time.sleep(_PAUSE_SECONDS)
            began = time.perf_counter()
            while engine.has_work and sum(each.num_generated for each in sequences) < goal:
                engine.step()
            seconds[name] += time.perf_counter() - began
    texts = {name: [each.sequence.token_ids for each in requests] for name, requests in started.items()}
    if others := [name for name in texts if texts[name] != texts[PLAIN]]:
        print(f"{', '.join(others)} gave another text than plain decoding", file=sys.stderr)
    return seconds


def start(engine: Engine, trial: Trial) -> list[Request]:
    chats = (engine.tokenizer.chat_prompt([{"role": "user", "content": prompt}]) for prompt in trial.prompts)
    requests = [engine.intake.accept(chat, trial.params)[0] for chat in chats]
    for request in requests:
        engine.add(request)
    while not requests[-1].has_output:
        engine.step()
    return requests


def draft_outside_the_graph(engine: Engine) -> None:
    """Leaves the model in its graphs, and runs the head eagerly before and after each replay."""
    runner = engine.runner
    drafter = runner.head
    assert drafter
    seen = Recorder()
    runner.head = seen

    def split(graph: Graph) -> Graph:
        replay = runner.platform.capture(runner.forward, graph.buffers.fill(Batch(), Purpose.CAPTURE))
        states, sampled = seen.last

        def run(step: Step) -> Tensor:
            if step.depth:
                step.token_ids.copy_(drafter.draft(step, runner.caches.head))
            result = replay(step)
            drafter.observe(step, states, sampled, runner.caches.head)
            return result

        return replace(graph, replay=run)

    with runner.platform.activate():
        runner.graphs = [split(graph) for graph in runner.graphs]
    runner.head = drafter


class Recorder(HeadProposer):
    """Keeps the tensors in which a graph leaves what a head observes."""

    def draft(self, step: Step, cache: HeadCache | None) -> Tensor:
        return step.token_ids

    def observe(self, step: Step, states: States, sampled: Tensor, cache: HeadCache | None) -> None:
        self.last = states, sampled


def speed_up(plain: list[float], other: list[float]) -> str:
    """The ratio of the total times, with a 95% bootstrap interval over the trials."""
    pairs, source = list(zip(plain, other, strict=True)), random.Random(0)

    def ratio(sample: list[tuple[float, float]]) -> float:
        return math.fsum(each[0] for each in sample) / math.fsum(each[1] for each in sample)

    cuts = statistics.quantiles((ratio(source.choices(pairs, k=len(pairs))) for _ in range(2000)), n=40)
    return f"{ratio(pairs):.2f} ({cuts[0]:.2f} to {cuts[-1]:.2f})"


def main() -> None:
    arguments = parse_arguments()
    settings: dict[str, dict[str, Any]] = {PLAIN: {}, "plain again": {}}
    settings |= {method: {"speculative_config": {"method": method}} for method in ("ngram", "suffix")}
    if arguments.head:
        settings["mtp"] = {"speculative_config": {"method": "mtp", "model": arguments.head}}
        settings[_EAGER_HEAD] = settings["mtp"]
    common = {"model": arguments.model, "max_num_seqs": _BUSY_STREAMS, "max_model_len": 4096}
    engines = {name: Engine(EngineConfig.model_validate(common | keys)) for name, keys in settings.items()}
    if arguments.head:
        draft_outside_the_graph(engines[_EAGER_HEAD])

    trials = plan_trials(arguments)
    seconds: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for number, trial in enumerate(trials):
        print(f"trial {number + 1} of {len(trials)}", file=sys.stderr)
        for name, took in decode(engines, trial).items():
            for row in (trial.row, *["all of Spec-Bench"] * (trial.row in (*_CATEGORIES, "chat"))):
                seconds[row][name].append(took)

    others = [name for name in engines if name != PLAIN]
    rows = [
        [row, str(len(own[PLAIN])), *(speed_up(own[PLAIN], own[name]) for name in others)]
        for row, own in seconds.items()
    ]
    print(markdown_table(["Over plain decoding", "trials", *others], rows))
    for name in others:
        print(f"{name}: {engines[name].stats}")


if __name__ == "__main__":
    main()
