"""The pre-norm vision transformer that all towers share.

It runs in slices, and the engine may run steps between any two. So whatever outlasts a slice lies in memory
from `allocate_rows`, which no graph overwrites. The patches of one token follow each other throughout.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from npu_runtime.images.formats import CHANNELS, ImageFormat
from npu_runtime.layers.weights import Outputs, Weights, features_of
from npu_runtime.models.tower_spec import TowerSpec
from npu_runtime.platforms.group import Group
from npu_runtime.platforms.operators import Operators
from npu_runtime.step import TextStep

Indices = NDArray[np.int64]
Merger = Callable[[Tensor], Tensor]


class Slice(NamedTuple):
    multiplications: int  # of all ranks together, so every rank has the same number
    run: Callable[[], None]


class Tiles(NamedTuple):
    """Tiles of one size. Their rows and columns count tokens."""

    number: int
    rows: int
    columns: int


class Places(NamedTuple):
    """Each patch's row and column within its tile, and how many of them a tile has."""

    rows: Indices
    columns: Indices
    height: int
    width: int

    @classmethod
    def of(cls, tiles: Tiles, merge_size: int) -> "Places":
        shape = (*tiles, merge_size, merge_size)
        _, row, column, inner_row, inner_column = np.indices(shape, np.int64).reshape(len(shape), -1)
        rows = row * merge_size + inner_row
        columns = column * merge_size + inner_column
        return cls(rows, columns, tiles.rows * merge_size, tiles.columns * merge_size)

    def part(self, patches: slice) -> "Places":
        return self._replace(rows=self.rows[patches], columns=self.columns[patches])


class _Workspace(NamedTuple):
    stream: Tensor  # [patches, width], the residual stream
    heads: Tensor  # [3, patches, own heads, head size]; attention overwrites the queries with its result
    cos_sin: Tensor | None  # by patch
    step: TextStep  # each tile is a text


class LayerNorm:
    def __init__(self, weights: Weights, width: int, epsilon: float) -> None:
        self._ops = weights.ops
        self._weight = weights.ops.place(weights.tensor("weight", width))
        self._bias = weights.ops.place(weights.tensor("bias", width))
        self._epsilon = epsilon

    def __call__(self, x: Tensor) -> Tensor:
        return self._ops.layer_norm(x, self._weight, self._bias, self._epsilon)


class _Layer:
    def __init__(self, weights: Weights, spec: TowerSpec) -> None:
        self._ops = weights.ops
        self._group = weights.groups.tensor
        self._spec = spec
        names = spec.names
        width = spec.hidden_size
        own = features_of(self._group.share(spec.heads), spec.head_size)
        if len(names.qkv) == 1:
            rows = [part * width + feature for part in range(3) for feature in own]
            projections = [Outputs(names.qkv[0], 3 * width, rows)]
        else:
            projections = [Outputs(name, width, own) for name in names.qkv]
        self._attention_norm, self._mlp_norm = (
            LayerNorm(weights.under(name), width, spec.epsilon) for name in names.norms
        )
        self._qkv = weights.linear(projections, width, bias=True)
        self._output = weights.partial_linear(names.output, (width, width), own, bias=True)
        inner = self._group.share(spec.inner_size)
        self._up = weights.linear([Outputs(names.up, spec.inner_size, inner)], width, bias=True)
        self._down = weights.partial_linear(names.down, (width, spec.inner_size), inner, bias=True)

    def project(self, work: _Workspace, patches: slice) -> None:
        ops = self._ops
        x = self._attention_norm(work.stream[patches])
        fused = self._qkv(x).view(len(x), -1, self._spec.head_size)
        query, key, value = ops.split(fused, [work.heads.shape[2]] * 3)
        if work.cos_sin is not None:
            query, key = ops.rotary(query, key, work.step.positions[: len(x)], work.cos_sin[patches])
        for table, heads in zip(work.heads, (query, key, value), strict=True):
            ops.copy_rows(table[patches].flatten(1), heads.flatten(1))

    def attend(self, work: _Workspace, heads: slice) -> None:
        query, key, value = work.heads[:, :, heads]
        scale = self._spec.head_size**-0.5
        attended = self._ops.packed_attention(query, key, value, work.step, scale, is_causal=False)
        self._ops.copy_rows(query.view(len(query), -1), attended.flatten(1))

    def finish(self, work: _Workspace, patches: slice) -> None:
        ops = self._ops
        x = ops.add(work.stream[patches], self._group.sum(self._output(work.heads[0, patches].flatten(1))))
        inner = ops.linear_gelu(self._mlp_norm(x), self._up, self._spec.has_tanh_gelu)
        ops.copy_rows(work.stream[patches], ops.add(x, self._group.sum(self._down(inner))))


class Tower(ABC):
    """A family adds its positions, and the mergers that make tokens of patches."""

    def __init__(self, weights: Weights, spec: TowerSpec, images: ImageFormat) -> None:
        # It is a small share of most models, and loses more from rounding than their layers do.
        weights = replace(weights.in_float(), lora=None)
        if spec.ranks_sharing(weights.groups.tensor.size) == 1:
            weights = replace(weights, groups=weights.groups._replace(tensor=Group()))
        ops = weights.ops
        self.spec = spec
        self._ops = ops
        self._own_heads = spec.heads // weights.groups.tensor.size
        per_channel = spec.patch_features // CHANNELS
        self._scales, self._shifts = (
            ops.place_exact(torch.tensor(values).repeat_interleave(per_channel))
            for values in (images.scales, images.shifts)
        )
        patches = weights.under(spec.names.patches)
        self._patches = ops.pack_linear(
            self._read_patch_weight(patches).contiguous(), patches.tensor("bias", spec.hidden_size)
        )
        self._positions = ops.place(self._read_positions(weights))
        self._layers = [
            _Layer(weights.under(f"{spec.names.layers}.{index}"), spec) for index in range(spec.layers)
        ]
        self._merger, *self._deepstack_mergers = self._load_mergers(weights)

    @staticmethod
    @abstractmethod
    def merger_parameters(spec: TowerSpec) -> int:
        """Of one merger."""

    @abstractmethod
    def _read_patch_weight(self, weights: Weights) -> Tensor:
        """The convolution as a matrix, whose inputs are [frames, channels, patch_size, patch_size]."""

    @abstractmethod
    def _read_positions(self, weights: Weights) -> Tensor: ...

    @abstractmethod
    def _load_mergers(self, weights: Weights) -> list[Merger]:
        """That of the last layer, and then one for each entry of `deepstack`."""

    @abstractmethod
    def _embed_positions(self, places: Places) -> Tensor: ...

    def _rotary_table(self, places: Places) -> Tensor | None:
        """On the host, with a row for each patch."""
        return None

    def slices(self, pixels: Tensor, tiles: Tiles, outputs: Tensor, tokens_at_once: int) -> Iterator[Slice]:
        """Each slice must have run before the next is asked for.

        `pixels` is [patches, patch_features] bytes on the host. `outputs` is [1 + deepstack, tokens, width].
        """
        tile_tokens = tiles.rows * tiles.columns
        together = max(tokens_at_once // tile_tokens, 1)
        work = None
        for first in range(0, tiles.number, together):
            own = tiles._replace(number=min(together, tiles.number - first))
            places = Places.of(own, self.spec.input.merge_size)
            if work is None or own.number < together:
                # The old one is freed first.
                work = None
                work = self._allocate(places, own.number)
            start = first * tile_tokens
            own_pixels = pixels[start * self.spec.patches_per_token :]
            yield from self._slices_of_tiles(work, places, own_pixels, outputs[:, start:], tokens_at_once)

    def _slices_of_tiles(
        self, work: _Workspace, places: Places, pixels: Tensor, outputs: Tensor, tokens_at_once: int
    ) -> Iterator[Slice]:
        spec = self.spec
        width = spec.hidden_size
        count = len(work.stream)
        at_once = tokens_at_once * spec.patches_per_token
        blocks = [slice(first, min(first + at_once, count)) for first in range(0, count, at_once)]

        def for_each_block(per_patch: int, run: Callable[[slice], None]) -> Iterator[Slice]:
            return (Slice(per_patch * (block.stop - block.start), partial(run, block)) for block in blocks)

        # A slice of attention takes as many heads as cost about a block's matmuls, and at least one.
        per_head = 2 * count * places.height * places.width * spec.head_size * spec.heads // self._own_heads
        heads_at_once = min(max(at_once * spec.layer_parameters // per_head, 1), self._own_heads)
        per_merged = self.merger_parameters(spec) // spec.patches_per_token
        embed = partial(self._embed, work, places, pixels)
        yield from for_each_block(spec.frames * spec.patch_features * width, embed)
        for index, layer in enumerate(self._layers):
            yield from for_each_block(3 * width**2, partial(layer.project, work))
            for first in range(0, self._own_heads, heads_at_once):
                heads = slice(first, first + heads_at_once)
                yield Slice(per_head * heads_at_once, partial(layer.attend, work, heads))
            yield from for_each_block(spec.layer_parameters - 3 * width**2, partial(layer.finish, work))
            if index in spec.deepstack:
                level = spec.deepstack.index(index)
                merge = partial(self._merge, self._deepstack_mergers[level], work, outputs[1 + level])
                yield from for_each_block(per_merged, merge)
        yield from for_each_block(per_merged, partial(self._merge, self._merger, work, outputs[0]))

    def _allocate(self, places: Places, tiles: int) -> _Workspace:
        ops = self._ops
        count = len(places.rows)
        cos_sin = self._rotary_table(places)
        if cos_sin is not None:
            cos_sin = ops.allocate_rows(*cos_sin.shape).copy_(cos_sin)
        return _Workspace(
            ops.allocate_rows(count, self.spec.hidden_size),
            ops.allocate_rows(3, count, self._own_heads, self.spec.head_size),
            cos_sin,
            _equal_texts(ops, tiles, count // tiles),
        )

    def _embed(self, work: _Workspace, places: Places, pixels: Tensor, patches: slice) -> None:
        ops = self._ops
        x = ops.normalise_pixels(pixels[patches], self._scales, self._shifts, work.stream.dtype)
        if self.spec.frames > 1:
            x = ops.concat([x] * self.spec.frames)
        ops.copy_rows(
            work.stream[patches], ops.add(self._patches(x), self._embed_positions(places.part(patches)))
        )

    def _merge(self, merger: Merger, work: _Workspace, output: Tensor, patches: slice) -> None:
        per_token = self.spec.patches_per_token
        tokens = slice(patches.start // per_token, patches.stop // per_token)
        self._ops.copy_rows(output[tokens], merger(work.stream[patches]))


def place_indices(ops: Operators, indices: NDArray[Any]) -> Tensor:
    return ops.place_integers(torch.from_numpy(indices.astype(np.int32)))


def _equal_texts(ops: Operators, count: int, length: int) -> TextStep:
    rows = np.arange(count * length)
    starts = rows[::length]
    positions = place_indices(ops, rows)
    return TextStep(
        token_ids=positions,
        positions=positions,
        owners=place_indices(ops, rows // length),
        query_ends=place_indices(ops, starts + length),
        query_lens=place_indices(ops, np.full(count, length)),
        first_rows=place_indices(ops, starts),
        last_rows=place_indices(ops, starts + length - 1),
        host_query_ends=tuple((starts + length).tolist()),
    )
