"""Describes a step in the two forms in which the A2's and A3's attention reads an int8 cache.

The fused call dequantises only where each row has a single query. So each token of a decoding sequence
becomes a row of its own. A prefill gets a float copy of its context instead.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from npu_runtime.cache_spec import first_needed_block
from npu_runtime.step import Step

# Prefills share one float copy while it has at most this many tokens. A longer context has a copy to itself.
_MOST_SHARED_TOKENS = 8192


class TokenRows(NamedTuple):
    """With a sliding window, a row's table and its length start at the first block of that window."""

    block_table: Tensor  # [T, width]
    context_lens: Tensor  # [T]
    behind_window: Tensor | None  # [T, 1, 1, width * block size] bool


class PrefillGroup(NamedTuple):
    """Neighbouring sequences, whose contexts are copied into one small float cache."""

    tokens: slice
    block_ids: Tensor  # the blocks to copy
    step: Step  # its lengths and its block table are about the copy, and only attention may read it


def token_rows(step: Step, sequences: int, block_size: int) -> TokenRows:
    """For the step's first `sequences`, which are decoding. A graph can hold these calls."""
    table = step.block_table[:sequences]
    lengths = step.context_lens[:sequences]
    if step.depth:
        table = table[:, None].expand(-1, 1 + step.depth, -1).contiguous().flatten(0, 1)
        lengths = (lengths[:, None] + _count(step, -step.depth, 1)).flatten()
    if not step.window:
        return TokenRows(table, lengths, None)
    # The window may start at the last token of its first block.
    width = min(-(-(block_size - 1 + step.window) // block_size), table.shape[1])
    first_columns = (lengths - step.window).clamp(min=0) // block_size
    columns = (first_columns[:, None] + _count(step, 0, width)).clamp(max=table.shape[1] - 1)
    lengths = lengths - first_columns * block_size
    behind_window = _count(step, 0, width * block_size) < (lengths - step.window)[:, None, None, None]
    return TokenRows(table.gather(1, columns.long()), lengths, behind_window)


def host_token_lens(step: Step, window: int, block_size: int) -> Sequence[int]:
    """The lengths of `token_rows`, as if all of the step's sequences were decoding."""
    lengths: Sequence[int] = step.host_context_lens
    if step.depth:
        lengths = [length + offset for length in lengths for offset in range(-step.depth, 1)]
    if window:
        lengths = [length - max(length - window, 0) // block_size * block_size for length in lengths]
    return lengths


def prefill_groups(step: Step, first_row: int, block_size: int) -> list[PrefillGroup]:
    """For the step's sequences from `first_row` on."""
    begins = (0, *step.host_query_ends)
    groups = []
    for rows, columns in _rectangles(step, first_row, block_size):
        table = step.block_table[rows, columns]
        block_ids = table.flatten()
        tokens = slice(begins[rows.start], begins[rows.stop])
        skipped = columns.start * block_size
        on_copy = replace(
            step,
            block_table=_count(step, 0, len(block_ids)).view(table.shape),
            context_lens=step.context_lens[rows] - skipped,
            host_context_lens=tuple(length - skipped for length in step.host_context_lens[rows]),
            host_query_ends=tuple(end - tokens.start for end in step.host_query_ends[rows]),
        )
        groups.append(PrefillGroup(tokens, block_ids, on_copy))
    return groups


def _rectangles(step: Step, first_row: int, block_size: int) -> Iterator[tuple[slice, slice]]:
    """Rows and columns of the block table, which together hold every block that these sequences read."""
    begins = (0, *step.host_query_ends)
    rows = slice(first_row, first_row)
    columns = slice(step.block_table.shape[1], 0)
    for row in range(first_row, len(step.host_context_lens)):
        length = step.host_context_lens[row]
        first_position = length - (begins[row + 1] - begins[row])
        own = slice(first_needed_block(first_position, step.window, block_size), -(-length // block_size))
        joined = slice(min(columns.start, own.start), max(columns.stop, own.stop))
        joined_tokens = (row + 1 - rows.start) * (joined.stop - joined.start) * block_size
        if row == rows.start or joined_tokens <= _MOST_SHARED_TOKENS:
            rows = slice(rows.start, row + 1)
            columns = joined
        else:
            yield rows, columns
            rows = slice(row, row + 1)
            columns = own
    yield rows, columns


def _count(step: Step, begin: int, end: int) -> Tensor:
    return torch.arange(begin, end, dtype=torch.int32, device=step.block_table.device)
