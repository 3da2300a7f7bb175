"""Attention within texts that lie end to end, in PyTorch.

Neighbours of a similar length are padded to one rectangle, for attention alone. So a step whose texts are
sorted by length takes few calls.
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from npu_runtime.platforms.pytorch.attention import ATTENTION_ELEMENTS, DenseAttention, slices_of
from npu_runtime.platforms.pytorch.runs import Run, join
from npu_runtime.step import TextStep


def attend_within_texts(
    dense: DenseAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    step: TextStep,
    scale: float,
    is_causal: bool,
) -> Tensor:
    outputs = []
    for texts, tokens, longest, _ in _similar_length_runs(step):
        lengths = step.query_lens[texts, None]
        positions = torch.arange(longest, dtype=torch.int32, device=query.device)
        # A text is padded with its own last token, since no mask cancels a neighbour's NaN.
        rows = (step.first_rows[texts, None] + torch.minimum(positions, lengths - 1)).flatten()
        queries, keys, values = (
            x.index_select(0, rows).unflatten(0, (-1, longest)) for x in (query, key, value)
        )
        keys = dense.convert(keys)
        values = dense.convert(values)
        scores_of_a_position = len(rows) * dense.held_scores(query.shape[1], key.shape[1])
        parts = []
        for part in slices_of(longest, ATTENTION_ELEMENTS // scores_of_a_position):
            own = queries[:, part]
            hidden = positions > positions[part, None] if is_causal else positions >= lengths[:, None]
            parts.append(dense.attend(own, keys, values, hidden.expand(*own.shape[:2], longest), scale))
        padded = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
        owners = step.owners[tokens]
        token_rows = torch.arange(tokens.start, tokens.stop, dtype=torch.int32, device=query.device)
        places = (owners - texts.start) * longest + token_rows - step.first_rows.index_select(0, owners)
        outputs.append(padded.flatten(0, 1).index_select(0, places))
    return join(outputs)


def _similar_length_runs(step: TextStep) -> Iterator[Run]:
    """Stretches of texts in which the longest, whose length is the run's, is at most twice the shortest."""
    run = None
    shortest = 0
    for row, (begin, end) in enumerate(pairwise((0, *step.host_query_ends))):
        length = end - begin
        if run and max(run.query_len, length) <= 2 * min(shortest, length):
            longest = max(run.query_len, length)
            run = Run(slice(run.rows.start, row + 1), slice(run.tokens.start, end), longest)
            shortest = min(shortest, length)
            continue
        if run:
            yield run
        run = Run(slice(row, row + 1), slice(begin, end), length)
        shortest = length
    if run:
        yield run
