"""Flash attention over a paged cache, a latent cache or packed texts, in one kernel.

A program has one KV head of one sequence, and a tile of rows. A row is one query head of one token, so the
heads of a group, and a sequence's drafts, read each key once. Lengths are read on the device, so a graph's
time follows the true contexts. If a launch has too few programs for the chip, each context is split among
several, and a second kernel merges their results.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from npu_runtime.platforms.cuda.kernels.launches import LEAST_TILE, Chip, Stretch, padded, stretches

_LOG2_E = tl.constexpr(math.log2(math.e))
_MOST_SPLITS = 32
_PROGRAMS_PER_PROCESSOR = 2
# A shorter split would cost more to merge than it saves.
_LEAST_SPLIT_KEYS = tl.constexpr(128)
# The many rows of a prefill take longer to merge.
_LEAST_PREFILL_SPLIT_KEYS = 1024
_KEY_TILE_BYTES = 16 << 10
_QUERY_TILE_BYTES = 32 << 10
# Hopper has room for 64 rows and 64 keys of a latent cache, which its fastest instruction needs.
_LARGE_SHARED_BYTES = 200 << 10
_WIDEST_LATENT = 512


class Context(NamedTuple):
    """What the queries of a step attend to."""

    keys: Tensor  # [slots, KV heads, D]
    values: Tensor  # the same, or the rotated keys of a latent cache
    query_ends: Tensor
    host_query_ends: tuple[int, ...]
    lengths: Tensor
    # Without a table, a sequence's keys are in the rows of its own queries.
    block_table: Tensor | None = None
    block_size: int = 1
    key_scales: Tensor | None = None
    value_scales: Tensor | None = None
    window: int = 0
    host_lengths: tuple[int, ...] = ()
    is_causal: bool = True
    is_latent: bool = False


@triton.jit
def _load_tile(
    rows: tl.tensor, is_used: tl.tensor, size: tl.constexpr, padded_size: tl.constexpr
) -> tl.tensor:
    """What is not used reads as zero, since no later mask would cancel a NaN."""
    column = tl.arange(0, padded_size)[None, :]
    return tl.load(rows[:, None] + column, is_used[:, None] & (column < size), 0)


@triton.jit
def _dequantise(tile: tl.tensor, scales: tl.tensor, is_used: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return (tile.to(tl.float32) * tl.load(scales, is_used, 0)[:, None]).to(dtype)


@triton.jit(
    do_not_specialize=[
        "query_ends",
        "lengths",
        "table",
        "table_stride",
        "first_sequence",
        "first_token",
        "window",
        "splits",
        "kv_heads",
    ]
)
def _attend(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    split_outputs: tl.tensor,
    split_log_sums: tl.tensor,
    query_ends: tl.tensor,
    lengths: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    query_token_stride: tl.tensor,
    query_head_stride: tl.tensor,
    key_slot_stride: tl.tensor,
    key_head_stride: tl.tensor,
    value_slot_stride: tl.tensor,
    value_head_stride: tl.tensor,
    first_sequence: tl.tensor,
    first_token: tl.tensor,
    window: tl.tensor,
    splits: tl.tensor,
    scale: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.constexpr,
    size: tl.constexpr,
    padded_size: tl.constexpr,
    rope_size: tl.constexpr,
    padded_rope_size: tl.constexpr,
    block_size: tl.constexpr,
    is_causal: tl.constexpr,
    row_tile: tl.constexpr,
    key_tile: tl.constexpr,
) -> None:
    kv_head = tl.program_id(0) % kv_heads
    split = tl.program_id(0) // kv_heads % splits
    sequence = first_sequence + tl.program_id(1)
    # The last rows see the most keys, so they start first.
    first_row = (tl.num_programs(0) - 1 - tl.program_id(0)) // (kv_heads * splits) * row_tile
    query_begin = tl.load(query_ends + sequence - 1, sequence > 0, 0)
    query_len = tl.load(query_ends + sequence) - query_begin
    length = tl.load(lengths + sequence)
    if first_row >= query_len * group:
        return

    row = first_row + tl.arange(0, row_tile)
    is_real = row < query_len * group
    token = (query_begin + row // group).to(tl.int64)
    head = kv_head * group + row % group
    cached = length - query_len
    query_position = cached + row // group
    query_rows = query + token * query_token_stride + head * query_head_stride
    queries = _load_tile(query_rows, is_real, size, padded_size)
    if rope_size:
        rope_queries = _load_tile(query_rows + size, is_real, rope_size, padded_rope_size)

    reach = tl.where(window > 0, window, length)
    begin = tl.maximum(cached + first_row // group - reach + 1, 0)
    end = length
    if is_causal:
        end = tl.minimum(cached + (first_row + row_tile - 1) // group + 1, length)
    share = tl.maximum(tl.cdiv(end - begin, splits * key_tile) * key_tile, _LEAST_SPLIT_KEYS)
    begin += split * share
    end = tl.minimum(begin + share, end)

    # Scores are in units of log 2.
    peak = tl.full([row_tile], -math.inf, tl.float32)
    total = tl.zeros([row_tile], tl.float32)
    if sinks is not None:
        peak = tl.where(split == 0, tl.load(sinks + head).to(tl.float32) * _LOG2_E, peak)
        total += tl.where(split == 0, 1.0, 0.0)
    sums = tl.zeros([row_tile, padded_size], tl.float32)
    for first_key in range(begin, end, key_tile):
        position = first_key + tl.arange(0, key_tile)
        is_used = position < end
        if table is None:
            slot = (query_begin + position).to(tl.int64)
        else:
            block = tl.load(table + sequence * table_stride + position // block_size, is_used, 0).to(tl.int64)
            slot = block * block_size + position % block_size
        key_rows = keys + slot * key_slot_stride + kv_head * key_head_stride
        value_rows = values + slot * value_slot_stride + kv_head * value_head_stride
        own_keys = _load_tile(key_rows, is_used, size, padded_size)
        if rope_size:
            own_values = _load_tile(value_rows, is_used, rope_size, padded_rope_size)
        else:
            own_values = _load_tile(value_rows, is_used, size, padded_size)
        if key_scales is not None:
            scale_place = (block * kv_heads + kv_head) * block_size + position % block_size
            own_keys = _dequantise(own_keys, key_scales + scale_place, is_used, queries.dtype)
            own_values = _dequantise(own_values, value_scales + scale_place, is_used, queries.dtype)
        scores = tl.dot(queries, own_keys.T, input_precision="ieee")
        if rope_size:
            scores = tl.dot(rope_queries, own_values.T, scores, input_precision="ieee")
            own_values = own_keys
        is_visible = is_used[None, :]
        if is_causal:
            distance = query_position[:, None] - position[None, :]
            is_visible = is_visible & (distance >= 0) & (distance < reach)
        scores = tl.where(is_visible, scores * (scale * _LOG2_E), -math.inf)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        # A row may not have seen a key yet.
        shift = tl.where(new_peak == -math.inf, 0.0, new_peak)
        weights = tl.exp2(scores - shift[:, None])
        fading = tl.exp2(peak - shift)
        total = total * fading + tl.sum(weights, 1)
        sums = tl.dot(weights.to(queries.dtype), own_values, sums * fading[:, None], input_precision="ieee")
        peak = new_peak

    has_keys = total != 0
    total = tl.where(has_keys, total, 1.0)
    column = tl.arange(0, padded_size)[None, :]
    means = sums / total[:, None]
    if split_outputs is None:
        place = token * (kv_heads * group) + head
        tl.store(out + place[:, None] * size + column, means, is_real[:, None] & (column < size))
    else:
        place = ((token - first_token) * (kv_heads * group) + head) * splits + split
        tl.store(split_log_sums + place, peak + tl.log2(total), is_real)
        tl.store(
            split_outputs + place[:, None] * size + column,
            means,
            (is_real & has_keys)[:, None] & (column < size),
        )


@triton.jit(do_not_specialize=["first_row", "splits"])
def _merge(
    split_outputs: tl.tensor,
    split_log_sums: tl.tensor,
    out: tl.tensor,
    first_row: tl.tensor,
    splits: tl.tensor,
    size: tl.constexpr,
    padded_size: tl.constexpr,
    most_splits: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    split = tl.arange(0, most_splits)
    logs = tl.load(split_log_sums + row * splits + split, split < splits, -math.inf)
    means = _load_tile(split_outputs + (row * splits + split) * size, logs != -math.inf, size, padded_size)
    weights = tl.exp2(logs - tl.max(logs))
    column = tl.arange(0, padded_size)
    merged = tl.sum(means * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + (first_row + row) * size + column, merged, column < size)


class _Tiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


def _choose_tiles(chip: Chip, stretch: Stretch, query: Tensor, context: Context) -> _Tiles:
    """The tiles for heads of 128 and latents of 512 in 16 bits come from a sweep on an H100."""
    size = padded(context.keys.shape[2])
    head_bytes = size * query.element_size()
    group = query.shape[1] // context.keys.shape[1]
    has_few_rows = stretch.is_short and stretch.longest * group <= 2 * LEAST_TILE
    is_usual_latent = context.is_latent and size == _WIDEST_LATENT and context.keys.element_size() == 2
    if is_usual_latent and chip.shared_bytes >= _LARGE_SHARED_BYTES:
        return _Tiles(16, 32, warps=4, stages=3) if has_few_rows else _Tiles(64, 64, warps=8, stages=3)
    keys = min(max(_KEY_TILE_BYTES // head_bytes, LEAST_TILE), 64)
    rows = min(max(_QUERY_TILE_BYTES // head_bytes, LEAST_TILE), 128)
    if has_few_rows:
        rows = LEAST_TILE
    elif query.dtype == torch.float32:
        # These products run without tensor cores, and hold their operands in registers.
        rows = min(rows, 2 * LEAST_TILE)
    elif size == 128:
        keys = 32
    stages = chip.stages(2 * keys * head_bytes, rows * head_bytes + _KEY_TILE_BYTES, most=3)
    return _Tiles(rows, keys, 8 if size > 128 and rows > LEAST_TILE else 4, stages)


def _count_splits(chip: Chip, stretch: Stretch, context: Context, programs: int) -> int:
    """A graph fixes this count. Short sequences may be in a graph, so their count ignores the contexts."""
    if context.block_table is None:
        return 1
    splits = min(chip.processors * _PROGRAMS_PER_PROCESSOR // (programs * stretch.sequences), _MOST_SPLITS)
    if not stretch.is_short:
        splits = min(splits, max(context.host_lengths[stretch.first_sequence :]) // _LEAST_PREFILL_SPLIT_KEYS)
    return max(splits, 1)


def attend(chip: Chip, query: Tensor, context: Context, scale: float, sinks: Tensor | None = None) -> Tensor:
    """In a latent cache, a query is its absorbed part and then its rotated part."""
    out = query.new_empty((*query.shape[:2], context.keys.shape[2]))
    for stretch in stretches(context.host_query_ends):
        _launch(chip, stretch, query, context, scale, sinks, out)
    return out


def _launch(
    chip: Chip,
    stretch: Stretch,
    query: Tensor,
    context: Context,
    scale: float,
    sinks: Tensor | None,
    out: Tensor,
) -> None:
    heads = query.shape[1]
    _, kv_heads, size = context.keys.shape
    group = heads // kv_heads
    rope_size = context.values.shape[2] if context.is_latent else 0
    table = context.block_table
    tiles = _choose_tiles(chip, stretch, query, context)
    programs = triton.cdiv(stretch.longest * group, tiles.rows) * kv_heads
    splits = _count_splits(chip, stretch, context, programs)
    split_outputs = None
    split_log_sums = None
    if splits > 1:
        split_log_sums = query.new_empty(stretch.tokens * heads * splits, dtype=torch.float32)
        split_outputs = split_log_sums.new_empty((len(split_log_sums), size))
    _attend[programs * splits, stretch.sequences](
        query,
        context.keys,
        context.values,
        context.key_scales,
        context.value_scales,
        sinks,
        out,
        split_outputs,
        split_log_sums,
        context.query_ends,
        context.lengths,
        table,
        0 if table is None else table.stride(0),
        *query.stride()[:2],
        *context.keys.stride()[:2],
        *context.values.stride()[:2],
        stretch.first_sequence,
        stretch.first_token,
        context.window,
        splits,
        scale,
        kv_heads,
        group,
        size,
        padded(size),
        rope_size,
        padded(rope_size),
        context.block_size,
        context.is_causal,
        tiles.rows,
        tiles.keys,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    if splits > 1:
        first_row = stretch.first_token * heads
        _merge[(stretch.tokens * heads,)](
            split_outputs, split_log_sums, out, first_row, splits, size, padded(size), _MOST_SPLITS
        )
