"""What the layers that look at earlier tokens have in common."""

from abc import ABC, abstractmethod
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

from npu_runtime.cache_spec import KvSpec, StateSpec
from npu_runtime.platforms.operands import KvCache, RecurrentState
from npu_runtime.step import Step

Cache = KvCache | RecurrentState
_Cache = TypeVar("_Cache", KvCache, RecurrentState)


class ModelConstants(NamedTuple):
    """What all of a model's layers share."""

    hidden_size: int
    epsilon: float
    norm_offset: float
    cos_sin: Tensor


class Mixer(ABC, Generic[_Cache]):
    """Holds one tensor-parallel rank's heads. The ranks' outputs add up to the layer's."""

    cache_spec: KvSpec | StateSpec

    @abstractmethod
    def __call__(self, x: Tensor, cache: _Cache, step: Step) -> Tensor: ...

    def remember(self, x: Tensor, cache: _Cache, step: Step) -> None:
        """Only updates the cache."""
        self(x, cache, step)
