"""How a model would lie on devices that are not at hand, and the most tokens a second that they allow."""

import math
from itertools import groupby
from typing import NamedTuple

from npu_runtime.cache_spec import CacheLayout, Sharing
from npu_runtime.checkpoint.architecture import Architecture
from npu_runtime.config import EngineConfig
from npu_runtime.diagnostics.adapter_checks import describe_adapters
from npu_runtime.diagnostics.layouts import (
    MOST_SEARCHED_DEVICES,
    Assumptions,
    Placement,
    find_smallest_layout,
    without_layout,
)
from npu_runtime.diagnostics.needs import Load
from npu_runtime.diagnostics.outline import Outline
from npu_runtime.diagnostics.speed import speed_bound
from npu_runtime.errors import ConfigError
from npu_runtime.moe.dispatch import DispatchPlan, describe_layout
from npu_runtime.platforms.traits import PeakRates
from npu_runtime.runner.cache_sizing import SHORTEST_REQUEST, CacheSizer
from npu_runtime.runner.graph_plan import plan_depths, plan_graph_shapes, plan_piecewise_sizes
from npu_runtime.runner.limits import Limits

# The tokens of each stream, for the bound on speed.
_CONTEXT = 1024


class Plan(NamedTuple):
    facts: dict[str, str]
    fits: bool


def plan(config: EngineConfig, architecture: Architecture, assumed: Assumptions) -> Plan:
    placement = Placement(config, architecture, assumed)
    outline = placement.outline
    layout = placement.layout
    traits = outline.traits
    limits = outline.blueprint.limits
    dispatch = outline.blueprint.dispatch
    fits = placement.longest_request >= SHORTEST_REQUEST
    if fits:
        try:
            limits = outline.cache.fit_limits(layout)
        except ConfigError as cause:
            raise ConfigError(f"{cause}; {suggest_layout(config, architecture, assumed)}") from cause

    device_size = describe_size(placement.device_bytes)
    facts = {
        "layout": describe_layout(config, dispatch) if config.world_size > 1 else "1 rank",
        "dtype": traits.describe_weights(),
        "assumed": f"{device_size} a device, of which a step takes {describe_size(assumed.step_bytes)}",
        "weights per rank": describe_size(outline.weight_bytes),
    }
    if lora := outline.lora:
        slots = f"{lora.max_loras} of rank {lora.max_rank}"
        facts["adapter slots"] = f"{slots}, which take {describe_size(outline.lora_bytes)} of those weights"
        facts |= describe_adapters(config, lora)
    if tower := placement.tower:
        total = describe_size(tower.lasting_bytes)
        facts["vision tower"] = (
            f"{describe_size(tower.weight_bytes)} more a rank, and {total} with its outputs and an image of "
            f"{min(tower.tower.images.most_tokens, tower.limits.max_model_len):,} tokens"
        )
    elif placement.tower_absence:
        facts["vision tower"] = f"left out, since {placement.tower_absence}"
    if placement.collective_bytes:
        facts["collective buffers"] = f"{describe_size(placement.collective_bytes)} a rank"
    facts |= _describe_cache(outline.cache, layout, limits, fits)
    if not fits:
        facts["what would fit"] = suggest_layout(config, architecture, assumed)
    graphs = plan_graph_shapes(traits, limits, dispatch)
    for depth in plan_depths(traits, limits):
        sizes = sorted({graph.size for graph in graphs if graph.depth == depth})
        facts[f"sizes at depth {depth}" if depth else "graph sizes"] = ", ".join(map(str, sizes)) or "none"
    facts["piecewise sizes"] = describe_token_counts(plan_piecewise_sizes(traits, limits, dispatch))
    if outline.shape.routing:
        facts["MC2 capacity"] = f"{dispatch.capacity} tokens" if dispatch.uses_mc2 else "MC2 is not used"
        facts["dispatch"] = _describe_strategies(dispatch, limits.max_num_batched_tokens)
    rates = choose_rates(traits.peak_rates, assumed.bytes_per_second)
    if fits and rates:
        facts |= _describe_speed(outline, limits, layout, rates)
    elif fits:
        facts["speed"] = f"give --bandwidth for a bound, since {config.platform} has no usual one"
    return Plan(facts, fits)


def suggest_layout(config: EngineConfig, architecture: Architecture, assumed: Assumptions) -> str:
    layout = find_smallest_layout(without_layout(config), architecture, assumed)
    if layout is None:
        return f"no layout of up to {MOST_SEARCHED_DEVICES} devices is enough"
    keys = f"tensor_parallel_size {layout.tensor_parallel_size}"
    if layout.data_parallel_size > 1:
        keys += f", data_parallel_size {layout.data_parallel_size}"
    if layout.enable_expert_parallel:
        keys += ", enable_expert_parallel true"
    return f"--devices {layout.world_size} is enough, with {keys}"


def _describe_cache(sizer: CacheSizer, layout: CacheLayout, limits: Limits, fits: bool) -> dict[str, str]:
    block_bytes = sizer.sizes.per_block(sizer.spec)
    slot_bytes = sizer.sizes.per_slot(sizer.spec)
    facts = {}
    if layout.has_recurrent_state:
        each = f"{describe_size(layout.slots_per_sequence * slot_bytes)} a sequence"
        if layout.sharing is Sharing.NONE:
            state = f"{describe_size(layout.slot_rows * slot_bytes)} beside the KV cache, at {each}"
        else:
            state = f"{each}, from the KV cache's memory"
        facts["state per rank"] = f"{state}, for up to {limits.max_num_seqs} sequences" if fits else each
        if fits and layout.sharing is Sharing.NONE and sizer.config.enable_prefix_caching:
            spare = layout.num_slots - limits.max_num_seqs * layout.slots_per_sequence
            facts["kept states"] = f"{spare}, and those of the sequences that are not running"
    per_token = block_bytes * len(layout.windows) / limits.block_size / 1024
    facts["KV cache per rank"] = (
        f"{describe_size(layout.num_blocks * block_bytes)}, at {per_token:.1f} KiB a token"
    )
    if not fits:
        return facts | {"tokens that fit": "none: the model does not fit"}
    replicas = sizer.config.data_parallel_size
    where = f" in each of {replicas} replicas" if replicas > 1 else ""
    longest = f"a request may have {limits.max_model_len:,}"
    return facts | {"tokens that fit": f"{layout.num_tokens:,}{where}; {longest}"}


def choose_rates(published: PeakRates | None, bytes_per_second: float | None) -> PeakRates | None:
    if not bytes_per_second:
        return published
    # Where the arithmetic rates are unknown, the bandwidth alone is still a bound.
    rates = published or PeakRates(bytes_per_second, math.inf, math.inf)
    return rates._replace(bytes_per_second=bytes_per_second)


def _describe_speed(
    outline: Outline, limits: Limits, layout: CacheLayout, rates: PeakRates
) -> dict[str, str]:
    context = min(_CONTEXT, limits.max_model_len)
    replicas = outline.traits.config.data_parallel_size
    full_batch = min(limits.max_num_seqs, layout.sequences_that_fit(context, limits.max_num_batched_tokens))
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
    cause = (
        f"moving {describe_size(round(bound.step_bytes))} a step" if bound.is_memory_bound else "arithmetic"
    )
    return f"at most {math.ceil(bound.tokens_per_second):,} tokens/s, set by {cause}"


def describe_token_counts(counts: list[int]) -> str:
    if len(counts) > 2 and counts[-1] == len(counts):
        return f"1 to {counts[-1]}"
    return ", ".join(map(str, counts)) or "none"


def _describe_strategies(dispatch: DispatchPlan, most_tokens: int) -> str:
    spans = [
        (strategy, list(counts)) for strategy, counts in groupby(range(1, most_tokens + 1), dispatch.strategy)
    ]
    return ", ".join(f"{strategy.value} for {counts[0]} to {counts[-1]} tokens" for strategy, counts in spans)


def describe_size(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.1f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.1f} MiB"
