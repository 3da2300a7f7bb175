"""The stand-ins refuse what CANN's source refuses, and take what it takes, on tensors without values."""

import pytest
import torch

from tests.ascend.emulated_npu import EmulatedNpu
from tests.ascend.stand_in import LIMITS, SOURCES, NotModelledError, if_installed, stand_in
from tests.emulator.memory import EmulationError

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
I8, I32, I64 = torch.int8, torch.int32, torch.int64
OLDER = "9.0.0"


def meta(*shape, dtype=F16):
    return torch.empty(shape, dtype=dtype, device="meta")


def norm(width=64, dtype=F16, gamma=F16, rows=(3,), epsilon=1e-6):
    return "npu::npu_rms_norm", (meta(*rows, width, dtype=dtype), meta(64, dtype=gamma), epsilon), {}


def add_norm(gamma=F16, rows=3):
    return "npu::npu_add_rms_norm", (meta(3, 64), meta(rows, 64), meta(64, dtype=gamma)), {}


def swiglu(width, dtype=F16):
    return "npu::npu_swiglu", (meta(3, width, dtype=dtype),), {}


def mrope(positions=I64, head=128, rotary=128, gap=0, tokens=3, **options):
    query = meta(tokens, 2 * head + gap)[:, : 2 * head]
    tensors = meta(tokens, dtype=positions), query, meta(tokens, head), meta(9, rotary)
    return "npu::npu_mrope", (*tensors, head), options


def apply_rotary(head=128, heads=4, dtype=F16, tokens=64):
    tensors = [meta(1, tokens, count, head, dtype=dtype) for count in (heads - 1, 1, 1, 1)]
    return "npu::npu_apply_rotary_pos_emb", tensors, {}


def interleave(size=64, angle_rows=3, dtype=F16):
    angles = meta(angle_rows, 1, 1, size, dtype=dtype)
    return "npu::npu_interleave_rope", (meta(3, 4, 1, size, dtype=dtype), angles, angles), {}


def write_latents(latent=512, slots=I64, cache_sizes=(64, 512), cache_mode="PA"):
    angles = meta(3, 1, 1, 64)
    tensors = meta(3, 1, 1, latent + 64), meta(latent), angles, angles, meta(3, dtype=slots)
    caches = [meta(2, 128, 1, size) for size in cache_sizes]
    return "npu::npu_kv_rmsnorm_rope_cache", (*tensors, *caches), {"cache_mode": cache_mode}


def write_kv(dtype=F16, tokens=3, cache_mode="Norm"):
    key, value = meta(tokens, 4, 64, dtype=dtype).chunk(2, 1)
    cache = meta(2, 16, 2, 64, dtype=dtype)
    tensors = key, value, cache, cache, meta(tokens, dtype=I32)
    return "npu::npu_scatter_pa_kv_cache", tensors, {"cache_mode": cache_mode}


def scatter(dtype, updates=(3,)):
    tensors = meta(4, 9, dtype=dtype), meta(3, 2, dtype=I32), meta(*updates, dtype=dtype)
    return "npu::npu_scatter_nd_update_", tensors, {}


def batch_matmul(heads=4, inputs=512, rows_first=True, perm_x2=None):
    x = meta(3, heads, inputs) if rows_first else meta(heads, 3, inputs)
    weight = meta(heads, inputs, 128).permute(perm_x2 or [0, 1, 2])
    options = {"perm_x1": [1, 0, 2] if rows_first else None, "perm_x2": perm_x2}
    return "npu::npu_transpose_batchmatmul", (x, weight), options


def sample(p=F32, k=I32, rows=3):
    return "npu::npu_top_k_top_p", (meta(3, 99, dtype=F32), meta(3, dtype=p), meta(rows, dtype=k)), {}


def attend(head=128, block=128, heads=4, queries=3, layout="TND", rope=False, **options):
    rows = (queries,) if layout.startswith("TND") else (1, queries)
    cache = meta(2, block, head)
    defaults = {
        "input_layout": layout,
        "num_heads": heads,
        "num_key_value_heads": 1,
        "block_size": block,
        "block_table": meta(1, 2, dtype=I32),
        "actual_seq_lengths": [queries] if len(rows) == 1 else None,
        "actual_seq_lengths_kv": [queries],
        "atten_mask": meta(2048, 2048, dtype=I8),
        "sparse_mode": 3,
    }
    if rope:
        defaults |= {"query_rope": meta(*rows, heads, 64), "key_rope": meta(2, block, 64)}
    tensors = meta(*rows, heads, head), cache, cache
    return "npu::npu_fused_infer_attention_score", tensors, defaults | options


def _delta(heads, size, dtype):
    key = meta(3, 2, size, dtype=dtype)
    options = {"beta": meta(3, heads, dtype=dtype), "scale": 1.0, "actual_seq_lengths": meta(1, dtype=I32)}
    return (key, key, meta(3, heads, size, dtype=dtype)), options


def recurrent(heads=4, size=128, dtype=BF16, slots=3):
    tensors, options = _delta(heads, size, dtype)
    state = meta(slots, heads, size, size, dtype=dtype)
    options["ssm_state_indices"] = meta(3, dtype=I32)
    return "npu::npu_recurrent_gated_delta_rule", (*tensors, state), options


def chunked(heads=4, size=128, state=BF16):
    tensors, options = _delta(heads, size, BF16)
    options["initial_state"] = meta(1, heads, size, size, dtype=state)
    return "npu::npu_chunk_gated_delta_rule", tensors, options


def _atb_heads(tokens, heads, head):
    query = meta(tokens, heads, head)
    return {"query": query, "out": query, "num_heads": heads, "num_kv_heads": 1, "scale_value": 1.0}


def _atb_caches(head, block):
    return dict.fromkeys(("key_cache", "value_cache"), meta(2, head // 16, block, 16))


def atb_write(block=128, slots=I32):
    new = {"key": meta(3, 1, 64), "value": meta(3, 1, 64), "slot_indices": meta(3, dtype=slots)}
    return "atb::_npu_reshape_and_cache", (), new | _atb_caches(64, block)


def atb_decode(head=128, block=128, heads=4, rows=3):
    tables = {"block_table": meta(rows, 2, dtype=I32), "context_lens": meta(rows, dtype=I32)}
    return "atb::_npu_paged_attention", (), _atb_heads(rows, heads, head) | _atb_caches(head, block) | tables


def splitfuse(head=128, block=128, heads=4, rows=3, fixed_mask=False, mask=None):
    mask = meta(*mask or ((2048, 2048) if fixed_mask else (1, 16, rows + -rows % 16, 16)))
    options = atb_decode(head, block, heads, rows)[2] | {"mask": mask, "seq_len": meta(rows, dtype=I32)}
    return "atb::_npu_paged_attention_splitfuse" + "_v2" * fixed_mask, (), options


def flash(head=128, rows=3, mask=2048, fixed_mask=False):
    options = _atb_heads(rows, 4, head) | dict.fromkeys(("key", "value"), meta(rows, 1, head))
    options |= {"mask": meta(1, mask // 16, mask, 16), "seq_len": meta(rows, dtype=I32)}
    return "atb::_npu_flash_attention" + "_v3" * fixed_mask, (), options


def check(call, chip, cann="9.1.0"):
    name, args, kwargs = call
    operator = if_installed(name)
    if operator is None:
        pytest.skip(f"this torch_npu has no {name}")
    memory = EmulatedNpu(chip, cann).emulated
    memory.checks_tags = False
    with memory.active():
        LIMITS[operator](tuple(args), kwargs)


def named(cases):
    return [pytest.param(*case, id=f"{case[1][0].split('::')[1]}-{n}") for n, case in enumerate(cases)]


# A chip, a call that it takes, a call just past the limit, and the refusal.
BOUNDARIES = [
    ("a2", norm(gamma=F32), norm(gamma=BF16), "throughout"),
    ("310p", norm(), norm(gamma=F32), "throughout"),
    ("310p", norm(dtype=F32, gamma=F32), norm(dtype=BF16, gamma=BF16), "throughout"),
    ("a2", norm(rows=()), norm(rows=(0,)), "empty"),
    ("a2", norm(epsilon=0.0), norm(epsilon=-1.0), "negative"),
    ("a2", norm(), norm(width=32), "last dimensions"),
    ("a2", add_norm(), add_norm(gamma=F32), "throughout"),
    ("310p", add_norm(), add_norm(rows=1), "one shape"),
    ("a2", swiglu(6), swiglu(7), "even length"),
    ("310p", swiglu(64), swiglu(96), "multiple of 64"),
    ("310p", swiglu(96, F32), swiglu(48, F32), "multiple of 32"),
    ("a2", mrope(), mrope(positions=I32), "positions must be int64"),
    ("a3", mrope(head=96, rotary=32), mrope(head=96, rotary=48), "multiples of 32"),
    ("a2", mrope(head=64, rotary=64), mrope(head=64), "must not exceed"),
    ("a2", mrope(gap=16), mrope(gap=8), "steps of 32 bytes"),
    ("a2", mrope(tokens=1), mrope(tokens=0), "empty"),
    ("310p", apply_rotary(64), apply_rotary(96), "64 or 128"),
    ("a2", apply_rotary(heads=76, dtype=BF16), apply_rotary(heads=77, dtype=BF16), "do not fit"),
    ("a2", apply_rotary(heads=95, dtype=BF16, tokens=1), apply_rotary(heads=96, dtype=BF16, tokens=1), "fit"),
    ("310p", apply_rotary(64, heads=255), apply_rotary(64, heads=256), "do not fit"),
    ("a2", interleave(), interleave(size=128), "64"),
    ("a2", interleave(), interleave(angle_rows=1), "cos and sin must be"),
    ("a3", interleave(dtype=BF16), interleave(dtype=F32), "throughout"),
    ("a2", write_latents(), write_latents(slots=I32), "must be int64"),
    ("a2", write_latents(), write_latents(latent=256), "576"),
    ("a3", write_latents(), write_latents(cache_sizes=(512, 64)), "k_cache must be"),
    ("a2", write_kv(I8), write_kv(F32), "throughout"),
    ("a2", write_kv(tokens=32), write_kv(tokens=33), "more tokens"),
    ("a2", write_kv(), write_kv(cache_mode="PA_NZ"), "'Norm'"),
    ("a2", scatter(I32), scatter(torch.uint8), "throughout"),
    ("a3", scatter(I64), scatter(I64, updates=(3, 9)), "one update"),
    ("310p", scatter(F32), scatter(I32), "throughout"),
    ("a2", batch_matmul(perm_x2=[0, 2, 1]), batch_matmul(rows_first=False, perm_x2=[0, 2, 1]), "perm_x2"),
    ("a2", batch_matmul(inputs=65536), batch_matmul(inputs=65536, rows_first=False), "K must be below"),
    ("a2", sample(), sample(k=I64), "throughout"),
    ("a2", sample(), sample(p=F16), "throughout"),
    ("a2", sample(), sample(rows=1), r"\[rows\]"),
    ("a2", attend(256), attend(272), "up to 256"),
    ("a2", attend(48, block=512), attend(48, block=1024), "up to 256"),
    ("a2", attend(64, block=1024), attend(64, block=2048), "up to 1024"),
    ("a2", attend(block=16), attend(block=24), "multiple of 16"),
    ("a2", attend(atten_mask=None, sparse_mode=0), attend(atten_mask=None), "2048 x 2048"),
    ("a2", attend(heads=1), attend(heads=1, num_key_value_heads=0), "divides by"),
    ("a2", attend(heads=128), attend(actual_seq_lengths=[1, 2]), "cumulative"),
    ("a2", attend(queries=256), attend(queries=257), "does not fit its block table"),
    ("a2", attend(512, layout="BSND"), attend(528, layout="BSND"), "at most 512"),
    ("a2", attend(72, layout="BSND", queries=1), attend(72, layout="BSND"), "steps of 16"),
    ("a3", attend(512, block=512, rope=True), attend(256, rope=True), "128 or 512"),
    ("a3", attend(512, queries=17, rope=True), attend(512, heads=12, rope=True), "power of two"),
    ("a3", attend(512, layout="TND_NTD", rope=True), attend(layout="TND_NTD"), "only for MLA"),
    ("a2", recurrent(), recurrent(dtype=F16), "throughout"),
    ("a2", recurrent(heads=256), recurrent(heads=258), "256 heads"),
    ("a2", recurrent(size=512), recurrent(size=528), "up to 512"),
    ("a2", recurrent(), recurrent(heads=3), "multiple of Nk"),
    ("a2", recurrent(), recurrent(slots=2), "as many slots"),
    ("a2", chunked(heads=64), chunked(heads=66), "64 heads"),
    ("a2", chunked(), chunked(size=144), "up to 128"),
    ("a2", chunked(), chunked(state=F32), "throughout"),
    ("310p", atb_write(block=16), atb_write(block=24), "multiple of 16"),
    ("310p", atb_write(), atb_write(slots=I64), "throughout"),
    ("310p", atb_decode(256, block=64), atb_decode(256), "block size 128 is illegal"),
    ("310p", atb_decode(256, block=32), atb_decode(272, block=32), "up to 256"),
    ("310p", atb_decode(64, block=256), splitfuse(64, block=256), "at most 128"),
    ("310p", splitfuse(rows=2000), splitfuse(rows=2001), "2000 sequences"),
    ("310p", splitfuse(heads=128), splitfuse(heads=129), "16,384 elements"),
    ("310p", splitfuse(mask=(1, 3, 256)), splitfuse(mask=(3, 256)), "in the plain format must be"),
    ("310p", splitfuse(mask=(1, 16, 256)), splitfuse(mask=(1, 17, 256)), "no more tiles of rows"),
    ("310p", flash(rows=2000), flash(rows=2001), "2000 sequences"),
    ("310p", flash(48), flash(40), "multiple of 16"),
    ("310p", flash(fixed_mask=True), flash(mask=1024, fixed_mask=True), "2048 x 2048"),
]


@pytest.mark.parametrize(("chip", "taken", "refused", "message"), named(BOUNDARIES))
def test_a_limit_is_where_the_source_has_it(chip, taken, refused, message):
    check(taken, chip)
    with pytest.raises(EmulationError, match=message) as refusal:
        check(refused, chip)
    assert refusal.type is not NotModelledError


@pytest.mark.parametrize(
    ("chip", "call", "older", "newer", "message"),
    named(
        [
            ("a2", write_kv(), "8.5.0", OLDER, "no cache_mode"),
            ("a3", batch_matmul(heads=128), OLDER, "9.1.0", "batch x K"),
            ("a2", batch_matmul(inputs=72), OLDER, "9.1.0", "multiples of 16"),
            ("a2", batch_matmul(perm_x2=[0, 2, 1]), OLDER, "9.1.0", "perm_x2"),
            ("a2", chunked(), OLDER, "9.1.0", "CANN 9.0 does not have"),
            ("310p", splitfuse(fixed_mask=True), OLDER, "9.1.0", "from CANN 9.1"),
            ("310p", flash(fixed_mask=True), OLDER, "9.1.0", "from CANN 9.1"),
        ]
    ),
)
def test_a_newer_cann_takes_more(chip, call, older, newer, message):
    check(call, chip, newer)
    with pytest.raises(EmulationError, match=message):
        check(call, chip, older)


@pytest.mark.parametrize(
    ("chip", "call"),
    named(
        [
            ("a2", each)
            for each in (mrope(), interleave(), write_latents(), sample(), attend(256), recurrent())
        ]
        + [("a3", batch_matmul(heads=128, rows_first=False))]
    ),
)
def test_cann_9_0_has_a_call_that_the_310p_lacks(chip, call):
    check(call, chip, OLDER)
    with pytest.raises(EmulationError, match="the 310p does not have this operator"):
        check(call, "310p")


@pytest.mark.parametrize(
    ("chip", "call"),
    named(
        [
            ("a2", mrope(rotary_mode="interleave")),
            ("a2", write_latents(cache_mode="PA_NZ")),
            ("a2", attend(layout="BNSD")),
            ("a2", attend(sparse_mode=4)),
            ("a2", attend(softmax_lse_flag=True)),
            ("a2", atb_decode()),
            ("310p", flash(mask=128, fixed_mask=True)),
        ]
    ),
)
def test_a_mode_without_arithmetic_is_not_called_a_refusal(chip, call):
    with pytest.raises(NotModelledError, match="not modelled"):
        check(call, chip)


def test_every_stand_in_names_its_source():
    assert torch.ops.npu.npu_mrope.default in SOURCES
    assert [operator for operator, source in SOURCES.items() if ".cpp" not in source] == []


def test_a_call_that_torch_npu_lacks_gets_no_stand_in():
    before = dict(SOURCES)
    assert stand_in(if_installed("npu::npu_of_a_later_release"), {"a2"})(abs) is abs
    assert before == SOURCES
