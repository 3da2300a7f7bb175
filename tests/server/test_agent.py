"""The real Granite 3.1 holds a conversation with tools on each chat route, through the official clients."""

import json
import sys

import jsonschema
import pytest

from tests.server.harness import Server
from tests.server.test_clients import EXAMPLES, run

pytestmark = pytest.mark.full

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "The name of the city"}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city"}
TEMPERATURES = {"Oslo": 7, "Cairo": 31, "Lima": 19}
KEYS = {"model": "llm", "extra_body": {"temperature": 0}}


def weather_in(arguments):
    jsonschema.validate(arguments, SCHEMA)
    return json.dumps({"city": arguments["city"], "temperature": TEMPERATURES[arguments["city"]]})


def chat_step(server, history, streams):
    """Asks once and runs the calls. Returns their number, and the text."""
    tools = [{"type": "function", "function": WEATHER | {"parameters": SCHEMA}}]
    keys = {"messages": history, "tools": tools, "tool_choice": "auto", "max_tokens": 200, **KEYS}
    completions = server.openai().chat.completions
    if streams:
        with completions.stream(**keys) as events:
            (choice,) = events.get_final_completion().choices
    else:
        (choice,) = completions.create(**keys).choices
    calls = choice.message.tool_calls or []
    assert choice.finish_reason == ("tool_calls" if calls else "stop")
    history.append(choice.message)
    for call in calls:
        result = weather_in(json.loads(call.function.arguments))
        history.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return len(calls), choice.message.content


def response_step(server, history, streams):
    tools = [{"type": "function", **WEATHER, "parameters": SCHEMA}]
    keys = {"input": history, "tools": tools, "tool_choice": "auto", "max_output_tokens": 200, **KEYS}
    responses = server.openai().responses
    if streams:
        with responses.stream(**keys) as events:
            response = events.get_final_response()
    else:
        response = responses.create(**keys)
    assert response.status == "completed"
    calls = [item for item in response.output if item.type == "function_call"]
    history += response.output
    for call in calls:
        result = weather_in(json.loads(call.arguments))
        history.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
    return len(calls), response.output_text


def message_step(server, history, streams):
    tools = [WEATHER | {"input_schema": SCHEMA}]
    keys = {"messages": history, "tools": tools, "tool_choice": {"type": "auto"}, "max_tokens": 200, **KEYS}
    messages = server.anthropic().messages
    if streams:
        with messages.stream(**keys) as events:
            answer = events.get_final_message()
    else:
        answer = messages.create(**keys)
    calls = [block for block in answer.content if block.type == "tool_use"]
    assert answer.stop_reason == ("tool_use" if calls else "end_turn")
    history.append({"role": "assistant", "content": answer.content})
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": weather_in(call.input)} for call in calls
    ]
    if results:
        history.append({"role": "user", "content": results})
    return len(calls), "".join(block.text for block in answer.content if block.type == "text")


@pytest.fixture(scope="module")
def server(granite):
    flags = ["--max-model-len=2048", "--max-num-seqs=4"]
    with Server(granite, *flags, openai=True, memory_cap=16 << 30).wait_until_ready() as server:
        yield server


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("step", [chat_step, response_step, message_step])
def test_three_turns_with_a_call_in_each(server, step, streams):
    history = []
    for city, temperature in TEMPERATURES.items():
        history.append({"role": "user", "content": f"What is the weather in {city} right now?"})
        assert step(server, history, streams)[0] == 1
        num_calls, text = step(server, history, streams)
        assert num_calls == 0
        assert str(temperature) in text


def test_the_client_example(server):
    call, answer = run(sys.executable, EXAMPLES / "openai_tools.py", "--url", server.address("openai")).split(
        "\n", 1
    )
    assert call == "get_temperature(Cairo) = 31"
    assert "31" in answer
