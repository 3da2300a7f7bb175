"""`triton-npu plan`: what a model needs on some devices, from its config.json alone."""

import argparse
import math
from typing import Any

from npu_runtime.cli.arguments import positive_count, positive_number
from npu_runtime.config import EngineConfig, config_for
from npu_runtime.errors import ConfigError


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "plan",
        help="compute memory, graphs, expert dispatch and a bound on speed, without a device",
        description="Computes how a model would lie on some devices. Reads none of its weights.",
        allow_abbrev=False,
    )
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face id, a folder, or a model.json")
    parser.add_argument("--platform", metavar="P", help="such as ascend_a3; default: that of the model.json")
    parser.add_argument(
        "--devices", type=positive_count, metavar="N", help="default: that of the model.json, or 1"
    )
    parser.add_argument(
        "--tensor-parallel-size",
        type=positive_count,
        metavar="N",
        help="default: the largest that fits, up to 8",
    )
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
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    flags = {"platform": arguments.platform, "tensor_parallel_size": arguments.tensor_parallel_size}
    stored = config_for(arguments.model).model_dump(exclude_unset=True)
    config = EngineConfig.model_validate(stored | {key: value for key, value in flags.items() if value})
    if config.platform.strip().lower() == "auto":
        raise ConfigError("give --platform, such as ascend_a3, since a plan looks at no device")
    # Imported here, since `serve` has no use for torch.
    from npu_runtime.checkpoint.architecture import Architecture
    from npu_runtime.checkpoint.download import model_folder
    from npu_runtime.checkpoint.schemes import MODELSLIM_DESCRIPTION
    from npu_runtime.diagnostics.plan import Assumptions, plan, spread_over

    architecture = Architecture(
        model_folder(config.model, wanted_files=["config.json", MODELSLIM_DESCRIPTION])
    )
    if arguments.devices:
        config = spread_over(arguments.devices, config, architecture.spec)
    assumed = Assumptions(arguments.device_memory, arguments.step_memory, arguments.bandwidth)
    facts = plan(config, architecture, assumed)
    width = max(map(len, facts))
    print("\n".join(f"{name:{width}}  {value}" for name, value in facts.items()))


def _gibibytes(text: str) -> int:
    return math.ceil(positive_number(text) * 2**30)


def _gigabytes(text: str) -> float:
    return positive_number(text) * 1e9
