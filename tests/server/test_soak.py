"""Many clients, well and badly behaved, on an engine with too little cache."""

import json
import random
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from npu_runtime import SamplingParams
from tests.server.harness import PATIENCE, Server, write_repository

WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog,", "狐狸"]
OPTIONS = [
    *[{}] * 6,
    {"stop": ["he", "o"]},
    {"repetition_penalty": 1.3, "logprobs": 2},
    {"structured_outputs": {"regex": "[a-z ]{4,30}"}},
    {"temperature": 0.8, "top_p": 0.9, "seed": 7},
    {"temperature": 1, "seed": 7, "n": 2},
]
MALFORMED = {
    "not valid JSON": ("the", '{"max_tokens": '),
    "nested too deeply": ("the", "[" * 5000),
    "unknown key": ("the", '{"temprature": 1}'),
    "'max_n'": ("the", '{"n": 1000}'),
    "token ids go from": ("the", '{"stop_token_ids": [99999]}'),
    "unclosed group": ("the", '{"structured_outputs": {"regex": "("}}'),
    "the prompt is empty": ("", "{}"),
    "the prompt is too long": ("word " * 4000, "{}"),
}
# Of each hundred requests.
MIX = {
    "grpc": 35,
    "http": 15,
    "gateway": 20,
    "grpc_cancel": 8,
    "http_hang_up": 6,
    "gateway_hang_up": 6,
    "malformed": 10,
}
ROUNDS = 5


class Client:
    """Keeps one gRPC stream until it cancels it, so that a late or second answer shows."""

    def __init__(self, server, cases, seed):
        self._server, self._cases, self._random = server, cases, random.Random(seed)
        self._sent = 0

    def run(self, kinds):
        while kinds:
            with self._server.grpc() as self._stream:
                while kinds and (kind := kinds.pop()) != "grpc_cancel":
                    getattr(self, kind)(*self._random.choice(self._cases), self._random.random() < 0.6)
                if kind == "grpc_cancel":
                    self.grpc_cancel(self._random.choice(self._cases)[0])
                else:
                    assert self._stream.close() == []

    def grpc(self, prompt, params, expected, streamed):
        responses = self._ask(prompt, json.dumps(params), streamed)
        assert not any(response.error for response in responses)
        assert joined([response.outputs["text_output"] for response in responses]) == expected

    def http(self, prompt, params, expected, streamed):
        with self._server.open("models/llm/generate_stream", body(prompt, params, streamed)) as events:
            answers = [json.loads(line.removeprefix(b"data: ")) for line in events if line.strip()]
        assert joined([answer["text_output"] for answer in answers]) == expected

    def gateway(self, prompt, params, expected, streamed):
        status, answer = self._server.ask_gateway(
            "/v1/completions", {"model": "llm", "prompt": prompt, "stream": streamed, **params}
        )
        assert status == 200
        objects = [answer]
        if streamed:
            *objects, done = (each.removeprefix(b"data: ") for each in answer.split(b"\n\n")[:-1])
            assert done == b"[DONE]"
        texts = [""] * len(expected)
        reasons = []
        for choice in (choice for each in objects for choice in json.loads(each)["choices"]):
            texts[choice["index"]] += choice["text"]
            reasons += filter(None, [choice["finish_reason"]])
        assert (texts, len(reasons)) == (expected, len(expected))

    def malformed(self, prompt, params, expected, streamed):
        cause = self._random.choice(list(MALFORMED))
        (response,) = self._ask(*MALFORMED[cause], streamed)
        assert cause in response.error

    def grpc_cancel(self, prompt):
        params = {"max_tokens": 100, "ignore_eos": True, **self._random.choice(OPTIONS)}
        self._stream.send(prompt, stream=True, sampling_parameters=params)
        if self._random.random() < 0.5:
            assert not self._stream.receive().error

    def http_hang_up(self, prompt, params, expected, streamed):
        self._hang_up("http", "/v2/models/llm/generate_stream", body(prompt, params, streamed))

    def gateway_hang_up(self, prompt, params, expected, streamed):
        keys = {"model": "llm", "prompt": prompt, "stream": streamed, **params}
        self._hang_up("openai", "/v1/completions", keys)

    def _hang_up(self, service, path, keys):
        content = json.dumps(keys).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(content)}\r\n\r\n"
        with socket.create_connection(("127.0.0.1", self._server.ports[service]), PATIENCE) as connection:
            connection.sendall(head.encode() + content)
            if self._random.random() < 0.5:
                assert connection.recv(12) == b"HTTP/1.1 200"

    def _ask(self, prompt, params, streamed):
        self._sent += 1
        responses = self._stream.ask(
            prompt,
            request_id=str(self._sent),
            sampling_parameters=params,
            stream=streamed,
            exclude_input_in_output=True,
        )
        assert {response.request_id for response in responses} == {str(self._sent)}
        return responses


def body(prompt, params, streamed):
    inputs = {"sampling_parameters": json.dumps(params), "stream": streamed, "exclude_input_in_output": True}
    return {"text_input": prompt, **inputs}


def joined(pieces):
    """The text of each of the `n` answers."""
    rows = [piece if isinstance(piece, list) else [piece] for piece in pieces]
    return ["".join(column) for column in zip(*rows, strict=True)]


def solo_cases(llm, count):
    source, cases = random.Random(0), []
    for _ in range(count):
        shared = "the lazy dog and the quick fox " * source.randrange(3)
        prompt = shared + " ".join(source.choices(WORDS, k=source.randrange(1, 12)))
        params = {"temperature": 0, "max_tokens": source.randrange(1, 48), **source.choice(OPTIONS)}
        cases.append((prompt, params, [each.text for each in llm.generate(prompt, SamplingParams(**params))]))
    return cases


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("requests", "clients"), [(1000, 64), pytest.param(20_000, 256, marks=pytest.mark.full)]
)
def test_soak(tiny, load, tmp_path, requests, clients):
    cases = solo_cases(load(enable_prefix_caching=False, enforce_eager=True), count=requests // 40)
    settings = {"model": tiny(), "platform": "cpu", "max_num_seqs": 32, "max_model_len": 192}
    settings |= {"num_gpu_blocks_override": 64, "speculative_config": {"method": "suffix"}}
    write_repository(tmp_path, llm=settings)
    (tmp_path / "llm/config.pbtxt").write_text('backend: "python"\ninstance_group [{ kind: KIND_MODEL }]')
    (tmp_path / "llm/1/model.py").write_text(
        f"import sys\nsys.path.append({str(Path(__file__).parents[2])!r})\n"
        "from tests.server.audited_backend import TritonPythonModel\n"
    )
    kinds = [*Counter(MIX).elements()] * (requests // 100)
    random.Random(0).shuffle(kinds)
    memory = []
    with Server("--model-repository", tmp_path, openai=True).wait_until_ready() as server:
        everyone = [Client(server, cases, seed) for seed in range(clients)]
        with ThreadPoolExecutor(clients) as threads:
            for number in range(ROUNDS):
                shares = [kinds[number::ROUNDS][place::clients] for place in range(clients)]
                list(threads.map(Client.run, everyone, shares))
                server.settled_steps()
                memory.append([process.memory_info().rss for process in server.descendants()])
        print(
            "MB of Triton, the backend and the gateway:", [[size >> 20 for size in each] for each in memory]
        )
        for name in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"):
            assert server.metric(f"vllm:{name}") == 0
        for name in ("vllm:num_preemptions", "vllm:prefix_cache_hits", "npu:accepted_tokens"):
            print(name, total := server.metric(f"{name}_total"))
            assert total > 0
        assert server.generate({"id": "audit", "text_input": "the", "max_tokens": 1})[0] == 200
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
        assert "Traceback" not in server.output
    assert max(map(sum, memory[1:])) < 1.05 * sum(memory[0])
    print(audit := json.loads((tmp_path / "llm/1/audit.json").read_text()))
    # A request that is dropped at once may never reach the backend.
    assert 0.8 * requests < audit["requests"] == audit["finals"] <= requests
    assert (audit["after the final flag"], audit["threads"]) == (0, ["npu-responder"])
    assert audit["metrics"] > 0
