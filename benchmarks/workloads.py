"""What is measured, and how paired rounds become a ratio."""

import random
import statistics
from dataclasses import dataclass

Rows = list[list[int]]


@dataclass(frozen=True)
class Case:
    name: str
    streams: int
    prompt_tokens: int
    decode_steps: int  # 0 times the prefill instead

    def tokens(self, length: int, vocab_size: int, seed: str) -> Rows:
        """Random, also for decode steps: greedy answers to noise would repeat, and use few experts."""
        source = random.Random(seed)
        return [[source.randrange(vocab_size) for _ in range(length)] for _ in range(self.streams)]

    def longest(self, rounds: int) -> int:
        """A stream's tokens, with room for a warm-up and for the token that is sampled last."""
        return self.prompt_tokens + self.decode_steps * rounds + WARM_UP_STEPS + 2


SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = [SMOLLM2, "ibm-granite/granite-3.1-1b-a400m-instruct"]
# Our settings for each width of the weights, in bits.
QUANTIZATIONS: dict[int, dict[str, str]] = {16: {}, 8: {"quantization": "int8"}, 4: {"quantization": "int4"}}
WARM_UP_STEPS = 2
CASES = {
    "single": Case("1 stream", streams=1, prompt_tokens=16, decode_steps=32),
    "batch": Case("16 streams", streams=16, prompt_tokens=16, decode_steps=12),
    "prefill": Case("Prefill", streams=1, prompt_tokens=512, decode_steps=0),
    "long": Case("1 stream at 4,096 tokens", streams=1, prompt_tokens=4096, decode_steps=32),
}


def paired_ratios(ours: list[float], theirs: list[float]) -> tuple[float, float, float]:
    """The median, least and greatest of the rounds' ratios."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    return statistics.median(ratios), min(ratios), max(ratios)


def paired_ratio(ours: list[float], theirs: list[float]) -> str:
    return "{:.2f} ({:.2f} to {:.2f})".format(*paired_ratios(ours, theirs))


def markdown_table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
