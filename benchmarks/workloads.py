"""What is measured, and how paired rounds become a ratio."""

import random
import statistics
from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    name: str
    streams: int
    prompt_tokens: int
    decode_steps: int  # 0 times the prefill instead

    def tokens(self, vocab_size: int, seed: int) -> list[list[int]]:
        """Each stream's prompt, and then what it is fed in each decode step.

        All are random, as in llama.cpp's tool. Greedy answers to noise would repeat, and use few experts.
        """
        source, length = random.Random(seed), self.prompt_tokens + self.decode_steps
        return [[source.randrange(vocab_size) for _ in range(length)] for _ in range(self.streams)]

    def rate(self, prefill_seconds: float, decode_seconds: float) -> float:
        if self.decode_steps:
            return self.streams * self.decode_steps / decode_seconds
        return self.streams * self.prompt_tokens / prefill_seconds


CASES = (
    Case("decode, 1 stream", streams=1, prompt_tokens=16, decode_steps=32),
    Case("decode, 16 streams", streams=16, prompt_tokens=16, decode_steps=32),
    Case("prefill, 512 tokens", streams=1, prompt_tokens=512, decode_steps=0),
)


def paired_ratio(ours: list[float], theirs: list[float]) -> str:
    """The median of the rounds' ratios, with their range."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def markdown_table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
