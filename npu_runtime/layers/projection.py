"""The projections of attention and MLP layers, which LoRA adapters may change."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from npu_runtime.platforms.linear import Linear
from npu_runtime.platforms.lora import LoraShape, LoraSlots, Segment
from npu_runtime.platforms.operators import Operators

if TYPE_CHECKING:
    from npu_runtime.layers.weights import Outputs, SplitLinear


class LoraTarget(NamedTuple):
    """Says which part of which modules' matrices belongs in a projection's slots on this rank."""

    # Each is named from its layer on, as in layers.0.mlp.up_proj.
    modules: list[str]
    outputs: Sequence["Outputs"]
    in_features: int
    inputs: Sequence[int]
    shape: LoraShape
    slots: LoraSlots


@dataclass(frozen=True)
class LoraTargets:
    """Collects a model's projections while it loads, and gives each its slots."""

    max_loras: int
    max_rank: int
    found: list[LoraTarget] = field(default_factory=list)

    def add(
        self,
        ops: Operators,
        prefix: str,
        outputs: Sequence["Outputs"],
        in_features: int,
        inputs: Sequence[int],
    ) -> LoraSlots:
        layer_prefix = prefix[prefix.index("layers.") :]
        names = [layer_prefix + each.name for each in outputs]
        modules = list(dict.fromkeys(names))
        segments = tuple(
            Segment(len(each.taken), modules.index(name)) for name, each in zip(names, outputs, strict=True)
        )
        shape = LoraShape(self.max_loras, self.max_rank, len(inputs), segments)
        slots = ops.allocate_lora(shape)
        named = [each._replace(name=name) for name, each in zip(names, outputs, strict=True)]
        self.found.append(LoraTarget(modules, named, in_features, inputs, shape, slots))
        return slots

    def module_shapes(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of each module, over all ranks."""
        return {
            each.name: (each.total, target.in_features) for target in self.found for each in target.outputs
        }


@dataclass(frozen=True)
class Projection:
    """A linear layer in any weight format, plus the update of each row's adapter.

    A rank holds the adapter's rows or columns that match its own weights. The update is then split as the
    layer's result is, and needs no collective.
    """

    ops: Operators
    base: "Linear | SplitLinear"
    lora: LoraSlots | None

    def __call__(self, x: Tensor, adapter_slots: Tensor | None = None) -> Tensor:
        if self.lora is None or adapter_slots is None:
            return self.base(x)
        return self.ops.add_lora(self.base(x), x, self.lora, adapter_slots)

    def swiglu(self, x: Tensor, adapter_slots: Tensor | None = None) -> Tensor:
        """For fused gate and up projections. An update must come before the activation."""
        if self.lora is None or adapter_slots is None:
            return self.ops.linear_swiglu(x, self.base)
        return self.ops.swiglu(self(x, adapter_slots))
