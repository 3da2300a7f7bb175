"""Gated DeltaNet. A program walks through one sequence, so decode, drafts and prefill share a kernel."""

import triton
import triton.language as tl
from torch import Tensor

from npu_runtime.platforms.cuda.kernels.launches import stretches
from npu_runtime.platforms.operands import Decay, DeltaHeads
from npu_runtime.platforms.pytorch.recurrence import NORM_EPSILON
from npu_runtime.step import Step

_NORM_EPSILON = tl.constexpr(NORM_EPSILON)
# Above this, softplus is its argument in float32.
_SOFTPLUS_LIMIT = tl.constexpr(20.0)
_STEP_ARGUMENTS = ["query_ends", "state_slots", "row_slots", "first_sequence", "verified_tokens"]


@triton.jit
def _inputs_at(
    index: tl.tensor,
    inside: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    window_end: tl.tensor,
    channels: tl.constexpr,
) -> tl.tensor:
    """A negative index is before the step, in the window."""
    earlier = tl.load(window_end + index * channels, inside & (index < 0), 0)
    return tl.where(index < 0, earlier, tl.load(x + index * stride, inside & (index >= 0), 0))


@triton.jit(do_not_specialize=_STEP_ARGUMENTS)
def _convolve(
    x: tl.tensor,
    weight: tl.tensor,
    window: tl.tensor,
    out: tl.tensor,
    query_ends: tl.tensor,
    state_slots: tl.tensor,
    row_slots: tl.tensor,
    first_sequence: tl.tensor,
    verified_tokens: tl.tensor,
    stride: tl.tensor,
    channels: tl.constexpr,
    kept: tl.constexpr,
    padded_kept: tl.constexpr,
    token_tile: tl.constexpr,
    channel_tile: tl.constexpr,
) -> None:
    channel = tl.program_id(0) * channel_tile + tl.arange(0, channel_tile)[None, :]
    is_channel = channel < channels
    sequence = first_sequence + tl.program_id(1)
    begin = tl.load(query_ends + sequence - 1, sequence > 0, 0)
    length = tl.load(query_ends + sequence) - begin
    slot = tl.load(state_slots + sequence).to(tl.int64)
    inputs = x + begin.to(tl.int64) * stride + channel
    window_end = window + (slot + 1) * kept * channels + channel
    for first_token in range(0, length, token_tile):
        token = first_token + tl.arange(0, token_tile)[:, None]
        inside = is_channel & (token < length)
        total = tl.zeros([token_tile, channel_tile], tl.float32)
        for tap in tl.static_range(kept + 1):
            seen = _inputs_at(token + tap - kept, inside, inputs, stride, window_end, channels)
            total += seen.to(tl.float32) * tl.load(weight + tap * channels + channel, is_channel, 0).to(
                tl.float32
            )
        tl.store(out + (begin + token).to(tl.int64) * channels + channel, total * tl.sigmoid(total), inside)

    # With drafts, the window after each token is kept. The first token's window overwrites the old window,
    # which the others are made from, so the loop runs backwards.
    has_drafts = begin < verified_tokens
    place = tl.arange(0, padded_kept)[:, None]
    is_kept = is_channel & (place < kept)
    for back in range(tl.where(has_drafts, length, 1)):
        end = length - back
        target = tl.where(has_drafts, tl.load(row_slots + begin + end - 1, has_drafts, 0), slot)
        latest = _inputs_at(end - kept + place, is_kept, inputs, stride, window_end, channels)
        # Other threads may still be reading the old window.
        tl.debug_barrier()
        tl.store(window + (target * kept + place) * channels + channel, latest, is_kept)


def causal_conv1d(x: Tensor, weight: Tensor, window: Tensor, step: Step) -> Tensor:
    _, kept, channels = window.shape
    out = x.new_empty(x.shape)
    for stretch in stretches(step.host_query_ends):
        token_tile, channel_tile = (1, 512) if stretch.is_short else (64, 32)
        _convolve[triton.cdiv(channels, channel_tile), stretch.sequences](
            x,
            weight,
            window,
            out,
            step.query_ends,
            step.state_slots,
            step.row_slots,
            stretch.first_sequence,
            step.verified_tokens,
            x.stride(0),
            channels,
            kept,
            triton.next_power_of_2(kept),
            token_tile,
            channel_tile,
        )
    return out


@triton.jit
def _load_unit_vector(head: tl.tensor, size: tl.constexpr, padded_size: tl.constexpr) -> tl.tensor:
    feature = tl.arange(0, padded_size)[None, :]
    wide = tl.load(head + feature, feature < size, 0).to(tl.float32)
    return wide * tl.rsqrt(tl.sum(wide * wide, 1) + _NORM_EPSILON)[:, None]


@triton.jit(do_not_specialize=[*_STEP_ARGUMENTS, "a", "b", "a_stride", "b_stride"])
def _delta_rule(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    negative_rates: tl.tensor,
    biases: tl.tensor,
    matrices: tl.tensor,
    out: tl.tensor,
    query_ends: tl.tensor,
    state_slots: tl.tensor,
    row_slots: tl.tensor,
    first_sequence: tl.tensor,
    verified_tokens: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    a_stride: tl.tensor,
    b_stride: tl.tensor,
    key_heads: tl.constexpr,
    key_size: tl.constexpr,
    heads: tl.constexpr,
    value_size: tl.constexpr,
    padded_key_size: tl.constexpr,
    value_tile: tl.constexpr,
    may_have_drafts: tl.constexpr,
) -> None:
    """Each row of a head's matrix changes by itself, so a program keeps some rows in registers."""
    row = tl.program_id(0) * value_tile + tl.arange(0, value_tile)
    is_row = row < value_size
    head = tl.program_id(1)
    sequence = first_sequence + tl.program_id(2)
    begin = tl.load(query_ends + sequence - 1, sequence > 0, 0).to(tl.int64)
    end = tl.load(query_ends + sequence).to(tl.int64)
    slot = tl.load(state_slots + sequence).to(tl.int64)
    feature = tl.arange(0, padded_key_size)[None, :]
    inside = is_row[:, None] & (feature < key_size)
    own = matrices + (head * value_size + row[:, None]) * key_size + feature
    slot_size = heads * value_size * key_size
    state = tl.load(own + slot * slot_size, inside, 0)
    key_offset = head // (heads // key_heads) * key_size
    negative_rate = tl.load(negative_rates + head)
    bias = tl.load(biases + head)
    has_drafts = begin < verified_tokens
    for token in range(begin, end):
        queries = _load_unit_vector(query + token * query_stride + key_offset, key_size, padded_key_size)
        keys = _load_unit_vector(key + token * key_stride + key_offset, key_size, padded_key_size)
        values = tl.load(value + token * value_stride + head * value_size + row, is_row, 0).to(tl.float32)
        forgetting = tl.load(a + token * a_stride + head).to(tl.float32) + bias
        strength = tl.sigmoid(tl.load(b + token * b_stride + head).to(tl.float32))
        softplus = tl.where(forgetting > _SOFTPLUS_LIMIT, forgetting, tl.log(1 + tl.exp(forgetting)))
        state *= tl.exp(negative_rate * softplus)
        state += (strength * (values - tl.sum(state * keys, 1)))[:, None] * keys
        recalled = tl.sum(state * queries, 1) * key_size**-0.5
        tl.store(out + (token * heads + head) * value_size + row, recalled, is_row)
        if may_have_drafts and has_drafts:
            tl.store(own + tl.load(row_slots + token).to(tl.int64) * slot_size, state, inside)
    if begin >= verified_tokens:
        tl.store(own + slot * slot_size, state, inside)


def gated_delta_rule(heads: DeltaHeads, decay: Decay, matrices: Tensor, step: Step) -> Tensor:
    _, key_heads, key_size = heads.key.shape
    _, value_heads, value_size = heads.value.shape
    out = heads.value.new_empty(heads.value.shape)
    for stretch in stretches(step.host_query_ends):
        # A long sequence is bound by the latency of each token, which more programs of one warp shorten.
        value_tile, warps = (32, 4) if stretch.is_short else (4, 1)
        _delta_rule[triton.cdiv(value_size, value_tile), value_heads, stretch.sequences](
            *heads,
            decay.negative_rate,
            decay.bias,
            matrices,
            out,
            step.query_ends,
            step.state_slots,
            step.row_slots,
            stretch.first_sequence,
            step.verified_tokens,
            *(each.stride(0) for each in heads),
            key_heads,
            key_size,
            value_heads,
            value_size,
            triton.next_power_of_2(key_size),
            value_tile,
            stretch.is_short,
            num_warps=warps,
        )
    return out
