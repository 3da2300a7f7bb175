"""All that differs between Ascend chips. It needs no torch_npu, so `triton-npu plan` can read it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from npu_runtime.platforms.ascend.weight_formats import WeightFormats
from npu_runtime.platforms.operands import Routing
from npu_runtime.platforms.traits import PeakRates

if TYPE_CHECKING:
    from npu_runtime.platforms.ascend.operators import AscendOperators

# The class is imported only when it is asked for, since it imports torch_npu.
OperatorsLoader = Callable[[], type["AscendOperators"]]

_MC2_MAX_TOP_K = 16


@dataclass(frozen=True)
class Mc2Limits:
    ranks: Sequence[int]
    tokens_per_rank: int
    hidden_sizes: range
    experts: int
    experts_per_rank: int
    # Left empty on the A2, two environment variables could choose one with other limits.
    algorithm: str = ""
    # The A3's tiling asks for a tensor-parallel group and its counts, even if that group has one rank.
    needs_tp_group: bool = False

    def sizes_for(self, routing: Routing, hidden_size: int) -> list[int]:
        """The expert-parallel sizes at which MC2 takes this model."""
        experts = routing.experts
        if hidden_size not in self.hidden_sizes or experts > self.experts or routing.top_k > _MC2_MAX_TOP_K:
            return []
        return [
            size for size in self.ranks if experts % size == 0 and experts // size <= self.experts_per_rank
        ]


@dataclass(frozen=True)
class Chip:
    name: str
    # Values of `torch_npu.npu.get_soc_version()`. Names mislead: a bare "910B" is a first-generation chip.
    soc_versions: range
    operators: OperatorsLoader
    torchair_operators: OperatorsLoader | None

    dtypes: tuple[torch.dtype, ...]  # the first is for checkpoints in any other
    weight_formats: WeightFormats
    block_sizes: tuple[int, ...]  # in order of preference
    max_block_elements: int  # block size times head size
    max_head_size: int
    max_query_width: int  # heads times head size
    max_sequences: int
    max_context: int
    # The fused calls for experts take only multiples of these.
    expert_count_step: int
    expert_width_step: int
    expert_hidden_step: int
    # If one of these falls back, attention does.
    attention_operators: frozenset[str]
    # Whether attention takes its lengths from the host, so that each replay must refresh them.
    lengths_on_host: bool
    fuses_delta_rule: bool
    has_nz_cache: bool
    has_int8_cache: bool
    takes_sinks: bool

    default_max_num_seqs: int
    usual_memory: int
    peak_rates: PeakRates
    cache_share: float  # of the memory that is left
    copies_tied_head: bool

    graph_streams: int
    graphs_from_cann: tuple[int, int]
    graph_events: int  # each collective in a graph holds some
    # Whether a communicator can run its collectives on the vector cores, with the least latency.
    has_vector_collectives: bool
    # Whether HCCL's default mode keeps device memory for each distinct size of a collective.
    caches_collectives: bool
    groups_span_hosts: bool
    has_all_to_all: bool
    mc2: Mc2Limits | None
