"""The `npu::` operators, as torch_npu's manual describes them, with the limits that it states."""

from itertools import pairwise

import torch
import torchair.ops._npu_fused_infer_attention_score  # noqa: F401

from tests.ascend.stand_in import (
    A2_A3,
    EVERY_CHIP,
    FLOAT,
    HALF,
    attention,
    causal_bias,
    paged,
    same_dtype,
    stand_in,
    within,
)
from tests.emulator.memory import EmulatedMemory, Tag, expect

npu = torch.ops.npu


@stand_in(npu.npu_rms_norm.default, EVERY_CHIP)
def rms_norm(x, gamma, epsilon):
    same_dtype(FLOAT, x, gamma)
    expect(
        2 <= x.dim() <= 8 and gamma.shape == x.shape[-gamma.dim() :], "gamma must match the last dimensions"
    )
    rstd = (x.float().square().mean(tuple(range(-gamma.dim(), 0)), keepdim=True) + epsilon).rsqrt()
    return (x * rstd * gamma).to(x.dtype).contiguous(), rstd


@stand_in(npu.npu_add_rms_norm.default, EVERY_CHIP)
def add_rms_norm(x1, x2, gamma, epsilon):
    same_dtype(FLOAT, x1, x2)
    expect(x1.shape == x2.shape, "x1 and x2 must have one shape")
    total = x1 + x2
    normed, rstd = rms_norm(total, gamma, epsilon)
    return normed, rstd.fill_(torch.nan) if EmulatedMemory.current().chip == "310p" else rstd, total


@stand_in(npu.npu_swiglu.default, EVERY_CHIP, contiguous=("x",))
def swiglu(x, dim):
    same_dtype(FLOAT, x)
    step = 32 if EmulatedMemory.current().chip == "310p" else 2
    expect(x.shape[dim] % step == 0, f"the width must be a multiple of {step}")
    first, second = x.float().chunk(2, dim)
    return (first * first.sigmoid() * second).to(x.dtype)


def _rotate_half(x, cos, sin):
    first, second = x.float().chunk(2, -1)
    return (x.float() * cos + torch.cat([-second, first], -1) * sin).to(x.dtype)


@stand_in(npu.npu_mrope.default, A2_A3)
def mrope(positions, query, key, cos_sin_cache, head_size, mrope_section, rotary_mode):
    same_dtype(FLOAT, query, key, cos_sin_cache)
    same_dtype((torch.int32, torch.int64), positions)
    expect(query.dim() == key.dim() == cos_sin_cache.dim() == 2, "query, key and the cache must be 2-D")
    expect(rotary_mode == "half" and not any(mrope_section or ()), "only plain, half-split RoPE is modelled")
    size, step = cos_sin_cache.shape[1], 16 if query.dtype == torch.float32 else 32
    expect(size <= head_size and size % step == head_size % step == 0, f"sizes must be multiples of {step}")
    within(positions, len(cos_sin_cache), "a position")
    cos, sin = (half.repeat(1, 2)[:, None] for half in cos_sin_cache[positions.long()].chunk(2, -1))

    def rotate(flat):
        heads = flat.unflatten(1, (-1, head_size))
        return torch.cat([_rotate_half(heads[..., :size], cos, sin), heads[..., size:]], -1).flatten(1)

    return rotate(query), rotate(key)


@stand_in(npu.npu_apply_rotary_pos_emb.default, EVERY_CHIP, contiguous=("query", "key"))
def apply_rotary_pos_emb(query, key, cos, sin):
    same_dtype(FLOAT, query, key, cos, sin)
    expect(
        query.dim() == key.dim() == 4 and query.shape[3] in (64, 128), "BSND with a D of 64 or 128 is needed"
    )
    expect(
        cos.shape == sin.shape == (*query.shape[:2], 1, query.shape[3]), "cos and sin must be [B, S, 1, D]"
    )
    # The manual says that it works in place, though its schema marks no mutation.
    return tuple(x.copy_(_rotate_half(x, cos, sin)).clone() for x in (query, key))


@stand_in(
    npu.npu_scatter_pa_kv_cache.default,
    A2_A3,
    contiguous=("key", "value", "key_cache", "value_cache", "slot_mapping"),
)
def scatter_pa_kv_cache(key, value, key_cache, value_cache, slot_mapping, cache_mode):
    expect(cache_mode in ("Norm", None), "caches in the ND format need cache_mode 'Norm'")
    same_dtype(FLOAT, key, value, key_cache, value_cache)
    same_dtype((torch.int32, torch.int64), slot_mapping)
    expect(
        (key.shape, value.shape)
        == tuple((len(slot_mapping), *each.shape[2:]) for each in (key_cache, value_cache)),
        "key and value must be [T, N, D]",
    )
    within(slot_mapping, key_cache.shape[0] * key_cache.shape[1], "a slot")
    expect(len(slot_mapping.unique()) == len(slot_mapping), "slots must be unique")
    key_cache.flatten(0, 1)[slot_mapping.long()] = key
    value_cache.flatten(0, 1)[slot_mapping.long()] = value


@stand_in(npu.npu_scatter_pa_kv_cache_functional.default, A2_A3)
def scatter_pa_kv_cache_as_traced(key, value, key_cache, value_cache, slot_mapping, cache_mode):
    caches = key_cache.clone(), value_cache.clone()
    scatter_pa_kv_cache(key, value, *caches, slot_mapping, cache_mode)
    return caches


@stand_in(torch.ops.air.npu_fused_infer_attention_score.default, A2_A3)
@stand_in(
    npu.npu_fused_infer_attention_score.default, A2_A3, contiguous=("key", "value", "query_rope", "key_rope")
)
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
    block_size,
):
    query_lens, context_lens = _host_list(actual_seq_lengths), _host_list(actual_seq_lengths_kv)
    head_size, kv_heads = query.shape[-1], num_key_value_heads or num_heads
    same_dtype(HALF, query, key, value)
    expect(query.shape[-2] == num_heads <= 256, "num_heads must match the query, and be at most 256")
    expect(head_size <= 512 and head_size % 8 == 0, "D must be at most 512, and aligned to 16 bytes")
    if query_rope is None:
        expect(
            num_heads % kv_heads == 0 and num_heads // kv_heads <= 64, "at most 64 heads may share a KV head"
        )
    else:
        _check_latent(query, key, query_rope, key_rope, kv_heads)
    queries = _split_queries(query, input_layout, query_lens)
    expect(len(context_lens) == len(queries) <= 4096, "each sequence needs a length")
    parts = [key, value] if key_rope is None else [key, value, key_rope]
    if block_table is None:
        contexts = zip(
            *(_split_queries(part, "TND", context_lens, (64, 128, 192)) for part in parts), strict=True
        )
    else:
        same_dtype([torch.int32], block_table)
        expect(
            key.shape == value.shape == (len(key), block_size, kv_heads * head_size), "caches must be BnBsH"
        )
        step = 128 if input_layout == "TND" or query.shape[1] > 1 else 16
        expect(
            0 < block_size <= 512 and block_size % step == 0,
            f"block_size must be a multiple of {step} up to 512",
        )
        expect(len(block_table) == len(queries), "each sequence needs a row")
        contexts = [
            [paged(part, blocks, length).unflatten(1, (kv_heads, -1)) for part in parts]
            for blocks, length in zip(block_table, context_lens, strict=True)
        ]
    if query_rope is not None:
        queries = _split_queries(torch.cat([query, query_rope], -1), input_layout, query_lens)
    expect(
        sparse_mode == 3 or (sparse_mode == 0 and atten_mask is None),
        "only modes 3, and 0 unmasked, are modelled",
    )
    if sparse_mode == 3:
        expect(atten_mask is not None and atten_mask.shape == (2048, 2048), "mode 3 needs a 2048 x 2048 mask")
        same_dtype((torch.int8, torch.uint8, torch.bool), atten_mask)
        expect(
            torch.equal(atten_mask[::97] != 0, (causal_bias(2048, 2048) < 0)[::97]), "the mask must be causal"
        )

    outputs = []
    for own, (keys, values, *ropes) in zip(queries, contexts, strict=True):
        bias = causal_bias(len(own), len(keys)) if sparse_mode else None
        outputs.append(attention(own, torch.cat([keys, *ropes], -1), values, bias, scale))
    return torch.cat(outputs).view(query.shape), torch.empty(0)


def _check_latent(query, key, query_rope, key_rope, kv_heads):
    same_dtype(HALF, query, query_rope, key_rope)
    expect(
        query_rope.shape == (*query.shape[:-1], 64) and key_rope.shape == (*key.shape[:-1], 64),
        "the rotated parts must be 64 wide, and otherwise shaped as the query and the key",
    )
    absorbed = query.shape[-1] == 512 and kv_heads == 1 and query.shape[-2] in (1, 2, 4, 8, 16, 32, 64, 128)
    expect(absorbed or query.shape[-1] == 128, "MLA takes a D of 128, or of 512 with a power of two of heads")


def _host_list(lengths):
    if isinstance(lengths, torch.Tensor):
        same_dtype([torch.int64], lengths)
        return lengths.tolist()
    return lengths


def _split_queries(query, layout, lengths, sizes=(128, 192)):
    if layout == "BSND":
        expect(query.dim() == 4 and lengths is None, "BSND takes a 4-D query, here with full lengths")
        return list(query)
    expect(layout == "TND" and query.dim() == 3, "only TND and BSND are modelled")
    expect(query.shape[2] in sizes, "TND needs a D of 128 or 192")
    expect(
        lengths and lengths == sorted(lengths) and lengths[-1] == len(query),
        "TND query lengths are cumulative",
    )
    return [query[begin:end] for begin, end in pairwise([0, *lengths])]


# The schema and the wheel's manual let k be None, as vllm-ascend passes it. The Meta kernel does not.
@stand_in(npu.npu_top_k_top_p.default, A2_A3, meta_needs=("k",))
def top_k_top_p(logits, p, k):
    expect(logits.dim() == 2 and (p is not None or k is not None), "2-D logits, and p or k, are needed")
    ascending, order = logits.sort(stable=True)
    if k is not None:
        same_dtype([torch.int32], k)
        within(k - 1, min(1024, logits.shape[1]), "k - 1")
        kth = ascending.gather(1, logits.shape[1] - k.long()[:, None])
        ascending = ascending.masked_fill(ascending < kth, -torch.inf)
    if p is not None:
        same_dtype(FLOAT, logits, p)
        dropped = ascending.softmax(-1).cumsum(-1) <= 1 - p[:, None]
        dropped[:, -1] = False
        ascending = ascending.masked_fill(dropped, -torch.inf)
    return torch.empty_like(logits).scatter(1, order, ascending)


@stand_in(npu.npu_format_cast.default, EVERY_CHIP, any_format=("x",))
def format_cast(x, acl_format):
    expect(acl_format in (2, 29), "only ND (2) and NZ (29) are modelled")
    expect(
        x.is_contiguous() and x.dim() >= 2 and x.dtype in (*HALF, torch.int8),
        "a contiguous matrix of 8 or 16 bits is needed",
    )
    memory = EmulatedMemory.current()
    keeps_nz = acl_format == 29 and memory.internal_formats_allowed
    return memory.tag(x.clone(), Tag.NZ if keeps_nz else Tag.ND)
