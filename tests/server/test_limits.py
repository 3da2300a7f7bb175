"""A server with one seat and low limits."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import openai
import pytest

from client_examples import stream_chat
from tests.server.harness import PROMPT, Server, wait_for, write_repository

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

LIMITS = {
    "max_prompt_bytes": 1000,
    "max_parameter_bytes": 400_000,
    "max_parameter_depth": 8,
    "max_stop_strings": 2,
    "max_stop_length": 5,
    "max_n": 200,
    "max_schema_bytes": 300_000,
    "max_logprob_bytes": 20_000,
    "max_body_bytes": 5000,
    "max_waiting_requests": 4,
    "max_open_bytes": 700_000,
    "max_unload_seconds": 1,
}
ENDLESS = {"temperature": 0, "max_tokens": 8000, "ignore_eos": True}
ONE_TOKEN = {"max_tokens": 1}
PAST_A_LIMIT = [
    ("max_prompt_bytes", {"text": "狐" * 334}),
    ("max_prompt_bytes", {"text": None, "input_ids": np.ones(251, np.int32)}),
    ("max_parameter_bytes", {"sampling_parameters": "{}" + " " * 400_000}),
    ("max_parameter_bytes", {"parameters": {"stop": "a" * 400_000}}),
    ("max_parameter_depth", {"sampling_parameters": '{"stop": [[[[[[[[]]]]]]]]}'}),
    ("max_parameter_depth", {"parameters": {"structured_outputs": '{"json": [[[[[[[[]]]]]]]]}'}}),
    ("max_stop_strings", {"sampling_parameters": {"stop": ["a", "b", "c"]}}),
    ("max_stop_length", {"parameters": {"stop": "abcdef"}}),
    ("max_logprob_bytes", {"parameters": ENDLESS | {"logprobs": 20}, "return_logprobs": True}),
    ("max_logprob_bytes", {"text": " the" * 17, "parameters": {"prompt_logprobs": 20}}),
    ("max_n", {"parameters": {"n": 201}}),
    ("max_schema_bytes", {"sampling_parameters": {"structured_outputs": {"regex": "a" * 300_000}}}),
]


@pytest.fixture(scope="module")
def server(smollm, tmp_path_factory):
    settings = {"model": smollm, "platform": "cpu", "max_num_seqs": 1, "request_limits": LIMITS}
    repository = write_repository(tmp_path_factory.mktemp("strict"), llm=settings)
    flags = ["--", "--model-control-mode=explicit", "--load-model=llm"]
    with Server("--model-repository", repository, *flags, openai=True).wait_until_ready() as server:
        yield server
        assert "Traceback" not in server.output


@contextmanager
def seat_taken(server):
    with server.grpc() as occupant:
        occupant.send(PROMPT, stream=True, sampling_parameters=ENDLESS)
        occupant.receive()
        # The gauges lag, and a later wait must not be met by what they showed before.
        wait_for(lambda: server.running_and_waiting() == [1, 0])
        yield occupant
    wait_for(lambda: server.metric("vllm:num_requests_running") == 0)


def wait_for_queue(server, length):
    wait_for(lambda: server.metric("vllm:num_requests_waiting") == length)


@pytest.mark.parametrize(("key", "inputs"), PAST_A_LIMIT, ids=[key for key, _ in PAST_A_LIMIT])
def test_a_refusal_names_its_limit(stream, key, inputs):
    (response,) = stream.ask(**{"text": PROMPT, **inputs}, return_error_code=True)
    assert response.error.startswith("[INVALID_ARG]")
    assert f"{key!r} is {LIMITS[key]}" in response.error


def test_a_request_at_the_limits_is_served(stream):
    params = {"stop": ["abcde", "b"], "max_tokens": 1}
    assert not stream.ask(" the" * 250, sampling_parameters=params)[-1].error


def test_the_gateway_has_the_limits_of_the_engine(server):
    complete = server.openai().completions.create
    assert len(complete(model="llm", prompt="a", n=129, **ONE_TOKEN).choices) == 129
    with pytest.raises(openai.BadRequestError, match="max_stop_strings"):
        complete(model="llm", prompt="a", stop=["a", "b", "c"])
    with pytest.raises(openai.APIStatusError, match=r"413.*max_body_bytes"):
        complete(model="llm", prompt="a" * 5000)
    with pytest.raises(openai.BadRequestError, match="max_parameter_depth"):
        complete(model="llm", prompt=[[[[[[[[1]]]]]]]])


def test_a_refused_prompt_cancels_the_others_of_its_call(server):
    before = server.metric("vllm:generation_tokens_total")
    with pytest.raises(openai.BadRequestError, match="max_prompt_bytes"):
        server.openai().completions.create(model="llm", prompt=["a" * 1001, PROMPT], extra_body=ENDLESS)
    server.settled_steps()
    assert server.metric("vllm:generation_tokens_total") - before < ENDLESS["max_tokens"] / 2


def test_logprobs_past_their_limit_can_be_streamed(stream):
    params = ENDLESS | {"logprobs": 20, "max_tokens": 20}
    responses = stream.ask(PROMPT, stream=True, sampling_parameters=params, return_logprobs=True)
    assert sum(len(each.outputs["logprobs"]) for each in responses) > LIMITS["max_logprob_bytes"]


def test_a_prompt_whose_logprobs_cannot_fit_is_refused_without_a_seat(server, stream):
    params = ONE_TOKEN | {"prompt_logprobs": 20}
    with seat_taken(server):
        (refused,) = stream.ask(" the" * 40, sampling_parameters=params)
    assert "'max_logprob_bytes'" in refused.error
    responses = stream.ask(" the" * 40, stream=True, sampling_parameters=params)
    assert sum(len(each.outputs["prompt_logprobs"]) for each in responses) > LIMITS["max_logprob_bytes"]


def test_large_requests_fill_the_queue_sooner(server, stream):
    large = '{"max_tokens": 1}' + " " * 360_000
    with seat_taken(server):
        for number in range(2):
            stream.send(PROMPT, sampling_parameters=large)
            wait_for_queue(server, number + 1)
        assert "'max_open_bytes' is 700000" in stream.ask(PROMPT)[0].error
    assert [stream.receive().error for _ in range(2)] == ["", ""]


def test_further_answers_count_only_for_what_a_prompt_can_hold(server, stream):
    with seat_taken(server):
        stream.send(PROMPT, sampling_parameters='{"max_tokens": 1, "n": 3}' + " " * 360_000)
        wait_for_queue(server, 3)
        stream.send(PROMPT, sampling_parameters=ONE_TOKEN)
        wait_for_queue(server, 4)
    assert [stream.receive().error for _ in range(2)] == ["", ""]


def test_a_full_queue_is_unavailable_until_it_has_room(server, stream):
    with seat_taken(server):
        for number in range(5):
            stream.send(PROMPT, str(number), sampling_parameters=ONE_TOKEN, return_error_code=True)
        refused = stream.receive()
        assert (refused.request_id, refused.final) == ("4", True)
        assert refused.error.startswith("[UNAVAILABLE]")
        assert "'max_waiting_requests' is 4" in refused.error
        with pytest.raises(openai.InternalServerError, match=r"503.*queue is full"):
            server.openai().completions.create(model="llm", prompt="a")
    assert [(each.request_id, each.error) for each in (stream.receive() for _ in range(4))] == [
        (str(number), "") for number in range(4)
    ]
    assert not stream.ask(PROMPT, sampling_parameters=ONE_TOKEN)[-1].error


def test_priority_orders_the_queue(server, stream):
    with seat_taken(server):
        for priority in (0, 7, "1"):
            stream.send(PROMPT, str(priority), sampling_parameters=ONE_TOKEN | {"priority": priority})
        wait_for_queue(server, 3)
    assert [stream.receive().request_id for _ in range(3)] == ["1", "7", "0"]


def test_a_priority_over_http_passes_a_request_without_one(server, stream):
    with ThreadPoolExecutor(1) as client, server.grpc() as earlier:
        with server.grpc() as occupant:
            occupant.send(PROMPT, stream=True, sampling_parameters=ENDLESS)
            occupant.receive()
            earlier.send(PROMPT, sampling_parameters=ENDLESS)
            urgent = client.submit(server.generate, {"text_input": PROMPT, "priority": 1, **ONE_TOKEN})
            wait_for_queue(server, 2)
        assert urgent.result()[0] == 200
        wait_for(lambda: server.running_and_waiting() == [1, 0])


def test_the_latencies_include_the_wait_for_a_seat(server, stream):
    def sums():
        names = ("request_queue_time", "time_to_first_token", "e2e_request_latency")
        return np.array([server.metric(f"vllm:{name}_seconds_sum") for name in names])

    with seat_taken(server):
        before = sums()
        completed = server.metric("vllm:request_success_total")
        sent_at = time.monotonic()
        stream.send(PROMPT, sampling_parameters=ONE_TOKEN)
        wait_for_queue(server, 1)
        queued_at = time.monotonic()
        time.sleep(0.5)
        held = time.monotonic() - queued_at
    assert not stream.receive().error
    whole = time.monotonic() - sent_at
    wait_for(lambda: server.metric("vllm:request_success_total") > completed)
    assert all(held < seconds < whole for seconds in sums() - before)


def test_a_timeout_ends_a_request_that_waits_but_not_one_that_runs(server, stream):
    with seat_taken(server):
        assert "'timeout' of 1000 microseconds" in stream.ask(PROMPT, timeout=1000)[0].error
        _, body = server.generate({"text_input": PROMPT, "timeout": 2000, "sampling_parameters": "{}"})
        assert "'timeout' of 2000 microseconds" in body["error"]
        wait_for_queue(server, 0)
    stream.send(PROMPT, timeout=2_000_000, stream=True, sampling_parameters=ENDLESS)
    well_past = time.monotonic() + 3
    while time.monotonic() < well_past:
        assert not stream.receive().error


def test_a_grammar_that_compiles_slowly_holds_up_no_later_request(stream):
    fields = {f"field {number}": {"type": "string", "maxLength": 50 + number} for number in range(2000)}
    schema = {"type": "object", "properties": fields}
    stream.send(PROMPT, "slow", sampling_parameters=ONE_TOKEN | {"structured_outputs": {"json": schema}})
    stream.send(PROMPT, "quick", sampling_parameters={"max_tokens": 0})
    assert [stream.receive().request_id for _ in range(2)] == ["quick", "slow"]


def test_a_request_that_ends_while_its_grammar_compiles_never_runs(server, stream):
    fields = {f"field {number}": {"type": "string", "maxLength": 50 + number} for number in range(1000)}
    params = {"structured_outputs": {"json": {"type": "object", "properties": fields}}}
    with seat_taken(server):
        (ended,) = stream.ask(PROMPT, request_id="late", sampling_parameters=params | ENDLESS, timeout=1)
        assert "'timeout'" in ended.error
    assert {
        each.request_id for each in stream.ask(PROMPT, request_id="next", sampling_parameters=params)
    } == {"next"}
    wait_for(lambda: server.metric("vllm:kv_cache_usage_perc") == 0)
    assert stream.close() == []


@pytest.fixture
def fresh_backend(server):
    """The streams that other tests cancel can keep Triton from freeing the process that served them."""
    earlier = set(server.descendants())
    for action in ("unload", "load"):
        server.open(f"repository/models/llm/{action}", {}).close()
    (backend,) = set(server.descendants()) - earlier
    return backend


def test_an_unload_ends_a_long_request_and_our_own_clients_hold_nothing_back(server, fresh_backend):
    """The last test, since it takes the model away."""
    complete = server.openai().completions.create
    for _ in range(100):
        with pytest.raises(openai.BadRequestError, match="max_prompt_bytes"):
            complete(model="llm", prompt="a" * 1001)
        assert list(stream_chat.stream(server.address("grpc"), "llm", "a", ONE_TOKEN))
    body = {"text_input": PROMPT, "stream": True, **ENDLESS}
    with server.open("models/llm/generate_stream", body) as events:
        assert b"text_output" in events.readline()
        server.open("repository/models/llm/unload", {}).close()
        assert b"shutting down" in events.read().strip().splitlines()[-1]
    wait_for(lambda: not fresh_backend.is_running())
