"""Checks for paged attention, whose kernels trust their arguments and can take the device down.

They read only shapes and the host's copies of the step, so they make the host wait for nothing.
"""

import numpy as np
import torch
from torch import Tensor

from npu_runtime.platforms.operands import CacheShape, KvCache
from npu_runtime.step import Step


class PreflightError(RuntimeError):
    pass


def check_tables(step: Step, cache: CacheShape) -> None:
    """Once per step, replayed or not."""
    table, contexts = step.host_block_table, np.array(step.host_context_lens)
    queries = np.diff(step.host_query_ends, prepend=0)
    capacity = table.shape[1] * cache.block_size
    _expect(
        len(table) == len(contexts) == len(queries) and step.host_query_ends[-1] == step.token_ids.shape[0],
        "the table, lengths and tokens disagree; give each sequence one row, and count every token",
    )
    _expect(
        bool(((queries >= 1) & (queries <= contexts)).all()),
        "a sequence has no query, or more queries than context; count its new tokens in its context length",
    )
    _expect(
        contexts.max() <= capacity,
        f"a context of {contexts.max()} tokens exceeds the block table's {capacity}; widen the table",
    )
    in_use = table[:, : -(-contexts.max() // cache.block_size)]
    _expect(
        in_use.min() >= 0 and in_use.max() < cache.blocks,
        f"the block table names a block outside the cache; use ids from 0 to {cache.blocks - 1}",
    )


def check_tensors(
    query: Tensor, cache: KvCache, step: Step, layout: tuple[int, ...], dtype: torch.dtype
) -> None:
    """At each call. A graph runs them when it is captured, and its tensors never change."""
    shape, rows = cache.shape, len(step.host_context_lens)
    _expect(
        query.dim() == 3 and query.shape[2] == shape.head_size and query.shape[1] % shape.kv_heads == 0,
        f"the query is {list(query.shape)}; "
        f"make it [tokens, a multiple of {shape.kv_heads}, {shape.head_size}]",
    )
    _expect(
        cache.keys.shape == layout and cache.values.shape == (*layout[:-1], shape.rope_size or layout[-1]),
        f"the cache is {list(cache.keys.shape)}; allocate it as {list(layout)}",
    )
    _expect(
        step.block_table.dim() == 2
        and step.block_table.shape[0] == rows
        and step.context_lens.shape == (rows,),
        f"the block table is {list(step.block_table.shape)}; give it and the context lengths {rows} rows",
    )
    cache_dtype = torch.int8 if shape.int8 else dtype
    for name, tensor, wanted in (
        ("query", query, dtype),
        ("key cache", cache.keys, cache_dtype),
        ("value cache", cache.values, cache_dtype),
        ("block table", step.block_table, torch.int32),
        ("tensor of context lengths", step.context_lens, torch.int32),
    ):
        _expect(tensor.dtype == wanted, f"the {name} is {tensor.dtype}; convert it to {wanted}")
        _expect(
            tensor.device == cache.keys.device,
            f"the {name} is on {tensor.device}; move it to {cache.keys.device}",
        )


def _expect(holds: bool, advice: str) -> None:
    if not holds:
        raise PreflightError(f"paged attention: {advice}")
