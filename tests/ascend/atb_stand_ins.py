"""The `atb::` operators, in the forms that the 310P takes."""

import torch

from tests.ascend.stand_in import (
    A2_A3,
    P310,
    attention,
    cann,
    causal_bias,
    if_installed,
    modelled,
    paged,
    same_dtype,
    stand_in,
    written_slots,
)
from tests.emulator.memory import EmulatedMemory, Tag, expect

_CACHES = ("key_cache", "value_cache")
_MAX_SEQUENCES = 2000
_MASK_SIZE = 2048
_FLASH_FIXED_MASK, _SPLITFUSE_FIXED_MASK = 3, 5
_PAGED_SOURCE = (
    "ascend-transformer-boost src/ops/ops_infer/paged_attention/paged_attention_operation.cpp, "
    "src/kernels/mixkernels/pagedattention/tiling/paged_attention_tiling.cpp"
)
_FLASH_SOURCE = (
    "ascend-transformer-boost src/ops/ops_infer/self_attention/self_attention_operation.cpp, "
    "src/kernels/mixkernels/unpad_flash_attention_nz/tiling/flash_attention_nz_tiling.cpp"
)


def _atb_stand_in(name, source, limits, in_nz, contiguous=("out",), any_format=()):
    return stand_in(
        if_installed(f"atb::{name}"),
        P310,
        source,
        limits,
        on_host=("seq_len",),
        in_nz=in_nz,
        any_format=any_format,
        contiguous=contiguous,
        unmodelled_chips=A2_A3,
    )


def _check_caches(key_cache, value_cache, kv_heads, head_size):
    same_dtype([torch.float16], key_cache, value_cache)
    expect(
        key_cache.dim() == 4 and key_cache.shape[3] == 16 and value_cache.shape == key_cache.shape,
        "both caches must be [blocks, width / 16, block_size, 16]",
    )
    expect(key_cache.shape[1] * 16 == kv_heads * head_size, "the cache's width must be that of the KV heads")
    expect(key_cache.shape[2] % 16 == 0, "the block size must be a multiple of 16")


def _write_limits(key, value, key_cache, value_cache, slot_indices):
    same_dtype([torch.float16], key, value)
    same_dtype([torch.int32], slot_indices)
    expect(key.dim() == 3 and key.numel() and value.shape == key.shape, "key and value must be [T, N, D]")
    expect(slot_indices.shape == (len(key),), "each token needs a slot")
    _check_caches(key_cache, value_cache, *key.shape[1:])


@_atb_stand_in(
    "_npu_reshape_and_cache",
    "ascend-transformer-boost src/ops/ops_infer/reshape_and_cache/reshape_and_cache_operation.cpp, "
    "src/kernels/mixkernels/reshape_and_cache/reshape_and_cache_operation.cpp",
    _write_limits,
    in_nz=_CACHES,
    # torch_npu would copy a strided cache, and write to the copy.
    contiguous=_CACHES,
)
def reshape_and_cache(key, value, key_cache, value_cache, slot_indices):
    block_size = key_cache.shape[2]
    kept, slots = written_slots(slot_indices, len(key_cache) * block_size)
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[slots // block_size, :, slots % block_size] = new.reshape(len(new), -1, 16)[kept]


def _check_query(query, num_heads, num_kv_heads, out):
    same_dtype([torch.float16], query, out)
    expect(
        query.dim() == 3 and query.shape[1] == num_heads and out.shape == query.shape,
        "shapes must be [T, N, D]",
    )
    expect(query.shape[2] % 16 == 0 and query.shape[2] <= 256, "D must be a multiple of 16 up to 256")
    expect(num_heads % (num_kv_heads or num_heads) == 0, "num_heads must be a multiple of num_kv_heads")


def _check_sequences(seq_len):
    same_dtype([torch.int32], seq_len)
    expect(0 < len(seq_len) <= _MAX_SEQUENCES, f"it takes up to {_MAX_SEQUENCES} sequences")


def _check_tiled_mask(mask):
    same_dtype([torch.float16], mask)
    expect(mask.dim() == 4 and mask.shape[3] == 16, "a mask must be [1, C / 16, R, 16]")
    expect(mask.shape[2] % 16 == 0, "a mask's rows must be padded to a multiple of 16")
    modelled(len(mask) == 1, "a mask for each sequence")


def _untiled(mask):
    return mask[0].transpose(0, 1).flatten(1).float()


def _query_lens(seq_len, query):
    expect(int(seq_len.sum()) == len(query), "seq_len is per request, and must add up to the tokens")
    return seq_len.tolist()


def _check_paged(query, caches, block_table, context_lens, sequences, num_kv_heads):
    _check_caches(*caches, num_kv_heads or query.shape[1], query.shape[2])
    block_size = caches[0].shape[2]
    expect(
        block_size * query.shape[2] <= 16384,
        f"block size {block_size} is illegal for a D of {query.shape[2]}",
    )
    same_dtype([torch.int32], block_table, context_lens)
    expect(
        block_table.dim() == 2 and context_lens.shape == (len(block_table),) == (sequences,),
        "each request needs a length and a row",
    )


def _attend_paged(query, caches, block_table, context_lens, query_lens, bias_of, scale, out):
    by_token = [cache.transpose(1, 2) for cache in caches]
    begin = 0
    for blocks, context, count in zip(block_table, context_lens.tolist(), query_lens, strict=True):
        rows = slice(begin, begin + count)
        keys, values = (
            paged(cache, blocks, context).reshape(context, -1, query.shape[2]) for cache in by_token
        )
        out[rows] = attention(query[rows], keys, values, bias_of(rows, context), scale)
        begin += count


def _decode_limits(query, key_cache, value_cache, num_kv_heads, num_heads, block_table, context_lens, out):
    _check_query(query, num_heads, num_kv_heads, out)
    _check_paged(query, (key_cache, value_cache), block_table, context_lens, len(query), num_kv_heads)


@_atb_stand_in("_npu_paged_attention", _PAGED_SOURCE, _decode_limits, in_nz=_CACHES)
def paged_attention(query, key_cache, value_cache, scale_value, block_table, context_lens, out):
    caches = key_cache, value_cache
    _attend_paged(
        query, caches, block_table, context_lens, [1] * len(query), lambda *_: None, scale_value, out
    )


def _check_splitfuse(query, caches, block_table, context_lens, seq_len, num_kv_heads):
    _check_sequences(seq_len)
    _check_paged(query, caches, block_table, context_lens, len(seq_len), num_kv_heads)
    expect(caches[0].shape[2] <= 128, "the block size must be at most 128")
    expect(
        query.shape[1] <= 256 and query.shape[1:].numel() <= 16384,
        "it takes up to 256 heads, with up to 16,384 elements in all",
    )


def _splitfuse_limits(
    query, key_cache, value_cache, block_table, context_lens, mask, seq_len, num_kv_heads, num_heads, out
):
    _check_query(query, num_heads, num_kv_heads, out)
    _check_splitfuse(query, (key_cache, value_cache), block_table, context_lens, seq_len, num_kv_heads)
    if mask.dim() == 4:
        memory = EmulatedMemory.current()
        expect(not memory.checks_tags or memory.tag_of(mask) is Tag.NZ, "a tiled mask must be in NZ memory")
        _check_tiled_mask(mask)
        rows = mask.shape[2]
    else:
        # ATB tiles a plain mask by itself (paged_attention_ops_runner_910a.cpp), and needs three axes for it.
        same_dtype([torch.float16], mask)
        expect(mask.dim() == 3, "a mask in the plain format must be [1, R, C]")
        modelled(len(mask) == 1, "a mask for each sequence")
        rows = mask.shape[1]
    expect(rows >= len(query), "the mask needs a row for each query")
    # The kernel steps from tile to tile by the number of queries, and not by the mask's shape.
    expect(-(-rows // 16) == -(-len(query) // 16), "the mask must have no more tiles of rows than the query")


@_atb_stand_in(
    "_npu_paged_attention_splitfuse", _PAGED_SOURCE, _splitfuse_limits, in_nz=_CACHES, any_format=("mask",)
)
def splitfuse(query, key_cache, value_cache, block_table, context_lens, mask, seq_len, scale_value, out):
    bias = _untiled(mask) if mask.dim() == 4 else mask[0].float()
    expect(bias.shape[1] >= context_lens.max(), "the mask needs a column for each key")

    def bias_of(rows, context):
        return bias[rows, :context]

    caches = key_cache, value_cache
    _attend_paged(
        query, caches, block_table, context_lens, _query_lens(seq_len, query), bias_of, scale_value, out
    )


def _splitfuse_v2_limits(
    query,
    key_cache,
    value_cache,
    block_table,
    context_lens,
    mask,
    seq_len,
    num_kv_heads,
    num_heads,
    mask_type,
    out,
):
    expect(mask_type in (None, _SPLITFUSE_FIXED_MASK), "the mask type must be 5")
    expect(cann() >= (9, 1), "ATB has mask type 5 from CANN 9.1")
    _check_query(query, num_heads, num_kv_heads, out)
    _check_splitfuse(query, (key_cache, value_cache), block_table, context_lens, seq_len, num_kv_heads)
    same_dtype([torch.float16], mask)
    shapes = [(*[1] * ones, _MASK_SIZE, _MASK_SIZE) for ones in range(3)]
    expect(mask.shape in shapes, "mask type 5 takes a 2048 x 2048 mask")


@_atb_stand_in("_npu_paged_attention_splitfuse_v2", _PAGED_SOURCE, _splitfuse_v2_limits, in_nz=_CACHES)
def splitfuse_v2(query, key_cache, value_cache, block_table, context_lens, mask, seq_len, scale_value, out):
    usual = causal_bias(_MASK_SIZE, _MASK_SIZE).clamp(min=-10000).half()
    modelled(torch.equal(mask.squeeze(), usual), "any mask but vllm-ascend's causal one, of 0 and -10000")

    def bias_of(rows, context):
        return causal_bias(rows.stop - rows.start, context)

    caches = key_cache, value_cache
    _attend_paged(
        query, caches, block_table, context_lens, _query_lens(seq_len, query), bias_of, scale_value, out
    )


def _unmasked_limits(query, key, value, seq_len, num_heads, num_kv_heads, out):
    modelled(query.dim() != 2, "heads that are flattened into one axis")
    _check_query(query, num_heads, num_kv_heads, out)
    same_dtype([torch.float16], key, value)
    expect(
        key.shape == value.shape == (len(query), num_kv_heads or num_heads, query.shape[2]),
        "key and value must be [T, N, D]",
    )
    _check_sequences(seq_len)


def _flash_limits(query, key, value, mask, seq_len, num_heads, num_kv_heads, out):
    _unmasked_limits(query, key, value, seq_len, num_heads, num_kv_heads, out)
    _check_tiled_mask(mask)


def _attend_unpaged(query, key, value, lengths, bias_of, scale, out):
    for *inputs, output in zip(*(tensor.split(lengths) for tensor in (query, key, value, out)), strict=True):
        output.copy_(attention(*inputs, bias_of(len(output)), scale))


@_atb_stand_in("_npu_flash_attention_unpad", _FLASH_SOURCE, _unmasked_limits, in_nz=())
def flash_attention_unpad(query, key, value, seq_len, scale_value, out):
    """The same operation of ATB as the next one, with no mask (op-plugin SelfAttentionUnpadAtb.cpp)."""
    _attend_unpaged(query, key, value, _query_lens(seq_len, query), lambda _: None, scale_value, out)


@_atb_stand_in("_npu_flash_attention", _FLASH_SOURCE, _flash_limits, in_nz=("mask",))
def flash_attention(query, key, value, mask, seq_len, scale_value, out):
    bias = _untiled(mask)
    lengths = _query_lens(seq_len, query)
    expect(min(bias.shape) >= max(lengths), "the mask must cover the longest request")
    modelled(len(bias) == bias.shape[1], "a mask that is not square")
    _attend_unpaged(query, key, value, lengths, lambda size: bias[:size, :size], scale_value, out)


def _flash_v3_limits(query, key, value, mask, seq_len, num_heads, num_kv_heads, mask_type, out):
    expect(mask_type in (None, _FLASH_FIXED_MASK), "the mask type must be 3")
    _flash_limits(query, key, value, mask, seq_len, num_heads, num_kv_heads, out)
    modelled(mask.shape != (1, 8, 128, 16), "the 128 x 128 mask")
    expect(mask.shape == (1, _MASK_SIZE // 16, _MASK_SIZE, 16), "mask type 3 takes a 2048 x 2048 mask")
    expect(cann() >= (9, 1), "ATB takes the 2048 x 2048 mask from CANN 9.1")


@_atb_stand_in("_npu_flash_attention_v3", _FLASH_SOURCE, _flash_v3_limits, in_nz=("mask",))
def flash_attention_v3(query, key, value, mask, seq_len, scale_value, out):
    usual = causal_bias(_MASK_SIZE, _MASK_SIZE)
    modelled(torch.equal(_untiled(mask), usual), "any mask but vllm-ascend's causal one, of 0 and -inf")
    lengths = _query_lens(seq_len, query)
    _attend_unpaged(query, key, value, lengths, lambda size: causal_bias(size, size), scale_value, out)
