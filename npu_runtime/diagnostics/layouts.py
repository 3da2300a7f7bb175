"""Whether a model fits on some devices, and the fewest on which it does."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from npu_runtime.cache_spec import CacheLayout
from npu_runtime.checkpoint.architecture import Architecture
from npu_runtime.checkpoint.tower_choice import ChosenTower, choose_tower
from npu_runtime.config import EngineConfig
from npu_runtime.diagnostics.outline import Outline
from npu_runtime.errors import ConfigError
from npu_runtime.models.spec import DecoderSpec
from npu_runtime.moe.spec import MoeSpec
from npu_runtime.platforms.traits import Memory, StepMemory, Traits
from npu_runtime.runner.tower_sizing import TowerSizes
from npu_runtime.runner.tower_startup import advice

PARALLEL_KEYS = {"tensor_parallel_size", "data_parallel_size", "enable_expert_parallel"}
# A layout that is searched for must hold one request of this length, unless `max_model_len` says otherwise.
USEFUL_REQUEST_TOKENS = 32768
MOST_SEARCHED_DEVICES = 128
# The ranks of one server, between which a sum in every layer is cheap.
_LARGEST_DEFAULT_TP = 8
# A slice of an expert fills whole tiles of a matmul if its width is a multiple of this.
_TILE_WIDTH = 32


class Assumptions(NamedTuple):
    """What only a device could tell."""

    device_bytes: int | None
    step_bytes: int
    bytes_per_second: float | None = None


def device_bytes_of(traits: Traits, assumed: Assumptions) -> int:
    device_bytes = assumed.device_bytes or traits.usual_memory
    if not device_bytes:
        raise ConfigError(f"give --device-memory, since {traits.config.platform} has no usual size")
    return device_bytes


class Placement:
    """One rank's memory under some settings."""

    def __init__(self, config: EngineConfig, architecture: Architecture, assumed: Assumptions) -> None:
        self.outline = Outline(config, architecture)
        traits = self.outline.traits
        device_bytes = device_bytes_of(traits, assumed)
        self.device_bytes = device_bytes
        dispatch = self.outline.blueprint.dispatch
        mc2_tokens_per_rank = dispatch.capacity // config.tensor_parallel_size if dispatch.uses_mc2 else 0
        self.collective_bytes = traits.collective_bytes(mc2_tokens_per_rank)
        weight_bytes = self.outline.weight_bytes
        memory = Memory(device_bytes, device_bytes - weight_bytes, weight_bytes)
        # A graph never holds a long prefill, so its step is smaller than the largest.
        step = StepMemory(assumed.step_bytes, assumed.step_bytes // 2)
        budget = traits.cache_budget(memory, step, self.collective_bytes)
        self.layout: CacheLayout = self.outline.cache.layout_for(budget)
        sizer = self.outline.cache
        self.longest_request = sizer.longest_request(self.layout)
        # The vision tower that the engine would load, or else why it would not.
        self.tower: TowerSizes | None = None
        self.tower_absence = ""
        choice = choose_tower(config, architecture, None) if architecture.has_tower else None
        if isinstance(choice, ChosenTower):
            self._add_tower(TowerSizes(choice, traits, sizer.limits), memory, step)
        elif choice:
            self.tower_absence = choice.cause
        if config.num_gpu_blocks_override:
            # The engine takes an override without a budget, so only the device's size limits it.
            tower_bytes = self.tower.lasting_bytes if self.tower else 0
            if sizer.bytes_of(self.layout) + tower_bytes + self.collective_bytes > memory.free:
                self.longest_request = 0

    def _add_tower(self, tower: TowerSizes, memory: Memory, step: StepMemory) -> None:
        sizer = self.outline.cache
        budget = self.outline.traits.cache_budget(memory, tower.beside(step), self.collective_bytes)
        layout = sizer.layout_for(budget)
        longest = sizer.longest_request(layout)
        if sizer.config.num_gpu_blocks_override:
            is_in_the_way = budget < sizer.bytes_of(layout)
        else:
            is_in_the_way = longest < self.longest_request
        if is_in_the_way and tower.tower.is_optional:
            self.tower_absence = advice(sizer.config, longest)
        else:
            self.tower = tower
            self.layout = layout
            self.longest_request = longest

    @property
    def useful_length(self) -> int:
        sizer = self.outline.cache
        return sizer.config.max_model_len or min(USEFUL_REQUEST_TOKENS, sizer.limits.max_model_len)


def spread_over(devices: int, config: EngineConfig, spec: DecoderSpec) -> EngineConfig:
    """Fills in the parallel settings that `config` leaves out."""
    given = config.model_dump(include=config.model_fields_set & PARALLEL_KEYS)
    if "data_parallel_size" in given:
        given.setdefault("tensor_parallel_size", max(devices // config.data_parallel_size, 1))
    sizes = [
        size for size in range(1, _LARGEST_DEFAULT_TP + 1) if devices % size == 0 and spec.splits_over(size)
    ]
    tp_size = given.setdefault("tensor_parallel_size", sizes[-1])
    dp_size = given.setdefault("data_parallel_size", max(devices // tp_size, 1))
    if tp_size * dp_size != devices:
        raise ConfigError(f"tensor parallel {tp_size} times data parallel {dp_size} is not {devices} devices")
    moe = spec.find(MoeSpec)
    given.setdefault(
        "enable_expert_parallel", bool(moe and devices > 1 and moe.routing.experts % devices == 0)
    )
    return EngineConfig.model_validate(config.model_dump(exclude_defaults=True) | given)


def without_layout(config: EngineConfig) -> EngineConfig:
    """The same settings, with the choice of devices left open."""
    placing_keys = {*PARALLEL_KEYS, "device_ids", "nnodes"}
    return EngineConfig.model_validate(config.model_dump(exclude_unset=True, exclude=placing_keys))


def find_smallest_layout(
    config: EngineConfig, architecture: Architecture, assumed: Assumptions
) -> EngineConfig | None:
    """The settings with the fewest devices that hold a useful request. Parallel keys that are set stay.

    A layout that cuts the experts into ragged slices is taken only if no other fits.
    """
    # This raises what no number of devices would mend, and its weights rule the smallest numbers out.
    alone = Placement(without_layout(config), architecture, assumed)
    fewest = math.ceil(alone.outline.weight_bytes / alone.device_bytes)
    spec = architecture.spec
    candidates = _layouts_from(fewest, config, spec)
    for candidate in sorted(candidates, key=lambda layout: _has_ragged_slices(layout, spec)):
        # The platform or the model may refuse these parallel sizes.
        with suppress(ConfigError):
            placement = alone if candidate.world_size == 1 else Placement(candidate, architecture, assumed)
            if placement.longest_request >= placement.useful_length:
                return candidate
    return None


def _has_ragged_slices(layout: EngineConfig, spec: DecoderSpec) -> bool:
    moe = spec.find(MoeSpec)
    if moe is None or layout.enable_expert_parallel or layout.world_size == 1:
        return False
    return moe.inner_size % (layout.world_size * _TILE_WIDTH) != 0


def _layouts_from(fewest: int, config: EngineConfig, spec: DecoderSpec) -> Iterator[EngineConfig]:
    """By their number of devices. Leaves out those whose ranks hold the same weights as an earlier one's."""
    has_experts = spec.find(MoeSpec) is not None
    seen = set()
    for devices in range(fewest, MOST_SEARCHED_DEVICES + 1):
        variants = [config]
        if devices > _LARGEST_DEFAULT_TP and "tensor_parallel_size" not in config.model_fields_set:
            variants.append(config.model_copy(update={"tensor_parallel_size": devices}))
        for variant in variants:
            with suppress(ConfigError):
                layout = spread_over(devices, variant, spec)
                # Replicas share only their experts.
                shard = (layout.tensor_parallel_size, devices if has_experts else 0)
                if shard not in seen:
                    seen.add(shard)
                    yield layout
