"""Which keys a route takes, and how the three chat APIs come to the same conversation."""

import pytest
from anthropic.types import message_create_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params

from npu_runtime.errors import InvalidRequestError, NpuError, UnsupportedRequestError
from npu_runtime.gateway.preparation import read_body

CHAT = "/v1/chat/completions"
LEAST = {
    "/v1/completions": {"prompt": "a"},
    CHAT: {"messages": []},
    "/v1/responses": {"input": "a"},
    "/v1/messages": {"messages": []},
}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}


def read(route, **keys):
    return read_body(route, {"model": "llm", **LEAST[route], **keys})


@pytest.mark.parametrize(
    ("route", "declared"),
    [
        ("/v1/completions", completion_create_params.CompletionCreateParamsStreaming),
        (CHAT, chat_create_params.CompletionCreateParamsStreaming),
        ("/v1/responses", response_create_params.ResponseCreateParamsStreaming),
        ("/v1/messages", message_create_params.MessageCreateParamsStreaming),
    ],
)
def test_no_key_of_the_vendors_clients_is_unknown(route, declared):
    unknown = []
    for key in declared.__annotations__:
        try:
            unknown += read(route, **{key: "x"})[2]
        except NpuError as refusal:
            unknown += [key] * ("unknown key" in str(refusal))
    assert unknown == []


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("temprature", "temperature"),
        ("Temperature", "temperature"),
        ("maxTokens", "max_tokens"),
        ("max-tokens", "max_tokens"),
        ("max_token", "max_tokens"),
        ("max_new_tokens", "max_tokens"),
        ("topP", "top_p"),
        ("stpo", "stop"),
        ("sead", "seed"),
        ("tool", "tools"),
        ("tool_choise", "tool_choice"),
        ("responseFormat", "response_format"),
        ("frequence_penality", "frequency_penalty"),
    ],
)
def test_a_near_miss_is_refused(key, meant):
    with pytest.raises(InvalidRequestError, match=f"nearest valid key is '{meant}'"):
        read(CHAT, **{key: 1})


@pytest.mark.parametrize(
    "key", ["chat_id", "tool_ids", "user_id", "provider", "mode", "stream_id", "id", "狐"]
)
def test_any_other_unknown_key_is_ignored(key):
    assert read(CHAT, **{key: 1})[1:] == ({}, [repr(key)])


@pytest.mark.parametrize(
    ("route", "key", "neutral", "active"),
    [
        (CHAT, "use_beam_search", "False", True),
        (CHAT, "modalities", ["text"], ["text", "audio"]),
        (CHAT, "functions", [], [{"name": "f"}]),
        (CHAT, "web_search_options", None, {}),
        (CHAT, "chat_template", "", "{{ 1 }}"),
        (CHAT, "echo", False, True),
        (CHAT, "stop_sequences", [], ["a"]),
        (CHAT, "length_penalty", 1.0, 2),
        ("/v1/completions", "suffix", "", "a"),
        ("/v1/responses", "previous_response_id", None, "resp_1"),
        ("/v1/responses", "background", False, True),
        ("/v1/messages", "mcp_servers", [], [{}]),
    ],
)
def test_a_key_that_cannot_be_honoured_passes_only_if_it_asks_for_nothing(route, key, neutral, active):
    assert read(route, **{key: neutral})[1:] == ({}, [])
    with pytest.raises(UnsupportedRequestError, match=key):
        read(route, **{key: active})


def text(words):
    return [{"type": "text", "text": words}]


def expected_history(arguments):
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [
        {"role": "user", "content": text("Weather?")},
        {"role": "assistant", "reasoning_content": "Hm.", "content": text("Wait."), "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": text("rain")},
        {"role": "user", "content": text("And now?")},
    ]


def test_the_items_of_responses_become_a_history():
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Weather?"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": '{"city": "Oslo"}'},
        {"type": "function_call_output", "call_id": "c1", "output": [{"type": "input_text", "text": "rain"}]},
        {"role": "user", "content": [{"type": "input_text", "text": "And now?"}]},
    ]
    tools = [{"type": "function", "name": "weather", "parameters": SCHEMA, "strict": True}]
    choice = {"type": "function", "name": "weather"}
    body = read("/v1/responses", input=items, instructions="Be brief.", tools=tools, tool_choice=choice)[0]
    conversation = body.conversation()
    system = {"role": "system", "content": "Be brief."}
    assert conversation.messages == [system, *expected_history('{"city": "Oslo"}')]
    assert conversation.tools == [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
    assert conversation.tool_choice == {"type": "function", "function": {"name": "weather"}}


def test_the_blocks_of_messages_become_a_history():
    answer = [
        {"type": "thinking", "thinking": "Hm.", "signature": ""},
        *text("Wait."),
        {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Oslo"}},
    ]
    result = {"type": "tool_result", "tool_use_id": "c1", "content": "rain"}
    messages = [
        {"role": "user", "content": text("Weather?")},
        {"role": "assistant", "content": answer},
        {"role": "user", "content": [result, *text("And now?")]},
    ]
    body = read(
        "/v1/messages",
        messages=messages,
        system=[*text("x-anthropic-billing-header: cch=1"), *text("Be brief.")],
        tools=[{"name": "weather", "input_schema": SCHEMA}],
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
        thinking={"type": "enabled", "budget_tokens": 1024},
    )[0]
    conversation = body.conversation()
    system = {"role": "system", "content": text("Be brief.")}
    assert conversation.messages == [system, *expected_history({"city": "Oslo"})]
    assert conversation.tools == [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
    assert (conversation.tool_choice, conversation.parallel_tool_calls) == ("required", False)
    assert conversation.variables == {"enable_thinking": True}


@pytest.mark.parametrize(
    ("route", "keys", "cause"),
    [
        ("/v1/responses", {"input": [{"type": "item_reference", "id": "a"}]}, "stores no items"),
        ("/v1/responses", {"input": [{"type": "function_call"}]}, "keys that its type needs"),
        ("/v1/responses", {"tools": [{"type": "web_search"}]}, "not 'web_search'"),
        ("/v1/messages", {"messages": [{"role": "user"}]}, "needs a 'role' and 'content'"),
        ("/v1/messages", {"messages": [{"role": "user", "content": [{"type": "tool_use"}]}]}, "lacks a key"),
        ("/v1/messages", {}, "at least one message"),
    ],
)
def test_a_malformed_history_names_its_fault(route, keys, cause):
    with pytest.raises(NpuError, match=cause):
        read(route, **keys)[0].conversation()
