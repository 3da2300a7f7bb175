"""`triton-npu bench`: loads a running server with perf_analyzer."""

import argparse
import importlib.util
import logging
from itertools import cycle
from typing import Any

from rich.console import Console

from npu_runtime.cli.arguments import positive_count, positive_counts, read_prompts, user_path
from npu_runtime.errors import ConfigError
from npu_runtime.triton.repository import MODEL_NAME

logger = logging.getLogger(__name__)


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "bench",
        help="measure a running server with perf_analyzer",
        description="Measures latency and throughput of a running server at several concurrencies.",
        allow_abbrev=False,
    )
    default = "default: %(default)s"
    parser.add_argument("--url", default="127.0.0.1:8001", help=f"Triton's gRPC address; {default}")
    parser.add_argument("--model", default=MODEL_NAME, help=f"an engine or an ensemble; {default}")
    parser.add_argument("--concurrency", type=positive_counts, default="1,4,16", metavar="N,N", help=default)
    parser.add_argument(
        "--rounds", type=positive_count, default=4, help=f"requests of each client; {default}"
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--input-words", type=positive_count, default=128, metavar="N", help=default)
    source.add_argument(
        "--prompts", type=user_path, metavar="FILE", help="one on each line, in place of random words"
    )
    parser.add_argument("--output-tokens", type=positive_count, default=128, metavar="N", help=default)
    parser.add_argument("--out", type=user_path, default="triton-npu-bench", metavar="DIR", help=default)
    parser.add_argument(
        "--perf-analyzer", type=user_path, metavar="FILE", help="default: the one on the PATH"
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    if not all(map(importlib.util.find_spec, ("matplotlib", "tritonclient"))):
        raise ConfigError("`bench` needs this project's extra: pip install '.[bench]'")
    from npu_runtime.bench import report, workload
    from npu_runtime.bench.analyzer import PerfAnalyzer
    from npu_runtime.bench.sweep import Sweep

    analyzer, folder = PerfAnalyzer(arguments.perf_analyzer), arguments.out
    given = arguments.prompts
    prompts = cycle(read_prompts(given)) if given else workload.random_prompts(arguments.input_words)
    make_inputs = workload.input_maker(arguments.url, arguments.model)
    sweep = Sweep(analyzer, arguments.url, arguments.model, make_inputs, prompts, arguments.output_tokens)
    settings = {
        "model": arguments.model,
        "prompts": str(given or f"{arguments.input_words} random words"),
        "output_tokens": arguments.output_tokens,
    }
    levels = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        sweep.warm_up()
        for concurrency in arguments.concurrency:
            logger.info("measuring at a concurrency of %d", concurrency)
            levels.append(sweep.measure(concurrency, concurrency * arguments.rounds))
            report.save(folder, settings, levels)
    except OSError as cause:
        raise ConfigError(f"cannot use {cause.filename}: {cause.strerror}") from None
    Console().print(report.table_of(levels))
    print(f"Saved results.json and latency.png in {folder}")
