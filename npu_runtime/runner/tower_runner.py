"""Runs one rank's vision tower between steps, keeps its outputs, and hands them to the steps that need them.

`engine/tower_queue.py` decides which image runs and which outputs are dropped, so all ranks keep the same.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from npu_runtime.models.tower import Slice, Tiles, Tower, place_indices
from npu_runtime.platforms.platform import Platform
from npu_runtime.runner.batch import Batch, Chunk, PlacedImage, TowerOrder, TowerReport
from npu_runtime.runner.tower_sizing import TowerSizes
from npu_runtime.step import ImageRows, Step

_AXES = 3


class _Run:
    def __init__(self, slices: Iterator[Slice], outputs: Tensor) -> None:
        self.slices = slices
        self.outputs = outputs
        self.next_slice = next(slices, None)


class TowerRunner:
    def __init__(self, platform: Platform, tower: Tower, sizes: TowerSizes, cos_sin: Tensor) -> None:
        """`cos_sin` is the decoder's rotary table."""
        self.images = sizes.tower.images
        self.sizes = sizes
        self.has_mrope = bool(tower.spec.mrope_section)
        self._platform = platform
        self._ops = platform.ops
        self._tower = tower
        self._cos_sin = cos_sin
        # By the image's key: [1 + deepstack, tokens, width].
        self._outputs: dict[str, Tensor] = {}
        self._run: _Run | None = None

    def advance(self, order: TowerOrder, pixels: bytearray | None) -> TowerReport:
        """Runs at least one slice, and waits for the device. Only a new image needs its pixels."""
        with self._platform.activate():
            for key in order.dropped:
                del self._outputs[key]
            self._ops.begin_step()
            try:
                if order.is_new:
                    assert pixels
                    # An abandoned run is freed first.
                    self._run = None
                    self._run = self._start(Tiles(*order.tiles), pixels)
                return self._run_slices(order)
            except BaseException:
                self._run = None
                raise
            finally:
                self._ops.begin_step()

    def add_to(self, step: Step, batch: Batch) -> Step:
        """For an eager step without drafts, some of whose chunks have tokens of images."""
        parts: list[ImageRows] = []
        first_row = len(batch.decoding)
        for chunk in batch.chunks:
            parts += filter(None, (self._rows_of(image, chunk, first_row) for image in chunk.images))
            first_row += chunk.end - chunk.begin
        step = replace(step, images=tuple(parts))
        if not self.has_mrope:
            return step
        # Each token gets a row of its own, whose entries come from the decoder's table. So a token of text
        # has the bits that it has in any other step.
        size = self._cos_sin.shape[1]
        entries = _positions_on_axes(batch)[:, self._axis_of_each_column()] * size + np.arange(size)
        table = self._ops.select_rows(self._cos_sin.view(-1, 1), place_indices(self._ops, entries.flatten()))
        rows = place_indices(self._ops, np.arange(len(entries)))
        return replace(step, rotary_positions=rows, cos_sin=table.view(-1, size))

    def _start(self, tiles: Tiles, pixels: bytearray) -> _Run:
        spec = self._tower.spec
        tokens = tiles.number * tiles.rows * tiles.columns
        outputs = self._ops.allocate_rows(1 + len(spec.deepstack), tokens, spec.output_size)
        patches = torch.frombuffer(pixels, dtype=torch.uint8).view(-1, spec.patch_features)
        return _Run(self._tower.slices(patches, tiles, outputs, self.sizes.tokens_at_once), outputs)

    def _run_slices(self, order: TowerOrder) -> TowerReport:
        run = self._run
        assert run
        done = 0
        while run.next_slice and (not done or done + run.next_slice.multiplications <= order.multiplications):
            run.next_slice.run()
            done += run.next_slice.multiplications
            # The slice holds its workspace, which the next may replace.
            run.next_slice = None
            run.next_slice = next(run.slices, None)
            self._ops.begin_step()
        self._platform.fence()()
        if run.next_slice is None:
            self._outputs[order.key] = run.outputs
            self._run = None
        return TowerReport(done, is_finished=self._run is None)

    def _rows_of(self, image: PlacedImage, chunk: Chunk, first_row: int) -> ImageRows | None:
        """Returns None if the chunk has only the text between two of the image's tiles."""
        token_ids = np.array(chunk.sequence.token_ids[image.begin : min(chunk.end, image.end)])
        positions = image.begin + np.flatnonzero(token_ids == self.images.image_token_id)
        earlier = int(np.searchsorted(positions, chunk.begin))
        if earlier == len(positions):
            return None
        rows = place_indices(self._ops, positions[earlier:] - chunk.begin + first_row)
        return ImageRows(rows, self._outputs[image.key][:, earlier : len(positions)])

    def _axis_of_each_column(self) -> NDArray[np.int64]:
        """The pairs take turns among time, row and column, until the latter two have had their counts."""
        pairs = np.arange(self._cos_sin.shape[1] // 2)
        axes = pairs % _AXES
        axes[pairs >= _AXES * np.array(self._tower.spec.mrope_section)[axes]] = 0
        return np.tile(axes, 2)


def _positions_on_axes(batch: Batch) -> NDArray[np.int64]:
    """Each token's time, row and column. They are equal for text."""
    pairs = zip(batch.decoding, batch.positions, strict=True)
    decoding = np.array([position + each.rotary_offset_at(position) for each, position in pairs], np.int64)
    parts = [decoding[:, None].repeat(_AXES, axis=1)]
    for chunk in batch.chunks:
        positions = np.arange(chunk.begin, chunk.end)
        own = (positions + chunk.sequence.rotary_offset_at(chunk.begin))[:, None].repeat(_AXES, axis=1)
        for image in chunk.images:
            after = positions >= image.end
            own[after] = positions[after, None] + image.rotary_offset
            inside = (positions >= image.begin) & ~after
            rows, columns = np.divmod(positions[inside] - image.begin, image.tiles[2])
            start = image.begin + chunk.sequence.rotary_offset_at(image.begin)
            own[inside] = start + np.stack([np.zeros_like(rows), rows, columns], axis=1)
        parts.append(own)
    return np.concatenate(parts)
