"""Runs batches on the model: decode batches by graph replay, and the rest eagerly."""

import logging
from bisect import bisect_left
from dataclasses import dataclass, replace

from torch import Tensor

from npu_runtime.config import EngineConfig
from npu_runtime.errors import ConfigError
from npu_runtime.layers.weights import Weights
from npu_runtime.models.checkpoint import Checkpoint
from npu_runtime.models.decoder import Decoder
from npu_runtime.platforms import create_platform
from npu_runtime.platforms.operators import CacheShape, KvCache
from npu_runtime.platforms.platform import Forward
from npu_runtime.runner.batch import Chunk, Sample, ScoredToken, Sequence
from npu_runtime.runner.buffers import StepBuffers
from npu_runtime.runner.limits import resolve_limits
from npu_runtime.runner.seats import Seats, count_logprobs
from npu_runtime.sampling.params import SamplingParams
from npu_runtime.step import (
    LOGPROB_COLUMN,
    NO_TOKEN,
    PADDING_BLOCK,
    RANK_COLUMN,
    TOKEN_COLUMN,
    TOP_COLUMN,
    Purpose,
    Step,
)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Graph:
    buffers: StepBuffers
    replay: Forward


class Runner:
    def __init__(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        self.platform = create_platform(config, checkpoint.dtype)
        self.limits = resolve_limits(config, checkpoint.spec, self.platform)
        self.replayed_steps = self.eager_steps = 0
        self._ops = self.platform.ops
        self.model = Decoder(Weights(checkpoint.read, self._ops), checkpoint.spec, self.limits.max_model_len)
        self._seats = Seats(self._ops, self.limits)

        self.caches = self._allocate_caches(0)
        self.num_blocks = config.num_gpu_blocks_override or self._count_affordable_blocks()
        self._fit_context_to_cache(config)
        self.caches = self._allocate_caches(self.num_blocks)

        self.graph_sizes = [] if config.enforce_eager else self.platform.graph_sizes(self.limits.max_num_seqs)
        # Largest first, so that the smaller graphs fit into the memory that it leaves in the shared pool.
        self._graphs = {size: self._capture(size) for size in reversed(self.graph_sizes)}

    def run(self, chunks: list[Chunk]) -> list[Sample]:
        """Computes the chunks. A chunk's sample means something only if the chunk ends its sequence."""
        index = bisect_left(self.graph_sizes, len(chunks))
        if index < len(self.graph_sizes) and all(chunk.end - chunk.begin == 1 for chunk in chunks):
            graph = self._graphs[self.graph_sizes[index]]
            result = graph.replay(graph.buffers.fill(chunks, Purpose.SERVE))
            self.replayed_steps += 1
        else:
            result = self.forward(self.describe(chunks, Purpose.SERVE))
            self.eager_steps += 1
        # The step's one read-back, and its only wait for the device.
        rows = result.cpu().numpy()
        token_ids = rows[:, TOKEN_COLUMN].astype(int).tolist()
        samples = []
        for chunk, token_id, row in zip(chunks, token_ids, rows, strict=False):
            if token_id == NO_TOKEN:
                samples.append(Sample(None))
            elif chunk.sequence.params.logprobs is None or not chunk.samples:
                samples.append(Sample(token_id))
            else:
                samples.append(Sample(token_id, self._read_scores(row.tolist(), chunk.sequence.params)))
        return samples

    def forward(self, step: Step) -> Tensor:
        """The whole step, from token ids to sampled tokens. Every mode of execution runs this."""
        hidden = self.model.forward(step, self.caches)
        logits = self.model.logits(self._ops.select_rows(hidden, step.last_rows))
        return self._ops.report(logits, self._ops.sample(logits, step.sampling), step.sampling)

    def describe(self, chunks: list[Chunk], purpose: Purpose) -> Step:
        """A step of exactly these chunks, in buffers of its own."""
        tokens = sum(chunk.end - chunk.begin for chunk in chunks)
        context = max(chunk.end for chunk in chunks)
        return StepBuffers(self.platform, self.limits, self._seats, tokens, len(chunks), context).fill(
            chunks, purpose
        )

    def _read_scores(self, row: list[float], params: SamplingParams) -> list[ScoredToken]:
        sampled = ScoredToken(int(row[TOKEN_COLUMN]), row[LOGPROB_COLUMN], int(row[RANK_COLUMN]))
        top_ids = row[TOP_COLUMN : TOP_COLUMN + count_logprobs(params, self.limits)]
        top = zip(top_ids, row[TOP_COLUMN + self.limits.max_logprobs :], strict=False)
        others = [
            ScoredToken(int(token), logprob, rank) for rank, (token, logprob) in enumerate(top, start=1)
        ]
        return [sampled, *(other for other in others if other.token_id != sampled.token_id)]

    def _allocate_caches(self, num_blocks: int) -> list[KvCache]:
        attention = self.model.spec.attention
        # One more, for PADDING_BLOCK.
        shape = CacheShape(num_blocks + 1, self.limits.block_size, attention.kv_heads, attention.head_size)
        return [self._ops.allocate_kv(shape) for _ in range(self.model.spec.layers)]

    def _count_affordable_blocks(self) -> int:
        bytes_per_block = sum(cache.keys.nbytes + cache.values.nbytes for cache in self.caches)
        step = self.describe(self._largest_batch(), Purpose.PROFILE)
        budget = self.platform.cache_budget(lambda: self.forward(step))
        most_ever_used = self.limits.max_num_seqs * self.limits.blocks_for(self.limits.max_model_len)
        return max(min(budget // bytes_per_block - 1, most_ever_used), 0)

    def _largest_batch(self) -> list[Chunk]:
        """Every seat and the whole token budget, in chunks as long as can be, at the end of the context."""
        limits = self.limits
        context = limits.max_model_len - 1
        blocks = [PADDING_BLOCK] * limits.blocks_for(context)
        dummy = Sequence([0] * limits.max_model_len, context, SamplingParams(), 0, frozenset(), blocks=blocks)
        spare_tokens = limits.max_num_batched_tokens - limits.max_num_seqs
        chunks = []
        for _ in range(limits.max_num_seqs):
            extra = min(spare_tokens, context - 1)
            spare_tokens -= extra
            chunks.append(Chunk(dummy, context - 1 - extra, context))
        return chunks

    def _fit_context_to_cache(self, config: EngineConfig) -> None:
        """One request must fit by itself, or preemption could never make room for it."""
        capacity, wanted = self.num_blocks * self.limits.block_size, self.limits.max_model_len
        if capacity >= wanted:
            return
        knob = "num_gpu_blocks_override" if config.num_gpu_blocks_override else "gpu_memory_utilization"
        if capacity < 2:
            raise ConfigError(f"the weights and one step leave no memory for the KV cache; raise {knob!r}")
        if config.max_model_len:
            raise ConfigError(
                f"the KV cache holds {capacity} tokens, fewer than 'max_model_len' ({wanted}); "
                f"lower that, or raise {knob!r}"
            )
        logger.warning(
            "max_model_len is %d instead of the model's %d; raise %s for more", capacity, wanted, knob
        )
        self.limits = replace(self.limits, max_model_len=capacity)

    def _capture(self, size: int) -> _Graph:
        buffers = StepBuffers(self.platform, self.limits, self._seats, size, size, self.limits.max_model_len)
        return _Graph(buffers, self.platform.capture(self.forward, buffers.fill([], Purpose.CAPTURE)))
