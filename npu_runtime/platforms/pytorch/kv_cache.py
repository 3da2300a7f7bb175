"""Writes and reads a KV cache in the plain layout.

Keys and values are [blocks, block size, H, D]. The scales of an int8 cache are [blocks, H, block size].
"""

from typing import NamedTuple

import torch
from torch import Tensor

from npu_runtime.platforms.operands import KvCache, StaticScales

_INT8 = torch.iinfo(torch.int8)


class CachePart(NamedTuple):
    """The keys of a cache, or its values."""

    blocks: Tensor
    token_scales: Tensor | None
    static: StaticScales | None

    def write(self, heads: Tensor, slots: Tensor) -> None:
        """Stores [T, H, D] heads. With a scale for each token, a head's largest magnitude becomes 127."""
        if self.static is not None:
            shifted = heads.float().flatten(1) * self.static.factors + self.static.zero_points
            heads = shifted.round().clamp(_INT8.min, _INT8.max).view(heads.shape)
        elif self.token_scales is not None:
            wide = heads.float()
            scales = wide.abs().amax(-1) / _INT8.max
            block_size = self.blocks.shape[1]
            blocks = slots // block_size
            self.token_scales.transpose(1, 2)[blocks, slots - blocks * block_size] = scales
            heads = (wide / scales.clamp(min=torch.finfo(torch.float32).tiny)[..., None]).round()
        self.blocks.flatten(0, 1)[slots] = heads.to(self.blocks.dtype)

    def read(self, block_ids: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns a copy of these blocks, in floats."""
        blocks = self.blocks.index_select(0, block_ids)
        if self.static is not None:
            floats = blocks.flatten(2).to(dtype).add_(self.static.offsets).mul_(self.static.scales)
            return floats.view(blocks.shape)
        if self.token_scales is not None:
            scales = self.token_scales.index_select(0, block_ids).to(dtype)
            return blocks.to(dtype).mul_(scales.transpose(1, 2)[..., None])
        return blocks

    def read_slots(self, slots: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns the [T, H, D] heads in these slots of a cache without static scales, in floats."""
        heads = self.blocks.flatten(0, 1).index_select(0, slots)
        if self.token_scales is None:
            return heads
        block_size = self.blocks.shape[1]
        blocks = slots // block_size
        scales = self.token_scales.transpose(1, 2)[blocks, slots - blocks * block_size]
        return heads.to(dtype).mul_(scales.to(dtype)[..., None])


def parts_of(cache: KvCache) -> tuple[CachePart, CachePart]:
    """Returns the keys and the values."""
    calibration = cache.calibration
    keys = CachePart(cache.keys, cache.key_scales, None if calibration is None else calibration.keys)
    values = CachePart(cache.values, cache.value_scales, None if calibration is None else calibration.values)
    return keys, values
