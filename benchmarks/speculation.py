"""Decoding with each proposer beside plain decoding, in one interleaved run. See docs/performance.md."""

import argparse
import json
import math
import random
import statistics
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import editing, structured
from benchmarks.workloads import markdown_table
from npu_runtime import EngineConfig, SamplingParams
from npu_runtime.engine.engine import Engine
from npu_runtime.engine.request import Request
from npu_runtime.triton.repository import default_config

PLAIN = "plain"
_BUSY_STREAMS = 16
_TURN_TOKENS = 24
# Until the threads of the engine before have stopped spinning.
_PAUSE_SECONDS = 0.003
# An answer is cut where it first repeats this many tokens of its own, since loops flatter a lookup.
_LOOP_TOKENS = 16
_SPEC_BENCH = "all of Spec-Bench"
# Spec-Bench's own categories. Its other prompts come from MT-Bench, and count as chat.
_CATEGORIES = ("translation", "summarization", "qa", "math_reasoning", "rag")


class Trial(NamedTuple):
    row: str
    prompts: list[str]
    params: list[SamplingParams]

    @property
    def is_one_free_greedy_answer(self) -> bool:
        first = self.params[0]
        return len(self.params) == 1 and not (first.temperature or first.structured_outputs)


def add_trial_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=default_config().model)
    parser.add_argument("--prompts", type=Path, required=True, help="Spec-Bench as JSON lines")
    parser.add_argument("--per-category", type=int, default=8)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--rows", nargs="+", help="only those whose names start so")


def plan_trials(arguments: argparse.Namespace) -> list[Trial]:
    return [each for each in _all_trials(arguments) if each.row.startswith(tuple(arguments.rows or [""]))]


def table_rows_of(trial: Trial) -> list[str]:
    return [trial.row, _SPEC_BENCH] if trial.row in (*_CATEGORIES, "chat") else [trial.row]


def _all_trials(arguments: argparse.Namespace) -> list[Trial]:
    """No prompt comes twice, since suffix decoding would remember its answer."""
    by_category: defaultdict[str, list[str]] = defaultdict(list)
    for entry in map(json.loads, arguments.prompts.read_text(encoding="utf-8").splitlines()):
        by_category[entry["category"] if entry["category"] in _CATEGORIES else "chat"].append(entry["prompt"])
    count, greedy = arguments.per_category, SamplingParams(temperature=0, max_tokens=arguments.max_tokens)
    trials, spare = [], []
    for category, prompts in by_category.items():
        random.Random(0).shuffle(prompts)
        trials += [Trial(category, [prompt], [greedy]) for prompt in prompts[:count]]
        spare += prompts[count + count // 2 :]
    warm = greedy.model_copy(update={"temperature": 0.7, "seed": 0})
    for prompts in by_category.values():
        trials += [
            Trial("temperature 0.7", [prompt], [warm]) for prompt in prompts[count : count + count // 2]
        ]
    trials += [Trial("editing", [prompt], [greedy]) for prompt in editing.PROMPTS]
    for prompt, schema in structured.REQUESTS:
        guided = SamplingParams.model_validate(
            {"temperature": 0, "max_tokens": arguments.max_tokens, "structured_outputs": {"json": schema}}
        )
        trials.append(Trial("JSON", [prompt], [guided]))
    spare.sort(key=len)
    unending = greedy.model_copy(update={"ignore_eos": True})
    noise = unending.model_copy(update={"temperature": 2, "seed": 0})
    trials += [Trial("temperature 2", [spare.pop(0)], [noise]) for _ in range(count)]
    short = unending.model_copy(update={"max_tokens": arguments.max_tokens // 2})
    batches = (
        [spare.pop(0) for _ in range(_BUSY_STREAMS)]
        for _ in range(min(count, len(spare) // 2 // _BUSY_STREAMS))
    )
    return trials + [Trial(f"{_BUSY_STREAMS} streams", batch, [short] * len(batch)) for batch in batches]


def length_before_loop(prompt: list[int], answer: list[int]) -> int:
    """Up to the start of the answer's first repeated run that is not in the prompt."""

    def runs(token_ids: list[int]) -> list[tuple[int, ...]]:
        starts = range(len(token_ids) - _LOOP_TOKENS + 1)
        return [tuple(token_ids[start : start + _LOOP_TOKENS]) for start in starts]

    quoted = set(runs(prompt))
    seen = set()
    for start, run in enumerate(runs(answer)):
        if run in seen and run not in quoted:
            return start
        seen.add(run)
    return len(answer)


def without_loops(plain: Engine, trial: Trial) -> Trial:
    sequences = [request.sequence for request in start(plain, trial)]
    while plain.has_work:
        plain.step()
    lengths = (
        length_before_loop(each.token_ids[: each.prompt_len], each.token_ids[each.prompt_len :])
        for each in sequences
    )
    pairs = zip(trial.params, lengths, strict=True)
    return trial._replace(params=[each.model_copy(update={"max_tokens": max(n, 2)}) for each, n in pairs])


def decode(engines: dict[str, Engine], trial: Trial) -> dict[str, tuple[float, int]]:
    """Each engine's seconds and steps, from when every prompt has its first token to the end.

    They take short turns in a random order, so that the machine's drift meets all alike.
    """
    started = {name: start(engine, trial) for name, engine in engines.items()}
    seconds, goal = dict.fromkeys(engines, 0.0), 0
    steps = dict.fromkeys(engines, 0)
    while busy := [name for name, engine in engines.items() if engine.has_work]:
        goal += max(_TURN_TOKENS, 4 * len(trial.prompts))
        for name in random.sample(busy, len(busy)):
            engine, sequences = engines[name], [request.sequence for request in started[name]]
            time.sleep(_PAUSE_SECONDS)
            began = time.perf_counter()
            while engine.has_work and sum(each.num_generated for each in sequences) < goal:
                engine.step()
                steps[name] += 1
            seconds[name] += time.perf_counter() - began
    texts = {name: [each.sequence.token_ids for each in requests] for name, requests in started.items()}
    if others := [name for name in texts if texts[name] != texts[PLAIN]]:
        print(f"{', '.join(others)} gave another text than plain decoding", file=sys.stderr)
    return {name: (seconds[name], steps[name]) for name in engines}


def start(engine: Engine, trial: Trial) -> list[Request]:
    chats = (engine.tokenizer.chat_prompt([{"role": "user", "content": prompt}]) for prompt in trial.prompts)
    requests = [engine.intake.accept(*each)[0] for each in zip(chats, trial.params, strict=True)]
    for request in requests:
        engine.add(request)
    while not all(request.sequence.num_generated for request in requests):
        engine.step()
    return requests


def speed_up(plain: list[float], other: list[float]) -> str:
    """The ratio of the total times, with a 95% bootstrap interval over the trials."""
    pairs, source = list(zip(plain, other, strict=True)), random.Random(0)

    def ratio(sample: list[tuple[float, float]]) -> float:
        return math.fsum(each[0] for each in sample) / math.fsum(each[1] for each in sample)

    cuts = statistics.quantiles((ratio(source.choices(pairs, k=len(pairs))) for _ in range(2000)), n=40)
    return f"{ratio(pairs):.2f} ({cuts[0]:.2f} to {cuts[-1]:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_trial_arguments(parser)
    parser.add_argument("--head", help="a folder from train-mtp")
    arguments = parser.parse_args()
    settings: dict[str, dict[str, Any]] = {PLAIN: {}, "plain again": {}}
    settings["auto, no head"] = {"speculative_config": {"method": "auto"}}
    for method in ("mtp", "auto") if arguments.head else ():
        settings[method] = {"speculative_config": {"method": method, "model": arguments.head}}
    common = {"model": arguments.model, "max_num_seqs": 4 * _BUSY_STREAMS, "max_model_len": 4096}
    engines = {name: Engine(EngineConfig.model_validate(common | keys)) for name, keys in settings.items()}

    trials = plan_trials(arguments)
    seconds: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    steps: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for number, trial in enumerate(trials):
        print(f"trial {number + 1} of {len(trials)}", file=sys.stderr)
        for name, (took, count) in decode(engines, without_loops(engines[PLAIN], trial)).items():
            for row in table_rows_of(trial):
                seconds[row][name].append(took)
                steps[row][name] += count

    others = [name for name in engines if name != PLAIN]
    rows = [
        [row, str(len(own[PLAIN])), *(speed_up(own[PLAIN], own[name]) for name in others)]
        for row, own in seconds.items()
    ]
    print(markdown_table(["Over plain decoding", "trials", *others], rows))
    gains = [[row, *(f"{own[PLAIN] / own[name]:.2f}" for name in others[1:])] for row, own in steps.items()]
    print(markdown_table(["Tokens in a step", *others[1:]], gains))


if __name__ == "__main__":
    main()
