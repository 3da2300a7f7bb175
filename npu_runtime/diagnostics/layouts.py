"""Whether a model fits on some devices, and the fewest on which it does."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from npu_runtime.cache_spec import CacheLayout
from npu_runtime.checkpoint.architecture import Architecture
from npu_runtime.config import EngineConfig
from npu_runtime.diagnostics.outline import Outline
from npu_runtime.errors import ConfigError
from npu_runtime.models.spec import DecoderSpec
from npu_runtime.moe.spec import MoeSpec
from npu_runtime.platforms.traits import Memory, StepMemory

PARALLEL_KEYS = {"tensor_parallel_size", "data_parallel_size", "enable_expert_parallel"}
# A layout that is searched for must hold one request of this length, unless `max_model_len` says otherwise.
USEFUL_REQUEST_TOKENS = 32768
MOST_SEARCHED_DEVICES = 128
# The ranks of one server, between which a sum in every layer is cheap.
_LARGEST_DEFAULT_TP = 8


class Assumptions(NamedTuple):
    """What only a device could tell."""

    device_bytes: int | None
    step_bytes: int
    bytes_per_second: float | None = None


class Placement:
    """One rank's memory under some settings."""

    def __init__(self, config: EngineConfig, architecture: Architecture, assumed: Assumptions) -> None:
        self.outline = Outline(config, architecture)
        traits = self.outline.traits
        device_bytes = assumed.device_bytes or traits.usual_memory
        if not device_bytes:
            raise ConfigError(f"give --device-memory, since {config.platform} has no usual size")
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
        self.longest_request = self.outline.cache.longest_request(self.layout)
        if config.num_gpu_blocks_override:
            # The engine takes an override without a budget, so only the device's size limits it.
            sizer = self.outline.cache
            block_bytes = self.layout.num_blocks * sizer.sizes.per_block(sizer.spec)
            state_bytes = self.layout.slot_rows * sizer.sizes.per_slot(sizer.spec)
            if block_bytes + state_bytes + self.collective_bytes > memory.free:
                self.longest_request = 0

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
    """The settings with the fewest devices that hold a useful request. Parallel keys that are set stay."""
    # This raises what no number of devices would mend, and its weights rule the smallest numbers out.
    alone = Placement(without_layout(config), architecture, assumed)
    fewest = math.ceil(alone.outline.weight_bytes / alone.device_bytes)
    for candidate in _layouts_from(fewest, config, architecture.spec):
        # The platform or the model may refuse these parallel sizes.
        with suppress(ConfigError):
            placement = alone if candidate.world_size == 1 else Placement(candidate, architecture, assumed)
            if placement.longest_request >= placement.useful_length:
                return candidate
    return None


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
