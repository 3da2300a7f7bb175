"""Checks the device at hand from the bottom up: operators, then graphs, then speed."""

import json
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TextIO

from npu_runtime.config import EngineConfig
from npu_runtime.diagnostics.doctor import examine, format_survey
from npu_runtime.diagnostics.operator_checks import TYPICAL_MODEL, check_operator
from npu_runtime.engine.completion import Completion
from npu_runtime.engine.engine import Engine
from npu_runtime.errors import NpuError
from npu_runtime.models.checkpoint import Checkpoint
from npu_runtime.models.download import model_folder
from npu_runtime.platforms.operators import OPERATOR_NAMES
from npu_runtime.platforms.platform import ModelShape, Platform
from npu_runtime.platforms.registry import create_platform
from npu_runtime.sampling.params import SamplingParams

# A padded batch may round differently. Far more than that comes from a stale length or address.
_LOGPROB_TOLERANCE = 0.25
_PROMPT = "The quick brown fox jumps over the lazy dog, and then "
_TIMED_STEPS = 32


class Selftest:
    """Writes each line before it starts the check, so a report that a crash cut short names the cause."""

    def __init__(self, config: EngineConfig, report: TextIO, console: TextIO) -> None:
        self.failed: list[str] = []
        self._config = config.model_copy(update={"enable_prefix_caching": False})
        self._report, self._console = report, console
        self._tracebacks: list[str] = []
        self._model = TYPICAL_MODEL

    def run(self) -> None:
        survey = examine(self._config)
        self._write(f"{format_survey(survey)}\n\n")
        self._report.write(f"settings: {self._config.model_dump_json(exclude_defaults=True)}\n\n")
        has_model = self._check("checkpoint", self._read_checkpoint)
        if self._check("platform", self._start_platform):
            for name in OPERATOR_NAMES:
                self._check(name, partial(_check_operator, name, self._platform, self._model))
            if has_model and self._check("loading", self._load):
                self._check("graph against eager", partial(_compare_graph_with_eager, self._engine))
                self._check("speed", partial(_measure_speed, self._engine))
        self._conclude()

    def _check(self, name: str, check: Callable[[], tuple[bool, str]]) -> bool:
        self._write(f"{name:20} ")
        try:
            passed, detail = check()
        except Exception as cause:
            passed, detail = False, f"{type(cause).__name__}: {cause}"
            self._tracebacks.append(f"\n{name}:\n{traceback.format_exc()}")
        self._write(f"{'ok' if passed else 'FAILED':7} {detail}\n")
        if not passed:
            self.failed.append(name)
        return passed

    def _read_checkpoint(self) -> tuple[bool, str]:
        self._model = Checkpoint(model_folder(self._config.model)).shape
        return True, str(self._model)

    def _start_platform(self) -> tuple[bool, str]:
        self._platform = create_platform(self._config, self._model)
        return True, f"{self._platform.describe()}, {self._platform.ops.dtype}"

    def _load(self) -> tuple[bool, str]:
        self._engine = Engine(self._config)
        runner = self._engine.runner
        return True, f"{runner.num_blocks} cache blocks, {len(runner.graphs)} graphs"

    def _conclude(self) -> None:
        if operators := [name for name in self.failed if name in OPERATOR_NAMES]:
            names = json.dumps([*self._config.fallback_operators, *operators])
            self._write(
                f'\nTo run without the failed operators, set "fallback_operators": {names} in model.json.\n'
            )
        elif {"loading", "graph against eager"}.intersection(self.failed) and self._config.wants_graphs:
            self._write(
                '\nThe operators are right. To run without graphs, set "enforce_eager": true in model.json.\n'
            )
        self._report.writelines(self._tracebacks)

    def _write(self, text: str) -> None:
        for stream in (self._report, self._console):
            stream.write(text)
            stream.flush()


def _check_operator(name: str, platform: Platform, model: ModelShape) -> tuple[bool, str]:
    outcome = check_operator(name, platform, model)
    return (
        outcome.passed,
        f"error {outcome.error:.1e} of {outcome.tolerance:.0e}  {', '.join(outcome.vendor_calls)}".rstrip(),
    )


def _compare_graph_with_eager(engine: Engine) -> tuple[bool, str]:
    if not engine.runner.graphs:
        return True, "skipped, since graphs are off"
    prompt = engine.tokenizer.encode(_PROMPT * 30)
    # The longest crosses into a new block while it decodes, and the batch shrinks as the others end.
    longest = min(
        len(prompt), max(engine.runner.limits.block_size, 16) - 4, engine.runner.limits.max_model_len - 1
    )
    logprobs = min(engine.runner.limits.max_logprobs, 2)
    work = [
        (
            prompt[: max(length, 1)],
            SamplingParams(temperature=0, max_tokens=tokens, logprobs=logprobs, ignore_eos=True),
        )
        for length, tokens in ((longest // 4, 5), (longest, 12), (longest // 2, 8))
    ]
    replayed = _complete(engine, work)
    with _eagerly(engine):
        gap = max(map(_largest_gap, replayed, _complete(engine, work)))
    replays = engine.stats.replayed_steps
    return gap <= _LOGPROB_TOLERANCE and replays > 0, f"logprobs within {gap:.1e} over {replays} replays"


def _largest_gap(replayed: Completion, eager: Completion) -> float:
    """Up to the first token that differs, after which the two continue different texts."""
    gap = 0.0
    for ours, theirs in zip(replayed.logprobs or [], eager.logprobs or [], strict=True):
        (token, entry), (their_token, their_entry) = next(iter(ours.items())), next(iter(theirs.items()))
        gap = max(gap, abs(entry.logprob - their_entry.logprob))
        if token != their_token:
            return max(gap, their_entry.logprob - theirs[token].logprob) if token in theirs else float("inf")
    return gap


def _measure_speed(engine: Engine) -> tuple[bool, str]:
    def rate(streams: int) -> float:
        params = SamplingParams(temperature=0, max_tokens=_TIMED_STEPS, ignore_eos=True)
        started = time.perf_counter()
        completions = _complete(engine, [([0], params)] * streams)
        return sum(len(each.token_ids) for each in completions) / (time.perf_counter() - started)

    streams = min(engine.runner.limits.max_num_seqs, 16)
    detail = f"{rate(1):.0f} tokens/s at 1 stream, {rate(streams):.0f} at {streams}"
    with _eagerly(engine):
        return True, f"{detail}; {rate(1):.0f} at 1 stream without graphs"


def _complete(engine: Engine, work: list[tuple[list[int], SamplingParams]]) -> list[Completion]:
    requests = [engine.intake.accept(prompt, params) for prompt, params in work]
    for request in requests:
        engine.add(request)
    while engine.has_work:
        engine.step()
    if errors := [request.error for request in requests if request.error]:
        raise NpuError(errors[0])
    return [request.take_output() for request in requests]


@contextmanager
def _eagerly(engine: Engine) -> Iterator[None]:
    graphs, engine.runner.graphs = engine.runner.graphs, []
    try:
        yield
    finally:
        engine.runner.graphs = graphs
