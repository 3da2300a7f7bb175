"""Gateway clients that ask for too much, read too little, or leave at a bad moment."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from npu_runtime import SamplingParams
from tests.server.harness import PATIENCE, Server, wait_for, write_repository

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore:deprecated")]

LIMITS = {"max_logprob_bytes": 1 << 20, "max_unsent_bytes": 2 << 20, "max_open_bytes": 4 << 20}
# Some hundred megabytes of events.
FLOOD = {"prompt": "the", "n": 32, "max_tokens": 8000, "ignore_eos": True, "logprobs": 20, "stream": True}


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    settings = {"model": tiny(), "max_num_seqs": 32, "request_limits": LIMITS, "max_model_len": 8192}
    settings["hf_overrides"] = {"max_position_embeddings": 8192}
    repository = write_repository(tmp_path_factory.mktemp("stressed"), llm=settings)
    flags = ["--", "--model-control-mode=explicit", "--load-model=llm"]
    with Server("--model-repository", repository, *flags, openai=True).wait_until_ready() as server:
        yield server
        assert "Traceback" not in server.output


def send(server, keys, request_id="a"):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(PATIENCE)
    connection.connect(("127.0.0.1", server.ports["openai"]))
    body = json.dumps({"model": "llm", **keys})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nX-Request-Id: {request_id}\r\n"
    head += f"Content-Length: {len(body)}\r\n\r\n"
    connection.sendall((head + body).encode())
    return connection


def is_idle(server):
    return server.metric("vllm:num_requests_running") + server.metric("vllm:num_requests_waiting") == 0


def test_the_limit_on_logprobs_holds_for_a_whole_call(server):
    complete = server.openai().completions.create
    keys = {"model": "llm", "max_tokens": 40, "logprobs": 20, "extra_body": {"ignore_eos": True}}
    assert complete(prompt="the", **keys).usage.completion_tokens == 40
    before = server.metric("vllm:generation_tokens_total")
    with pytest.raises(openai.BadRequestError, match="max_logprob_bytes"):
        complete(prompt=["the"] * 1024, **keys)
    server.settled_steps()
    assert server.metric("vllm:generation_tokens_total") - before < 1024 * 40 / 2
    chunks = complete(prompt=["the"] * 100, stream=True, **keys)
    assert sum(len(each.choices[0].logprobs.tokens) for each in chunks) == 100 * 40


def test_many_prompts_keep_their_order(server, load):
    prompts = [[number % 200 + 5, number // 200 + 5] for number in range(1024)]
    answer = server.openai().completions.create(model="llm", prompt=prompts, max_tokens=3, temperature=0)
    expected = load().generate(prompts, SamplingParams(max_tokens=3, temperature=0))
    assert [each.text for each in answer.choices] == [each.text for each in expected]


def test_a_client_that_never_reads_loses_its_answer_and_then_its_connection(server):
    gateway = server.gateway_processes()[0]
    before = gateway.memory_info().rss
    with send(server, FLOOD, "deaf") as connection:
        wait_for(lambda: not is_idle(server))
        wait_for(lambda: is_idle(server))
        assert gateway.memory_info().rss - before < 40 << 20
        port = connection.getsockname()[1]
        wait_for(
            lambda: all(not each.raddr or each.raddr.port != port for each in gateway.net_connections("tcp"))
        )
    wait_for(lambda: re.search("request deaf .* the client reads too slowly", server.output))


def test_a_client_that_reads_late_learns_why_its_stream_ended(server):
    with send(server, FLOOD) as connection, connection.makefile("rb") as lines:
        wait_for(lambda: not is_idle(server))
        wait_for(lambda: is_idle(server))
        error = next(line for line in lines if line.startswith(b'data: {"error"'))
    assert b"max_unsent_bytes" in error


def test_large_bodies_together_have_a_limit_that_spares_small_ones(server):
    head = f"POST /tokenize HTTP/1.1\r\nHost: a\r\nContent-Length: {6 << 20}\r\n\r\n".encode()
    large = b'{"prompt": "a"}' + b" " * (2 << 20)
    assert server.ask_gateway("/tokenize", large)[0] == 200
    with socket.create_connection(("127.0.0.1", server.ports["openai"])) as unfinished:
        unfinished.sendall(head + b" " * (5 << 20))
        wait_for(lambda: server.ask_gateway("/tokenize", large)[0] == 503)
        assert server.ask_gateway("/tokenize", {"prompt": "a"})[0] == 200
    wait_for(lambda: server.ask_gateway("/tokenize", large)[0] == 200)


def test_an_old_engine_is_freed_after_clients_that_leave_at_any_moment(server):
    def leave(number):
        keys = {"prompt": "the", "max_tokens": 1 + number % 3, "stream": True}
        with send(server, keys) as connection, connection.makefile("rb") as lines:
            # Most stop at the finish reason, and the others before any answer.
            if number % 4:
                next(line for line in lines if b'"finish_reason":"' in line)

    (backend,) = server.descendants()[0].children()
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(leave, range(2000)))
    for action in ("unload", "load"):
        server.open(f"repository/models/llm/{action}", {}).close()
    wait_for(lambda: not backend.is_running())
    assert server.ask_gateway("/v1/completions", {"prompt": "the"})[0] == 200
