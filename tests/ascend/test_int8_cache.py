"""An int8 KV cache on the emulated A2 and A3."""

from collections import Counter
from contextlib import closing
from dataclasses import replace
from functools import cache, partial

import pytest
import torch

from npu_runtime import ConfigError
from npu_runtime.cache_spec import Sharing
from npu_runtime.platforms.ascend import int8_cache_reads
from npu_runtime.platforms.ascend.chip_a2 import ASCEND_A2
from npu_runtime.platforms.ascend.platform import AscendPlatform
from npu_runtime.platforms.ascend.requirements import check_int8_cache
from npu_runtime.runner.operator_sizes import TYPICAL_MODEL
from tests.ascend import faults, int8_cache_stand_ins
from tests.ascend.test_operator_trial import DRAFTS, note_calls, trial, two_ranks, warnings_of
from tests.ascend.test_selftest import selftest
from tests.ascend.test_torchair import convert, frozen, torchair  # noqa: F401
from tests.emulator import scenarios
from tests.support import heads, int8_cache, sliding
from tests.support.checkpoints import random_prompts
from tests.support.ranks import layout

FULL = pytest.mark.full
INT8 = {"kv_cache_dtype": "int8", "dtype": "float16"}


@pytest.fixture(scope="module")
def folder_of(checkpoint, tmp_path_factory):
    @cache
    def write(name):
        folder = tmp_path_factory.mktemp("int8-cache") / "model"
        if name == "calibrated":
            return int8_cache.calibrate(checkpoint("qwen3-64"), folder)
        if name == "half-calibrated":
            return int8_cache.calibrate(checkpoint("qwen3-64"), folder, layers=[0])
        if name == "calibrated-sliding":
            # Its last layer has no scales, and all three layers share one tensor.
            return int8_cache.calibrate(write("sliding-first"), folder, layers=[0, 1])
        if name == "wide-sliding":
            return sliding.write(folder, "full-first", head_dim=512)
        return sliding.write(folder, name, head_dim=64) if name in sliding.MODELS else checkpoint(name)

    return write


def decode(llm, memory):
    """Leaves the counts of a few decode steps in `memory`."""
    stream = llm.stream(random_prompts(140)[0], sliding.greedy(4))
    next(stream)
    memory.ran.clear()
    list(stream)


@pytest.mark.parametrize(
    ("chip", "model", "keys"),
    [
        ("a2", "calibrated-sliding", {}),
        pytest.param("a3", "llama-128", {"dtype": "bfloat16"}, marks=FULL),
        pytest.param("a3", "calibrated", {"dtype": "bfloat16"}, marks=FULL),
        pytest.param("a2", "llama3-256", {"block_size": 256}, marks=FULL),
        pytest.param("a3", "wide-sliding", {}, marks=FULL),
        pytest.param("a2", "calibrated-sliding", torchair(), marks=FULL),
        pytest.param("a2", "calibrated-sliding", {"fallback_operators": ["write_kv"]}, marks=FULL),
        pytest.param("a2", "calibrated-sliding", {"fallback_operators": ["paged_attention"]}, marks=FULL),
    ],
)
def test_prefills_and_replayed_steps_agree_with_transformers(
    emulate, load_emulated, folder_of, chip, model, keys
):
    memory = emulate(chip).emulated
    llm = load_emulated(folder_of(model), **INT8 | keys)
    assert {each.keys.dtype for each in llm._engine.runner.caches.kv} == {torch.int8}
    # While they decode, one sequence outgrows the window, one enters a new block and one leaves a block.
    prompts = random_prompts(15, 380, 270)
    dtype = scenarios.dtype_of(llm)
    int8_cache.check_answers(llm, folder_of(model), prompts, 9, dtype)
    int8_cache.check_answers(llm, folder_of(model), prompts[1:2], 2, dtype)
    assert llm.stats.replayed_steps > 0
    assert llm.stats.prefix_hit_tokens >= 256
    if "fallback_operators" not in keys:
        decode(llm, memory)
        assert not memory.ran.slow_kernels
        assert scenarios.count_steps(llm, memory, temperature=0)[1]["synchronisations"] == 1


@FULL
@pytest.mark.parametrize("most_shared_tokens", [0, 512, 8192])
def test_prefills_are_right_however_they_share_a_float_copy(
    emulate, load_emulated, folder_of, monkeypatch, most_shared_tokens
):
    emulate("a2")
    monkeypatch.setattr(int8_cache_reads, "_MOST_SHARED_TOKENS", most_shared_tokens)
    folder = folder_of("sliding-first")
    llm = load_emulated(folder, max_num_batched_tokens=300, enforce_eager=True, **INT8)
    int8_cache.check_answers(llm, folder, random_prompts(420, 9, 1, 140, 30), 2, "float16")


@FULL
def test_the_profile_counts_the_float_copy_if_the_seats_take_all_tokens(emulate, load_emulated, monkeypatch):
    emulate("a2")
    measured = []
    monkeypatch.setattr(AscendPlatform, "cache_budget", lambda _, step: measured.append(step) or 1 << 24)
    keys = {"max_num_seqs": 2, "max_num_batched_tokens": 2, "num_gpu_blocks_override": None}
    llm = load_emulated("llama-128", enforce_eager=True, **keys, **INT8)
    shape = llm._engine.runner.caches.kv[0].shape
    copied_elements = 2 * scenarios.CROWDED["max_model_len"] * shape.kv_heads * shape.head_size
    assert measured[0].largest > copied_elements * torch.float16.itemsize


@pytest.mark.parametrize(
    ("model", "method", "keys"),
    [
        pytest.param("all-sliding", "eagle", {}, marks=FULL),
        pytest.param("calibrated", "ngram", {}, marks=FULL),
        pytest.param("calibrated", "eagle", {}, marks=FULL),
        pytest.param("qwen3.5", "mtp", {"dtype": "bfloat16", "num_gpu_blocks_override": None}, marks=FULL),
        pytest.param("sliding-first", "ngram", torchair(graph_batch_sizes=[5]), marks=FULL),
    ],
)
def test_drafts_leave_the_output_right(
    emulate, load_emulated, folder_of, tmp_path, monkeypatch, model, method, keys
):
    memory = emulate("a3").emulated
    folder = folder_of(model)
    settings = {"method": method}
    if method != "ngram":
        folder = tmp_path / "model"
        _, settings = heads.add_head(folder_of(model), folder, method)
    load = partial(load_emulated, folder, **INT8 | keys)
    llm = scenarios.check_speculation(load, folder, settings, monkeypatch)
    caches = llm._engine.runner.caches
    assert method == "ngram" or caches.head.layers[0].keys.dtype == torch.int8
    assert (caches.layout.sharing is Sharing.OVERLAID) == (model == "qwen3.5")
    decode(llm, memory)
    assert not memory.ran.slow_kernels


@FULL
def test_each_rank_takes_the_scales_of_its_own_heads(emulate, load_emulated, folder_of):
    memory = emulate("a2").emulated
    folder = folder_of("calibrated")
    with two_ranks("a2") as hosts, closing(load_emulated(folder, **INT8, **layout(tp=2), **hosts)) as llm:
        int8_cache.check_answers(llm, folder, random_prompts(9, 140), dtype="float16")
    assert memory.calls["npu_quantize"] > 0
    assert memory.calls["npu_dynamic_quant"] == 0


@FULL
def test_the_real_torchair_converts_it_and_copies_no_cache(convert, folder_of):  # noqa: F811
    converted = convert(folder_of("half-calibrated"), **INT8, **torchair())
    assert Counter(kind for kind, _ in converted.values())["FusedInferAttentionScore"] == 2
    targets = [inputs[0] for kind, inputs in converted.values() if kind == "ScatterNdUpdate"]
    # The keys and values of both layers, and the scales of one.
    assert len(targets) == 6
    assert {converted[target.split(":")[0]][0] for target in targets} <= {"Data", "RefData"}


@pytest.mark.parametrize(
    ("chip", "model", "cause"),
    [
        ("310p", "llama-128", "its attention calls read only floats"),
        ("a3", "deepseek-v3", r"its latent attention \(MLA\)"),
        ("a2", "qwen2-48", "it needs a head size that is a multiple of 32, not 48"),
    ],
)
def test_what_the_calls_lack_is_refused(emulate, load_emulated, chip, model, cause):
    emulate(chip)
    with pytest.raises(ConfigError, match=f"'kv_cache_dtype' cannot be int8 on ascend_{chip}, since {cause}"):
        load_emulated(model, **INT8)


def test_too_many_heads_for_each_kv_head_are_refused():
    model = replace(TYPICAL_MODEL, heads=128, kv_heads=2)
    check_int8_cache(ASCEND_A2, model)
    with pytest.raises(ConfigError, match="at most 64 query heads may share a KV head"):
        check_int8_cache(ASCEND_A2, replace(model, kv_heads=1))


@FULL
def test_the_trial_makes_every_call_that_the_model_makes(emulate, load_emulated, folder_of, caplog):
    seen = note_calls(emulate("a2"))
    folder = folder_of("calibrated-sliding")
    trial(folder, **INT8, **DRAFTS)
    tried = set(seen)
    assert warnings_of(caplog) == {}
    seen.clear()
    llm = load_emulated(folder, enforce_eager=True, **INT8, **DRAFTS)
    llm.generate([[5, 6, 5, 6], *random_prompts(130)], sliding.greedy(5))
    assert {"npu::npu_quantize", "npu::npu_dynamic_quant"} <= {name for name, _ in seen}
    assert seen <= tried, seen - tried


@FULL
def test_the_trial_notices_an_offset_with_the_wrong_sign(emulate, folder_of, monkeypatch, caplog):
    emulate("a2")
    dequantise = int8_cache_stand_ins.dequantise

    def subtracting(context, blocks, antiquant):
        offset = None if antiquant.offset is None else -antiquant.offset
        return dequantise(context, blocks, antiquant._replace(offset=offset))

    monkeypatch.setattr(int8_cache_stand_ins, "dequantise", subtracting)
    trial(folder_of("calibrated"), **INT8)
    assert list(warnings_of(caplog)) == ["paged_attention"]


@FULL
def test_selftest_names_a_write_that_loses_its_scales(emulate, folder_of):
    faults.skip(emulate("a2"), "npu_scatter_nd_update_")
    failed, report = selftest(folder_of("qwen3-64"), **INT8)
    assert failed == ["write_kv"]
    assert 'set "fallback_operators": ["write_kv"]' in report
