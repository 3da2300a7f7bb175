"""A gateway as it runs in production: with keys, TLS and CORS, on an address of its own, and with tracing."""

import json
import os
import shutil
import socket
import ssl
import subprocess
import threading
from contextlib import closing
from http.client import HTTPSConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import httpx2
import openai
import psutil
import pytest

from npu_runtime.cli.gateway import start_gateway
from npu_runtime.cli.main import parse_command_line
from npu_runtime.errors import ConfigError
from npu_runtime.serving.endpoints import Endpoints
from tests.server.harness import PATIENCE, Server, paused, wait_for, write_repository
from tests.server.test_openai import QUESTION
from tests.support.ports import reserve_port

HOST = "127.0.0.2"
KEY = "s3cret"
ORIGIN = "https://app.example"
TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


def write_certificate(folder):
    """It is its own authority, and its key lies beside it."""
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    command += ["-subj", "/CN=test", "-addext", f"subjectAltName=IP:{HOST}"]
    subprocess.run([*command, "-keyout", "key.pem", "-out", "cert.pem"], cwd=folder, check=True)
    return folder / "cert.pem"


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return write_certificate(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="module")
def collector():
    """Takes the place of an OpenTelemetry collector, and keeps the bodies that it gets."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            collector.bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as collector:
        collector.bodies = []
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        yield collector
        collector.shutdown()


@pytest.fixture(scope="module")
def server(tiny, certificate, collector, tmp_path_factory):
    """Notes what the gateway answers while Triton, which is held still, has yet to load the models."""
    folder = tmp_path_factory.mktemp("guarded")
    checkpoint = shutil.copytree(tiny(), folder / "checkpoint")
    (checkpoint / "generation_config.json").write_text('{"do_sample": true, "top_k": 1}')
    settings = {"model": checkpoint, "chat_template": "{% for m in messages %}{{ m.content }}{% endfor %}"}
    repository = write_repository(
        folder / "models",
        llm=settings | {"served_model_name": ["org/mine", "other"]},
        plain=settings | {"generation_config": "vllm"},
    )
    flags = [f"--openai-host={HOST}", f"--allowed-origins={ORIGIN.upper()}/"]
    flags += [f"--ssl-certfile={certificate}", f"--ssl-keyfile={certificate.with_name('key.pem')}"]
    tracing = ["mode=opentelemetry", "level=TIMESTAMPS", "rate=0", "opentelemetry,bsp_schedule_delay=100"]
    tracing.append(f"opentelemetry,url=http://127.0.0.1:{collector.server_port}/v1/traces")
    flags += ["--", *(f"--trace-config={setting}" for setting in tracing)]
    variables = os.environ | {"TRITON_NPU_API_KEY": f"{KEY}\n"}
    with Server("--model-repository", repository, *flags, openai=True, variables=variables) as server:
        server.tls = ssl.create_default_context(cafile=certificate)
        wait_for(lambda: any(each.name() == "tritonserver" for each in server.descendants()))
        with paused(server.descendants()[0]):
            server.while_loading = [
                ask(server, path)[0] for path in ("/health", "/health/live", "/v1/models")
            ]
            server.while_loading.append(ask(server, "/v1/completions", {"model": "llm", "prompt": "a"})[0])
        yield server.wait_until_ready()
        assert KEY not in server.output


def ask(server, path, body=None, method=None, key=KEY, **headers):
    if key:
        headers["Authorization"] = f"bearer {key}"
    with closing(
        HTTPSConnection(HOST, server.ports["openai"], timeout=PATIENCE, context=server.tls)
    ) as client:
        client.request(method or ("POST" if body else "GET"), path, body and json.dumps(body), headers)
        response = client.getresponse()
        return response.status, response.headers, response.read()


def clients(server, key=KEY):
    url = f"https://{HOST}:{server.ports['openai']}"
    keys = {"api_key": key, "max_retries": 0}
    return (
        openai.OpenAI(base_url=f"{url}/v1", http_client=httpx2.Client(verify=server.tls), **keys),
        anthropic.Anthropic(base_url=url, http_client=httpx2.Client(verify=server.tls), **keys),
    )


@pytest.mark.full
class TestRunning:
    def test_the_answer_is_503_while_the_models_load(self, server):
        assert server.while_loading == [503, 200, 503, 503]
        assert ask(server, "/health")[0] == 200

    def test_only_the_gateway_listens_on_its_host(self, server):
        assert f"https://{HOST}:{server.ports['openai']}/v1" in server.output
        for address in ((HOST, server.ports["http"]), ("127.0.0.1", server.ports["openai"])):
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(address)

    def test_each_client_sends_the_key_in_its_own_way(self, server):
        keys = {"model": "llm", "messages": QUESTION, "max_tokens": 1}
        for_openai, for_anthropic = clients(server)
        assert for_openai.chat.completions.create(**keys).usage.completion_tokens == 1
        assert for_anthropic.messages.create(**keys).usage.output_tokens == 1
        for_openai, for_anthropic = clients(server, KEY[:-1])
        with pytest.raises(openai.AuthenticationError, match="key is wrong"):
            for_openai.chat.completions.create(**keys)
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            for_anthropic.messages.create(**keys)

    def test_only_probes_and_metrics_need_no_key(self, server):
        paths = ["/health", "/metrics", "/v1/models", "/v1/models/llm", "/tokenize", "/health/../v1/models"]
        assert [ask(server, path, key=None)[0] for path in paths] == [200, 200, 401, 401, 401, 401]

    def test_cors(self, server):
        wanted = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        status, headers, _ = ask(server, "/v1/messages", method="OPTIONS", key=None, Origin=ORIGIN, **wanted)
        assert (status, headers["Access-Control-Allow-Origin"]) == (200, ORIGIN)
        # A page can read a refusal too.
        assert ask(server, "/v1/models", key=None, Origin=ORIGIN)[1]["Access-Control-Allow-Origin"] == ORIGIN
        assert "Access-Control-Allow-Origin" not in ask(server, "/v1/models", Origin="https://a.example")[1]

    def test_a_trace_goes_on_in_triton(self, server, collector):
        body = {"model": "llm", "prompt": "a", "max_tokens": 1}
        assert ask(server, "/v1/completions", body, traceparent=f"00-{TRACE}-00f067aa0ba902b7-01")[0] == 200
        wait_for(
            lambda: any(TRACE.encode() in each or bytes.fromhex(TRACE) in each for each in collector.bodies)
        )
        assert ask(server, "/v1/completions", body, traceparent="caf\xe9")[0] == 200

    def test_served_names_stand_beside_tritons(self, server):
        client = clients(server)[0]
        assert [model.id for model in client.models.list()] == ["org/mine", "other", "llm", "plain"]
        assert client.models.retrieve("org/mine").id == "org/mine"
        assert client.completions.create(model="other", prompt="a").model == "other"

    def test_the_checkpoints_sampling_defaults(self, server):
        def count_texts(model, **keys):
            keys |= {"model": model, "n": 4, "seed": 1, "max_tokens": 8}
            client = clients(server)[0]
            chats = client.chat.completions.create(messages=QUESTION, **keys).choices
            texts = client.completions.create(prompt="the", **keys).choices
            return len({each.message.content for each in chats}), len({each.text for each in texts})

        assert count_texts("llm") == (1, 1)
        assert count_texts("llm", extra_body={"top_k": 0}) == count_texts("plain") == (4, 4)

    def test_a_dead_preparer_is_replaced_and_a_dead_gateway_ends_the_server(self, server):
        gateway, preparer = server.gateway_processes()
        preparer.kill()
        # The main thread is a zombie first, and the parent learns of the death only after the last thread.
        wait_for(lambda: preparer.status() == psutil.STATUS_ZOMBIE and preparer.num_threads() == 1)
        assert ask(server, "/tokenize", {"model": "llm", "prompt": "a"})[0] == 200
        others = server.descendants()
        gateway.kill()
        assert server.process.wait(PATIENCE) == 1
        assert "the gateway was killed" in server.output.splitlines()[-1]
        wait_for(lambda: not any(each.is_running() for each in others))


@pytest.mark.full
def test_only_a_client_with_a_certificate_of_the_authority_gets_in(certificate, tmp_path):
    key = certificate.with_name("key.pem")
    stranger = write_certificate(tmp_path)
    flags = [f"--openai-host={HOST}", f"--ssl-certfile={certificate}", f"--ssl-keyfile={key}"]
    port = reserve_port()
    arguments = parse_command_line(
        ["serve", f"--openai-port={port}", *flags, f"--ssl-ca-certs={certificate}"]
    )
    endpoints = Endpoints.resolve("127.0.0.1", {"grpc": reserve_port()}, [], tmp_path)

    def probe(own_certificate):
        context = ssl.create_default_context(cafile=certificate)
        if own_certificate:
            context.load_cert_chain(own_certificate, own_certificate.with_name("key.pem"))
        with closing(HTTPSConnection(HOST, port, timeout=PATIENCE, context=context)) as client:
            client.request("GET", "/health/live")
            return client.getresponse().status

    with closing(start_gateway(arguments, endpoints, tmp_path / "engines")):
        assert probe(certificate) == 200
        for refused in (None, stranger):
            with pytest.raises((ssl.SSLError, ConnectionError)):
                probe(refused)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--api-key= "], "--api-key is empty"),
        (["--ssl-keyfile=key.pem"], "need --ssl-certfile"),
        (["--ssl-certfile=absent.pem"], "absent.pem is not a file"),
        (["--ssl-certfile=cert.pem"], "a certificate and its own key"),
        (
            ["--ssl-certfile=cert.pem", "--ssl-keyfile=key.pem", "--ssl-ca-certs=key.pem"],
            "--ssl-ca-certs must",
        ),
        (["--allowed-origins", '["example.com"]'], "origins like https://example.com"),
        (["--allow-credentials"], "CORS is off"),
        (["--openai-host=192.0.2.1"], "--openai-host"),
    ],
)
def test_a_wrong_flag_is_named_before_anything_starts(certificate, monkeypatch, tmp_path, flags, cause):
    monkeypatch.chdir(certificate.parent)
    arguments = parse_command_line(["serve", "--openai-port=1", *flags])
    with pytest.raises(ConfigError, match=cause):
        start_gateway(arguments, Endpoints.resolve("127.0.0.1", {}, [], tmp_path), tmp_path)


def test_a_key_without_the_gateway_is_refused(tmp_path):
    endpoints = Endpoints.resolve("127.0.0.1", {}, [], tmp_path)
    with pytest.raises(ConfigError, match="needs --openai-port"):
        start_gateway(parse_command_line(["serve", "--api-key=a"]), endpoints, tmp_path)


@pytest.mark.full
def test_vllms_variable_for_the_key_is_not_silently_ignored(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    monkeypatch.delenv("TRITON_NPU_API_KEY", raising=False)
    arguments = parse_command_line(["serve", f"--openai-port={reserve_port()}"])
    endpoints = Endpoints.resolve("127.0.0.1", {"grpc": reserve_port()}, [], tmp_path)
    start_gateway(arguments, endpoints, tmp_path).close()
    assert "the gateway needs no key, since it reads TRITON_NPU_API_KEY" in caplog.text
    assert KEY not in caplog.text
