"""How a model would lie on devices that are not at hand, and the most tokens a second that they allow."""

import math
from itertools import groupby
from typing import NamedTuple

from npu_runtime.checkpoint.architecture import Architecture
from npu_runtime.config import EngineConfig
from npu_runtime.diagnostics.needs import Load
from npu_runtime.diagnostics.outline import Outline
from npu_runtime.diagnostics.speed import speed_bound
from npu_runtime.errors import ConfigError
from npu_runtime.models.spec import DecoderSpec
from npu_runtime.moe.dispatch import DispatchPlan, describe_layout
from npu_runtime.moe.spec import MoeSpec
from npu_runtime.platforms.traits import Memory, PeakRates, StepMemory
from npu_runtime.runner.graph_plan import plan_depths, plan_graph_shapes
from npu_runtime.runner.limits import Limits
from npu_runtime.runner.profile import CacheCost, fit_context

# The ranks of one server, between which a sum in every layer is cheap.
_LARGEST_DEFAULT_TP = 8
_PARALLEL_KEYS = {"tensor_parallel_size", "data_parallel_size", "enable_expert_parallel"}
# The tokens of each stream, for the bound on speed.
_CONTEXT = 1024


class Assumptions(NamedTuple):
    """What only a device could tell."""

    device_bytes: int | None
    step_bytes: int
    bytes_per_second: float | None = None


def spread_over(devices: int, config: EngineConfig, spec: DecoderSpec) -> EngineConfig:
    """Fills in the parallel settings that `config` leaves out."""
    given = config.model_dump(include=config.model_fields_set & _PARALLEL_KEYS)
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


def plan(config: EngineConfig, architecture: Architecture, assumed: Assumptions) -> dict[str, str]:
    outline = Outline(config, architecture)
    traits = outline.traits
    device_bytes = assumed.device_bytes or traits.usual_memory
    if not device_bytes:
        raise ConfigError(f"give --device-memory, since {config.platform} has no usual size")
    limits = outline.blueprint.limits
    dispatch = outline.blueprint.dispatch
    cost = CacheCost.of(outline.caches + outline.head_caches)
    memory = Memory(device_bytes, device_bytes - outline.weight_bytes, outline.weight_bytes)
    # A graph never holds a prefill, so its step is smaller than the largest.
    step = StepMemory(assumed.step_bytes, assumed.step_bytes // 2)
    mc2_tokens_per_rank = dispatch.capacity // config.tensor_parallel_size if dispatch.uses_mc2 else 0
    collective_bytes = traits.collective_bytes(mc2_tokens_per_rank)
    budget = traits.cache_budget(memory, step, collective_bytes)
    blocks = config.num_gpu_blocks_override or cost.affordable_blocks(budget, limits)
    if blocks:
        limits = fit_context(limits, blocks, config, architecture.spec)

    facts = {
        "layout": describe_layout(config, dispatch) if config.world_size > 1 else "1 rank",
        "dtype": traits.describe_weights(),
        "assumed": f"{_size(device_bytes)} a device, of which a step takes {_size(assumed.step_bytes)}",
        "weights per rank": _size(outline.weight_bytes),
    }
    if collective_bytes:
        facts["collective buffers"] = f"{_size(collective_bytes)} a rank"
    if cost.state_bytes:
        facts["state per rank"] = f"{_size(cost.state_bytes)} for {limits.max_num_seqs} sequences"
    per_token = cost.bytes_per_block / limits.block_size / 1024
    facts["KV cache per rank"] = f"{_size(blocks * cost.bytes_per_block)}, at {per_token:.1f} KiB a token"
    facts["tokens that fit"] = _describe_fit(blocks * limits.block_size, limits, config.data_parallel_size)
    graphs = plan_graph_shapes(traits, limits, dispatch)
    for depth in plan_depths(traits, limits):
        sizes = sorted({graph.size for graph in graphs if graph.depth == depth})
        facts[f"sizes at depth {depth}" if depth else "graph sizes"] = ", ".join(map(str, sizes)) or "none"
    if outline.shape.routing:
        facts["MC2 capacity"] = f"{dispatch.capacity} tokens" if dispatch.uses_mc2 else "MC2 is not used"
        facts["dispatch"] = _describe_strategies(dispatch, limits.max_num_batched_tokens)
    rates = _choose_rates(traits.peak_rates, assumed.bytes_per_second)
    if blocks and rates:
        facts |= _describe_speed(outline, limits, blocks, rates)
    elif blocks:
        facts["speed"] = f"give --bandwidth for a bound, since {config.platform} has no usual one"
    return facts


def _choose_rates(published: PeakRates | None, bytes_per_second: float | None) -> PeakRates | None:
    if not bytes_per_second:
        return published
    # Where the arithmetic rates are unknown, the bandwidth alone is still a bound.
    rates = published or PeakRates(bytes_per_second, math.inf, math.inf)
    return rates._replace(bytes_per_second=bytes_per_second)


def _describe_speed(outline: Outline, limits: Limits, blocks: int, rates: PeakRates) -> dict[str, str]:
    context = min(_CONTEXT, limits.max_model_len)
    replicas = outline.traits.config.data_parallel_size
    full_batch = min(limits.max_num_seqs, blocks // limits.blocks_for(context + limits.max_depth))
    peaks = f"{rates.bytes_per_second / 1e9:,g} GB/s"
    if math.isfinite(rates.float_operations_per_second):
        peaks += f" and {rates.float_operations_per_second / 1e12:,g} TFLOPS"
    facts = {"speed": f"an upper bound, not a measurement: {peaks} a device, {context:,} tokens of context"}
    for streams in sorted({1, full_batch * replicas}):
        load = Load(streams, context)
        name = f"{streams:,} streams" if streams > 1 else "1 stream"
        facts[name] = _describe_bound(outline, load, rates)
        deepest = limits.max_verified_tokens // load.streams_of_busiest(replicas) - 1
        if (depth := min(limits.max_depth, deepest)) > 0:
            bound = _describe_bound(outline, load._replace(depth=depth), rates)
            facts[f"{name}, depth {depth}"] = f"{bound}, if every draft is accepted"
    return facts


def _describe_bound(outline: Outline, load: Load, rates: PeakRates) -> str:
    bound = speed_bound(outline, load, rates)
    cause = f"moving {_size(round(bound.step_bytes))} a step" if bound.is_memory_bound else "arithmetic"
    return f"at most {math.ceil(bound.tokens_per_second):,} tokens/s, set by {cause}"


def _describe_fit(tokens: int, limits: Limits, replicas: int) -> str:
    if not tokens:
        return "none: the model does not fit"
    where = f" in each of {replicas} replicas" if replicas > 1 else ""
    return f"{tokens:,}{where}; a request may have {limits.max_model_len:,}"


def _describe_strategies(dispatch: DispatchPlan, most_tokens: int) -> str:
    spans = [
        (strategy, list(counts)) for strategy, counts in groupby(range(1, most_tokens + 1), dispatch.strategy)
    ]
    return ", ".join(f"{strategy.value} for {counts[0]} to {counts[-1]} tokens" for strategy, counts in spans)


def _size(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.1f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.1f} MiB"
