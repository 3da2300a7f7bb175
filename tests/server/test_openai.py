"""The gateway, asked with the official `openai` package."""

import json
import socket

import openai
import pydantic
import pytest

from tests.server.harness import GREEDY, PROMPT, wait_for

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
PARAMETERS = {
    "type": "object",
    "properties": {"a": {"$ref": "#/$defs/digit"}},
    "$defs": {"digit": {"enum": [1, 2]}},
    "required": ["a"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in ("add", "negate")
]
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


@pytest.fixture(scope="module")
def client(server):
    with server.openai() as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def chat(client, request):
    """The client's own code joins the chunks of a stream."""

    def chat(model="llm", messages=QUESTION, **keys):
        if request.param == "whole":
            return client.chat.completions.create(model=model, messages=messages, **keys)
        with client.chat.completions.stream(
            model=model, messages=messages, stream_options={"include_usage": True}, **keys
        ) as events:
            events.until_done()
            return events.current_completion_snapshot

    return chat


def test_models(client):
    assert [model.id for model in client.models.list()] == ["llm", "reasoner"]
    assert client.models.retrieve("llm").object == "model"
    with pytest.raises(openai.NotFoundError, match="those served are: llm, reasoner"):
        client.models.retrieve("a/b")


@pytest.mark.parametrize(("limit", "reason"), [({"max_completion_tokens": 3}, "length"), ({}, "stop")])
def test_chat_with_usage_reasons_and_logprobs(chat, local, expect, limit, reason):
    expected = expect(local.chat_prompt(QUESTION), max_tokens=limit.get("max_completion_tokens"), logprobs=2)
    answer = chat(temperature=0, logprobs=True, top_logprobs=2, user="me", **limit)
    (choice,) = answer.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == (
        "assistant",
        expected.text,
        reason,
    )
    counts = expected.num_prompt_tokens, len(expected.token_ids)
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens, answer.usage.total_tokens) == (
        *counts,
        sum(counts),
    )
    assert [[(top.token, top.logprob) for top in each.top_logprobs] for each in choice.logprobs.content] == [
        [(top.decoded_token, top.logprob) for top in each.values()] for each in expected.logprobs
    ]


def test_several_choices(chat, local, expect):
    answer = chat(n=3, seed=7, max_tokens=6, extra_body={"top_k": 9})
    keys = {"temperature": 1, "max_tokens": 6, "top_k": 9}
    assert [each.message.content for each in answer.choices] == [
        expect(local.chat_prompt(QUESTION), seed=seed, **keys).text for seed in (7, 8, 9)
    ]


def test_completions_of_several_prompts(client, expect):
    prompts = [PROMPT, "one, two, three,"]
    texts = [expect(prompt).text for prompt in prompts for _ in range(2)]
    answer = client.completions.create(model="llm", prompt=prompts, n=2, logprobs=1, **GREEDY)
    assert [each.text for each in answer.choices] == texts
    assert "".join(answer.choices[0].logprobs.tokens) == texts[0]
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (11, 48)
    chunks = list(client.completions.create(model="llm", prompt=prompts, echo=True, stream=True, **GREEDY))
    assert (
        "".join(each.choices[0].text for each in chunks if each.choices[0].index == 1)
        == prompts[1] + texts[2]
    )
    in_tokens = client.completions.create(model="llm", prompt=[5, 6, 7], **GREEDY)
    assert in_tokens.choices[0].text == expect([[5, 6, 7]]).text


def test_response_formats(client, chat):
    class Capital(pydantic.BaseModel):
        city: str = pydantic.Field(max_length=12)
        is_large: bool

    parsed = client.chat.completions.parse(
        model="llm", messages=QUESTION, temperature=0, response_format=Capital
    )
    assert isinstance(parsed.choices[0].message.parsed, Capital)
    answer = chat(response_format={"type": "json_object"}, temperature=0, max_tokens=3)
    assert answer.choices[0].message.content.startswith("{")


def test_reasoning_is_set_apart(chat):
    def message(**variables):
        scripted = {"allowed_token_ids": [300], "chat_template_kwargs": variables}
        return chat("reasoner", max_tokens=1, extra_body=scripted).choices[0].message

    assert (message().reasoning_content, message().content) == ("I see.", "Hello")
    assert message(enable_thinking=False).content.startswith("I see.")


def test_a_tool_call_and_its_result(chat):
    (choice,) = chat("reasoner", tools=TOOLS, max_tokens=1, extra_body={"allowed_token_ids": [301]}).choices
    (call,) = choice.message.tool_calls
    assert (choice.message.content, call.function.name, call.function.arguments) == (
        "Wait.",
        "add",
        '{"a": 1}',
    )
    history = [
        *QUESTION,
        {"role": "assistant", "content": None, "tool_calls": [call.model_dump(exclude_none=True)]},
        {"role": "tool", "tool_call_id": call.id, "content": [{"type": "text", "text": "1"}]},
    ]
    assert chat("reasoner", history, tools=TOOLS, max_tokens=1).usage.completion_tokens == 1


@pytest.mark.parametrize(
    ("model", "choice", "names"),
    [
        ("reasoner", "required", {"add", "negate"}),
        # Its tokenizer has no tokens for the tags.
        ("llm", {"type": "function", "function": {"name": "negate"}}, {"negate"}),
    ],
)
def test_a_forced_call_has_valid_arguments(chat, model, choice, names):
    # A random model would never end its reasoning by itself.
    keys = {"n": 2, "seed": 0, "parallel_tool_calls": False, "extra_body": {"thinking_token_budget": 5}}
    for answer in chat(model, tools=TOOLS, tool_choice=choice, **keys).choices:
        (call,) = answer.message.tool_calls
        assert (answer.finish_reason, call.function.name in names) == ("tool_calls", True)
        assert json.loads(call.function.arguments) in ({"a": 1}, {"a": 2})


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"temperature": 9}, "'temperature' cannot be 9"),
        ({"extra_body": {"top_kk": 1}}, "nearest valid key is 'top_k'"),
        ({"messages": [{"role": "user", "content": "word " * 3000}]}, "the prompt is too long"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text"),
        ({"tools": TOOLS}, "no place for 'tools'"),
        ({"tool_choice": "required"}, "'tool_choice' cannot be"),
        ({"extra_body": {"response_format": {"type": "xml"}}}, "'response_format' cannot be"),
        ({"extra_body": {"structured_outputs": {"regex": "("}}}, "unclosed group"),
    ],
)
def test_errors_have_openais_shape(chat, keys, cause):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(**keys)
    assert cause in caught.value.body["message"]
    assert caught.value.type == "invalid_request_error"


def test_an_error_inside_a_stream(client):
    stuck = {"structured_outputs": {"regex": "y{400}z"}, "bad_words": ["z"]}
    chunks = client.completions.create(
        model="reasoner", prompt="the", stream=True, max_tokens=500, extra_body=stuck
    )
    with pytest.raises(openai.APIError, match="leave no token"):
        list(chunks)


@pytest.mark.parametrize("streamed", [True, False])
def test_a_hang_up_stops_the_answer(server, streamed):
    before = server.settled_steps()
    body = json.dumps(
        {"model": "llm", "prompt": PROMPT, "max_tokens": 2000, "ignore_eos": True, "stream": streamed}
    )
    with socket.create_connection(("127.0.0.1", server.ports["openai"])) as connection:
        connection.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        wait_for(lambda: server.metric("vllm:num_requests_running") == 1)
    assert server.settled_steps() - before < 1000
    assert server.metric("vllm:num_requests_running") == 0
