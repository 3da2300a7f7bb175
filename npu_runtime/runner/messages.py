"""Batches and samples as JSON, between rank 0 and the workers.

A worker keeps a copy of each seated sequence, so a decode step sends only a token for each.
"""

from typing import Any, NamedTuple

from npu_runtime.runner.batch import Chunk, Sample, ScoredToken, Sequence
from npu_runtime.sampling.params import SamplingParams

_HOST_ONLY = {"seed", "stop", "stop_token_ids", "allowed_token_ids", "bad_words", "structured_outputs"}


class _Sent(NamedTuple):
    sequence: Sequence
    admissions: int
    tokens: int
    blocks: int


class BatchWriter:
    """For the ranks of one replica."""

    def __init__(self) -> None:
        self._sent: dict[int, _Sent] = {}

    def write(self, chunks: list[Chunk]) -> list[Any]:
        return [self._write_chunk(*chunk) for chunk in chunks]

    def _write_chunk(self, sequence: Sequence, begin: int, end: int) -> list[Any]:
        sent, start = self._sent.get(sequence.seat), None
        if not (sent and sent.sequence is sequence and sent.admissions == sequence.admissions):
            sent = _Sent(sequence, sequence.admissions, 0, 0)
            params = sequence.params.model_dump(exclude_defaults=True, exclude=_HOST_ONLY)
            start = [sequence.prompt_len, params, hex(sequence.seed), list(sequence.stop_token_ids)]
        self._sent[sequence.seat] = sent._replace(tokens=len(sequence.token_ids), blocks=len(sequence.blocks))
        return [
            sequence.seat,
            begin,
            end,
            sequence.token_ids[sent.tokens :],
            sequence.blocks[sent.blocks :],
            sequence.drafts,
            sequence.allowed and hex(sequence.allowed),
            start,
        ]


class BatchReader:
    def __init__(self) -> None:
        self._seated: dict[int, Sequence] = {}

    def read(self, message: list[Any]) -> list[Chunk]:
        chunks = []
        for seat, begin, end, token_ids, blocks, drafts, allowed, start in message:
            if start:
                prompt_len, params, seed, stops = start
                self._seated[seat] = Sequence(
                    [],
                    prompt_len,
                    SamplingParams.model_construct(**params),
                    int(seed, 16),
                    frozenset(stops),
                    seat=seat,
                )
            sequence = self._seated[seat]
            sequence.token_ids += token_ids
            sequence.blocks += blocks
            sequence.drafts, sequence.allowed = drafts, allowed and int(allowed, 16)
            chunks.append(Chunk(sequence, begin, end))
        return chunks


def read_samples_message(message: list[Any]) -> list[list[Sample]]:
    """Samples are tuples, so they are written as they are."""
    return [
        [Sample(token_id, scores and [ScoredToken(*each) for each in scores]) for token_id, scores in own]
        for own in message
    ]
