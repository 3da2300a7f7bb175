"""Asks about image files, with `triton-npu serve HuggingFaceTB/SmolVLM-256M-Instruct --openai-port 9000`."""

import argparse
import base64
import mimetypes
from pathlib import Path

from openai import OpenAI
from openai.types.chat import ChatCompletionContentPartParam


def image_part(path: Path) -> ChatCompletionContentPartParam:
    media_type = mimetypes.guess_type(path)[0] or "application/octet-stream"
    url = f"data:{media_type};base64,{base64.b64encode(path.read_bytes()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question")
    parser.add_argument("images", nargs="+", type=Path, metavar="image")
    parser.add_argument("--url", default="127.0.0.1:9000")
    parser.add_argument("--max-tokens", type=int, default=200)
    arguments = parser.parse_args()
    client = OpenAI(base_url=f"http://{arguments.url}/v1", api_key="unused")
    # With the images first, a further question about them finds its prefix in the cache.
    content = [image_part(path) for path in arguments.images]
    content.append({"type": "text", "text": arguments.question})
    chunks = client.chat.completions.create(
        model="llm",
        messages=[{"role": "user", "content": content}],
        temperature=0,
        max_completion_tokens=arguments.max_tokens,
        stream=True,
    )
    for chunk in chunks:
        print(chunk.choices[0].delta.content or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
