"""Reads a step's result, whose columns step.py names."""

from torch import Tensor

from npu_runtime.runner.batch import Chunk, Sample, ScoredToken
from npu_runtime.runner.limits import Limits
from npu_runtime.runner.seats import count_logprobs
from npu_runtime.step import LOGPROB_COLUMN, NO_TOKEN, RANK_COLUMN, REJECTED, TOKEN_COLUMN, TOP_COLUMN


def read_samples(result: Tensor, chunks: list[Chunk], depth: int, limits: Limits) -> list[list[Sample]]:
    """For each chunk, one sample and one more for each accepted draft."""
    # The step's one read-back, and its only wait for the device.
    rows = result.cpu().numpy().reshape(-1, 1 + depth, result.shape[1])
    token_ids = rows[..., TOKEN_COLUMN].astype(int).tolist()
    samples = []
    for chunk, own_ids, own_rows in zip(chunks, token_ids, rows, strict=False):
        count = count_logprobs(chunk.sequence.params, limits) if chunk.samples else -1
        samples.append(
            [
                Sample(None)
                if token_id == NO_TOKEN
                else Sample(
                    token_id,
                    None if count < 0 else _read_scores(own_rows[row].tolist(), count, limits.max_logprobs),
                )
                for row, token_id in enumerate(own_ids)
                if token_id != REJECTED
            ]
        )
    return samples


def _read_scores(row: list[float], count: int, max_logprobs: int) -> list[ScoredToken]:
    sampled = ScoredToken(int(row[TOKEN_COLUMN]), row[LOGPROB_COLUMN], int(row[RANK_COLUMN]))
    top = zip(row[TOP_COLUMN : TOP_COLUMN + count], row[TOP_COLUMN + max_logprobs :], strict=False)
    others = [ScoredToken(int(token), logprob, rank) for rank, (token, logprob) in enumerate(top, start=1)]
    return [sampled, *(other for other in others if other.token_id != sampled.token_id)]
