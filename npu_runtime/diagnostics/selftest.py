"""Checks the device at hand from the bottom up: operators, then graphs, then speed."""

import json
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TextIO

from torch import Tensor

from npu_runtime.config import EngineConfig
from npu_runtime.diagnostics.doctor import examine, format_survey
from npu_runtime.diagnostics.operator_checks import INT8_CHECKS, TYPICAL_MODEL, check_names, check_operator
from npu_runtime.engine.engine import Engine
from npu_runtime.llm import LLM
from npu_runtime.models.checkpoint import Checkpoint
from npu_runtime.models.download import model_folder
from npu_runtime.platforms.operators import OPERATOR_NAMES
from npu_runtime.platforms.platform import Forward, Platform
from npu_runtime.platforms.registry import create_platform
from npu_runtime.platforms.traits import ModelShape
from npu_runtime.runner.runner import Graph, Runner
from npu_runtime.sampling.params import SamplingParams
from npu_runtime.step import LOGPROB_COLUMN, TOKEN_COLUMN, SamplingOptions, Step

# A compiled graph may round differently, and flip a close choice. A stale length or address does far more.
_LOGPROB_TOLERANCE = 0.25
_LEAST_AGREEMENT = 0.85
_VARIANTS: tuple[dict[str, Any], ...] = (
    {"temperature": 0},
    {"temperature": 0.7},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.9},
    {"temperature": 0, "repetition_penalty": 1.2, "logprobs": 0},
)
_PROMPT = "The quick brown fox jumps over the lazy dog, and then "
_TIMED_STEPS = 32


class _Subject(LLM):
    """With its engine in view, which the public class keeps to itself."""

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        super().__init__(config)

    @property
    def engine(self) -> Engine:
        return self._engine

    def _create_engine(self, config: EngineConfig) -> Engine:
        return Engine(config, self._checkpoint)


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
            for name in check_names(self._model):
                self._check(name, partial(_check_operator, name, self._platform, self._model))
            if has_model and self._check("loading", self._load):
                # Both switch rank 0 to eager steps, which other ranks would not follow.
                alone = self._config.world_size == 1
                if alone:
                    self._check("graph against eager", partial(_compare_graph_with_eager, self._llm))
                self._check("speed", partial(_measure_speed, self._llm, also_eagerly=alone))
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
        self._checkpoint = Checkpoint(model_folder(self._config.model))
        self._model = self._checkpoint.architecture.shape(self._config)
        return True, str(self._model)

    def _start_platform(self) -> tuple[bool, str]:
        self._platform = create_platform(self._config.on_device(0), self._model)
        return True, f"{self._platform.describe()}, {self._platform.traits.describe_weights()}"

    def _load(self) -> tuple[bool, str]:
        self._llm = _Subject(self._config, self._checkpoint)
        runner = self._llm.engine.runner
        return True, f"{runner.num_blocks} cache blocks, {len(runner.graphs)} graphs"

    def _conclude(self) -> None:
        failed = dict.fromkeys(INT8_CHECKS.get(name, name) for name in self.failed)
        if operators := [name for name in failed if name in OPERATOR_NAMES]:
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


def _compare_graph_with_eager(llm: _Subject) -> tuple[bool, str]:
    """Repeats each replay eagerly on the same inputs, for a batch of each sampling variant."""
    runner, limits = llm.engine.runner, llm.engine.runner.limits
    if not runner.graphs:
        return True, "skipped, since graphs are off"
    agreements: defaultdict[SamplingOptions, list[bool]] = defaultdict(list)

    def replay_and_compare(replay: Forward, step: Step) -> Tensor:
        # A step advances the recurrent state, so the second must start from a copy.
        tables = [table for state in runner.states for table in (state.window, state.matrices)]
        before = [table.index_select(0, step.state_slots) for table in tables]
        replayed = replay(step).cpu().clone()
        for table, rows in zip(tables, before, strict=True):
            runner.platform.ops.write_rows(table, step.state_slots, rows)
        same = (replayed - runner.forward(step).cpu()).abs() <= _LOGPROB_TOLERANCE
        scored = (step.sampling.num_logprobs.cpu() >= 0).tolist()
        # Of each sequence that is no padding, the first row, which no draft can change.
        width = 1 + step.depth
        for row in (row * width for row, context in enumerate(step.host_context_lens) if context > width):
            columns = (LOGPROB_COLUMN if scored[row] else TOKEN_COLUMN) + 1
            agreements[step.sampling.options].append(bool(same[row, :columns].all()))
        return replayed

    prompt = llm.engine.tokenizer.encode(_PROMPT * 30)
    # The longest crosses into a new block while it decodes, and the batch shrinks as the others end.
    longest = min(len(prompt), max(limits.block_size, 16) - 4, limits.max_model_len - 2)
    prompts = [prompt[: max(longest // part, 1)] for part in (4, 1, 2)]
    compared = [replace(each, replay=partial(replay_and_compare, each.replay)) for each in runner.graphs]
    with _using(runner, compared):
        for keys in _VARIANTS:
            params = partial(SamplingParams, ignore_eos=True, seed=0, **keys)
            llm.generate(prompts, [params(max_tokens=tokens) for tokens in (5, 12, 8)])
    worst = min((sum(each) / len(each) for each in agreements.values()), default=0)
    return (
        worst >= _LEAST_AGREEMENT,
        f"{worst:.0%} of tokens agree in the worst of {len(agreements)} variants",
    )


def _measure_speed(llm: _Subject, also_eagerly: bool) -> tuple[bool, str]:
    def rate(streams: int) -> float:
        params = SamplingParams(temperature=0, max_tokens=_TIMED_STEPS, ignore_eos=True)
        started = time.perf_counter()
        completions = llm.generate([[0]] * streams, params)
        return sum(len(each.token_ids) for each in completions) / (time.perf_counter() - started)

    streams = min(llm.engine.runner.limits.max_num_seqs, 16)
    detail = f"{rate(1):.0f} tokens/s at 1 stream, {rate(streams):.0f} at {streams}"
    if not also_eagerly:
        return True, detail
    with _using(llm.engine.runner, graphs=[]):
        return True, f"{detail}; {rate(1):.0f} at 1 stream without graphs"


@contextmanager
def _using(runner: Runner, graphs: list[Graph]) -> Iterator[None]:
    usual, runner.graphs = runner.graphs, graphs
    try:
        yield
    finally:
        runner.graphs = usual
