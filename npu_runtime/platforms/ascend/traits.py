"""How a chip would run a model, from its `Chip`. Needs no torch_npu."""

import json
from collections.abc import Collection
from typing import NamedTuple

import torch

from npu_runtime.cache_spec import Sharing
from npu_runtime.config import EngineConfig
from npu_runtime.errors import ConfigError
from npu_runtime.platforms.accelerator.platform import AcceleratorTraits
from npu_runtime.platforms.ascend import hccl, requirements, weight_formats
from npu_runtime.platforms.ascend.chip import Chip
from npu_runtime.platforms.ascend.settings import AscendSettings
from npu_runtime.platforms.operands import Int4Matrix, Matrix
from npu_runtime.platforms.traits import (
    UNLIMITED,
    DispatchRules,
    Footprint,
    Memory,
    ModelShape,
    StepMemory,
    spaced_sizes,
)
from npu_runtime.step import GREEDY

# The runtime gives a graph one more stream for each 2,000 tasks, and a layer has fewer than 100.
_LAYERS_PER_STREAM = 20
# Assumed: a communicator takes a stream for each link of a server's mesh.
_MAX_STREAMS_PER_COMMUNICATOR = 8
# torch_npu records up to three events for a collective.
_EVENTS_PER_COLLECTIVE = 3
_ALWAYS_ALLOWED_SIZES = 2
_MAX_RECURRENT_TOKENS = 8


class _GraphCost(NamedTuple):
    streams: int
    events: int


class AscendTraits(AcceleratorTraits):
    reads_additional_config = True

    def __init__(
        self, config: EngineConfig, model: ModelShape, chip: Chip, unavailable: Collection[str] = ()
    ) -> None:
        """`unavailable` names the operators whose calls the installed software lacks."""
        super().__init__(config, model)
        requirements.check_architecture(chip, model)
        requirements.check_layout(chip, config, model)
        if config.wants_int8_cache:
            requirements.check_int8_cache(chip, model)
        self.chip = chip
        self._model = model
        self.peak_rates = chip.peak_rates
        self.settings = AscendSettings.model_validate(config.additional_config)
        self.compiles = self.settings.compiles(config)
        if (
            model.pooling
            and model.pooling.is_encoder
            and self.dtype == torch.float32
            and config.dtype == "auto"
        ):
            # An encoder normalises after every sum, so float16 has the range, and it has more precision.
            self.dtype = torch.float16
        self.dtype = requirements.choose_dtype(chip, config, self.dtype)
        self.default_max_num_seqs, self.max_context = chip.default_max_num_seqs, chip.max_context
        self.usual_memory, self.copies_tied_head = chip.usual_memory, chip.copies_tied_head
        self.holds_int4 = chip.weight_formats.has_int4
        unfit = requirements.unfit_operators(chip, model, self.dtype)
        self.fallbacks = {*config.fallback_operators, *unavailable, *unfit}
        if chip.fuses_delta_rule and "gated_delta_rule" not in self.fallbacks:
            self.state_dtype = torch.bfloat16
            self.max_depth = _MAX_RECURRENT_TOKENS - 1 if model.recurrent else self.max_depth
        self.block_size = config.block_size or chip.block_sizes[0]
        if self.fuses_attention:
            requirements.check_attention(chip, config, model)
        if self.fuses_attention and not model.pooling:
            self.block_size = requirements.choose_block_size(chip, config, model)
        # The vector cores, on which the first group runs, are slow for a prefill's all-to-all.
        self.separates_all_to_all = chip.has_all_to_all and config.enable_expert_parallel
        # A tensor in the NZ format has no plain view, and torchair copies inputs that overlap.
        if chip.has_nz_cache or self.compiles:
            self.cache_sharing = Sharing.NONE
        self._choose_dispatch(model)
        self._choose_graphs(model)

    @property
    def fuses_attention(self) -> bool:
        return self.chip.attention_operators.isdisjoint(self.fallbacks)

    def fit(self, matrix: Matrix) -> Matrix:
        return self.chip.weight_formats.fit(matrix, self.dtype)

    def int4_footprint(self, matrix: Int4Matrix, is_expert: bool) -> Footprint:
        if ("experts" if is_expert else "linear") in self.fallbacks:
            return super().int4_footprint(matrix, is_expert)
        int8_arithmetic = is_expert and weight_formats.runs_as_w4a8(matrix)
        return Footprint(weight_formats.int4_bytes(matrix, is_expert), int8_arithmetic)

    def check_draft_head(self, head: ModelShape) -> None:
        requirements.check_architecture(self.chip, head)
        if self.config.wants_int8_cache:
            requirements.check_int8_cache(self.chip, head)
        unfit = set(requirements.unfit_operators(self.chip, head, self.dtype)) - self.fallbacks
        if self.fuses_attention:
            requirements.check_attention(self.chip, self.config, head)
            # The head's cache uses the model's blocks.
            as_chosen = self.config.model_copy(update={"block_size": self.block_size})
            requirements.choose_block_size(self.chip, as_chosen, head)
        else:
            # All of the attention operators fall back together.
            unfit -= self.chip.attention_operators
        if unfit:
            fallbacks = json.dumps([*self.config.fallback_operators, *sorted(unfit)])
            raise ConfigError(
                f"the fused calls of {self.chip.name} do not take its sizes; to run the model slowly, "
                f'set "fallback_operators": {fallbacks} in model.json'
            )

    def collective_bytes(self, mc2_tokens_per_rank: int) -> int:
        has_mc2 = mc2_tokens_per_rank > 0
        ordinary = len(self._group_sizes(has_mc2)) * hccl.ordinary_buffer_mb(has_mc2)
        mc2 = hccl.mc2_buffer_mb(self._model, mc2_tokens_per_rank) if has_mc2 else 0
        # A communicator has one buffer to send from and one to receive into.
        return 2 * (ordinary + mc2) << 20

    def cache_budget(self, memory: Memory, step: StepMemory, collective_bytes: int = 0) -> int:
        return int(super().cache_budget(memory, step, collective_bytes) * self.chip.cache_share)

    def default_graph_sizes(self, max_sequences: int) -> list[int]:
        if self.compiles:
            # Each size is a compilation, and not a capture of a moment.
            return sorted(spaced_sizes(max_sequences, per_doubling=1)[::-2])
        return super().default_graph_sizes(max_sequences)

    def room_for_piecewise_sizes(self, whole_graphs: int) -> int:
        # Each piece is a graph with streams of its own. Together they hold the collectives of one step.
        layers = self._model.layers
        streams = (layers + 1) * self._graph_cost(layers=1).streams
        return self._count_fitting(_GraphCost(streams, self._graph_cost(layers).events), whole_graphs)

    def _choose_dispatch(self, model: ModelShape) -> None:
        self.dispatch = DispatchRules(range(UNLIMITED) if self.chip.has_all_to_all else ())
        mc2 = self.chip.mc2
        if (
            mc2
            and model.routing
            and self.settings.enable_mc2
            and self.fallbacks.isdisjoint({"experts", "mc2"})
        ):
            sizes = mc2.sizes_for(model.routing, model.hidden_size)
            self.dispatch = DispatchRules(self.dispatch.all_to_all_sizes, sizes, mc2.tokens_per_rank)

    def _group_sizes(self, has_mc2: bool) -> list[int]:
        """Of the communicators that a rank uses, without MC2's."""
        config = self.config
        gathers = self._model.routing and not (has_mc2 and self.separates_all_to_all)
        sizes = [
            config.tensor_parallel_size,
            config.data_parallel_size if gathers else 1,
            config.world_size if self.separates_all_to_all else 1,
        ]
        return [size for size in sizes if size > 1]

    def _graph_cost(self, layers: int, passes: int = 0) -> _GraphCost:
        """Of one graph that holds this many layers, some of them in these passes of a draft head."""
        sizes = self._group_sizes(has_mc2=False)
        streams = 1 + layers // _LAYERS_PER_STREAM
        streams += sum(min(size, _MAX_STREAMS_PER_COMMUNICATOR) for size in sizes)
        # Each kind of parallelism has two collectives in a layer. Each pass also gathers its embedding
        # and its logits.
        in_a_layer = 2 * min(len(sizes), 2)
        if self._model.norms_across_ranks and self.config.tensor_parallel_size > 1:
            in_a_layer += 1
        collectives = in_a_layer * layers + 2 * (1 + passes) * bool(sizes)
        return _GraphCost(streams, collectives * _EVENTS_PER_COLLECTIVE)

    def _whole_graph_cost(self) -> _GraphCost:
        drafts = self.config.speculative_config
        if drafts is None:
            return self._graph_cost(self._model.layers)
        return self._graph_cost(self._model.layers + drafts.most_head_layers, drafts.most_head_passes)

    def _count_fitting(self, cost: _GraphCost, whole_graphs: int = 0) -> int:
        """How often the chip's streams and events cover this cost, beside this many whole graphs."""
        taken = self._whole_graph_cost()
        streams = self.chip.graph_streams - whole_graphs * taken.streams
        events = self.chip.graph_events - whole_graphs * taken.events
        return max(min(streams // cost.streams, events // max(cost.events, 1)), 0)

    def _choose_graphs(self, model: ModelShape) -> None:
        chip = self.chip
        # The count is an estimate, so two listed sizes are always allowed, as in vllm-ascend's guides.
        listed = min(len(set(self.requested_graph_sizes)), _ALWAYS_ALLOWED_SIZES)
        self.max_graphs = max(self._count_fitting(self._whole_graph_cost()), listed, 1)
        if self.compiles:
            if model.pooling:
                raise ConfigError(
                    "torchair compiles only decode steps, and a model that embeds or scores has none; "
                    "remove 'torchair_graph_config' to use ACL graphs"
                )
            if not chip.torchair_operators:
                raise ConfigError(
                    f"torchair cannot compile the attention calls of {chip.name}; "
                    "remove 'torchair_graph_config' to use ACL graphs"
                )
            if not self.config.compilation_config.wants_whole_graphs:
                raise ConfigError(
                    "torchair compiles only whole decode steps; remove 'torchair_graph_config', "
                    "or choose a 'cudagraph_mode' other than PIECEWISE"
                )
            # A compilation for every layer and size would take hours.
            self.captures_pieces = False
            sizes = self.settings.torchair_graph_config.graph_batch_sizes
            self.requested_graph_sizes = sizes or self.requested_graph_sizes
            self.graph_variants = (GREEDY, None)
