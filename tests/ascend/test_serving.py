"""Emulated chips inside a real Triton."""

import json
from types import SimpleNamespace

import pytest

from npu_runtime.engine.tokenizer import Tokenizer
from tests.ascend.test_int4 import stored  # noqa: F401
from tests.emulator import scenarios
from tests.server.harness import Server, text_of
from tests.support import int8_cache, oracle
from tests.support.checkpoints import random_prompts
from tests.support.ranks import ROOT

pytestmark = pytest.mark.full

SMALL = scenarios.CROWDED | {"compilation_config": {"cudagraph_capture_sizes": [1]}}
# After the model has loaded, the device hangs for as long as a file exists.
HANGING = """
import os, time
from datetime import timedelta
from npu_runtime.platforms.registry import PLATFORMS
from tests.ascend.emulated_backend import device, start

def start_hanging(config, model):
    from npu_runtime.distributed import heartbeat

    heartbeat.LONGEST_STEP = timedelta(seconds=10)
    memory = device(config.device_ids[0]).emulated
    synchronise = memory.synchronise

    def hang(cause):
        while os.path.exists({switch!r}):
            time.sleep(0.1)
        synchronise(cause)

    memory.synchronise = hang
    return start(config, model)

PLATFORMS["emulated"] = start_hanging
"""


@pytest.fixture
def serve(tmp_path, monkeypatch):
    def serve(chip, model, more_code="", openai=False, **keys):
        (tmp_path / "from_the_toolkit.py").touch()
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        monkeypatch.setenv("EMULATED_CHIP", chip)
        version = tmp_path / "models" / "llm" / "1"
        version.mkdir(parents=True)
        (version.parent / "config.pbtxt").write_text(
            'backend: "python"\ninstance_group [{ kind: KIND_MODEL }]'
        )
        settings = {"model": str(model), "platform": "emulated", "device_ids": [0], **SMALL, **keys}
        (version / "model.json").write_text(json.dumps(settings))
        (version / "model.py").write_text(
            f"import sys\nsys.path.append({str(ROOT)!r})\n"
            f"from tests.ascend.emulated_backend import TritonPythonModel\n{more_code}"
        )
        server = Server("--model-repository", tmp_path / "models", memory_cap=16 << 30, openai=openai)
        return server.wait_until_ready()

    return serve


@pytest.mark.parametrize("chip", ["a2", "a3", "310p"])
@pytest.mark.parametrize("model", ["smollm", "granite"])
def test_real_weights_answer_on_the_fused_calls(request, serve, model, chip):
    folder = request.getfixturevalue(model)
    prompt = Tokenizer(folder).chat_prompt([{"role": "user", "content": "What is the capital of France?"}])
    with serve(chip, folder) as server, server.grpc() as stream:
        answer = text_of(stream.ask(prompt, sampling_parameters={"temperature": 0, "max_tokens": 12}))
        assert "Paris" in answer
        assert server.settled_steps() > server.counter("eager_steps") + server.counter("piecewise_steps") > 0
        assert f"loaded on ascend_{chip}" in server.output
        assert "tried the fused operators" in server.output
        assert "fallback" not in server.output


def test_4_bit_weights_with_an_int8_cache_agree_with_transformers(serve, stored):  # noqa: F811
    folder, dequantised = stored("awq-moe")
    # It takes two chunks and two blocks.
    (prompt,) = random_prompts(140)
    request = {
        "model": "llm",
        "prompt": prompt,
        "temperature": 0,
        "max_tokens": 6,
        "ignore_eos": True,
        "logprobs": 0,
        "return_token_ids": True,
    }
    with serve("a2", folder, openai=True, dtype="float16", kv_cache_dtype="int8") as server:
        status, body = server.ask_gateway("/v1/completions", request)
        assert status == 200, body
        assert server.settled_steps() > server.counter("eager_steps") + server.counter("piecewise_steps") > 0
        assert "int4 and float16" in server.output
        assert "an int8 KV cache" in server.output
        assert "tried the fused operators" in server.output
        assert "fallback" not in server.output
    (choice,) = json.loads(body)["choices"]
    token_ids = choice["token_ids"]
    assert len(token_ids) == 6
    pairs = zip(token_ids, choice["logprobs"]["token_logprobs"], strict=True)
    logprobs = [{token_id: SimpleNamespace(logprob=logprob)} for token_id, logprob in pairs]
    completion = SimpleNamespace(token_ids=token_ids, logprobs=logprobs)
    oracle.check_greedy_completion(dequantised, "float32", int8_cache.TOLERANCE, prompt, completion)


def test_a_step_that_hangs_ends_in_unavailable(serve, checkpoint, tmp_path):
    switch = tmp_path / "hang"
    keys = {"sampling_parameters": {"max_tokens": 2}, "return_error_code": True}
    with (
        serve("a2", checkpoint("qwen3-64"), HANGING.format(switch=str(switch))) as server,
        server.grpc() as stream,
    ):
        assert not stream.ask("the", **keys)[-1].error
        switch.touch()
        for _ in ("the request of that step", "a later one"):
            (response,) = stream.ask("the", **keys)
            assert "UNAVAILABLE" in str(response)
            assert "a step has not ended within 10 s" in str(response)
    assert server.process.returncode == 0
