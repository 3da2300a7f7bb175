"""Texts a second beside sentence-transformers and ONNX Runtime, interleaved. See docs/embeddings.md."""

import argparse
import json
import os
import queue
import random
import re
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tritonclient.grpc as triton

from benchmarks import embedders
from benchmarks.contenders import OURS, Worker
from benchmarks.embedders import CLIENTS, CLIENTS_CASE, LIST_CASE
from benchmarks.limit import describe_hardware
from benchmarks.workloads import markdown_table, paired_ratio
from client_examples.demo import running_server

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ONNX_MODEL = "Xenova/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
# The model's limit. Every contender cuts a longer text.
LONGEST = 256
SENTENCE_TRANSFORMERS = "sentence-transformers"
ONNX_RUNTIME = "ONNX Runtime"
SERVED = f"{OURS} through Triton"

_TUNING_TEXTS = 64
_RANKED_TEXTS = 20
# Idle threads spin for a while before they sleep.
_PAUSE_SECONDS = 0.2


def mixed_texts(count: int) -> list[str]:
    """Stretches of the manual. Their lengths are log-normal, from a few words to 180, with a median of 26."""
    manual = " ".join(page.read_text() for page in sorted(Path(__file__).parents[1].glob("docs/*.md")))
    words = re.findall(r"[A-Za-z]+[.,]?", manual)
    source = random.Random(0)
    lengths = [min(2 + int(source.lognormvariate(3.2, 0.9)), 180) for _ in range(count)]
    return [" ".join(words[source.randrange(len(words) - length) :][:length]) for length in lengths]


def served_seconds(address: str, case: str, texts: list[str]) -> float:
    """One gRPC stream, on which a new request follows each answer, so that each client has one open."""
    answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
    batches = [texts] if case == LIST_CASE else [[text] for text in texts]
    flag = triton.InferInput("return_embedding", [1], "BOOL").set_data_from_numpy(np.array([True]))
    with triton.InferenceServerClient(address) as client:
        client.start_stream(lambda result, error: answers.put(error))
        started = time.perf_counter()
        for number in range(len(batches) + CLIENTS):
            if number >= CLIENTS and (error := answers.get()):
                raise error
            if number < len(batches):
                request = json.dumps(
                    {"input": batches[number], "pooling_params": {"truncate_prompt_tokens": -1}}
                )
                tensor = triton.InferInput("embedding_request", [1], "BYTES")
                client.async_stream_infer(
                    "llm", [tensor.set_data_from_numpy(np.array([request], object)), flag]
                )
        return time.perf_counter() - started


def start_workers(precision: str, threads: int, cleanup: ExitStack) -> dict[str, Worker]:
    """A peer takes part only at a precision that it has."""
    makers: dict[str, Callable[[int], object]] = {OURS: partial(embedders.Ours, MODEL, precision)}
    if precision != "int8":
        makers[SENTENCE_TRANSFORMERS] = partial(embedders.SentenceTransformers, MODEL, precision)
    if precision in embedders.ONNX_FILES:
        makers[ONNX_RUNTIME] = partial(embedders.OnnxRuntime, ONNX_MODEL, precision, LONGEST)
    cores = os.sched_getaffinity(0)
    return {
        name: cleanup.enter_context(closing(Worker(partial(make, threads), threads, cores)))
        for name, make in makers.items()
    }


def report_agreement(workers: dict[str, Worker], texts: list[str]) -> None:
    ours = workers[OURS].call("vectors", LIST_CASE, texts)
    for name in workers.keys() - {OURS}:
        cosines = (ours * workers[name].call("vectors", LIST_CASE, texts)).sum(1)
        print(f"- The least cosine between our vectors and those of {name}: {cosines.min():.6f}")
    if SENTENCE_TRANSFORMERS in workers:
        pair = (workers[OURS], workers[SENTENCE_TRANSFORMERS])
        own, theirs = (each.call("score", RERANKER, texts[0], texts[:_RANKED_TEXTS]) for each in pair)
        order = "the same order" if (own.argsort() == theirs.argsort()).all() else "ANOTHER ORDER"
        print(f"- {RERANKER} gives {order}, and its scores differ by up to {abs(own - theirs).max():.1e}")


def compare(precision: str, arguments: argparse.Namespace) -> list[list[str]]:
    texts = mixed_texts(arguments.texts)
    rows = []
    with ExitStack() as cleanup:
        workers = start_workers(precision, arguments.threads, cleanup)
        for name, worker in workers.items():
            for case in (LIST_CASE, CLIENTS_CASE):
                print(f"- {name}, {precision}, {case}: {worker.call('tune', case, texts[:_TUNING_TEXTS])}")
        report_agreement(workers, texts[:_TUNING_TEXTS])
        timers = {name: partial(worker.call, "seconds") for name, worker in workers.items()}
        if not arguments.without_triton:
            flags = [f"--{key}={value}" for key, value in embedders.our_settings(precision).items()]
            _, address = cleanup.enter_context(running_server(MODEL, "--platform=cpu", *flags))
            timers[SERVED] = partial(served_seconds, address)
            timers[SERVED](CLIENTS_CASE, texts[:_TUNING_TEXTS])
        for case in (LIST_CASE, CLIENTS_CASE):
            rates: dict[str, list[float]] = {name: [] for name in timers}
            for number in range(arguments.rounds):
                for name in sorted(timers, reverse=number % 2 == 1):
                    time.sleep(_PAUSE_SECONDS)
                    rates[name].append(len(texts) / timers[name](case, texts))
            fastest = max(workers.keys() - {OURS}, key=lambda name: statistics.median(rates[name]))
            for name, own in rates.items():
                ratio = paired_ratio(own, rates[fastest]) if name in (OURS, SERVED) else ""
                rows.append([precision, case, name, f"{statistics.median(own):.0f}", ratio])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--precisions", nargs="+", choices=["float32", "bfloat16", "int8"], default=["float32"]
    )
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--without-triton", action="store_true")
    parser.set_defaults(threads=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    print(f"- {describe_hardware(arguments.threads)}")
    rows = [row for precision in arguments.precisions for row in compare(precision, arguments)]
    print(
        markdown_table(
            ["Precision", "Case", "Contender", "Texts/s", "Ratio to the faster peer (range)"], rows
        )
    )


if __name__ == "__main__":
    main()
