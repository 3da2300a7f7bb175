"""Reads a step's result, whose columns step.py names."""

from itertools import chain

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from npu_runtime.runner.batch import Samples, ScoredToken, ScoresByRow
from npu_runtime.runner.seats import Seating
from npu_runtime.step import (
    LOGPROB_COLUMN,
    NO_TOKEN,
    RANK_COLUMN,
    REJECTED,
    REJECTED_NO_TOKEN,
    TOKEN_COLUMN,
    TOP_COLUMN,
)

_NOT_FINITE = frozenset({NO_TOKEN, REJECTED_NO_TOKEN})
# A step on a CPU evicts NumPy's code from the caches, so a small result is quicker to convert whole.
_MOST_VALUES_WITHOUT_NUMPY = 1024


def read_samples(
    result: Tensor, seating: Seating, depth: int, max_logprobs: int, prompt_scores: ScoresByRow
) -> tuple[Samples, dict[int, int]]:
    """Returns the samples, and the failures.

    A failure gives a row the place of its first token whose logits were not finite, even after a wrong draft.
    Padding rows can fail too, since a head drafts for them.
    """
    # This is the step's one read-back, and its only wait for the device.
    result = result.cpu()
    real_rows = len(seating.sampling_seats)
    token_ids = _read_token_ids(result, depth)[: None if depth else real_rows]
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
        rows = _by_sequence(result, depth)
        for row, count in seating.scored:
            scores[row] = [
                read_scores(columns, count, max_logprobs) if token_id >= 0 else []
                for token_id, columns in zip(token_ids[row], rows[row].tolist(), strict=False)
            ]
    return Samples(token_ids, scores, prompt_scores), failures


def _read_token_ids(result: Tensor, depth: int) -> list[list[int]]:
    """For each sequence, the token of each of its sampled rows."""
    if not depth and result.numel() <= _MOST_VALUES_WITHOUT_NUMPY:
        return [[int(columns[TOKEN_COLUMN])] for columns in result.tolist()]
    token_ids: list[list[int]] = _by_sequence(result, depth)[..., TOKEN_COLUMN].astype(np.int32).tolist()
    return token_ids


def _by_sequence(result: Tensor, depth: int) -> NDArray[np.float32]:
    return result.numpy().reshape(-1, 1 + depth, result.shape[1])


def read_scores(row: list[float], count: int, max_logprobs: int) -> list[ScoredToken]:
    sampled = ScoredToken(int(row[TOKEN_COLUMN]), row[LOGPROB_COLUMN], int(row[RANK_COLUMN]))
    top = zip(row[TOP_COLUMN : TOP_COLUMN + count], row[TOP_COLUMN + max_logprobs :], strict=False)
    others = [ScoredToken(int(token), logprob, rank) for rank, (token, logprob) in enumerate(top, start=1)]
    return [sampled, *(other for other in others if other.token_id != sampled.token_id)]
