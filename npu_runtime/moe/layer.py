"""The one mixture-of-experts layer."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from npu_runtime.layers.mlp import GatedMlp, MlpSpec
from npu_runtime.layers.weights import Outputs, Weights
from npu_runtime.moe.expert_weights import load_experts
from npu_runtime.moe.spec import MoeSpec
from npu_runtime.moe.strategies import Dispatcher
from npu_runtime.step import Purpose, Step


class MixtureOfExperts:
    def __init__(self, weights: Weights, spec: MoeSpec, hidden_size: int, dispatcher: Dispatcher) -> None:
        self._ops = ops = weights.ops
        self._routing = spec.routing
        self._dispatcher = dispatcher
        self._rank = weights.groups.world.rank
        count = spec.routing.experts
        self._router = _load_router(weights, spec, hidden_size)
        self._bias = ops.place_exact(weights.exact(spec.names.choice_bias, count)) if spec.biased else None
        self._experts = load_experts(weights, spec, hidden_size, by_expert=dispatcher.plan.ep_size > 1)
        self._shared: GatedMlp | None = None
        self._shared_gate: Callable[[Tensor], Tensor] | None = None
        if shared := spec.shared:
            self._shared = GatedMlp(weights.under(shared.name), MlpSpec(shared.inner_size), hidden_size)
            if shared.gate:
                self._shared_gate = weights.in_float().linear([Outputs.all(shared.gate, 1)], hidden_size)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        ops = self._ops
        routed = self._dispatcher(x, partial(self._route, step.purpose), self._experts, step)
        if self._shared is None:
            return routed
        shared = self._shared(x, step)
        if self._shared_gate is not None:
            shared = ops.gate(shared, self._shared_gate(x), silu=False)
        return ops.add(routed, shared)

    def _route(self, purpose: Purpose, x: Tensor) -> tuple[Tensor, Tensor]:
        weights, ids = self._ops.route(self._router(x), self._routing, self._bias)
        self._dispatcher.load.note(ids)
        if purpose is not Purpose.PROFILE:
            return weights, ids
        # The profile's tokens are all alike. On their own they would fill one rank and leave the others idle.
        first = self._rank * ids.numel()
        in_turn = torch.arange(first, first + ids.numel(), dtype=torch.int32, device=ids.device)
        return weights, (in_turn % self._routing.experts).view(ids.shape)


def _load_router(weights: Weights, spec: MoeSpec, hidden_size: int) -> Callable[[Tensor], Tensor]:
    name = spec.names.router
    count = spec.routing.experts
    if not spec.float32_router:
        return weights.in_float().linear([Outputs.all(name, count)], hidden_size, spec.linear_biases)
    if spec.linear_biases:
        bias: Tensor | None = weights.exact(f"{name}.bias", count)
    else:
        bias = weights.added_bias(name, count, hidden_size)
    return weights.ops.pack_float32_linear(weights.exact(f"{name}.weight", count, hidden_size), bias)
