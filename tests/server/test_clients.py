"""The client examples, and load tests with the real perf_analyzer."""

import ast
import json
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from npu_runtime.bench.analyzer import PerfAnalyzer
from npu_runtime.bench.figures import summarise
from npu_runtime.bench.sweep import Sweep
from npu_runtime.bench.workload import for_engine, random_prompts
from npu_runtime.errors import NpuError
from tests.server.harness import COMMAND, PATIENCE

EXAMPLES = Path(__file__).parents[2] / "client_examples"
# `make test` puts it there.
PERF_ANALYZER = Path(sys.prefix, "sdk", "bin", "perf_analyzer")
needs_the_binary = pytest.mark.skipif(platform.machine() != "x86_64", reason="that wheel is for x86-64")
QUESTION = "What is the capital of France?"


def run(*command, typed=None):
    return subprocess.run(
        command, input=typed, stdout=subprocess.PIPE, text=True, check=True, timeout=PATIENCE
    ).stdout


@pytest.fixture
def example(server):
    return lambda name, service, *arguments, typed=None: run(
        sys.executable, EXAMPLES / name, "--url", server.address(service), *arguments, typed=typed
    )


def test_the_grpc_examples(server, example, smollm):
    chat = example("stream_chat.py", "grpc", QUESTION, "--tokenizer", smollm, "--max-tokens=20")
    assert "Paris" in chat
    assert "tokens/s" in chat
    assert "Japan: The capital of Japan is Tokyo" in example("many_requests.py", "grpc")
    before = server.settled_steps()
    assert "three" in example("cancel_stream.py", "grpc")
    assert server.settled_steps() - before < 1000


def test_the_http_examples(server, example):
    curl = run(EXAMPLES / "curl.sh", server.address("http"))
    assert "Paris" in curl
    assert '"finish_reason":"stop"' in curl
    _, first, second, _ = example("interactive_chat.py", "http", typed=f"{QUESTION}\nAnd of Italy?\n").split(
        "> "
    )
    assert ("Paris" in first, "Rome" in second) == (True, True)
    assert ast.literal_eval(example("structured_output.py", "http")).keys() == {"city", "continent"}
    assert "Paris" in example("openai_chat.py", "openai", QUESTION)


@needs_the_binary
def test_the_input_file_for_perf_analyzer(server):
    inputs = json.loads((EXAMPLES / "perf_analyzer_input.json").read_text())["data"]
    server.settled_steps()
    before = server.metric("vllm:generation_tokens_total")
    PerfAnalyzer(PERF_ANALYZER).run(server.address("grpc"), "llm", 2, inputs)
    server.settled_steps()
    assert server.metric("vllm:generation_tokens_total") - before == 16 + 32


@pytest.mark.parametrize(
    "model", ["llm", *(pytest.param(name, marks=pytest.mark.full) for name in ("ensemble", "chat"))]
)
@needs_the_binary
def test_bench(server, tmp_path, model):
    flags = ["--concurrency=1,3", "--rounds=2", "--input-words=8", "--output-tokens=6", f"--model={model}"]
    table = run(
        COMMAND,
        "bench",
        *flags,
        "--url",
        server.address("grpc"),
        "--out",
        tmp_path,
        "--perf-analyzer",
        PERF_ANALYZER,
    )
    assert "Between tokens" in table
    levels = json.loads((tmp_path / "results.json").read_text())["levels"]
    assert [(each["concurrency"], each["requests"], each["output_tokens"]) for each in levels] == [
        (1, 2, 12),
        (3, 6, 36),
    ]
    assert (tmp_path / "latency.png").read_bytes().startswith(b"\x89PNG")


@needs_the_binary
def test_bench_says_what_it_lacks(server, tmp_path):
    def complaint(*flags):
        done = subprocess.run(
            [COMMAND, "bench", *flags], env={"PATH": ""}, cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 1
        return done.stderr

    assert "tritonclient==2.51.0" in complaint()
    flags = ["--perf-analyzer", PERF_ANALYZER, "--url", server.address("grpc"), "--model", "absent"]
    assert "cannot reach the model 'absent'" in complaint(*flags)


def test_a_run_that_read_the_statistics_too_early_is_repeated_and_other_failures_are_not(tmp_path):
    def attempts_and_error(words):
        log = tmp_path / f"{len(words)}.log"
        program = tmp_path / "perf_analyzer"
        program.write_text(f"#!/bin/sh\necho '{words}' | tee -a '{log}'\nexit 99\n")
        program.chmod(0o755)
        sweep = Sweep(PerfAnalyzer(program), "unused", "llm", for_engine, random_prompts(2), 2)
        with pytest.raises(NpuError) as failure:
            sweep.measure(1, 1)
        return len(log.read_text().splitlines()), str(failure.value)

    attempts, error = attempts_and_error("failed to find the requested model version")
    assert attempts == 4
    assert "statistics counted no request for 'llm'" in error
    assert attempts_and_error("no such flag") == (1, "perf_analyzer failed with status 99:\nno such flag")


def test_figures_from_timestamps():
    def request(start, *responses):
        return {
            "timestamp": start * 10**6,
            "response_timestamps": [at * 10**6 for at, _ in responses],
            "response_outputs": [{"num_output_tokens": tokens} for _, tokens in responses],
        }

    level = summarise(2, [request(0, (100, 1), (160, 3)), request(50, (350, 1), (400, 1), (500, 4))])
    assert (level.output_tokens, level.tokens_per_second, level.requests_per_second) == (10, 20, 4)
    assert [each["mean"] for each in (level.first_token_ms, level.inter_token_ms, level.request_ms)] == [
        200,
        25,
        305,
    ]
    assert level.first_token_ms["p90"] == pytest.approx(280)
