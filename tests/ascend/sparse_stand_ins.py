"""The indexer and the sparse attention of the A2 and A3. Both read their lengths on the device.

They follow the copies of ops-transformer's operators in vllm-ascend 182b75ea. Its release 0.18 has an older
tiling, which takes only a power of two of heads for attention.
"""

from itertools import pairwise

import torch

from tests.ascend.operand_checks import has_dims, has_shape, in_every_release
from tests.ascend.stand_in import A2_A3, HALF, modelled, paged, same_dtype, stand_in
from tests.emulator.memory import expect

npu = torch.ops.npu
_CAUSAL_FROM_THE_END = 3
_ABSORBED = 2
_NO_POSITION = -1


def _check_paged_step(query, cache, query_ends, context_lens, block_table, layouts, sparse_mode):
    modelled(layouts == ("TND", "PA_BSND"), f"the layouts {layouts}")
    expect(sparse_mode in (0, _CAUSAL_FROM_THE_END), "sparse_mode must be 0 or 3")
    modelled(sparse_mode == _CAUSAL_FROM_THE_END, "attention that is not causal")
    same_dtype(HALF, query, cache)
    has_dims(query, [3], "query")
    has_dims(cache, [4], "key")
    blocks, block_size, *_ = cache.shape
    has_shape(cache, [blocks, block_size, 1, query.shape[2]], "key")
    expect(0 < block_size <= 1024 and block_size % 16 == 0, "block_size must be a multiple of 16 up to 1024")
    tables = (query_ends, context_lens, block_table)
    expect(all(each is not None for each in tables), "these layouts need both lengths and a block table")
    same_dtype([torch.int32], *tables)
    has_dims(block_table, [2], "block_table")
    has_shape(query_ends, [len(block_table)], "the query lengths")
    has_shape(context_lens, [len(block_table)], "the key lengths")


def _sequences(query_ends, context_lens, block_table, tokens):
    """Each one's tokens, its blocks, and how many keys each of its queries may see."""
    ends = [0, *query_ends.tolist()]
    expect(ends == sorted(ends) and ends[-1] == tokens, "the query lengths must be running totals")
    for (begin, end), context, blocks in zip(pairwise(ends), context_lens.tolist(), block_table, strict=True):
        modelled(context >= end - begin > 0, "no queries, or more queries than keys")
        yield slice(begin, end), blocks, torch.arange(context - (end - begin), context)[:, None] + 1


def _indexer_limits(
    query,
    key,
    weights,
    actual_seq_lengths_query,
    actual_seq_lengths_key,
    block_table,
    layout_query,
    layout_key,
    sparse_count,
    sparse_mode,
):
    lengths = (actual_seq_lengths_query, actual_seq_lengths_key)
    _check_paged_step(query, key, *lengths, block_table, (layout_query, layout_key), sparse_mode)
    same_dtype(HALF, query, weights)
    has_shape(weights, query.shape[:2], "weights")
    expect(query.shape[1] <= 64, "there may be 64 heads at most")
    expect(query.shape[2] == 128, "D must be 128")
    expect(
        0 < sparse_count <= 2048 or sparse_count in range(2048, 8193, 1024),
        "sparse_count must be at most 2048, or a multiple of 1024 up to 8192",
    )


@stand_in(
    npu.npu_lightning_indexer.default,
    A2_A3,
    source="ops-transformer attention/lightning_indexer/{op_host/lightning_indexer_tiling.cpp,"
    "op_kernel/arch22/lightning_indexer_service_vector.h}",
    limits=_indexer_limits,
)
def lightning_indexer(
    query, key, weights, actual_seq_lengths_query, actual_seq_lengths_key, block_table, sparse_count
):
    chosen = torch.full((len(query), 1, sparse_count), _NO_POSITION, dtype=torch.int32)
    lengths = (actual_seq_lengths_query, actual_seq_lengths_key)
    for tokens, blocks, visible in _sequences(*lengths, block_table, len(query)):
        keys = paged(key, blocks, int(visible[-1]))[:, 0].float()
        scores = (weights[tokens, :, None].float() * (query[tokens].float() @ keys.T).relu()).sum(1)
        scores = scores.masked_fill(torch.arange(len(keys)) >= visible, -torch.inf)
        best = scores.topk(min(sparse_count, len(keys))).indices
        chosen[tokens, 0, : best.shape[1]] = best.masked_fill(best >= visible, _NO_POSITION)
    return chosen, query.new_empty(0)


def _attention_limits(
    query,
    key,
    value,
    sparse_indices,
    block_table,
    actual_seq_lengths_query,
    actual_seq_lengths_kv,
    query_rope,
    key_rope,
    sparse_block_size,
    layout_query,
    layout_kv,
    sparse_mode,
    attention_mode,
):
    lengths = (actual_seq_lengths_query, actual_seq_lengths_kv)
    _check_paged_step(query, key, *lengths, block_table, (layout_query, layout_kv), sparse_mode)
    expect(attention_mode == _ABSORBED, "attention_mode must be 2")
    modelled(sparse_block_size == 1, "positions that stand for several keys")
    expect(query_rope is not None and key_rope is not None, "query_rope and key_rope are required")
    same_dtype(HALF, query, value, query_rope, key_rope)
    tokens, heads, size = query.shape
    expect(size == 512, "D must be 512")
    expect(heads <= 64 or heads == 128, "there must be up to 64 heads, or 128")
    in_every_release(heads.bit_count() == 1, "the heads must be a power of two")
    has_shape(value, key.shape, "value")
    has_shape(query_rope, [tokens, heads, 64], "query_rope")
    has_shape(key_rope, [*key.shape[:3], 64], "key_rope")
    same_dtype([torch.int32], sparse_indices)
    has_shape(sparse_indices, [tokens, 1, sparse_indices.shape[-1]], "sparse_indices")


@stand_in(
    npu.npu_sparse_flash_attention.default,
    A2_A3,
    source="ops-transformer attention/sparse_flash_attention/{op_host/sparse_flash_attention_tiling.cpp,"
    "op_kernel/arch22/sparse_flash_attention_{kernel,service_vector}_mla.h}",
    limits=_attention_limits,
)
def sparse_flash_attention(
    query,
    key,
    sparse_indices,
    scale_value,
    block_table,
    actual_seq_lengths_query,
    actual_seq_lengths_kv,
    query_rope,
    key_rope,
):
    """The kernel gathers each key once, and takes its latent as the value too."""
    output = torch.empty(query.shape, dtype=query.dtype)
    queries = torch.cat([query, query_rope], -1)
    lengths = (actual_seq_lengths_query, actual_seq_lengths_kv)
    for tokens, blocks, visible in _sequences(*lengths, block_table, len(query)):
        listed = sparse_indices[tokens, 0, : int(visible[-1])].long()
        # It reads no more entries than the query has keys. Each core stops at the first -1 in its share.
        is_read = (torch.arange(listed.shape[1]) < visible) & (listed >= 0)
        come_first = is_read[:, 0].all() and (is_read[:, :-1] >= is_read[:, 1:]).all()
        expect(bool(come_first), "the positions must come before every -1")
        is_read &= listed < visible
        latents, ropes = (
            paged(part, blocks, int(visible[-1]))[listed * is_read, 0].float() for part in (key, key_rope)
        )
        scores = queries[tokens].float() @ torch.cat([latents, ropes], -1).mT * scale_value
        output[tokens] = scores.masked_fill(~is_read[:, None], -torch.inf).softmax(-1) @ latents
    return output, torch.empty(0), torch.empty(0)
