"""`triton-npu plan`: what a model needs on some devices, from its config.json alone."""

import argparse
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from npu_runtime.cli.arguments import positive_count, positive_number
from npu_runtime.cli.setting_flags import add_model_argument, add_setting_flags, config_from
from npu_runtime.config import EngineConfig
from npu_runtime.errors import ConfigError

if TYPE_CHECKING:
    from npu_runtime.diagnostics.layouts import Assumptions
    from npu_runtime.diagnostics.plan import Plan

_AUTO = "auto"


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "plan",
        help="compute memory, graphs, expert dispatch and a bound on speed, without a device",
        description="Computes how a model would lie on some devices. Reads none of its weights.",
        allow_abbrev=False,
    )
    add_model_argument(parser)
    parser.add_argument(
        "--devices",
        type=_count_or_auto,
        metavar="N",
        help="or auto, for the fewest that hold a request of 32,768 tokens; default: as in model.json, or 1. "
        "--tensor-parallel-size then defaults to the largest that fits, up to 8",
    )
    parser.add_argument("--check", action="store_true", help="exit with 1 if the model does not fit")
    parser.add_argument(
        "--device-memory", type=_gibibytes, metavar="GIB", help="default: 61 on an A2 or A3, and 43 on a 310P"
    )
    parser.add_argument(
        "--step-memory",
        type=_gibibytes,
        default="2",
        metavar="GIB",
        help="of the largest step, and half as much again for the graphs; default: 2",
    )
    parser.add_argument(
        "--bandwidth",
        type=_gigabytes,
        metavar="GB_PER_S",
        help="of one device's memory; default: the published one of an A2, A3 or 310P",
    )
    add_setting_flags(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    config = config_from(arguments)
    if config.platform.strip().lower() == "auto":
        raise ConfigError("give --platform, such as ascend_a3, since a plan looks at no device")
    # Imported here, since `serve` has no use for torch.
    from npu_runtime.checkpoint.download import checkpoint_folder
    from npu_runtime.checkpoint.file_names import MODULES_FILE
    from npu_runtime.checkpoint.schemes import MODELSLIM_DESCRIPTION
    from npu_runtime.checkpoint.task import choose_task
    from npu_runtime.diagnostics.layouts import Assumptions
    from npu_runtime.diagnostics.pooling_plan import plan_pooling
    from npu_runtime.pooling.architecture import PoolingArchitecture

    files = ["config.json", MODELSLIM_DESCRIPTION, MODULES_FILE]
    folder = checkpoint_folder(config, wanted_files=files)
    assumed = Assumptions(arguments.device_memory, arguments.step_memory, arguments.bandwidth)
    task = choose_task(config, folder)
    if task == "generate":
        facts, fits = _plan_generation(config, folder, assumed, arguments.devices)
    else:
        # The tokenizer's settings may name the longest text.
        folder = checkpoint_folder(config, wanted_files=[*files, "tokenizer_config.json"])
        devices = arguments.devices if isinstance(arguments.devices, int) else 1
        facts, fits = plan_pooling(PoolingArchitecture(config, folder, task), assumed, devices)
    width = max(map(len, facts))
    print("\n".join(f"{name:{width}}  {value}" for name, value in facts.items()))
    if arguments.check and not fits:
        raise ConfigError(f"the model does not fit; {facts['what would fit']}")


def _plan_generation(config: EngineConfig, folder: Path, assumed: "Assumptions", devices: Any) -> "Plan":
    from npu_runtime.checkpoint.architecture import Architecture
    from npu_runtime.checkpoint.download import checkpoint_folder
    from npu_runtime.checkpoint.file_names import PROCESSOR_FILES
    from npu_runtime.diagnostics.layouts import find_smallest_layout, spread_over
    from npu_runtime.diagnostics.plan import plan, suggest_layout

    architecture = Architecture(folder, config.hf_overrides)
    if architecture.has_tower:
        checkpoint_folder(config, wanted_files=PROCESSOR_FILES)
    if devices != _AUTO:
        return plan(
            spread_over(devices, config, architecture.spec) if devices else config, architecture, assumed
        )
    smallest = find_smallest_layout(config, architecture, assumed)
    if smallest is None:
        suggestion = suggest_layout(config, architecture, assumed)
        raise ConfigError(f"the model does not fit with these settings; {suggestion}")
    planned = plan(smallest, architecture, assumed)
    return planned._replace(facts={"devices": str(smallest.world_size)} | planned.facts)


def _count_or_auto(text: str) -> int | str:
    return _AUTO if text.strip().lower() == _AUTO else positive_count(text)


def _gibibytes(text: str) -> int:
    return math.ceil(positive_number(text) * 2**30)


def _gigabytes(text: str) -> float:
    return positive_number(text) * 1e9
