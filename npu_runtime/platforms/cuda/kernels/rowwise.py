"""Operators that treat each token by itself. They compute in float32, and round once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from npu_runtime.platforms.cuda.kernels.launches import ELEMENTWISE_TILE, heads_in_tile
from npu_runtime.platforms.operands import ClampedSwiglu


@triton.jit
def _rms_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    residual_stride: tl.tensor,
    epsilon: tl.tensor,
    heads: tl.constexpr,
    width: tl.constexpr,
    head_tile: tl.constexpr,
    padded_width: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * head_tile + tl.arange(0, head_tile)[:, None]
    column = tl.arange(0, padded_width)[None, :]
    inside = (head < heads) & (column < width)
    place = (token * heads + head) * width + column
    gains = tl.load(weight + column, column < width).to(tl.float32)
    wide = tl.load(x + token * token_stride + head * head_stride + column, inside, 0).to(tl.float32)
    if residual is not None:
        earlier = tl.load(residual + token * residual_stride + column, inside, 0)
        rounded = (wide + earlier.to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + place, rounded, inside)
        wide = rounded.to(tl.float32)
    factor = tl.rsqrt(tl.sum(wide * wide, 1) / width + epsilon)
    tl.store(out + place, wide * factor[:, None] * gains, inside)


def rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Returns the norm of `x + residual`, and that sum. [T, H, D] heads have no residual."""
    width = x.shape[-1]
    heads = x.shape[1] if x.dim() == 3 else 1
    padded_width = triton.next_power_of_2(width)
    head_tile = heads_in_tile(heads, padded_width)
    out = x.new_empty(x.shape)
    total = x if residual is None else torch.empty_like(out)
    _rms_norm[len(x), triton.cdiv(heads, head_tile)](
        x,
        residual,
        weight,
        out,
        total,
        x.stride(0),
        x.stride(-2),
        0 if residual is None else residual.stride(0),
        epsilon,
        heads,
        width,
        head_tile,
        padded_width,
        num_warps=min(max(padded_width // 512, 4), 16),
    )
    return out, total


@triton.jit
def _gate(
    x: tl.tensor,
    gate: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    gate_stride: tl.tensor,
    width: tl.tensor,
    has_one_gate: tl.constexpr,
    silu: tl.constexpr,
    alpha: tl.constexpr,
    limit: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * tile + tl.arange(0, tile)
    inside = column < width
    values = tl.load(x + token * x_stride + column, inside, 0).to(tl.float32)
    gates = tl.load(gate + token * gate_stride + column * (not has_one_gate), inside, 0).to(tl.float32)
    if limit is not None:
        gates = tl.minimum(gates, limit, tl.PropagateNan.ALL)
        values = tl.clamp(values, -limit, limit, tl.PropagateNan.ALL) + 1
    factors = tl.sigmoid(gates * alpha)
    if silu:
        factors *= gates
    tl.store(out + token * width + column, values * factors, inside)


def gate(x: Tensor, gates: Tensor, silu: bool, clamp: ClampedSwiglu | None = None) -> Tensor:
    tokens, width = x.shape
    alpha, limit = clamp or (1.0, None)
    out = x.new_empty(x.shape)
    _gate[tokens, triton.cdiv(width, ELEMENTWISE_TILE)](
        x,
        gates,
        out,
        x.stride(0),
        gates.stride(0),
        width,
        gates.shape[1] == 1,
        silu,
        alpha,
        limit,
        ELEMENTWISE_TILE,
    )
    return out


def swiglu(x: Tensor, clamp: ClampedSwiglu | None = None) -> Tensor:
    gates, up = x.chunk(2, dim=1)
    return gate(up, gates, True, clamp)


@triton.jit
def _rotate_heads(
    x: tl.tensor,
    head_stride: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    head: tl.tensor,
    heads: tl.constexpr,
    half: tl.constexpr,
) -> None:
    column = tl.arange(0, cos.shape[1])[None, :]
    inside = (head < heads) & (column < half)
    places = x + head * head_stride + column
    first = tl.load(places, inside, 0).to(tl.float32)
    second = tl.load(places + half, inside, 0).to(tl.float32)
    tl.store(places, first * cos - second * sin, inside)
    tl.store(places + half, second * cos + first * sin, inside)


@triton.jit(do_not_specialize=["positions"])
def _rotate(
    query: tl.tensor,
    key: tl.tensor,
    positions: tl.tensor,
    cos_sin: tl.tensor,
    query_token_stride: tl.tensor,
    query_head_stride: tl.tensor,
    key_token_stride: tl.tensor,
    key_head_stride: tl.tensor,
    table_stride: tl.tensor,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    half: tl.constexpr,
    head_tile: tl.constexpr,
    padded_half: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * head_tile + tl.arange(0, head_tile)[:, None]
    column = tl.arange(0, padded_half)[None, :]
    angles = cos_sin + tl.load(positions + token).to(tl.int64) * table_stride + column
    cos = tl.load(angles, column < half, 0).to(tl.float32)
    sin = tl.load(angles + half, column < half, 0).to(tl.float32)
    _rotate_heads(query + token * query_token_stride, query_head_stride, cos, sin, head, heads, half)
    _rotate_heads(key + token * key_token_stride, key_head_stride, cos, sin, head, kv_heads, half)


def rotate_in_place(query: Tensor, key: Tensor, positions: Tensor, cos_sin: Tensor) -> None:
    half = cos_sin.shape[1] // 2
    padded_half = triton.next_power_of_2(half)
    head_tile = max(ELEMENTWISE_TILE // padded_half, 1)
    heads = query.shape[1]
    kv_heads = key.shape[1]
    _rotate[len(query), triton.cdiv(max(heads, kv_heads), head_tile)](
        query,
        key,
        positions,
        cos_sin,
        *query.stride()[:2],
        *key.stride()[:2],
        cos_sin.stride(0),
        heads,
        kv_heads,
        half,
        head_tile,
        padded_half,
    )
