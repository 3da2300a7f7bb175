"""The share of the engine's own rate that a gRPC client gets through Triton. See docs/performance.md."""

import argparse
import json
import os
import queue
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import psutil
import tritonclient.grpc as triton

from benchmarks.contenders import Ours, Worker
from benchmarks.workloads import markdown_table, paired_ratio
from client_examples.demo import running_server
from client_examples.stream_chat import DEFAULT_MODEL, tensor

NEW_TOKENS = 64
STREAM_COUNTS = (1, 16)


def time_through_triton(client: Any, responses: "queue.SimpleQueue[Any]", prompts: list[str]) -> float:
    parameters = json.dumps({"max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True})
    settings = [
        tensor("stream", True),
        tensor("sampling_parameters", parameters),
        tensor("return_num_output_tokens", True),
    ]
    started = time.perf_counter()
    for prompt in prompts:
        client.async_stream_infer("llm", [tensor("text_input", prompt), *settings])
    missing = NEW_TOKENS * len(prompts)
    while missing:
        response = responses.get(timeout=120)
        if isinstance(response, Exception):
            raise response
        missing -= int(response.as_numpy("num_output_tokens")[0])
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()

    engine_core, server_core = sorted(os.sched_getaffinity(0))[:2]
    alone = Worker(partial(Ours, arguments.model, eager=False), threads=1, cores={engine_core})
    os.sched_setaffinity(0, {server_core})
    rows = []
    with running_server(arguments.model) as (server, url), triton.InferenceServerClient(url) as client:
        # The whole backend process, with the thread that sends responses, shares the engine's core.
        (backend,) = (
            each
            for each in psutil.Process(server.pid).children(recursive=True)
            if "stub" in each.cmdline()[0]
        )
        for thread in backend.threads():
            os.sched_setaffinity(thread.id, {engine_core})
        responses: queue.SimpleQueue[Any] = queue.SimpleQueue()
        client.start_stream(lambda result, error: responses.put(error or result))
        timers: dict[str, Callable[[list[str]], float]] = {
            "engine": lambda prompts: sum(alone.call("time", prompts, NEW_TOKENS)),
            "triton": partial(time_through_triton, client, responses),
        }
        for streams in STREAM_COUNTS:
            rates: dict[str, list[float]] = {name: [] for name in timers}
            for number in range(arguments.rounds + 1):
                # Prompts differ from the start, so the server's prefix cache never helps it.
                prompts = [f"{number}.{stream}.{streams} Write a long story." for stream in range(streams)]
                for name in list(timers)[:: 1 if number % 2 else -1]:
                    seconds = timers[name](prompts)
                    if number:
                        rates[name].append(streams * NEW_TOKENS / seconds)
            medians = [f"{statistics.median(each):.1f}" for each in rates.values()]
            rows.append([str(streams), *medians, paired_ratio(rates["triton"], rates["engine"])])
    print(markdown_table(["Streams", "Engine alone, tokens/s", "Through Triton, tokens/s", "Ratio"], rows))


if __name__ == "__main__":
    main()
