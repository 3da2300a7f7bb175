"""Attention over a paged cache in PyTorch, in parts whose temporary tensors have a bounded size.

Shapes: T tokens, B sequences, Q queries of each, L keys of each, H heads, D head size.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from npu_runtime.platforms.operands import KvCache, PackedWeight
from npu_runtime.platforms.pytorch.runs import equal_length_runs, join
from npu_runtime.platforms.pytorch.sliding_window import blocks_in_window
from npu_runtime.step import Step

# Attention takes as many sequences and queries at a time as keep its temporary tensors to this size.
ATTENTION_ELEMENTS = 1 << 26


class DenseAttention:
    """Of contexts that have been read out of the cache. A platform may subclass it for a fused call."""

    def convert(self, context: Tensor) -> Tensor:
        """Keys or values as `attend` takes them, once for all of their queries."""
        return context.float()

    def held_scores(self, heads: int, kv_heads: int) -> int:
        """How many numbers a tensor of `attend` holds for each pair of a query and a key."""
        return heads

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, hidden: Tensor, scale: float) -> Tensor:
        """[B, Q, H, D] queries over [B, L, kv_heads, D] keys, except where the [B, Q, L] `hidden` is set."""
        return _weigh_values(_scores(queries, keys, hidden, scale).softmax(-1), values).to(queries.dtype)


def _attend_with_sinks(
    queries: Tensor, keys: Tensor, values: Tensor, hidden: Tensor, scale: float, sinks: Tensor
) -> Tensor:
    """As `DenseAttention.attend`, in float32."""
    scores = _scores(queries, keys, hidden, scale)
    sink_scores = sinks.float().view(keys.shape[2], -1, 1, 1).expand(*scores.shape[:-1], 1)
    weights = torch.cat([scores, sink_scores], dim=-1).softmax(-1)[..., :-1]
    return _weigh_values(weights, values).to(queries.dtype)


def _scores(queries: Tensor, keys: Tensor, hidden: Tensor, scale: float) -> Tensor:
    grouped = queries.float().unflatten(2, (keys.shape[2], -1))
    scores = torch.einsum("bqhgd,blhd->bhgql", grouped * scale, keys)
    return scores.masked_fill(hidden[:, None, None], -torch.inf)


def _weigh_values(weights: Tensor, values: Tensor) -> Tensor:
    return torch.einsum("bhgql,blhd->bqhgd", weights, values).flatten(2, 3)


def attend_to_cache(
    dense: DenseAttention,
    read_kv: Callable[[KvCache, Tensor], tuple[Tensor, Tensor]],
    query: Tensor,
    cache: KvCache,
    step: Step,
    scale: float,
    sinks: Tensor | None = None,
) -> Tensor:
    """Causal attention of [T, H, D] queries, within the step's sliding window if it has one."""
    attend = dense.attend
    if sinks is not None:
        # PyTorch's fused calls take no sinks.
        dense = DenseAttention()
        attend = partial(_attend_with_sinks, sinks=sinks)
    shape, runs, outputs = cache.shape, equal_length_runs(step), []
    for run in runs:
        table, context_lens = step.block_table[run.rows], step.context_lens[run.rows]
        if len(runs) > 1:
            # Such a batch is never captured, so the host's lengths may decide shapes.
            table = table[:, : -(-max(step.host_context_lens[run.rows]) // shape.block_size)]
        if step.window:
            table, skipped_tokens = blocks_in_window(
                table, context_lens - run.query_len, run.query_len, step.window, shape.block_size
            )
            # From here on, positions count from the start of the shortened table.
            context_lens = context_lens - skipped_tokens
        queries = run.rectangle(query)
        key_positions = torch.arange(table.shape[1] * shape.block_size, device=query.device)
        query_positions = context_lens[:, None] + torch.arange(-run.query_len, 0, device=query.device)
        per_key = ATTENTION_ELEMENTS // len(key_positions)
        widest = max(shape.kv_heads * shape.head_size, run.query_len * query.shape[1])
        # A sequence's queries are cut only where it has the call to itself, so the outputs stay in order.
        parts = slices_of(run.query_len, per_key // dense.held_scores(query.shape[1], shape.kv_heads))
        for rows in slices_of(len(table), per_key // widest):
            # No mask cancels a NaN that lies past the end of a context, or behind its window.
            unused = key_positions >= context_lens[rows, None]
            if step.window:
                unused = unused | (key_positions <= query_positions[rows, :1] - step.window)
            unused = unused[..., None, None]
            keys, values = (dense.convert(x.masked_fill(unused, 0)) for x in read_kv(cache, table[rows]))
            if shape.rope_size:
                keys, values = torch.cat([keys, values], dim=-1), keys
            for part in parts:
                hidden = hidden_keys(key_positions, query_positions[rows, part, None], step.window)
                outputs.append(attend(queries[rows, part], keys, values, hidden, scale).flatten(0, 1))
            # Or they would still be held while the next are read.
            del keys, values
    return join(outputs)


def hidden_keys(key_positions: Tensor, query_positions: Tensor, window: int) -> Tensor:
    """True where a key comes after its query, or lies behind the query's window. The two are broadcast."""
    future = key_positions > query_positions
    return future | (key_positions <= query_positions - window) if window else future


def project_heads(x: Tensor, stack: PackedWeight) -> Tensor:
    """Each head of [T, H, D] times its own matrix."""
    return torch.bmm(x.transpose(0, 1), stack.data).transpose(0, 1)


def slices_of(count: int, most: int) -> list[slice]:
    size = max(most, 1)
    return [slice(first, first + size) for first in range(0, count, size)]
