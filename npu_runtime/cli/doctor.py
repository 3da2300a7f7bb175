"""`triton-npu doctor`: what this machine has, and whether it fits together."""

import argparse
from typing import Any

from npu_runtime.cli.arguments import user_path
from npu_runtime.config import read_config
from npu_runtime.errors import NpuError
from npu_runtime.triton.repository import default_config


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "doctor",
        help="report the device, versions and operators",
        description="Reports the device, the versions and what each operator runs on. Loads no model.",
    )
    parser.add_argument(
        "settings", nargs="?", type=user_path, metavar="MODEL_JSON", help="apply these settings"
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    config = read_config(arguments.settings) if arguments.settings else default_config()
    # Imported here, since `serve` has no use for torch.
    from npu_runtime.diagnostics.doctor import examine, format_survey

    survey = examine(config)
    print(format_survey(survey), flush=True)
    if survey.problems:
        raise NpuError("this machine is not ready; see the problems above")
