"""The cache blocks of each row of a step, written only where they have changed."""

import numpy as np
from numpy.typing import NDArray

from npu_runtime.runner.batch import Sequence
from npu_runtime.step import PADDING_BLOCK


class BlockTable:
    def __init__(self, table: NDArray[np.int32], block_size: int) -> None:
        """`table` starts out full of PADDING_BLOCK."""
        self._table, self._block_size = table, block_size
        # By row: the list that it was written from, and its length then. Such a list only ever grows.
        self._sources: list[list[int]] = [[]] * len(table)
        self._counts = [0] * len(table)
        self._rows = 0

    def update(self, sequences: list[Sequence]) -> None:
        for row, (sequence, source, count) in enumerate(
            zip(sequences, self._sources, self._counts, strict=False)
        ):
            if sequence.blocks is not source or len(source) != count:
                self._write(row, sequence.blocks)
        for row in range(len(sequences), self._rows):
            self._write(row, [])
        self._rows = len(sequences)

    def slots(self, rows: NDArray[np.intp], positions: NDArray[np.int32]) -> NDArray[np.int32]:
        columns, offsets = np.divmod(positions, self._block_size)
        slots: NDArray[np.int32] = self._table[rows, columns] * self._block_size + offsets
        return slots

    def _write(self, row: int, blocks: list[int]) -> None:
        own, kept = self._table[row], self._counts[row]
        if blocks is not self._sources[row]:
            own[len(blocks) : kept], kept = PADDING_BLOCK, 0
        # A prompt holds all its blocks at once, but a chunk's table ends with the chunk.
        own[kept : len(blocks)] = blocks[kept : len(own)]
        self._sources[row], self._counts[row] = blocks, len(blocks)
