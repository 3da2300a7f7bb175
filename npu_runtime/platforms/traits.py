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
from npu_runtime.platforms.lora import LoraShape
from npu_runtime.platforms.operands import ClampedSwiglu, Int4Matrix, Int8Matrix, Matrix, Mxfp4Matrix, Routing
from npu_runtime.platforms.operators import OPERATOR_NAMES, POOLING_OPERATOR_NAMES
from npu_runtime.step import EVERY_OPTION, SamplingOptions

logger = logging.getLogger(__name__)

UNLIMITED = sys.maxsize
# No platform turns down a matrix for having this many rows and columns.
_PLAIN_WIDTH = 32
_OF_DECODER_LAYERS = ("rms_norm", "add_rms_norm", "swiglu", "rotary")


class LatentShape(NamedTuple):
    """Latent attention's sizes. That of the latent itself is the model's `head_size`."""

    rope_size: int
    query_size: int  # without the rotated part
    value_size: int


class IndexerShape(NamedTuple):
    """Sparse attention's sizes. Every rank has all of the indexer's heads."""

    heads: int
    head_size: int
    positions: int  # how many a query attends to


class RecurrentShape(NamedTuple):
    taps: int
    key_heads: int
    key_size: int
    value_heads: int
    value_size: int


class TowerShape(NamedTuple):
    """A vision tower's attention."""

    heads: int
    head_size: int


class PoolingShape(NamedTuple):
    """Of a model that embeds or scores texts."""

    is_encoder: bool
    takes_means: bool  # or else one token of each text stands for it

    @property
    def operator_names(self) -> set[str]:
        of_layers = ("add_layer_norm", "gelu") if self.is_encoder else _OF_DECODER_LAYERS
        pooling = "mean_rows" if self.takes_means else "select_rows"
        return {"embed", "linear", "packed_attention", pooling, *of_layers}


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
    # Whether any of its projections have these formats.
    int8: bool = False
    int4: bool = False
    mxfp4: bool = False
    w8a16: bool = False
    indexer: IndexerShape | None = None
    sinks: bool = False
    norms_across_ranks: bool = False
    expert_clamp: ClampedSwiglu | None = None
    expert_biases: bool = False
    float32_router: bool = False
    lora: bool = False
    tower: TowerShape | None = None
    pooling: PoolingShape | None = None  # None for a model that generates

    @property
    def operator_names(self) -> list[str]:
        """Without those for kinds of layer that the model lacks."""
        if self.pooling:
            return [name for name in OPERATOR_NAMES if name in self.pooling.operator_names]
        needs = {
            **dict.fromkeys(POOLING_OPERATOR_NAMES, False),
            "add_lora": self.lora,
            "paged_attention": not self.latent,
            "latent_attention": self.latent and not self.indexer,
            "rms_norm_across": self.norms_across_ranks,
            **dict.fromkeys(("gelu", "packed_attention"), self.tower),
            "layer_norm": self.indexer or self.tower,
            **dict.fromkeys(("choose_positions", "sparse_attention"), self.indexer),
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


class Footprint(NamedTuple):
    """What a weight costs on the device."""

    nbytes: int
    # Whether its matmul runs at the device's int8 rate.
    int8_arithmetic: bool = False


class GraphPlan(NamedTuple):
    """One graph is captured for each size and variant. Both ascend."""

    sizes: list[int]
    variants: tuple[SamplingOptions | None, ...]


class Traits(ABC):
    """Its constructor raises ConfigError for a model or a setting that the hardware cannot run."""

    block_size: int
    default_max_num_seqs = 128
    default_max_num_batched_tokens = 512
    # The same for a pooling model, which has no streams that a long step would hold up.
    default_pooling_tokens = 1024
    # Whether a pooling model's graphs hold attention too. Each is then for the exact sizes of a step.
    captures_whole_texts = False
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
    # Whether a draft head that is stored apart from a 16-bit model is rounded to int8 while it loads.
    quantises_draft_heads = False
    # Whether the device multiplies by 4-bit weights. If not, `fit` requantises them, and `int4` means int8.
    holds_int4 = True
    # Whether the kernels of an int8 cache always find their own scales, and spread the keys' outliers.
    encodes_int8_cache = False
    reads_additional_config: ClassVar[bool] = False

    def __init__(self, config: EngineConfig, model: ModelShape) -> None:
        self.config = config
        self.dtype: torch.dtype = model.dtype if config.dtype == "auto" else getattr(torch, config.dtype)
        self._int8 = model.int8
        self._int4 = model.int4
        self._mxfp4 = model.mxfp4
        self._w8a16 = model.w8a16
        self.captures_graphs = config.wants_graphs
        self.captures_pieces = config.compilation_config.wants_pieces
        self.requested_graph_sizes = config.compilation_config.cudagraph_capture_sizes
        # All-to-all sends a token once for each of its experts, and all-gather once for each rank.
        self.dispatch = DispatchRules(range(model.routing.top_k, UNLIMITED) if model.routing else ())
        if config.additional_config and not self.reads_additional_config:
            logger.warning("'additional_config' has no effect on this platform")

    def check_draft_head(self, head: ModelShape) -> None:  # noqa: B027
        """Raises ConfigError if the operators that were chosen for the model cannot run this head."""

    @property
    def activation_dtype(self) -> torch.dtype:
        return self.dtype

    @property
    def float_cache_dtype(self) -> torch.dtype:
        """The type of the KV cache where `kv_cache_dtype` is auto."""
        return self.dtype

    @property
    def layers_prepare_int8_cache(self) -> bool:
        """Whether each layer brings its static scales, or else spreads the outliers of its keys."""
        return self.config.wants_int8_cache and not self.encodes_int8_cache

    def check_cache_dtype(self) -> None:
        """`kv_cache_dtype` may name a float type only if the platform would choose that type anyway."""
        asked = self.config.kv_cache_dtype
        own = str(self.float_cache_dtype).removeprefix("torch.")
        if asked not in ("auto", "int8", own):
            raise ConfigError(
                f"model.json: 'kv_cache_dtype' cannot be {asked!r}, since this platform keeps this model's "
                f"KV cache in {own}; choose from auto, int8"
            )

    def fit(self, matrix: Matrix) -> Matrix:
        """Converts a quantised matrix that the device's matmuls do not take to a wider format."""
        return matrix

    @property
    def holds_mxfp4(self) -> bool:
        codes = torch.zeros(_PLAIN_WIDTH, _PLAIN_WIDTH, dtype=torch.uint8)
        matrix = Mxfp4Matrix(codes, torch.ones(_PLAIN_WIDTH, 1), None, _PLAIN_WIDTH, _PLAIN_WIDTH)
        return isinstance(self.fit(matrix), Mxfp4Matrix)

    @property
    def holds_w8a16(self) -> bool:
        values = torch.zeros(_PLAIN_WIDTH, _PLAIN_WIDTH, dtype=torch.int8)
        matrix = Int8Matrix(values, torch.ones(_PLAIN_WIDTH), int8_inputs=False)
        return isinstance(self.fit(matrix), Int8Matrix)

    def int4_footprint(self, matrix: Int4Matrix, is_expert: bool) -> Footprint:
        """For `plan`. The default is the plain PyTorch layout, with five bytes for each group."""
        outputs, columns = matrix.values.shape
        order_bytes = 0 if matrix.order is None else matrix.order.nbytes
        return Footprint(outputs * -(-columns // 2) + 5 * matrix.scales.numel() + order_bytes)

    def own_lora_bytes(self, shape: LoraShape) -> int | None:
        """For `plan`: the memory of a layer's adapter slots, if they do not have PyTorch's layout."""
        return None

    def extra_bytes_at_load(self, outputs: int, inputs: int, bits: int) -> int:
        """For `plan`: how much more a matrix takes from the platform's quantiser than from PyTorch's."""
        return 0

    def describe_weights(self) -> str:
        floats = str(self.dtype).removeprefix("torch.")
        if self._int4 and not self.holds_int4:
            return f"int8 (in place of int4, which this chip lacks) and {floats}"
        keeps_w8a16 = self._w8a16 and (self.holds_w8a16 or self.config.quantization == "int4")
        has_format = {
            "MXFP4": self._mxfp4 and self.holds_mxfp4,
            "int4": self._int4,
            "int8": self._int8 or keeps_w8a16,
            floats: True,
        }
        return " and ".join(name for name, is_held in has_format.items() if is_held)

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
