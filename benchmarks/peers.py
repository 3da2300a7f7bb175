"""Runs the engine beside llama.cpp, ik_llama.cpp and vLLM, interleaved. See docs/performance.md."""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from benchmarks.contenders import OURS, OURS_ROUNDING, Contender, Ours, Worker
from benchmarks.drivers import LlamaBuild, LlamaCpp, Vllm, gguf_file
from benchmarks.limit import BandwidthProbe, ModelSize, describe_hardware
from benchmarks.report import VLLM, Entry, Group, Results, publish
from benchmarks.workloads import BF16_PRODUCTS, CASES, MODELS, QUANTIZATIONS, WARM_UP_STEPS, Case

# Whatever the cases and rounds are, since another length would miss vLLM's compile cache.
_VLLM_LONGEST = 1024
# Idle threads spin for a while before they sleep.
_PAUSE_SECONDS = 0.1


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", default=MODELS)
    add("--bits", type=int, nargs="+", choices=QUANTIZATIONS, default=list(QUANTIZATIONS))
    add("--cases", nargs="+", choices=CASES, default=list(CASES))
    add("--rounds", type=int, default=5)
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("--bf16-products", action="store_true", help="also our 16-bit weights with allow_bf16_products")
    add("--llama-cpp", type=Path, metavar="TREE", help="its sources, with a native build under build/")
    add("--llama-cpp-options", nargs="*", default=["no-mmap", "huge-pages"], metavar="OPTION")
    add("--ik-llama-cpp", type=Path, metavar="TREE")
    add("--ik-llama-cpp-options", nargs="*", default=["rtr", "muge", "huge-pages"], metavar="OPTION")
    add("--gguf", type=Path, default=Path(), metavar="FOLDER", help="has MODEL-F16.gguf and MODEL-Q8_0.gguf")
    add("--vllm-python", type=Path, metavar="INTERPRETER")
    add("--vllm-dtype", default="float32")
    add("--output", type=Path, default=Path("peers"), metavar="FOLDER", help="for peers.json, .md and .svg")
    return parser.parse_args()


class Bench:
    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self._arguments = arguments
        self._probe = BandwidthProbe(scratch, arguments.threads)
        trees = [
            (arguments.llama_cpp, arguments.llama_cpp_options),
            (arguments.ik_llama_cpp, arguments.ik_llama_cpp_options),
        ]
        self._builds = [(LlamaBuild(tree, scratch), options) for tree, options in trees if tree]
        self.results = Results(hardware=describe_hardware(arguments.threads), groups=[])

    def measure(self, model: str, bits: int) -> None:
        """One model at one precision, with all its contenders loaded at once."""
        from npu_runtime.checkpoint.download import model_folder

        folder = model_folder(model)
        size = ModelSize.of(folder)
        group = Group(
            model=Path(model).name,
            bits=bits,
            weight_bytes=size.weights * bits // 8,
            step_bytes=size.weights_per_step * bits // 8,
        )
        self.results.groups.append(group)
        with ExitStack() as stack:
            contenders = {}
            for name, (launch, files) in self._launchers(model, folder, bits).items():
                _read_into_page_cache(files)
                started = time.perf_counter()
                contenders[name] = contender = stack.enter_context(closing(launch()))
                contender.reserve(CASES["single"], CASES["single"].longest(1))
                contender.prefill(CASES["single"].tokens(16, size.vocab_size, "start"))
                seconds = time.perf_counter() - started
                group.entries[name] = Entry(description=contender.describe(), start_seconds=seconds)
                _note(f"{group.title}, {name}: started in {seconds:.1f} s")
            ours = contenders[OURS]
            assert isinstance(ours, Worker)
            for case in (CASES[key] for key in self._arguments.cases):
                tokens = case.streams * case.longest(self._arguments.rounds)
                group.cache_bytes = max(group.cache_bytes, tokens * ours.call("cache_bytes_per_token"))
                entrants = {name: each for name, each in contenders.items() if _enters(name, case)}
                self._run_case(case, entrants, group, size.vocab_size)

    def _launchers(
        self, model: str, folder: Path, bits: int
    ) -> dict[str, tuple[Callable[[], Contender], list[Path]]]:
        """How to start each contender, and the files of its weights."""
        arguments, threads = self._arguments, self._arguments.threads
        checkpoint = list(folder.glob("model*.safetensors"))
        ours = partial(Ours, str(folder), platform="cpu", **QUANTIZATIONS[bits])
        launchers: dict[str, tuple[Callable[[], Contender], list[Path]]] = {
            OURS: (partial(Worker, ours, threads, os.sched_getaffinity(0)), checkpoint)
        }
        if arguments.bf16_products and bits == 16:
            rounding = partial(ours, **BF16_PRODUCTS)
            launchers[OURS_ROUNDING] = partial(Worker, rounding, threads, os.sched_getaffinity(0)), checkpoint
        for build, options in self._builds:
            weights = gguf_file(arguments.gguf, model, bits)
            launchers[build.name] = partial(LlamaCpp, build, weights, threads, options), [weights]
        # On a CPU, vLLM does not quantise at load.
        if arguments.vllm_python and bits == 16:
            vllm = partial(Vllm, arguments.vllm_python, folder, arguments.vllm_dtype, threads, _VLLM_LONGEST)
            launchers[VLLM] = vllm, checkpoint
        return launchers

    def _run_case(self, case: Case, contenders: dict[str, Contender], group: Group, vocab_size: int) -> None:
        rounds = self._arguments.rounds
        for contender in contenders.values():
            contender.reserve(case, case.longest(rounds))
            contender.prefill(case.tokens(case.prompt_tokens, vocab_size, "warm-up prompts"))
            if case.decode_steps:
                contender.decode(case.tokens(WARM_UP_STEPS, vocab_size, "warm-up steps"))
        for number in range(rounds):
            if case == CASES["single"]:
                group.bandwidths.append(self._probe.bytes_per_second())
            # The order flips each round, so that drift favours nobody.
            for name in list(contenders)[:: -1 if number % 2 else 1]:
                time.sleep(_PAUSE_SECONDS)
                entry, rate = group.entries[name], _rate(contenders[name], case, vocab_size, number)
                entry.rates.setdefault(case.name, []).append(rate)
                entry.peak_bytes = contenders[name].peak_bytes()
                _note(f"{group.title}, {case.name}, round {number + 1}, {name}: {rate:.1f} tokens/s")
            self.results.save(self._arguments.output)


def _enters(name: str, case: Case) -> bool:
    return name != VLLM or case.prompt_tokens < _VLLM_LONGEST


def _rate(contender: Contender, case: Case, vocab_size: int, number: int) -> float:
    if not case.continues:
        seconds = contender.prefill(case.tokens(case.prompt_tokens, vocab_size, f"prompts {number}"))
        if not case.decode_steps:
            return case.streams * case.prompt_tokens / seconds
    seconds = contender.decode(case.tokens(case.decode_steps, vocab_size, f"steps {number}"))
    return case.streams * case.decode_steps / seconds


def _read_into_page_cache(files: Iterable[Path]) -> None:
    """Otherwise the first to start would pay for the disk."""
    for path in files:
        with path.open("rb") as file:
            while file.read(1 << 20):
                pass


def _note(text: str) -> None:
    print(time.strftime("%X"), text, file=sys.stderr)


def main() -> None:
    arguments = parse_arguments()
    arguments.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(arguments, Path(scratch))
        for model in arguments.models:
            for bits in arguments.bits:
                bench.measure(model, bits)
    publish(bench.results, arguments.output)


if __name__ == "__main__":
    main()
