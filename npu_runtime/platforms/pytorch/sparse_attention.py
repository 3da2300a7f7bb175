"""Sparse attention in PyTorch: an indexer chooses each query's positions, and it attends only to those.

Shapes: T tokens, B sequences, Q queries of each, L keys of each, C chosen positions, H heads, D head size.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from npu_runtime.platforms.operands import NO_POSITION, KvCache
from npu_runtime.platforms.pytorch.attention import ATTENTION_ELEMENTS, DenseAttention, slices_of
from npu_runtime.platforms.pytorch.kv_cache import parts_of
from npu_runtime.platforms.pytorch.runs import Run, equal_length_runs, join
from npu_runtime.step import Step


class _Part(NamedTuple):
    """Some sequences of a run, and some of their queries."""

    run: Run
    rows: slice
    queries: slice

    def of_tokens(self, x: Tensor) -> Tensor:
        """The part of [T, ...] as [B, Q, ...]."""
        return self.run.rectangle(x)[self.rows, self.queries]

    def of_sequences(self, x: Tensor) -> Tensor:
        return self.run.of_sequences(x)[self.rows]


def _parts(run: Run, elements_per_query: int) -> Iterator[_Part]:
    """In the order of the tokens, since queries are cut only where a sequence has a part to itself."""
    most_queries = ATTENTION_ELEMENTS // elements_per_query
    for rows in slices_of(run.rows.stop - run.rows.start, most_queries // run.query_len):
        for queries in slices_of(run.query_len, most_queries):
            yield _Part(run, rows, queries)


def choose_positions(query: Tensor, weights: Tensor, cache: KvCache, step: Step, count: int) -> Tensor:
    assert cache.index_keys is not None
    block_size = cache.shape.block_size
    runs = equal_length_runs(step)
    chosen = []
    for run in runs:
        width = step.block_table.shape[1]
        if len(runs) > 1:
            # Such a batch is never captured, so the host's lengths may decide shapes.
            width = -(-max(step.host_context_lens[run.rows]) // block_size)
        key_positions = torch.arange(width * block_size, device=query.device)
        offsets = torch.arange(-run.query_len, 0, device=query.device)
        for part in _parts(run, len(key_positions) * max(query.shape[1:])):
            table = part.of_sequences(step.block_table)[:, :width]
            keys = cache.index_keys.index_select(0, table.flatten()).view(len(table), len(key_positions), -1)
            products = torch.einsum("bqhd,bld->bqhl", part.of_tokens(query).float(), keys.float())
            scores = (part.of_tokens(weights).float()[:, :, None] @ products.relu())[:, :, 0]
            own_positions = (part.of_sequences(step.context_lens)[:, None] + offsets[part.queries])[..., None]
            scores = scores.masked_fill(key_positions > own_positions, -torch.inf)
            best = scores.topk(min(count, len(key_positions))).indices
            best = best.masked_fill(best > own_positions, NO_POSITION).int().flatten(0, 1)
            chosen.append(F.pad(best, (0, count - best.shape[1]), value=NO_POSITION))
    return join(chosen)


def attend_to_chosen(
    dense: DenseAttention, query: Tensor, chosen: Tensor, cache: KvCache, step: Step, scale: float
) -> Tensor:
    """Of absorbed [T, H, D] queries over a latent cache in the plain layout. Reads no other position."""
    block_size = cache.shape.block_size
    outputs = []
    for run in equal_length_runs(step):
        for part in _parts(run, chosen.shape[1] * max(query.shape[1:])):
            positions = part.of_tokens(chosen)
            unused = (positions == NO_POSITION).flatten(0, 1)
            positions = positions.clamp(min=0).flatten(1)
            columns = positions // block_size
            blocks = part.of_sequences(step.block_table).gather(1, columns.long())
            slots = (positions + (blocks - columns) * block_size).flatten()
            # Each query becomes a sequence of its own, whose context is its chosen positions.
            latents, rotated = (
                dense.convert(stored.read_slots(slots, query.dtype).unflatten(0, unused.shape))
                for stored in parts_of(cache)
            )
            keys = torch.cat([latents, rotated], dim=-1)
            queries = part.of_tokens(query).flatten(0, 1)[:, None]
            outputs.append(dense.attend(queries, keys, latents, unused[:, None], scale)[:, 0])
    return join(outputs)
