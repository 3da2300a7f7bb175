"""A real `triton-npu serve` process, and real clients for it."""

import json
import os
import queue
import re
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype

from tests.support.ports import reserve_port

COMMAND = str(Path(sys.executable).with_name("triton-npu"))
PATIENCE = 120
# Counts the untouched KV cache and each mapping of a checkpoint too, which is why the tests keep those small.
MEMORY_CAP = 8 << 30
PROMPT = "The capital of France is"
GREEDY = {"temperature": 0, "max_tokens": 12}
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def write_repository(folder, instances=1, **models):
    for name, settings in models.items():
        (folder / name / "1").mkdir(parents=True)
        (folder / name / "config.pbtxt").write_text(
            f'backend: "npu"\ninstance_group [{{ count: {instances} kind: KIND_MODEL }}]\n'
        )
        (folder / name / "1" / "model.json").write_text(json.dumps(settings, default=str))
    return folder


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)


@contextmanager
def paused(process):
    process.suspend()
    try:
        yield
    finally:
        process.resume()


class Server:
    def __init__(
        self, *arguments, command=COMMAND, memory_cap=MEMORY_CAP, openai=False, launcher=None, variables=None
    ):
        self.ports = {
            service: reserve_port() for service in ("http", "grpc", "metrics", *["openai"] * openai)
        }
        self._scratch = tempfile.TemporaryDirectory()
        self._log = Path(self._scratch.name, "log")
        self.temporary_folder = Path(self._scratch.name, "tmp")
        self.temporary_folder.mkdir()
        flags = [f"--{service}-port={port}" for service, port in self.ports.items()]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [
                    "prlimit",
                    f"--data={memory_cap}",
                    *(launcher or [command, "serve"]),
                    *flags,
                    *map(str, arguments),
                ],
                cwd=self._scratch.name,
                env=(variables or os.environ) | {"TMPDIR": str(self.temporary_folder)},
                stdout=log,
                stderr=log,
            )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.terminate()
        self.process.wait(PATIENCE)
        print(self.output)
        self._scratch.cleanup()

    @property
    def output(self):
        return self._log.read_text()

    def wait_until_ready(self):
        with ExitStack() as on_failure:
            on_failure.push(self)
            wait_for(lambda: "Triton is ready" in self.output or self.process.poll() is not None)
            assert self.process.poll() is None
            on_failure.pop_all()
        return self

    def descendants(self):
        """tritonserver, then a process for each model, and those of the gateway."""
        found = psutil.Process(self.process.pid).children(recursive=True)
        gateway = self.gateway_processes()
        return [each for each in found if each not in gateway] + gateway

    def gateway_processes(self):
        """The gateway, then its preparers."""
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.Error):
                if "npu_runtime.gateway.host" in child.cmdline():
                    return [child, *child.children()]
        return []

    def open(self, path, body):
        url = f"http://127.0.0.1:{self.ports['http']}/v2/{path}"
        try:
            return _DIRECT.open(
                urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"}),
                timeout=PATIENCE,
            )
        except urllib.error.HTTPError as error:
            return error

    def generate(self, body, model="llm"):
        with self.open(f"models/{model}/generate", body) as response:
            return response.status, json.load(response)

    def address(self, service):
        return f"127.0.0.1:{self.ports[service]}"

    def openai(self):
        # Imported here, since the environment of the emulated chips lacks it.
        from openai import OpenAI

        return OpenAI(
            base_url=f"http://{self.address('openai')}/v1", api_key="unused", max_retries=0, timeout=PATIENCE
        )

    def anthropic(self):
        from anthropic import Anthropic

        return Anthropic(
            base_url=f"http://{self.address('openai')}", api_key="unused", max_retries=0, timeout=PATIENCE
        )

    def ask_gateway(self, path, body=None, headers=None):
        """The status and the bytes of the answer. A body that is not bytes is sent as JSON."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(f"http://{self.address('openai')}{path}", data, headers or {})
        try:
            with _DIRECT.open(request, timeout=PATIENCE) as response:
                return response.status, response.read()
        except urllib.error.HTTPError as error:
            with error:
                return error.status, error.read()

    def series(self, name, model="llm"):
        """The labels and the value of each."""
        with _DIRECT.open(f"http://{self.address('metrics')}/metrics") as response:
            lines = re.findall(rf"^{name}{{(.*)}} (\S+)", response.read().decode(), re.M)
        parsed = [(dict(re.findall(r'(\w+)="(.*?)"', labels)), float(value)) for labels, value in lines]
        return [(labels, value) for labels, value in parsed if labels["model"] == model]

    def metric(self, name, model="llm"):
        series = self.series(name, model)
        assert series
        return sum(value for _, value in series)

    def counter(self, name):
        return self.metric(f"npu:{name}_total")

    def running_and_waiting(self):
        return [self.metric(f"vllm:num_requests_{state}") for state in ("running", "waiting")]

    def settled_steps(self):
        """The number of steps so far, once the engine has stopped taking them."""
        counts = [-1]

        def settled():
            time.sleep(0.7)
            counts.append(self.counter("replayed_steps") + self.counter("eager_steps"))
            # An engine that is kept off the CPU takes no steps either.
            return counts[-1] == counts[-2] and self.running_and_waiting() == [0, 0]

        wait_for(settled)
        return counts[-1]

    @contextmanager
    def grpc(self, options=None):
        with triton.InferenceServerClient(self.address("grpc"), channel_args=options) as client:
            stream = Stream(client)
            yield stream
            stream.cancel()


class Footprint:
    """The processes and shared memory of a running server."""

    def __init__(self, server):
        self._server = server
        # A zombie is an engine that `serve` has replaced, and that Triton has not reaped yet.
        self.processes = [each for each in server.descendants() if each.status() != psutil.STATUS_ZOMBIE]
        paths = {region.path for process in self.processes for region in process.memory_maps()}
        self._shared_memory = [Path(path) for path in paths if path.startswith("/dev/shm/")]
        assert self._shared_memory

    def assert_gone(self):
        assert not [process for process in self.processes if process.is_running()]
        assert not [path for path in self._shared_memory if path.exists()]
        assert not list(self._server.temporary_folder.glob("triton-npu-*"))


@dataclass
class Response:
    request_id: str
    final: bool
    error: str
    outputs: dict


class Stream:
    """One gRPC stream. It reads the raw messages, which carry the final flag of errors too."""

    def __init__(self, client):
        self.client = client
        self._requests = queue.SimpleQueue()
        self._responses = client._client_stub.ModelStreamInfer(
            iter(self._requests.get, None), timeout=PATIENCE
        )

    def send(self, text, request_id="", model="llm", parameters=None, timeout=None, **inputs):
        if isinstance(inputs.get("sampling_parameters"), dict):
            inputs["sampling_parameters"] = json.dumps(inputs["sampling_parameters"])
        tensors = [
            _tensor(name, value)
            for name, value in {"text_input": text, **inputs}.items()
            if value is not None
        ]
        request = triton._utils._get_inference_request(
            model, tensors, "", request_id, None, 0, False, False, 0, timeout, parameters
        )
        request.parameters["triton_enable_empty_final_response"].bool_param = True
        self._requests.put(request)

    def receive(self):
        message = next(self._responses)
        body, result = message.infer_response, triton.InferResult(message.infer_response)
        outputs = {tensor.name: _plain(result.as_numpy(tensor.name)) for tensor in body.outputs}
        return Response(
            body.id, body.parameters["triton_final_response"].bool_param, message.error_message, outputs
        )

    def ask(self, text, **inputs):
        """All responses up to the final flag."""
        self.send(text, **inputs)
        return self.until_final()

    def until_final(self):
        responses = [self.receive()]
        while not responses[-1].final:
            responses.append(self.receive())
        return responses

    def close(self):
        """Ends the stream in order, and returns any message that nobody has read."""
        self._requests.put(None)
        return list(self._responses)

    def cancel(self):
        self._responses.cancel()
        self._requests.put(None)


def text_of(responses):
    return "".join(response.outputs.get("text_output", "") for response in responses)


def _plain(array):
    """One element as itself, and several as a list."""
    values = [value.decode() if isinstance(value, bytes) else value for value in array.flatten().tolist()]
    return values[0] if len(values) == 1 else values


def _tensor(name, value):
    if not isinstance(value, np.ndarray):
        value = np.array([value], dtype=object if isinstance(value, bytes | str) else None)
    return triton.InferInput(name, value.shape, np_to_triton_dtype(value.dtype)).set_data_from_numpy(value)
