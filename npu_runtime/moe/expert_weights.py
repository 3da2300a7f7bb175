"""Reads a layer's experts, whether the checkpoint stacks them or stores each by itself."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from npu_runtime.errors import ConfigError
from npu_runtime.layers.weights import Part, Weights
from npu_runtime.moe.spec import MoeSpec
from npu_runtime.platforms.operands import Experts, Matrix


def load_experts(weights: Weights, spec: MoeSpec, hidden_size: int, by_expert: bool) -> Experts:
    """All ranks share the layer: each takes some whole experts, or some inner features of every expert."""
    ops = weights.ops
    world = weights.groups.world
    count = spec.routing.experts
    held = world.share(count) if by_expert else range(count)
    share = range(spec.inner_size) if by_expert else spec.slice_of(world)
    first_separate = f"experts.0.{spec.names.projections[0]}.weight"
    is_stacked = weights.has(spec.names.gate_up) or not weights.has(first_separate)
    reader = (_StackedExperts if is_stacked else _SeparateExperts)(weights, spec, hidden_size, share)
    gate_up = ops.pack_experts(weights.finish_stack(map(reader.gate_up, held)), len(held))
    down = ops.pack_experts(weights.finish_stack(map(reader.down, held)), len(held))
    experts = Experts(gate_up, down, held, count, clamp=spec.clamp)
    if not spec.linear_biases:
        return experts
    gate_up_bias, down_bias = reader.biases(held)
    if world.rank and not by_expert:
        # Only the first slice adds this bias, so that the ranks' sum holds it once.
        down_bias = torch.zeros_like(down_bias)
    return replace(
        experts,
        gate_up_bias=ops.place_expert_biases(gate_up_bias, gate_up),
        down_bias=ops.place_expert_biases(down_bias, down),
    )


class _StackedExperts:
    def __init__(self, weights: Weights, spec: MoeSpec, hidden_size: int, share: range) -> None:
        self._weights = weights
        self._names = spec.names
        self._share = share
        self._inner_size = spec.inner_size
        self._gate_up_shape = (spec.routing.experts, 2 * spec.inner_size, hidden_size)
        self._down_shape = (spec.routing.experts, hidden_size, spec.inner_size)
        self._rows_of_share = self._gate_up_rows(share)
        if spec.names.may_be_untransposed:
            stacks = (spec.names.gate_up, spec.names.down)
            shapes = [weights.source.stored_shape(weights.prefix + name) for name in stacks]
            self._names = spec.names._replace(transposed=shapes != [self._gate_up_shape, self._down_shape])

    def gate_up(self, expert: int) -> list[Matrix]:
        features = self._features(expert)
        rows = self._rows_of_share if features == self._share else self._gate_up_rows(features)
        inputs = range(self._gate_up_shape[2])
        return [self._read(self._names.gate_up, self._gate_up_shape, expert, rows, inputs)]

    def down(self, expert: int) -> list[Matrix]:
        rows = range(self._down_shape[1])
        return [self._read(self._names.down, self._down_shape, expert, rows, self._features(expert))]

    def biases(self, held: range) -> tuple[Tensor, Tensor]:
        read = self._weights.tensor
        return (
            read(f"{self._names.gate_up}_bias", *self._gate_up_shape[:2], part=(held, self._rows_of_share)),
            read(f"{self._names.down}_bias", *self._down_shape[:2], part=(held,)),
        )

    def _gate_up_rows(self, features: Sequence[int]) -> Sequence[int]:
        """The stored rows of these features' gates, and then those of their up projections."""
        inner = self._inner_size
        if self._names.interleaved:
            return [2 * row + half for half in (0, 1) for row in features]
        if features == range(inner):
            return range(2 * inner)
        return [*features, *(inner + row for row in features)]

    def _read(
        self, name: str, shape: tuple[int, int, int], expert: int, rows: Sequence[int], inputs: Sequence[int]
    ) -> Matrix:
        weights = self._weights
        own = range(expert, expert + 1)
        if self._names.transposed and weights.has(f"{name}_scale"):
            # A square matrix would not show by its shape which way round it is.
            raise ConfigError(
                f"tensor {weights.prefix}{name} is a stack of quantised experts in an unknown layout; use "
                "the MXFP4 or BF16 checkpoint, or one that stores each expert by itself"
            )
        if not self._names.transposed or weights.source.bits(weights.prefix + name):
            return weights.matrix(name, *shape, part=(own, rows, inputs))
        stored = weights.matrix(name, shape[0], shape[2], shape[1], part=(own, inputs, rows))
        assert isinstance(stored, Tensor)
        return stored.T.contiguous()

    def _features(self, expert: int) -> Sequence[int]:
        part = (range(expert, expert + 1),)
        return self._weights.inner_features(self._names.down, self._down_shape, self._share, part)


class _SeparateExperts:
    def __init__(self, weights: Weights, spec: MoeSpec, hidden_size: int, share: range) -> None:
        self._share = share
        self._has_biases = spec.linear_biases
        self._gate_shape = (spec.inner_size, hidden_size)
        self._down_shape = (hidden_size, spec.inner_size)
        *self._gate_up_names, self._down_name = spec.names.projections
        self._gate_up_weights = _in_one_format(weights, self._gate_up_names, spec.routing.experts)
        self._down_weights = _in_one_format(weights, [self._down_name], spec.routing.experts)

    def gate_up(self, expert: int) -> list[Matrix]:
        part = (self._features(expert),)
        return [
            self._read(self._gate_up_weights, f"experts.{expert}.{name}", self._gate_shape, part)
            for name in self._gate_up_names
        ]

    def down(self, expert: int) -> list[Matrix]:
        part = (range(self._down_shape[0]), self._features(expert))
        return [self._read(self._down_weights, f"experts.{expert}.{self._down_name}", self._down_shape, part)]

    def biases(self, held: range) -> tuple[Tensor, Tensor]:
        inner_size, hidden_size = self._gate_shape
        read = self._down_weights.tensor
        gate_up = [
            read(f"experts.{expert}.{name}.bias", inner_size, part=(self._features(expert),))
            for expert in held
            for name in self._gate_up_names
        ]
        down = [read(f"experts.{expert}.{self._down_name}.bias", hidden_size) for expert in held]
        return torch.stack(gate_up).view(len(held), -1), torch.stack(down)

    def _read(self, weights: Weights, module: str, shape: tuple[int, int], part: Part) -> Matrix:
        if not self._has_biases:
            weights.refuse_bias(module, *shape)
        return weights.matrix(f"{module}.weight", *shape, part=part)

    def _features(self, expert: int) -> Sequence[int]:
        name = f"experts.{expert}.{self._down_name}.weight"
        return self._down_weights.inner_features(name, self._down_shape, self._share)


def _in_one_format(weights: Weights, projections: Sequence[str], count: int) -> Weights:
    """A stack keeps its bits only if all experts on all ranks have them, since ranks exchange tokens."""
    names = (f"experts.{expert}.{projection}.weight" for expert in range(count) for projection in projections)
    return weights if len(set(map(weights.stored_bits, names))) == 1 else replace(weights, kept_bits=())
