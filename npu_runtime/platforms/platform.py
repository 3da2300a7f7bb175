"""What the engine needs from a kind of hardware: operators, graph capture and memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from npu_runtime.config import EngineConfig
from npu_runtime.platforms.operators import Operators
from npu_runtime.step import Step

Forward = Callable[[Step], Tensor]


class Platform(ABC):
    ops: Operators
    default_max_num_seqs = 128
    default_max_num_batched_tokens = 512

    def __init__(self, config: EngineConfig, dtype: torch.dtype) -> None:
        """`dtype` is the one asked for. `ops.dtype` is the one in use, if the hardware lacks that."""
        self.config = config

    @abstractmethod
    def describe(self) -> str:
        """A few words for the start-up log."""

    @abstractmethod
    def block_size(self, head_size: int) -> int:
        """The configured block size if attention can use it, or a default. Raises ConfigError."""

    @abstractmethod
    def cache_budget(self, profile_run: Callable[[], object]) -> int:
        """The bytes left for the KV cache, given the loaded weights and the largest step."""

    @abstractmethod
    def graph_sizes(self, max_sequences: int) -> list[int]:
        """The batch sizes to capture, in ascending order."""

    @abstractmethod
    def capture(self, forward: Forward, step: Step) -> Forward:
        """Records `forward(step)` and returns its replay.

        A replay takes a step with the same tensors, refilled. Its result is valid until the next step.
        """

    def bind_thread(self) -> None:  # noqa: B027
        """Makes the device current for the calling thread."""

    def staging_buffer(self, count: int, dtype: torch.dtype) -> Tensor:
        """Zeroed host memory from which the device copies quickly."""
        return torch.zeros(count, dtype=dtype)

    def mirror(self, staging: Tensor) -> Tensor:
        """The device's side of a staging buffer: the buffer itself where the device is the host."""
        return staging


def spaced_sizes(largest: int, per_doubling: int) -> list[int]:
    """Sizes from 1 to `largest`, with `per_doubling` of them between a power of two and the next."""
    sizes = [1]
    while sizes[-1] < largest:
        power = 1 << (sizes[-1].bit_length() - 1)
        sizes.append(min(sizes[-1] + max(power // per_doubling, 1), largest))
    return sizes
