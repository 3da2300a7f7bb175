"""Sends many requests on one gRPC stream with asyncio, and prints the answers as they end."""

import argparse
import asyncio
from collections.abc import AsyncIterator
from typing import Any

import numpy as np
import tritonclient.grpc.aio as triton

COUNTRIES = ["France", "Japan", "Egypt", "Peru", "Italy", "Kenya", "Canada", "Norway"]


async def requests() -> AsyncIterator[dict[str, Any]]:
    for country in COUNTRIES:
        prompt = np.array([f"The capital of {country} is"], object)
        yield {
            "model_name": "llm",
            "request_id": country,
            "inputs": [triton.InferInput("text_input", [1], "BYTES").set_data_from_numpy(prompt)],
            "parameters": {"max_tokens": 12, "temperature": 0, "stop": "."},
        }


async def main(url: str) -> None:
    async with triton.InferenceServerClient(url) as client:
        async for result, error in client.stream_infer(requests()):
            if error:
                raise error
            print(f"{result.get_response().id}: {result.as_numpy('text_output')[0].decode()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="127.0.0.1:8001")
    asyncio.run(main(parser.parse_args().url))
