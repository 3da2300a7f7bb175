"""Checks the device at hand from the bottom up: operators, collectives, graphs, speed, and then Triton."""

import gc
import io
import json
import traceback
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import TextIO

from npu_runtime.checkpoint.checkpoint import Checkpoint
from npu_runtime.checkpoint.download import checkpoint_folder
from npu_runtime.checkpoint.task import choose_task
from npu_runtime.checkpoint.tensor_files import Safetensors
from npu_runtime.checkpoint.tower_choice import choose_tower
from npu_runtime.config import EngineConfig, with_absolute_paths
from npu_runtime.diagnostics import server_check
from npu_runtime.diagnostics.adapter_checks import try_adapters
from npu_runtime.diagnostics.doctor import examine, format_survey
from npu_runtime.diagnostics.engine_checks import Subject, compare_graph_with_eager, measure_speed
from npu_runtime.diagnostics.image_checks import try_image
from npu_runtime.diagnostics.pooling_checks import compare_graphs_with_eager, measure_pooling_speed
from npu_runtime.engine.engine import Engine
from npu_runtime.platforms.registry import create_platform
from npu_runtime.pooling.architecture import PoolingArchitecture
from npu_runtime.pooling.engine import PoolingEngine
from npu_runtime.pooling.startup import operator_sizes
from npu_runtime.runner.collective_checks import CollectiveChecks
from npu_runtime.runner.operator_checks import check_names, check_operator
from npu_runtime.runner.operator_sizes import TYPICAL_MODEL, OperatorSizes, cache_formats
from npu_runtime.runner.operator_trial import falling_back, least_to_give_up, release_memory
from npu_runtime.runner.tower_startup import shape_of


class Selftest:
    """Writes each line before it starts the check, so a report that a crash cut short names the cause."""

    def __init__(self, config: EngineConfig, report: TextIO, console: TextIO) -> None:
        self.failed: list[str] = []
        self._config = config
        self._report = report
        self._console = console
        # Tracebacks and logs, for the end of the report.
        self._appendix = io.StringIO()
        self._model = TYPICAL_MODEL
        # A model that generates sets `_checkpoint`, and a model that embeds or scores sets `_pooling`.
        self._checkpoint: Checkpoint | None = None
        self._pooling: PoolingArchitecture | None = None
        self._faulty_operators: list[str] = []
        self._usable_adapter: str | None = None
        self._current = ""

    def run(self, in_triton: bool = False) -> None:
        """`in_triton` adds a run in the embedded server."""
        survey = examine(self._config)
        self._write(f"{format_survey(survey)}\n\n")
        self._report.write(f"settings: {self._config.model_dump_json(exclude_defaults=True)}\n\n")
        has_model = self._check("checkpoint", self._read_checkpoint)
        if self._check("platform", self._start_platform):
            self._check_operators()
            load = self._load_pooling if self._pooling else self._load
            check_engine = self._check_pooling if self._pooling else self._check_engine
            if has_model and self._check("loading", load):
                check_engine()
                if in_triton:
                    self._check("inside Triton", self._ask_server)
        if advice := self._advice():
            self._write(f"\n{advice}\n")
        self._report.write(self._appendix.getvalue())

    def _check(self, name: str, check: Callable[[], tuple[bool, str]]) -> bool:
        """A check may end its line and begin others. An error belongs to the line that is open."""
        self._begin(name)
        try:
            passed, detail = check()
        except Exception as cause:
            passed, detail = False, f"{type(cause).__name__}: {cause}"
            self._appendix.write(f"\n{self._current}:\n{traceback.format_exc()}")
        self._end(passed, detail)
        return passed

    def _begin(self, name: str) -> None:
        self._current = name
        self._write(f"{name:20} ")

    def _end(self, passed: bool, detail: str) -> None:
        self._write(f"{'ok' if passed else 'FAILED':7} {detail}\n")
        if not passed:
            self.failed.append(self._current)

    def _read_checkpoint(self) -> tuple[bool, str]:
        config = self._config
        self._folder = checkpoint_folder(config)
        self._task = choose_task(config, self._folder)
        if self._task == "generate":
            checkpoint = Checkpoint(self._folder, config.hf_overrides)
            self._model = checkpoint.architecture.shape(config)
            if checkpoint.architecture.has_tower:
                tower = choose_tower(config, checkpoint.architecture, checkpoint.tensors)
                self._model = replace(self._model, tower=shape_of(tower, config))
            self._checkpoint = checkpoint
        else:
            architecture = PoolingArchitecture(config, self._folder, self._task)
            self._model = architecture.shape
            self._pooling = architecture
        return True, str(self._model)

    def _start_platform(self) -> tuple[bool, str]:
        # Without the trial of a normal load, whose fallbacks would hide a faulty operator.
        self._platform = create_platform(self._config.on_device(0), self._model)
        traits = self._platform.traits
        if self._checkpoint:
            self._sizes = OperatorSizes.of(self._checkpoint, self._model, traits)
        elif self._pooling:
            tensors = Safetensors(self._folder, self._pooling.scheme).as_source()
            self._sizes = operator_sizes(self._pooling, tensors, traits)
        else:
            caches = cache_formats(traits, has_static_scales=True)
            self._sizes = replace(OperatorSizes.typical(self._model), caches=caches)
        return True, f"{self._platform.describe()}, {traits.describe_weights()}"

    def _check_operators(self) -> None:
        for name in check_names(self._sizes):
            if not self._check(name, partial(self._check_operator, name)):
                self._faulty_operators.append(least_to_give_up(name, self._platform, self._sizes))

    def _check_operator(self, name: str) -> tuple[bool, str]:
        # An operator that calls a faulty one is not to blame.
        given_up = self._platform.traits.config.fallback_operators
        if faulty := [each for each in self._faulty_operators if each not in given_up]:
            self._platform = falling_back(self._platform, self._model, faulty)
        outcome = check_operator(name, self._platform, self._sizes)
        return outcome.passed, str(outcome)

    def _load(self) -> tuple[bool, str]:
        release_memory(self._platform)
        config = self._config.model_copy(update={"enable_prefix_caching": False})
        self._llm = Subject(config, Engine(config, self._checkpoint, self._check_ranks))
        runner = self._llm.engine.runner
        known = {*config.fallback_operators, *self._faulty_operators}
        # The lines above are about the first device only.
        if hidden := [name for name in runner.platform.traits.config.fallback_operators if name not in known]:
            self._faulty_operators += hidden
            self._end(False, f"these operators failed their trial on some rank: {', '.join(hidden)}")
            self._begin("with their fallbacks")
        graphs = f"{len(runner.graphs)} graphs, {len(runner.piecewise_graphs)} piecewise graphs"
        return True, f"{runner.caches.layout.num_blocks} cache blocks, {graphs}"

    def _load_pooling(self) -> tuple[bool, str]:
        release_memory(self._platform)
        self._pooler = PoolingEngine(self._config, self._folder, self._task)
        return True, f"{len(self._pooler.runner.piecewise_graphs)} piecewise graphs"

    def _check_ranks(self, checks: CollectiveChecks) -> None:
        """An error here ends the load, since the other ranks may be waiting in a collective."""
        self._end(True, f"{self._config.world_size} ranks have joined")
        for name, check, is_used in (
            ("MC2", checks.mc2, checks.uses_mc2),
            ("collectives", checks.collectives, checks.uses_collectives),
        ):
            self._begin(name)
            outcome = check() if is_used else None
            self._end(
                not outcome or outcome.passed, str(outcome or "skipped, since this layout has no use for it")
            )
        self._begin("weights and graphs")

    def _check_engine(self) -> None:
        with closing(self._llm):
            if self._config.enable_lora:
                self._check("adapters", self._check_adapters)
            if self._llm.engine.image_format:
                self._check("image", partial(try_image, self._llm))
            # Both switch rank 0 to eager steps, which other ranks would not follow.
            alone = self._config.world_size == 1
            if alone:
                compare = partial(compare_graph_with_eager, self._llm, self._usable_adapter)
                self._check("graph against eager", compare)
            self._check("speed", partial(measure_speed, self._llm, also_eagerly=alone))
        del self._llm

    def _check_adapters(self) -> tuple[bool, str]:
        usable, faults = try_adapters(self._llm)
        self._usable_adapter = next(iter(usable), None)
        return not faults, "; ".join([f"{len(usable)} of {len(usable) + len(faults)} answered", *faults])

    def _check_pooling(self) -> None:
        with closing(self._pooler):
            self._check("graph against eager", partial(compare_graphs_with_eager, self._pooler))
            self._check("speed", partial(measure_pooling_speed, self._pooler))
        del self._pooler

    def _ask_server(self) -> tuple[bool, str]:
        if reason := server_check.reason_to_skip(self._config):
            return True, f"skipped, since {reason}"
        # The server loads the model again, on the same device. A runner and its graphs refer to each other.
        gc.collect()
        release_memory(self._platform)
        self._appendix.write("\nthe server's output:\n")
        config = with_absolute_paths(self._config)
        return True, f"answered {server_check.ask_server(config, self._appendix)!r}"

    def _advice(self) -> str | None:
        if self._faulty_operators:
            names = json.dumps(
                list(dict.fromkeys([*self._config.fallback_operators, *self._faulty_operators]))
            )
            return f'To run without the failed operators, set "fallback_operators": {names} in model.json.'
        if "collectives" in self.failed:
            return (
                "The devices do not exchange the right values, so check their links. "
                'If only all-to-all is at fault, set "enable_expert_parallel": false in model.json.'
            )
        if "MC2" in self.failed:
            return 'To run without MC2, set "additional_config": {"enable_mc2": false} in model.json.'
        if {"loading", "weights and graphs", "graph against eager"} & {
            *self.failed
        } and self._config.wants_graphs:
            return 'The operators are right. To run without graphs, set "enforce_eager": true in model.json.'
        if "inside Triton" in self.failed:
            return (
                "The engine runs in this process, but not in Triton's. The report holds the server's output."
            )
        return None

    def _write(self, text: str) -> None:
        for stream in (self._report, self._console):
            stream.write(text)
            stream.flush()
