"""The operators of single families: against the reference, and at the limits of their fused calls."""

from dataclasses import replace

import pytest
import torch

from npu_runtime import EngineConfig
from npu_runtime.platforms.operands import ClampedSwiglu, Routing
from npu_runtime.platforms.registry import create_traits
from npu_runtime.platforms.traits import IndexerShape, LatentShape
from npu_runtime.runner.operator_checks import check_operator
from npu_runtime.runner.operator_sizes import (
    TYPICAL_MODEL,
    ExpertsSize,
    Format,
    Int4Format,
    LinearSize,
    OperatorSizes,
    bits_of,
)

MODEL = replace(TYPICAL_MODEL, hidden_size=128, heads=4, kv_heads=2, recurrent=None)
SINKS = {"sinks": True, "head_size": 64}
LATENT = {"heads": 5, "kv_heads": 1, "head_size": 512, "latent": LatentShape(64, 192, 256)}
SPARSE = LATENT | {"indexer": IndexerShape(32, 128, 2048)}
BIASED = {"expert_biases": True, "expert_clamp": ClampedSwiglu(1.702, 7.0)}
W4A16 = Int4Format(32, has_zero_points=True)
W4A8 = Int4Format(None, has_zero_points=False, int8_inputs=True)


@pytest.fixture
def run(emulate):
    """Returns the vendor's calls and all other operators of a check that has passed."""

    def run(chip, dtype, check, shape, fallbacks=(), **sizes):
        model = replace(MODEL, **shape)
        npu = emulate(chip)
        platform = npu.start(EngineConfig(model="m", dtype=dtype, fallback_operators=fallbacks), model)
        outcome = check_operator(check, platform, replace(OperatorSizes.typical(model), **sizes))
        assert outcome.passed, outcome
        return set(outcome.vendor_calls), npu.emulated.calls

    return run


@pytest.mark.parametrize(
    ("chip", "dtype", "check", "shape", "call"),
    [
        (
            "a2",
            "bfloat16",
            "paged_attention",
            SINKS | {"head_size": 128},
            "npu_fused_infer_attention_score_v2",
        ),
        ("a3", "float16", "paged_attention", SINKS, "npu_fused_infer_attention_score_v2"),
        ("a2", "float16", "latent_attention", LATENT, "npu_fused_infer_attention_score"),
        ("a2", "bfloat16", "choose_positions", SPARSE, "npu_lightning_indexer"),
        ("a3", "float16", "sparse_attention", SPARSE, "npu_sparse_flash_attention"),
        ("a2", "float16", "rms_norm_across", {}, "npu_rms_norm"),
        ("310p", "float16", "rms_norm_across", {}, "npu_rms_norm"),
    ],
)
def test_they_agree_with_the_reference(run, chip, dtype, check, shape, call):
    assert call in run(chip, dtype, check, shape, depth=2, has_sliding_window=True)[0]


@pytest.mark.parametrize(
    ("chip", "dtype", "weight_format", "inner_size", "adds_apart"),
    [
        ("a2", "bfloat16", Format.FLOAT, 64, False),
        ("a3", "float16", Format.FLOAT, 64, False),
        ("a2", "bfloat16", Format.DYNAMIC_INT8, 64, False),
        ("a2", "bfloat16", Format.DYNAMIC_INT8, 48, True),
        ("a3", "float16", Format.DYNAMIC_INT8, 64, True),
        ("a2", "bfloat16", Format.WEIGHT_ONLY_INT8, 64, False),
        ("a3", "float16", Format.WEIGHT_ONLY_INT8, 48, False),
        ("a2", "bfloat16", W4A16, 35, False),
        ("a3", "float16", W4A8, 64, True),
        ("a3", "float16", Format.MXFP4, 64, False),
        ("310p", "float16", Format.FLOAT, 64, False),
        ("310p", "float16", Format.DYNAMIC_INT8, 64, True),
        ("310p", "float16", Format.MXFP4, 64, False),
    ],
)
def test_experts_take_biases_and_a_clamp(run, chip, dtype, weight_format, inner_size, adds_apart):
    check = {None: "experts", 8: "int8_experts", 4: "int4_experts"}[bits_of(weight_format)]
    calls, counts = run(chip, dtype, check, BIASED, experts=[ExpertsSize(8, inner_size, weight_format)])
    assert any("grouped_matmul" in call for call in calls)
    assert ("npu_clipped_swiglu" in calls) == (chip != "310p")
    assert ("index_select" in counts) == adds_apart


@pytest.mark.parametrize("avoided", ["npu_clipped_swiglu", "experts"])
def test_the_clamp_and_the_biases_have_fallbacks(run, avoided):
    assert "npu_clipped_swiglu" not in run("a2", "bfloat16", "experts", BIASED, [avoided])[0]


def test_attention_in_pytorch_gets_a_warning(run, caplog):
    run("a2", "bfloat16", "add", SINKS)
    assert "runs in PyTorch" not in caplog.text
    run("310p", "float16", "add", SINKS)
    assert "no fused call of ascend_310p takes this model's sinks" in caplog.text


def test_the_310p_sums_experts_of_any_width_that_it_can_route(run):
    calls, _ = run("310p", "float16", "experts", {"hidden_size": 96})
    assert {"npu_grouped_matmul", "npu_moe_token_unpermute"} & calls == {"npu_grouped_matmul"}


@pytest.mark.parametrize(("chip", "dtype"), [("a2", "bfloat16"), ("a3", "float16"), ("310p", "float16")])
def test_w8a16_never_quantises_its_inputs(run, chip, dtype):
    linears = [LinearSize(80, 96, Format.WEIGHT_ONLY_INT8, bias) for bias in (False, True)]
    calls, _ = run(chip, dtype, "int8_linear", {}, linears=linears)
    assert calls == {"npu_format_cast" if chip == "310p" else "npu_weight_quant_batchmatmul"}


@pytest.mark.parametrize(
    ("chip", "shape", "fallbacks"),
    [
        ("a2", SINKS | {"head_size": 96}, {"paged_attention"}),
        ("a2", SINKS | {"head_size": 128, "dtype": torch.float16}, {"paged_attention"}),
        ("310p", SINKS, {"paged_attention"}),
        ("a2", LATENT | {"latent": LatentShape(64, 192, 128)}, {"latent_attention"}),
        ("a2", SPARSE | {"latent": LatentShape(64, 192, 128)}, set()),
        ("a2", SPARSE | {"head_size": 256}, {"sparse_attention"}),
        ("a2", SPARSE | {"indexer": IndexerShape(65, 128, 2048)}, {"choose_positions"}),
        ("a2", SPARSE | {"indexer": IndexerShape(64, 64, 2048)}, {"choose_positions"}),
        ("a2", SPARSE | {"indexer": IndexerShape(64, 128, 2049)}, {"choose_positions"}),
        ("a2", SPARSE | {"indexer": IndexerShape(64, 128, 3072)}, set()),
    ],
)
def test_sizes_that_no_fused_call_takes_run_in_pytorch(chip, shape, fallbacks):
    config = EngineConfig(model="m", platform=f"ascend_{chip}")
    assert create_traits(config, replace(MODEL, **shape)).fallbacks == fallbacks


@pytest.mark.parametrize(
    ("routing", "hidden_size", "mc2_ranks"),
    [
        pytest.param(Routing(384, 8, sigmoid=True, scale=2.827), 7168, 16, id="Kimi-K2"),
        pytest.param(Routing(160, 8, sigmoid=True, scale=2.5), 5120, 16, id="GLM-4.7"),
        pytest.param(Routing(64, 4, sigmoid=True, scale=1.8), 2048, 16, id="GLM-4.7-Flash"),
        pytest.param(Routing(256, 8, sigmoid=True), 3072, 16, id="MiniMax-M2"),
        pytest.param(Routing(512, 10), 2048, 32, id="Qwen3-Next"),
        pytest.param(Routing(128, 4), 2880, 16, id="gpt-oss-120b"),
    ],
)
def test_released_routers_reach_the_fused_calls(run, routing, hidden_size, mc2_ranks):
    shape = {"routing": routing, "hidden_size": hidden_size, "float32_router": routing.sigmoid}
    (call,) = run("a2", "bfloat16", "route", shape)[0]
    assert call.startswith("npu_moe_gating_top_k")
    for chip, fewest in (("ascend_a2", mc2_ranks), ("ascend_a3", 2)):
        traits = create_traits(EngineConfig(model="m", platform=chip), replace(MODEL, **shape))
        assert (traits.fallbacks, min(traits.dispatch.mc2_sizes)) == (set(), fewest)
