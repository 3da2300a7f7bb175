"""Hands this rank's part of a checkpoint's tensors to layers, checked and in the platform's layout."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from npu_runtime.distributed.groups import Groups
from npu_runtime.errors import ConfigError
from npu_runtime.layers.quantisation import join_outputs, quantise
from npu_runtime.platforms.linear import Linear
from npu_runtime.platforms.operands import Int8Matrix, Matrix
from npu_runtime.platforms.operators import Operators
from npu_runtime.platforms.traits import Traits

# The indices to take along each of a tensor's first dimensions.
Part = tuple[Sequence[int], ...]


def take(tensor: Tensor, part: Part) -> Tensor:
    for dimension, indices in enumerate(part):
        if isinstance(indices, range):
            tensor = tensor.narrow(dimension, indices.start, len(indices))
        else:
            tensor = tensor.index_select(dimension, torch.tensor(indices))
    return tensor


class TensorSource(ABC):
    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def read(self, name: str, shape: tuple[int, ...], part: Part) -> Tensor:
        """Reads a part of a tensor of this shape, and dequantises it if it is stored quantised."""

    def is_int8(self, name: str) -> bool:
        return False

    def read_int8(self, name: str, shape: tuple[int, ...], part: Part) -> Int8Matrix:
        """Reads a part as int8, and quantises it if need be. A part of a stack stays three-dimensional."""
        stored = self.read(name, shape, part)
        matrix = quantise(stored.flatten(0, -2))
        return Int8Matrix(matrix.values.view(stored.shape), matrix.scales.view(stored.shape[:-1]))

    def added_bias(self, module: str, shape: tuple[int, ...]) -> Tensor | None:
        """Returns a quantised module's whole bias, in floats. Smoothing can give any module a bias."""
        return None


class Precision(Enum):
    """The format in which a matrix is handed to the platform."""

    FLOAT = "float"
    STORED = "int8 if the checkpoint's is"
    INT8 = "int8"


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
    precision: Precision = Precision.STORED
    int8_vocabulary: bool = False
    prefix: str = ""

    @classmethod
    def of(cls, source: TensorSource, ops: Operators, groups: Groups, traits: Traits) -> "Weights":
        precision = Precision.INT8 if traits.config.quantization == "int8" else Precision.STORED
        return cls(source, ops, groups, precision, traits.int8_vocabulary)

    def under(self, name: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def in_float(self) -> "Weights":
        """Keeps matrices in floats, where int8 would change a routing choice or add up over a sequence."""
        return replace(self, precision=Precision.FLOAT)

    def for_vocabulary(self) -> "Weights":
        return self if self.int8_vocabulary else self.in_float()

    def has(self, name: str) -> bool:
        return self.source.has(self.prefix + name)

    def is_int8(self, name: str) -> bool:
        if self.precision is Precision.STORED:
            return self.source.is_int8(self.prefix + name)
        return self.precision is Precision.INT8

    def exact(self, name: str, *shape: int, part: Part = ()) -> Tensor:
        """Reads a tensor in float32."""
        return self.source.read(self.prefix + name, shape, part).float()

    def tensor(self, name: str, *shape: int, part: Part = ()) -> Tensor:
        """Reads a tensor in the model's dtype."""
        name = self.prefix + name
        stored = self.source.read(name, shape, part)
        tensor = stored.to(self.ops.dtype)
        if tensor.dtype == torch.float16 and stored.dtype != torch.float16 and tensor.isinf().any():
            raise ConfigError(
                f"tensor {name} overflows float16 (its largest magnitude is {stored.abs().max():.3g}), "
                "so this checkpoint needs bfloat16 or float32"
            )
        return tensor

    def matrix(self, name: str, *shape: int, part: Part = ()) -> Matrix:
        """Reads a weight as int8 or in the model's dtype, as `precision` says."""
        if self.is_int8(name):
            return self.source.read_int8(self.prefix + name, shape, part)
        return self.tensor(name, *shape, part=part)

    def added_bias(self, module: str, *shape: int) -> Tensor | None:
        return self.source.added_bias(self.prefix + module if module else self.prefix[:-1], shape)

    def refuse_bias(self, module: str, *shape: int) -> None:
        if self.added_bias(module, *shape) is not None:
            raise ConfigError(
                f"smoothing has given {self.prefix}{module} a bias, which is not supported in that layer; "
                "quantise the model with a symmetric smoothing method"
            )

    def linear(self, outputs: Sequence[Outputs], in_features: int, bias: bool = False) -> Linear:
        """Loads these projections, which share an input, as one fused linear layer."""
        weight = join_outputs(
            [
                self.matrix(f"{name}.weight", total, in_features, part=(taken,))
                for name, total, taken in outputs
            ],
            self.ops.dtype,
        )
        return self.ops.pack_linear(weight, self._bias(outputs, in_features, bias))

    def partial_linear(self, name: str, shape: tuple[int, int], inputs: range, bias: bool = False) -> Linear:
        """Loads a row-parallel layer over these inputs. The ranks' outputs add up to the whole layer's."""
        weight = self.matrix(f"{name}.weight", *shape, part=(range(shape[0]), inputs))
        # Only the first rank adds the bias, so that the sum holds it once.
        if self.groups.tensor.rank:
            return self.ops.pack_linear(weight, None)
        return self.ops.pack_linear(weight, self._bias([Outputs.all(name, shape[0])], shape[1], bias))

    def _bias(self, outputs: Sequence[Outputs], in_features: int, in_config: bool) -> Tensor | None:
        added = [self.added_bias(name, total, in_features) for name, total, _ in outputs]
        if not in_config and all(bias is None for bias in added):
            return None

        def rows_of(projection: Outputs, bias: Tensor | None) -> Tensor:
            name, total, taken = projection
            if bias is not None:
                return take(bias, (taken,))
            # ModelSlim may keep a bias only inside `quant_bias`, and this one has turned out to be zero.
            if in_config and not self.has(f"{name}.quant_bias"):
                return self.tensor(f"{name}.bias", total, part=(taken,))
            return torch.zeros(len(taken), dtype=self.ops.dtype)

        return torch.cat(list(map(rows_of, outputs, added)))
