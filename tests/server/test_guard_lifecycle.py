"""The guard beside other backends' models, slow loads, stalled clients and tritonserver's own flags."""

import json
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest
import tritonclient.grpc as triton_grpc
import tritonclient.http as triton_http
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException, shared_memory

from npu_runtime.request_limits import STALL_SECONDS
from tests.server.harness import GREEDY, PROMPT, Footprint, Server, wait_for, write_repository
from tests.server.wire import call, connect, head_of, post_of, read_response

pytestmark = pytest.mark.full

LIMIT = 80 << 20
KEY = {"admin": "secret"}
TENSORS = (
    'backend: "python"\n'
    'input [{ name: "x" data_type: TYPE_UINT8 dims: [-1] }]\n'
    'output [{ name: "y" data_type: TYPE_UINT8 dims: [-1] }]\n'
    "instance_group [{ kind: KIND_CPU }]\n"
)
# Its load lasts for as long as the file `hold` lies in the repository.
ECHO = """
import pathlib, time
import triton_python_backend_utils as utils

class TritonPythonModel:
    def initialize(self, arguments):
        hold = pathlib.Path(arguments["model_repository"]).with_name("hold")
        while hold.exists():
            hold.write_text("loading")
            time.sleep(0.1)

    def execute(self, requests):
        tensors = [utils.Tensor("y", each.inputs()[0].as_numpy()) for each in requests]
        return [utils.InferenceResponse([tensor]) for tensor in tensors]
"""
# Takes a request for as long as the file `wait` exists, and then writes whether it was cancelled.
PATIENT = """
import pathlib, time
import numpy, triton_python_backend_utils as utils

class TritonPythonModel:
    def initialize(self, arguments):
        self.folder = pathlib.Path(arguments["model_repository"])

    def execute(self, requests):
        (self.folder / "wait").touch()
        while (self.folder / "wait").exists():
            time.sleep(0.05)
        (self.folder / "outcome").write_text("cancelled" if requests[0].is_cancelled() else "finished")
        return [utils.InferenceResponse([utils.Tensor("y", numpy.zeros(8 << 20, "uint8"))])]
"""
# Sends about 1 MB a second until it is cancelled, and then leaves a file named after its input.
FLOOD = """
import pathlib, threading, time
import numpy, triton_python_backend_utils as utils

class TritonPythonModel:
    def initialize(self, arguments):
        self.folder = pathlib.Path(arguments["model_repository"])
        self.lock = threading.Lock()

    def execute(self, requests):
        for each in requests:
            name = str(each.inputs()[0].as_numpy()[0])
            threading.Thread(target=self.flood, args=(each.get_response_sender(), name), daemon=True).start()

    def flood(self, sender, name):
        for _ in range(1500):
            time.sleep(0.1)
            with self.lock:
                if sender.is_cancelled():
                    (self.folder / name).touch()
                    break
                sender.send(utils.InferenceResponse([utils.Tensor("y", numpy.zeros(100_000, "uint8"))]))
        with self.lock:
            sender.send(flags=utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""


def write_python_model(repository, name, code, settings=""):
    (repository / name / "1").mkdir(parents=True)
    (repository / name / "config.pbtxt").write_text(TENSORS + settings)
    (repository / name / "1" / "model.py").write_text(code)
    return repository


@pytest.fixture(scope="module")
def repository(tiny, tmp_path_factory):
    folder = write_repository(tmp_path_factory.mktemp("guarded"), llm={"model": tiny(), "max_num_seqs": 2})
    write_python_model(folder, "echo", ECHO)
    write_python_model(folder, "patient", PATIENT)
    return write_python_model(folder, "flood", FLOOD, "model_transaction_policy { decoupled: true }")


@pytest.fixture(scope="module")
def server(repository):
    for_triton = [
        "--model-control-mode=explicit",
        "--load-model=*",
        "--http-restricted-api=model-repository:admin=secret",
        "--grpc-restricted-protocol",
        "statistics,model-repository:other=key",
    ]
    with Server("--model-repository", repository, "--max-request-bytes", LIMIT, "--", *for_triton) as server:
        yield server.wait_until_ready()
        assert "Traceback" not in server.output


def echo(module, client, tensor, **options):
    inputs = [module.InferInput("x", tensor.shape, "UINT8").set_data_from_numpy(tensor)]
    return client.infer("echo", inputs, **options).as_numpy("y")


@pytest.mark.parametrize(
    ("module", "service", "compressed"),
    [
        (triton_http, "http", {"request_compression_algorithm": "gzip"}),
        (triton_grpc, "grpc", {"compression_algorithm": "gzip"}),
    ],
)
def test_binary_tensors_pass_up_to_the_limit_that_was_set(server, module, service, compressed):
    # As JSON, these bytes would be nested too deeply.
    large = np.full(70 << 20, ord("["), "uint8")
    noise = np.random.default_rng(0).integers(0, 256, 1 << 20, "uint8")
    with module.InferenceServerClient(server.address(service)) as client:
        assert np.array_equal(echo(module, client, large), large)
        assert np.array_equal(echo(module, client, noise, **compressed), noise)
        for options in ({}, compressed):
            with pytest.raises(InferenceServerException, match=f"--max-request-bytes is {LIMIT}"):
                echo(module, client, np.zeros(LIMIT + 1, "uint8"), **options)
        assert np.array_equal(echo(module, client, noise), noise)


@pytest.mark.parametrize(("module", "service"), [(triton_http, "http"), (triton_grpc, "grpc")])
def test_the_top_class_of_numbers_is_given(server, module, service):
    with module.InferenceServerClient(server.address(service)) as client:
        outputs = [module.InferRequestedOutput("y", class_count=1)]
        assert echo(module, client, np.array([3, 9, 4], "uint8"), outputs=outputs).tolist() == [b"9:1"]


@pytest.mark.parametrize("ending", ["deadline", "cancellation", "hang-up"])
def test_triton_never_hears_that_a_client_gave_up_a_unary_call(server, repository, ending):
    wait = repository / "patient" / "wait"
    outcome = repository / "patient" / "outcome"
    outcome.write_text("")
    tensor = np.zeros(1, "uint8")
    inputs = [triton_grpc.InferInput("x", [1], "UINT8").set_data_from_numpy(tensor)]
    errors = []
    open_files = psutil.Process(server.process.pid).num_fds()
    with triton_grpc.InferenceServerClient(server.address("grpc")) as client:
        timeout = 3 if ending == "deadline" else None
        running = client.async_infer(
            "patient", inputs, lambda result, error: errors.append(error), client_timeout=timeout
        )
        wait_for(wait.exists)
        if ending == "cancellation":
            running.cancel()
        elif ending == "hang-up":
            client.close()
        wait_for(lambda: errors)
        # Time for a cancellation to reach Triton, if it were passed on.
        time.sleep(1)
        wait.unlink()
        wait_for(outcome.read_text)
        assert outcome.read_text() == "finished"
        if ending != "hang-up":
            assert np.array_equal(echo(triton_grpc, client, tensor), tensor)
    wait_for(lambda: psutil.Process(server.process.pid).num_fds() <= open_files)


def test_triton_survives_deadlines_that_pass_just_as_unary_calls_end(server):
    tensor = np.zeros(1, "uint8")
    with triton_grpc.InferenceServerClient(server.address("grpc")) as client:
        for seconds in np.random.default_rng(0).uniform(0.0002, 0.006, 2000):
            with suppress(InferenceServerException):
                echo(triton_grpc, client, tensor, client_timeout=seconds)
        assert np.array_equal(echo(triton_grpc, client, tensor), tensor)


def test_an_input_may_lie_in_shared_memory(server):
    tensor = np.arange(100, dtype="uint8")
    key = f"/guard-test-{server.process.pid}"
    with triton_http.InferenceServerClient(server.address("http")) as client, ExitStack() as cleanup:
        region = shared_memory.create_shared_memory_region("x", key, 100)
        cleanup.callback(shared_memory.destroy_shared_memory_region, region)
        shared_memory.set_shared_memory_region(region, [tensor])
        client.register_system_shared_memory("x", key, 100)
        cleanup.callback(client.unregister_system_shared_memory)
        inputs = [triton_http.InferInput("x", [100], "UINT8").set_shared_memory("x", 100)]
        assert np.array_equal(client.infer("echo", inputs).as_numpy("y"), tensor)


def test_unfinished_bodies_share_a_bounded_memory_and_leave_room_for_small_ones(server):
    almost_whole = head_of("/v2/models/echo/infer", f"Content-Length: {LIMIT}") + b" " * (LIMIT - 1)
    with ExitStack() as connections:
        for _ in range(7):
            last = connections.enter_context(connect(server))
            last.sendall(almost_whole)
        status, body = read_response(last.makefile("rb"))
        assert status == 503
        assert b"try again later" in body
        assert server.generate({"text_input": PROMPT, "parameters": GREEDY})[0] == 200
    wait_for(lambda: b"failed to parse" in call(server, "/v2/models/echo/infer", b" " * (60 << 20))[1])


def test_other_clients_go_on_during_a_load_over_http(server, repository):
    hold = repository / "hold"
    hold.touch()
    # A changed file makes Triton load the model anew.
    (repository / "echo" / "1" / "model.py").write_text(ECHO + "\n")
    request = {"text_input": PROMPT, "parameters": GREEDY}
    with connect(server) as connection, connection.makefile("rb") as received, ThreadPoolExecutor() as pool:
        connection.sendall(post_of("/v2/models/llm/generate", request))
        before = read_response(received)
        load = pool.submit(call, server, "/v2/repository/models/echo/load", b"{}", KEY)
        try:
            wait_for(hold.read_text)
            connection.sendall(post_of("/v2/models/llm/generate", request))
            assert read_response(received) == before
            assert call(server, "/v2/health/live")[0] == 200
            assert call(server, "/v2/repository/index", b"", KEY)[0] == 200
            with server.grpc() as stream:
                assert stream.client.is_model_ready("llm")
                assert not stream.ask(PROMPT, sampling_parameters=GREEDY)[0].error
            assert not load.done()
        finally:
            hold.unlink()
        assert load.result() == (200, b"")


def test_loads_over_http_keep_their_parameters_errors_and_restrictions(server):
    load = "/v2/repository/models/copy/load"
    assert call(server, load, b"{}")[0] == 403
    assert call(server, load, b"{}", {"admin": "guess"})[0] == 403
    assert call(server, load, b'{"parameters": {"config": 1}}', KEY)[0] == 400
    assert b"failed to load 'copy'" in call(server, load, b"", KEY)[1]
    with triton_http.InferenceServerClient(server.address("http")) as client:
        config = client.get_model_config("echo") | {"name": "copy"}
        client.load_model("copy", KEY, config=json.dumps(config), files={"file:1/model.py": ECHO.encode()})
        assert client.is_model_ready("copy")
        client.unload_model("copy", KEY, unload_dependents=True)
        assert not client.is_model_ready("copy")


def test_clients_that_never_read_are_dropped_and_one_that_reads_is_not(server, repository):
    def flood(client, name):
        tensor = service_pb2.ModelInferRequest.InferInputTensor(name="x", datatype="UINT8", shape=[1])
        request = service_pb2.ModelInferRequest(
            model_name="flood", inputs=[tensor], raw_input_contents=[bytes([name])]
        )
        return client._client_stub.ModelStreamInfer(iter([request]))

    def is_cancelled(name):
        return (repository / "flood" / str(name)).exists()

    with connect(server) as connection, triton_grpc.InferenceServerClient(server.address("grpc")) as client:
        started = time.monotonic()
        connection.sendall(post_of("/v2/models/flood/generate_stream", {"x": [1]}))
        stalled = flood(client, 2)
        reading = flood(client, 3)
        while not (is_cancelled(1) and is_cancelled(2)):
            next(reading)
        assert time.monotonic() - started > STALL_SECONDS
        assert not is_cancelled(3)
        with pytest.raises(grpc.RpcError, match="did not read its responses"):
            list(stalled)
        reading.cancel()
        wait_for(lambda: is_cancelled(3))


def test_an_engine_that_failed_is_not_ready(server):
    (record,) = server.temporary_folder.glob("triton-npu-*/engines/process-*.json")
    healthy = record.read_text()

    def readiness():
        over_http = [call(server, f"/v2/{path}/ready")[0] for path in ("health", "models/llm", "models/echo")]
        with triton_grpc.InferenceServerClient(server.address("grpc")) as client:
            check = client._channel.unary_unary("/grpc.health.v1.Health/Check")
            models = [client.is_model_ready(name) for name in ("llm", "echo")]
            return over_http, [client.is_server_ready(), *models], check(b"")

    # Triton itself is not ready while an earlier test's model is being unloaded.
    wait_for(lambda: readiness() == ([200, 200, 200], [True, True, True], b"\x08\x01"))
    try:
        record.write_text(json.dumps(json.loads(healthy) | {"failure": "a rank was lost"}))
        assert readiness() == ([503, 503, 200], [False, False, True], b"\x08\x02")
    finally:
        record.write_text(healthy)


def test_triton_has_no_port_of_its_own_and_an_idle_guard_never_wakes(server):
    assert not [each for process in server.descendants() for each in process.net_connections("inet")]

    def wake_ups():
        return [
            [line for line in status.read_text().splitlines() if "ctxt_switches" in line]
            for status in Path(f"/proc/{server.process.pid}/task").glob("*/status")
            # The main thread watches over Triton.
            if status.parent.name != str(server.process.pid)
        ]

    def is_idle():
        before = wake_ups()
        time.sleep(3)
        return wake_ups() == before

    with connect(server):
        wait_for(is_idle)


def test_the_answer_is_503_until_the_models_have_loaded(tmp_path):
    (write_python_model(tmp_path, "echo", ECHO) / "hold").touch()
    with Server("--model-repository", tmp_path) as server:
        try:
            wait_for((tmp_path / "hold").read_text)
            for path, body in [
                ("health/ready", None),
                ("models/echo/ready", None),
                ("models/echo/infer", "{}"),
            ]:
                assert call(server, f"/v2/{path}", body)[0] == 503
            with pytest.raises(InferenceServerException, match="UNAVAILABLE"):
                triton_grpc.InferenceServerClient(server.address("grpc")).is_server_ready()
        finally:
            (tmp_path / "hold").unlink()
        wait_for(lambda: call(server, "/v2/health/ready")[0] == 200)
        assert call(server, "/metrics", service="metrics")[0] == 200
        footprint = Footprint(server)
        with connect(server), connect(server, "grpc"):
            server.process.terminate()
            assert server.process.wait(20) == 0
        footprint.assert_gone()
        assert "NODELAY" not in server.output
        assert "Traceback" not in server.output


def test_grpc_with_mutual_tls_over_ipv6_and_without_http(tmp_path):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    openssl = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:::1"
    subprocess.run([*openssl.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    for_triton = [
        "--allow-http=false",
        "--reuse-grpc-port=1",
        "--grpc-use-ssl-mutual=true",
        f"--grpc-server-cert={certificate}",
        f"--grpc-server-key={key}",
        f"--grpc-root-cert={certificate}",
    ]
    repository = write_python_model(tmp_path / "models", "echo", ECHO)
    with Server("--model-repository", repository, "--host", "::1", "--", *for_triton) as server:
        server.wait_until_ready()
        address = f"[::1]:{server.ports['grpc']}"
        tensor = np.ones(1 << 20, "uint8")
        trusting = {"ssl": True, "root_certificates": certificate}
        with triton_grpc.InferenceServerClient(
            address, **trusting, private_key=key, certificate_chain=certificate
        ) as client:
            assert np.array_equal(echo(triton_grpc, client, tensor), tensor)
            with pytest.raises(InferenceServerException, match="--max-request-bytes"):
                echo(triton_grpc, client, np.zeros(65 << 20, "uint8"))
        for options in (trusting, {}):
            with pytest.raises(InferenceServerException, match="UNAVAILABLE"):
                triton_grpc.InferenceServerClient(address, **options).is_server_live()
        listening = psutil.Process(server.process.pid).net_connections()
        assert server.ports["http"] not in [each.laddr.port for each in listening]
        socket.create_server(("::1", server.ports["grpc"]), family=socket.AF_INET6, reuse_port=True).close()
        assert "Traceback" not in server.output


def test_a_model_loads_beside_more_connections_than_select_could_watch(server):
    with ExitStack() as connections:
        for _ in range(600):
            connections.enter_context(connect(server, "grpc")).sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        wait_for(lambda: psutil.Process(server.process.pid).num_fds() > 1024)
        assert call(server, "/v2/repository/models/llm/unload", b"", KEY)[0] == 200
        assert call(server, "/v2/repository/models/llm/load", b"", KEY)[0] == 200
    assert server.generate({"text_input": PROMPT, "parameters": GREEDY})[0] == 200
