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
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype

from client_examples.demo import free_ports

COMMAND = str(Path(sys.executable).with_name("triton-npu"))
PATIENCE = 120
# Counts the untouched KV cache and each mapping of a checkpoint too, which is why the tests keep those small.
MEMORY_CAP = 8 << 30
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def write_repository(folder, **models):
    for name, settings in models.items():
        (folder / name / "1").mkdir(parents=True)
        (folder / name / "config.pbtxt").write_text('backend: "npu"\ninstance_group [{ kind: KIND_MODEL }]\n')
        (folder / name / "1" / "model.json").write_text(json.dumps(settings, default=str))
    return folder


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)


class Server:
    def __init__(self, *arguments, command=COMMAND, memory_cap=MEMORY_CAP):
        self.ports = free_ports()
        self._scratch = tempfile.TemporaryDirectory()
        self._log = Path(self._scratch.name, "log")
        self.temporary_folder = Path(self._scratch.name, "tmp")
        self.temporary_folder.mkdir()
        flags = [f"--{service}-port={port}" for service, port in self.ports.items()]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                ["prlimit", f"--data={memory_cap}", command, "serve", *flags, *map(str, arguments)],
                cwd=self._scratch.name,
                env=os.environ | {"TMPDIR": str(self.temporary_folder)},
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
        """tritonserver, then a process for each model."""
        return psutil.Process(self.process.pid).children(recursive=True)

    def open(self, path, body):
        url = f"http://127.0.0.1:{self.ports['http']}/v2/{path}"
        try:
            return _DIRECT.open(url, json.dumps(body).encode(), PATIENCE)
        except urllib.error.HTTPError as error:
            return error

    def generate(self, body, model="llm"):
        with self.open(f"models/{model}/generate", body) as response:
            return response.status, json.load(response)

    def counter(self, name):
        with _DIRECT.open(f"http://127.0.0.1:{self.ports['metrics']}/metrics") as response:
            series = re.findall(rf'^npu:{name}_total{{model="llm",.*}} (\S+)', response.read().decode(), re.M)
        assert series
        return sum(map(float, series))

    def settled_steps(self):
        """The number of steps so far, once the engine has stopped taking them."""
        counts = [-1]

        def settled():
            time.sleep(0.7)
            counts.append(self.counter("replayed_steps") + self.counter("eager_steps"))
            return counts[-1] == counts[-2]

        wait_for(settled)
        return counts[-1]

    def grpc_error(self, **inputs):
        """With its status code. The header that asks for it can crash a Triton that had streams cancelled."""
        errors = queue.SimpleQueue()
        with triton.InferenceServerClient(f"127.0.0.1:{self.ports['grpc']}") as client:
            client.start_stream(
                lambda result, error: errors.put(error), headers={"triton_grpc_error": "true"}
            )
            client.async_stream_infer("llm", [_tensor(*pair) for pair in inputs.items()])
            return errors.get(timeout=PATIENCE)

    @contextmanager
    def grpc(self):
        with triton.InferenceServerClient(f"127.0.0.1:{self.ports['grpc']}") as client:
            stream = Stream(client)
            yield stream
            stream.cancel()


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

    def send(self, text, request_id="", model="llm", parameters=None, **inputs):
        if isinstance(inputs.get("sampling_parameters"), dict):
            inputs["sampling_parameters"] = json.dumps(inputs["sampling_parameters"])
        tensors = [_tensor(name, value) for name, value in {"text_input": text, **inputs}.items()]
        request = triton._utils._get_inference_request(
            model, tensors, "", request_id, None, 0, False, False, 0, None, parameters
        )
        request.parameters["triton_enable_empty_final_response"].bool_param = True
        self._requests.put(request)

    def receive(self):
        message = next(self._responses)
        body, result = message.infer_response, triton.InferResult(message.infer_response)
        outputs = {tensor.name: result.as_numpy(tensor.name).item() for tensor in body.outputs}
        outputs = {
            name: value.decode() if isinstance(value, bytes) else value for name, value in outputs.items()
        }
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
    return "".join(response.outputs["text_output"] for response in responses)


def _tensor(name, value):
    value = value.encode() if isinstance(value, str) else value
    array = np.array([value], dtype=object if isinstance(value, bytes) else None)
    return triton.InferInput(name, [1], np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
