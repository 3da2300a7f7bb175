"""Reads a step's result, whose columns step.py names."""

from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor

from npu_runtime.runner.batch import Samples, ScoredToken, ScoresByRow
from npu_runtime.runner.seats import Seating
from npu_runtime.step import (
    GUESS_COLUMNS,
    LOGPROB_COLUMN,
    NO_TOKEN,
    RANK_COLUMN,
    REJECTED,
    REJECTED_NO_TOKEN,
    TOKEN_COLUMN,
    TOP_COLUMN,
    Step,
)

_NOT_FINITE = frozenset({NO_TOKEN, REJECTED_NO_TOKEN})
# A step on a CPU evicts NumPy's code from the caches, so a small result is quicker to convert whole.
_MOST_VALUES_WITHOUT_NUMPY = 1024


def read_samples(
    result: Tensor, seating: Seating, step: Step, max_logprobs: int, prompt_scores: ScoresByRow
) -> tuple[Samples, dict[int, int]]:
    """Returns the samples, and the failures.

    A failure gives a row the place of its first token whose logits were not finite, even after a wrong draft.
    Padding rows can fail too, since a head makes drafts for them.
    """
    # This is the step's one read-back, and its only wait for the device.
    result = result.cpu()
    depth = step.depth
    real_rows = len(seating.sampling_seats)
    sampled, guesses = _read_columns(result, step)
    token_ids = _by_sequence(sampled, step)[: None if depth else real_rows]
    failures: dict[int, int] = {}
    if not _NOT_FINITE.isdisjoint(chain.from_iterable(token_ids)):
        for row, own in enumerate(token_ids):
            if places := [place for place, token_id in enumerate(own) if token_id in _NOT_FINITE]:
                failures[row] = places[0]
                own[:] = [REJECTED if token_id == REJECTED_NO_TOKEN else token_id for token_id in own]
    if depth:
        token_ids = [own[: own.index(REJECTED)] if REJECTED in own else own for own in token_ids[:real_rows]]
    for row, of_tokens in prompt_scores.items():
        if not all(of_tokens):
            failures[row] = 0
            token_ids[row] = [NO_TOKEN]
    scores: ScoresByRow = {}
    if seating.scored:
        for row, count in seating.scored:
            # A sequence with drafts has 1 + depth sampled rows, and a chunk has one.
            first = row + min(row, step.verified_tokens // (1 + depth)) * depth
            own_rows = result.numpy()[first : first + len(token_ids[row])].tolist()
            scores[row] = [
                read_scores(columns, count, max_logprobs) if token_id >= 0 else []
                for token_id, columns in zip(token_ids[row], own_rows, strict=True)
            ]
    own_guesses = _by_sequence(guesses, step)[:real_rows] if guesses else []
    return Samples(token_ids, scores, prompt_scores, own_guesses), failures


def _read_columns(result: Tensor, step: Step) -> tuple[list[int], list[list[float]]]:
    """For each sampled row, its token, and the head's guess if the step makes any."""
    if result.numel() <= _MOST_VALUES_WITHOUT_NUMPY:
        rows = result.tolist()
        guesses = [columns[GUESS_COLUMNS] for columns in rows] if step.guess_pass else []
        return [int(columns[TOKEN_COLUMN]) for columns in rows], guesses
    table = result.numpy()
    guesses = table[:, GUESS_COLUMNS].tolist() if step.guess_pass else []
    return table[:, TOKEN_COLUMN].astype(np.int32).tolist(), guesses


def _by_sequence(values: list[Any], step: Step) -> list[list[Any]]:
    """`values` has an entry for each sampled row."""
    width = 1 + step.depth
    verified = step.verified_tokens
    with_drafts = [values[first : first + width] for first in range(0, verified, width)]
    return with_drafts + [[value] for value in values[verified:]]


def read_scores(row: list[float], count: int, max_logprobs: int) -> list[ScoredToken]:
    sampled = ScoredToken(int(row[TOKEN_COLUMN]), row[LOGPROB_COLUMN], int(row[RANK_COLUMN]))
    top = zip(row[TOP_COLUMN : TOP_COLUMN + count], row[TOP_COLUMN + max_logprobs :], strict=False)
    others = [ScoredToken(int(token), logprob, rank) for rank, (token, logprob) in enumerate(top, start=1)]
    return [sampled, *(other for other in others if other.token_id != sampled.token_id)]
