"""Ascend NPUs. One class serves every chip; what differs is in its row of chips.py and its operators."""

import logging
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from npu_runtime.config import EngineConfig
from npu_runtime.errors import ConfigError
from npu_runtime.platforms.accelerator.platform import AcceleratorPlatform
from npu_runtime.platforms.ascend import requirements
from npu_runtime.platforms.ascend.aclnn_operators import AclnnOperators
from npu_runtime.platforms.ascend.atb_operators import AtbOperators
from npu_runtime.platforms.ascend.chips import Chip, chip_for
from npu_runtime.platforms.ascend.device import NpuDevice
from npu_runtime.platforms.ascend.operators import AscendOperators
from npu_runtime.platforms.ascend.settings import AscendSettings
from npu_runtime.platforms.ascend.stack import release
from npu_runtime.platforms.fallback import with_fallbacks
from npu_runtime.platforms.platform import Forward, ModelShape, spaced_sizes
from npu_runtime.step import EVERY_OPTION, Step

logger = logging.getLogger(__name__)

_OPERATORS: dict[str, type[AscendOperators]] = {"aclnn": AclnnOperators, "atb": AtbOperators}
_BREAKS_CAPTURE = {"TASK_QUEUE_ENABLE": "2", "ASCEND_LAUNCH_BLOCKING": "1"}
# A graph takes one stream, and more as it grows. The vendor gives no rule, so this errs on the safe side.
_LAYERS_PER_STREAM = 8


class AscendPlatform(AcceleratorPlatform):
    reads_additional_config = True
    device: NpuDevice
    _awaits_refresh = False

    def __init__(
        self, config: EngineConfig, model: ModelShape, device: NpuDevice, forced: Chip | None
    ) -> None:
        super().__init__(config, model, device)
        self.chip = chip = forced or chip_for(device.soc_version)
        if device.soc_version not in chip.soc_versions:
            logger.warning("running SoC version %d as %s, as 'platform' asks", device.soc_version, chip.name)
        self._torchair = AscendSettings.model_validate(config.additional_config).torchair_graph_config
        self._compiles = self._torchair.enabled and self.captures_graphs
        self.default_max_num_seqs, self.max_context = chip.default_max_num_seqs, chip.max_context
        self.max_graphs = chip.graph_streams // (1 + model.layers // _LAYERS_PER_STREAM)

        operators = self._choose_operators()
        if "paged_attention" in operators.calls:
            requirements.check_attention(chip, config, model)
            self.block_size = requirements.choose_block_size(chip, config, model)
        else:
            self.block_size = config.block_size or chip.block_sizes[0]
        with device.activate():
            device.configure()
            self.ops = operators(device, requirements.choose_dtype(chip, config, self.requested_dtype))
        self._lengths_on_host = chip.operators == "aclnn" and "paged_attention" in operators.calls
        self._choose_graphs()

    def describe(self) -> str:
        return f"{self.chip.name} ({self.device.name}{', torchair' if self._compiles else ''})"

    def survey(self) -> dict[str, str]:
        versions = {"SoC version": str(self.device.soc_version), "CANN in use": self.device.cann_version}
        return super().survey() | versions

    def cache_budget(self, profile_run: Callable[[], object]) -> int:
        return int(super().cache_budget(profile_run) * self.chip.cache_share)

    def default_graph_sizes(self, max_sequences: int) -> list[int]:
        if self._compiles:
            # Each size is a compilation, and not a capture of a moment.
            return sorted(spaced_sizes(max_sequences, per_doubling=1)[::-2])
        return super().default_graph_sizes(max_sequences)

    def capture(self, forward: Forward, step: Step) -> Forward:
        if self._compiles:
            from npu_runtime.platforms.ascend.torchair_graph import compile_step

            return compile_step(self.device, self._torchair, forward, step)
        return super().capture(forward, step)

    def record(self, run: Callable[[], Tensor]) -> tuple[Any, Tensor]:
        return self.device.record(run, refreshable=self._lengths_on_host)

    def launch(self, graph: Any, step: Step) -> None:
        graph.replay()
        # After the launch, so that the device runs a layer while the host refreshes the next. The last
        # step's read-back has ended its replay, so these lengths cannot reach that one.
        if self._lengths_on_host:
            self._awaits_refresh = True
            self.device.refresh_lengths(graph, step.host_context_lens)
            self._awaits_refresh = False

    def activate(self) -> AbstractContextManager[object]:
        if self._awaits_refresh:
            # Any later read-back would queue behind that replay, and never return.
            raise RuntimeError(
                "the NPU is blocked in a graph whose length refresh failed; restart the process"
            )
        return super().activate()

    def _choose_operators(self) -> type[AscendOperators]:
        operators = self._torchair_operators() if self._compiles else _OPERATORS[self.chip.operators]
        operators = with_fallbacks(operators, self.config.fallback_operators)
        missing = {
            name: absent
            for name, calls in operators.calls.items()
            if (absent := [call for call in calls if not self.device.has_operator(call)])
        }
        for name, absent in missing.items():
            from_nnal = absent[0].startswith("_npu")
            remedy = "install NNAL and source its atb/set_env.sh" if from_nnal else "upgrade torch_npu"
            logger.warning(
                "%s runs on its slow PyTorch fallback, since %s is missing; %s", name, absent[0], remedy
            )
        return with_fallbacks(operators, missing)

    def _torchair_operators(self) -> type[AscendOperators]:
        if self.chip.operators == "atb":
            raise ConfigError(
                f"torchair cannot compile the attention calls of {self.chip.name}; "
                "remove 'torchair_graph_config' to use ACL graphs"
            )
        try:
            from npu_runtime.platforms.ascend.torchair_graph import TorchairOperators
        except ImportError as cause:
            raise ConfigError(f"torchair needs the packages protobuf and packaging: {cause}") from cause
        return TorchairOperators

    def _choose_graphs(self) -> None:
        if self._compiles:
            self.requested_graph_sizes = self._torchair.graph_batch_sizes or self.requested_graph_sizes
            self.graph_variants = (self.graph_variants[0], EVERY_OPTION)
            return
        if "top_k_top_p" in self.ops.calls:
            # A top-k above the fused call's limit is rare, and would put every batch of its graph on a sort.
            self.graph_variants = (*self.graph_variants[:-1], EVERY_OPTION._replace(wide_top_k=False))
        cann = release(self.device.cann_version)
        if self.captures_graphs and cann and cann < self.chip.graphs_from_cann:
            logger.warning(
                "decoding eagerly: graphs on this chip need CANN %d.%d", *self.chip.graphs_from_cann
            )
            self.captures_graphs = False
        for variable, value in _BREAKS_CAPTURE.items():
            if self.captures_graphs and os.environ.get(variable) == value:
                raise ConfigError(
                    f"{variable}={value} breaks graph capture; unset it, or set 'enforce_eager'"
                )
