"""Batches and samples as JSON, between rank 0 and the workers.

A worker keeps a copy of each seated sequence, so a decode step sends only a token for each.
"""

from typing import Any, NamedTuple

from npu_runtime.runner.batch import Batch, Chunk, Samples, ScoredToken, Sequence
from npu_runtime.sampling.params import SamplingParams

_HOST_ONLY = {
    "seed",
    "stop",
    "stop_token_ids",
    "allowed_token_ids",
    "bad_words",
    "structured_outputs",
    "cache_salt",
}


class _Sent(NamedTuple):
    sequence: Sequence
    admissions: int


class BatchWriter:
    """For the ranks of one replica."""

    def __init__(self) -> None:
        self._sent: dict[int, _Sent] = {}
        self._num_blocks: dict[int, int] = {}

    def write(self, batch: Batch, depth: int) -> list[Any]:
        chunks = [[sequence.seat, begin, end, self._start(sequence)] for sequence, begin, end in batch.chunks]
        news = [
            self._news(sequence)
            for sequence in batch.sequences
            if len(sequence.blocks) != self._num_blocks[sequence.seat]
            or depth
            or sequence.allowed is not None
        ]
        seats = [sequence.seat for sequence in batch.decoding]
        return [seats, batch.positions, batch.token_ids, chunks, news, depth]

    def _start(self, sequence: Sequence) -> list[Any] | None:
        """All of a sequence that has just taken its seat."""
        sent = _Sent(sequence, sequence.admissions)
        if self._sent.get(sequence.seat) == sent:
            return None
        self._sent[sequence.seat], self._num_blocks[sequence.seat] = sent, 0
        params = sequence.params.model_dump(exclude_defaults=True, exclude=_HOST_ONLY)
        return [
            sequence.token_ids,
            sequence.prompt_len,
            params,
            hex(sequence.seed),
            [*sequence.stop_token_ids],
        ]

    def _news(self, sequence: Sequence) -> list[Any]:
        blocks = sequence.blocks[self._num_blocks[sequence.seat] :]
        self._num_blocks[sequence.seat] = len(sequence.blocks)
        return [sequence.seat, blocks, sequence.drafts, sequence.allowed and hex(sequence.allowed)]


class BatchReader:
    """Its sequences have only their prompts' tokens, since a step that decodes reads no others."""

    def __init__(self) -> None:
        self._seated: dict[int, Sequence] = {}

    def read(self, message: list[Any]) -> tuple[Batch, int]:
        seats, positions, token_ids, spans, news, depth = message
        chunks = []
        for seat, begin, end, start in spans:
            if start:
                prompt, prompt_len, params, seed, stops = start
                self._seated[seat] = Sequence(
                    prompt,
                    prompt_len,
                    SamplingParams.model_construct(**params),
                    int(seed, 16),
                    frozenset(stops),
                    seat=seat,
                )
            chunks.append(Chunk(self._seated[seat], begin, end))
        for seat, blocks, drafts, allowed in news:
            sequence = self._seated[seat]
            sequence.blocks += blocks
            sequence.drafts, sequence.allowed = drafts, allowed and int(allowed, 16)
        return Batch([self._seated[seat] for seat in seats], positions, token_ids, chunks), depth


def read_samples_message(message: list[Any]) -> Samples:
    """Samples are tuples, so they are written as they are."""
    token_ids, rows = message
    return Samples(
        token_ids,
        {int(row): [[ScoredToken(*each) for each in scores] for scores in own] for row, own in rows.items()},
    )
