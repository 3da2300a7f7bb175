"""Perplexity at 16 bits and in int8, beside llama.cpp's on the same tokens. See docs/performance.md."""

import argparse
import gzip
import math
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from benchmarks.contenders import OURS, Worker
from benchmarks.drivers import GGUF_FORMATS, LlamaBuild, LlamaCpp, gguf_file
from benchmarks.workloads import BF16_PRODUCTS, MODELS, QUANTIZATIONS, Case, Rows, markdown_table

WINDOW_TOKENS = 512
# As in llama-perplexity, the first half of a window is only context.
FIRST_SCORED = WINDOW_TOKENS // 2

# The summed negative log-likelihood of a window's tokens from a position on.
Surprise = Callable[[list[int], int], float]


class Scorer:
    def __init__(self, model: str, **settings: str) -> None:
        from npu_runtime import EngineConfig
        from npu_runtime.engine.engine import Engine

        limits = {"max_model_len": WINDOW_TOKENS + 1, "max_num_seqs": 1, "enforce_eager": True}
        self._runner = Engine(EngineConfig.model_validate({"model": model, **limits, **settings})).runner

    def surprise(self, window: list[int], first: int) -> float:
        import torch

        from npu_runtime import SamplingParams
        from npu_runtime.runner.batch import Chunk, Sequence
        from npu_runtime.step import Purpose

        runner, limits = self._runner, self._runner.limits
        blocks = [limits.padding_blocks + block for block in range(limits.blocks_for(len(window)))]
        sequence = Sequence(window, len(window), SamplingParams(), 0, frozenset(), seat=0)
        sequence.block_tables = [blocks]
        sequence.state_slots = tuple(runner.caches.layout.slots_of(0))
        with runner.platform.activate():
            step = runner.describe([Chunk(sequence, 0, len(window))], Purpose.SERVE)
            runner.platform.ops.begin_step()
            hidden = runner.model.forward(step.token_ids, step, runner.caches.layers).hidden
            logits = runner.model.logits(hidden[first - 1 : -1]).float().cpu()
        return float(torch.nn.functional.cross_entropy(logits, torch.tensor(window[first:]), reduction="sum"))


def read_windows(path: Path, folder: Path, count: int) -> Rows:
    """From the middles of equal parts of the text, after joining each paragraph's lines."""
    from tokenizers import Tokenizer

    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    text = "\n".join(" ".join(paragraph.split()) for paragraph in content.decode().split("\n\n"))
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text, add_special_tokens=False).ids
    part = len(tokens) // count
    if part < WINDOW_TOKENS:
        raise SystemExit(f"{path} has only {len(tokens) // WINDOW_TOKENS} windows of {WINDOW_TOKENS} tokens")
    starts = (number * part + (part - WINDOW_TOKENS) // 2 for number in range(count))
    return [tokens[start : start + WINDOW_TOKENS] for start in starts]


def scorers(
    arguments: argparse.Namespace, build: LlamaBuild | None, model: str, folder: Path
) -> Iterator[tuple[str, Surprise]]:
    """Loaded one at a time."""
    for name, settings in {"16-bit": {}, "bf16 products": BF16_PRODUCTS, "int8": QUANTIZATIONS[8]}.items():
        create = partial(Scorer, str(folder), **settings)
        with closing(Worker(create, arguments.threads, os.sched_getaffinity(0))) as worker:
            yield f"{OURS}, {name}", partial(worker.call, "surprise")
    for bits, name in GGUF_FORMATS.items():
        if build:
            with closing(
                LlamaCpp(build, gguf_file(arguments.gguf, model, bits), arguments.threads, [])
            ) as peer:
                peer.reserve(Case("perplexity", 1, WINDOW_TOKENS, 0), WINDOW_TOKENS)
                yield f"{build.name}, {name}", peer.surprise


def beside(exact: list[float], rounded: list[float]) -> str:
    """A perplexity and its change, with its standard error over the paired windows."""
    changes = [b - a for a, b in zip(exact, rounded, strict=True)]
    change, error = math.expm1(statistics.mean(changes)), statistics.stdev(changes) / math.sqrt(len(changes))
    return f"{math.exp(statistics.mean(rounded)):.3f} ({change:+.2%} ± {error:.2%})"


def main() -> None:
    from npu_runtime.checkpoint.download import model_folder

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="plain or gzipped")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--llama-cpp", type=Path, metavar="TREE", help="as for benchmarks.peers")
    parser.add_argument("--gguf", type=Path, default=Path(), metavar="FOLDER")
    arguments = parser.parse_args()
    if arguments.windows < 2:
        parser.error("a standard error needs at least 2 windows")

    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        build = LlamaBuild(arguments.llama_cpp, Path(scratch)) if arguments.llama_cpp else None
        for model in arguments.models:
            folder = model_folder(model)
            windows, losses = read_windows(arguments.text, folder, arguments.windows), {}
            for name, surprise in scorers(arguments, build, model, folder):
                losses[name] = [surprise(each, FIRST_SCORED) / len(each[FIRST_SCORED:]) for each in windows]
                print(f"{model}, {name}: {math.exp(statistics.mean(losses[name])):.3f}", file=sys.stderr)
            exact, *others = losses.values()
            first = f"{math.exp(statistics.mean(exact)):.3f}"
            rows.append([Path(model).name, first, *(beside(exact, each) for each in others)])
    print(markdown_table(["Perplexity", *losses], rows))


if __name__ == "__main__":
    main()
