"""The perplexity of each format, beside llama.cpp's on the same tokens. See docs/performance.md."""

import argparse
import gzip
import json
import math
import os
import random
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from benchmarks.contenders import Worker
from benchmarks.drivers import LlamaBuild, LlamaCpp, PeerError, gguf_file
from benchmarks.workloads import MODELS, QUANTIZATIONS, Case, Rows, markdown_table

WINDOW_TOKENS = 512
# The standard error of fewer windows is itself too uncertain to stop at.
_FEWEST_WINDOWS = 16
BASELINE = "float32-products"
OUR_COLUMNS = {
    BASELINE: {"allow_bf16_products": "false"},
    "16-bit": QUANTIZATIONS[16],
    "int8": QUANTIZATIONS[8],
    "int4": QUANTIZATIONS[4],
    "int8-kv": {"kv_cache_dtype": "int8"},
}
GGUF_COLUMNS = ["BF16", "F16", "Q8_0", "Q4_0"]
COLUMNS = [*OUR_COLUMNS, *GGUF_COLUMNS]

# The logprob of each of a window's tokens but the first.
Score = Callable[[list[int]], list[float]]


class OurScorer:
    def __init__(self, model: str, settings: dict[str, str]) -> None:
        from npu_runtime import EngineConfig
        from npu_runtime.engine.engine import Engine

        limits = {"max_model_len": WINDOW_TOKENS + 1, "max_num_seqs": 64, "enforce_eager": True}
        self._engine = Engine(EngineConfig.model_validate({"model": model, **limits, **settings}))

    def score(self, window: list[int]) -> list[float]:
        from npu_runtime import SamplingParams

        engine = self._engine
        (request,) = engine.intake.accept(window, SamplingParams(max_tokens=1, prompt_logprobs=0))
        engine.add(request)
        while engine.has_work:
            engine.step()
        if request.error:
            raise request.error
        scores = request.take_output().prompt_logprobs or []
        return [each[token].logprob for each, token in zip(scores, window, strict=True) if each]

    def weight_bytes(self) -> int:
        from benchmarks.model_work import ModelWork

        return ModelWork(self._engine.runner.model).weight_bytes()


@dataclass
class Column:
    """One format's scores. They are saved, so that a later run can compare another format with them."""

    weight_bytes: int
    windows: Rows
    logprobs: list[list[float]]

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, path: Path, windows: Rows) -> "Column":
        column = cls(**json.loads(path.read_text()))
        if column.windows != windows[: len(column.windows)]:
            raise SystemExit(f"{path} has the scores of another text or tokenizer; choose another --output")
        return column

    def differences(self, baseline: "Column") -> list[list[float]]:
        """How far each token's logprob is below the baseline's, in the windows that both have."""
        pairs = zip(baseline.logprobs, self.logprobs, strict=False)
        return [[exact - own for exact, own in zip(*pair, strict=True)] for pair in pairs]


def standard_error(differences: list[list[float]]) -> float:
    """Over the windows, since the tokens of one window are not independent."""
    return statistics.stdev(map(statistics.fmean, differences)) / math.sqrt(len(differences))


def read_windows(path: Path, folder: Path) -> Rows:
    """All windows of the text, with each paragraph's lines joined, in an order that is random but fixed."""
    from tokenizers import Tokenizer

    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    paragraphs = "\n".join(content.decode("utf-8-sig").splitlines()).split("\n\n")
    text = "\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text, add_special_tokens=False).ids
    ends = range(WINDOW_TOKENS, len(tokens) + 1, WINDOW_TOKENS)
    windows = [tokens[end - WINDOW_TOKENS : end] for end in ends]
    if len(windows) < 2:
        raise SystemExit(f"{path} has {len(tokens)} tokens, and two windows need {2 * WINDOW_TOKENS}")
    random.Random(0).shuffle(windows)
    return windows


class Comparison:
    """The columns of one model."""

    def __init__(self, arguments: argparse.Namespace, build: LlamaBuild | None, model: str) -> None:
        from npu_runtime.checkpoint.download import model_folder

        self._arguments = arguments
        self._build = build
        self._model = model
        self._checkpoint = model_folder(model)
        self._windows = read_windows(arguments.text, self._checkpoint)
        self._output: Path = arguments.output / Path(model).name
        self._output.mkdir(parents=True, exist_ok=True)
        self._columns = {
            name: Column.load(self._path(name), self._windows)
            for name in COLUMNS
            if self._path(name).exists()
        }
        self._failures: dict[str, str] = {}

    def run(self, names: list[str]) -> None:
        windows = self._windows[: self._arguments.windows]
        saved = self._columns.get(BASELINE)
        if BASELINE in names or not saved or len(saved.windows) < len(windows):
            self._score(BASELINE, windows)
        for name in names:
            if name == BASELINE:
                continue
            try:
                self._score(name, windows)
            except PeerError as error:
                print(f"{self._model}, {name}: {error}", file=sys.stderr)
                self._failures[name] = error.reason

    def rows(self) -> list[list[str]]:
        baseline = self._columns[BASELINE]
        rows = []
        for name in COLUMNS:
            title = f"{Path(self._model).name}, {name}"
            if name in self._failures:
                rows.append([title, self._failures[name], "", "", ""])
            elif column := self._columns.get(name):
                rows.append([title, *_cells(column, baseline)])
        return rows

    def _score(self, name: str, windows: Rows) -> None:
        """Stops once the change from the baseline is known well enough."""
        with self._scorer(name) as (score, weight_bytes):
            column = Column(weight_bytes, [], [])
            for window in windows:
                column.windows.append(window)
                column.logprobs.append(score(window))
                if name == BASELINE or len(column.windows) < _FEWEST_WINDOWS:
                    continue
                if standard_error(column.differences(self._columns[BASELINE])) < self._arguments.error / 100:
                    break
        self._columns[name] = column
        column.save(self._path(name))
        print(self._model, name, *_cells(column, self._columns[BASELINE]), sep=", ", file=sys.stderr)

    @contextmanager
    def _scorer(self, name: str) -> Iterator[tuple[Score, int]]:
        """Loads a column's model, and also gives the bytes of its weights."""
        threads = self._arguments.threads
        if name in OUR_COLUMNS:
            create = partial(OurScorer, str(self._checkpoint), OUR_COLUMNS[name])
            with closing(Worker(create, threads, os.sched_getaffinity(0))) as worker:
                yield partial(worker.call, "score"), worker.call("weight_bytes")
            return
        assert self._build
        weights = gguf_file(self._arguments.gguf, self._build, self._model, name)
        with closing(LlamaCpp(self._build, weights, threads, [])) as peer:
            peer.reserve(Case("perplexity", 1, WINDOW_TOKENS, 0), WINDOW_TOKENS)
            yield peer.score, peer.weight_bytes()

    def _path(self, name: str) -> Path:
        return self._output / f"{name}.json"


def _cells(column: Column, baseline: Column) -> list[str]:
    differences = column.differences(baseline)
    sizes = [f"{column.weight_bytes / 1e6:.1f}", str(len(differences))]
    if column is baseline:
        return [f"{math.exp(-statistics.fmean(map(statistics.fmean, column.logprobs))):.3f}", "", *sizes]
    change = math.expm1(statistics.fmean(map(statistics.fmean, differences)))
    mean_square = statistics.fmean(each**2 for window in differences for each in window)
    return [f"{change:+.2%} ± {standard_error(differences):.2%}", f"{math.sqrt(mean_square):.3f}", *sizes]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("text", type=Path, help="plain or gzipped")
    add("--models", nargs="+", default=MODELS, help="hub ids or folders")
    add("--columns", nargs="*", choices=COLUMNS, help="those to score anew; the saved ones are shown too")
    add("--windows", type=int, default=96, help="the most that a column scores")
    add("--error", type=float, default=0.09, metavar="PERCENT", help="a column stops at this standard error")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("--llama-cpp", type=Path, metavar="TREE", help="as for benchmarks.peers")
    add("--gguf", type=Path, default=Path(), metavar="FOLDER")
    add("--output", type=Path, default=Path("perplexity"), metavar="FOLDER", help="for each column's scores")
    arguments = parser.parse_args()
    if arguments.windows < 2:
        parser.error("a standard error needs at least 2 windows")
    if arguments.columns is None:
        arguments.columns = [*OUR_COLUMNS, *(["Q8_0", "Q4_0"] if arguments.llama_cpp else [])]
    if not arguments.llama_cpp and set(arguments.columns) & set(GGUF_COLUMNS):
        parser.error("the column of a GGUF format needs --llama-cpp")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        build = LlamaBuild(arguments.llama_cpp, Path(scratch)) if arguments.llama_cpp else None
        for model in arguments.models:
            comparison = Comparison(arguments, build, model)
            comparison.run(arguments.columns)
            rows += comparison.rows()
    print(
        markdown_table(["Model and format", "Perplexity", "RMS change of a logprob", "MB", "Windows"], rows)
    )


if __name__ == "__main__":
    main()
