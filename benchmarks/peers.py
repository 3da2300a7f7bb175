"""Runs the engine beside llama.cpp, ik_llama.cpp and vLLM, interleaved. See docs/performance.md."""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.contenders import OURS, Contender, Ours, Worker
from benchmarks.drivers import (
    DEFAULT_TIMEOUT_SECONDS,
    LlamaBuild,
    LlamaCpp,
    PeerError,
    Vllm,
    gguf_file,
    gguf_format,
)
from benchmarks.limit import BandwidthProbe, MatmulProbe, describe_hardware
from benchmarks.report import VLLM, Entry, Group, Results, publish
from benchmarks.workloads import CASES, MODELS, QUANTIZATIONS, WARM_UP_STEPS, Case

# Whatever the cases and rounds are, since another length would miss vLLM's compile cache.
_VLLM_LONGEST = 1024
# Idle threads spin for a while before they sleep.
_PAUSE_SECONDS = 0.1
# The fastest on Zen 5.
_LLAMA_CPP_OPTIONS = ["no-mmap", "huge-pages", "f16-single", "f16-long"]
_IK_LLAMA_CPP_OPTIONS = ["rtr", "muge", "huge-pages"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", default=MODELS, help="hub ids or folders")
    add("--bits", type=int, nargs="+", choices=QUANTIZATIONS, default=list(QUANTIZATIONS))
    add("--cases", nargs="+", choices=CASES, default=["single", "batch", "prefill"])
    add("--rounds", type=int, default=5)
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("--llama-cpp", type=Path, metavar="TREE", help="its sources, with a native build under build/")
    add("--llama-cpp-options", nargs="*", default=_LLAMA_CPP_OPTIONS, metavar="OPTION")
    add("--ik-llama-cpp", type=Path, metavar="TREE")
    add("--ik-llama-cpp-options", nargs="*", default=_IK_LLAMA_CPP_OPTIONS, metavar="OPTION")
    add("--gguf", type=Path, default=Path(), metavar="FOLDER", help="has each PEER/MODEL-FORMAT.gguf")
    add("--vllm-python", type=Path, metavar="INTERPRETER")
    add("--vllm-dtype", default="bfloat16")
    add("--timeout", type=float, default=DEFAULT_TIMEOUT_SECONDS, help="seconds for one answer of a peer")
    add("--output", type=Path, default=Path("peers"), metavar="FOLDER", help="for peers.json, .md and .svg")
    return parser.parse_args()


class Setup(NamedTuple):
    """How to start a contender."""

    launch: Callable[[], Contender]
    files: list[Path]  # of its weights


class Entrant:
    """A contender and its results. If a peer fails, it leaves that case and starts anew for the next."""

    def __init__(self, title: str, setups: dict[Case, Setup], vocab_size: int) -> None:
        self.entry = Entry()
        self.contender: Contender | None = None
        self._title = title
        self._setups = setups
        self._vocab_size = vocab_size
        self._loaded_files: list[Path] | None = None
        self._start_failure = ""

    def start(self, case: Case) -> None:
        """Loads the case's weights, unless it has them or has already failed to load them."""
        setup = self._setups[case]
        if setup.files == self._loaded_files and (self.contender or self._start_failure):
            return
        self.close()
        self._loaded_files = setup.files
        self._start_failure = ""
        _read_into_page_cache(setup.files)
        single = CASES["single"]
        started = time.perf_counter()
        try:
            self.contender = setup.launch()
            self.contender.reserve(single, single.longest(1))
            self.contender.prefill(single.tokens(single.prompt_tokens, self._vocab_size, "start"))
            seconds = time.perf_counter() - started
            self.entry.description = self.contender.describe()
        except PeerError as error:
            self._start_failure = f"did not start: {error.reason}"
            self._give_up(error)
        else:
            self.entry.start_seconds = self.entry.start_seconds or seconds
            _note(f"{self._title}: started in {seconds:.1f} s")

    def warm_up(self, case: Case, rounds: int) -> None:
        """The rounds of a decode case go on from these prompts."""
        self.start(case)
        if not self.contender:
            self.entry.failures[case.name] = self._start_failure
            return
        with self._noting_failure(case):
            self.contender.reserve(case, case.longest(rounds))
            self.contender.prefill(case.tokens(case.prompt_tokens, self._vocab_size, "warm-up prompts"))
            if case.decode_steps:
                self.contender.decode(case.tokens(WARM_UP_STEPS, self._vocab_size, "warm-up steps"))

    def run_round(self, case: Case, number: int) -> None:
        if not self.contender:
            return
        time.sleep(_PAUSE_SECONDS)
        length = case.decode_steps or case.prompt_tokens
        rows = case.tokens(length, self._vocab_size, f"round {number}")
        with self._noting_failure(case):
            seconds = self.contender.decode(rows) if case.decode_steps else self.contender.prefill(rows)
            rate = case.streams * length / seconds
            self.entry.rates.setdefault(case.name, []).append(rate)
            self.entry.peak_bytes = max(self.entry.peak_bytes, self.contender.peak_bytes())
            _note(f"{self._title}, {case.name}, round {number + 1}: {rate:.1f} tokens/s")

    def close(self) -> None:
        if self.contender:
            self.contender.close()
            self.contender = None

    @contextmanager
    def _noting_failure(self, case: Case) -> Iterator[None]:
        try:
            yield
        except PeerError as error:
            self.entry.failures[case.name] = error.reason
            self.entry.rates.pop(case.name, None)
            self._give_up(error)

    def _give_up(self, error: PeerError) -> None:
        _note(f"{self._title}: {error}")
        self.close()


class Bench:
    def __init__(self, arguments: argparse.Namespace, scratch: Path, matmul_probe: Worker) -> None:
        self._arguments = arguments
        self._bandwidth_probe = BandwidthProbe(scratch, arguments.threads)
        self._matmul_probe = matmul_probe
        trees = [
            (arguments.llama_cpp, arguments.llama_cpp_options),
            (arguments.ik_llama_cpp, arguments.ik_llama_cpp_options),
        ]
        self._builds = [(LlamaBuild(tree, scratch), options) for tree, options in trees if tree]
        self.results = Results(hardware=describe_hardware(arguments.threads), groups=[])

    def measure(self, model: str, bits: int) -> None:
        """One model at one precision, with all its contenders loaded at once."""
        from npu_runtime.checkpoint.architecture import Architecture
        from npu_runtime.checkpoint.download import model_folder

        folder = model_folder(model)
        vocab_size = Architecture(folder).spec.vocab_size
        group = Group(Path(model).name, bits)
        with ExitStack() as stack:
            entrants = {}
            for name, setups in self._contenders(model, folder, bits):
                entrant = Entrant(f"{group.title}, {name}", setups, vocab_size)
                entrants[name] = stack.enter_context(closing(entrant))
                group.entries[name] = entrant.entry
                entrant.start(CASES[self._arguments.cases[0]])
            ours = entrants[OURS].contender
            assert isinstance(ours, Worker)
            facts = ours.call("model_facts", CASES["prefill"].prompt_tokens)
            group.token_bytes = facts.token_bytes
            group.prefill_operations = facts.prefill_operations
            self.results.groups.append(group)
            for key in self._arguments.cases:
                self._run_case(CASES[key], entrants, group)
                self.results.save(self._arguments.output)

    def _contenders(self, model: str, folder: Path, bits: int) -> Iterator[tuple[str, dict[Case, Setup]]]:
        """Each contender's name, with its setup for each case."""
        arguments = self._arguments
        threads = arguments.threads
        timeout = arguments.timeout
        checkpoint = list(folder.glob("*.safetensors"))
        engine = partial(Ours, str(folder), platform="cpu", **QUANTIZATIONS[bits])
        ours = partial(Worker, engine, threads, os.sched_getaffinity(0))
        yield OURS, dict.fromkeys(CASES.values(), Setup(ours, checkpoint))
        for build, options in self._builds:
            setups = {}
            for key, case in CASES.items():
                path = gguf_file(arguments.gguf, build, model, gguf_format(bits, options, key))
                setups[case] = Setup(partial(LlamaCpp, build, path, threads, options, timeout), [path])
            yield build.name, setups
        # On a CPU, vLLM does not quantise at load.
        if arguments.vllm_python and bits == 16:
            dtype = arguments.vllm_dtype
            vllm = partial(Vllm, arguments.vllm_python, folder, dtype, threads, _VLLM_LONGEST, timeout)
            yield VLLM, dict.fromkeys(CASES.values(), Setup(vllm, checkpoint))

    def _run_case(self, case: Case, entrants: dict[str, Entrant], group: Group) -> None:
        rounds = self._arguments.rounds
        fits_vllm = case.longest(rounds) <= _VLLM_LONGEST
        order = [entrant for name, entrant in entrants.items() if name != VLLM or fits_vllm]
        for entrant in order:
            entrant.warm_up(case, rounds)
        for number in range(rounds):
            for entrant in order:
                # The machine's speed drifts, so its limit is measured just before our turn.
                if entrant is entrants[OURS]:
                    self._measure_limit(case, group)
                entrant.run_round(case, number)
            # The order flips each round, so that drift favours nobody.
            order.reverse()

    def _measure_limit(self, case: Case, group: Group) -> None:
        time.sleep(_PAUSE_SECONDS)
        if case == CASES["single"]:
            group.bandwidths.append(self._bandwidth_probe.bytes_per_second())
        elif case == CASES["prefill"]:
            group.matmul_rates.append(self._matmul_probe.call("operations_per_second", group.bits))


def _read_into_page_cache(files: Iterable[Path]) -> None:
    """Otherwise the first to start would pay for the disk."""
    for path in filter(Path.exists, files):
        with path.open("rb") as file:
            while file.read(1 << 20):
                pass


def _note(text: str) -> None:
    print(time.strftime("%X"), text, file=sys.stderr)


def main() -> None:
    arguments = parse_arguments()
    arguments.output.mkdir(parents=True, exist_ok=True)
    matmul_probe = Worker(MatmulProbe, arguments.threads, os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as scratch, closing(matmul_probe):
        bench = Bench(arguments, Path(scratch), matmul_probe)
        for model in arguments.models:
            for bits in arguments.bits:
                bench.measure(model, bits)
    publish(bench.results, arguments.output)


if __name__ == "__main__":
    main()
