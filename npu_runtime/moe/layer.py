"""The one mixture-of-experts layer."""

from functools import partial

import torch
from torch import Tensor

from npu_runtime.layers.mlp import GatedMlp, MlpSpec
from npu_runtime.layers.weights import Outputs, Weights
from npu_runtime.moe.spec import MoeSpec
from npu_runtime.moe.strategies import Dispatcher
from npu_runtime.platforms.operands import Experts, PackedWeight
from npu_runtime.step import Purpose, Step


class MixtureOfExperts:
    def __init__(self, weights: Weights, spec: MoeSpec, hidden_size: int, dispatcher: Dispatcher) -> None:
        self._ops = ops = weights.ops
        self._routing, self._dispatcher = spec.routing, dispatcher
        self._rank = weights.groups.world.rank
        count = spec.routing.experts
        self._router = weights.linear([Outputs.all(spec.names.router, count)], hidden_size)
        bias_name = f"{spec.names.router}.e_score_correction_bias"
        self._bias = ops.place_exact(weights.exact(bias_name, count)) if spec.biased else None
        self._experts = _load_experts(weights, spec, hidden_size, by_expert=dispatcher.plan.ep_size > 1)
        self._shared: GatedMlp | None = None
        self._shared_gate: PackedWeight | None = None
        if shared := spec.shared:
            self._shared = GatedMlp(weights.under(shared.name), MlpSpec(shared.inner_size), hidden_size)
            if shared.gate:
                self._shared_gate = weights.linear([Outputs.all(shared.gate, 1)], hidden_size)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        ops = self._ops
        routed = self._dispatcher(x, partial(self._route, step.purpose), self._experts, step.peer_tokens)
        if self._shared is None:
            return routed
        shared = self._shared(x, step)
        if self._shared_gate is not None:
            shared = ops.gate(shared, ops.linear(x, self._shared_gate), silu=False)
        return ops.add(routed, shared)

    def _route(self, purpose: Purpose, x: Tensor) -> tuple[Tensor, Tensor]:
        weights, ids = self._ops.route(self._ops.linear(x, self._router), self._routing, self._bias)
        self._dispatcher.load.note(ids)
        if purpose is not Purpose.PROFILE:
            return weights, ids
        # The profile's tokens are all alike. On their own they would fill one rank and leave the others idle.
        first = self._rank * ids.numel()
        in_turn = torch.arange(first, first + ids.numel(), dtype=torch.int32, device=ids.device)
        return weights, (in_turn % self._routing.experts).view(ids.shape)


def _load_experts(weights: Weights, spec: MoeSpec, hidden_size: int, by_expert: bool) -> Experts:
    """All ranks share the layer: each takes some whole experts, or some inner features of every expert."""
    world, count, inner, names = weights.groups.world, spec.routing.experts, spec.inner_size, spec.names
    held, own = (world.share(count), range(inner)) if by_expert else (range(count), world.share(inner))
    fused = weights.has(names.gate_up) or not weights.has("experts.0.gate_proj.weight")
    gate_up_rows = range(2 * inner) if len(own) == inner else [*own, *(inner + row for row in own)]

    def gate_up(expert: int) -> Tensor:
        if not fused:
            halves = (f"experts.{expert}.{half}_proj.weight" for half in ("gate", "up"))
            return torch.cat([weights.tensor(name, inner, hidden_size, part=(own,)) for name in halves])
        part = (range(expert, expert + 1), gate_up_rows)
        return weights.tensor(names.gate_up, count, 2 * inner, hidden_size, part=part)[0]

    def down(expert: int) -> Tensor:
        part = (range(hidden_size), own)
        if not fused:
            return weights.tensor(f"experts.{expert}.down_proj.weight", hidden_size, inner, part=part)
        return weights.tensor(names.down, count, hidden_size, inner, part=(range(expert, expert + 1), *part))[
            0
        ]

    pack = weights.ops.pack_experts
    return Experts(pack(map(gate_up, held), len(held)), pack(map(down, held), len(held)), held, count)
