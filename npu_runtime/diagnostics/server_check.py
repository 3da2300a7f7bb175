"""One request through the embedded Triton. Its stub embeds Python, in which a vendor's library may differ."""

import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path
from typing import TextIO

from npu_runtime.checkpoint.download import checkpoint_folder
from npu_runtime.checkpoint.task import choose_task
from npu_runtime.config import EngineConfig
from npu_runtime.distributed.heartbeat import LONGEST_STEP
from npu_runtime.distributed.rendezvous import LOOPBACK
from npu_runtime.errors import NpuError
from npu_runtime.platforms.platform import COLLECTIVE_TIMEOUT
from npu_runtime.serving.installation import Host
from npu_runtime.triton.repository import MODEL_NAME

_SERVE = [sys.executable, "-m", "npu_runtime", "serve"]
# The ensembles would each start a process, and none of them uses the device.
_ONLY_THE_ENGINE = ["--model-control-mode=explicit", f"--load-model={MODEL_NAME}"]
_SERVICES = ("http", "grpc", "metrics")
_REQUEST = {"text_input": "The", "parameters": {"max_tokens": 8, "temperature": 0, "ignore_eos": True}}
# Both kinds of pooling model can score.
_POOLING_REQUEST = {"score_request": json.dumps({"query": "The", "documents": ["The end"]})}
_POLL_SECONDS = 0.2


def reason_to_skip(config: EngineConfig) -> str | None:
    if config.nnodes > 1:
        return "the workers of the other hosts would have to be started again"
    if lacks := Host.inspect().problems():
        return "the embedded server needs " + "; and ".join(lacks)
    return None


def ask_server(config: EngineConfig, log: TextIO) -> str:
    """Serves this config on loopback, and returns its answer. The server's output goes to `log`."""
    generates = choose_task(config, checkpoint_folder(config)) == "generate"
    with tempfile.TemporaryDirectory(prefix="triton-npu-selftest-") as folder:
        settings = Path(folder, "model.json")
        settings.write_text(config.model_dump_json(exclude_defaults=True), encoding="utf-8")
        output = Path(folder, "output")
        ports = _free_ports()
        flags = [f"--host={LOOPBACK}", *(f"--{service}-port={port}" for service, port in ports.items())]
        command = [*_SERVE, str(settings), *flags, "--", *_ONLY_THE_ENGINE]
        with output.open("wb") as sink:
            server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sink, stderr=sink)
        try:
            _await_ready(server, output)
            return _post(ports["http"], _REQUEST if generates else _POOLING_REQUEST)
        finally:
            # `serve` kills a Triton that does not stop by itself.
            server.terminate()
            server.wait()
            log.write(output.read_text(encoding="utf-8", errors="replace"))


def _free_ports() -> dict[str, int]:
    with ExitStack() as held:
        listeners = {
            service: held.enter_context(socket.create_server((LOOPBACK, 0))) for service in _SERVICES
        }
        return {service: listener.getsockname()[1] for service, listener in listeners.items()}


def _await_ready(server: "subprocess.Popen[bytes]", output: Path) -> None:
    deadline = time.monotonic() + COLLECTIVE_TIMEOUT.total_seconds()
    while b"Triton is ready" not in output.read_bytes():
        if server.poll() is not None:
            last_line = output.read_text(encoding="utf-8", errors="replace").rstrip().rpartition("\n")[2]
            raise NpuError(f"the server ended with status {server.returncode}: {last_line}")
        if time.monotonic() > deadline:
            raise NpuError(f"the server was not ready within {COLLECTIVE_TIMEOUT.total_seconds():g} s")
        time.sleep(_POLL_SECONDS)


def _post(port: int, request: Mapping[str, object]) -> str:
    with closing(HTTPConnection(LOOPBACK, port, timeout=2 * LONGEST_STEP.total_seconds())) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", f"/v2/models/{MODEL_NAME}/generate", json.dumps(request), headers)
        answer = json.load(connection.getresponse())
    if "error" in answer:
        raise NpuError(answer["error"])
    return str(answer["text_output"] if "text_output" in answer else answer["score"])
