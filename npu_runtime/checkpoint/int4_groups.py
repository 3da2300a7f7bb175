"""Puts the columns of a 4-bit shard into groups of one size, as the kernels need them.

In a checkpoint, each input belongs to some group. Activation order scatters a group over the row, and a
row-parallel shard may hold only some inputs of a group.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from npu_runtime.checkpoint.integer_scheme import GROUP_STEP, whole_row_group

# A group's scale and zero point take about as much memory as this many weights.
_GROUP_COST = 8


class Grouping(NamedTuple):
    size: int
    # For each new group, the checkpoint's group whose scale and zero point it takes.
    stored_groups: Tensor
    # For each column, the shard's input that it multiplies. None if the inputs stay in their order.
    order: Tensor | None = None
    # The columns that only fill up their group.
    padding: Tensor | None = None


def group_columns(groups: Tensor, stored_size: int) -> Grouping:
    """`groups` holds the checkpoint's group of each of the shard's inputs."""
    starts = (groups.diff().nonzero()[:, 0] + 1).tolist()
    if not starts:
        return Grouping(whole_row_group(len(groups)), groups[:1])
    # A shard that starts inside a group may still split evenly into smaller ones.
    size = math.gcd(stored_size, *starts)
    if size % GROUP_STEP == 0:
        return Grouping(size, groups[::size])
    return _sort_and_pad(groups, stored_size)


def _sort_and_pad(groups: Tensor, stored_size: int) -> Grouping:
    sorted_groups, inputs = groups.sort(stable=True)
    present, counts = sorted_groups.unique_consecutive(return_counts=True)

    def pieces(size: int) -> Tensor:
        return torch.floor_divide(counts + size - 1, size)

    sizes = [size for size in range(stored_size, 0, -GROUP_STEP) if stored_size % size == 0]
    size = min(sizes, key=lambda size: int(pieces(size).sum()) * (size + _GROUP_COST))
    widths = pieces(size) * size
    # For each column: which of the present groups it is in, and its place there.
    owners = torch.repeat_interleave(widths)
    places = torch.arange(len(owners)) - (widths.cumsum(0) - widths)[owners]
    # A padding column repeats an input of its own group, so it cannot widen the range of that group's inputs.
    last_places = counts[owners] - 1
    order = inputs[(counts.cumsum(0) - counts)[owners] + places.minimum(last_places)]
    return Grouping(size, present[owners[::size]], order, (places > last_places).nonzero()[:, 0])
