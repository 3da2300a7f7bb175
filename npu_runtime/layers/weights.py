"""Hands a checkpoint's tensors to layers, checked and in the platform's layout."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from npu_runtime.errors import ConfigError
from npu_runtime.platforms.operators import Operators, PackedWeight


@dataclass(frozen=True)
class Weights:
    """The part of a checkpoint under one name prefix."""

    read: Callable[[str], Tensor]
    names: Container[str]
    ops: Operators
    prefix: str = ""

    def under(self, name: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def has(self, name: str) -> bool:
        return self.prefix + name in self.names

    def tensor(self, name: str, *shape: int) -> Tensor:
        name = self.prefix + name
        stored = self.read(name)
        if stored.shape != shape:
            raise ConfigError(
                f"tensor {name} has shape {list(stored.shape)}, but config.json implies {list(shape)}"
            )
        tensor = stored.to(self.ops.dtype)
        if tensor.dtype == torch.float16 and stored.dtype != torch.float16 and tensor.isinf().any():
            raise ConfigError(
                f"tensor {name} overflows float16 (its largest magnitude is {stored.abs().max():.3g}), "
                "so this checkpoint needs bfloat16 or float32"
            )
        return tensor

    def linear(self, outputs: Mapping[str, int], in_features: int, bias: bool = False) -> PackedWeight:
        """Fuses the projections named in `outputs`, with their widths, into one."""
        weights = [self.tensor(f"{name}.weight", width, in_features) for name, width in outputs.items()]
        biases = (
            torch.cat([self.tensor(f"{name}.bias", width) for name, width in outputs.items()])
            if bias
            else None
        )
        return self.ops.pack_linear(torch.cat(weights) if len(weights) > 1 else weights[0], biases)
