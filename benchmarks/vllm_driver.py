"""Answers the commands of `Driver` in drivers.py with vLLM. It runs under vLLM's own interpreter.

Arguments: the descriptor for answers, the model, its dtype, and the longest sequence.
"""

import os
import sys
import time
from itertools import count
from pathlib import Path

import torch
import vllm  # type: ignore[import-not-found]
from torch._inductor.runtime.cache_dir_utils import cache_dir


class Peer:
    def __init__(self, model: str, dtype: str, longest: int) -> None:
        self._dtype, self._longest, self._started = dtype, longest, time.time()
        self._engine = vllm.LLM(
            model,
            dtype=dtype,
            max_model_len=longest,
            max_num_seqs=16,
            max_num_batched_tokens=longest,
            enable_prefix_caching=False,
            kv_cache_memory_bytes=1 << 29,
        ).llm_engine
        self._numbers = count()
        self._running: list[str] = []

    def prefill(self, prompts: list[list[int]]) -> float:
        self._engine.abort_request(self._running)
        self._running = [str(next(self._numbers)) for _ in prompts]
        params = vllm.SamplingParams(
            max_tokens=self._longest - len(prompts[0]),
            temperature=0,
            ignore_eos=True,
            output_kind=vllm.sampling_params.RequestOutputKind.DELTA,
        )
        started = time.perf_counter()
        for name, prompt in zip(self._running, prompts, strict=True):
            self._engine.add_request(name, {"prompt_token_ids": prompt}, params)
        self._generate(len(prompts))
        return time.perf_counter() - started

    def decode(self, fed: list[list[int]]) -> float:
        """vLLM cannot be fed, so it goes on from its own greedy tokens."""
        started = time.perf_counter()
        self._generate(sum(map(len, fed)))
        return time.perf_counter() - started

    def describe(self) -> str:
        kernels = Path(cache_dir()).rglob("*.so")
        cache = "cold" if any(path.stat().st_mtime > self._started for path in kernels) else "warm"
        return (
            f"{vllm.__version__}, torch {torch.__version__}, {torch.backends.cpu.get_cpu_capability()}, "
            f"{torch.get_num_threads()} threads, {self._dtype}, compiled with a {cache} cache"
        )

    def _generate(self, tokens: int) -> None:
        while tokens > 0:
            if not self._engine.has_unfinished_requests():
                raise RuntimeError("a request ended early")
            tokens -= sum(len(output.outputs[0].token_ids) for output in self._engine.step())


def main() -> None:
    descriptor, model, dtype, longest = sys.argv[1:]
    answers = os.fdopen(int(descriptor), "w")
    peer = Peer(model, dtype, int(longest))
    for command, *words in map(str.split, sys.stdin):
        if command == "describe":
            print(peer.describe(), file=answers, flush=True)
            continue
        _, length, *tokens = map(int, words)
        rows = [tokens[at : at + length] for at in range(0, len(tokens), length)]
        print(getattr(peer, command)(rows), file=answers, flush=True)


if __name__ == "__main__":
    main()
