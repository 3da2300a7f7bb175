"""Sizes the KV cache from the memory that the largest possible step leaves."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice

from npu_runtime.config import EngineConfig
from npu_runtime.errors import ConfigError
from npu_runtime.runner.batch import Chunk, Sequence
from npu_runtime.runner.limits import Limits
from npu_runtime.sampling.params import SamplingParams

logger = logging.getLogger(__name__)


def largest_batch(limits: Limits) -> list[Chunk]:
    """Every seat and the whole token budget, in the longest chunks. The first has the longest context."""
    longest = limits.max_model_len - 1
    spare_tokens = limits.max_num_batched_tokens - limits.max_num_seqs
    blocks = count(limits.padding_blocks)
    chunks: list[Chunk] = []
    for _ in range(limits.max_num_seqs):
        tokens = 1 + min(spare_tokens, longest - 1)
        spare_tokens -= tokens - 1
        end = tokens if chunks else longest
        chunks.append(Chunk(_dummy(end, islice(blocks, limits.blocks_for(end))), end - tokens, end))
    return chunks


def _dummy(computed: int, blocks: Iterator[int]) -> Sequence:
    # One more token than the step computes, so that it samples nothing and needs no seat.
    return Sequence([0] * (computed + 1), computed + 1, SamplingParams(), 0, frozenset(), blocks=list(blocks))


def fit_context(limits: Limits, num_blocks: int, config: EngineConfig) -> Limits:
    """One request must fit in the cache by itself, or preemption could never make room for it."""
    capacity, wanted = num_blocks * limits.block_size, limits.max_model_len
    if capacity >= wanted:
        return limits
    knob = "num_gpu_blocks_override" if config.num_gpu_blocks_override else "gpu_memory_utilization"
    if capacity < 2:
        raise ConfigError(f"the weights and one step leave no memory for the KV cache; raise {knob!r}")
    if config.max_model_len:
        raise ConfigError(
            f"the KV cache holds {capacity} tokens, fewer than 'max_model_len' ({wanted}); "
            f"lower that, or raise {knob!r}"
        )
    logger.warning("max_model_len is %d instead of the model's %d; raise %s for more", capacity, wanted, knob)
    return replace(limits, max_model_len=capacity)
