"""The interface of the layers that mix a token with earlier ones: attention and recurrence."""

from abc import ABC, abstractmethod
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

from npu_runtime.cache_spec import KvSpec, StateSpec
from npu_runtime.layers.projection import Projection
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
    output: Projection  # of what `mix` returns

    @abstractmethod
    def mix(self, x: Tensor, cache: _Cache, step: Step) -> Tensor:
        """Updates the cache, and returns the heads' outputs side by side."""

    def remember(self, x: Tensor, cache: _Cache, step: Step) -> None:
        """Stores these tokens in the cache, where the layer's output is not needed."""
        self.mix(x, cache, step)
