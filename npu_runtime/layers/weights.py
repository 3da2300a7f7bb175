"""Hands this rank's part of a checkpoint's tensors to layers, checked and in the platform's layout."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from npu_runtime.distributed.groups import Groups
from npu_runtime.errors import ConfigError
from npu_runtime.layers.int4_fusion import align_stack, join_int4
from npu_runtime.layers.projection import LoraTargets, Projection
from npu_runtime.layers.quantisation import fuse_well, join_outputs
from npu_runtime.platforms.linear import Linear
from npu_runtime.platforms.operands import Int4Matrix, Int8Matrix, Matrix, Mxfp4Matrix
from npu_runtime.platforms.operators import Operators
from npu_runtime.platforms.quantisers import quantise_int8
from npu_runtime.platforms.traits import Traits

# The indices to take along each of a tensor's first dimensions.
Part = tuple[Sequence[int], ...]

_BITS_AT_LOAD = {"int8": 8, "int4": 4}


def index_tensor(indices: Sequence[int]) -> Tensor:
    if isinstance(indices, range):
        return torch.arange(indices.start, indices.stop, indices.step)
    # NumPy converts a long list several times as fast as torch does.
    return torch.from_numpy(np.array(indices, np.int64))


def take(tensor: Tensor, part: Part) -> Tensor:
    for dimension, indices in enumerate(part):
        if len(indices) == 1 or (isinstance(indices, range) and indices.step == 1):
            tensor = tensor.narrow(dimension, indices[0] if indices else 0, len(indices))
        else:
            tensor = tensor.index_select(dimension, index_tensor(indices))
    return tensor


def whole_part(part: Part, shape: Sequence[int]) -> Part:
    """Adds the dimensions that `part` leaves out, of which it takes everything."""
    return (*part, *map(range, shape[len(part) :]))


class TensorSource(ABC):
    # Whether the 4-bit experts of a stack may have different groups, so that all must be read to align them.
    groups_may_differ = False

    def loading(self, layers: int, shows_progress: bool) -> AbstractContextManager[None]:
        """Within this context, a decoder reads its layers in their order, which allows reading ahead."""
        return nullcontext()

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def read(self, name: str, shape: tuple[int, ...], part: Part) -> Tensor:
        """Reads a part of a tensor of this shape, and dequantises it if it is stored quantised."""

    def read_as(self, name: str, shape: tuple[int, ...], part: Part, dtype: torch.dtype) -> Tensor:
        """A source may dequantise straight to `dtype`, and not to float32 first."""
        return self.read(name, shape, part).to(dtype)

    def stored_shape(self, name: str) -> tuple[int, ...] | None:
        """For a tensor that may have either of two layouts. None if it is absent, or no file is at hand."""
        return None

    def bits(self, name: str) -> int | None:
        """Returns 8 or 4 for a weight that is stored as integers, and None for any other tensor."""
        return None

    def read_quantised(self, name: str, shape: tuple[int, ...], part: Part) -> Int8Matrix | Int4Matrix:
        """Reads a part of a weight that has `bits`. A part of a stack takes one matrix, which is returned."""
        raise NotImplementedError

    def inputs_by_group(self, name: str, shape: tuple[int, ...], part: Part) -> Sequence[int]:
        """Returns all inputs of a 4-bit weight, in an order that keeps each of its groups together."""
        return range(shape[-1])

    def added_bias(self, module: str, shape: tuple[int, ...], rows: Sequence[int]) -> Tensor | None:
        """Returns these rows of a quantised module's bias, in floats. Smoothing can give any module one."""
        return None


class Outputs(NamedTuple):
    """Some of the `total` outputs of a projection."""

    name: str
    total: int
    taken: Sequence[int]

    @classmethod
    def all(cls, name: str, total: int) -> "Outputs":
        return cls(name, total, range(total))


@dataclass(frozen=True)
class SplitLinear:
    """Projections of one input whose formats need a matmul each."""

    ops: Operators
    parts: list[Linear]

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.concat([part(x) for part in self.parts])


def features_of(heads: range, head_size: int) -> range:
    return range(heads.start * head_size, heads.stop * head_size)


@dataclass(frozen=True)
class Weights:
    """The part of a checkpoint under one name prefix."""

    source: TensorSource
    ops: Operators
    groups: Groups
    # `Traits.fit`, which every finished matrix passes through.
    fit: Callable[[Matrix], Matrix]
    # The bits that float matrices are quantised to, or None if they stay floats.
    bits_at_load: int | None = None
    # A weight that is stored with one of these keeps it. Any other is dequantised.
    kept_bits: tuple[int, ...] = (4, 8)
    int8_vocabulary: bool = False
    int8_cache: bool = False
    prepares_int8_cache: bool = False
    is_early_layer: bool = False
    prefix: str = ""
    # Set for the layers that LoRA adapters may change.
    lora: LoraTargets | None = None

    @classmethod
    def of(cls, source: TensorSource, ops: Operators, groups: Groups, traits: Traits) -> "Weights":
        config = traits.config
        bits = _BITS_AT_LOAD.get(config.quantization or "")
        return cls(
            source,
            ops,
            groups,
            traits.fit,
            bits_at_load=8 if bits == 4 and not traits.holds_int4 else bits,
            int8_vocabulary=traits.int8_vocabulary,
            int8_cache=config.wants_int8_cache,
            prepares_int8_cache=traits.layers_prepare_int8_cache,
        )

    def under(self, name: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def in_float(self) -> "Weights":
        """Keeps matrices in floats, where rounding may change a routing choice or add up over a sequence."""
        return replace(self, bits_at_load=None, kept_bits=())

    def for_vocabulary(self) -> "Weights":
        """The embedding and the logit head lose most from rounding, so they never get 4 bits at load."""
        if self.int8_vocabulary:
            return replace(self, bits_at_load=8 if self.bits_at_load else None)
        return replace(self, bits_at_load=None, kept_bits=(4,))

    def for_attention_inputs(self) -> "Weights":
        """In the early layers, the queries, keys and values cause much of the error of 4 bits at load."""
        return replace(self, bits_at_load=8) if self.is_early_layer and self.bits_at_load else self

    def has(self, name: str) -> bool:
        return self.source.has(self.prefix + name)

    def stored_bits(self, name: str) -> int | None:
        """Returns the bits in which `matrix` reads this weight, or None if it reads floats."""
        bits = self.source.bits(self.prefix + name)
        return bits if bits in self.kept_bits else None

    def is_quantised(self, name: str) -> bool:
        return bool(self.stored_bits(name) or self.bits_at_load)

    def exact(self, name: str, *shape: int, part: Part = ()) -> Tensor:
        """Reads a tensor in float32."""
        return self.source.read(self.prefix + name, shape, part).float()

    def tensor(self, name: str, *shape: int, part: Part = ()) -> Tensor:
        """Reads a tensor in the model's dtype."""
        name = self.prefix + name
        tensor = self.source.read_as(name, shape, part, self.ops.dtype)
        if tensor.dtype == torch.float16 and _has_infinity(tensor):
            largest = self.source.read(name, shape, part).abs().max()
            if largest.isfinite():
                raise ConfigError(
                    f"tensor {name} overflows float16 (its largest magnitude is {largest:.3g}), "
                    "so this checkpoint needs bfloat16 or float32"
                )
        return tensor

    def matrix(self, name: str, *shape: int, part: Part = ()) -> Matrix:
        """Reads a weight, or one matrix of a stack, as it is stored. It must pass through `finish`."""
        if self.stored_bits(name):
            return self.source.read_quantised(self.prefix + name, shape, part)
        if self.bits_at_load:
            # It is quantised from its stored values, which the model's dtype might round or overflow.
            return self.source.read(self.prefix + name, shape, part).flatten(0, -2)
        return self.tensor(name, *shape, part=part).flatten(0, -2)

    def finish(self, matrices: Sequence[Matrix]) -> Matrix:
        """Stacks the rows of these matrices, and quantises floats if the settings ask for that."""
        if self.bits_at_load and any(isinstance(matrix, Int8Matrix) for matrix in matrices):
            # A platform's own quantiser may give a format that cannot be fused with the checkpoint's.
            matrices = [quantise_int8(each) if isinstance(each, Tensor) else each for each in matrices]
        joined = join_outputs(matrices, self.ops.dtype)
        if self.bits_at_load and isinstance(joined, Tensor):
            joined = self.ops.quantise(joined, self.bits_at_load)
        fitted = self.fit(joined)
        if self.bits_at_load and isinstance(fitted, Tensor):
            # The platform lacks the stored format, but the settings ask for one that is not floats.
            if isinstance(joined, Mxfp4Matrix):
                return self.fit(self.ops.quantise(fitted, self.bits_at_load))
            if isinstance(joined, Int8Matrix) and not joined.int8_inputs:
                return self.fit(replace(joined, int8_inputs=True))
        return fitted

    def finish_stack(self, stack: Iterable[Sequence[Matrix]]) -> Iterator[Matrix]:
        """Does `finish` for each expert of a stack, and reads them one at a time where it can."""
        unaligned = []
        for matrices in stack:
            if self.source.groups_may_differ and isinstance(matrices[0], Int4Matrix):
                unaligned.append(join_int4(cast(Sequence[Int4Matrix], matrices)))
            else:
                yield self.finish(matrices)
        if unaligned:
            yield from (self.finish([matrix]) for matrix in align_stack(unaligned))

    def inner_features(
        self, down: str, shape: tuple[int, ...], share: range, part: Part = ()
    ) -> Sequence[int]:
        """Returns this share of an MLP's inner features, in the order that suits its `down` weight.

        An MLP gives the same result with its features in any order. So if the gate and up rows follow the
        reordered groups of a 4-bit `down`, no step has to reorder that projection's input.
        """
        if self.stored_bits(down) != 4:
            return share
        return self.source.inputs_by_group(self.prefix + down, shape, part)[share.start : share.stop]

    def added_bias(self, module: str, *shape: int, rows: Sequence[int] | None = None) -> Tensor | None:
        name = self.prefix + module if module else self.prefix[:-1]
        return self.source.added_bias(name, shape, range(shape[0]) if rows is None else rows)

    def refuse_bias(self, module: str, *shape: int) -> None:
        if self.added_bias(module, *shape) is not None:
            raise ConfigError(
                f"smoothing has given {self.prefix}{module} a bias, which is not supported in that layer; "
                "quantise the model with a symmetric smoothing method"
            )

    def linear(
        self, outputs: Sequence[Outputs], in_features: int, bias: bool = False
    ) -> Linear | SplitLinear:
        """Loads these projections, which share an input, as one fused layer.

        It has several matmuls only if some projections have 4 bits and others another format or order.
        """
        matrices = [
            self.matrix(f"{name}.weight", total, in_features, part=(taken,)) for name, total, taken in outputs
        ]
        cuts = [at for at in range(1, len(matrices)) if not fuse_well(matrices[at - 1], matrices[at])]
        layers = [
            self.ops.pack_linear(
                self.finish(matrices[start:stop]), self._bias(outputs[start:stop], in_features, bias)
            )
            for start, stop in pairwise([0, *cuts, len(matrices)])
        ]
        return layers[0] if len(layers) == 1 else SplitLinear(self.ops, layers)

    def partial_linear(
        self, name: str, shape: tuple[int, int], inputs: Sequence[int], bias: bool = False
    ) -> Linear:
        """Loads a row-parallel layer over these inputs. The ranks' outputs add up to the whole layer's."""
        weight = self.finish([self.matrix(f"{name}.weight", *shape, part=(range(shape[0]), inputs))])
        # Only the first rank adds the bias, so that the sum holds it once.
        if self.groups.tensor.rank:
            return self.ops.pack_linear(weight, None)
        return self.ops.pack_linear(weight, self._bias([Outputs.all(name, shape[0])], shape[1], bias))

    def projection(self, outputs: Sequence[Outputs], in_features: int, bias: bool = False) -> Projection:
        """As `linear`, for projections that an adapter may change."""
        base = self.linear(outputs, in_features, bias)
        return self._adaptable(base, outputs, in_features, range(in_features))

    def partial_projection(
        self, name: str, shape: tuple[int, int], inputs: Sequence[int], bias: bool = False
    ) -> Projection:
        """As `partial_linear`, for a projection that an adapter may change."""
        base = self.partial_linear(name, shape, inputs, bias)
        return self._adaptable(base, [Outputs.all(name, shape[0])], shape[1], inputs)

    def _adaptable(
        self, base: Linear | SplitLinear, outputs: Sequence[Outputs], in_features: int, inputs: Sequence[int]
    ) -> Projection:
        slots = self.lora.add(self.ops, self.prefix, outputs, in_features, inputs) if self.lora else None
        return Projection(self.ops, base, slots)

    def _bias(self, outputs: Sequence[Outputs], in_features: int, in_config: bool) -> Tensor | None:
        added = [self.added_bias(name, total, in_features, rows=taken) for name, total, taken in outputs]
        if not in_config and all(bias is None for bias in added):
            return None

        def rows_of(projection: Outputs, bias: Tensor | None) -> Tensor:
            name, total, taken = projection
            if bias is not None:
                return bias
            # ModelSlim may keep a bias only inside `quant_bias`, and this one has turned out to be zero.
            if in_config and not self.has(f"{name}.quant_bias"):
                return self.tensor(f"{name}.bias", total, part=(taken,))
            return torch.zeros(len(taken), dtype=self.ops.dtype)

        return torch.cat(list(map(rows_of, outputs, added)))


def _has_infinity(tensor: Tensor) -> bool:
    """The extremes show it, and need no second tensor of this size."""
    return not tensor.is_meta and tensor.numel() > 0 and bool(torch.stack(tensor.aminmax()).isinf().any())
