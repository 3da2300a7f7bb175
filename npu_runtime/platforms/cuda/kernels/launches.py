"""How a kernel's work is divided into launches and tiles."""

from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import triton

from npu_runtime.config import MAX_DEPTH

# The tensor cores multiply no smaller tile.
LEAST_TILE = 16
# A program of an elementwise kernel takes about this many numbers, unless a norm needs a longer row.
ELEMENTWISE_TILE = 1024


class Chip(NamedTuple):
    processors: int  # streaming multiprocessors
    shared_bytes: int  # the most shared memory that one program may take

    @classmethod
    def of(cls, device_index: int) -> "Chip":
        properties = triton.runtime.driver.active.utils.get_device_properties(device_index)
        return cls(properties["multiprocessor_count"], properties["max_shared_mem"])

    def stages(self, stage_bytes: int, other_bytes: int, most: int) -> int:
        """How many turns of a loop can have their loads in shared memory at one time."""
        return min(max((self.shared_bytes - other_bytes) // stage_bytes, 1), most)


class Stretch(NamedTuple):
    """Neighbouring sequences of a step, which one launch serves."""

    first_sequence: int
    sequences: int
    first_token: int
    tokens: int
    longest: int  # the most queries of one sequence

    @property
    def is_short(self) -> bool:
        return self.longest <= 1 + MAX_DEPTH


@lru_cache(maxsize=8)
def stretches(query_ends: tuple[int, ...]) -> tuple[Stretch, ...]:
    """The short sequences at the start of a step, which are usually decoding, and then the others.

    A launch gives every sequence as many programs as its longest sequence needs. Beside a prefill's chunk,
    most programs of the decoding sequences would be idle.
    """
    bounds = (0, *query_ends)
    lengths = [end - begin for begin, end in pairwise(bounds)]
    short = next((row for row, length in enumerate(lengths) if length > 1 + MAX_DEPTH), len(lengths))
    return tuple(
        Stretch(first, end - first, bounds[first], bounds[end] - bounds[first], max(lengths[first:end]))
        for first, end in ((0, short), (short, len(lengths)))
        if first < end
    )


def padded(size: int) -> int:
    """Rounds `size` up to a side of a tile that the tensor cores can multiply."""
    return max(int(triton.next_power_of_2(size)), LEAST_TILE)


def heads_in_tile(heads: int, padded_size: int) -> int:
    """How many of a token's heads one program of an elementwise kernel takes."""
    return min(max(ELEMENTWISE_TILE // padded_size, 1), int(triton.next_power_of_2(heads)))
