"""Puts one question to a model and to each of its LoRA adapters. The server runs them in one batch.

Start it with `triton-npu serve MODEL --openai-port 9000 --enable-lora --lora-modules NAME=FOLDER ...`.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor

from openai import OpenAI


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question")
    parser.add_argument("--max-tokens", type=int, default=32)
    parser.add_argument("--url", default="127.0.0.1:9000")
    arguments = parser.parse_args()
    client = OpenAI(base_url=f"http://{arguments.url}/v1", api_key="unused")
    # An adapter is listed as a model with a parent.
    adapters = [model.id for model in client.models.list() if getattr(model, "parent", None) == "llm"]
    names = ["llm", *adapters]

    def ask(name: str) -> str:
        completion = client.chat.completions.create(
            model=name,
            messages=[{"role": "user", "content": arguments.question}],
            max_completion_tokens=arguments.max_tokens,
            temperature=0,
        )
        return completion.choices[0].message.content or ""

    with ThreadPoolExecutor() as threads:
        for name, text in zip(names, threads.map(ask, names), strict=True):
            print(f"{name}: {text!r}")


if __name__ == "__main__":
    main()
