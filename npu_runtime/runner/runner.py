"""Runs batches on one rank's model: decode batches by graph replay, and the rest eagerly."""

from dataclasses import dataclass
from itertools import product

from torch import Tensor

from npu_runtime.config import EngineConfig
from npu_runtime.distributed import peers
from npu_runtime.distributed.groups import form_groups
from npu_runtime.errors import ConfigError
from npu_runtime.layers.mixer import Cache
from npu_runtime.layers.weights import Weights
from npu_runtime.models.checkpoint import Checkpoint
from npu_runtime.models.decoder import Decoder
from npu_runtime.moe.dispatch import plan_dispatch
from npu_runtime.moe.strategies import Dispatcher
from npu_runtime.platforms.operands import KvCache, RecurrentState
from npu_runtime.platforms.platform import Forward
from npu_runtime.platforms.registry import create_platform
from npu_runtime.runner.batch import Chunk, Sample
from npu_runtime.runner.buffers import StepBuffers, describe_step
from npu_runtime.runner.limits import resolve_limits
from npu_runtime.runner.profile import CacheCost, fit_context, largest_batch, shared_caches
from npu_runtime.runner.results import read_samples
from npu_runtime.runner.seats import Seats
from npu_runtime.step import EVERY_OPTION, Purpose, SamplingOptions, Step


@dataclass(frozen=True)
class Graph:
    size: int
    options: SamplingOptions
    buffers: StepBuffers
    replay: Forward


class Runner:
    """With several ranks, all create theirs at the same time."""

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        shape = checkpoint.architecture.shape(config)
        self._config = config
        self.platform = create_platform(config, shape)
        self.limits = resolve_limits(config, checkpoint.architecture.spec, self.platform.traits)
        self.dispatch = plan_dispatch(config, self.platform.traits.dispatch, self.limits.max_num_seqs)
        self.in_lockstep = config.data_parallel_size > 1 and shape.routing is not None
        self.replayed_steps = self.eager_steps = 0
        self._ops = self.platform.ops
        try:
            with self.platform.activate():
                self._load_model(checkpoint)
                self._allocate_caches()
                self._capture_graphs()
        except RuntimeError as cause:
            raise ConfigError(
                f"the model failed to start on {self.platform.describe()}: {cause}\n"
                "Unless memory ran out, `triton-npu selftest` finds the operator or the graph at fault"
            ) from cause

    def run(self, chunks: list[Chunk]) -> list[Sample]:
        """Computes the chunks. A chunk's sample means something only if the chunk ends its sequence."""
        with self.platform.activate():
            tokens, options = sum(chunk.end - chunk.begin for chunk in chunks), self._seats.options_of(chunks)
            prefills = tokens > len(chunks)
            if self.in_lockstep:
                tokens, any_prefills, *asked = peers.largest([tokens, prefills, *options])
                prefills, options = bool(any_prefills), SamplingOptions(*map(bool, asked))
            graph = None if prefills else self._graph_for(tokens, options)
            step = (
                graph.buffers.fill(chunks, Purpose.SERVE)
                if graph
                else describe_step(self._seats, chunks, Purpose.SERVE, options, peer_tokens=tokens)
            )
            self._ops.check_step(step, self._cache_shape)
            self._clear_new_states(chunks)
            if graph:
                result = graph.replay(step)
                self.replayed_steps += 1
            else:
                result = self.forward(step)
                self.eager_steps += 1
            return read_samples(result, chunks, self.limits)

    def forward(self, step: Step) -> Tensor:
        """The whole step, from token ids to sampled tokens. Every mode of execution runs this."""
        hidden = self.model.forward(step, self.caches)
        logits = self.model.logits(self._ops.select_rows(hidden, step.last_rows))
        return self._ops.report(logits, self._ops.sample(logits, step.sampling), step.sampling)

    def describe(self, chunks: list[Chunk], purpose: Purpose) -> Step:
        return describe_step(self._seats, chunks, purpose, EVERY_OPTION)

    def _graph_for(self, size: int, options: SamplingOptions) -> Graph | None:
        return next(
            (graph for graph in self.graphs if graph.size >= size and graph.options.covers(options)), None
        )

    def _clear_new_states(self, chunks: list[Chunk]) -> None:
        for seat in (chunk.sequence.seat for chunk in chunks if chunk.begin == 0):
            for state in self.states:
                self._ops.clear_state(state, seat)

    def _load_model(self, checkpoint: Checkpoint) -> None:
        config, platform, dispatch = self._config, self.platform, self.dispatch
        self._wait_for_peers()
        mc2 = (
            platform.open_mc2(dispatch.capacity // config.tensor_parallel_size) if dispatch.uses_mc2 else None
        )
        groups = form_groups(config, platform.form_group)
        self.model = Decoder(
            Weights(checkpoint, self._ops, groups),
            checkpoint.architecture.spec,
            self.limits.max_model_len,
            Dispatcher(dispatch, self._ops, groups, mc2),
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
        self.states = [cache for cache in self.caches if isinstance(cache, RecurrentState)]
        self._cache_shape = next(cache.shape for cache in self.caches if isinstance(cache, KvCache))

    def _count_affordable_blocks(self) -> int:
        chunks = largest_batch(self.limits)
        self.caches = shared_caches(self.model, self.limits.cache_size(chunks[-1].sequence.blocks[-1] + 1))
        steps = [self.describe(chunks, Purpose.PROFILE)]
        if self.dispatch.uses_mc2:
            # MC2 allocates for the worst routing, which can be more than a longer, balanced step takes.
            decodes = [Chunk(chunk.sequence, 0, 1) for chunk in chunks[: self.dispatch.largest_graph]]
            steps.append(self.describe(decodes, Purpose.PROFILE))
        budget = self.platform.cache_budget(lambda: [self.forward(step) for step in steps])
        cost, self.caches = CacheCost.of(self.caches), []
        return cost.affordable_blocks(budget, self.limits)

    def _capture_graphs(self) -> None:
        # Largest first, so that the smaller graphs fit into the memory that it leaves in the shared pool.
        wanted = list(product(*self.platform.traits.plan_graphs(self.dispatch.largest_graph)))
        self._wait_for_peers()
        self.graphs = [self._capture(size, options) for size, options in reversed(wanted)][::-1]
        self._wait_for_peers()

    def _capture(self, size: int, options: SamplingOptions) -> Graph:
        buffers = StepBuffers(self._seats, size, size, self.limits.max_model_len, options)
        return Graph(
            size, options, buffers, self.platform.capture(self.forward, buffers.fill([], Purpose.CAPTURE))
        )

    def _wait_for_peers(self) -> None:
        """On the host, where a rank that has failed shows as an error. A device's collective would hang."""
        if self._config.world_size > 1:
            peers.largest([0])
