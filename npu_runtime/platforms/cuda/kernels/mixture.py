"""Routing and experts. A choice is one expert of one token, and a step reads each chosen expert once."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from npu_runtime.platforms.cuda.kernels import rowwise
from npu_runtime.platforms.cuda.kernels.launches import Chip
from npu_runtime.platforms.cuda.kernels.matmul import RowGroups, multiply
from npu_runtime.platforms.operands import Experts, Routing
from npu_runtime.platforms.pytorch.mixture import LEAST_TOTAL_WEIGHT

# Stands for a merit that is NaN. Such a token still needs distinct experts that exist.
_WORST_MERIT = tl.constexpr(-1e30)
_LEAST_TOTAL_WEIGHT = tl.constexpr(LEAST_TOTAL_WEIGHT)
_CHOICE_TILE = 1024
_COLUMN_TILE = 256


@triton.jit
def _within_best_groups(
    merits: tl.tensor, group_size: tl.constexpr, top_groups: tl.constexpr, padded_groups: tl.constexpr
) -> tl.tensor:
    expert = tl.arange(0, merits.shape[0])[None, :]
    group = tl.arange(0, padded_groups)
    is_member = expert // group_size == group[:, None]
    grouped = tl.where(is_member, merits[None, :], -math.inf)
    best, best_expert = tl.max(grouped, 1, return_indices=True)
    worth = best + tl.max(tl.where(expert == best_expert[:, None], -math.inf, grouped), 1)
    wins_tie = (worth[None, :] == worth[:, None]) & (group[None, :] < group[:, None])
    rank = tl.sum(((worth[None, :] > worth[:, None]) | wins_tie).to(tl.int32), 1)
    is_kept = tl.sum((is_member & (rank < top_groups)[:, None]).to(tl.int32), 0) > 0
    return tl.where(is_kept, merits, -math.inf)


@triton.jit
def _route(
    logits: tl.tensor,
    bias: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    stride: tl.tensor,
    experts: tl.constexpr,
    top_k: tl.constexpr,
    sigmoid: tl.constexpr,
    normalise: tl.constexpr,
    groups: tl.constexpr,
    top_groups: tl.constexpr,
    scale: tl.constexpr,
    padded_experts: tl.constexpr,
    padded_top_k: tl.constexpr,
    padded_groups: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    expert = tl.arange(0, padded_experts)
    exists = expert < experts
    scores = tl.load(logits + token * stride + expert, exists, -math.inf).to(tl.float32)
    if sigmoid:
        scores = tl.sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    merits = scores
    if bias is not None:
        merits += tl.load(bias + expert, exists, 0)
    merits = tl.where(exists, tl.where(merits > _WORST_MERIT, merits, _WORST_MERIT), -math.inf)
    if top_groups < groups:
        merits = _within_best_groups(merits, experts // groups, top_groups, padded_groups)
    place = tl.arange(0, padded_top_k)
    chosen = tl.full([padded_top_k], -1, tl.int32)
    for turn in tl.static_range(top_k):
        best = tl.min(tl.where(merits == tl.max(merits), expert, padded_experts))
        chosen = tl.where(place == turn, best, chosen)
        merits = tl.where(expert == best, -math.inf, merits)
    shares = tl.sum(tl.where(chosen[:, None] == expert[None, :], scores[None, :], 0), 1)
    if normalise:
        shares /= tl.sum(shares) + _LEAST_TOTAL_WEIGHT
    tl.store(weights + token * top_k + place, shares * scale, place < top_k)
    tl.store(ids + token * top_k + place, chosen, place < top_k)


def route(logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    weights = logits.new_empty((len(logits), routing.top_k), dtype=torch.float32)
    ids = torch.empty_like(weights, dtype=torch.int32)
    _route[(len(logits),)](
        logits,
        bias,
        weights,
        ids,
        logits.stride(0),
        routing.experts,
        routing.top_k,
        routing.sigmoid,
        routing.normalise,
        routing.groups,
        routing.top_groups,
        routing.scale,
        *map(triton.next_power_of_2, (routing.experts, routing.top_k, routing.groups)),
        num_warps=1,
    )
    return weights, ids


@triton.jit(do_not_specialize=["ids", "matrices", "counts", "members", "choices", "tokens", "first_held"])
def _group(
    ids: tl.tensor,
    matrices: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    choices: tl.tensor,
    tokens: tl.tensor,
    first_held: tl.tensor,
    held: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """There is a group for each held expert, or else for each choice, if those are fewer.

    In the second case, all choices of one expert go to the group of the first such choice.
    """
    group = tl.program_id(0)
    is_by_choice = choices < held
    matrix = tl.where(is_by_choice, tl.load(ids + group, is_by_choice, 0) - first_held, group)
    count = 0
    earlier = 0
    for first_choice in range(0, choices, tile):
        choice = first_choice + tl.arange(0, tile)
        is_member = tl.load(ids + choice, choice < choices, -1) == matrix + first_held
        is_member = is_member & (choice < choices)
        ones = is_member.to(tl.int32)
        place = count + tl.cumsum(ones) - 1
        tl.store(members + group * tokens + place, choice, is_member & (place < tokens))
        count += tl.sum(ones)
        earlier += tl.sum(tl.where(choice < group, ones, 0))
    is_empty = is_by_choice & ((earlier > 0) | (matrix < 0) | (matrix >= held))
    tl.store(matrices + group, matrix)
    tl.store(counts + group, tl.where(is_empty, 0, tl.minimum(count, tokens)))


@triton.jit(do_not_specialize=["weights", "ids", "first_held"])
def _add_up(
    outputs: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    first_held: tl.tensor,
    held: tl.constexpr,
    width: tl.constexpr,
    top_k: tl.constexpr,
    padded_top_k: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * tile + tl.arange(0, tile)
    place = tl.arange(0, padded_top_k)
    choice = token * top_k + place
    matrix = tl.load(ids + choice, place < top_k, -1) - first_held
    is_held = (matrix >= 0) & (matrix < held)
    shares = tl.load(weights + choice, is_held, 0).to(tl.float32)
    inside = is_held[:, None] & (column < width)[None, :]
    parts = tl.load(outputs + choice[:, None] * width + column[None, :], inside, 0).to(tl.float32)
    tl.store(out + token * width + column, tl.sum(parts * shares[:, None], 0), column < width)


def run_experts(chip: Chip, x: Tensor, weights: Tensor, ids: Tensor, experts: Experts) -> Tensor:
    tokens, top_k = ids.shape
    width = x.shape[1]
    ids = ids.contiguous()
    groups = _group_choices(ids, experts)
    projected = multiply(chip, x, experts.gate_up, experts.gate_up_bias, groups, copies=top_k)
    outputs = multiply(
        chip, rowwise.swiglu(projected, experts.clamp), experts.down, experts.down_bias, groups
    )
    out = x.new_empty(x.shape)
    _add_up[tokens, triton.cdiv(width, _COLUMN_TILE)](
        outputs,
        weights.contiguous(),
        ids,
        out,
        experts.held.start,
        len(experts.held),
        width,
        top_k,
        triton.next_power_of_2(top_k),
        _COLUMN_TILE,
    )
    return out


def _group_choices(ids: Tensor, experts: Experts) -> RowGroups:
    tokens = len(ids)
    choices = ids.numel()
    held = len(experts.held)
    count = min(choices, held)
    # After an all-to-all, each row has one choice, which is a held expert.
    reached = held if choices == tokens else experts.total
    # Popular experts get more than an even share.
    usual_count = min(triton.cdiv(2 * choices, reached), tokens)
    groups = RowGroups(
        ids.new_empty(count), ids.new_empty(count), ids.new_empty((count, tokens)), usual_count
    )
    _group[(count,)](ids, *groups[:3], choices, tokens, experts.held.start, held, _CHOICE_TILE)
    return groups
