"""Prints what a decode step costs at released sizes, beside the targets. Exits with 1 if one is missed."""

import argparse
import logging
import shutil
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from npu_runtime import ConfigError, EngineConfig
from npu_runtime.checkpoint.architecture import Architecture
from tests.ascend.costs import vllm_ascend
from tests.ascend.costs.kernels import Unit
from tests.ascend.costs.measure import STREAMS, measure

MOST_BYTES_RATIO = 1.25
MOST_BYTES_RATIO_WITH_TORCH_DELTA_RULE = 1.6
LEAST_CACHED_TOKENS = 65536
_MOVERS_SHOWN = 12


class SetUp(NamedTuple):
    config_file: str
    # All others have their defaults.
    settings: dict


_TWO_RANKS = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
SET_UPS = {
    "Qwen3-8B, A2": SetUp("Qwen--Qwen3-8B.json", {"platform": "ascend_a2"}),
    "Qwen3-30B-A3B, 2 x A2": SetUp(
        "Qwen--Qwen3-30B-A3B.json", {"platform": "ascend_a2", "quantization": "int8", **_TWO_RANKS}
    ),
    "Qwen3.5-35B-A3B, 2 x 310P": SetUp(
        "Qwen--Qwen3.5-35B-A3B.json", {"platform": "ascend_310p", **_TWO_RANKS}
    ),
    "Qwen3.5-35B-A3B, 2 x A2": SetUp("Qwen--Qwen3.5-35B-A3B.json", {"platform": "ascend_a2", **_TWO_RANKS}),
    "DeepSeek-V3, 16 x A3": SetUp(
        "deepseek-ai--DeepSeek-V3.json",
        {
            "platform": "ascend_a3",
            "quantization": "int8",
            "tensor_parallel_size": 4,
            "data_parallel_size": 4,
            "enable_expert_parallel": True,
            "speculative_config": {"method": "mtp"},
        },
    ),
}
COLUMNS = (
    "AI CPU or legacy kernels",
    "Work for `max_model_len` or unused options",
    "Bytes moved / needed, at 1 and 32 streams",
    "Kernels in a layer / vllm-ascend's",
    "Tokens in a replica's cache",
)


class Cell(NamedTuple):
    text: str
    holds: bool

    def __str__(self):
        return self.text if self.holds else f"**Missed:** {self.text}"


def judge(costs, their_layers):
    """A cell for each of COLUMNS."""
    tokens = costs.memory.cached_tokens
    return [
        _slow_kernels(costs),
        _needless_work(costs),
        _bytes_moved(costs),
        _layer_kernels(costs, their_layers),
        Cell(f"{tokens:,}", tokens >= LEAST_CACHED_TOKENS),
    ]


def _slow_kernels(costs):
    most = Counter()
    for step in costs.steps.values():
        most |= Counter(
            f"`{kernel.name}` in `{operator}` ({kernel.unit.value})"
            for operator, kernel in step.kernels
            if kernel.unit in (Unit.AI_CPU, Unit.LEGACY)
        )
    return Cell(", ".join(f"{count} {name}" for name, count in most.items()) or "None", not most)


def _needless_work(costs):
    found = [f"`{operator}` grows by {_size(extra)}" for operator, extra in costs.growth.items()]
    options = {name for step in costs.steps.values() for name in step.unused_options}
    found += [f"option `{name}`" for name in sorted(options)]
    return Cell(", ".join(found) or "None", not found)


def _bytes_moved(costs):
    """The worse kind of request counts."""
    most = MOST_BYTES_RATIO_WITH_TORCH_DELTA_RULE if costs.has_torch_delta_rule else MOST_BYTES_RATIO
    ratios = [
        max(step.moved_bytes / step.needed_bytes for (own, _), step in costs.steps.items() if own == streams)
        for streams in STREAMS
    ]
    return Cell(f"{' and '.join(f'{ratio:.2f}' for ratio in ratios)} (at most {most})", max(ratios) <= most)


def _layer_kernels(costs, their_layers):
    layers = costs.steps[max(STREAMS), "greedy"].layers
    counts = {kind: (len(ours), len(their_layers[kind])) for kind, ours in layers.items()}
    text = "; ".join(f"{kind}: {ours} / {theirs}" for kind, (ours, theirs) in counts.items())
    return Cell(text, all(ours <= theirs for ours, theirs in counts.values()))


def measure_set_up(configs, name):
    config_file, settings = SET_UPS[name]
    with TemporaryDirectory() as folder:
        shutil.copy(configs / config_file, Path(folder) / "config.json")
        return measure(EngineConfig(model=folder, **settings), Architecture(Path(folder)))


def label(name, costs):
    int8 = ", int8" if SET_UPS[name].settings.get("quantization") else ""
    drafts = f", {costs.depth} MTP drafts" if costs.depth else ""
    return name + int8 + drafts


def markdown(rows):
    """`rows` has the cells of each set-up by its label."""
    lines = [("Set-up", *COLUMNS), *((name, *map(str, cells)) for name, cells in rows.items())]
    header, *body = (f"| {' | '.join(line)} |" for line in lines)
    return "\n".join([header, "|---" * len(lines[0]) + "|", *body])


def print_details(name, costs):
    print(f"## {name}\n")
    *sizes, _ = costs.memory._asdict().items()
    print("Memory:", ", ".join(f"{use.replace('_', ' ')} {_size(size)}" for use, size in sizes))
    for kind, kernels in costs.steps[max(STREAMS), "greedy"].layers.items():
        print(f"\n{kind}, at {max(STREAMS)} streams:")
        for number, (operator, kernel) in enumerate(kernels, start=1):
            unit = kernel.unit.value
            print(f"  {number:3} {operator:36} {kernel.name:36} {unit:10} {_size(kernel.bytes):>10}")
    for (streams, request), step in costs.steps.items():
        print(
            f"\nStreams: {streams}, {request}, {'replayed' if step.is_replayed else 'eager'}. "
            f"{len(step.kernels)} kernels move {_size(step.moved_bytes)}; needed: {_size(step.needed_bytes)}"
        )
        moved, launches = Counter(), Counter()
        for operator, kernel in step.kernels:
            moved[operator, kernel.name] += kernel.bytes
            launches[operator, kernel.name] += 1
        for names, size in moved.most_common(_MOVERS_SHOWN):
            print(f"  {launches[names]:5} {names[0]:36} {names[1]:36} {_size(size):>10}")
    print(flush=True)


def _size(num_bytes):
    units = ("B", "KiB", "MiB", "GiB")
    power = min(max(int(num_bytes).bit_length() - 1, 0) // 10, len(units) - 1)
    return f"{num_bytes / 1024**power:.{2 if power else 0}f} {units[power]}"


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m tests.ascend.costs.table", description=__doc__)
    parser.add_argument("configs", type=Path, help="a folder of config.json files, named OWNER--MODEL.json")
    parser.add_argument("set_up", nargs="?", default="", help="only the set-ups with this in their names")
    parser.add_argument("--kernels", action="store_true", help="also list kernels, and what moves most bytes")
    arguments = parser.parse_args(argv)
    names = [name for name in SET_UPS if arguments.set_up.lower() in name.lower()]
    if not names:
        parser.error(f"no set-up has {arguments.set_up!r} in its name; these are: {'; '.join(SET_UPS)}")
    for name in names:
        if not (path := arguments.configs / SET_UPS[name].config_file).is_file():
            parser.error(f"{path} is missing")
    rows = {}
    for name in names:
        try:
            costs = measure_set_up(arguments.configs, name)
        except (ConfigError, RuntimeError) as error:
            logging.exception("%s fails", name)
            rows[name] = [Cell(f"it fails: {str(error).splitlines()[0]}", False)]
            continue
        rows[label(name, costs)] = judge(costs, vllm_ascend.LAYERS[name])
        if arguments.kernels:
            print_details(name, costs)
    print(markdown(rows))
    return 0 if all(cell.holds for cells in rows.values() for cell in cells) else 1


if __name__ == "__main__":
    sys.exit(main())
