"""`triton-npu serve`: a real Triton server with this backend."""

import argparse
import json
import shlex
import signal
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from npu_runtime.config import config_for
from npu_runtime.triton import installation
from npu_runtime.triton.endpoints import Endpoints
from npu_runtime.triton.server import Server

_DEFAULT_PORTS = {"http": 8000, "grpc": 8001, "metrics": 8002}
_EXAMPLE_REQUEST = {
    "text_input": "The capital of France is",
    "parameters": {"max_tokens": 32, "temperature": 0},
}


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "serve",
        help="serve a model through Triton",
        description="Serves a model through Triton. Arguments after -- go to tritonserver.",
        allow_abbrev=False,
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a Hugging Face id, a folder, or a model.json (default: SmolLM2-135M-Instruct)",
    )
    source.add_argument("--model-repository", type=Path, metavar="DIR", help="serve this repository instead")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    for service, port in _DEFAULT_PORTS.items():
        parser.add_argument(
            f"--{service}-port", type=_port, default=port, metavar="PORT", help="default: %(default)s"
        )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    # Until the server takes the signals over, SIGTERM unwinds like Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    triton = installation.Installation(installation.Host.inspect())
    ports = {service: getattr(arguments, f"{service}_port") for service in _DEFAULT_PORTS}
    endpoints = Endpoints.resolve(arguments.host, ports, arguments.triton_arguments)
    endpoints.check_free()
    with installation.run_folder() as run_folder:
        repository = run_folder / "models"
        if arguments.model_repository:
            installation.link_repository(repository, arguments.model_repository.expanduser().absolute())
        else:
            # Imported here, since the hub's client is slow to import and `--help` has no use for it.
            from npu_runtime.models.download import model_folder

            # Downloading in this process shows the progress bar on the terminal.
            config = config_for(arguments.model) if arguments.model else installation.default_config()
            installation.write_repository(repository, config, model_folder(config.model))
        announce = partial(_announce, endpoints)
        Server(triton, endpoints, run_folder).run(repository, arguments.triton_arguments, announce)


def _announce(endpoints: Endpoints, models: list[str]) -> None:
    labels = {"http": "HTTP", "grpc": "gRPC", "metrics": "metrics"}
    addresses = ", ".join(f"{labels[service]} {endpoints.address(service)}" for service in endpoints.ports)
    message = f"Triton is ready: {addresses}. Ctrl-C stops it."
    if models and "http" in endpoints.ports:
        url = f"http://{endpoints.address('http')}/v2/models/{quote(models[0])}/generate"
        message += "\n\n  " + shlex.join(["curl", url, "-d", json.dumps(_EXAMPLE_REQUEST)]) + "\n"
    print(message, flush=True)


def _port(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 65536:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 1 to 65535")
    return int(text)
