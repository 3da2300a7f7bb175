"""The engines that are compared. Each has a process of its own, so its threads and memory are its alone."""

import ctypes
import json
import multiprocessing
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Protocol

from benchmarks.workloads import Case

_GGML_FEATURES = ("sse3", "avx", "avx2", "fma", "f16c", "avx512", "neon", "dotprod", "llamafile")


class Contender(Protocol):
    def rate(self, case: Case, seed: int) -> float: ...

    def peak_bytes(self) -> int: ...

    def describe(self) -> str: ...


class InProcess:
    def peak_bytes(self) -> int:
        # ru_maxrss would start from the size of the parent process.
        status = Path("/proc/self/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024


class Ours(InProcess):
    """Whole engine steps: scheduling, the model, greedy sampling and detokenizing."""

    def __init__(self, model: str, eager: bool) -> None:
        from npu_runtime import EngineConfig
        from npu_runtime.engine.engine import Engine

        self._engine = Engine(EngineConfig(model=model, enforce_eager=eager, enable_prefix_caching=False))

    def rate(self, case: Case, seed: int) -> float:
        tokens = case.tokens(self._engine.runner.limits.vocab_size, seed)
        prompts = [stream[: case.prompt_tokens] for stream in tokens]
        return case.rate(*self.time(prompts, case.decode_steps + 1, tokens))

    def time(self, prompts: list[Any], max_tokens: int, fed: Sequence[list[int]] = ()) -> tuple[float, float]:
        """The seconds until every prompt has its first token, and from then to the end.

        `fed` holds whole sequences, whose tokens take the place of the sampled ones.
        """
        from npu_runtime import SamplingParams

        engine = self._engine
        params = SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True)
        started = time.perf_counter()
        requests = [engine.intake.accept(prompt, params)[0] for prompt in prompts]
        for request in requests:
            engine.add(request)
        while engine.has_work and not requests[-1].has_output:
            engine.step()
        prefilled = time.perf_counter()
        while engine.has_work:
            for request, tokens in zip(requests, fed, strict=False):
                own = request.sequence.token_ids
                own[-1] = tokens[min(len(own), len(tokens)) - 1]
            engine.step()
        ended = time.perf_counter()
        if any(request.sequence.num_generated != max_tokens for request in requests):
            raise RuntimeError("a request ended early")
        return prefilled - started, ended - prefilled

    def describe(self) -> str:
        return f"{self._engine.runner.platform.describe()}, {self._engine.runner.platform.ops.dtype}"


class Transformers(InProcess):
    """A bare greedy loop over the model and its cache, which is a little faster than `generate`."""

    def __init__(self, model: str, dtype: str) -> None:
        from transformers import AutoModelForCausalLM

        self._model = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)

    def rate(self, case: Case, seed: int) -> float:
        import torch

        with torch.inference_mode():
            tokens = torch.tensor(case.tokens(self._model.config.vocab_size, seed))
            started = time.perf_counter()
            output = self._model(tokens[:, : case.prompt_tokens], logits_to_keep=1)
            prefilled = time.perf_counter()
            for fed in tokens.T[case.prompt_tokens :]:
                output.logits.argmax(-1)
                output = self._model(fed[:, None], past_key_values=output.past_key_values)
            return case.rate(prefilled - started, time.perf_counter() - prefilled)

    def describe(self) -> str:
        import torch
        import transformers

        versions = f"transformers {transformers.__version__}, torch {torch.__version__}"
        return f"{versions}, {torch.get_num_threads()} threads"


_resident: Any = None


def _settle(create: Callable[[], object], threads: int, cores: set[int]) -> None:
    global _resident
    os.environ["OMP_NUM_THREADS"] = str(threads)
    os.sched_setaffinity(0, cores)
    _resident = create()


def _call(method: str, arguments: tuple[Any, ...]) -> Any:
    return getattr(_resident, method)(*arguments)


class Worker:
    """A Python contender in a fresh process."""

    def __init__(self, create: Callable[[], object], threads: int, cores: set[int]) -> None:
        context = multiprocessing.get_context("spawn")
        self._process = ProcessPoolExecutor(1, context, _settle, (create, threads, cores))

    def call(self, method: str, *arguments: Any) -> Any:
        return self._process.submit(_call, method, arguments).result()

    def rate(self, case: Case, seed: int) -> float:
        return float(self.call("rate", case, seed))

    def peak_bytes(self) -> int:
        return int(self.call("peak_bytes"))

    def describe(self) -> str:
        return str(self.call("describe"))


class LlamaCpp:
    """`llama-batched-bench`, which draws its own random tokens, warms up, and does no sampling."""

    def __init__(self, binary: Path, weights: Path, flash_attention: str, threads: int) -> None:
        self._command = [str(binary), "-m", str(weights), "-c", "2048", "-fa", flash_attention]
        self._command += ["-t", str(threads), "-tb", str(threads), "--output-format", "jsonl"]
        self._peak_bytes = 0
        self._binary = binary

    def rate(self, case: Case, seed: int) -> float:
        sizes = [
            "-npl",
            str(case.streams),
            "-npp",
            str(case.prompt_tokens),
            "-ntg",
            str(case.decode_steps or 1),
        ]
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            process = subprocess.Popen([*self._command, *sizes], stdout=log, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
            log.seek(0)
            output = log.read()
        result = re.search(r'\{"n_kv_max".*\}', output)
        if status or not result:
            raise RuntimeError(f"llama-batched-bench failed:\n{output[-2000:]}")
        self._peak_bytes = max(self._peak_bytes, usage.ru_maxrss * 1024)
        times = json.loads(result[0])
        return case.rate(times["t_pp"], times["t_tg"])

    def peak_bytes(self) -> int:
        return self._peak_bytes

    def describe(self) -> str:
        """Asks the build for its instruction sets. Some distributed builds have none past SSE3."""
        try:
            ggml = ctypes.CDLL(str(self._binary.resolve().with_name("libggml-cpu.so")))
        except OSError:
            return "instruction sets unknown, since libggml-cpu.so is not beside the binary"
        return "built with " + ", ".join(
            name for name in _GGML_FEATURES if getattr(ggml, f"ggml_cpu_has_{name}")()
        )
