"""Which keys a route takes, and how the three chat APIs come to the same conversation."""

import pytest
from anthropic.types import message_create_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params

from npu_runtime.errors import InvalidRequestError, NpuError, UnsupportedRequestError, loggable_cause
from npu_runtime.gateway.preparation import read_body

CHAT = "/v1/chat/completions"
LEAST = {
    "/v1/completions": {"prompt": "a"},
    CHAT: {"messages": []},
    "/v1/responses": {"input": "a"},
    "/v1/messages": {"messages": []},
    "/detokenize": {"tokens": []},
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
        ("stop_sequence", "stop_sequences"),
        ("maxOutputTokens", "max_output_tokens"),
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
        ("/v1/messages", "parallel_tool_calls", True, False),
        ("/v1/responses", "add_generation_prompt", True, False),
        ("/detokenize", "skip_special_tokens", False, True),
    ],
)
def test_a_key_that_cannot_be_honoured_passes_only_if_it_asks_for_nothing(route, key, neutral, active):
    assert read(route, **{key: neutral})[1:] == ({}, [])
    with pytest.raises(UnsupportedRequestError) as refusal:
        read(route, **{key: active})
    assert key in loggable_cause(refusal.value)


@pytest.mark.parametrize(
    ("route", "keys", "cause"),
    [
        (CHAT, {"stream_options": {"includeUsage": True}}, "nearest valid key is 'include_usage'"),
        (CHAT, {"tools": [{"function": {"name": "f", "paramters": SCHEMA}}]}, "key is 'parameters'"),
        ("/v1/responses", {"tools": [{"type": "function", "name": "f", "parameter": {}}]}, "key is 'param"),
        ("/v1/responses", {"text": {"fromat": {"type": "json_object"}}}, "nearest valid key is 'format'"),
        ("/v1/responses", {"text": "json"}, "in 'text': it must be an object"),
        ("/v1/responses", {"reasoning": {"effort": {}}}, "'effort' cannot be"),
        ("/v1/responses", {"reasoning": {"mode": "pro"}}, "'mode' cannot be"),
        ("/v1/messages", {"thinking": {"type": "enabled", "budgetTokens": 9}}, "key is 'budget_tokens'"),
        ("/v1/messages", {"thinking": {"budget_tokens": True}}, "'budget_tokens' cannot be"),
        ("/v1/messages", {"tool_choice": {"disable_parallel_tool_use": []}}, "_tool_use' cannot be"),
    ],
)
def test_keys_inside_an_object_are_checked_too_and_named_in_the_log(route, keys, cause):
    with pytest.raises(InvalidRequestError) as refusal:
        read(route, **keys)[0].conversation()
    assert cause in loggable_cause(refusal.value)


def test_keys_inside_an_object_may_be_unknown_or_null_or_written_as_text():
    options = {"include_usage": "true", "continuous_usage_stats": None, "include_obfuscation": False}
    assert read(CHAT, stream_options=options)[0].stream_options.include_usage
    thinking = {"type": "adaptive", "budget_tokens": "9", "display": None}
    assert read("/v1/messages", thinking=thinking)[0].thinking.budget_tokens == 9
    reasoning = {"effort": None, "summary": "auto"}
    assert read("/v1/responses", reasoning=reasoning)[0].conversation().variables == {}


def test_an_empty_effort_leaves_the_templates_default():
    assert read(CHAT, reasoning_effort="")[0].conversation().variables == {}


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


def test_an_empty_message_of_the_user_still_asks_for_a_new_answer():
    messages = [{"role": "assistant", "content": "Hi"}, {"role": "user", "content": []}]
    assert not read("/v1/messages", messages=messages)[0].conversation().continue_final_message


def test_the_examples_of_a_tool_reach_its_description():
    tool = {"name": "f", "description": "Rain?", "input_schema": SCHEMA, "input_examples": [{"city": "Å"}]}
    body = read("/v1/messages", messages=[{"role": "user", "content": "a"}], tools=[tool])[0]
    description = body.conversation().tools[0]["function"]["description"]
    assert description == 'Rain?\nExamples of its input: [{"city": "Å"}]'


def test_a_namespace_is_part_of_the_name_in_tools_and_in_earlier_calls():
    tools = [{"type": "namespace", "name": "maps", "tools": [{"type": "function", "name": "find"}]}]
    call = {"type": "function_call", "call_id": "c1", "namespace": "maps", "name": "find", "arguments": "{}"}
    conversation = read("/v1/responses", input=[call], tools=tools)[0].conversation()
    assert conversation.tools[0]["function"]["name"] == "maps__find"
    assert conversation.messages[0]["tool_calls"][0]["function"]["name"] == "maps__find"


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
