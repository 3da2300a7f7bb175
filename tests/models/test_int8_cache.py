"""`kv_cache_dtype`, on the platforms that need no device."""

import logging
import shutil

import pytest
import torch

from npu_runtime import ConfigError, EngineConfig, SamplingParams
from npu_runtime.checkpoint.architecture import Architecture
from npu_runtime.diagnostics.outline import Outline
from npu_runtime.runner.caches import Caches
from tests.engine.test_invariance import ALONE
from tests.support import checkpoints, heads, int8_cache, oracle, sliding
from tests.support.checkpoints import random_prompts

FULL = pytest.mark.full
INT8 = {"kv_cache_dtype": "int8", "max_num_batched_tokens": 50, "max_num_seqs": 2, "max_model_len": 128}


@pytest.fixture(scope="module")
def calibrated(tiny, tmp_path_factory):
    return int8_cache.calibrate(tiny("qwen3"), tmp_path_factory.mktemp("calibrated") / "model")


@pytest.mark.parametrize(
    ("platform", "variant", "keys"),
    [
        pytest.param("cpu", "llama", {}, marks=FULL),
        ("cpu", "qwen3.5", {"dtype": "float16"}),
        ("reference", "qwen3.5", {}),
        pytest.param("cpu", "granite-moe", {"dtype": "bfloat16"}, marks=FULL),
        pytest.param("cpu", "qwen3", {"fallback_operators": ["write_kv"]}, marks=FULL),
        pytest.param("cpu", "qwen3", {"tensor_parallel_size": 2}, marks=FULL),
        pytest.param("reference", "llama", {"dtype": "float16"}, marks=FULL),
        pytest.param("reference", "deepseek-v3", {}, marks=FULL),
    ],
)
def test_answers_agree_with_transformers(tiny, load, platform, variant, keys):
    llm = load(variant, platform=platform, **INT8 | keys)
    assert {cache.keys.dtype for cache in llm._engine.runner.caches.kv} == {torch.int8}
    int8_cache.check_answers(llm, tiny(variant), random_prompts(1, 90), dtype=keys.get("dtype", "float32"))
    assert llm.stats.replayed_steps > 0 or "fallback_operators" in keys
    llm.close()


@FULL
@pytest.mark.parametrize("platform", ["cpu", "reference"])
def test_sliding_layers_agree_with_transformers(load, tmp_path, platform):
    folder = sliding.write(tmp_path, "sliding-first")
    int8_cache.check_answers(load(folder, platform=platform, **INT8), folder, random_prompts(15, 90), 12)


@pytest.mark.parametrize(
    ("variant", "method", "dtype"),
    [("qwen3", "eagle", "bfloat16"), pytest.param("qwen3.5", "mtp", "float32", marks=FULL)],
)
def test_the_cpu_is_bit_exact_across_batches_chunks_prefix_hits_and_drafts(
    tiny, load, tmp_path, variant, method, dtype
):
    folder = tmp_path / "model"
    _, drafts = heads.add_head(tiny(variant), folder, method)
    shared, first, second = random_prompts(70, 3, 21)
    prompts = [shared + first, second, first, shared + second]
    keys = INT8 | {"dtype": dtype}
    alone = load(folder, **keys | ALONE).generate(prompts, sliding.greedy(10))
    crowded = load(folder, speculative_config=drafts | {"adaptive_depth": False}, **keys)
    assert crowded.generate(prompts, sliding.greedy(10)) == alone
    assert min(crowded.stats.prefix_hit_tokens, crowded.stats.drafted_tokens) > 0


@pytest.mark.parametrize(
    ("platform", "kv_cache_dtype", "verdict"),
    [
        ("reference", "int8", "are in use"),
        ("cpu", "int8", "are not used, since this platform finds a scale for each token"),
        ("cpu", "auto", "are not used, since 'kv_cache_dtype' is not int8"),
    ],
)
def test_the_log_says_whether_a_checkpoints_scales_are_used(
    load, calibrated, caplog, platform, kv_cache_dtype, verdict
):
    caplog.set_level(logging.INFO)
    keys = INT8 | {"kv_cache_dtype": kv_cache_dtype, "enforce_eager": True}
    llm = load(calibrated, platform=platform, **keys)
    assert f"the checkpoint's scales for an int8 KV cache {verdict}" in caplog.text
    int8_cache.check_answers(llm, calibrated, random_prompts(60))
    if platform == "reference":
        assert not any(scales.any() for cache in llm._engine.runner.caches.kv for scales in cache.scales)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda scales: scales * torch.nan, "self_attn.v_proj are negative or not finite"),
        (lambda scales: scales[:5].clone(), r"v_proj.kv_cache_scale has shape \[5\]"),
    ],
)
def test_damaged_scales_are_refused(load, calibrated, tmp_path, damage, message):
    folder = shutil.copytree(calibrated, tmp_path / "model")
    name = "model.layers.1.self_attn.v_proj.kv_cache_scale"
    checkpoints.edit_tensors(folder, lambda tensors: tensors.update({name: damage(tensors[name])}))
    with pytest.raises(ConfigError, match=message):
        load(folder, platform="reference", **INT8)


def test_spreading_halves_the_error_where_keys_have_outliers(tiny, load, tmp_path, monkeypatch):
    def add_outliers(tensors):
        """Two features that rotate together grow in the keys, and shrink as much in the queries."""
        for name, tensor in tensors.items():
            if name.endswith(("k_norm.weight", "q_norm.weight")):
                tensor[31::32] *= 32 if "k_norm" in name else 1 / 32

    def mean_error():
        llm = load(folder, platform="reference", enforce_eager=True, **INT8)
        (scored,) = llm.generate([prompt], SamplingParams(max_tokens=1, prompt_logprobs=0))
        ours = [top[token].logprob for token, top in zip(prompt[1:], scored.prompt_logprobs[1:], strict=True)]
        return (torch.tensor(ours) - expected).abs().mean()

    folder = shutil.copytree(tiny("qwen3"), tmp_path / "model")
    checkpoints.edit_tensors(folder, add_outliers)
    (prompt,) = random_prompts(100)
    expected = oracle.logits(folder, "float32", prompt).log_softmax(-1)[range(99), prompt[1:]]
    spread = mean_error()
    monkeypatch.setattr("npu_runtime.layers.attention.KeySpreading", lambda ops, size: None)
    assert spread < mean_error() / 2


@pytest.mark.parametrize("variant", ["qwen3", "qwen3.5"])
def test_the_cache_and_its_scales_stay_within_the_budget(tiny, load, variant):
    config = EngineConfig(model=tiny(variant), platform="reference", kv_cache_dtype="int8", max_num_seqs=64)
    sizer = Outline(config, Architecture(tiny(variant))).cache
    budget = 1 << 21
    platform = load(variant, platform="reference", enforce_eager=True, **INT8)._engine.runner.platform
    caches = Caches(platform, sizer.spec, sizer.layout_for(budget))
    tensors = [tensor for cache in caches.kv for tensor in (cache.keys, cache.values, *cache.scales)]
    tensors += [tensor for state in caches.states for tensor in (state.window, state.matrices)]
    storages = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}
    assert 0.8 * budget < sum(storages.values()) <= budget


def test_the_setting_is_honoured_or_refused(load):
    assert EngineConfig(model="m", kv_cache_dtype=" INT8").wants_int8_cache
    with pytest.raises(ConfigError, match=r"'kv_cache_dtype'.*no platform has an FP8 cache; use int8"):
        EngineConfig(model="m", kv_cache_dtype="fp8_e4m3")
    with pytest.raises(ConfigError, match=r"cannot be 'bfloat16', since this platform keeps .* in float16"):
        load(dtype="float16", kv_cache_dtype="bf16")
    llm = load(dtype="float16", kv_cache_dtype="half", enforce_eager=True)
    assert llm._engine.runner.caches.kv[0].keys.dtype == torch.float16
    with pytest.raises(ConfigError, match=r"cannot be int8 .* latent attention"):
        load("deepseek-v3", kv_cache_dtype="int8")
