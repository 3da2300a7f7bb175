"""`triton-npu serve`: a real Triton server with this backend."""

import argparse
import json
import shlex
import signal
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args
from urllib.parse import quote

from npu_runtime.cli.arguments import user_path
from npu_runtime.cli.setting_flags import add_setting_flags, config_from, refuse_with_repository
from npu_runtime.errors import ConfigError
from npu_runtime.triton import installation
from npu_runtime.triton.endpoints import Endpoints
from npu_runtime.triton.lifeline import DEFAULT_DRAIN_SECONDS
from npu_runtime.triton.repository import MODEL_NAME, link_repository, write_repository
from npu_runtime.triton.server import FailurePolicy, Server

if TYPE_CHECKING:
    from npu_runtime.gateway.host import Gateway

_DEFAULT_PORTS = {"http": 8000, "grpc": 8001, "metrics": 8002}
_LONGEST_DRAIN_SECONDS = 86_400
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
    source.add_argument(
        "--model-repository", type=user_path, metavar="DIR", help="serve this repository instead"
    )
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    for service, port in _DEFAULT_PORTS.items():
        parser.add_argument(
            f"--{service}-port", type=_port, default=port, metavar="PORT", help="default: %(default)s"
        )
    parser.add_argument(
        "--openai-port", type=_port, metavar="PORT", help="also serve OpenAI's API; default: off"
    )
    add_setting_flags(parser)
    parser.add_argument(
        "--on-engine-failure",
        type=str.lower,
        choices=get_args(FailurePolicy),
        default="stay",
        help="when an engine dies: stay up and refuse its requests, reload it, or exit (default: %(default)s)",
    )
    parser.add_argument(
        "--drain-seconds",
        type=_drain_seconds,
        default=DEFAULT_DRAIN_SECONDS,
        metavar="SECONDS",
        help="the time that running requests have to finish at a stop (default: %(default)s)",
    )
    parser.add_argument(
        "--max-request-bytes",
        type=_byte_count,
        metavar="BYTES",
        help="the largest HTTP body or gRPC message at Triton's ports "
        "(default: 64 MiB, or what the engines' request_limits need)",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    refuse_with_repository(arguments)
    # Until the server takes the signals over, SIGTERM unwinds like Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    triton = installation.Installation(installation.Host.inspect())
    ports = {service: getattr(arguments, f"{service}_port") for service in _DEFAULT_PORTS}
    with installation.run_folder() as run_folder, ExitStack() as cleanup:
        endpoints = Endpoints.resolve(arguments.host, ports, arguments.triton_arguments, run_folder)
        endpoints.check_free()
        # Imported here, since it needs the `server` extra, and `Installation` has now found that.
        from npu_runtime.triton.guard.host import Guard

        guard = Guard(endpoints, run_folder / "engines", arguments.max_request_bytes)
        cleanup.callback(guard.close)
        repository, aliases, gateway = run_folder / "models", {}, None
        if arguments.model_repository:
            link_repository(repository, arguments.model_repository.absolute(), arguments.triton_arguments)
        else:
            # Imported here, since the hub's client is slow to import and `--help` has no use for it.
            from npu_runtime.checkpoint.download import with_downloads

            # Downloading in this process shows the progress bar on the terminal.
            config = config_from(arguments, has_default_model=True)
            write_repository(repository, with_downloads(config))
            aliases[config.model] = MODEL_NAME
        if arguments.openai_port:
            gateway = _open_gateway(endpoints, arguments.openai_port, repository, aliases)
            cleanup.callback(gateway.close)

        def on_ready(models: list[str]) -> None:
            guard.open()
            if gateway:
                gateway.start()
            _announce(endpoints, arguments.openai_port, models)

        server = Server(triton, endpoints, run_folder, arguments.on_engine_failure, arguments.drain_seconds)
        server.run(repository, list(endpoints.flags.for_triton), on_ready)


def _open_gateway(endpoints: Endpoints, port: int, repository: Path, aliases: dict[str, str]) -> "Gateway":
    if "grpc" not in endpoints.ports or port in endpoints.ports.values():
        raise ConfigError("--openai-port needs a port of its own, and Triton's gRPC service turned on")
    from npu_runtime.gateway.catalogue import Catalogue
    from npu_runtime.gateway.host import Gateway

    return Gateway(
        endpoints.listen("openai", port), endpoints.address("grpc"), Catalogue(repository, aliases)
    )


def _announce(endpoints: Endpoints, openai_port: int | None, models: list[str]) -> None:
    labels = {"http": "HTTP", "grpc": "gRPC", "metrics": "metrics"}
    addresses = [f"{labels[service]} {endpoints.address(service)}" for service in endpoints.ports]
    addresses += [f"OpenAI http://{endpoints.address_at(openai_port)}/v1"] if openai_port else []
    message = f"Triton is ready: {', '.join(addresses)}. Ctrl-C stops it."
    if models and "http" in endpoints.ports:
        url = f"http://{endpoints.address('http')}/v2/models/{quote(models[0])}/generate"
        message += "\n\n  " + shlex.join(["curl", url, "-d", json.dumps(_EXAMPLE_REQUEST)]) + "\n"
    print(message, flush=True)


def _drain_seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) <= _LONGEST_DRAIN_SECONDS:
            return float(text)
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a number of seconds from 0 to {_LONGEST_DRAIN_SECONDS}"
    )


def _byte_count(text: str) -> int:
    # Triton keeps these sizes in 32 bits.
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of bytes from 1 to {2**31 - 1}")
    return int(text)


def _port(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 65536:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 1 to 65535")
    return int(text)
