"""The one mixture-of-experts layer."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from npu_runtime.layers.mlp import GatedMlp, MlpSpec
from npu_runtime.layers.quantisation import join_outputs
from npu_runtime.layers.weights import Outputs, Part, Weights
from npu_runtime.moe.spec import MoeSpec
from npu_runtime.moe.strategies import Dispatcher
from npu_runtime.platforms.linear import Linear
from npu_runtime.platforms.operands import Experts, Int8Matrix, Matrix
from npu_runtime.step import Purpose, Step


class MixtureOfExperts:
    def __init__(self, weights: Weights, spec: MoeSpec, hidden_size: int, dispatcher: Dispatcher) -> None:
        self._ops = ops = weights.ops
        self._routing = spec.routing
        self._dispatcher = dispatcher
        self._rank = weights.groups.world.rank
        count = spec.routing.experts
        self._router = weights.in_float().linear([Outputs.all(spec.names.router, count)], hidden_size)
        bias_name = f"{spec.names.router}.e_score_correction_bias"
        self._bias = ops.place_exact(weights.exact(bias_name, count)) if spec.biased else None
        self._experts = _load_experts(weights, spec, hidden_size, by_expert=dispatcher.plan.ep_size > 1)
        self._shared: GatedMlp | None = None
        self._shared_gate: Linear | None = None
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


def _load_experts(weights: Weights, spec: MoeSpec, hidden_size: int, by_expert: bool) -> Experts:
    """All ranks share the layer: each takes some whole experts, or some inner features of every expert."""
    world = weights.groups.world
    count = spec.routing.experts
    inner = spec.inner_size
    held = world.share(count) if by_expert else range(count)
    features = range(inner) if by_expert else world.share(inner)
    down_part = (range(hidden_size), features)
    if weights.has(spec.names.gate_up) or not weights.has("experts.0.gate_proj.weight"):
        # Each expert's gate rows are followed by its up rows.
        rows = range(2 * inner) if len(features) == inner else [*features, *(inner + row for row in features)]
        gate_up = _read_stacked(weights, spec.names.gate_up, (count, 2 * inner, hidden_size), held, (rows,))
        down = _read_stacked(weights, spec.names.down, (count, hidden_size, inner), held, down_part)
    else:
        halves = ("gate_proj", "up_proj")
        gate_up = _read_separate(weights, halves, (inner, hidden_size), held, count, (features,))
        down = _read_separate(weights, ("down_proj",), (hidden_size, inner), held, count, down_part)
    pack = weights.ops.pack_experts
    return Experts(pack(gate_up, len(held)), pack(down, len(held)), held, count)


def _read_stacked(
    weights: Weights, name: str, shape: tuple[int, int, int], held: range, part: Part
) -> Iterator[Matrix]:
    """Reads the held experts one at a time, from a tensor that stacks all of them."""
    for expert in held:
        stack = weights.matrix(name, *shape, part=(range(expert, expert + 1), *part))
        yield stack[0] if isinstance(stack, Tensor) else Int8Matrix(stack.values[0], stack.scales[0])


def _read_separate(
    weights: Weights,
    projections: tuple[str, ...],
    shape: tuple[int, int],
    held: range,
    count: int,
    part: Part,
) -> Iterator[Matrix]:
    """Reads the held experts one at a time, each from its own tensors, and fuses their `projections`."""
    modules = [[f"experts.{expert}.{projection}" for projection in projections] for expert in range(count)]
    # A stack is int8 only if all experts are, on any rank, since ranks that exchange tokens must agree.
    if not all(weights.is_int8(f"{module}.weight") for own in modules for module in own):
        weights = weights.in_float()
    for own in modules[held.start : held.stop]:
        for module in own:
            weights.refuse_bias(module, *shape)
        matrices = [weights.matrix(f"{module}.weight", *shape, part=part) for module in own]
        yield join_outputs(matrices, weights.ops.dtype)
