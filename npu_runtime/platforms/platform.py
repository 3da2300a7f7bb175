"""What the engine needs from a kind of hardware: operators, graph capture and memory."""

import logging
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from npu_runtime.config import EngineConfig
from npu_runtime.errors import ConfigError
from npu_runtime.platforms.operators import Operators
from npu_runtime.step import EVERY_OPTION, SamplingOptions, Step

logger = logging.getLogger(__name__)

Forward = Callable[[Step], Tensor]


@dataclass(frozen=True)
class ModelShape:
    """What a platform needs to know of a checkpoint before it is loaded."""

    dtype: torch.dtype
    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int


class GraphPlan(NamedTuple):
    """One graph is captured for each size and variant. Both ascend."""

    sizes: list[int]
    variants: tuple[SamplingOptions, ...]


class Survey(NamedTuple):
    facts: dict[str, str]
    problems: list[str]


class Platform(ABC):
    """Its constructor raises ConfigError for a model or a setting that the hardware cannot run."""

    ops: Operators
    block_size: int
    default_max_num_seqs = 128
    default_max_num_batched_tokens = 512
    max_context = sys.maxsize
    max_graphs = sys.maxsize
    # A batch replays the first variant that has all its sampling options, and runs eagerly if none has.
    graph_variants: tuple[SamplingOptions, ...] = (EVERY_OPTION,)
    reads_additional_config: ClassVar[bool] = False

    def __init__(self, config: EngineConfig, model: ModelShape) -> None:
        self.config = config
        self.requested_dtype: torch.dtype = (
            model.dtype if config.dtype == "auto" else getattr(torch, config.dtype)
        )
        self.captures_graphs = config.wants_graphs
        self.requested_graph_sizes = config.compilation_config.cudagraph_capture_sizes
        if config.additional_config and not self.reads_additional_config:
            logger.warning("'additional_config' has no effect on this platform")

    @abstractmethod
    def describe(self) -> str:
        """A few words for the start-up log."""

    @abstractmethod
    def cache_budget(self, profile_run: Callable[[], object]) -> int:
        """The bytes left for the KV cache, given the loaded weights and the largest step."""

    @abstractmethod
    def default_graph_sizes(self, max_sequences: int) -> list[int]: ...

    @abstractmethod
    def capture(self, forward: Forward, step: Step) -> Forward:
        """Records `forward(step)` and returns its replay.

        A replay takes a step with the same tensors, refilled. Its result is valid until the next step.
        """

    def plan_graphs(self, max_sequences: int) -> GraphPlan:
        if not self.captures_graphs:
            return GraphPlan([], ())
        requested = sorted({min(size, max_sequences) for size in self.requested_graph_sizes})
        if len(requested) > self.max_graphs:
            raise ConfigError(
                f"model.json asks for {len(requested)} graph sizes, but this device has room for "
                f"{self.max_graphs} graphs of this model; list fewer"
            )
        sizes, variants = requested or self.default_graph_sizes(max_sequences), self.graph_variants
        if len(sizes) * len(variants) > self.max_graphs:
            variants = variants[-1:]
        keep_every = -(-len(sizes) // self.max_graphs)
        return GraphPlan(sorted(sizes[::-keep_every]), variants)

    def activate(self) -> AbstractContextManager[object]:
        """Makes the device current for the calling thread. All work on its tensors happens inside."""
        return nullcontext()

    def staging_buffer(self, count: int, dtype: torch.dtype) -> Tensor:
        """Zeroed host memory from which the device copies without making the host wait."""
        return torch.zeros(count, dtype=dtype)

    def mirror(self, staging: Tensor) -> Tensor:
        """The device's side of a staging buffer: the buffer itself where the device is the host."""
        return staging

    def survey(self) -> dict[str, str]:
        """Facts about the device for a bug report."""
        return {}


def spaced_sizes(largest: int, per_doubling: int) -> list[int]:
    """Sizes from 1 to `largest`, with `per_doubling` of them between a power of two and the next."""
    sizes = [1]
    while sizes[-1] < largest:
        power = 1 << (sizes[-1].bit_length() - 1)
        sizes.append(min(sizes[-1] + max(power // per_doubling, 1), largest))
    return sizes
