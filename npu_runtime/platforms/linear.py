"""The linear layer that `Operators.pack_linear` returns."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from npu_runtime.platforms.operands import PackedWeight


@dataclass(frozen=True)
class Linear(ABC):
    """A platform has one subclass for each weight format that it computes in its own way.

    The format is chosen once, at load, so a step never asks which format a weight has.
    """

    weight: PackedWeight
    bias: Tensor | None

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor:
        """Maps [T, in_features] to [T, out_features]."""
