"""vLLM's side of host_time.py, under vLLM's own interpreter: its engine, with stand-ins for the arithmetic.

Arguments: the descriptor for answers, the model, the most sequences, the longest one, and a file of tokens.
"""

import json
import os
import sys
import time
from itertools import count, cycle
from pathlib import Path
from typing import Any

import torch
import vllm  # type: ignore[import-not-found]


class NoModel(torch.nn.Module):
    def __init__(self, hidden: torch.Tensor, logits: torch.Tensor) -> None:
        super().__init__()
        self._hidden, self._logits = hidden, logits

    def forward(self, positions: torch.Tensor, **_: Any) -> torch.Tensor:
        return self._hidden[: len(positions)]

    def compute_logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._logits[: len(hidden)]


class NoSampler:
    def __init__(self, tokens: torch.Tensor) -> None:
        self._steps = cycle(tokens[..., None])

    def __call__(self, logits: torch.Tensor, sampling_metadata: object) -> Any:
        return vllm.v1.outputs.SamplerOutput(next(self._steps)[: len(logits)], None)


class Peer:
    def __init__(self, model: str, sequences: int, longest: int, tokens: torch.Tensor) -> None:
        self._engine = vllm.LLM(
            model,
            dtype="float32",
            enforce_eager=True,
            max_model_len=longest,
            max_num_seqs=sequences,
            max_num_batched_tokens=longest,
            kv_cache_memory_bytes=1 << 28,
        ).llm_engine
        config = self._engine.model_config
        runner = self._engine.model_executor.driver_worker.worker.model_runner
        hidden = torch.zeros(longest, config.get_hidden_size())
        runner.model = NoModel(hidden, torch.empty(sequences, config.get_vocab_size()))
        runner.sampler = NoSampler(tokens)
        self._names = map(str, count())

    def time(self, prompts: list[list[int]], steps: int) -> float:
        """The CPU seconds of a step in which all sequences decode."""
        engine, delta = self._engine, vllm.sampling_params.RequestOutputKind.DELTA
        params = vllm.SamplingParams(max_tokens=None, temperature=0, ignore_eos=True, output_kind=delta)
        names = [next(self._names) for _ in prompts]
        for name, prompt in zip(names, prompts, strict=True):
            engine.add_request(name, {"prompt_token_ids": prompt}, params)
        full_steps = 0
        while full_steps < 4:
            full_steps += len(engine.step()) == len(prompts)
        started = time.thread_time()
        outputs = sum(len(engine.step()) for _ in range(steps))
        seconds = time.thread_time() - started
        if outputs != steps * len(prompts):
            raise RuntimeError("a sequence was left out of a step")
        engine.abort_request(names)
        return seconds / steps


def main() -> None:
    descriptor, model, sequences, longest, tokens = sys.argv[1:]
    answers = os.fdopen(int(descriptor), "w")
    table = torch.tensor(json.loads(Path(tokens).read_text()), dtype=torch.int32)
    peer = Peer(model, int(sequences), int(longest), table)
    for line in sys.stdin:
        answer = vllm.__version__ if line.strip() == "describe" else peer.time(*json.loads(line))
        print(answer, file=answers, flush=True)


if __name__ == "__main__":
    main()
