"""The inputs of the pass in which a head drafts a whole block.

A block is a sequence's last token, called its anchor, and then masks. The pass has two views of the same
tokens. In the first, a block is a run of tokens under the usual causal mask. In the second, each token is a
sequence of its own whose context ends with the block, so causal attention sees the block in both directions.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from npu_runtime.platforms.platform import Platform
from npu_runtime.runner.block_table import BlockTable
from npu_runtime.runner.staging import Staged
from npu_runtime.step import Step

# Fields of Step. The second view has its own of the last kind.
_PER_TOKEN = ("token_ids", "positions", "slots")
_PER_BLOCK = ("anchors", "query_ends", "query_lens", "context_lens")
_PER_LONE_TOKEN = ("positions", "query_ends", "query_lens", "context_lens")


class BlockShape(NamedTuple):
    blocks: int
    drafts: int  # of each block
    anchor_drafts: bool

    @property
    def width(self) -> int:
        return self.drafts + (not self.anchor_drafts)

    def fields(self) -> dict[str, tuple[int]]:
        """The buffers that the pass needs among a step's integers."""
        tokens = (self.blocks * self.width,)
        return {
            **{f"block {name}": tokens for name in _PER_TOKEN},
            **{f"block {name}": (self.blocks,) for name in _PER_BLOCK},
            **{f"lone {name}": tokens for name in _PER_LONE_TOKEN},
            "block last_rows": (self.drafts * self.blocks,),
        }


class BlockPass:
    """`token_ids` has -1 for each mask. `last_rows` has the rows of all first drafts, then of the next."""

    def __init__(self, platform: Platform, shape: BlockShape, integers: Staged, table: BlockTable) -> None:
        """`table` is the step's first."""
        blocks, drafts, _ = shape
        width = shape.width
        self._width = width
        self._host = integers.host
        self._table = table
        self._lone_table = BlockTable(
            platform, blocks * width, table.host.shape[1], table.block_size, table.window
        )
        self._owners = np.arange(blocks).repeat(width)
        self._offsets = np.tile(np.arange(width, dtype=np.int32), blocks)
        self._block_ends = tuple(range(width, blocks * width + 1, width))
        self._lone_ends = tuple(range(1, blocks * width + 1))
        device = integers.device
        names = (*_PER_TOKEN, *_PER_BLOCK, "last_rows")
        self._causal: dict[str, Any] = {name: device[f"block {name}"] for name in names}
        self._lone: dict[str, Any] = {name: device[f"lone {name}"] for name in _PER_LONE_TOKEN}
        host = self._host
        host["block token_ids"][:] = -1
        host["block query_ends"][:] = self._block_ends
        host["block query_lens"][:] = width
        host["block last_rows"][:] = np.add.outer(np.arange(-drafts, 0), self._block_ends).ravel()
        host["lone query_ends"][:] = self._lone_ends
        host["lone query_lens"][:] = 1

    def write_blocks(self, row: int, blocks: list[int]) -> None:
        for token in range(row * self._width, (row + 1) * self._width):
            self._lone_table.write(token, blocks)

    def write(self, step: Step, anchor_positions: NDArray[np.int32]) -> tuple[Step, Step]:
        """The rows after those that have an anchor are padding."""
        host = self._host
        width = self._width
        real = len(anchor_positions) * width
        begins = np.zeros(len(self._owners), np.int32)
        begins[:real] = anchor_positions.repeat(width)
        if self._lone_table.window:
            self._lone_table.slide_window(begins.tolist())
        np.add(begins, self._offsets, out=host["block positions"])
        host["block slots"][:real] = self._table.slots(self._owners[:real], host["block positions"][:real])
        host["block slots"][real:] = np.arange(len(begins) - real)
        host["block context_lens"][:] = begins[::width] + width
        host["lone context_lens"][:] = begins + width
        # Attention may place a window by these. RoPE gets the true positions.
        host["lone positions"][:] = begins + width - 1
        causal = replace(
            step,
            **self._causal,
            depth=width - 1,
            num_prefills=0,
            rotary_positions=None,
            host_query_ends=self._block_ends,
            host_context_lens=tuple(host["block context_lens"].tolist()),
        )
        both_ways = replace(
            causal,
            **self._lone,
            depth=0,
            rotary_positions=causal.positions,
            block_table=self._lone_table.device,
            host_block_table=self._lone_table.host,
            host_query_ends=self._lone_ends,
            host_context_lens=tuple(host["lone context_lens"].tolist()),
        )
        return causal, both_ways

    def upload(self, anchors: list[int]) -> None:
        """Call this before the step's integers are uploaded."""
        host = self._host
        host["block anchors"][: len(anchors)] = anchors
        host["block anchors"][len(anchors) :] = 0
        host["block token_ids"][:: self._width] = host["block anchors"]
        self._lone_table.upload()
