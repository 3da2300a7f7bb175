"""Runs batches on the model: decode batches by graph replay, and the rest eagerly."""

from dataclasses import dataclass
from itertools import product

from torch import Tensor

from npu_runtime.config import EngineConfig
from npu_runtime.errors import ConfigError
from npu_runtime.layers.weights import Weights
from npu_runtime.models.checkpoint import Checkpoint
from npu_runtime.models.decoder import Decoder
from npu_runtime.platforms.operators import CacheShape, KvCache
from npu_runtime.platforms.platform import Forward
from npu_runtime.platforms.registry import create_platform
from npu_runtime.runner.batch import Chunk, Sample
from npu_runtime.runner.buffers import StepBuffers, describe_step
from npu_runtime.runner.limits import resolve_limits
from npu_runtime.runner.profile import fit_context, largest_batch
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
    def __init__(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        self.platform = create_platform(config, checkpoint.shape)
        self.limits = resolve_limits(config, checkpoint.spec, self.platform)
        self.replayed_steps = self.eager_steps = 0
        self._ops = self.platform.ops
        try:
            with self.platform.activate():
                self._load(config, checkpoint)
        except RuntimeError as cause:
            raise ConfigError(
                f"the model failed to start on {self.platform.describe()}: {cause}\n"
                "Unless memory ran out, `triton-npu selftest` finds the operator or the graph at fault"
            ) from cause

    def run(self, chunks: list[Chunk]) -> list[Sample]:
        """Computes the chunks. A chunk's sample means something only if the chunk ends its sequence."""
        with self.platform.activate():
            options = self._seats.options_of(chunks)
            graph = self._graph_for(chunks, options)
            step = (
                graph.buffers.fill(chunks, Purpose.SERVE)
                if graph
                else self.describe(chunks, Purpose.SERVE, options)
            )
            self._ops.check_step(step, self.caches[0].shape)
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

    def describe(
        self, chunks: list[Chunk], purpose: Purpose, options: SamplingOptions = EVERY_OPTION
    ) -> Step:
        return describe_step(self._seats, chunks, purpose, options)

    def _graph_for(self, chunks: list[Chunk], options: SamplingOptions) -> Graph | None:
        if any(chunk.end - chunk.begin > 1 for chunk in chunks):
            return None
        return next(
            (graph for graph in self.graphs if graph.size >= len(chunks) and graph.options.covers(options)),
            None,
        )

    def _load(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        self.model = Decoder(
            Weights(checkpoint.read, checkpoint.files, self._ops), checkpoint.spec, self.limits.max_model_len
        )
        self._seats = Seats(self.platform, self.limits)
        self.num_blocks = config.num_gpu_blocks_override or self._count_affordable_blocks()
        self.limits = fit_context(self.limits, self.num_blocks, config)
        self._seats = Seats(self.platform, self.limits)
        num_blocks = self.limits.padding_blocks + self.num_blocks
        self.caches: list[KvCache] = [self._allocate_cache(num_blocks) for _ in range(self.model.spec.layers)]
        # Largest first, so that the smaller graphs fit into the memory that it leaves in the shared pool.
        wanted = list(product(*self.platform.plan_graphs(self.limits.max_num_seqs)))
        self.graphs = [self._capture(size, options) for size, options in reversed(wanted)][::-1]

    def _allocate_cache(self, num_blocks: int) -> KvCache:
        attention = self.model.spec.attention
        shape = CacheShape(num_blocks, self.limits.block_size, attention.kv_heads, attention.head_size)
        return self._ops.allocate_kv(shape)

    def _count_affordable_blocks(self) -> int:
        limits, layers = self.limits, self.model.spec.layers
        chunks = largest_batch(limits)
        # The results are thrown away, so the layers can share one cache.
        cache = self._allocate_cache(chunks[-1].sequence.blocks[-1] + 1)
        self.caches = [cache] * layers
        step = self.describe(chunks, Purpose.PROFILE)
        budget = self.platform.cache_budget(lambda: self.forward(step))
        self.caches = []
        bytes_per_block = layers * (cache.keys.nbytes + cache.values.nbytes) // cache.shape.blocks
        most_ever_used = limits.max_num_seqs * limits.blocks_for(limits.max_model_len)
        return max(min(budget // bytes_per_block - limits.padding_blocks, most_ever_used), 0)

    def _capture(self, size: int, options: SamplingOptions) -> Graph:
        buffers = StepBuffers(self._seats, size, size, self.limits.max_model_len, options)
        return Graph(
            size, options, buffers, self.platform.capture(self.forward, buffers.fill([], Purpose.CAPTURE))
        )
