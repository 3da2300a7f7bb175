"""Unpacks a part of a matrix of 4-bit values. It assumes a little-endian host, as safetensors files do."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from npu_runtime.layers.weights import index_tensor, take
from npu_runtime.platforms.matrices import row_slabs

IN_ORDER = tuple(range(8))


class PackedColumns(NamedTuple):
    """Each int32 word holds eight neighbouring columns of one row, with the first in its lowest bits."""

    words: Tensor

    def unpack(self, rows: Sequence[int], columns: range) -> Tensor:
        """Returns uint8 values from 0 to 15."""
        own_words, offset = words_holding(columns, per_word=8)
        words = take(self.words, (rows, own_words))
        values = torch.empty(len(words), 8 * len(own_words), dtype=torch.uint8)
        for slab in row_slabs(values):
            # Each byte becomes two: its low half stays, and its high half moves into the next byte.
            pairs = words[slab].clone(memory_format=torch.contiguous_format).view(torch.uint8).short()
            torch.bitwise_and(pairs | (pairs << 4), 0x0F0F, out=values[slab].view(torch.int16))
        return values[:, offset : offset + len(columns)]


class PackedRows(NamedTuple):
    """Each word holds neighbouring rows of one column. A word of a single row is not packed at all."""

    words: Tensor
    # For each of a word's rows, which 4 bits hold it, counted from the lowest.
    places: tuple[int, ...]
    # Whether the values are stored in two's complement, from -8 to 7.
    signed: bool = False

    def unpack(self, rows: Sequence[int], columns: range) -> Tensor:
        """Returns uint8 values from 0 to 15. Signed ones have 8 added."""
        own_words, offset = words_holding(span(rows), len(self.places))
        words = take(self.words, (own_words, columns))
        values = torch.empty(len(words), len(self.places), len(columns), dtype=torch.uint8)
        for slab in row_slabs(words):
            dense = words[slab].contiguous()
            for row, place in enumerate(self.places):
                values[slab, row] = dense >> 4 * place
        values &= 15
        if self.signed:
            values ^= 8
        if isinstance(rows, range):
            return values.flatten(0, 1)[offset : offset + len(rows)]
        return values.flatten(0, 1).index_select(0, index_tensor(rows) - own_words.start * len(self.places))


Nibbles = PackedColumns | PackedRows


def span(indices: Sequence[int]) -> range:
    """Returns the shortest range that holds these indices."""
    return indices if isinstance(indices, range) else range(min(indices), max(indices) + 1)


def words_holding(indices: range, per_word: int) -> tuple[range, int]:
    """Returns the words, and the place of the first index in the first word."""
    first, offset = divmod(indices.start, per_word)
    return range(first, -(-indices.stop // per_word)), offset
