"""How a chip would run a model, from its `Chip`. Needs no torch_npu."""

from collections.abc import Collection

import torch

from npu_runtime.config import EngineConfig
from npu_runtime.errors import ConfigError
from npu_runtime.platforms.accelerator.platform import AcceleratorTraits
from npu_runtime.platforms.ascend import requirements
from npu_runtime.platforms.ascend.chip import Chip
from npu_runtime.platforms.ascend.settings import AscendSettings
from npu_runtime.platforms.traits import UNLIMITED, DispatchRules, Memory, ModelShape, spaced_sizes
from npu_runtime.step import EVERY_OPTION

# A graph takes one stream, and more as it grows. The vendor gives no rule, so this errs on the safe side.
_LAYERS_PER_STREAM = 8
_STREAMS_PER_GROUP = 2
_MAX_RECURRENT_TOKENS = 8


class AscendTraits(AcceleratorTraits):
    reads_additional_config = True

    def __init__(
        self, config: EngineConfig, model: ModelShape, chip: Chip, unavailable: Collection[str] = ()
    ) -> None:
        """`unavailable` names the operators whose calls the installed software lacks."""
        super().__init__(config, model)
        requirements.check_architecture(chip, model)
        self.chip = chip
        self.settings = AscendSettings.model_validate(config.additional_config)
        self.compiles = self.settings.compiles(config)
        self.dtype = requirements.choose_dtype(chip, config, self.dtype)
        self.default_max_num_seqs, self.max_context = chip.default_max_num_seqs, chip.max_context
        self.usual_memory, self.copies_tied_head = chip.usual_memory, chip.copies_tied_head
        unfit = requirements.unfit_operators(chip, model, self.dtype)
        self.fallbacks = {*config.fallback_operators, *unavailable, *unfit}
        if chip.fuses_delta_rule and "gated_delta_rule" not in self.fallbacks:
            self.state_dtype = torch.bfloat16
            self.max_depth = _MAX_RECURRENT_TOKENS - 1 if model.recurrent else self.max_depth
        self.block_size = config.block_size or chip.block_sizes[0]
        if self.fuses_attention:
            requirements.check_attention(chip, config, model)
            self.block_size = requirements.choose_block_size(chip, config, model)
        self._choose_dispatch(model)
        self._choose_graphs(model)

    @property
    def fuses_attention(self) -> bool:
        return self.chip.attention_operators.isdisjoint(self.fallbacks)

    def cache_budget(self, memory: Memory, step_bytes: int) -> int:
        return int(super().cache_budget(memory, step_bytes) * self.chip.cache_share)

    def default_graph_sizes(self, max_sequences: int) -> list[int]:
        if self.compiles:
            # Each size is a compilation, and not a capture of a moment.
            return sorted(spaced_sizes(max_sequences, per_doubling=1)[::-2])
        return super().default_graph_sizes(max_sequences)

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

    def _choose_graphs(self, model: ModelShape) -> None:
        config, chip = self.config, self.chip
        groups = (config.tensor_parallel_size > 1) + (config.data_parallel_size > 1 and bool(model.routing))
        streams = (1 + model.layers // _LAYERS_PER_STREAM) * (1 + _STREAMS_PER_GROUP * groups)
        self.max_graphs = min(
            chip.graph_streams // streams, chip.graphs_with_collectives if groups else UNLIMITED
        )
        if self.compiles:
            if not chip.torchair_operators:
                raise ConfigError(
                    f"torchair cannot compile the attention calls of {chip.name}; "
                    "remove 'torchair_graph_config' to use ACL graphs"
                )
            sizes = self.settings.torchair_graph_config.graph_batch_sizes
            self.requested_graph_sizes = sizes or self.requested_graph_sizes
            self.graph_variants = (self.graph_variants[0], EVERY_OPTION)
        elif chip.fuses_top_k and "top_k_top_p" not in self.fallbacks:
            # A top-k above the fused call's limit is rare, and would put every batch of its graph on a sort.
            self.graph_variants = (*self.graph_variants[:-1], EVERY_OPTION._replace(wide_top_k=False))
