"""Streams a chat answer with the `openai` package, from `triton-npu serve --openai-port 9000`."""

import argparse

from openai import OpenAI


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question")
    parser.add_argument("--url", default="127.0.0.1:9000")
    arguments = parser.parse_args()
    client = OpenAI(base_url=f"http://{arguments.url}/v1", api_key="unused")
    chunks = client.chat.completions.create(
        model="llm", messages=[{"role": "user", "content": arguments.question}], temperature=0, stream=True
    )
    for chunk in chunks:
        print(chunk.choices[0].delta.content or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
