"""Top-k, top-p and the random draw, with no sort and no running sum over the whole vocabulary."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from npu_runtime.step import SamplingBatch

_SEARCH_TILE = 16384
_DRAW_TILE = 2048


@triton.jit
def _split_at(
    row: tl.tensor,
    pivot: tl.tensor,
    peak: tl.tensor,
    vocab_size: tl.constexpr,
    by_mass: tl.constexpr,
    tile: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The number or the mass of the logits from `pivot` up, the least of them, and the greatest other."""
    amounts = tl.zeros([tile], tl.float32)
    least_above = tl.full([tile], math.inf, tl.float32)
    most_below = tl.full([tile], -math.inf, tl.float32)
    for first in range(0, vocab_size, tile):
        token = first + tl.arange(0, tile)
        logits = tl.load(row + token, token < vocab_size, -math.inf)
        is_above = (logits >= pivot) & (logits > -math.inf)
        amounts += tl.where(is_above, tl.exp(logits - peak) if by_mass else 1.0, 0.0)
        least_above = tl.minimum(least_above, tl.where(is_above, logits, math.inf))
        most_below = tl.maximum(most_below, tl.where(logits < pivot, logits, -math.inf))
    return tl.sum(amounts), tl.min(least_above), tl.max(most_below)


@triton.jit
def _find_floor(
    row: tl.tensor,
    low: tl.tensor,
    peak: tl.tensor,
    goal: tl.tensor,
    vocab_size: tl.constexpr,
    by_mass: tl.constexpr,
    tile: tl.constexpr,
) -> tl.tensor:
    """The greatest logit from which upwards the number or the mass reaches `goal`.

    Both ends of the bisection move to logits that occur. A 16-bit model has few of those, so it ends soon.
    """
    high = peak
    while low < high:
        middle = low / 2 + high / 2
        pivot = tl.where(middle > low, middle, high)
        amount, least_above, most_below = _split_at(row, pivot, peak, vocab_size, by_mass, tile)
        low = tl.where(amount >= goal, least_above, low)
        high = tl.where(amount >= goal, high, most_below)
    return low


@triton.jit(do_not_specialize=["top_k", "top_p"])
def _find_floors(
    logits: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    floors: tl.tensor,
    vocab_size: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    row = logits + index.to(tl.int64) * vocab_size
    count = tl.load(top_k + index)
    share = tl.load(top_p + index)
    floor = tl.full([], -math.inf, tl.float32)
    if (count < vocab_size) | (share < 1):
        _, _, peak = _split_at(row, math.inf, 0.0, vocab_size, False, tile)
        if count < vocab_size:
            _, floor, _ = _split_at(row, floor, peak, vocab_size, False, tile)
            floor = _find_floor(row, floor, peak, count.to(tl.float32), vocab_size, False, tile)
        if share < 1:
            mass, floor, _ = _split_at(row, floor, peak, vocab_size, True, tile)
            floor = _find_floor(row, floor, peak, share * mass, vocab_size, True, tile)
    tl.store(floors + index, floor)


def top_k_top_p(logits: Tensor, batch: SamplingBatch) -> Tensor:
    rows, vocab_size = logits.shape
    floors = logits.new_empty((rows, 1))
    tile = min(triton.next_power_of_2(vocab_size), _SEARCH_TILE)
    warps = max(tile // 1024, 1)
    _find_floors[(rows,)](
        logits.contiguous(), batch.top_k, batch.top_p, floors, vocab_size, tile, num_warps=warps
    )
    return logits.masked_fill(logits < floors, -torch.inf)


@triton.jit
def _masses_of_tile(
    row: tl.tensor, tile: tl.tensor, vocab_size: tl.constexpr, size: tl.constexpr
) -> tl.tensor:
    token = tile * size + tl.arange(0, size)
    return tl.exp(tl.load(row + token, token < vocab_size, -math.inf))


@triton.jit
def _sum_tiles(logits: tl.tensor, sums: tl.tensor, vocab_size: tl.constexpr, size: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64)
    masses = _masses_of_tile(logits + index * vocab_size, tl.program_id(1), vocab_size, size)
    tl.store(sums + index * tl.num_programs(1) + tl.program_id(1), tl.sum(masses))


@triton.jit
def _first_to_pass(masses: tl.tensor, goal: tl.tensor) -> tl.tensor:
    """If rounding lets no running sum pass the goal, this is the last place that has a mass."""
    place = tl.arange(0, masses.shape[0])
    last = tl.max(tl.where(masses > 0, place, 0))
    return tl.min(tl.where((tl.cumsum(masses) > goal) & (masses > 0), place, last))


@triton.jit(do_not_specialize=["uniform"])
def _draw(
    logits: tl.tensor,
    sums: tl.tensor,
    uniform: tl.tensor,
    tokens: tl.tensor,
    vocab_size: tl.constexpr,
    size: tl.constexpr,
    tiles: tl.constexpr,
    padded_tiles: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    place = tl.arange(0, padded_tiles)
    tile_masses = tl.load(sums + index * tiles + place, place < tiles, 0)
    goal = tl.load(uniform + index) * tl.sum(tile_masses)
    tile = _first_to_pass(tile_masses, goal)
    goal -= tl.sum(tl.where(place < tile, tile_masses, 0))
    masses = _masses_of_tile(logits + index * vocab_size, tile, vocab_size, size)
    tl.store(tokens + index, tile * size + _first_to_pass(masses, goal))


def draw(logits: Tensor, uniform: Tensor) -> Tensor:
    """As `token_choice.draw`, for rows whose largest logit is zero."""
    rows, vocab_size = logits.shape
    logits = logits.contiguous()
    tiles = triton.cdiv(vocab_size, _DRAW_TILE)
    sums = logits.new_empty((rows, tiles))
    tokens = logits.new_empty(rows, dtype=torch.int64)
    _sum_tiles[rows, tiles](logits, sums, vocab_size, _DRAW_TILE)
    _draw[(rows,)](
        logits, sums, uniform, tokens, vocab_size, _DRAW_TILE, tiles, triton.next_power_of_2(tiles)
    )
    return tokens
