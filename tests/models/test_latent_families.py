"""Kimi, GLM-4.7-Flash, DeepSeek-V3.2 and GLM-5 as released, quantised, and on several ranks."""

import shutil
from contextlib import closing

import pytest

from npu_runtime import ConfigError, EngineConfig
from npu_runtime.checkpoint.architecture import Architecture
from npu_runtime.training.material import Material
from npu_runtime.training.train import Training
from tests.emulator.scenarios import FIXED_DEPTH
from tests.models.test_int8 import GREEDY, PROMPTS, SMALL, check, tolerance
from tests.support import checkpoints, heads, int4, oracle, quantised, routers
from tests.support.fp8 import block_fp8
from tests.support.quantised import edit_json
from tests.support.ranks import layout

FULL = pytest.mark.full
EXACT = oracle.TOLERANCES["float32"]


@pytest.mark.parametrize(
    "variant", ["deepseek-v3.2", pytest.param("glm-5.2", marks=FULL), pytest.param("kimi-k2", marks=FULL)]
)
def test_block_fp8_as_released(load, tmp_path, variant):
    source = checkpoints.write(tmp_path / "source", variant, routers.make_random)
    pair = block_fp8(source, tmp_path, powers_of_two=variant == "deepseek-v3.2")
    check(load(pair.quantised, **SMALL), pair.dequantised, EXACT)


@pytest.mark.parametrize("platform", ["reference", pytest.param("cpu", marks=FULL)])
def test_kimi_k25_with_its_4_bit_experts_as_released(tiny, load, tmp_path, platform):
    floats = ("self_attn", "shared_experts", r"mlp\.(gate|up|gate_up|down)_proj")
    pair = int4.compressed(tiny("kimi-k2.5"), tmp_path, int4.Rule(32, symmetric=True), dict.fromkeys(floats))
    edit_json(
        pair.quantised / "config.json",
        lambda config: config["text_config"].update(quantization_config=config.pop("quantization_config")),
    )
    check(load(pair.quantised, platform=platform, **SMALL), pair.dequantised, tolerance(platform))


@FULL
@pytest.mark.parametrize(
    ("variant", "quantization", "platform"),
    [
        ("glm4-moe-lite", "int8", "cpu"),
        ("glm4-moe-lite", "int4", "reference"),
        ("kimi-k2.5", "int8", "reference"),
        ("kimi-k2", "int4", "reference"),
        ("deepseek-v3.2", "int8", "cpu"),
        ("deepseek-v3.2", "int4", "reference"),
        ("glm-5.2", "int8", "reference"),
        ("glm-5", "int4", "reference"),
    ],
)
def test_quantised_at_load(load, tmp_path, variant, quantization, platform):
    """`cpu` has a 4-bit quantiser of its own, which test_int4.py follows."""
    # Only `cpu` rounds activations, which could tip a random choice.
    router = routers.make_decisive if platform == "cpu" else routers.make_random
    source = checkpoints.write(tmp_path / "source", variant, router)
    as_loaded = quantised.as_loaded if quantization == "int8" else int4.as_loaded
    twin = as_loaded(source, tmp_path / "twin", platform == "cpu")
    check(load(source, platform=platform, quantization=quantization, **SMALL), twin, tolerance(platform))


@FULL
def test_modelslim_w8a8_with_sparse_attention(load, tmp_path):
    source = checkpoints.write(tmp_path / "source", "glm-5.2", routers.make_random)
    pair = quantised.modelslim(source, tmp_path, "W8A8_DYNAMIC")
    check(load(pair.quantised, platform="reference", **SMALL), pair.dequantised, EXACT)


@FULL
@pytest.mark.parametrize(
    ("variant", "platform", "sizes"),
    [
        ("glm-5.2", "cpu", layout(tp=2, ep=True)),
        ("deepseek-v3.2", "reference", layout(dp=2, ep=True)),
        ("kimi-k2.5", "cpu", layout(tp=2)),
    ],
)
def test_ranks_agree_with_transformers_while_they_draft(load, tmp_path, variant, platform, sizes):
    source = checkpoints.write(tmp_path / "source", variant, routers.make_random)
    folder = tmp_path / "model"
    _, drafts = heads.add_head(source, folder, "eagle" if "kimi" in variant else "mtp")
    keys = {"speculative_config": drafts | FIXED_DEPTH, **SMALL, **sizes}
    with closing(load(folder, platform=platform, **keys)) as llm:
        check(llm, source, EXACT)
    assert llm.stats.drafted_tokens > 0


@FULL
@pytest.mark.parametrize("variant", ["kimi-k2.5", "glm-5.2"])
def test_a_head_from_train_mtp_drafts(tiny, load, tmp_path, variant):
    config = EngineConfig(model=tiny(variant), platform="cpu", max_model_len=64)
    Training(config, tmp_path, 2, 64, Material(), lambda *_: None).run()
    llm = load(variant, speculative_config={"method": "mtp", "model": tmp_path, **FIXED_DEPTH}, **SMALL)
    assert llm.generate(PROMPTS, GREEDY) == load(variant, **SMALL).generate(PROMPTS, GREEDY)
    assert llm.stats.drafted_tokens > 0


def test_kimi_has_no_head_of_its_own(tiny, load):
    assert Architecture(tiny("kimi-k2")).spec.mtp is None
    with pytest.raises(ConfigError, match="has no MTP head; make one"):
        load("kimi-k2", speculative_config={"method": "mtp"})


@pytest.mark.parametrize(
    ("variant", "epsilon"),
    [("glm4-moe-lite", 0.1), ("glm-5", 0.1), ("kimi-k2", 1e-6), ("deepseek-v3.2", 1e-6)],
)
def test_only_glm_uses_the_configs_epsilon_inside_attention(tiny, variant, epsilon):
    assert Architecture(tiny(variant), {"rms_norm_eps": 0.1}).spec.layers[0].mixer.epsilon == epsilon


def test_dense_layers_may_come_after_experts(load, tmp_path):
    folder = checkpoints.write(
        tmp_path / "model", "glm4-moe-lite", mlp_layer_types=["sparse", "dense", "sparse"]
    )
    check(load(folder, **SMALL), folder, EXACT)
    contradicting = shutil.copytree(folder, tmp_path / "contradicting")
    edit_json(contradicting / "config.json", lambda config: config.update(first_k_dense_replace=2))
    with pytest.raises(ConfigError, match="'first_k_dense_replace' is 2, but 'mlp_layer_types'"):
        Architecture(contradicting)
