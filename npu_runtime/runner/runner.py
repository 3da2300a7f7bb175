"""Runs batches on one rank's model: decode batches by graph replay, and the rest eagerly."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from npu_runtime.checkpoint.checkpoint import Checkpoint
from npu_runtime.config import EngineConfig
from npu_runtime.distributed import peers
from npu_runtime.errors import ConfigError
from npu_runtime.layers.mixer import Cache
from npu_runtime.models.decoder import States
from npu_runtime.moe.load import ExpertLoad
from npu_runtime.platforms.operands import KvCache, RecurrentState
from npu_runtime.platforms.platform import Forward
from npu_runtime.platforms.traits import StepMemory
from npu_runtime.runner.batch import Batch, Chunk, Samples
from npu_runtime.runner.blueprint import Blueprint
from npu_runtime.runner.buffers import StepBuffers, StepShape, describe_step
from npu_runtime.runner.graph_plan import GraphShape, largest_of_each_depth, plan_depths, plan_graph_shapes
from npu_runtime.runner.operator_trial import create_checked_platform
from npu_runtime.runner.profile import CacheCost, fit_context, largest_batch, largest_decode, shared_caches
from npu_runtime.runner.results import read_samples
from npu_runtime.runner.seats import Seating, Seats
from npu_runtime.speculation.head_files import find_head
from npu_runtime.step import EVERY_OPTION, Purpose, SamplingOptions, Step


@dataclass(frozen=True)
class Graph:
    size: int
    depth: int
    options: SamplingOptions | None  # None if sampling runs eagerly after the graph
    buffers: StepBuffers
    replay: Forward


class _Computed(NamedTuple):
    """A step as far as the model's last norm."""

    token_ids: Tensor  # with the drafts
    states: States


class _Prepared(NamedTuple):
    batch: Batch
    seating: Seating
    buffers: StepBuffers
    step: Step
    graph: Graph | None


class Runner:
    """With several ranks, all create theirs at the same time."""

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        shape = checkpoint.architecture.shape(config)
        self._config = config
        self.platform = create_checked_platform(config, shape, checkpoint)
        blueprint = Blueprint(checkpoint.architecture.spec, self.platform.traits)
        self.limits, self.dispatch = blueprint.limits, blueprint.dispatch
        self._depths = plan_depths(self.platform.traits, self.limits)
        self.in_lockstep = config.data_parallel_size > 1 and shape.routing is not None
        self.replayed_steps = self.eager_steps = 0
        self.has_replayed = False
        self._ops = self.platform.ops
        self._prepared: _Prepared | None = None
        self._await_upload: Callable[[], object] | None = None
        try:
            with self.platform.activate():
                counted = shape.routing.experts if shape.routing and not config.disable_log_stats else 0
                self._expert_load = ExpertLoad(self._ops, counted)
                self._load_model(blueprint, checkpoint)
                self._allocate_caches()
                self._capture_graphs()
        except RuntimeError as cause:
            raise ConfigError(
                f"the model failed to start on {self.platform.describe()}: {cause}\n"
                "Unless memory ran out, `triton-npu selftest` finds the operator or the graph at fault"
            ) from cause

    def prepare(self, batch: Batch) -> None:
        """Does most of `launch` ahead, for a batch without drafts, while the step before it is running."""
        with self.platform.activate():
            if self._await_upload:
                self._await_upload()
            self._prepared = self._prepare(batch, 0)

    def launch(self, batch: Batch, depth: int) -> None:
        """Starts a step with `depth` drafts for each row. The step before must have been collected."""
        prepared, self._prepared = self._prepared, None
        with self.platform.activate():
            if prepared is None or prepared.batch is not batch:
                prepared = self._prepare(batch, depth)
            _, seating, buffers, step, graph = prepared
            buffers.upload(batch)
            self._await_upload = self.platform.fence() if graph else None
            self._clear_new_states(batch.chunks)
            self.has_replayed = graph is not None
            if graph:
                result = graph.replay(step)
                self.replayed_steps += 1
            else:
                result = self.forward(step)
                self.eager_steps += 1
        self._launched = result, seating, step

    def collect(self) -> Samples:
        """Waits for the step. A chunk has real samples only if it ends its prompt.

        Any row may get NO_TOKEN. Its keys and values are then gone, so its sequence must end or start anew.
        """
        with self.platform.activate():
            result, seating, step = self._launched
            del self._launched
            samples, failures = read_samples(result, seating, step.depth, self.limits.max_logprobs)
            for row, place in failures.items():
                self._erase(step, row, place)
            return samples

    def forward(self, step: Step) -> Tensor:
        """The whole step: draft, compute, sample and accept. A graph holds it, or only `_compute`."""
        return self._sample(step, self._compute(step))

    def _compute(self, step: Step) -> _Computed:
        self._ops.begin_step()
        self._expert_load.begin_step()
        token_ids = self.proposer.draft(step) if step.depth else step.token_ids
        states = self.model.forward(token_ids, step, self.caches, self.proposer.taps)
        self._expert_load.add_up()
        return _Computed(token_ids, states)

    def _sample(self, step: Step, computed: _Computed) -> Tensor:
        ops = self._ops
        sampling = step.sampling
        token_ids, states = computed
        if step.depth and sampling.options.penalised:
            ops.write_rows(sampling.history.view(-1, 1), step.history_places, token_ids[:, None])
        logits = self.model.logits(
            states.hidden if step.depth else ops.select_rows(states.hidden, step.last_rows)
        )
        sampled = ops.sample(logits, sampling)
        self.proposer.observe(step, states, sampled)
        return ops.report(
            logits, ops.accept(token_ids, sampled, step.depth) if step.depth else sampled, sampling
        )

    def take_expert_load(self) -> list[int]:
        with self.platform.activate():
            return self._expert_load.take()

    def describe(self, chunks: list[Chunk], purpose: Purpose, depth: int = 0) -> Step:
        return describe_step(self._seats, chunks, purpose, EVERY_OPTION, depth)

    def depths_for(self, size: int) -> list[int]:
        """Those at which a decode batch may run, from zero up."""
        depths = [
            depth
            for depth in self._depths
            if not depth or size * (1 + depth) <= self.limits.max_verified_tokens
        ]
        settings = self._config.speculative_config
        # A choice by speed would never leave a graph for an eager step.
        if settings and settings.adaptive_depth and self._largest_graphs.get(0, 0) >= size:
            return [depth for depth in depths if self._largest_graphs.get(depth, 0) >= size]
        return depths

    def _prepare(self, batch: Batch, depth: int) -> _Prepared:
        seating = self._seats.prepare(batch)
        tokens, options = batch.num_tokens, seating.options
        prefills = tokens > len(batch)
        if self.in_lockstep:
            tokens, any_prefills, *asked = peers.largest([tokens, prefills, *options])
            prefills, options = bool(any_prefills), SamplingOptions(*map(bool, asked))
        graph = None if prefills else self._graph_for(tokens, depth, options)
        buffers = graph.buffers if graph else StepBuffers(self._seats, StepShape.of(batch, depth), None)
        step = buffers.write(batch, seating, Purpose.SERVE, 0 if graph else tokens * (1 + depth))
        self._ops.check_step(step, self._kv_caches[0].shape)
        return _Prepared(batch, seating, buffers, step, graph)

    def _graph_for(self, size: int, depth: int, options: SamplingOptions) -> Graph | None:
        """The smallest graph that has exactly these options, or whose variant serves every batch."""
        suitable = (options, self.platform.traits.graph_variants[-1])
        fitting = (graph for graph in self.graphs if graph.depth == depth and graph.size >= size)
        return next((graph for graph in fitting if graph.options in suitable), None)

    def _clear_new_states(self, chunks: list[Chunk]) -> None:
        for seat in (chunk.sequence.seat for chunk in chunks if chunk.begin == 0):
            for state in self.states:
                self._ops.clear_state(state, self._seats.ring.first_slot(seat))

    def _erase(self, step: Step, row: int, place: int) -> None:
        """A row's tokens from `place` on. A kernel may weigh a block's unused end by 0, which keeps NaN."""
        first, end = (0, *step.host_query_ends)[row] + place, step.host_query_ends[row]
        slots = step.slots[first:end].clone()
        for cache in self._kv_caches:
            self._ops.clear_kv(cache, slots)
        # A head's entry is made from the token after it, so one more is spoilt.
        column, offset = divmod(step.host_context_lens[row] - (end - first) - 1, self.limits.block_size)
        for cache in self._head_caches if column >= 0 else ():
            before = step.block_table[row, column : column + 1] * self.limits.block_size + offset
            self._ops.clear_kv(cache, before)

    def _load_model(self, blueprint: Blueprint, checkpoint: Checkpoint) -> None:
        config, platform, dispatch = self._config, self.platform, self.dispatch
        head = find_head(config.head_name) if config.head_name else None
        self._wait_for_peers()
        mc2 = (
            platform.open_mc2(dispatch.capacity // config.tensor_parallel_size) if dispatch.uses_mc2 else None
        )
        self.model, self.proposer = blueprint.build(
            self._ops, checkpoint.tensors, head, platform.form_group, self._expert_load, mc2
        )
        self._wait_for_peers()

    def _allocate_caches(self) -> None:
        config = self._config
        self._seats = Seats(self.platform, self.limits)
        self.num_blocks = config.num_gpu_blocks_override or self._count_affordable_blocks()
        if config.world_size > 1:
            self.num_blocks = -peers.largest([-self.num_blocks])[0]
        self.limits = fit_context(self.limits, self.num_blocks, config, self.model.spec)
        if self.limits != self._seats.limits:
            self._seats = Seats(self.platform, self.limits)
        size = self.limits.cache_size(self.limits.padding_blocks + self.num_blocks)
        self.caches: list[Cache] = [mixer.allocate(size) for mixer in self.model.mixers]
        of_proposer = self.proposer.allocate(size)
        caches = self.caches + of_proposer
        self.states = [cache for cache in caches if isinstance(cache, RecurrentState)]
        self._kv_caches = [cache for cache in caches if isinstance(cache, KvCache)]
        self._head_caches = [cache for cache in of_proposer if isinstance(cache, KvCache)]

    def _count_affordable_blocks(self) -> int:
        limits, chunks = self.limits, largest_batch(self.limits)
        size = limits.cache_size(chunks[-1].sequence.blocks[-1] + 1)
        self.caches = shared_caches(self.model, size)
        cost = CacheCost.of(self.caches + self.proposer.allocate(size))
        step = self._measure_steps(chunks)
        # The profile's own caches must not count as used memory.
        self.caches = []
        self.proposer.allocate(limits.cache_size(1))
        return cost.affordable_blocks(self.platform.cache_budget(step), limits)

    def _measure_steps(self, chunks: list[Chunk]) -> StepMemory:
        limits = self.limits
        depth = limits.max_depth
        decode_tokens = {limits.max_verified_tokens} if depth else set()
        if self.dispatch.uses_mc2:
            # It allocates for the worst routing, however few the tokens.
            decode_tokens.add(min(self.dispatch.capacity, limits.max_verified_tokens))
        shapes = plan_graph_shapes(self.platform.traits, limits, self.dispatch)

        def run_largest_steps() -> None:
            self.forward(self.describe(chunks, Purpose.PROFILE))
            for tokens in sorted(decode_tokens):
                self.forward(self.describe(largest_decode(chunks, tokens, depth), Purpose.PROFILE, depth))

        def run_largest_graphs() -> None:
            for shape in largest_of_each_depth(shapes):
                rows = largest_decode(chunks, shape.tokens, shape.depth)
                step = describe_step(self._seats, rows, Purpose.PROFILE, shape.options, shape.depth)
                (self._compute if shape.options is None else self.forward)(step)

        measured = self.platform.measure(run_largest_steps, run_largest_graphs)
        # A graph that ends before the logits keeps its hidden states in the pool.
        row_bytes = (1 + len(self.proposer.taps)) * self.model.spec.hidden_size * self._ops.dtype.itemsize
        kept = sum(shape.tokens * row_bytes for shape in shapes if shape.options is None)
        return measured._replace(decode=measured.decode + kept)

    def _capture_graphs(self) -> None:
        shapes = plan_graph_shapes(self.platform.traits, self.limits, self.dispatch)
        self._largest_graphs = {shape.depth: shape.size for shape in shapes}
        self._wait_for_peers()
        # Largest first, so that the smaller graphs fit into the memory that it leaves in the shared pool.
        by_tokens = sorted(shapes, key=lambda shape: shape.tokens, reverse=True)
        captured = {shape: self._capture(shape) for shape in by_tokens}
        self.graphs = [captured[shape] for shape in shapes]
        # The first step may write into these buffers before any read-back has waited for their copies.
        self.platform.fence()()
        self._wait_for_peers()

    def _capture(self, shape: GraphShape) -> Graph:
        size, depth, options = shape
        step_shape = StepShape(shape.tokens, size, self.limits.max_positions, depth)
        buffers = StepBuffers(self._seats, step_shape, options)
        padding = buffers.fill(Batch(), Purpose.CAPTURE)
        if options is not None:
            return Graph(size, depth, options, buffers, self.platform.capture(self.forward, padding))
        replay_model = self.platform.capture(self._compute, padding)

        def replay(step: Step) -> Tensor:
            # The host launches the sampling while the device is still running the model.
            self._ops.begin_step()
            return self._sample(step, replay_model(step))

        return Graph(size, depth, None, buffers, replay)

    def _wait_for_peers(self) -> None:
        """On the host, where a rank that has failed shows as an error. A device's collective would hang."""
        if self._config.world_size > 1:
            peers.largest([0])
