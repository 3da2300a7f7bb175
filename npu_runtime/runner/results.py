"""Reads a step's result, whose columns step.py names."""

from torch import Tensor

from npu_runtime.runner.batch import Chunk, Sample, ScoredToken
from npu_runtime.runner.limits import Limits
from npu_runtime.runner.seats import count_logprobs
from npu_runtime.step import LOGPROB_COLUMN, NO_TOKEN, RANK_COLUMN, TOKEN_COLUMN, TOP_COLUMN


def read_samples(result: Tensor, chunks: list[Chunk], limits: Limits) -> list[Sample]:
    # The step's one read-back, and its only wait for the device.
    rows = result.cpu().numpy()
    token_ids = rows[:, TOKEN_COLUMN].astype(int).tolist()
    samples = []
    for chunk, token_id, row in zip(chunks, token_ids, rows, strict=False):
        count = count_logprobs(chunk.sequence.params, limits)
        if token_id == NO_TOKEN:
            samples.append(Sample(None))
        elif count < 0 or not chunk.samples:
            samples.append(Sample(token_id))
        else:
            samples.append(Sample(token_id, _read_scores(row.tolist(), count, limits.max_logprobs)))
    return samples


def _read_scores(row: list[float], count: int, max_logprobs: int) -> list[ScoredToken]:
    sampled = ScoredToken(int(row[TOKEN_COLUMN]), row[LOGPROB_COLUMN], int(row[RANK_COLUMN]))
    top = zip(row[TOP_COLUMN : TOP_COLUMN + count], row[TOP_COLUMN + max_logprobs :], strict=False)
    others = [ScoredToken(int(token), logprob, rank) for rank, (token, logprob) in enumerate(top, start=1)]
    return [sampled, *(other for other in others if other.token_id != sampled.token_id)]
