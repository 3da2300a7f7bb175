"""The cache's tensors: allocates them, and carries out the cache manager's commands on them."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from npu_runtime.cache_spec import CacheLayout, CacheSpec, HeadSpec, KvSpec, Sharing, StateSpec
from npu_runtime.layers.mixer import Cache
from npu_runtime.platforms.operands import CacheShape, KvCache, RecurrentState, StateShape
from npu_runtime.platforms.operators import Operators
from npu_runtime.platforms.platform import Platform
from npu_runtime.runner.batch import CacheCommand, ClearState, CopyState, ResetPage
from npu_runtime.runner.cache_sizing import CacheBytes, Overlay
from npu_runtime.runner.staging import Staged
from npu_runtime.speculation.proposer import HeadCache
from npu_runtime.step import PADDING_SLOT, Step

# On a device, this many copies of states share two launches for each tensor. Fewer are cheaper one by one,
# and more would need too large a temporary tensor.
_BATCHED_COPIES = range(3, 17)


class _Tensors(NamedTuple):
    kv: list[KvCache]  # one for each layer of a block table
    states: list[RecurrentState]  # one for each recurrent layer
    # The tensors that those states are views of. A slot is `rows_per_slot` neighbouring rows of each.
    state_buffers: list[RecurrentState]
    rows_per_slot: int


class Caches:
    def __init__(
        self, platform: Platform, spec: CacheSpec, layout: CacheLayout, is_scratch: bool = False
    ) -> None:
        """Scratch caches serve steps whose results are thrown away, so layers of a kind share one tensor."""
        self.spec = spec
        self.layout = layout
        ops = platform.ops
        self._platform = platform
        self._ops = ops
        if layout.sharing is Sharing.OVERLAID:
            tensors = _allocate_overlaid(ops, spec, layout)
        else:
            tensors = _allocate_apart(ops, spec, layout, is_scratch)
        self.kv = tensors.kv
        self.states = tensors.states
        self._state_buffers = tensors.state_buffers
        self._rows_per_slot = tensors.rows_per_slot
        attention = iter([replace(self.kv[tensor], table=table) for table, tensor in spec.kv_places()])
        states = iter(self.states)
        self.layers: list[Cache] = [
            next(attention) if isinstance(layer, KvSpec) else next(states) for layer in spec.layers
        ]
        self.head = _allocate_head(ops, spec.head, layout, is_scratch) if spec.head else None

    def carry_out(self, commands: deque[CacheCommand]) -> None:
        """Empties the queue. A command that is interrupted stays in it, and can be repeated."""
        while commands:
            copies = _independent_copies(commands) if self._platform.is_asynchronous else []
            if len(copies) in _BATCHED_COPIES:
                self._copy_together(copies)
                for _ in copies:
                    commands.popleft()
            else:
                self._carry_out_one(commands[0])
                commands.popleft()

    def erase(self, step: Step, row: int, place: int) -> None:
        """Clears the keys and values of a row's tokens from `place` on, which may hold NaN.

        A kernel may weigh the unused end of a block by 0, and NaN would survive that.
        """
        first = (0, *step.host_query_ends)[row] + place
        end = step.host_query_ends[row]
        for table in range(len(self.layout.windows)):
            slots = step.on_table(table).slots[first:end].clone()
            for cache in self.kv if table else self._all_kv():
                self._clear(cache, slots)
        # A head's entry is made from the token after it, so the entry before these tokens is spoilt too.
        size = self.layout.block_size
        column, offset = divmod(step.host_context_lens[row] - (end - first) - 1, size)
        if self.head and self.layout.has_draft_head and column >= 0:
            self._clear(self.head.layers[0], step.block_table[row, column : column + 1] * size + offset)

    def erase_padding(self) -> None:
        """Clears what padding rows write. A NaN would stay there, and real rows read the padding block."""
        count = self.layout.padding_blocks * self.layout.block_size
        slots = self._ops.place_integers(torch.arange(count, dtype=torch.int32))
        for cache in self._all_kv():
            self._clear(cache, slots)
        self._carry_out_one(ClearState(PADDING_SLOT))
        if self.head and self.head.hidden is not None:
            self.head.hidden[PADDING_SLOT].zero_()

    def _clear(self, cache: KvCache, slots: Tensor) -> None:
        self._ops.clear_kv(cache, slots)
        if cache.index_keys is not None:
            zeros = self._ops.allocate_rows(len(slots), 1, self.spec.index_sizes[0])
            self._ops.write_index_keys(zeros, cache, slots)

    def _all_kv(self) -> list[KvCache]:
        return [*self.kv, *self.head.layers] if self.head else self.kv

    def _carry_out_one(self, command: CacheCommand) -> None:
        match command:
            case ClearState(slot):
                for buffer in self._state_buffers:
                    self._ops.clear_state(buffer, self._rows_of(slot))
            case CopyState(source, target):
                for buffer in self._state_buffers:
                    self._ops.copy_state(buffer, self._rows_of(source), self._rows_of(target))
            case ResetPage(page):
                self._reset_page(page)

    def _rows_of(self, slot: int) -> slice:
        return slice(slot, slot + self._rows_per_slot)

    def _copy_together(self, copies: list[CopyState]) -> None:
        """Copies many states at once, as when sequences of equal length reach a block boundary together."""
        shape = (len(copies) * self._rows_per_slot,)
        rows = Staged(self._platform, torch.int32, {"sources": shape, "targets": shape})
        for name, slots in zip(("sources", "targets"), zip(*copies, strict=True), strict=True):
            rows.host[name][:] = np.add.outer(slots, range(self._rows_per_slot)).ravel()
        rows.upload()
        for buffer in self._state_buffers:
            for table in (buffer.window, buffer.matrices):
                states = table.index_select(0, rows.device["sources"])
                self._ops.write_rows(table, rows.device["targets"], states)

    def _reset_page(self, page: int) -> None:
        blocks = self.layout.blocks_of(page)
        for cache in self._all_kv():
            self._ops.discard_blocks(cache, slice(blocks[0], blocks[-1] + 1))
        for slot in self.layout.slots_of(page):
            for state in self.states:
                self._ops.discard_state(state, slot)


def _independent_copies(commands: deque[CacheCommand]) -> list[CopyState]:
    """The copies at the front of the queue, as far as no two of them touch the same slot."""
    copies = []
    touched: set[int] = set()
    for command in islice(commands, max(_BATCHED_COPIES)):
        if not isinstance(command, CopyState) or not touched.isdisjoint(command):
            break
        copies.append(command)
        touched.update(command)
    return copies


def measure_bytes(ops: Operators, spec: CacheSpec, block_size: int) -> CacheBytes:
    """Allocates one block and one slot, since the platform chooses their dtype and their padding."""
    state = _allocate_state(ops, spec.state_layers[0], 1) if spec.state_layers else None
    block = _allocate_kv(ops, spec.kv, 1, block_size)
    index_keys = _allocate_index_keys(ops, spec.index_sizes[0], block.shape) if spec.index_sizes else None
    head = spec.head
    return CacheBytes(
        kv=block.nbytes - block.scale_bytes,
        kv_scales=block.scale_bytes,
        matrices=state.matrices.nbytes if state else 0,
        conv_window=state.window.nbytes if state else 0,
        head_kv=head.layers * _allocate_kv(ops, head.kv, 1, block_size).nbytes if head else 0,
        head_hidden=ops.allocate_rows(1, head.hidden_size).nbytes if head and head.hidden_size else 0,
        index_keys=0 if index_keys is None else index_keys.nbytes,
    )


def _allocate_kv(ops: Operators, spec: KvSpec, blocks: int, block_size: int) -> KvCache:
    shape = CacheShape(blocks, block_size, spec.kv_heads, spec.head_size, spec.rope_size, spec.int8)
    return _with_index_keys(ops, ops.allocate_kv(shape), spec)


def _allocate_head(ops: Operators, spec: HeadSpec, layout: CacheLayout, is_scratch: bool) -> HeadCache:
    blocks = layout.padding_blocks + layout.num_blocks
    kv: list[KvCache] = []
    for _ in range(spec.layers):
        kv.append(kv[0] if is_scratch and kv else _allocate_kv(ops, spec.kv, blocks, layout.block_size))
    return HeadCache(kv, ops.allocate_rows(layout.slot_rows, spec.hidden_size) if spec.hidden_size else None)


def _with_index_keys(ops: Operators, cache: KvCache, spec: KvSpec) -> KvCache:
    if not spec.index_size:
        return cache
    return replace(cache, index_keys=_allocate_index_keys(ops, spec.index_size, cache.shape))


def _allocate_index_keys(ops: Operators, size: int, beside: CacheShape) -> Tensor:
    return ops.allocate_index_keys(CacheShape(beside.blocks, beside.block_size, 1, size))


def _allocate_state(ops: Operators, spec: StateSpec, slots: int) -> RecurrentState:
    return ops.allocate_state(
        StateShape(slots, spec.taps, spec.channels, spec.value_heads, spec.key_size, spec.value_size)
    )


def _allocate_apart(ops: Operators, spec: CacheSpec, layout: CacheLayout, is_scratch: bool) -> _Tensors:
    blocks = layout.padding_blocks + layout.num_blocks
    kv: list[KvCache] = []
    for _ in range(spec.layers_per_table):
        kv.append(kv[0] if is_scratch and kv else _allocate_kv(ops, spec.kv, blocks, layout.block_size))
    if spec.index_sizes:
        kv = [_with_index_keys(ops, cache, layer) for cache, layer in zip(kv, spec.kv_layers, strict=True)]
    states: list[RecurrentState] = []
    for layer in spec.state_layers:
        states.append(states[0] if is_scratch and states else _allocate_state(ops, layer, layout.slot_rows))
    return _Tensors(kv, states, state_buffers=states, rows_per_slot=1)


def _allocate_overlaid(ops: Operators, spec: CacheSpec, layout: CacheLayout) -> _Tensors:
    """Each attention layer's keys and values share one buffer with the matrices of a few recurrent layers."""
    overlay = Overlay.of(spec, measure_bytes(ops, spec, layout.block_size), layout.padding_blocks)
    kv = _allocate_kv(ops, spec.kv, 1, layout.block_size)
    state = _allocate_state(ops, spec.state_layers[0], 1)
    rows = overlay.total_rows(layout.block_pages)
    shape = replace(kv.shape, blocks=layout.padding_blocks + layout.num_blocks)
    tensors = _Tensors([], [], [], overlay.layers)
    for _ in range(spec.layers_per_table):
        matrices = ops.zeros((rows, *state.matrices.shape[1:]), state.matrices.dtype)
        keys, values = _views_as_blocks(
            matrices, kv.keys, shape.blocks, overlay.half_ends(layout.block_pages)
        )
        scales = [ops.zeros((shape.blocks, *block.shape[1:]), block.dtype) for block in kv.scales]
        key_scales, value_scales = scales or (None, None)
        tensors.kv.append(KvCache(keys, values, shape, key_scales=key_scales, value_scales=value_scales))
        layers = min(overlay.layers, len(spec.state_layers) - len(tensors.states))
        if not layers:
            continue
        conv_windows = ops.allocate_rows(rows, *state.window.shape[1:])
        tensors.state_buffers.append(RecurrentState(conv_windows, matrices))
        for layer in range(layers):
            # Each layer's view starts one row later, so one slot index serves all of them.
            own = slice(layer, layer + layout.slot_rows)
            tensors.states.append(RecurrentState(conv_windows[own], matrices[own]))
    return tensors


def _views_as_blocks(buffer: Tensor, block: Tensor, count: int, end_rows: list[int]) -> Iterator[Tensor]:
    """For each of these rows of the buffer, `count` blocks like `block` that end there."""
    for end_row in end_rows:
        elements = buffer[:end_row].view(-1)
        if elements.dtype != block.dtype:
            elements = elements.view(block.dtype)
        yield elements[-count * block.numel() :].view(count, *block.shape[1:])
