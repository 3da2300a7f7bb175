"""Sizes the KV cache from the memory that the largest possible step leaves."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice
from typing import NamedTuple

from npu_runtime.config import EngineConfig
from npu_runtime.errors import ConfigError
from npu_runtime.layers.delta_net import DeltaNetSpec
from npu_runtime.layers.mixer import Cache, CacheSize
from npu_runtime.models.decoder import Decoder
from npu_runtime.models.spec import DecoderSpec
from npu_runtime.platforms.operands import KvCache
from npu_runtime.runner.batch import Chunk, Sequence
from npu_runtime.runner.limits import Limits
from npu_runtime.sampling.params import SamplingParams

logger = logging.getLogger(__name__)


class CacheCost(NamedTuple):
    """Over all layers."""

    bytes_per_block: int
    state_bytes: int

    @classmethod
    def of(cls, caches: list[Cache]) -> "CacheCost":
        return cls(
            sum(cache.nbytes // cache.shape.blocks for cache in caches if isinstance(cache, KvCache)),
            sum(cache.nbytes for cache in caches if not isinstance(cache, KvCache)),
        )

    def affordable_blocks(self, budget: int, limits: Limits) -> int:
        most_ever_used = limits.max_num_seqs * limits.blocks_for(limits.max_positions)
        blocks = (budget - self.state_bytes) // self.bytes_per_block - limits.padding_blocks
        return max(min(blocks, most_ever_used), 0)


def shared_caches(model: Decoder, size: CacheSize) -> list[Cache]:
    """For a step whose results are thrown away, so that all layers of a kind can use one cache."""
    one_of_each = {type(mixer): mixer for mixer in model.mixers}
    caches = {kind: mixer.allocate(size) for kind, mixer in one_of_each.items()}
    return [caches[type(mixer)] for mixer in model.mixers]


def largest_batch(limits: Limits) -> list[Chunk]:
    """Every seat and the whole token budget, in the longest chunks. The first has the longest context."""
    longest = limits.max_model_len - 1
    spare_tokens = limits.max_num_batched_tokens - limits.max_num_seqs
    blocks = count(limits.padding_blocks)
    chunks: list[Chunk] = []
    for seat in range(limits.max_num_seqs):
        tokens = 1 + min(spare_tokens, longest - 1)
        spare_tokens -= tokens - 1
        end = tokens if chunks else longest
        chunks.append(
            Chunk(
                _dummy(end, seat, islice(blocks, limits.blocks_for(end + limits.max_depth))),
                end - tokens,
                end,
            )
        )
    return chunks


def largest_decode(batch: list[Chunk], tokens: int, depth: int) -> list[Chunk]:
    """The last token of as many of its chunks as fit into `tokens` with their drafts."""
    return [Chunk(chunk.sequence, chunk.end - 1, chunk.end) for chunk in batch[: tokens // (1 + depth)]]


def _dummy(computed: int, seat: int, blocks: Iterator[int]) -> Sequence:
    # One more token than the step computes, so that it samples nothing.
    return Sequence(
        [0] * (computed + 1), computed + 1, SamplingParams(), 0, frozenset(), blocks=list(blocks), seat=seat
    )


def fit_context(limits: Limits, num_blocks: int, config: EngineConfig, spec: DecoderSpec) -> Limits:
    """One request must fit in the cache by itself, or preemption could never make room for it."""
    capacity, wanted = num_blocks * limits.block_size - limits.max_depth, limits.max_model_len
    if capacity >= wanted:
        return limits
    knob = "num_gpu_blocks_override" if config.num_gpu_blocks_override else "gpu_memory_utilization"
    remedy = f"raise {knob!r}"
    if spec.find(DeltaNetSpec) and not config.num_gpu_blocks_override:
        remedy += ", or lower 'max_num_seqs', which sizes the recurrent state"
    if capacity < 2:
        raise ConfigError(f"the weights and one step leave no memory for the KV cache; {remedy}")
    if config.max_model_len:
        raise ConfigError(
            f"the KV cache holds {capacity} tokens, fewer than 'max_model_len' ({wanted}); "
            f"lower that, or {remedy}"
        )
    logger.warning("max_model_len is %d instead of the model's %d; for more, %s", capacity, wanted, remedy)
    return replace(limits, max_model_len=capacity)
