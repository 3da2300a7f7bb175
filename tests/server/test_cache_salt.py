"""Every way into the server carries `cache_salt` to the prefix cache."""

import json
import uuid

import openai
import pytest

from tests.server.harness import wait_for
from tests.server.test_ensembles import batched

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

ONE_TOKEN = {"max_tokens": 1}


def salted(salt):
    return {"cache_salt": salt} if salt else {}


def conversation(text):
    return [{"role": "user", "content": text}]


def chat_inputs(text):
    return {"text": None, "model": "chat", "messages": json.dumps(conversation(text))}


GRPC_INPUTS = {
    "tensor": lambda text, keys: {"text": text, "sampling_parameters": ONE_TOKEN | keys},
    "parameter": lambda text, keys: {"text": text, "parameters": ONE_TOKEN | keys},
    "parameter beside the tensor": lambda text, keys: (
        {"text": text, "sampling_parameters": ONE_TOKEN, "parameters": keys}
    ),
    "ensemble": lambda text, keys: batched(text, 1) | {"parameters": keys},
    "chat, tensor": lambda text, keys: chat_inputs(text) | {"sampling_parameters": ONE_TOKEN | keys},
    "chat, parameter beside the tensor": lambda text, keys: (
        chat_inputs(text) | {"sampling_parameters": ONE_TOKEN, "parameters": keys}
    ),
}


def send(way, server, stream, text, keys):
    if way == "http":
        assert server.generate({"text_input": text, **ONE_TOKEN, **keys})[0] == 200
    elif way == "openai completions":
        server.openai().completions.create(model="llm", prompt=text, extra_body=keys, **ONE_TOKEN)
    elif way == "openai chat":
        create = server.openai().chat.completions.create
        create(model="llm", messages=conversation(text), extra_body=keys, **ONE_TOKEN)
    else:
        assert not any(response.error for response in stream.ask(**GRPC_INPUTS[way](text, keys)))


QUICK_WAYS = ["parameter beside the tensor", "openai completions"]
ALL_WAYS = [*GRPC_INPUTS, "http", "openai completions", "openai chat"]


@pytest.mark.parametrize(
    "way", [way if way in QUICK_WAYS else pytest.param(way, marks=pytest.mark.full) for way in ALL_WAYS]
)
def test_only_requests_with_the_same_salt_share_a_prefix(server, stream, way):
    text = "one two three four five six seven eight nine ten " * 4
    first, second = (f"tenant {uuid.uuid4()} 狐" for _ in range(2))

    def hit_tokens(salt):
        completed = server.metric("vllm:request_success_total")
        queried = server.metric("vllm:prefix_cache_queries_total")
        hits = server.metric("vllm:prefix_cache_hits_total")
        send(way, server, stream, text, salted(salt))
        # Series are published one by one, and this one after those of the cache.
        wait_for(lambda: server.metric("vllm:request_success_total") > completed)
        assert server.metric("vllm:prefix_cache_queries_total") > queried
        return server.metric("vllm:prefix_cache_hits_total") - hits

    server.settled_steps()
    hit_tokens(None)
    assert hit_tokens(first) == 0
    assert hit_tokens(second) == 0
    assert hit_tokens(first) >= 32
    assert hit_tokens(None) >= 32
    assert first[:20] not in server.output


def test_two_different_salts_in_one_request_are_refused(stream):
    inputs = {"sampling_parameters": ONE_TOKEN | salted("first secret")}
    (response,) = stream.ask("the", **inputs, parameters=salted("second secret"))
    assert "'cache_salt' has one value" in response.error
    assert "secret" not in response.error
    assert not stream.ask("the", **inputs, parameters=salted("first secret"))[0].error


@pytest.mark.parametrize("salt", ["", 7, ["secret"], "secret" * 200])
def test_a_bad_salt_is_refused_without_being_quoted(server, salt):
    with pytest.raises(openai.BadRequestError, match="'cache_salt' must be a string of 1 to 1024") as refusal:
        server.openai().completions.create(model="llm", prompt="the", extra_body={"cache_salt": salt})
    assert "secret" not in str(refusal.value)
