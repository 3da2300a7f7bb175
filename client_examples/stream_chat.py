"""Streams a chat answer from a running server over gRPC.

python client_examples/stream_chat.py "Why is the sky blue?"
"""

import argparse
import json
import queue
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import tritonclient.grpc as triton
from transformers import AutoTokenizer
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def tensor(name: str, value: str | bool) -> Any:
    array = np.array([value.encode()], dtype=object) if isinstance(value, str) else np.array([value])
    return triton.InferInput(name, [1], np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)


def stream(url: str, model: str, prompt: str, parameters: dict[str, Any]) -> Iterator[tuple[str, int]]:
    """Yields each piece of the answer with the number of tokens in it."""
    inputs = [
        tensor("text_input", prompt),
        tensor("stream", True),
        tensor("sampling_parameters", json.dumps(parameters)),
        tensor("return_num_output_tokens", True),
    ]
    responses: queue.SimpleQueue[tuple[Any, Exception | None]] = queue.SimpleQueue()
    with triton.InferenceServerClient(url) as client:
        client.start_stream(lambda result, error: responses.put((result, error)))
        ended = False
        try:
            client.async_stream_infer(model, inputs)
            while not ended:
                result, error = responses.get()
                ended = bool(error) or result.get_response().parameters["triton_final_response"].bool_param
                if error:
                    raise error
                yield result.as_numpy("text_output")[0].decode(), int(result.as_numpy("num_output_tokens")[0])
        finally:
            # Frees the seat if the caller leaves early. Cancelling at the end could block a later unload.
            client.stop_stream(cancel_requests=not ended)


def chat(url: str, model: str, tokenizer: str, question: str, max_tokens: int) -> None:
    # The backend applies no chat template, so the client does.
    messages = [{"role": "user", "content": question}]
    template = AutoTokenizer.from_pretrained(tokenizer)
    prompt = str(template.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))

    started = time.perf_counter()
    arrivals = []
    for text, tokens in stream(url, model, prompt, {"max_tokens": max_tokens, "temperature": 0}):
        arrivals += [time.perf_counter()] * tokens
        print(text, end="", flush=True)
    print(f"\n\nFirst token after {(arrivals[0] - started) * 1000:.0f} ms; {len(arrivals)} tokens", end="")
    seconds = arrivals[-1] - arrivals[0]
    print(f" at {(len(arrivals) - 1) / seconds:.1f} tokens/s" if seconds else "")


def main() -> None:
    parser = argparse.ArgumentParser(description="Streams a chat answer over gRPC.")
    parser.add_argument("question")
    parser.add_argument("--url", default="127.0.0.1:8001")
    parser.add_argument("--model", default="llm", help="the model's name in Triton")
    parser.add_argument(
        "--tokenizer", default=DEFAULT_MODEL, help="the hub id or folder with the chat template"
    )
    parser.add_argument("--max-tokens", type=int, default=200)
    arguments = parser.parse_args()
    try:
        chat(arguments.url, arguments.model, arguments.tokenizer, arguments.question, arguments.max_tokens)
    except InferenceServerException as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
