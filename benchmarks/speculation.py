"""Decoding with each proposer beside plain decoding, in one interleaved run. See docs/performance.md."""

import argparse
import json
import math
import random
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import editing
from benchmarks.workloads import markdown_table
from npu_runtime import EngineConfig, SamplingParams
from npu_runtime.engine.engine import Engine
from npu_runtime.triton.repository import default_config

PLAIN = "plain"
_BUSY_STREAMS = 16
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


def decode(engine: Engine, trial: Trial) -> tuple[float, list[list[int]]]:
    """The seconds from when every prompt has its first token to the end, and the texts."""
    chats = (engine.tokenizer.chat_prompt([{"role": "user", "content": prompt}]) for prompt in trial.prompts)
    requests = [engine.intake.accept(chat, trial.params)[0] for chat in chats]
    for request in requests:
        engine.add(request)
    while not requests[-1].has_output:
        engine.step()
    started = time.perf_counter()
    while engine.has_work:
        engine.step()
    return time.perf_counter() - started, [request.sequence.token_ids for request in requests]


def speed_up(plain: list[float], other: list[float]) -> str:
    """The ratio of the total times, with a 95% bootstrap interval over the trials."""
    pairs, source = list(zip(plain, other, strict=True)), random.Random(0)

    def ratio(sample: list[tuple[float, float]]) -> float:
        return math.fsum(each[0] for each in sample) / math.fsum(each[1] for each in sample)

    cuts = statistics.quantiles((ratio(source.choices(pairs, k=len(pairs))) for _ in range(2000)), n=40)
    return f"{ratio(pairs):.2f} ({cuts[0]:.2f} to {cuts[-1]:.2f})"


def main() -> None:
    arguments = parse_arguments()
    settings: dict[str, dict[str, Any]] = {PLAIN: {}}
    settings |= {method: {"speculative_config": {"method": method}} for method in ("ngram", "suffix")}
    if arguments.head:
        settings["mtp"] = {"speculative_config": {"method": "mtp", "model": arguments.head}}
        settings["mtp, eager"] = settings["mtp"] | {"enforce_eager": True}
    common = {"model": arguments.model, "max_num_seqs": _BUSY_STREAMS, "max_model_len": 4096}
    engines = {name: Engine(EngineConfig.model_validate(common | keys)) for name, keys in settings.items()}

    trials = plan_trials(arguments)
    seconds: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for number, trial in enumerate(trials):
        print(f"trial {number + 1} of {len(trials)}", file=sys.stderr)
        # The order flips each time, so that drift favours nobody.
        results = {name: decode(engines[name], trial) for name in list(engines)[:: 1 if number % 2 else -1]}
        for name, (took, texts) in results.items():
            if texts != results[PLAIN][1]:
                print(f"{name} gave another text than plain decoding", file=sys.stderr)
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
