"""Lets a model call a function, with the `openai` package and `triton-npu serve --openai-port 9000`."""

import argparse
import json
from typing import Any

from openai import OpenAI

TEMPERATURES = {"Oslo": 7, "Cairo": 31, "Lima": 19}
TEMPERATURE_TOOL: Any = {
    "type": "function",
    "function": {
        "name": "get_temperature",
        "description": "Get the temperature in a city, in degrees Celsius",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "enum": list(TEMPERATURES)}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}
MOST_TURNS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="What is the temperature in Cairo?")
    parser.add_argument("--url", default="127.0.0.1:9000")
    arguments = parser.parse_args()
    client = OpenAI(base_url=f"http://{arguments.url}/v1", api_key="unused")
    messages: list[Any] = [{"role": "user", "content": arguments.question}]
    for _ in range(MOST_TURNS):
        (choice,) = client.chat.completions.create(
            model="llm", messages=messages, tools=[TEMPERATURE_TOOL], temperature=0, max_tokens=200
        ).choices
        if choice.finish_reason != "tool_calls":
            print(choice.message.content)
            return
        messages.append(choice.message)
        for call in messages[-1].tool_calls:
            # The server holds the arguments to the schema, so this city is one of the three.
            city = json.loads(call.function.arguments)["city"]
            print(f"{call.function.name}({city}) = {TEMPERATURES[city]}")
            result = json.dumps({"city": city, "temperature": TEMPERATURES[city]})
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    raise SystemExit(f"the model still calls tools after {MOST_TURNS} turns")


if __name__ == "__main__":
    main()
