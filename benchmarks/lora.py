"""Decoding with LoRA adapters, against what their bytes and arithmetic allow. docs/lora.md has the method."""

import argparse
import json
import os
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks.contenders import Worker
from benchmarks.limit import BandwidthProbe, MatmulProbe, describe_hardware
from benchmarks.workloads import QUANTIZATIONS, SMOLLM2, markdown_table, paired_ratio

if TYPE_CHECKING:
    from npu_runtime.engine.engine import Engine
    from npu_runtime.engine.request import Request

_PROMPT_TOKENS = 32
_WARM_STEPS = 3
_TIMED_STEPS = 24
_LONGEST_ANSWER = 480
# Idle threads spin for a while before they sleep.
_PAUSE_SECONDS = 0.1


class Engines:
    """The model without LoRA, and the same with random adapters on all its projections."""

    def __init__(self, arguments: argparse.Namespace, folder: Path) -> None:
        from npu_runtime import EngineConfig
        from npu_runtime.engine.engine import Engine

        self._arguments = arguments
        self._folder = folder
        settings = {
            "model": arguments.model,
            "platform": "cpu",
            "max_model_len": _PROMPT_TOKENS + _LONGEST_ANSWER,
            "max_num_seqs": arguments.streams + 1,
            "num_gpu_blocks_override": 40 * (arguments.streams + 1),
            "enable_prefix_caching": False,
            **QUANTIZATIONS[arguments.bits],
        }
        # The last slot is for the adapter that is swapped in.
        lora = {"lora_folder": folder, "max_loras": arguments.adapters + 1, "max_lora_rank": arguments.rank}
        self._plain = Engine(EngineConfig.model_validate(settings))
        self._adapted = Engine(EngineConfig.model_validate({"enable_lora": True, **settings, **lora}))
        self._names = [str(index % arguments.adapters) for index in range(arguments.streams)]
        for name in dict.fromkeys(self._names):
            self._write_adapter(name)

    def added_work(self) -> tuple[int, int]:
        """The bytes and the operations that the adapters add to a step."""
        elements = self._arguments.rank * sum(map(sum, self._shapes().values()))
        itemsize = self._adapted.runner.platform.traits.dtype.itemsize
        return len(set(self._names)) * elements * itemsize, 2 * len(self._names) * elements

    def time_steps(self, case: str) -> float:
        """The median of a run of decode steps."""
        engine = self._plain if case == "plain" else self._adapted
        requests = self._start(engine, self._names if case == "adapted" else [None] * len(self._names))
        durations = [_time_step(engine) for _ in range(_TIMED_STEPS)]
        for request in requests:
            engine.remove(request)
        return statistics.median(durations)

    def time_swap(self) -> tuple[float, float]:
        """The time until a new adapter is in its slot, and the longest step of the streams meanwhile."""
        engine = self._adapted
        self._write_adapter("new")
        requests = self._start(engine, self._names)
        requests.append(self._submit(engine, "new", [0]))
        durations = []
        while engine.stats.waiting:
            durations.append(_time_step(engine))
        for request in requests:
            engine.remove(request)
        return sum(durations), max(durations)

    def _start(self, engine: "Engine", names: Sequence[str | None]) -> list["Request"]:
        # A stream that began before the other adapters were loaded would have a longer context.
        for name in dict.fromkeys(names):
            loading = self._submit(engine, name, [0])
            while not (loading.has_output or loading.ended):
                engine.step()
            if loading.error:
                raise loading.error
            engine.remove(loading)
        draw = partial(random.Random(0).choices, range(engine.runner.limits.vocab_size), k=_PROMPT_TOKENS)
        requests = [self._submit(engine, name, draw()) for name in names]
        while min(request.sequence.num_generated for request in requests) < _WARM_STEPS:
            engine.step()
        return requests

    def _submit(self, engine: "Engine", name: str | None, prompt: list[int]) -> "Request":
        from npu_runtime import SamplingParams

        params = SamplingParams(temperature=0, max_tokens=_LONGEST_ANSWER, ignore_eos=True, lora_name=name)
        (request,) = engine.intake.accept(prompt, params)
        engine.add(request)
        return request

    def _shapes(self) -> dict[str, tuple[int, int]]:
        targets = self._adapted.runner.model.lora
        assert targets
        return targets.module_shapes()

    def _write_adapter(self, name: str) -> None:
        import torch
        from safetensors.torch import save_file

        rank = self._arguments.rank
        tensors = {}
        for module, (outputs, inputs) in self._shapes().items():
            tensors[f"base_model.model.model.{module}.lora_A.weight"] = torch.randn(rank, inputs) / 100
            tensors[f"base_model.model.model.{module}.lora_B.weight"] = torch.randn(outputs, rank) / 100
        folder = self._folder / name
        folder.mkdir(exist_ok=True)
        save_file(tensors, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank}))


def _time_step(engine: "Engine") -> float:
    started = time.perf_counter()
    engine.step()
    return time.perf_counter() - started


def measure(engines: Worker, bandwidth: BandwidthProbe, matmuls: Worker, rounds: int) -> list[list[str]]:
    """Each round measures the memory's bandwidth anew, and the cases take turns to go first."""
    added_bytes, added_operations = engines.call("added_work")
    arithmetic = added_operations / matmuls.call("operations_per_second", 16)
    cases = ["plain", "adapted", "unused"]
    seconds: defaultdict[str, list[float]] = defaultdict(list)
    for turn in range(rounds):
        time.sleep(_PAUSE_SECONDS)
        reading = added_bytes / bandwidth.bytes_per_second()
        for case in cases if turn % 2 else cases[::-1]:
            seconds[case].append(engines.call("time_steps", case))
        seconds["allowed"].append(seconds["plain"][-1] + max(reading, arithmetic))
        swap, longest_step = engines.call("time_swap")
        seconds["swap"].append(swap)
        seconds["longest"].append(longest_step)

    def row(title: str, case: str, against: str | None = None) -> list[str]:
        share = paired_ratio(seconds[against], seconds[case]) if against else ""
        return [title, f"{statistics.median(seconds[case]) * 1e3:.1f}", share]

    return [
        row("A step without LoRA", "plain"),
        row(f"The same, plus the least time for {added_bytes / 1e6:.0f} MB of adapters", "allowed"),
        row("A step with the adapters, against the row above", "adapted", "allowed"),
        row("A step in which no stream uses one, against no LoRA", "unused", "plain"),
        row("The longest step during a swap, against a usual one", "longest", "adapted"),
        row("The swap", "swap"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=SMOLLM2, help="a hub id or a folder")
    add("--bits", type=int, choices=QUANTIZATIONS, default=16)
    add("--streams", type=int, default=16)
    add("--adapters", type=int, default=8)
    add("--rank", type=int, default=16)
    add("--rounds", type=int, default=5)
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()

    start_worker = partial(Worker, threads=arguments.threads, cores=os.sched_getaffinity(0))
    with (
        tempfile.TemporaryDirectory() as scratch,
        closing(start_worker(MatmulProbe)) as matmuls,
        closing(start_worker(partial(Engines, arguments, Path(scratch)))) as engines,
    ):
        rows = measure(engines, BandwidthProbe(Path(scratch), arguments.threads), matmuls, arguments.rounds)
    print(markdown_table([Path(arguments.model).name, "ms", "Share of the speed (range)"], rows))
    print(f"\n- {describe_hardware(arguments.threads)}")


if __name__ == "__main__":
    main()
