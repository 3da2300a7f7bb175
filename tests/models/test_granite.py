"""The real Granite 3.1 1B-A400M."""

import ctypes
import gc
import json
import subprocess
import sys

import pytest

from npu_runtime import Completion, Logprob, SamplingParams
from npu_runtime.engine.tokenizer import Tokenizer
from tests.server.harness import Server, write_repository
from tests.support import oracle

pytestmark = pytest.mark.full

QUESTIONS = ["Why is the sky blue?", "Write a Python function that reverses a string.", "Nenne drei Flüsse."]
PARAMS = {"temperature": 0, "max_tokens": 24, "logprobs": 5}


@pytest.fixture(scope="module", autouse=True)
def _memory_returned():
    """A later test's rank 0 is this process, and may use only its share of the machine's memory."""
    yield
    oracle.forget_models()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


@pytest.fixture(scope="module")
def prompts(granite):
    tokenizer = Tokenizer(granite)
    texts = [tokenizer.chat_prompt([{"role": "user", "content": question}]) for question in QUESTIONS]
    return {text: tokenizer.encode(text) for text in texts}


def experts_chosen(llm, monkeypatch, token_ids):
    """By layer. On the CPU, a prefill chooses as the decode steps did."""
    ops, chosen = llm._engine.runner.platform.ops, []
    route = ops.route

    def noting(*args):
        weights, ids = route(*args)
        chosen.append(ids.long())
        return weights, ids

    with monkeypatch.context() as patch:
        patch.setattr(ops, "route", noting)
        # Without prompt logprobs, the last layer would route only the last token.
        llm.generate([token_ids], SamplingParams(max_tokens=1, prompt_logprobs=0))
    return chosen


def check_on_our_experts(granite, llm, monkeypatch, share, prompt, completion):
    chosen = experts_chosen(llm, monkeypatch, prompt + completion.token_ids[:-1])
    # The checkpoint is in bfloat16, so float32 holds the same weights.
    with oracle.routed_as(granite, "float32", share, chosen):
        oracle.check_greedy_completion(granite, "float32", share, prompt, completion)


def test_float32_agrees_with_transformers(granite, load, prompts, monkeypatch):
    llm = load(granite, dtype="float32", max_model_len=256, enable_prefix_caching=False)
    completions = llm.generate(list(prompts), SamplingParams(**PARAMS))
    for prompt, completion in zip(prompts.values(), completions, strict=True):
        check_on_our_experts(granite, llm, monkeypatch, oracle.TOLERANCES["float32"], prompt, completion)


def test_through_triton_it_agrees_with_transformers(granite, load, prompts, tmp_path, monkeypatch):
    keys = {"max_model_len": 256, "allow_bf16_products": False}
    repository = write_repository(tmp_path, llm={"model": granite, "max_num_seqs": 4, **keys})
    with (
        Server("--model-repository", repository, memory_cap=16 << 30).wait_until_ready() as server,
        server.grpc() as stream,
    ):
        answers = [stream.ask(text, sampling_parameters=PARAMS, return_logprobs=True)[0] for text in prompts]
    llm = load(granite, enforce_eager=True, enable_prefix_caching=False, **keys)
    for prompt, answer in zip(prompts.values(), answers, strict=True):
        logprobs = [
            {int(token): Logprob(**entry) for token, entry in top.items()}
            for top in json.loads(answer.outputs["logprobs"])
        ]
        completion = Completion(
            len(prompt), token_ids=[next(iter(top)) for top in logprobs], logprobs=logprobs
        )
        check_on_our_experts(granite, llm, monkeypatch, oracle.CPU_16_BIT_TOLERANCE, prompt, completion)


def test_loading_peaks_below_one_and_a_half_times_the_weights(granite):
    program = "import sys, npu_runtime; npu_runtime.LLM(sys.argv[1]); print(open('/proc/self/status').read())"
    status = subprocess.run(
        [sys.executable, "-c", program, granite], capture_output=True, text=True, check=True
    )
    peak = int(status.stdout.split("VmHWM:")[1].split()[0]) * 1024
    ratio = peak / (granite / "model.safetensors").stat().st_size
    print(f"the peak is {ratio:.2f} times the weights")
    assert ratio < 1.5
