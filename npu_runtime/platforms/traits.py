"""How a platform would run a model. Working this out takes no device, so `triton-npu plan` shares it."""

import logging
import sys
from abc import ABC, abstractmethod
from collections.abc import Container
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch

from npu_runtime.config import MAX_DEPTH, EngineConfig
from npu_runtime.errors import ConfigError
from npu_runtime.platforms.operands import Routing
from npu_runtime.platforms.operators import OPERATOR_NAMES
from npu_runtime.step import EVERY_OPTION, SamplingOptions

logger = logging.getLogger(__name__)

UNLIMITED = sys.maxsize
_LEAST_SIZES = 4


class LatentShape(NamedTuple):
    """Latent attention's sizes. That of the latent itself is the model's `head_size`."""

    rope_size: int
    query_size: int  # without the rotated part
    value_size: int


class RecurrentShape(NamedTuple):
    taps: int
    key_heads: int
    key_size: int
    value_heads: int
    value_size: int


@dataclass(frozen=True)
class ModelShape:
    """What a platform needs to know of a checkpoint before it is loaded. Heads are those of one rank."""

    dtype: torch.dtype
    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    routing: Routing | None = None
    latent: LatentShape | None = None
    recurrent: RecurrentShape | None = None
    rotary_size: int | None = None  # None for whole heads
    expert_size: int = 0  # divides the inner size of each expert on every rank
    int8: bool = False  # whether its projections are

    @property
    def operator_names(self) -> list[str]:
        """Without those for kinds of layer that the model lacks."""
        needs = {
            "paged_attention": not self.latent,
            "latent_attention": self.latent,
            **dict.fromkeys(("causal_conv1d", "gated_delta_rule"), self.recurrent),
            **dict.fromkeys(("route", "experts"), self.routing),
        }
        return [name for name in OPERATOR_NAMES if needs.get(name, True)]


@dataclass(frozen=True)
class DispatchRules:
    """The expert-parallel sizes at which the hardware offers each way to move this model's tokens."""

    all_to_all_sizes: Container[int] = ()
    mc2_sizes: Container[int] = ()
    mc2_tokens_per_rank: int = UNLIMITED


class Memory(NamedTuple):
    total: int
    free: int
    own: int  # held by this process


class GraphPlan(NamedTuple):
    """One graph is captured for each size and variant. Both ascend."""

    sizes: list[int]
    variants: tuple[SamplingOptions, ...]


class Traits(ABC):
    """Its constructor raises ConfigError for a model or a setting that the hardware cannot run."""

    block_size: int
    default_max_num_seqs = 128
    default_max_num_batched_tokens = 512
    max_context = UNLIMITED
    max_graphs = UNLIMITED
    # A batch replays the first variant that has all its sampling options, and runs eagerly if none has.
    graph_variants: tuple[SamplingOptions, ...] = (EVERY_OPTION,)
    # Whether a graph takes minutes to make, and not a moment.
    compiles = False
    max_depth = MAX_DEPTH
    # Beyond this, arithmetic bounds a step, so a draft costs as much as a token. Each has its logits too.
    most_useful_verified_tokens = 512
    state_dtype = torch.float32
    usual_memory: int | None = None
    copies_tied_head = False
    # Whether the embedding and the logit head may be int8. One scale for a whole token costs logits most.
    int8_vocabulary = False
    reads_additional_config: ClassVar[bool] = False

    def __init__(self, config: EngineConfig, model: ModelShape) -> None:
        self.config = config
        self.dtype: torch.dtype = model.dtype if config.dtype == "auto" else getattr(torch, config.dtype)
        self._int8 = model.int8
        self.captures_graphs = config.wants_graphs
        self.requested_graph_sizes = config.compilation_config.cudagraph_capture_sizes
        # All-to-all sends a token once for each of its experts, and all-gather once for each rank.
        self.dispatch = DispatchRules(range(model.routing.top_k, UNLIMITED) if model.routing else ())
        if config.additional_config and not self.reads_additional_config:
            logger.warning("'additional_config' has no effect on this platform")

    def describe_weights(self) -> str:
        return "int8 and " * self._int8 + str(self.dtype).removeprefix("torch.")

    @abstractmethod
    def cache_budget(self, memory: Memory, step_bytes: int) -> int:
        """The bytes left for the caches, with the weights loaded."""

    @abstractmethod
    def default_graph_sizes(self, max_sequences: int) -> list[int]: ...

    def plan_graphs(self, max_sequences: int, room: int = UNLIMITED) -> GraphPlan:
        """Of at most `room` graphs, where several plans share the device."""
        if not self.captures_graphs:
            return GraphPlan([], ())
        requested = sorted({min(size, max_sequences) for size in self.requested_graph_sizes})
        if len(requested) > self.max_graphs:
            raise ConfigError(
                f"model.json asks for {len(requested)} graph sizes, but this device has room for "
                f"{self.max_graphs} graphs of this model; list fewer"
            )
        sizes, variants = requested or self.default_graph_sizes(max_sequences), self.graph_variants
        room = min(room, self.max_graphs)
        if len(sizes) * len(variants) > room:
            # Without the first, a greedy step would pay for every sampling option.
            keeps_first = len(variants) > 2 and room >= 2 * (len(requested) or _LEAST_SIZES)
            variants = (variants[0], variants[-1]) if keeps_first else variants[-1:]
        keep_every = -(-len(sizes) // (room // len(variants)))
        return GraphPlan(sorted(sizes[::-keep_every]), variants)


def spaced_sizes(largest: int, per_doubling: int) -> list[int]:
    """Sizes from 1 to `largest`, with `per_doubling` of them between a power of two and the next."""
    sizes = [1]
    while sizes[-1] < largest:
        power = 1 << (sizes[-1].bit_length() - 1)
        sizes.append(min(sizes[-1] + max(power // per_doubling, 1), largest))
    return sizes
