"""What the gateway costs, and how long other clients make its streams wait. See docs/performance.md."""

import argparse
import asyncio
import json
import statistics
import time
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from itertools import islice, pairwise
from typing import Any

import aiohttp
import grpc
import numpy as np
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import serialize_byte_tensor

from benchmarks.workloads import markdown_table, paired_ratio
from client_examples.demo import free_ports, running_server
from client_examples.stream_chat import DEFAULT_MODEL
from npu_runtime.bench.workload import random_prompts

PROMPT_WORDS = 8
MEGABYTE = 1 << 20

Json = dict[str, Any]


def sampling(tokens: int) -> Json:
    return {"max_tokens": tokens, "ignore_eos": True, "temperature": 0}


async def over_grpc(channel: Any, prompt: str, tokens: int) -> None:
    request = service_pb2.ModelInferRequest(model_name="llm")
    for name, text in (("text_input", prompt), ("sampling_parameters", json.dumps(sampling(tokens)))):
        request.inputs.add(name=name, datatype="BYTES", shape=[1])
        request.raw_input_contents.append(serialize_byte_tensor(np.array([text], dtype=object)).item())
    request.inputs.add(name="stream", datatype="BOOL", shape=[1])
    request.raw_input_contents.append(b"\x01")
    async for response in service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(
        iter([request])
    ):
        if response.error_message:
            raise RuntimeError(response.error_message)


async def over_gateway(session: aiohttp.ClientSession, prompt: str, tokens: int) -> list[float]:
    """Returns the time of each event."""
    body = {"model": "llm", "prompt": prompt, "stream": True, **sampling(tokens)}
    times = []
    async with session.post("/v1/completions", json=body, raise_for_status=True) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                times.append(time.perf_counter())
                if "choices" not in json.loads(line[len(b"data: ") :]):
                    raise RuntimeError(line)
    return times


async def compare_rates(session: aiohttp.ClientSession, address: str, arguments: argparse.Namespace) -> str:
    prompts = random_prompts(PROMPT_WORDS)
    streams, tokens = arguments.streams, arguments.tokens
    async with grpc.aio.insecure_channel(address) as channel:
        ways: list[Callable[[str, int], Awaitable[Any]]] = [
            partial(over_grpc, channel),
            partial(over_gateway, session),
        ]
        rates: list[list[float]] = [[], []]
        # The first round is a warm-up.
        for number in range(arguments.rounds + 1):
            for place in (0, 1) if number % 2 else (1, 0):
                started = time.perf_counter()
                await asyncio.gather(*(ways[place](prompt, tokens) for prompt in islice(prompts, streams)))
                rates[place].append(streams * tokens / (time.perf_counter() - started))
    direct, gateway = (each[1:] for each in rates)
    medians = [f"{statistics.median(each):.0f}" for each in (direct, gateway)]
    header = ["Streams", "Direct gRPC, tokens/s", "Gateway, tokens/s", "Ratio"]
    return markdown_table(header, [[str(streams), *medians, paired_ratio(gateway, direct)]])


def disturbances() -> dict[str, tuple[str, bytes]]:
    """The route and the body of each."""
    prompts = list(islice(random_prompts(PROMPT_WORDS), 1024))
    message = {"role": "user", "content": "word " * (4 * MEGABYTE)}
    bodies: dict[str, tuple[str, Json]] = {
        "Nothing": ("/tokenize", {"prompt": "a"}),
        "1,024 prompts in one call": ("/v1/completions", {"prompt": prompts, **sampling(8)}),
        "The same with 20 logprobs": ("/v1/completions", {"prompt": prompts, "logprobs": 20, **sampling(8)}),
        "A message of 20 MB": ("/v1/chat/completions", {"messages": [message]}),
        "10 million token ids": ("/v1/completions", {"prompt": [1] * 10_000_000}),
    }
    return {
        name: (route, json.dumps({"model": "llm", **body}).encode()) for name, (route, body) in bodies.items()
    }


async def longest_gap(session: aiohttp.ClientSession, port: int, route: str, body: bytes) -> float:
    """Of one stream, from before the other client's request until after its answer."""

    def disturb() -> None:
        """On a thread, since sending many megabytes would hold up the loop that takes the times."""
        time.sleep(0.5)
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST", route, body)
            connection.getresponse().read()
        time.sleep(1)

    other = asyncio.create_task(asyncio.to_thread(disturb))
    gaps = []
    while not other.done():
        gaps += [later - earlier for earlier, later in pairwise(await over_gateway(session, "The sea", 500))]
    await other
    return max(gaps)


async def compare_gaps(session: aiohttp.ClientSession, port: int, rounds: int) -> str:
    cases = disturbances()
    gaps: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(rounds):
        for name, (route, body) in cases.items():
            gaps[name].append(1000 * await longest_gap(session, port, route, body))
    rows = [
        [name, f"{statistics.median(each):.0f} ({min(each):.0f} to {max(each):.0f})"]
        for name, each in gaps.items()
    ]
    return markdown_table(["The other client sends", "Longest gap, ms"], rows)


async def measure(port: int, address: str, arguments: argparse.Namespace) -> None:
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector) as session:
        if arguments.rounds:
            print(await compare_rates(session, address, arguments), end="\n\n", flush=True)
        if arguments.gap_rounds:
            print(await compare_gaps(session, port, arguments.gap_rounds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `triton-npu serve`.")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--gap-rounds", type=int, default=3)
    arguments, flags = parser.parse_known_args()
    port = free_ports("openai")["openai"]
    with running_server(arguments.model, f"--openai-port={port}", *flags) as (_, address):
        asyncio.run(measure(port, address, arguments))


if __name__ == "__main__":
    main()
