"""The `triton-npu` command."""

import argparse
import logging
import os
import signal
import sys

from npu_runtime.cli import bench, doctor, generate, init, plan, selftest, serve, train_mtp, worker
from npu_runtime.cli.flag_errors import name_flags
from npu_runtime.cli.parser import CommandParser
from npu_runtime.errors import NpuError
from npu_runtime.platforms import postpone_device_imports
from npu_runtime.version import VERSION


def main() -> int:
    arguments = parse_command_line(sys.argv[1:])

    postpone_device_imports()
    logger = logging.getLogger("npu_runtime")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    try:
        arguments.run(arguments)
    except NpuError as error:
        print(f"triton-npu: {name_flags(str(error), arguments)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python would otherwise complain once more when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return 0


def parse_command_line(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="triton-npu", description="LLMs on Triton Inference Server.")
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(
        title="commands", required=True, metavar="COMMAND", parser_class=CommandParser
    )
    for command in (serve, init, bench, generate, plan, train_mtp, doctor, selftest, worker):
        command.register(commands)
    # argparse would take the first word after `serve --` for the optional MODEL.
    cut = words.index("--") if words[:1] == ["serve"] and "--" in words else len(words)
    return parser.parse_args(words[:cut], argparse.Namespace(triton_arguments=words[cut + 1 :]))
