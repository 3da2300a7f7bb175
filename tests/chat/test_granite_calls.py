"""The real Granite 3.1 1B-A400M calls tools of its own accord."""

import json

import pytest

from npu_runtime import SamplingParams
from tests.chat.prompting import result, tool, user

pytestmark = pytest.mark.full

WEATHER = tool(
    "get_weather",
    description="Get the current weather in a city.",
    parameters={"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
)


def test_granite_calls_a_tool_and_answers_from_its_result(granite, load):
    llm = load(granite, dtype="bfloat16", max_model_len=1024)
    params = SamplingParams(temperature=0, max_tokens=60)
    messages = [user("What is the weather in Oslo right now?")]
    (answer,) = llm.chat(messages, params, tools=[WEATHER])
    (call,) = answer.tool_calls
    assert (answer.finish_reason, call.name) == ("tool_calls", "get_weather")
    assert json.loads(call.arguments) == {"city": "Oslo"}
    messages += [answer.message, result("Snow, -7 degrees", call.id)]
    (answer,) = llm.chat(messages, params, tools=[WEATHER])
    assert not answer.tool_calls
    assert "-7" in answer.content
