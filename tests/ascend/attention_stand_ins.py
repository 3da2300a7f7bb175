"""The fused attention of the A2 and A3.

The releases of ops-transformer that CANN 9.0 and 9.1 contain were not available. These limits are those of
its later, undated files. torch_npu's manual for CANN 9.0 has their block sizes, and vllm-ascend relies on
their TND head sizes from CANN 8.5 on. MLA's head counts are those of the tiling of November 2025, which the
manual for CANN 9.0 repeats.

In band mode, a query sees its own key and the `pre_tokens` before it: `ComputeAttenMaskOffsetPre`, in
prompt_flash_attention/op_kernel/prompt_flash_attention_s1s2_bns1_x910_base.h, hides all earlier keys.
"""

from itertools import pairwise

import torch
import torchair.ops._npu_fused_infer_attention_score
import torchair.ops._npu_fused_infer_attention_score_v2  # noqa: F401

from tests.ascend import int8_cache_stand_ins
from tests.ascend.int8_cache_stand_ins import Antiquant
from tests.ascend.operand_checks import has_shape, in_every_release
from tests.ascend.stand_in import (
    A2_A3,
    HALF,
    attention,
    band_bias,
    causal_bias,
    modelled,
    paged,
    same_dtype,
    stand_in,
)
from tests.emulator.memory import expect

_SOURCE = (
    "ops-transformer attention/fused_infer_attention_score/op_host/fused_infer_attention_score_tiling.cpp, "
    "arch22/fused_infer_attention_score_tiling_v3.cpp, "
    f"arch22/fused_infer_attention_score_tiling_check_feature.cpp; {int8_cache_stand_ins.SOURCE}"
)
_MASK_SIZE = 2048
_NO_MASK, _CAUSAL_FROM_THE_END, _BAND = 0, 3, 4
_UNLIMITED_TOKENS = 2**31 - 1
# These layouts differ from TND and BSND only in the output, which has the heads first.
_HEADS_FIRST = ("TND_NTD", "BSND_NBSD")


def _limits(
    query,
    key,
    value,
    atten_mask,
    actual_seq_lengths,
    actual_seq_lengths_kv,
    block_table,
    query_rope,
    key_rope,
    num_heads,
    input_layout,
    num_key_value_heads,
    sparse_mode,
    pre_tokens,
    next_tokens,
    block_size,
    key_antiquant_scale,
    key_antiquant_offset,
    key_antiquant_mode,
    value_antiquant_scale,
    value_antiquant_offset,
    value_antiquant_mode,
):
    of_keys = Antiquant(key_antiquant_scale, key_antiquant_offset, key_antiquant_mode)
    of_values = Antiquant(value_antiquant_scale, value_antiquant_offset, value_antiquant_mode)
    modelled(input_layout in ("TND", "BSND", *_HEADS_FIRST), f"the layout {input_layout}")
    end_to_end = input_layout.startswith("TND")
    expect(query.dim() == (3 if end_to_end else 4), f"the query does not have the layout {input_layout}")
    expect(query.shape[-2] == num_heads, "num_heads must match the query")
    kv_heads = num_key_value_heads or num_heads
    expect(num_heads % kv_heads == 0, "num_heads must be a multiple of num_key_value_heads")
    if key.dtype == torch.int8:
        modelled(query_rope is None and sparse_mode == _NO_MASK, "an int8 cache with MLA or a sparse mode")
        int8_cache_stand_ins.check_limits(query, key, value, block_table, kv_heads, of_keys, of_values)
        if atten_mask is not None:
            int8_cache_stand_ins.check_row_mask(atten_mask, block_table, block_size)
    else:
        same_dtype(HALF, query, key, value)
        expect(all(each is None for each in (*of_keys[:2], *of_values[:2])), "a float cache takes no scales")
        _check_mask(atten_mask, sparse_mode)
    if sparse_mode == _BAND:
        # One query in BSND goes to the incremental kernel, which has a band only for MLA.
        modelled(end_to_end and query_rope is None, "a band in BSND, or with MLA")
        modelled(next_tokens == 0 and pre_tokens >= 0, "a band that does not end at the query")
    else:
        modelled(pre_tokens == next_tokens == _UNLIMITED_TOKENS, "pre_tokens or next_tokens without a band")
    sequences = _count_sequences(query, actual_seq_lengths, actual_seq_lengths_kv, end_to_end)
    if block_table is None:
        modelled(end_to_end, "BSND without a block table")
        _check_unpaged(query, key, value, kv_heads, actual_seq_lengths_kv)
    else:
        _check_cache(query, key, value, kv_heads, block_size)
        _check_block_table(block_table, block_size, sequences, actual_seq_lengths_kv)
    expect((query_rope is None) == (key_rope is None), "query_rope and key_rope go together")
    absorbed = query_rope is not None and query.shape[-1] == 512
    expect(absorbed or input_layout not in _HEADS_FIRST, f"{input_layout} is only for MLA with a D of 512")
    if query_rope is not None:
        _check_latent(query, key, query_rope, key_rope)
    elif end_to_end:
        _check_tnd_head_size(query.shape[2], block_size)
        expect(block_table is None or num_key_value_heads, "paged TND divides by num_key_value_heads")
    else:
        expect(query.shape[3] <= 512, "D must be at most 512")
        expect(query.shape[1] == 1 or query.shape[3] % 16 == 0, "several queries need a D in steps of 16")
    if absorbed:
        _check_absorbed(query, kv_heads)


def _check_mask(mask, sparse_mode):
    modelled(sparse_mode in (_NO_MASK, _CAUSAL_FROM_THE_END, _BAND), f"sparse mode {sparse_mode}")
    if sparse_mode == _NO_MASK:
        modelled(mask is None, "a mask in sparse mode 0")
        return
    shapes = [(*[1] * ones, _MASK_SIZE, _MASK_SIZE) for ones in range(3)]
    expect(mask is not None and mask.shape in shapes, f"mode {sparse_mode} needs a 2048 x 2048 mask")
    same_dtype((torch.int8, torch.uint8, torch.bool), mask)


def _count_sequences(query, query_ends, context_lens, end_to_end):
    for lengths in (query_ends, context_lens):
        if isinstance(lengths, torch.Tensor):
            same_dtype([torch.int64], lengths)
    if end_to_end:
        _check_ends(query_ends, len(query), "query")
    else:
        modelled(query_ends is None, "BSND with padded queries")
    sequences = len(query_ends if end_to_end else query)
    expect(context_lens is not None and len(context_lens) >= sequences, "each sequence needs a KV length")
    expect(len(context_lens) <= 65536, "there may be 65,536 sequences at most")
    return sequences


def _check_ends(ends, tokens, what):
    expect(ends is not None and len(ends), f"TND needs the {what} lengths")
    # A traced graph passes its lengths as tensors, which the tiling does not read.
    if isinstance(ends, list):
        expect(
            ends == sorted(ends) and ends[0] >= 0 and ends[-1] == tokens,
            f"TND {what} lengths are cumulative, and end at the number of tokens",
        )


def _check_unpaged(query, key, value, kv_heads, key_ends):
    expect(key.shape[1:] == (kv_heads, query.shape[2]), "the key must be [T, N, D]")
    expect(value.shape[:-1] == key.shape[:-1], "the value must have the key's tokens and heads")
    sizes = (key.shape[2], value.shape[2])
    expect(sizes[0] == sizes[1] or sizes == (192, 128), "the value's D must be the key's, or 128 for 192")
    _check_ends(key_ends, len(key), "KV")


def _check_cache(query, key, value, kv_heads, block_size):
    modelled(key.dim() == 3, "a cache that is not [blocks, block_size, N * D]")
    modelled(value.shape[2:] == key.shape[2:], "a cache whose values are not as wide as its keys")
    expect(
        key.shape == value.shape == (len(key), block_size, kv_heads * query.shape[-1]),
        "caches must be [blocks, block_size, N * D]",
    )
    expect(0 < block_size <= 1024 and block_size % 16 == 0, "block_size must be a multiple of 16 up to 1024")


def _check_block_table(block_table, block_size, sequences, context_lens):
    same_dtype([torch.int32], block_table)
    expect(block_table.dim() == 2 and len(block_table) == sequences, "each sequence needs a row of blocks")
    if isinstance(context_lens, list):
        longest = max(context_lens)
        expect(
            longest <= block_table.shape[1] * block_size,
            f"a context of {longest} tokens does not fit its block table",
        )


def _check_tnd_head_size(head_size, block_size):
    takes_any_size = head_size <= 256 and block_size <= 512
    expect(
        takes_any_size or head_size in (64, 128, 192),
        "TND takes a D of up to 256, and only 64, 128 or 192 with blocks of more than 512",
    )


def _check_latent(query, key, query_rope, key_rope):
    same_dtype(HALF, query, query_rope, key_rope)
    expect(query.shape[-1] in (128, 512), "MLA takes a D of 128 or 512")
    expect(
        query_rope.shape == (*query.shape[:-1], 64)
        and key_rope.shape == (*key.shape[:-1], key.shape[-1] // query.shape[-1] * 64),
        "the rotated parts must be 64 wide, and otherwise shaped as the query and the key",
    )


def _check_absorbed(query, kv_heads):
    expect(kv_heads == 1, "MLA with a D of 512 takes one KV head")
    expect(
        query.shape[-2] in (1, 2, 4, 8, 16, 32, 64, 128),
        "MLA with a D of 512 takes a power of two of heads, up to 128",
    )


@stand_in(torch.ops.air.npu_fused_infer_attention_score.default, A2_A3, _SOURCE, _limits)
@stand_in(torch.ops.npu.npu_fused_infer_attention_score.default, A2_A3, _SOURCE, _limits)
def fused_infer_attention_score(
    query,
    key,
    value,
    atten_mask,
    actual_seq_lengths,
    actual_seq_lengths_kv,
    block_table,
    query_rope,
    key_rope,
    num_heads,
    scale,
    input_layout,
    num_key_value_heads,
    sparse_mode,
    pre_tokens,
    key_antiquant_scale,
    key_antiquant_offset,
    key_antiquant_mode,
    value_antiquant_scale,
    value_antiquant_offset,
    value_antiquant_mode,
):
    of_keys = Antiquant(key_antiquant_scale, key_antiquant_offset, key_antiquant_mode)
    of_values = Antiquant(value_antiquant_scale, value_antiquant_offset, value_antiquant_mode)
    if sparse_mode != _NO_MASK:
        _check_causal(atten_mask)
    parts = [key, value]
    if query_rope is not None:
        parts.append(key_rope)
        query = torch.cat([query, query_rope], -1)
    queries = list(query) if query.dim() == 4 else _split(query, actual_seq_lengths, "query")
    if block_table is None:
        contexts = zip(*(_split(part, actual_seq_lengths_kv, "KV") for part in parts), strict=True)
    else:
        heads = (num_key_value_heads or num_heads, -1)
        contexts = (
            [paged(part, blocks, length).unflatten(1, heads) for part in parts]
            for blocks, length in zip(block_table, _as_list(actual_seq_lengths_kv), strict=False)
        )
    outputs = []
    for row, (own, (keys, values, *ropes)) in enumerate(zip(queries, contexts, strict=False)):
        if key.dtype == torch.int8:
            keys = int8_cache_stand_ins.dequantise(keys, block_table[row], of_keys)
            values = int8_cache_stand_ins.dequantise(values, block_table[row], of_values)
        if sparse_mode == _BAND:
            bias = band_bias(len(own), len(keys), pre_tokens)
        elif sparse_mode == _CAUSAL_FROM_THE_END:
            bias = causal_bias(len(own), len(keys))
        elif atten_mask is not None:
            bias = torch.where(atten_mask[row].view(1, -1)[:, : len(keys)].bool(), -torch.inf, 0)
        else:
            bias = None
        outputs.append(attention(own, torch.cat([keys, *ropes], -1), values, bias, scale))
    output = torch.cat(outputs).view(*query.shape[:-1], -1)
    if input_layout in _HEADS_FIRST:
        output = output.movedim(-2, 0).contiguous()
    return output, torch.empty(0)


def _limits_with_sinks(
    query,
    key,
    value,
    atten_mask,
    actual_seq_qlen,
    actual_seq_kvlen,
    block_table,
    learnable_sink,
    num_query_heads,
    num_key_value_heads,
    input_layout,
    sparse_mode,
    pre_tokens,
    next_tokens,
    block_size,
):
    """Both versions of the call reach the same tiling. Only the second passes sinks to it."""
    modelled(learnable_sink is not None and block_table is not None, "this version without sinks or blocks")
    expect(key.dtype != torch.int8, "sinks need a cache of floats")
    in_every_release(input_layout == "TND", "sinks need the layout TND")
    in_every_release(query.shape[2] in (64, 128), "sinks need a D of 64 or 128")
    in_every_release(learnable_sink.dtype == torch.bfloat16, "sinks must be bfloat16")
    # With a D of 128, later releases choose a kernel that reads the sinks as it reads the queries.
    expect(query.shape[2] == 64 or learnable_sink.dtype == query.dtype, "sinks must have the query's dtype")
    has_shape(learnable_sink, [num_query_heads], "learnable_sink")
    modelled(sparse_mode != _NO_MASK, "sinks without a mask")
    _limits(
        *(query, key, value, atten_mask, actual_seq_qlen, actual_seq_kvlen, block_table, None, None),
        *(num_query_heads, input_layout, num_key_value_heads, sparse_mode, pre_tokens, next_tokens),
        *(block_size, None, None, 0, None, None, 0),
    )


@stand_in(torch.ops.air.npu_fused_infer_attention_score_v2.default, A2_A3, _SOURCE, _limits_with_sinks)
@stand_in(torch.ops.npu.npu_fused_infer_attention_score_v2.default, A2_A3, _SOURCE, _limits_with_sinks)
def fused_infer_attention_score_with_sinks(
    query,
    key,
    value,
    atten_mask,
    actual_seq_qlen,
    actual_seq_kvlen,
    block_table,
    learnable_sink,
    softmax_scale,
    sparse_mode,
    pre_tokens,
):
    """A sink is not scaled, and adds only to the sum that the softmax divides by."""
    _check_causal(atten_mask)
    heads, size = query.shape[1:]
    outputs = []
    rows = zip(_split(query, actual_seq_qlen, "query"), block_table, _as_list(actual_seq_kvlen), strict=False)
    for own, blocks, length in rows:
        keys, values = (paged(part, blocks, length).unflatten(1, (-1, size)) for part in (key, value))
        bias = band_bias(len(own), length, pre_tokens if sparse_mode == _BAND else length)
        every_heads_keys = keys.float().repeat_interleave(heads // keys.shape[1], dim=1)
        scores = torch.einsum("qhd,lhd->hql", own.float(), every_heads_keys) * softmax_scale + bias
        share_of_keys = torch.sigmoid(scores.logsumexp(2).T - learnable_sink.float())
        outputs.append(attention(own.float(), keys, values, bias, softmax_scale) * share_of_keys[..., None])
    return torch.cat(outputs).to(query.dtype).contiguous(), torch.empty(0)


def _check_causal(mask):
    sampled = mask.reshape(_MASK_SIZE, _MASK_SIZE)[::97] != 0
    future = torch.arange(_MASK_SIZE) > torch.arange(0, _MASK_SIZE, 97)[:, None]
    expect(torch.equal(sampled, future), "the mask must be causal")


def _as_list(lengths):
    return lengths.tolist() if isinstance(lengths, torch.Tensor) else lengths


def _split(tokens, ends, what):
    ends = _as_list(ends)
    _check_ends(ends, len(tokens), what)
    return [tokens[begin:end] for begin, end in pairwise([0, *ends])]
