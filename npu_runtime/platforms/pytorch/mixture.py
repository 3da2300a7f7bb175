"""Routing and experts in static-shape PyTorch. Shapes: T tokens, E experts, K choices for each token."""

from collections.abc import Callable

import torch
from torch import Tensor

from npu_runtime.platforms.matrices import dequantise
from npu_runtime.platforms.operands import ClampedSwiglu, Experts, PackedWeight, Routing
from npu_runtime.platforms.pytorch.int4 import Int4Stack

LEAST_TOTAL_WEIGHT = 1e-20
# As many experts run at a time as keep a temporary tensor to this size.
_SLAB_ELEMENTS = 1 << 26
# Gathering a choice's weights moves them three times.
_GATHER_COST = 3

Activation = Callable[[Tensor], Tensor]


def route(logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    scores = logits.float().sigmoid() if routing.sigmoid else logits.float().softmax(-1)
    merits = scores if bias is None else scores + bias
    if routing.top_groups < routing.groups:
        grouped = merits.unflatten(1, (routing.groups, -1))
        best = grouped.topk(2).values.sum(-1).topk(routing.top_groups).indices
        chosen = (best[..., None] == torch.arange(routing.groups, device=logits.device)).any(1)
        merits = grouped.masked_fill(~chosen[..., None], -torch.inf).flatten(1)
    ids = merits.topk(routing.top_k).indices
    return weigh(scores.gather(1, ids), routing), ids.int()


def weigh(chosen_scores: Tensor, routing: Routing) -> Tensor:
    weights = chosen_scores.float()
    if routing.normalise:
        weights = weights / (weights.sum(-1, keepdim=True) + LEAST_TOTAL_WEIGHT)
    return weights if routing.scale == 1 else weights * routing.scale


def clamped_swiglu(clamp: ClampedSwiglu, x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    gate = gate.clamp(max=clamp.limit)
    return gate * torch.sigmoid(gate * clamp.alpha) * (up.clamp(-clamp.limit, clamp.limit) + 1)


def run_experts(x: Tensor, weights: Tensor, ids: Tensor, experts: Experts, activate: Activation) -> Tensor:
    """Static shapes leave two ways: copy each choice's weights, or run every expert on every token."""
    local_ids = ids - experts.held.start
    if ids.numel() * _GATHER_COST <= len(experts.held):
        return _by_choice(x, weights, local_ids, experts, activate)
    return _by_expert(x, weights, local_ids, experts, activate)


def weighted_sum(outputs: Tensor, weights: Tensor, held: Tensor) -> Tensor:
    """Of [T, K, width] outputs. Those not `held` may be anything, NaN included."""
    kept = outputs.masked_fill(~held[..., None], 0)
    return (kept * weights[..., None]).sum(1).to(outputs.dtype)


def _by_choice(x: Tensor, weights: Tensor, ids: Tensor, experts: Experts, activate: Activation) -> Tensor:
    nearest = ids.clamp(0, len(experts.held) - 1)
    rows = x[:, None].expand(-1, ids.shape[1], -1).reshape(-1, 1, x.shape[1])
    outputs = _run(rows, experts, nearest.flatten(), activate)
    return weighted_sum(outputs.view(*ids.shape, -1), weights, nearest == ids)


def _by_expert(x: Tensor, weights: Tensor, ids: Tensor, experts: Experts, activate: Activation) -> Tensor:
    count, tokens = len(experts.held), len(x)
    matches = ids[:, None] == torch.arange(count, device=x.device)[:, None]
    shares, chosen = (matches * weights[:, None]).sum(-1), matches.any(-1)
    # Dequantised weights are temporary tensors too.
    rows = tokens if experts.gate_up.scales is None else max(tokens, experts.down.in_features)
    at_once = max(_SLAB_ELEMENTS // (rows * max(x.shape[1], experts.gate_up.out_features)), 1)
    total = torch.zeros_like(x)
    for first in range(0, count, at_once):
        slab = slice(first, first + at_once)
        outputs = _run(x.expand(min(at_once, count - first), -1, -1), experts, slab, activate)
        total = total + weighted_sum(outputs.transpose(0, 1), shares[:, slab], chosen[:, slab])
    return total


def _run(rows: Tensor, experts: Experts, chosen: Tensor | slice, activate: Activation) -> Tensor:
    """Runs each of the chosen experts on its own matrix of [chosen, rows, width]."""
    projected = _project(rows, experts.gate_up, experts.gate_up_bias, chosen)
    hidden = activate(projected.flatten(0, 1)).unflatten(0, rows.shape[:2])
    return _project(hidden, experts.down, experts.down_bias, chosen)


def _project(rows: Tensor, stack: PackedWeight, bias: Tensor | None, chosen: Tensor | slice) -> Tensor:
    def select(tensor: Tensor) -> Tensor:
        return tensor[chosen] if isinstance(chosen, slice) else tensor.index_select(0, chosen)

    if isinstance(stack, Int4Stack):
        matrices = stack.widen(select, rows.dtype).mT
    else:
        scales = None if stack.scales is None else select(stack.scales)
        matrices = dequantise(select(stack.data), scales, rows.dtype)
    outputs = torch.bmm(rows, matrices)
    return outputs if bias is None else outputs + select(bias)[:, None]
