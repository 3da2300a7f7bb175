"""Reads a step's result, whose columns step.py names."""

import numpy as np
from torch import Tensor

from npu_runtime.runner.batch import Samples, ScoredToken
from npu_runtime.runner.seats import Seating
from npu_runtime.step import LOGPROB_COLUMN, RANK_COLUMN, REJECTED, TOKEN_COLUMN, TOP_COLUMN


def read_samples(result: Tensor, seating: Seating, depth: int, max_logprobs: int) -> Samples:
    # The step's one read-back, and its only wait for the device.
    rows = result.cpu().numpy().reshape(-1, 1 + depth, result.shape[1])
    token_ids = rows[: len(seating.seats), :, TOKEN_COLUMN].astype(np.int32).tolist()
    if depth:
        token_ids = [own[: own.index(REJECTED)] if REJECTED in own else own for own in token_ids]
    scores = {
        row: [
            _read_scores(columns, count, max_logprobs) if token_id >= 0 else []
            for token_id, columns in zip(token_ids[row], rows[row].tolist(), strict=False)
        ]
        for row, count in seating.scored
    }
    return Samples(token_ids, scores)


def _read_scores(row: list[float], count: int, max_logprobs: int) -> list[ScoredToken]:
    sampled = ScoredToken(int(row[TOKEN_COLUMN]), row[LOGPROB_COLUMN], int(row[RANK_COLUMN]))
    top = zip(row[TOP_COLUMN : TOP_COLUMN + count], row[TOP_COLUMN + max_logprobs :], strict=False)
    others = [ScoredToken(int(token), logprob, rank) for rank, (token, logprob) in enumerate(top, start=1)]
    return [sampled, *(other for other in others if other.token_id != sampled.token_id)]
