"""`triton-npu worker`: one rank of an engine whose rank 0 runs elsewhere."""

import argparse
import os
from typing import Any

from npu_runtime.errors import ConfigError

_TORCHRUN_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "worker",
        help="lend this host's devices to an engine on another",
        description="Runs one rank of an engine on another host. Start it with torchrun --no-python.",
        allow_abbrev=False,
    )
    parser.add_argument("address", type=_address, metavar="HOST:PORT", help="its master_addr and master_port")
    parser.add_argument("--model", help="the checkpoint on this host, if it is not at the same path")
    # For the workers that the engine starts on its own host.
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    if not arguments.rank and not os.environ.keys() >= set(_TORCHRUN_VARIABLES):
        raise ConfigError(
            "start workers with: torchrun --nproc-per-node N --no-python triton-npu worker HOST:PORT"
        )
    # Imported here, since `serve` has no use for torch.
    from npu_runtime.distributed.rendezvous import Address
    from npu_runtime.runner.worker import TorchrunPlace, work

    place = arguments.rank or TorchrunPlace(*(int(os.environ[name]) for name in _TORCHRUN_VARIABLES))
    work(Address(*arguments.address), place, arguments.model)


def _address(text: str) -> tuple[str, int]:
    host, _, port = text.strip().rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise argparse.ArgumentTypeError(f"{text!r} is not a host and a port, such as 10.0.0.1:29501")
    return host, int(port)
