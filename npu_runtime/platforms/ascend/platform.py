"""Ascend NPUs. One class serves every chip; what differs is in its `Chip` and its operators."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from npu_runtime.config import EngineConfig
from npu_runtime.errors import ConfigError, UnavailableError
from npu_runtime.platforms.accelerator.platform import AcceleratorPlatform
from npu_runtime.platforms.ascend import hccl, mc2, requirements
from npu_runtime.platforms.ascend.aclnn_matmuls import AclnnMatmuls
from npu_runtime.platforms.ascend.chip import Chip
from npu_runtime.platforms.ascend.chips import chip_for
from npu_runtime.platforms.ascend.device import NpuDevice
from npu_runtime.platforms.ascend.int8_cache_reads import host_token_lens
from npu_runtime.platforms.ascend.operators import AscendOperators
from npu_runtime.platforms.ascend.settings import AscendSettings
from npu_runtime.platforms.ascend.stack import OLDEST_TESTED_CANN, release
from npu_runtime.platforms.ascend.traits import AscendTraits
from npu_runtime.platforms.fallback import with_fallbacks
from npu_runtime.platforms.group import Group
from npu_runtime.platforms.platform import Mc2, Result
from npu_runtime.platforms.traits import ModelShape
from npu_runtime.step import Step

logger = logging.getLogger(__name__)

_BREAKS_CAPTURE = {"TASK_QUEUE_ENABLE": "2", "ASCEND_LAUNCH_BLOCKING": "1"}
# In a graph, the PyTorch forms of these operators read every block that a sequence could ever have.
_READ_WHOLE_TABLES = ("paged_attention", "latent_attention", "choose_positions")


class _AclGraph(NamedTuple):
    recorded: Any
    # For each call that takes its lengths from the host: its step's place in `_parts_of`, and its window.
    attention_parts: list[tuple[int, int]]


class AscendPlatform(AcceleratorPlatform):
    traits: AscendTraits
    device: NpuDevice
    ops: AscendOperators
    _awaits_refresh = False
    _has_vector_group = False

    def __init__(
        self, config: EngineConfig, model: ModelShape, device: NpuDevice, forced: Chip | None
    ) -> None:
        self.chip = chip = forced or chip_for(device.soc_version)
        if device.soc_version not in chip.soc_versions:
            logger.warning("running SoC version %d as %s, as 'platform' asks", device.soc_version, chip.name)
        if () < release(device.cann_version) < OLDEST_TESTED_CANN:
            logger.warning(
                "CANN %s is older than %d.%d, the oldest tested release. Operators whose calls it refuses "
                "run on slow PyTorch fallbacks",
                device.cann_version,
                *OLDEST_TESTED_CANN,
            )
        self._model = model
        operators = _choose_operators(chip, config)
        unavailable = _unavailable(operators, device, config, model)
        unavailable += _missing_optional_calls(operators, device, model)
        if not all(map(device.has_operator, mc2.CALLS)):
            unavailable.append("mc2")
        super().__init__(AscendTraits(config, model, chip, unavailable), device)
        _warn_of_unfit_attention(self.traits, model)
        with device.activate():
            device.configure()
            self.ops = with_fallbacks(operators, self.traits.fallbacks - {"mc2"})(device, self.traits.dtype)
        self._lengths_on_host = chip.lengths_on_host and self.traits.fuses_attention
        if self.traits.captures_graphs and not self.traits.compiles:
            self._check_capture()

    def describe(self) -> str:
        return f"{self.chip.name} ({self.device.name}{', torchair' if self.traits.compiles else ''})"

    def survey(self) -> dict[str, str]:
        versions = {"SoC version": str(self.device.soc_version), "CANN in use": self.device.cann_version}
        return super().survey() | versions

    def form_group(self, partition: list[list[int]]) -> Group:
        if len(partition[0]) == 1:
            return Group()
        config = self.traits.config
        hccl.settle_environment(self.chip, config, release(self.device.cann_version))
        # Only one communicator may run on the vector cores. The first has the collectives of every layer.
        on_one_host = all(len({rank // config.ranks_per_node for rank in ranks}) == 1 for ranks in partition)
        on_vector_cores = self.chip.has_vector_collectives and on_one_host and not self._has_vector_group
        self._has_vector_group |= on_vector_cores
        settings = hccl.group_settings(self._mc2_tokens_per_rank > 0, on_vector_cores)
        return self._form_group(partition, self.device.group_options(settings))

    def open_mc2(self, tokens_per_rank: int) -> Mc2:
        assert self.chip.mc2
        assert isinstance(self.ops, AclnnMatmuls)
        config = self.traits.config
        hccl.reserve_buffer(self._model, config.world_size, tokens_per_rank)
        hccl.settle_environment(self.chip, config, release(self.device.cann_version))
        self._mc2_tokens_per_rank = tokens_per_rank
        # The vendor allows no other collective in this group, and no settings of its own.
        group = self._form_group([list(range(config.world_size))], None)
        return mc2.Mc2Exchange(self.ops, group, self.chip.mc2)

    def capture(self, forward: Callable[[Step], Result], step: Step) -> Callable[[Step], Result]:
        if self.traits.compiles:
            from npu_runtime.platforms.ascend.torchair_graph import compile_step

            return compile_step(self.device, self.traits.settings.torchair_graph_config, forward, step)
        return super().capture(forward, step)

    def record(self, forward: Callable[[Step], Result], step: Step) -> tuple[Any, Result]:
        with self.ops.noting_attention() as attended:
            graph, result = self.device.record(lambda: forward(step), refreshable=self._lengths_on_host)
        # A call may get a variant of a part, such as one on another block table. It has that part's lengths.
        places = {id(part.context_lens): place for place, part in enumerate(_parts_of(step))}
        return _AclGraph(graph, [(places[id(part.context_lens)], part.window) for part in attended]), result

    def launch(self, graph: _AclGraph, step: Step) -> None:
        graph.recorded.replay()
        # After the launch, so that the device runs a layer while the host refreshes the next. The last
        # step's read-back has ended its replay, so these lengths cannot reach that one.
        if graph.attention_parts:
            self._awaits_refresh = True
            parts = _parts_of(step)
            lengths = {
                (place, window): self._host_lengths(parts[place], window)
                for place, window in set(graph.attention_parts)
            }
            self.device.refresh_lengths(graph.recorded, [lengths[each] for each in graph.attention_parts])
            self._awaits_refresh = False

    def activate(self) -> AbstractContextManager[object]:
        if self._awaits_refresh:
            # Any later read-back would queue behind that replay, and never return.
            raise UnavailableError(
                "the NPU is blocked in a graph whose length refresh failed; restart the process"
            )
        return super().activate()

    def _host_lengths(self, step: Step, window: int) -> Sequence[int]:
        """What a fused attention call takes as its context lengths."""
        if self.traits.config.wants_int8_cache:
            return host_token_lens(step, window, self.traits.block_size)
        return step.host_context_lens

    def _check_capture(self) -> None:
        cann = release(self.device.cann_version)
        if cann and cann < self.chip.graphs_from_cann:
            logger.warning(
                "decoding eagerly: graphs on this chip need CANN %d.%d", *self.chip.graphs_from_cann
            )
            self.traits.captures_graphs = False
            return
        for variable, value in _BREAKS_CAPTURE.items():
            if os.environ.get(variable) == value:
                raise ConfigError(
                    f"{variable}={value} breaks graph capture; unset it, or set 'enforce_eager'"
                )


def _parts_of(step: Step) -> tuple[Step, ...]:
    """A step for each set of context lengths that attention may get while this one runs."""
    return (step, *step.draft_passes)


def _choose_operators(chip: Chip, config: EngineConfig) -> type[AscendOperators]:
    compiles = AscendSettings.model_validate(config.additional_config).compiles(config)
    if not (compiles and chip.torchair_operators):
        return chip.operators()
    try:
        return chip.torchair_operators()
    except ImportError as cause:
        raise ConfigError(f"torchair needs the packages protobuf and packaging: {cause}") from cause


def _warn_of_unfit_attention(traits: AscendTraits, model: ModelShape) -> None:
    for name in requirements.unfit_operators(traits.chip, model, traits.dtype):
        if name in _READ_WHOLE_TABLES and name not in traits.config.fallback_operators:
            logger.warning(
                "%s runs in PyTorch, as no fused call of %s takes this model's %s. A decode step then takes "
                "time in proportion to 'max_model_len', so set that no higher than you need",
                name,
                traits.chip.name,
                "sinks" if model.sinks else "sizes",
            )


def _unavailable(
    operators: type[AscendOperators], device: NpuDevice, config: EngineConfig, model: ModelShape
) -> list[str]:
    chosen = with_fallbacks(operators, config.fallback_operators)
    needed = list(chosen.calls.items())
    if model.int8:
        needed += chosen.int8_calls.items()
    if model.int4:
        needed += chosen.int4_calls.items()
    missing = {
        name: absent
        for name, calls in needed
        if name in model.operator_names
        and (absent := [call for call in calls if not device.has_operator(call)])
    }
    for name, absent in missing.items():
        from_nnal = absent[0].startswith("_npu")
        remedy = "install NNAL and source its atb/set_env.sh" if from_nnal else "upgrade torch_npu"
        logger.warning(
            "%s runs on its slow PyTorch fallback, since %s is missing; %s", name, absent[0], remedy
        )
    return list(missing)


def _missing_optional_calls(
    operators: type[AscendOperators], device: NpuDevice, model: ModelShape
) -> list[str]:
    """The optional calls that the installed software lacks."""
    missing = []
    for name, calls in operators.optional_calls.items():
        for call in calls:
            is_too_new = release(device.cann_version) < operators.calls_from_cann.get(call, ())
            if name in model.operator_names and (is_too_new or not device.has_operator(call)):
                logger.warning("%s is slower without %s; upgrade CANN and torch_npu", name, call)
                missing.append(call)
    return missing
