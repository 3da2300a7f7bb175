"""SmolLM2 behind a real Triton, asked over gRPC and HTTP."""

import json
import math
import time
from collections import defaultdict

import numpy as np
import pytest

from tests.server.harness import GREEDY, PROMPT, text_of, wait_for

ENDLESS = {"temperature": 0, "max_tokens": 2000, "ignore_eos": True}
EXTRA_OUTPUTS = ["finish_reason", "cumulative_logprob", "logprobs", "num_input_tokens", "num_output_tokens"]
RETURN_ALL = {f"return_{name}": True for name in EXTRA_OUTPUTS}

BAD_REQUESTS = {
    "'sampling_parameters' is not valid JSON": {"sampling_parameters": '{"max_tokens": '},
    "must be a JSON object": {"sampling_parameters": "[1]"},
    "nested too deeply": {"sampling_parameters": "[" * 100_000},
    "unknown key 'temprature', the nearest valid key is 'temperature'": {"parameters": {"temprature": 1}},
    "'top_p' cannot be 7": {"sampling_parameters": '{"top_p": 7}'},
    "valid string": {"sampling_parameters": '{"\\ud800": 7}'},
    "the prompt is empty": {"text_input": ""},
    "the prompt is too long: it has 3001 tokens": {"text_input": "word " * 3000},
    "Error generating stream: When streaming, `exclude_input_in_output` = False is not allowed.": {
        "stream": True,
        "exclude_input_in_output": False,
    },
}


def test_the_config_is_completed(stream):
    config = stream.client.get_model_config("llm").config
    assert (config.backend, config.max_batch_size, config.model_transaction_policy.decoupled) == (
        "npu",
        0,
        True,
    )
    assert {each.name for each in config.output} >= {"text_output", *EXTRA_OUTPUTS}


def test_a_whole_answer_is_one_response_after_the_prompt(stream, expect):
    (response,) = stream.ask(PROMPT, sampling_parameters=GREEDY)
    assert response.outputs == {"text_output": PROMPT + expect().text}
    assert "Paris" in expect().text
    (response,) = stream.ask(PROMPT, sampling_parameters=GREEDY, exclude_input_in_output=True)
    assert response.outputs == {"text_output": expect().text}
    assert stream.close() == []


def assert_deltas_add_up(responses, expected, last_finish_reason):
    column = {name: [response.outputs[name] for response in responses] for name in EXTRA_OUTPUTS}
    assert text_of(responses) == expected.text
    assert column["finish_reason"] == ["None"] * (len(responses) - 1) + [last_finish_reason]
    assert set(column["num_input_tokens"]) == {5}
    assert sum(column["num_output_tokens"]) == len(expected.token_ids)
    assert column["cumulative_logprob"][-1] == pytest.approx(expected.cumulative_logprob)
    logprobs = [top for text in column["logprobs"] for top in json.loads(text)]
    keys = ("logprob", "rank", "decoded_token")
    assert logprobs == [
        {str(token): {key: getattr(entry, key) for key in keys} for token, entry in top.items()}
        for top in expected.logprobs
    ]


def test_a_stream_carries_every_extra_output_and_ends_on_its_last_delta(stream, expect):
    responses = stream.ask(PROMPT, stream=True, sampling_parameters=GREEDY | {"logprobs": 2}, **RETURN_ALL)
    assert_deltas_add_up(responses, expect(logprobs=2), "length")
    assert stream.close() == []


def test_deltas_come_before_the_answer_ends(server, expect):
    """The answer is endless, since a responder that falls behind may merge all of a short one."""
    with server.grpc() as stream:
        stream.send(PROMPT, stream=True, sampling_parameters=ENDLESS | {"logprobs": 2}, **RETURN_ALL)
        responses = [stream.receive() for _ in range(3)]
    count = sum(response.outputs["num_output_tokens"] for response in responses)
    assert_deltas_add_up(responses, expect(max_tokens=count, ignore_eos=True, logprobs=2), "None")


def test_defaults(stream):
    (response,) = stream.ask(PROMPT, parameters={"ignore_eos": True}, **RETURN_ALL)
    assert (response.outputs["num_output_tokens"], response.outputs["logprobs"]) == (16, "null")
    assert math.isnan(response.outputs["cumulative_logprob"])


def test_the_parameters_tensor_replaces_request_parameters(stream, expect):
    as_strings = {"temperature": "0.7", "seed": "5", "max_tokens": "9", "ignore_eos": "false"}
    expected = PROMPT + expect(**as_strings).text
    assert text_of(stream.ask(PROMPT, parameters=as_strings)) == expected
    assert (
        text_of(stream.ask(PROMPT, sampling_parameters=as_strings, parameters={"top_k": 1, "x": 1}))
        == expected
    )


def test_a_stop_string_never_reaches_a_stream(stream):
    parameters = GREEDY | {"stop": ["ve, si"]}
    responses = stream.ask("one, two, three,", stream=True, sampling_parameters=parameters, **RETURN_ALL)
    assert (text_of(responses), responses[-1].outputs["finish_reason"]) == (" four, fi", "stop")


def test_no_piece_splits_a_character(stream, expect):
    prompt = "😀 Привет 你好\0 " * 4 + "😀"
    text = text_of(stream.ask(prompt, stream=True, sampling_parameters=GREEDY | {"max_tokens": 30}))
    assert text == expect(prompt, max_tokens=30).text
    assert "你好" in text
    assert "\ufffd" not in text


def test_concurrent_requests_among_bad_ones_each_end_once_with_their_solo_answer(stream, expect):
    prompts = [f"{count} times two is" for count in range(20)]
    bad = list(BAD_REQUESTS.items())
    for index, prompt in enumerate(prompts):
        stream.send(
            prompt, prompt, stream=index % 2 == 0, exclude_input_in_output=True, sampling_parameters=GREEDY
        )
        if index < len(bad):
            inputs = dict(bad[index][1])
            stream.send(inputs.pop("text_input", PROMPT), f"bad {index}", **inputs)
    responses, finals = defaultdict(list), 0
    while finals < len(prompts) + len(bad):
        response = stream.receive()
        responses[response.request_id].append(response)
        finals += response.final
    assert stream.close() == []
    assert all(
        [response.final for response in each] == [False] * (len(each) - 1) + [True]
        for each in responses.values()
    )
    assert [text_of(responses[prompt]) for prompt in prompts] == [expect(prompt).text for prompt in prompts]
    for index, (cause, _) in enumerate(bad):
        assert cause in responses[f"bad {index}"][0].error


@pytest.mark.parametrize(
    ("inputs", "code", "cause"),
    [
        ({"sampling_parameters": '{"nothing": 1}'}, "INVALID_ARG", "unknown key"),
        ({"sampling_parameters": '{"priority": -1}'}, "INVALID_ARG", "'priority' cannot be -1"),
        ({"sampling_parameters": '{"lora_name": "a"}'}, "UNSUPPORTED", "LoRA"),
        ({"image": "aGk="}, "UNSUPPORTED", "images"),
    ],
)
def test_error_codes(stream, inputs, code, cause):
    (response,) = stream.ask("a", return_error_code=True, **inputs)
    assert response.error.startswith(f"[{code}] ")
    assert cause in response.error


@pytest.mark.parametrize(
    "prompt", ["a\0b", "🦊 狐狸", "{{ 7 * 7 }} {% raw %} {0} %s ${HOME}", "\ufeffa\r\nb"]
)
def test_a_prompt_stays_text(server, stream, expect, prompt):
    whole = prompt + expect(prompt, max_tokens=3).text
    params = GREEDY | {"max_tokens": 3}
    assert text_of(stream.ask(prompt, sampling_parameters=params)) == whole
    assert server.generate({"text_input": prompt, **params})[1]["text_output"] == whole


def test_parameters_as_people_type_them(server, stream, expect):
    typed = {"temperature": "0", "max_tokens": "12", "stop": " is", "include_stop_str_in_output": "False"}
    whole = PROMPT + expect(stop=" is").text
    assert whole != PROMPT + expect(stop=" is", include_stop_str_in_output=True).text
    saved = "\ufeff" + json.dumps(typed, indent=1).replace("\n", "\r\n")
    assert text_of(stream.ask(PROMPT, sampling_parameters=saved)) == whole
    assert text_of(stream.ask(PROMPT, parameters=typed)) == whole
    assert server.generate({"text_input": PROMPT, "parameters": typed})[1]["text_output"] == whole


def test_a_list_of_stop_ids_and_a_temperature_as_text_both_take_effect(stream, expect):
    stop = expect(temperature=0.1, seed=3).token_ids[4]
    params = {"temperature": "0.1", "seed": 3, "max_tokens": 12, "stop_token_ids": [stop]}
    (response,) = stream.ask(PROMPT, sampling_parameters=params, return_finish_reason=True)
    assert response.outputs["finish_reason"] == "stop"
    assert response.outputs["text_output"] == PROMPT + expect(**params).text
    assert expect(**params).text != expect(**params | {"temperature": 1}).text


def test_a_client_that_stops_reading_holds_up_nobody(server, stream, expect):
    params = {"max_tokens": 40, "ignore_eos": True, "logprobs": 20, "n": 4}
    # A small window, so that Triton cannot write the answer.
    options = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    with server.grpc(options) as deaf:
        server.settled_steps()
        before = server.metric("vllm:generation_tokens_total")
        deaf.send(PROMPT, stream=True, sampling_parameters=params, return_logprobs=True)
        wait_for(lambda: server.metric("vllm:generation_tokens_total") == before + 160)
        assert text_of(stream.ask(PROMPT, stream=True, sampling_parameters=GREEDY)) == expect().text
        assert server.metric("vllm:kv_cache_usage_perc") < 0.01
        assert not deaf.until_final()[-1].error


def test_invalid_utf8_is_named(stream):
    assert "not valid UTF-8 at byte 2" in stream.ask(b"ab\xff")[0].error


@pytest.mark.parametrize("cause", BAD_REQUESTS, ids=range(len(BAD_REQUESTS)))
def test_a_bad_request_over_http_is_a_400(server, cause):
    status, body = server.generate({"text_input": PROMPT, **BAD_REQUESTS[cause]})
    assert status == 400
    assert cause in body["error"]


def test_http_whole_and_streamed(server, expect):
    status, body = server.generate(
        {"text_input": PROMPT, "parameters": GREEDY, "return_num_input_tokens": True}
    )
    assert (status, body["text_output"], body["num_input_tokens"]) == (200, PROMPT + expect().text, 5)
    with server.open(
        "models/llm/generate_stream", {"text_input": PROMPT, "stream": True, **GREEDY}
    ) as events:
        pieces = [json.loads(line.removeprefix(b"data: "))["text_output"] for line in events if line.strip()]
    assert "".join(pieces) == expect().text


def test_decode_steps_and_a_short_prefill_are_replayed(server, stream):
    server.settled_steps()
    before = {name: server.counter(name) for name in ("replayed_steps", "piecewise_steps", "eager_steps")}
    stream.ask(PROMPT, sampling_parameters=GREEDY)
    server.settled_steps()
    assert [server.counter(name) - count for name, count in before.items()] == [12, 1, 0]


@pytest.mark.parametrize("streamed", [True, False])
def test_a_grpc_cancel_stops_running_and_queued_requests(server, stream, expect, streamed):
    before = server.settled_steps()
    with server.grpc() as doomed:
        doomed.send(PROMPT, stream=True, sampling_parameters=ENDLESS)
        for _ in range(12):
            doomed.send(PROMPT, stream=streamed, sampling_parameters=ENDLESS)
        for _ in range(5):
            doomed.receive()
    assert text_of(stream.ask(PROMPT, stream=True, sampling_parameters=GREEDY)) == expect().text
    assert server.settled_steps() - before < ENDLESS["max_tokens"] / 2


def test_an_http_stream_comes_in_pieces_until_a_hang_up_stops_it(server):
    before = server.settled_steps()
    with server.open(
        "models/llm/generate_stream", {"text_input": PROMPT, "stream": True, **ENDLESS}
    ) as events:
        lines = filter(bytes.strip, events)
        for _ in range(2):
            assert "text_output" in json.loads(next(lines).removeprefix(b"data: "))
    assert server.settled_steps() - before < ENDLESS["max_tokens"] / 2


def test_an_idle_server_uses_no_cpu(server, stream):
    def cpu_seconds():
        return sum(sum(process.cpu_times()[:2]) for process in [serve, *serve.children(recursive=True)])

    serve = server.descendants()[0].parent()
    stream.ask(PROMPT)
    server.settled_steps()
    before = cpu_seconds()
    time.sleep(3)
    # Triton's own health checks take a clock tick or two; one spinning thread would take three seconds.
    assert cpu_seconds() - before < 0.1


def test_n_answers_keep_their_places_in_every_response(stream, expect):
    params = {"temperature": 1, "max_tokens": 20, "stop": [".", ","], "logprobs": 0}
    expected = [expect(**params, seed=seed) for seed in (3, 4, 5)]
    inputs = {"sampling_parameters": params | {"n": 3, "seed": 3}, **RETURN_ALL}
    responses = [each.outputs for each in stream.ask(PROMPT, stream=True, **inputs)]
    assert ["".join(pieces) for pieces in zip(*(each["text_output"] for each in responses), strict=True)] == [
        each.text for each in expected
    ]
    assert np.sum([each["num_output_tokens"] for each in responses], 0).tolist() == [
        len(each.token_ids) for each in expected
    ]
    assert responses[-1]["finish_reason"] == [each.finish_reason for each in expected]
    assert responses[-1]["cumulative_logprob"] == pytest.approx(
        [each.cumulative_logprob for each in expected]
    )
    (whole,) = stream.ask(PROMPT, **inputs)
    assert whole.outputs["text_output"] == [PROMPT + each.text for each in expected]


def test_token_ids_in_and_out(stream, expect):
    (response,) = stream.ask(None, input_ids=np.array([5, 6, 7], np.int32), sampling_parameters=GREEDY)
    assert response.outputs["output_ids"] == [5, 6, 7, *expect([[5, 6, 7]]).token_ids]
    assert "one of the inputs" in stream.ask(None, stream=True)[0].error


def test_what_tritons_openai_frontend_sends(stream):
    unset = ["regex", "choice", "grammar", "json_object", "whitespace_pattern", "structural_tag", "_backend"]
    off = ["disable_fallback", "disable_any_whitespace", "disable_additional_properties", "_backend_was_auto"]
    structure = {"json": json.dumps({"enum": [7]}), **dict.fromkeys(unset), **dict.fromkeys(off, False)}
    params = {
        "max_tokens": 16,
        "temperature": 0.7,
        "top_p": 1.0,
        "n": 1,
        "ignore_eos": False,
        "logprobs": 1,
        "frequency_penalty": 0.0,
        "presence_penalty": 0.0,
        "stop": "x",
        "seed": 1,
        "min_tokens": 0,
        "structured_outputs": json.dumps(structure),
    }
    flags = dict.fromkeys(("return_logprobs", "return_num_input_tokens", "return_num_output_tokens"), True)
    (response,) = stream.ask(
        PROMPT, stream=False, exclude_input_in_output=True, sampling_parameters=params, **flags
    )
    assert (response.outputs["text_output"], response.outputs["num_input_tokens"]) == ("7", 5)
    (refused,) = stream.ask(None, embedding_request='{"input": "a"}', return_error_code=True)
    assert refused.error.startswith("[UNSUPPORTED] Error generating stream: embeddings")
