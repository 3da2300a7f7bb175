"""`triton-npu serve`: a real Triton server with this backend."""

import argparse
import json
import shlex
import signal
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, get_args
from urllib.parse import quote

from npu_runtime.cli.arguments import port_number, user_path
from npu_runtime.cli.gateway import add_gateway_flags, start_gateway
from npu_runtime.cli.setting_flags import add_setting_flags, config_from, refuse_with_repository
from npu_runtime.serving import installation
from npu_runtime.serving.endpoints import Endpoints
from npu_runtime.serving.server import FailurePolicy, Server
from npu_runtime.triton.lifeline import DEFAULT_DRAIN_SECONDS
from npu_runtime.triton.loaded import LoadedEngines
from npu_runtime.triton.repository import link_repository, write_repository

_DEFAULT_PORTS = {"http": 8000, "grpc": 8001, "metrics": 8002}
_LONGEST_DRAIN_SECONDS = 86_400
# By the model's task.
_EXAMPLE_REQUESTS = {
    "generate": {
        "text_input": "The capital of France is",
        "parameters": {"max_tokens": 32, "temperature": 0},
    },
    "embed": {"embedding_request": json.dumps({"input": "Paris is in France."})},
    "classify": {"score_request": json.dumps({"query": "Where is Paris?", "documents": ["In France."]})},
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
            f"--{service}-port", type=port_number, default=port, metavar="PORT", help="default: %(default)s"
        )
    add_gateway_flags(parser)
    add_setting_flags(parser)
    parser.add_argument(
        "--on-engine-failure",
        type=str.lower,
        choices=get_args(FailurePolicy),
        default="stay",
        help="if an engine dies: refuse its requests, reload it, or exit (default: %(default)s)",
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
        from npu_runtime.serving.guard.host import Guard

        guard = Guard(endpoints, run_folder / "engines", arguments.max_request_bytes)
        cleanup.callback(guard.close)
        gateway = start_gateway(arguments, endpoints, run_folder / "engines")
        if gateway:
            cleanup.callback(gateway.close)
        repository = run_folder / "models"
        if arguments.model_repository:
            link_repository(repository, arguments.model_repository.absolute(), arguments.triton_arguments)
        else:
            # Imported here, since the hub's client is slow to import and `--help` has no use for it.
            from npu_runtime.chat.checks import check_chat_settings
            from npu_runtime.checkpoint.download import with_downloads

            # Downloading in this process shows the progress bar on the terminal.
            config = config_from(arguments, has_default_model=True)
            check_chat_settings(config)
            write_repository(repository, with_downloads(config))

        def on_ready(models: list[str]) -> None:
            guard.open()
            _announce(endpoints, gateway.url if gateway else None, models, run_folder / "engines")

        server = Server(triton, endpoints, run_folder, arguments.on_engine_failure, arguments.drain_seconds)
        if gateway:
            server.companions["the gateway"] = gateway.process
        server.run(repository, list(endpoints.flags.for_triton), on_ready)


def _announce(endpoints: Endpoints, gateway_url: str | None, models: list[str], records: Path) -> None:
    labels = {"http": "HTTP", "grpc": "gRPC", "metrics": "metrics"}
    addresses = [f"{labels[service]} {endpoints.address(service)}" for service in endpoints.ports]
    addresses += [f"OpenAI {gateway_url}"] if gateway_url else []
    message = f"Triton is ready: {', '.join(addresses)}. Ctrl-C stops it."
    if models and "http" in endpoints.ports:
        url = f"http://{endpoints.address('http')}/v2/models/{quote(models[0])}/generate"
        engine = LoadedEngines(records).current().get(models[0])
        request = _EXAMPLE_REQUESTS[engine.task if engine else "generate"]
        message += "\n\n  " + shlex.join(["curl", url, "-d", json.dumps(request)]) + "\n"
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
