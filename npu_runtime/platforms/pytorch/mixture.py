"""Routing and experts in static-shape PyTorch. Shapes: T tokens, E experts, K choices for each token."""

from collections.abc import Callable

import torch
from torch import Tensor

from npu_runtime.platforms.matrices import dequantise
from npu_runtime.platforms.operands import Experts, PackedWeight, Routing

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
    gate_up, down = (
        _matrices(stack, nearest.flatten(), x.dtype) for stack in (experts.gate_up, experts.down)
    )
    rows = x[:, None].expand(-1, ids.shape[1], -1).reshape(-1, 1, x.shape[1])
    outputs = activate((rows @ gate_up)[:, 0])[:, None] @ down
    return weighted_sum(outputs.view(*ids.shape, -1), weights, nearest == ids)


def _by_expert(x: Tensor, weights: Tensor, ids: Tensor, experts: Experts, activate: Activation) -> Tensor:
    count, tokens = len(experts.held), len(x)
    matches = ids[:, None] == torch.arange(count, device=x.device)[:, None]
    shares, chosen = (matches * weights[:, None]).sum(-1), matches.any(-1)
    # Dequantised int8 weights are temporary tensors too.
    rows = tokens if experts.gate_up.scales is None else max(tokens, experts.down.in_features)
    at_once = max(_SLAB_ELEMENTS // (rows * max(x.shape[1], experts.gate_up.out_features)), 1)
    total = torch.zeros_like(x)
    for first in range(0, count, at_once):
        slab = slice(first, first + at_once)
        gate_up = _matrices(experts.gate_up, slab, x.dtype)
        hidden = activate(torch.bmm(x.expand(len(gate_up), -1, -1), gate_up).flatten(0, 1))
        outputs = hidden.unflatten(0, (-1, tokens)) @ _matrices(experts.down, slab, x.dtype)
        total = total + weighted_sum(outputs.transpose(0, 1), shares[:, slab], chosen[:, slab])
    return total


def _matrices(stack: PackedWeight, chosen: Tensor | slice, dtype: torch.dtype) -> Tensor:
    def select(tensor: Tensor) -> Tensor:
        return tensor[chosen] if isinstance(chosen, slice) else tensor.index_select(0, chosen)

    return dequantise(select(stack.data), None if stack.scales is None else select(stack.scales), dtype)
