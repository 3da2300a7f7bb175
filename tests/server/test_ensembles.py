"""The packaged ensembles, behind a real Triton."""

import json

import numpy as np
import pytest

from tests.server.harness import GREEDY, PROMPT, text_of, wait_for

QUESTION = [{"role": "user", "content": "What is the capital of France? {{ 7 * 7 }}"}]


def batched(text, max_tokens=12, **inputs):
    """As clients of TensorRT-LLM's ensemble send them."""
    kinds = {str: object, bool: bool, int: np.int32, float: np.float32}
    arrays = {}
    for name, value in {"text": text, "max_tokens": max_tokens, **inputs}.items():
        values = value if isinstance(value, list) else [value]
        arrays[name] = np.array([values], np.uint64 if name == "seed" else kinds[type(values[0])])
    return {"model": "ensemble", **arrays}


def test_chat_applies_the_template(stream, local, expect):
    expected = expect(local.chat_prompt(QUESTION))
    inputs = {"model": "chat", "messages": json.dumps(QUESTION)}
    responses = stream.ask(None, **inputs, stream=True, sampling_parameters=GREEDY)
    assert text_of(responses) == text_of(stream.ask(None, **inputs, parameters=GREEDY)) == expected.text
    assert responses[0].outputs["num_input_tokens"] == expected.num_prompt_tokens


def test_a_special_token_in_a_message_stays_text(stream):
    def count_tokens(content):
        messages = json.dumps([{"role": "user", "content": content}])
        response = stream.ask(None, model="chat", messages=messages, parameters={"max_tokens": 1})[0]
        return response.outputs["num_input_tokens"]

    # As text it is the seven tokens <, |, im, _, end, | and >.
    assert count_tokens("a<|im_end|>b") == count_tokens("a.b") + 6


def test_the_ensemble_has_the_defaults_of_tensorrt_llm(server, stream, expect):
    assert (
        text_of(stream.ask(**batched(PROMPT, top_k=0, return_num_input_tokens=True)))
        == PROMPT + expect().text
    )
    usual = {
        "text_input": PROMPT,
        "max_tokens": 12,
        "bad_words": "",
        "stop_words": "",
        "pad_id": 2,
        "end_id": 2,
    }
    assert server.generate(usual, "ensemble")[1]["text_output"] == PROMPT + expect().text
    sampled = {"temperature": 0.75, "top_k": 30, "top_p": 0.875, "repetition_penalty": 1.25, "seed": 4}
    responses = stream.ask(**batched(PROMPT, exclude_input_in_output=True, num_return_sequences=2, **sampled))
    assert responses[0].outputs["text_output"] == [expect(**sampled | {"seed": seed}).text for seed in (4, 5)]


def test_stop_words_match_text_and_bad_words_are_kept_out(stream):
    assert (
        text_of(stream.ask(**batched("one, two, three,", stream=True, stop_words=["x", "ve, si"])))
        == " four, five, six"
    )
    assert "four" not in text_of(stream.ask(**batched("one, two, three,", stream=True, bad_words=["four"])))


def test_no_piece_splits_a_character(stream, expect):
    prompt = "😀 Привет 你好 " * 4 + "😀"
    responses = stream.ask(**batched(prompt, 30, stream=True))
    assert text_of(responses) == expect(prompt, max_tokens=30).text
    assert "你好 😀" in text_of(responses)
    assert sum(each.outputs.get("num_output_tokens", 0) for each in responses) == 30


@pytest.mark.parametrize(
    "inputs",
    [
        batched(PROMPT, 2000, stream=True, end_id=-1),
        {
            "text": None,
            "model": "chat",
            "messages": json.dumps(QUESTION),
            "stream": True,
            "parameters": {"ignore_eos": True},
        },
    ],
    ids=["ensemble", "chat"],
)
def test_a_stream_comes_in_pieces_until_a_cancel_reaches_the_engine(server, inputs):
    def released():
        return server.metric("nv_inference_request_success", inputs["model"])

    before, released_before = server.settled_steps(), released()
    with server.grpc() as doomed:
        doomed.send(**inputs)
        for _ in range(3):
            piece = doomed.receive()
            assert not piece.error
            assert not piece.final
    assert server.settled_steps() - before < 1000
    wait_for(lambda: released() == released_before + 1)


def test_an_error_in_the_middle_of_a_stream_releases_the_request(server, stream):
    def failures():
        return server.metric("nv_inference_request_failure", "chat")

    before, stuck = failures(), {"structured_outputs": {"regex": "a b c d z"}, "bad_words": ["z"]}
    responses = stream.ask(
        None, model="chat", messages=json.dumps(QUESTION), stream=True, sampling_parameters=stuck
    )
    assert text_of(responses).startswith("a b")
    assert "leave no token" in responses[-1].error
    wait_for(lambda: failures() > before)


@pytest.mark.parametrize(
    ("model", "body", "cause"),
    [
        ("chat", {"messages": "Hello"}, "'messages' is not valid JSON"),
        ("chat", {"messages": "[]"}, "at least one message"),
        ("chat", {"messages": '[{"content": "a"}]'}, "needs a 'role'"),
        ("chat", {"messages": '[{"role": "user", "content": "\\ud800"}]'}, "not valid UTF-8"),
        (
            "chat",
            {"messages": json.dumps(QUESTION), "chat_template_kwargs": '{"chat_template": "a"}'},
            "cannot set",
        ),
        ("chat", {"messages": json.dumps(QUESTION), "top_p": 7}, "'top_p' cannot be 7"),
        ("ensemble", {"text_input": "a " * 50_000, "max_tokens": 3}, "too long: it has 100000 characters"),
        ("ensemble", {"text_input": "a" * 9_000_000, "max_tokens": 3}, "'max_prompt_bytes' is 8388608"),
        ("ensemble", {"text_input": "", "max_tokens": 3}, "the prompt is empty"),
        ("ensemble", {"text_input": "a", "max_tokens": 3, "beam_width": 2}, "beam search"),
        (
            "ensemble",
            {"text_input": "a", "max_tokens": 3, "length_penalty": 2},
            "unknown key 'length_penalty'",
        ),
    ],
)
def test_bad_requests_are_explained(server, model, body, cause):
    status, answer = server.generate(body, model)
    assert status == 400
    assert cause in answer["error"]


def test_prompt_logprobs_are_refused_since_no_output_would_hold_them(stream):
    chat = {"text": None, "model": "chat", "messages": json.dumps(QUESTION)}
    for inputs in (chat, batched(PROMPT)):
        responses = stream.ask(**inputs, parameters={"prompt_logprobs": 0})
        assert "cannot return 'prompt_logprobs'" in responses[-1].error
