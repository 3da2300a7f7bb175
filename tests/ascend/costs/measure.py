"""Counts what the decode steps of one set-up cost, and the memory that is left for its cache."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from torch.utils._pytree import tree_map_only

from npu_runtime import SamplingParams
from npu_runtime.diagnostics.needs import Load, step_needs
from npu_runtime.diagnostics.outline import Outline
from npu_runtime.step import SamplingBatch, SamplingOptions
from tests.ascend.costs.meta_npu import Call
from tests.ascend.costs.meta_rank import LayerEnd, Sampled, start_rank
from tests.ascend.costs.touched import Touched

CONTEXT = 1024
STREAMS = (1, 32)
# What each kind of request asks for, and the options that it uses by that.
REQUESTS = {
    "greedy": (SamplingParams(temperature=0), SamplingOptions()),
    "top-p": (SamplingParams(temperature=1, top_p=0.9), SamplingOptions(random=True, top_p=True)),
}
# The engine is started a second time with this limit, to see what changes with it. Up to 2,048 tokens, a
# model with sparse attention would have no indexer.
SHORT_MODEL_LEN = 3 * CONTEXT


@dataclass(frozen=True)
class StepCost:
    # Pairs of an operator's name and one of its kernels.
    kernels: list
    # The same for the last layer of each kind. The model's first is left out, as it has each step's own work.
    layers: dict
    needed_bytes: float
    unused_options: list
    is_replayed: bool

    @property
    def moved_bytes(self):
        return sum(kernel.bytes for _, kernel in self.kernels)

    def bytes_by_operator(self):
        totals = Counter()
        for operator, kernel in self.kernels:
            totals[operator] += kernel.bytes
        return totals


class MemoryUse(NamedTuple):
    """In bytes, but for the last."""

    total: int
    # The weights, the caches, and the inputs and results of the graphs.
    lasting: int
    eager_step: int
    graph_pool: int
    collectives: int
    cached_tokens: int


@dataclass(frozen=True)
class Costs:
    # By the number of streams and the kind of request.
    steps: dict
    # By operator: the most bytes that it adds to a step, over those at SHORT_MODEL_LEN.
    growth: dict
    memory: MemoryUse
    depth: int
    has_torch_delta_rule: bool


def measure(config, architecture, total_bytes=None):
    outline = Outline(config, architecture)
    with start_rank(config, architecture, total_bytes) as rank:
        memory = _memory_use(rank, outline)
        steps = _steps(rank, outline)
    short = config.model_copy(update={"max_model_len": SHORT_MODEL_LEN})
    with start_rank(short, architecture, total_bytes, measures_memory=False) as rank:
        short_steps = _steps(rank, outline)
    growth = Counter()
    for case, step in steps.items():
        growth |= step.bytes_by_operator() - short_steps[case].bytes_by_operator()
    fused = any("gated_delta_rule" in operator for step in steps.values() for operator, _ in step.kernels)
    depth = outline.blueprint.limits.max_depth
    return Costs(steps, growth, memory, depth, bool(outline.shape.recurrent) and not fused)


def _memory_use(rank, outline):
    """The cache holds what the engine gave it, less any part of that for which the device has no room."""
    runtime, runner = rank.npu.runtime, rank.runner
    uses = (
        runtime.memory.allocated,
        runtime.eager_step_bytes,
        runtime.graph_pool_bytes,
        runtime.collective_bytes,
    )
    excess = max(sum(uses) - runtime.total_bytes, 0)
    layout = runner.caches.layout
    block_bytes = outline.cache.sizes.per_block(outline.cache.spec)
    tokens = max(layout.num_tokens + -excess // block_bytes * layout.block_size, 0)
    return MemoryUse(runtime.total_bytes, *uses, tokens)


def _steps(rank, outline):
    steps = {}
    for streams, request in product(STREAMS, REQUESTS):
        params, used = REQUESTS[request]
        load = Load(streams, CONTEXT, rank.runner.limits.max_depth)
        log = rank.decode(load, params)
        touched = Touched(load, outline.traits.config.data_parallel_size, outline.shape.routing)
        steps[streams, request] = StepCost(
            *_kernels_by_layer(log, touched),
            step_needs(outline, load).bytes,
            _unused_options(rank, log, used),
            rank.runner.has_replayed,
        )
    return steps


def _kernels_by_layer(log, touched):
    """A layer starts where the one before it ends, so with its first norm."""
    kernels, layers, calls = [], {}, []
    for entry in [*log, None]:
        if isinstance(entry, Call):
            calls.append(entry)
        elif not isinstance(entry, Sampled):
            is_layer = isinstance(entry, LayerEnd)
            own = [
                (call.operator.overloadpacket.__name__, kernel)
                for call in calls
                for kernel in touched.kernels(call, entry.depth if is_layer else None)
            ]
            if is_layer and not entry.is_draft and kernels:
                layers[entry.kind] = own
            kernels += own
            calls = []
    return kernels, layers


def _unused_options(rank, log, used):
    """Those that the step ran with and no request uses, if it would launch other kernels without them."""
    sampled = [entry for entry in log if isinstance(entry, Sampled)]
    assert sampled, "the step has sampled nothing"

    def launched(**changes):
        def change(batch):
            return replace(batch, options=batch.options._replace(**changes))

        with rank.npu.activate(), rank.npu.emulated.logging([]) as calls:
            for method, args in sampled:
                method(*tree_map_only(SamplingBatch, change, args))
        return [kernel.name for call in calls if isinstance(call, Call) for kernel in call.kernels]

    as_run = launched()
    unused = [name for name, is_used in used._asdict().items() if not is_used]
    if launched(**dict.fromkeys(unused, False)) == as_run:
        return []
    # Two options may share their kernels, so that leaving out only one of them changes nothing.
    alone = [name for name in unused if launched(**{name: False}) != as_run]
    ran_with = next(arg.options for arg in sampled[0].args if isinstance(arg, SamplingBatch))
    return alone or [name for name in unused if getattr(ran_with, name)]
