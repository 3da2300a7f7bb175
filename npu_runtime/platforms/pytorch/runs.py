"""Cuts a batch into rectangles, for operators that need all their sequences to have equally many queries."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from npu_runtime.step import Step


class Run(NamedTuple):
    rows: slice  # of the sequences
    tokens: slice
    query_len: int
    has_drafts: bool = False

    def of_sequences(self, x: Tensor) -> Tensor:
        """The run's part of [B, ...]. That is `x` itself, and not a view, if the run is the whole batch."""
        return x if self.rows == slice(0, len(x)) else x[self.rows]

    def of_tokens(self, x: Tensor) -> Tensor:
        """As `of_sequences`, for [T, ...]."""
        return x if self.tokens == slice(0, len(x)) else x[self.tokens]

    def rectangle(self, x: Tensor) -> Tensor:
        """The run's part of [T, ...] as [sequences, query_len, ...]."""
        rows: Tensor = x[self.tokens].unflatten(0, (-1, self.query_len))
        return rows


def equal_length_runs(step: Step) -> list[Run]:
    """The longest stretches of neighbours with one query length. A captured step is a single run."""
    runs: list[Run] = []
    verified = step.verified_tokens
    for row, (begin, end) in enumerate(pairwise((0, *step.host_query_ends))):
        first_row, first_token = row, begin
        has_drafts = begin < verified
        if runs and runs[-1].query_len == end - begin and runs[-1].has_drafts == has_drafts:
            earlier = runs.pop()
            first_row, first_token = earlier.rows.start, earlier.tokens.start
        runs.append(Run(slice(first_row, row + 1), slice(first_token, end), end - begin, has_drafts))
    return runs


def join(outputs: list[Tensor]) -> Tensor:
    """The runs' outputs end to end, without a copy if there is one run."""
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]
