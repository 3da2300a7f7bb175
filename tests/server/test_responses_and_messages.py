"""/v1/responses and /v1/messages, asked with the official `openai` and `anthropic` packages."""

import json

import anthropic
import openai
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent

from tests.server.test_openai import PARAMETERS, QUESTION

REASONED = {"allowed_token_ids": [300]}
ADD_FOR_OPENAI = {"type": "function", "name": "add", "parameters": PARAMETERS, "strict": True}
ADD_FOR_ANTHROPIC = {"name": "add", "input_schema": PARAMETERS}
# Anthropic's package has no argument for it.
GREEDY = {"extra_body": {"temperature": 0}}


class Capital(pydantic.BaseModel):
    is_large: bool


@pytest.fixture(params=["whole", "streamed"])
def respond(server, request):
    def respond(model="llm", **keys):
        with server.openai() as client:
            if request.param == "whole":
                return client.responses.create(model=model, **keys)
            with client.responses.stream(model=model, **keys) as stream:
                events = list(stream)
        response = events[-1].response
        deltas = [each.delta for each in events if each.type == "response.output_text.delta"]
        assert "".join(deltas) == response.output_text
        assert [each.sequence_number for each in events] == list(range(len(events)))
        return response

    return respond


@pytest.fixture(params=["whole", "streamed"])
def message(server, request):
    def message(model="llm", messages=QUESTION, max_tokens=100, **keys):
        with server.anthropic() as client:
            if request.param == "whole":
                return client.messages.create(model=model, messages=messages, max_tokens=max_tokens, **keys)
            with client.messages.stream(
                model=model, messages=messages, max_tokens=max_tokens, **keys
            ) as stream:
                return stream.get_final_message()

    return message


@pytest.fixture(scope="module")
def expected(local, expect):
    return expect(local.chat_prompt(QUESTION), max_tokens=None, logprobs=1)


def test_a_response(respond, expected):
    response = respond(input=QUESTION[0]["content"], temperature=0, top_logprobs=1)
    assert (response.status, response.output_text) == ("completed", expected.text)
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens) == (expected.num_prompt_tokens, len(expected.token_ids))
    logprobs = [each.logprob for each in response.output[0].content[0].logprobs]
    assert logprobs == [next(iter(each.values())).logprob for each in expected.logprobs[:-1]]


def test_a_response_that_is_cut_short(respond):
    response = respond("reasoner", input="a", max_output_tokens=1, extra_body=REASONED)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [(item.type, item.content[0].text) for item in response.output] == [
        ("reasoning", "I see."),
        ("message", "Hello"),
    ]


def test_a_response_calls_a_tool_and_takes_its_result(respond):
    keys = {"tools": [ADD_FOR_OPENAI], "tool_choice": {"type": "function", "name": "add"}, "temperature": 0}
    (call,) = respond(input=QUESTION, **keys).output
    assert (call.name, json.loads(call.arguments)) in [("add", {"a": 1}), ("add", {"a": 2})]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "3"}
    later = respond(input=[*QUESTION, call, result], max_output_tokens=1)
    assert later.usage.input_tokens > respond(input=QUESTION, max_output_tokens=1).usage.input_tokens + 20


def test_a_call_names_the_namespace_of_its_function(respond):
    tools = [{"type": "namespace", "name": "sums", "description": "Sums", "tools": [ADD_FOR_OPENAI]}]
    keys = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    (call,) = respond(input=QUESTION, temperature=0, **keys).output
    assert (call.namespace, call.name) == ("sums", "add")


def test_a_message(message, expected):
    answer = message(**GREEDY)
    assert ([block.text for block in answer.content], answer.stop_reason) == ([expected.text], "end_turn")
    assert answer.usage.output_tokens == len(expected.token_ids)
    again = message(max_tokens=1).usage
    assert again.cache_read_input_tokens > 0
    assert again.input_tokens + again.cache_read_input_tokens == expected.num_prompt_tokens


def test_a_message_stops_at_a_sequence_and_continues_the_last_turn(message, expected):
    head, _, tail = expected.text.partition(" is")
    stopped = message(stop_sequences=[" is"], **GREEDY)
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        head,
        "stop_sequence",
        " is",
    )
    continued = message(messages=[*QUESTION, {"role": "assistant", "content": head}], **GREEDY)
    assert continued.content[0].text == " is" + tail


def test_a_message_thinks(message):
    answer = message("reasoner", max_tokens=1, extra_body=REASONED)
    assert (answer.content[0].thinking, answer.content[1].text) == ("I see.", "Hello")
    assert answer.stop_reason == "max_tokens"
    plain = message("reasoner", max_tokens=1, thinking={"type": "disabled"}, extra_body=REASONED)
    assert [block.type for block in plain.content] == ["text"]


@pytest.mark.parametrize("budget", [0, 7])
def test_a_message_thinks_within_its_budget(message, server, budget):
    (letter,) = json.loads(server.ask_gateway("/tokenize", {"model": "reasoner", "prompt": "Z"})[1])["tokens"]
    thinking = {"type": "enabled", "budget_tokens": budget}
    answer = message("reasoner", max_tokens=30, thinking=thinking, extra_body={"logit_bias": {letter: 100}})
    assert [block.thinking for block in answer.content[:-1]] == ["Z" * budget] * bool(budget)
    assert set(answer.content[-1].text) == {"Z"}


def test_a_message_uses_a_tool(message):
    keys = {"tools": [ADD_FOR_ANTHROPIC], "tool_choice": {"type": "tool", "name": "add"}}
    answer = message(**keys, **GREEDY)
    (call,) = answer.content
    assert (answer.stop_reason, call.name) == ("tool_use", "add")
    assert call.input in ({"a": 1}, {"a": 2})
    cut = message(max_tokens=answer.usage.output_tokens - 8, **keys, **GREEDY)
    assert cut.stop_reason == "max_tokens"


@pytest.mark.parametrize("streams", [False, True])
def test_anthropics_tool_runner_goes_on_without_a_stored_thread(server, streams):
    numbers = []

    @anthropic.beta_tool(input_schema=PARAMETERS)
    def add(a: int) -> str:
        """Adds a number."""
        numbers.append(a)
        return "added"

    with server.anthropic() as client:
        keys = {"tools": [add], "tool_choice": {"type": "tool", "name": "add"}, "max_tokens": 99, **GREEDY}
        runner = client.beta.messages.tool_runner(
            model="llm", messages=QUESTION, max_iterations=2, stream=streams, **keys
        )
        assert runner.until_done().stop_reason == "tool_use"
    assert len(numbers) == 2


def test_both_parse_a_schema(server):
    keys = {"model": "llm", **GREEDY}
    response = server.openai().responses.parse(input=QUESTION, text_format=Capital, **keys)
    answer = server.anthropic().messages.parse(
        messages=QUESTION, max_tokens=99, output_format=Capital, **keys
    )
    assert isinstance(response.output_parsed, Capital)
    assert answer.parsed_output == response.output_parsed


def test_tokens_are_counted(server, expected):
    count = server.anthropic().messages.count_tokens(model="llm", messages=QUESTION)
    assert count.input_tokens == expected.num_prompt_tokens


@pytest.mark.parametrize(
    ("route", "whole", "event", "keys"),
    [
        ("/v1/responses", Response, ResponseStreamEvent, {"input": "a"}),
        ("/v1/messages", Message, RawMessageStreamEvent, {"messages": QUESTION}),
    ],
)
@pytest.mark.parametrize("with_call", [False, True])
def test_every_object_fits_the_clients_own_types(server, route, whole, event, keys, with_call):
    """The packages build their objects without checking them."""
    body = {"model": "reasoner", "max_tokens": 1, **REASONED, **keys}
    if with_call:
        tools = {"tools": [ADD_FOR_OPENAI], "tool_choice": "required", "parallel_tool_calls": False}
        if route == "/v1/messages":
            tools = {"tools": [ADD_FOR_ANTHROPIC], "tool_choice": {"type": "tool", "name": "add"}}
        body = {"model": "llm", "temperature": 0, **keys, **tools}
    whole.model_validate_json(server.ask_gateway(route, body)[1])
    events = server.ask_gateway(route, body | {"stream": True})[1].decode().split("\n\n")[:-1]
    assert len(events) > 5
    adapter = pydantic.TypeAdapter(event)
    for name, data in (each.split("\n") for each in events):
        assert f"event: {adapter.validate_json(data.removeprefix('data: ')).type}" == name


def test_errors_have_each_apis_shape(server, respond, message):
    with pytest.raises(openai.BadRequestError, match="stores no conversation"):
        respond(input="a", previous_response_id="resp_1")
    with pytest.raises(anthropic.NotFoundError) as caught:
        message("absent")
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "not_found_error")
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    with pytest.raises(anthropic.BadRequestError, match="only text"):
        message(messages=[{"role": "user", "content": [image]}])


def test_a_response_never_repeats_a_number_that_json_lacks(server):
    body = b'{"model": "llm", "input": "a", "max_output_tokens": 1, "metadata": {"a": 1e999}}'
    status, answer = server.ask_gateway("/v1/responses", body)
    assert (status, b"not finite" in answer) == (400, True)


def test_a_history_that_does_not_fit_is_refused_in_the_words_that_agents_look_for(respond, message):
    for size in (2100, 50_000):
        history = [{"role": "user", "content": "word " * size}]
        with pytest.raises(openai.BadRequestError, match="maximum context length is 2048 tokens"):
            respond(input=history)
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
            message(messages=history)


def test_an_error_inside_each_stream(server):
    (letter,) = json.loads(server.ask_gateway("/tokenize", {"model": "reasoner", "prompt": "y"})[1])["tokens"]
    # Without the bias, the random model may begin to reason, and never reach the structure.
    stuck = {"structured_outputs": {"regex": "y{200}z"}, "bad_words": ["z"], "logit_bias": {letter: 100}}
    stuck["thinking_token_budget"] = 0
    *_, last = server.openai().responses.create(model="reasoner", input="a", stream=True, extra_body=stuck)
    assert last.type == "response.failed"
    assert "leave no token" in last.response.error.message
    events = server.anthropic().messages.create(
        model="reasoner", messages=QUESTION, max_tokens=450, stream=True, extra_body=stuck
    )
    with pytest.raises(anthropic.APIStatusError, match="leave no token"):
        list(events)
