"""Hands this rank's part of a checkpoint's tensors to layers, checked and in the platform's layout."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from npu_runtime.distributed.groups import Groups
from npu_runtime.errors import ConfigError
from npu_runtime.platforms.operands import PackedWeight
from npu_runtime.platforms.operators import Operators

# The indices to take along each of a tensor's first dimensions.
Part = tuple[Sequence[int], ...]


class TensorSource(Protocol):
    def has(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...], part: Part) -> Tensor: ...


class Outputs(NamedTuple):
    """Some of the `total` outputs of a projection."""

    name: str
    total: int
    taken: Sequence[int]

    @classmethod
    def all(cls, name: str, total: int) -> "Outputs":
        return cls(name, total, range(total))


def features_of(heads: range, head_size: int) -> range:
    return range(heads.start * head_size, heads.stop * head_size)


@dataclass(frozen=True)
class Weights:
    """The part of a checkpoint under one name prefix."""

    source: TensorSource
    ops: Operators
    groups: Groups
    prefix: str = ""

    def under(self, name: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def has(self, name: str) -> bool:
        return self.source.has(self.prefix + name)

    def exact(self, name: str, *shape: int, part: Part = ()) -> Tensor:
        return self.source.read(self.prefix + name, shape, part).float()

    def tensor(self, name: str, *shape: int, part: Part = ()) -> Tensor:
        name = self.prefix + name
        stored = self.source.read(name, shape, part)
        tensor = stored.to(self.ops.dtype)
        if tensor.dtype == torch.float16 and stored.dtype != torch.float16 and tensor.isinf().any():
            raise ConfigError(
                f"tensor {name} overflows float16 (its largest magnitude is {stored.abs().max():.3g}), "
                "so this checkpoint needs bfloat16 or float32"
            )
        return tensor

    def linear(self, outputs: Sequence[Outputs], in_features: int, bias: bool = False) -> PackedWeight:
        """Fuses these projections of one input into one."""
        weights = [
            self.tensor(f"{name}.weight", total, in_features, part=(taken,)) for name, total, taken in outputs
        ]
        biases = (
            torch.cat([self.tensor(f"{name}.bias", total, part=(taken,)) for name, total, taken in outputs])
            if bias
            else None
        )
        return self.ops.pack_linear(torch.cat(weights) if len(weights) > 1 else weights[0], biases)

    def partial_linear(
        self, name: str, shape: tuple[int, int], inputs: range, bias: bool = False
    ) -> PackedWeight:
        """A projection of only these inputs. The tensor-parallel ranks' results add up to the whole."""
        weight = self.tensor(f"{name}.weight", *shape, part=(range(shape[0]), inputs))
        adds_bias = bias and self.groups.tensor.rank == 0
        return self.ops.pack_linear(weight, self.tensor(f"{name}.bias", shape[0]) if adds_bias else None)
