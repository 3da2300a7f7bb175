"""Batches and samples as JSON, between rank 0 and the workers.

A worker keeps a copy of each running sequence, so a decode step sends only a token for each.
"""

from collections import deque
from dataclasses import dataclass
from typing import Any, get_args

from npu_runtime.runner.batch import (
    Batch,
    CacheCommand,
    Chunk,
    PlacedImage,
    RowDrafts,
    Samples,
    ScoredToken,
    ScoresByRow,
    Sequence,
)
from npu_runtime.sampling.params import SamplingParams

_HOST_ONLY = {
    "seed",
    "stop",
    "stop_token_ids",
    "allowed_token_ids",
    "bad_words",
    "structured_outputs",
    "cache_salt",
    "lora_name",
}
_COMMAND_TYPES = get_args(CacheCommand)


@dataclass
class _Sent:
    """What the workers know of the sequence in a seat."""

    sequence: Sequence
    admissions: int
    table_lengths: list[int]
    revision: int = 0


class BatchWriter:
    """Writes the messages for the ranks of one replica."""

    def __init__(self) -> None:
        self._sent: dict[int, _Sent] = {}

    def write(self, batch: Batch, depth: int) -> list[Any]:
        chunks = [[sequence.seat, begin, end, self._start(sequence)] for sequence, begin, end in batch.chunks]
        updates = [
            self._update(sequence)
            for sequence in (dict.fromkeys(batch.sequences) if batch.drafts else batch.sequences)
            if sequence.revision != self._sent[sequence.seat].revision or sequence.allowed is not None
        ]
        seats = [sequence.seat for sequence in batch.decoding]
        commands = [[_COMMAND_TYPES.index(type(command)), *command] for command in batch.cache_commands]
        drafts = _write_drafts(batch.drafts)
        return [seats, batch.positions, batch.token_ids, chunks, updates, commands, drafts, depth]

    def _start(self, sequence: Sequence) -> list[Any] | None:
        """The whole sequence if it has just been admitted, and otherwise None."""
        sent = self._sent.get(sequence.seat)
        if sent and sent.sequence is sequence and sent.admissions == sequence.admissions:
            return None
        tables = len(sequence.block_tables)
        self._sent[sequence.seat] = _Sent(sequence, sequence.admissions, [0] * tables)
        params = sequence.params.model_dump(exclude_defaults=True, exclude=_HOST_ONLY)
        stops = list(sequence.stop_token_ids)
        # The chunks of one admission never overlap, so a worker need not learn what has been scored since.
        scoring = [sequence.unscored.start, sequence.unscored.stop, sequence.num_prompt_logprobs]
        images = [image._replace(pixels=None) for image in sequence.images]
        prompt = [sequence.token_ids, sequence.prompt_len, images]
        return [*prompt, params, hex(sequence.seed), stops, tables, scoring, sequence.adapter_slot]

    def _update(self, sequence: Sequence) -> list[Any]:
        sent = self._sent[sequence.seat]
        tables = sequence.block_tables
        new_blocks = [blocks[known:] for blocks, known in zip(tables, sent.table_lengths, strict=True)]
        sent.table_lengths = list(map(len, tables))
        sent.revision = sequence.revision
        allowed = sequence.allowed and hex(sequence.allowed)
        return [sequence.seat, new_blocks, sequence.state_slots, allowed]


class BatchReader:
    """Its sequences have only the tokens of their prefills, since a decode step reads no others."""

    def __init__(self) -> None:
        self._seated: dict[int, Sequence] = {}

    def read(self, message: list[Any]) -> tuple[Batch, int]:
        seats, positions, token_ids, spans, updates, commands, drafts, depth = message
        chunks = []
        for seat, begin, end, start in spans:
            if start:
                self._seated[seat] = _read_sequence(seat, start)
            chunks.append(Chunk(self._seated[seat], begin, end))
        for seat, new_blocks, state_slots, allowed in updates:
            sequence = self._seated[seat]
            for blocks, added in zip(sequence.block_tables, new_blocks, strict=True):
                blocks.extend(added)
            sequence.state_slots = tuple(state_slots)
            sequence.mark_changed()
            sequence.allowed = allowed and int(allowed, 16)
        decoding = [self._seated[seat] for seat in seats]
        cache_commands = deque(_COMMAND_TYPES[kind](*fields) for kind, *fields in commands)
        return Batch(decoding, positions, token_ids, chunks, cache_commands, _read_drafts(*drafts)), depth


def _write_drafts(rows: list[RowDrafts]) -> list[Any]:
    """A set of allowed tokens is large, and many rows share one. So each is sent once."""
    numbers: dict[int | None, int] = {}
    numbered = [
        [token_ids, place, [numbers.setdefault(each, len(numbers)) for each in allowed]]
        for token_ids, place, allowed in rows
    ]
    return [numbered, [each and hex(each) for each in numbers]]


def _read_drafts(rows: list[Any], written_sets: list[str | None]) -> list[RowDrafts]:
    sets = [int(each, 16) if each else None for each in written_sets]
    return [
        RowDrafts(token_ids, place, [sets[number] for number in numbers])
        for token_ids, place, numbers in rows
    ]


def _read_sequence(seat: int, start: list[Any]) -> Sequence:
    token_ids, prompt_len, images, params, seed, stops, tables, scoring, adapter_slot = start
    first_unscored, end_unscored, num_prompt_logprobs = scoring
    return Sequence(
        token_ids,
        prompt_len,
        SamplingParams.model_construct(**params),
        int(seed, 16),
        frozenset(stops),
        unscored=range(first_unscored, end_unscored),
        num_prompt_logprobs=num_prompt_logprobs,
        images=tuple(PlacedImage(*image) for image in images),
        adapter_slot=adapter_slot,
        seat=seat,
        block_tables=[[] for _ in range(tables)],
    )


def read_samples_message(message: list[Any]) -> Samples:
    """Samples are tuples, so they are written as they are and need no writer."""
    token_ids, scores, prompt_scores, guesses = message
    return Samples(token_ids, _read_scores(scores), _read_scores(prompt_scores), guesses)


def _read_scores(rows: dict[str, Any]) -> ScoresByRow:
    return {
        int(row): [[ScoredToken(*scored) for scored in of_token] for of_token in of_row]
        for row, of_row in rows.items()
    }
