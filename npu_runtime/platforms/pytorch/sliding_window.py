"""Cuts a block table down to a sliding window, for attention that would read every column."""

from typing import NamedTuple

import torch
from torch import Tensor


class WindowBlocks(NamedTuple):
    table: Tensor  # [B, width] the blocks that each sequence's queries can see
    skipped_tokens: Tensor  # [B] the position at which each row of that table starts


def blocks_in_window(
    table: Tensor, first_queries: Tensor, most_queries: int, window: int, block_size: int
) -> WindowBlocks:
    """`first_queries` holds positions. No shape depends on them, so a graph can hold these calls."""
    most_keys = window - 1 + most_queries
    # The first key may be the last token of its block.
    width = min(-(-(block_size - 1 + most_keys) // block_size), table.shape[1])
    spare_tokens = (table.shape[1] - width) * block_size
    first_columns = (first_queries - (window - 1)).clamp(0, spare_tokens) // block_size
    columns = first_columns[:, None] + torch.arange(width, dtype=torch.int32, device=table.device)
    return WindowBlocks(table.gather(1, columns.long()), first_columns * block_size)
