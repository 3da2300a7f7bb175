"""What the guard costs: 64 streams through a server's public ports, and to its Triton's own sockets."""

import argparse
import asyncio
import json
import multiprocessing
import statistics
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import closing, suppress
from functools import cache, partial
from http.client import HTTPConnection
from itertools import pairwise
from pathlib import Path
from typing import Any

import aiohttp
import grpc
import numpy as np
import psutil
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import serialize_byte_tensor

from benchmarks.workloads import markdown_table, paired_ratio
from client_examples.demo import running_server
from client_examples.stream_chat import DEFAULT_MODEL

PROMPT = "The capital of France is"
# The first is just below the limit for a prompt with its parameters, so it reaches the engine.
GAP_ROUNDS = 5
LARGE_MEGABYTES = (16, 60, 100)

# Runs the streams, and returns how many responses they got.
Round = Callable[[], Awaitable[int]]


def grpc_request(prompt: str, parameters: str) -> Any:
    request = service_pb2.ModelInferRequest(model_name="llm")
    for name, text in (("text_input", prompt), ("sampling_parameters", parameters)):
        request.inputs.add(name=name, datatype="BYTES", shape=[1])
        request.raw_input_contents.append(serialize_byte_tensor(np.array([text], dtype=object)).item())
    request.inputs.add(name="stream", datatype="BOOL", shape=[1])
    request.raw_input_contents.append(b"\x01")
    return request


async def grpc_round(address: str, streams: int, parameters: str) -> int:
    request = grpc_request(PROMPT, parameters)

    async def stream() -> int:
        # Each stream is a client with a connection of its own, which is the costlier case for the guard.
        async with grpc.aio.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
            call = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(iter([request]))
            errors = [response.error_message async for response in call]
        if any(errors):
            raise RuntimeError(max(errors))
        return len(errors)

    return sum(await asyncio.gather(*(stream() for _ in range(streams))))


async def http_round(address: str, streams: int, parameters: str) -> int:
    body = {"text_input": PROMPT, "stream": True, "sampling_parameters": parameters}
    connector: aiohttp.BaseConnector
    if address.startswith("unix:"):
        connector = aiohttp.UnixConnector(address.removeprefix("unix:"), limit=0)
        address = "triton"
    else:
        connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector, raise_for_status=True) as session:

        async def stream() -> int:
            async with session.post(f"http://{address}/v2/models/llm/generate_stream", json=body) as response:
                return sum([line.startswith(b"data:") async for line in response.content])

        return sum(await asyncio.gather(*(stream() for _ in range(streams))))


def cpu_seconds(pid: int) -> float:
    """Of all threads, to the nanosecond."""
    tasks = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(task.read_text().split()[0]) for task in tasks) / 1e9


async def compare(direct: Round, guarded: Round, rounds: int, serve_pid: int) -> list[str]:
    rates: dict[Round, list[float]] = {direct: [], guarded: []}
    microseconds = []
    for run_round in rates:
        await run_round()
    for number in range(rounds):
        for run_round in (direct, guarded) if number % 2 else (guarded, direct):
            cpu_before = cpu_seconds(serve_pid)
            started = time.perf_counter()
            responses = await run_round()
            rates[run_round].append(responses / (time.perf_counter() - started))
            if run_round is guarded:
                microseconds.append((cpu_seconds(serve_pid) - cpu_before) / responses * 1e6)
    medians = [f"{statistics.median(each):.0f}" for each in rates.values()]
    return [*medians, paired_ratio(rates[guarded], rates[direct]), f"{statistics.median(microseconds):.0f}"]


@cache
def large_requests(megabytes: int) -> tuple[bytes, bytes]:
    prompt = "a" * (megabytes * 10**6)
    return json.dumps({"text_input": prompt}).encode(), grpc_request(prompt, "{}").SerializeToString()


def send_over_http(address: str, megabytes: int) -> None:
    body, _ = large_requests(megabytes)
    with closing(HTTPConnection(address)) as connection:
        connection.request("POST", "/v2/models/llm/generate", body)
        connection.getresponse().read()


def send_over_grpc(address: str, megabytes: int) -> None:
    _, message = large_requests(megabytes)
    with grpc.insecure_channel(address) as channel, suppress(grpc.RpcError):
        list(channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")(iter([message])))


def longest_gap(http_address: str, pool: Executor, disturb: Callable[[], None]) -> float:
    """Of one HTTP stream, in milliseconds, while `disturb` runs."""
    parameters = json.dumps({"max_tokens": 4000, "ignore_eos": True})
    body = json.dumps({"text_input": PROMPT, "stream": True, "sampling_parameters": parameters})
    with closing(HTTPConnection(http_address)) as connection:
        connection.request("POST", "/v2/models/llm/generate_stream", body)
        response = connection.getresponse()
        if response.status != 200:
            raise RuntimeError(f"the stream was refused with {response.status}: {response.read()!r}")
        events = (time.perf_counter() for line in response if line.startswith(b"data:"))
        times = [next(events)]
        disturbance = pool.submit(disturb)
        while not disturbance.done():
            times.append(next(events))
        times.append(next(events))
        disturbance.result()
    return max(later - earlier for earlier, later in pairwise(times)) * 1e3


def gap_rows(http_address: str, grpc_address: str) -> list[list[str]]:
    # Copying a large message holds the GIL, so a sender in this process would itself make gaps.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:

        def cell(disturb: Callable[[], None]) -> str:
            pool.submit(disturb).result()
            gaps = [longest_gap(http_address, pool, disturb) for _ in range(GAP_ROUNDS)]
            return f"{statistics.median(gaps):.0f} ({min(gaps):.0f} to {max(gaps):.0f})"

        usual = cell(partial(time.sleep, 1))
        rows = [["Nothing", usual, usual]]
        for megabytes in LARGE_MEGABYTES:
            over_http = cell(partial(send_over_http, http_address, megabytes))
            over_grpc = cell(partial(send_over_grpc, grpc_address, megabytes))
            rows.append([f"{megabytes} MB", over_http, over_grpc])
    return rows


def addresses_of(serve: psutil.Process, public_grpc: str) -> dict[str, tuple[str, str]]:
    """The direct and the guarded address of each service."""
    triton = next(child for child in serve.children() if child.name() == "tritonserver")
    flags = dict(argument.partition("=")[::2] for argument in triton.cmdline())
    ports = {each.laddr.port for each in serve.net_connections() if each.status == psutil.CONN_LISTEN}
    public = {f"127.0.0.1:{port}" for port in ports} - {public_grpc}
    return {
        "gRPC": (f"{flags['--grpc-address']}:{flags['--grpc-port']}", public_grpc),
        "HTTP": (flags["--http-address"], next(filter(serves_inference, public))),
    }


def serves_inference(address: str) -> bool:
    """The port for metrics also answers a readiness probe, so this asks for something else."""
    with closing(HTTPConnection(address)) as connection:
        connection.request("POST", "/v2/repository/index", "{}")
        return connection.getresponse().status == 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()

    parameters = json.dumps({"max_tokens": arguments.tokens, "ignore_eos": True, "temperature": 0})
    run_rounds = {"gRPC": grpc_round, "HTTP": http_round}
    rows = []
    with running_server(arguments.model) as (server, url):
        services = addresses_of(psutil.Process(server.pid), url)
        for service, addresses in services.items():
            direct, guarded = (
                partial(run_rounds[service], address, arguments.streams, parameters) for address in addresses
            )
            rows.append([service, *asyncio.run(compare(direct, guarded, arguments.rounds, server.pid))])
        gaps = gap_rows(services["HTTP"][1], url)
    header = ["Service", "Direct, responses/s", "Guarded, responses/s", "Ratio", "Guard's CPU, µs a response"]
    print(markdown_table(header, rows), end="\n\n")
    print(markdown_table(["Another client sends", "Over HTTP: gap, ms", "Over gRPC: gap, ms"], gaps))


if __name__ == "__main__":
    main()
