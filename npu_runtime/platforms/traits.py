"""How a platform would run a model. Working this out takes no device, so `triton-npu plan` shares it."""

import logging
import sys
from abc import ABC, abstractmethod
from collections.abc import Container
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch

from npu_runtime.cache_spec import Sharing
from npu_runtime.config import MAX_DEPTH, EngineConfig
from npu_runtime.errors import ConfigError
from npu_runtime.platforms.operands import Routing
from npu_runtime.platforms.operators import OPERATOR_NAMES
from npu_runtime.step import EVERY_OPTION, SamplingOptions

logger = logging.getLogger(__name__)

UNLIMITED = sys.maxsize
# The default depth of speculation where each further draft is costly.
USUAL_HEAD_DEPTH = 3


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


class StepMemory(NamedTuple):
    """The most that temporary tensors take at one time, in bytes."""

    largest: int  # in any step
    decode: int = 0  # in a step that a graph holds


class PeakRates(NamedTuple):
    """As published, for one device."""

    bytes_per_second: float
    float_operations_per_second: float
    int8_operations_per_second: float


class GraphPlan(NamedTuple):
    """One graph is captured for each size and variant. Both ascend."""

    sizes: list[int]
    variants: tuple[SamplingOptions | None, ...]


class Traits(ABC):
    """Its constructor raises ConfigError for a model or a setting that the hardware cannot run."""

    block_size: int
    default_max_num_seqs = 128
    default_max_num_batched_tokens = 512
    max_context = UNLIMITED
    max_graphs = UNLIMITED
    # A batch replays the variant that has exactly its sampling options, or else the last variant.
    # The last variant has every option, or is None for a graph that ends before the logits. The rest of
    # the step then runs eagerly.
    graph_variants: tuple[SamplingOptions | None, ...] = (EVERY_OPTION,)
    # The token counts at which a step is captured in pieces. Where room is short, the first ones are kept.
    default_piecewise_sizes: tuple[int, ...] = ()
    # Whether a graph takes minutes to make, and not a moment.
    compiles = False
    max_depth = MAX_DEPTH
    # Beyond this, arithmetic bounds a step, so a draft costs as much as a token. Each has its logits too.
    most_useful_verified_tokens = 512
    state_dtype = torch.float32
    # Overlaying needs the plain layout of keys and values, with the blocks first.
    cache_sharing = Sharing.OVERLAID
    usual_memory: int | None = None
    peak_rates: PeakRates | None = None
    # Whether all-to-all needs a group of its own, even where another group has the same ranks.
    separates_all_to_all = False
    copies_tied_head = False
    # Whether the embedding and the logit head may be int8. One scale for a whole token costs logits most.
    int8_vocabulary = False
    reads_additional_config: ClassVar[bool] = False

    def __init__(self, config: EngineConfig, model: ModelShape) -> None:
        self.config = config
        self.dtype: torch.dtype = model.dtype if config.dtype == "auto" else getattr(torch, config.dtype)
        self._int8 = model.int8
        self.captures_graphs = config.wants_graphs
        self.captures_pieces = config.compilation_config.wants_pieces
        self.requested_graph_sizes = config.compilation_config.cudagraph_capture_sizes
        # All-to-all sends a token once for each of its experts, and all-gather once for each rank.
        self.dispatch = DispatchRules(range(model.routing.top_k, UNLIMITED) if model.routing else ())
        if config.additional_config and not self.reads_additional_config:
            logger.warning("'additional_config' has no effect on this platform")

    def check_draft_head(self, head: ModelShape) -> None:  # noqa: B027
        """Raises ConfigError if the operators that were chosen for the model cannot run this head."""

    def describe_weights(self) -> str:
        return "int8 and " * self._int8 + str(self.dtype).removeprefix("torch.")

    def collective_bytes(self, mc2_tokens_per_rank: int) -> int:
        """The buffers of the collectives library, which torch does not see. The count is 0 without MC2."""
        return 0

    @abstractmethod
    def cache_budget(self, memory: Memory, step: StepMemory, collective_bytes: int = 0) -> int:
        """The bytes left for the caches, with the weights loaded."""

    @abstractmethod
    def default_graph_sizes(self, max_sequences: int) -> list[int]: ...

    def plan_graphs(self, max_sequences: int, room: int = UNLIMITED) -> GraphPlan:
        """Of at most `room` graphs, where several plans share the device."""
        if not self.captures_graphs or not self.config.compilation_config.wants_whole_graphs:
            return GraphPlan([], ())
        requested = sorted({min(size, max_sequences) for size in self.requested_graph_sizes})
        if len(requested) > self.max_graphs:
            raise ConfigError(
                f"model.json asks for {len(requested)} graph sizes, but this device has room for "
                f"{self.max_graphs} graphs of this model; list fewer"
            )
        room = min(room, self.max_graphs)
        sizes = _thin_out(requested or self.default_graph_sizes(max_sequences), room)
        # Sizes come first, since padding costs more than eager sampling does.
        *special, general = self.graph_variants
        return GraphPlan(sizes, (*special[: room // len(sizes) - 1], general))

    def room_for_piecewise_sizes(self, whole_graphs: int) -> int:
        """How many sizes the device can capture in pieces, beside this many graphs of whole steps."""
        return UNLIMITED

    def plan_piecewise_sizes(self, max_tokens: int, whole_graphs: int) -> list[int]:
        """Ascending token counts."""
        room = self.room_for_piecewise_sizes(whole_graphs)
        if not (self.captures_graphs and self.captures_pieces and room):
            return []
        if self.requested_graph_sizes:
            return _thin_out(sorted({min(size, max_tokens) for size in self.requested_graph_sizes}), room)
        preferred = dict.fromkeys(min(size, max_tokens) for size in self.default_piecewise_sizes)
        return sorted(list(preferred)[:room])


def _thin_out(sizes: list[int], most: int) -> list[int]:
    """Keeps the largest size, then the smallest, and then others evenly between them."""
    if len(sizes) <= most:
        return sizes
    if most == 1:
        return sizes[-1:]
    return [sizes[place * (len(sizes) - 1) // (most - 1)] for place in range(most)]


def spaced_sizes(largest: int, per_doubling: int) -> list[int]:
    """Sizes from 1 to `largest`, with `per_doubling` of them between a power of two and the next."""
    sizes = [1]
    while sizes[-1] < largest:
        power = 1 << (sizes[-1].bit_length() - 1)
        sizes.append(min(sizes[-1] + max(power // per_doubling, 1), largest))
    return sizes
