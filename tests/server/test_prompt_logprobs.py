"""Prompt logprobs, cached tokens, stop reasons and tokens' bytes, through Triton's tensors."""

import json
from itertools import chain

import numpy as np
import pytest

from npu_runtime import Logprob
from tests.server.harness import GREEDY, PROMPT, wait_for
from tests.support.checkpoints import CONTEXT, random_prompts

SCORING = GREEDY | {"prompt_logprobs": 2, "max_tokens": 2}


def read(text):
    return [
        entries and {int(token_id): Logprob(**entry) for token_id, entry in entries.items()}
        for entries in json.loads(text)
    ]


def test_the_parameter_alone_brings_the_output(stream, expect):
    prompt = "A crab: 🦀"
    (response,) = stream.ask(prompt, sampling_parameters=SCORING | {"n": 2})
    assert read(response.outputs["prompt_logprobs"]) == expect(prompt, **SCORING).prompt_logprobs
    own = [next(iter(entries.values())) for entries in json.loads(response.outputs["prompt_logprobs"])[1:]]
    assert list(own[0]) == ["logprob", "rank", "decoded_token"]
    assert bytes(chain(*(entry.get("bytes", []) for entry in own))).strip() == "🦀".encode()


def test_the_flag_alone_brings_null(stream):
    (response,) = stream.ask(PROMPT, sampling_parameters={"max_tokens": 1}, return_prompt_logprobs=True)
    assert response.outputs["prompt_logprobs"] == "null"
    (response,) = stream.ask(PROMPT, sampling_parameters={"max_tokens": 1})
    assert "prompt_logprobs" not in response.outputs


def test_one_token_has_one_null_over_http(server):
    status, body = server.generate({"text_input": "The", "parameters": SCORING})
    assert (status, body["prompt_logprobs"]) == (200, "[null]")


def test_a_stream_sends_them_in_pieces_before_its_tokens(server, stream):
    (prompt,) = random_prompts(CONTEXT - 2)
    inputs = {
        "model": "reasoner",
        "input_ids": np.array(prompt, np.int32),
        "sampling_parameters": SCORING | {"prompt_logprobs": 20, "n": 2},
        "return_num_output_tokens": True,
    }
    before = server.metric("vllm:prompt_tokens_total", "reasoner")
    responses = stream.ask(None, stream=True, **inputs)
    (whole,) = stream.ask(None, **inputs)
    pieces = [json.loads(each.outputs["prompt_logprobs"]) for each in responses]
    first_token = [any(each.outputs["num_output_tokens"]) for each in responses].index(True)
    assert first_token > 0
    assert not any(pieces[first_token + 1 :])
    assert max(map(len, pieces)) < 400
    assert list(chain(*pieces)) == json.loads(whole.outputs["prompt_logprobs"])
    wait_for(lambda: server.metric("vllm:prompt_tokens_total", "reasoner") >= before + 2 * len(prompt))
    assert server.metric("vllm:prompt_tokens_total", "reasoner") == before + 2 * len(prompt)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_each_prompt_of_a_batch(server, expect, max_tokens):
    prompts = ["The sea is calm", "The"]
    answer = server.openai().completions.create(
        model="llm", prompt=prompts, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0
    )
    for prompt, choice in zip(prompts, answer.choices, strict=True):
        expected = expect(prompt, prompt_logprobs=1, logprobs=1, max_tokens=1)
        scored = expected.prompt_logprobs[1:] + expected.logprobs[:max_tokens]
        assert choice.logprobs.token_logprobs == [
            None,
            *(next(iter(each.values())).logprob for each in scored),
        ]
        assert "".join(choice.logprobs.tokens) == choice.text == prompt + expected.text * max_tokens


def test_cached_tokens_are_those_that_an_earlier_request_left(stream):
    params = {"max_tokens": 1, "n": 3, "cache_salt": "cached tokens"}
    counts = [
        response.outputs["num_cached_tokens"]
        for _ in range(2)
        for response in stream.ask(" the" * 40, sampling_parameters=params, return_num_cached_tokens=True)
    ]
    assert counts == [0, 32]


def test_the_stop_reason_is_the_string_that_ended_the_answer(stream):
    for stop, reason in (["Paris", "Rome"], "Paris"), (["Rome"], ""):
        params = GREEDY | {"stop": stop, "max_tokens": 3}
        responses = stream.ask(PROMPT, stream=True, sampling_parameters=params, return_stop_reason=True)
        assert [each.outputs["stop_reason"] for each in responses] == [""] * (len(responses) - 1) + [reason]
