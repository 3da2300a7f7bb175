"""Chats through the `chat` ensemble, with server-sent events over HTTP. Ctrl-D ends it."""

import argparse
import json
import sys
import urllib.request
from collections.abc import Iterator


def answer(url: str, messages: list[dict[str, str]]) -> Iterator[str]:
    body = {"messages": json.dumps(messages), "stream": True, "max_tokens": 256, "temperature": 0}
    with urllib.request.urlopen(
        f"http://{url}/v2/models/chat/generate_stream", json.dumps(body).encode()
    ) as events:
        for line in filter(bytes.strip, events):
            event = json.loads(line.removeprefix(b"data: "))
            if "error" in event:
                sys.exit(event["error"])
            yield event["text_output"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="127.0.0.1:8000")
    url, messages = parser.parse_args().url, []
    print("> ", end="", flush=True)
    for question in sys.stdin:
        messages.append({"role": "user", "content": question.strip()})
        pieces = []
        for piece in answer(url, messages):
            print(piece, end="", flush=True)
            pieces.append(piece)
        messages.append({"role": "assistant", "content": "".join(pieces)})
        print("\n> ", end="", flush=True)


if __name__ == "__main__":
    main()
