"""Streams an endless answer over gRPC, and cancels it after a few pieces."""

import argparse
import json
import queue
from typing import Any

import numpy as np
import tritonclient.grpc as triton

PIECES = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="127.0.0.1:8001")
    parameters = json.dumps({"max_tokens": None, "ignore_eos": True, "temperature": 0})
    inputs = [
        triton.InferInput("text_input", [1], "BYTES").set_data_from_numpy(np.array([b"One, two,"], object)),
        triton.InferInput("sampling_parameters", [1], "BYTES").set_data_from_numpy(
            np.array([parameters], object)
        ),
        triton.InferInput("stream", [1], "BOOL").set_data_from_numpy(np.array([True])),
    ]
    responses: queue.SimpleQueue[Any] = queue.SimpleQueue()
    with triton.InferenceServerClient(parser.parse_args().url) as client:
        client.start_stream(lambda result, error: responses.put(error or result))
        client.async_stream_infer("llm", inputs)
        for _ in range(PIECES):
            if isinstance(response := responses.get(), Exception):
                raise response
            print(response.as_numpy("text_output")[0].decode(), end="", flush=True)
        # Cancels every request of this stream, which frees their seats in the engine.
        client.stop_stream(cancel_requests=True)
    print("\nCancelled.")


if __name__ == "__main__":
    main()
