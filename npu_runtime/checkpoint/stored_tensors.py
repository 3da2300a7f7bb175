"""What the reader of a quantised format needs from a checkpoint's files."""

from abc import abstractmethod
from collections.abc import Collection
from contextlib import AbstractContextManager

from torch import Tensor

from npu_runtime.layers.weights import Part, TensorSource

# What is `needed` of a tensor of which only the shape or the dtype matters.
NO_VALUES: Part = ((),)


class StoredTensors(TensorSource):
    @property
    @abstractmethod
    def names(self) -> Collection[str]: ...

    @abstractmethod
    def stored(self, name: str, shape: tuple[int, ...] | None = None, needed: Part = ()) -> Tensor:
        """Returns a whole tensor as it is stored. Only the `needed` part is fetched, so the rest is slow."""


class QuantisedTensors(TensorSource):
    """Reads the weights of one format, and leaves other tensors to the files."""

    def __init__(self, files: StoredTensors) -> None:
        self._files = files

    def loading(self, layers: int, shows_progress: bool) -> AbstractContextManager[None]:
        return self._files.loading(layers, shows_progress)

    def stored_shape(self, name: str) -> tuple[int, ...] | None:
        return self._files.stored_shape(name)
