"""Asks over HTTP for JSON that follows a schema."""

import argparse
import json
import urllib.request

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 30},
        "continent": {"enum": ["Africa", "America", "Asia", "Europe", "Oceania"]},
    },
    "required": ["city", "continent"],
    "additionalProperties": False,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="127.0.0.1:8000")
    body = {
        "messages": json.dumps([{"role": "user", "content": "Describe the capital of France in JSON."}]),
        "sampling_parameters": json.dumps({"temperature": 0, "structured_outputs": {"json": SCHEMA}}),
    }
    url = f"http://{parser.parse_args().url}/v2/models/chat/generate"
    with urllib.request.urlopen(url, json.dumps(body).encode()) as response:
        print(json.loads(json.load(response)["text_output"]))


if __name__ == "__main__":
    main()
