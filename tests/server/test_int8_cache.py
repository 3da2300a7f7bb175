"""`--kv-cache-dtype int8` through the real Triton."""

import pytest

from npu_runtime import SamplingParams
from tests.server.harness import Server

pytestmark = pytest.mark.full

PROMPT = "the quick brown fox jumps over a lazy dog"
GREEDY = {"temperature": 0, "max_tokens": 12}


def test_the_server_answers_from_an_int8_cache(tiny, load):
    (expected,) = load("qwen3", kv_cache_dtype="int8").generate(PROMPT, SamplingParams(**GREEDY))
    with Server(tiny("qwen3"), "--platform", "cpu", "--kv-cache-dtype", "int8").wait_until_ready() as server:
        _, answer = server.generate({"text_input": PROMPT, "parameters": GREEDY})
        assert answer["text_output"] == PROMPT + expected.text
        assert "an int8 KV cache of" in server.output
