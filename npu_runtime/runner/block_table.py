"""The cache blocks of each row of a step, written and uploaded only where they have changed."""

import numpy as np
import torch
from numpy.typing import NDArray

from npu_runtime.cache_spec import first_needed_block
from npu_runtime.platforms.platform import Platform
from npu_runtime.runner.staging import Staged
from npu_runtime.step import PADDING_BLOCK

# Changes in neighbouring rows share one copy if at most this many entries lie between them.
_LARGEST_GAP = 4096


class BlockTable:
    def __init__(self, platform: Platform, rows: int, width: int, block_size: int, window: int = 0) -> None:
        """Both copies start out as zeros, which is PADDING_BLOCK."""
        self._staged = Staged(platform, torch.int32, {"blocks": (rows, width)})
        self.host = self._staged.host["blocks"]
        self._entries = self.host.data
        self.device = self._staged.device["blocks"]
        self.window = window
        self.block_size = block_size
        # By row: the list that it was written from, and its length then. Such a list only ever grows.
        self._sources: list[list[int]] = [[]] * rows
        self._counts = [0] * rows
        # By row: the columns before this one are behind the window, and hold PADDING_BLOCK.
        self._first_columns = [0] * rows
        # By row: the columns that differ from the device's copy.
        self._changed: dict[int, range] = {}

    def slide_window(self, positions: list[int]) -> None:
        """Blanks the columns that steps from these positions on do not read. Their blocks may be freed."""
        for row, position in enumerate(positions):
            first = first_needed_block(position, self.window, self.block_size)
            before = self._first_columns[row]
            if first == before:
                continue
            if first > before:
                self.host[row, before:first] = PADDING_BLOCK
            else:
                # The row held later drafts of the same sequence.
                self.host[row, first:before] = self._sources[row][first:before]
            self._note_change(row, min(first, before), max(first, before))
            self._first_columns[row] = first

    def upload(self) -> None:
        if not self._changed:
            return
        width = self.host.shape[1]
        parts: list[slice] = []
        for row, columns in sorted(self._changed.items()):
            start = row * width + columns.start
            if row - 1 in self._changed and start - parts[-1].stop <= _LARGEST_GAP:
                start = parts.pop().start
            parts.append(slice(start, row * width + columns.stop))
        self._staged.upload_parts(parts)
        self._changed.clear()

    def slots(self, rows: NDArray[np.intp], positions: NDArray[np.int32]) -> NDArray[np.int32]:
        columns, offsets = np.divmod(positions, self.block_size)
        slots: NDArray[np.int32] = self.host[rows, columns] * self.block_size + offsets
        return slots

    def slot(self, row: int, position: int) -> int:
        """Like `slots`, for one token and without NumPy."""
        column, offset = divmod(position, self.block_size)
        return self._entries[row, column] * self.block_size + offset

    def write(self, row: int, blocks: list[int]) -> None:
        if blocks is self._sources[row] and len(blocks) == self._counts[row]:
            return
        entries = self.host[row]
        # A prefill holds all its blocks at once, but a chunk's table ends with the chunk.
        stop = min(max(len(blocks), self._counts[row]), len(entries))
        start = self._counts[row]
        if blocks is not self._sources[row]:
            start = 0
            self._first_columns[row] = 0
        entries[start : len(blocks)] = blocks[start : len(entries)]
        entries[len(blocks) : stop] = PADDING_BLOCK
        self._sources[row] = blocks
        self._counts[row] = len(blocks)
        if start < stop:
            self._note_change(row, start, stop)

    def _note_change(self, row: int, start: int, stop: int) -> None:
        if earlier := self._changed.get(row):
            start = min(start, earlier.start)
            stop = max(stop, earlier.stop)
        self._changed[row] = range(start, stop)
