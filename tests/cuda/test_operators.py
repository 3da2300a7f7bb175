"""Each kernel against the reference, in the checks that also run when a model loads."""

from dataclasses import replace

import pytest
import torch

from npu_runtime.platforms.operands import ClampedSwiglu, Routing
from npu_runtime.platforms.traits import LatentShape, ModelShape, PoolingShape, RecurrentShape, TowerShape
from npu_runtime.runner.operator_checks import TOLERANCES, check_operator
from npu_runtime.runner.operator_sizes import ExpertsSize, Format, Int4Format, LinearSize, OperatorSizes

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
ODD = ModelShape(torch.float32, layers=1, hidden_size=72, heads=6, kv_heads=2, head_size=40, vocab_size=331)
RECURRENT = RecurrentShape(taps=4, key_heads=1, key_size=20, value_heads=2, value_size=7)
ROUTING = Routing(experts=12, top_k=3)
WEIGHT_FORMATS = [
    Format.DYNAMIC_INT8,
    Format.MXFP4,
    Int4Format(64, has_zero_points=True),
    Int4Format(32, has_zero_points=False, is_reordered=True),
    Int4Format(None, has_zero_points=True),
]


@pytest.fixture
def check(start):
    def check(name, model, **keys):
        sizes = replace(OperatorSizes.typical(model), **keys)
        outcome = check_operator(name, start(model), sizes)
        # The kernels do not round inputs to int8, so quantised weights get no wider tolerance.
        rounds_keys = Format.FLOAT not in sizes.caches
        assert outcome.error <= (outcome.tolerance if rounds_keys else TOLERANCES[model.dtype])

    return check


def check_name(operator, weight_format):
    prefixes = {Format.FLOAT: "", Format.DYNAMIC_INT8: "int8_"}
    return prefixes.get(weight_format, "int4_") + operator


@DTYPES
@pytest.mark.parametrize("name", ["rms_norm", "add_rms_norm", "swiglu", "gate", "top_k_top_p", "sample"])
def test_operators_of_single_rows(check, name, dtype):
    check(name, replace(ODD, dtype=dtype), mlp_widths=[101, 1100])


@pytest.mark.parametrize("rotary_size", [None, 12])
def test_rotary(check, rotary_size):
    check("rotary", replace(ODD, rotary_size=rotary_size, dtype=torch.float16))


@pytest.mark.parametrize("cache", [Format.FLOAT, Format.DYNAMIC_INT8, Format.STATIC_INT8], ids=str)
@pytest.mark.parametrize("name", ["write_kv", "paged_attention"])
def test_each_kind_of_cache(check, name, cache):
    check(name, replace(ODD, dtype=torch.float16), caches=(cache,), depth=3)


@DTYPES
def test_attention_with_sinks_and_a_window(check, dtype):
    check("paged_attention", replace(ODD, dtype=dtype, sinks=True), has_sliding_window=True, depth=3)


@DTYPES
@pytest.mark.parametrize("cache", [Format.FLOAT, Format.DYNAMIC_INT8], ids=str)
def test_latent_attention(check, dtype, cache):
    model = replace(ODD, dtype=dtype, kv_heads=1, head_size=41, latent=LatentShape(12, 19, 21))
    check("latent_attention", model, caches=(cache,), depth=2)


@DTYPES
@pytest.mark.parametrize(
    "keys", [{}, {"pooling": PoolingShape(True, True), "kv_heads": 6}, {"tower": TowerShape(2, 72)}], ids=str
)
def test_attention_within_texts(check, dtype, keys):
    check("packed_attention", replace(ODD, dtype=dtype, **keys))


@DTYPES
@pytest.mark.parametrize("name", ["causal_conv1d", "gated_delta_rule"])
def test_recurrence(check, name, dtype):
    check(name, replace(ODD, dtype=dtype, recurrent=RECURRENT), depth=3)


@pytest.mark.parametrize(
    "routing",
    [
        ROUTING,
        Routing(experts=128, top_k=8, normalise=False),
        Routing(experts=30, top_k=3, sigmoid=True, groups=5, top_groups=2, scale=2.5),
    ],
    ids=str,
)
def test_routing(check, routing):
    check("route", replace(ODD, routing=routing))


@DTYPES
@pytest.mark.parametrize("held", [12, 4])
def test_experts_with_biases_and_a_clamp(check, dtype, held):
    model = replace(ODD, dtype=dtype, routing=ROUTING, expert_biases=True, expert_clamp=ClampedSwiglu(1.7, 7))
    check("experts", model, experts=[ExpertsSize(held, 37, Format.FLOAT)])


@DTYPES
@pytest.mark.parametrize("weight_format", WEIGHT_FORMATS, ids=str)
def test_quantised_weights(check, dtype, weight_format):
    model = replace(ODD, dtype=dtype, hidden_size=96, routing=Routing(experts=4, top_k=2))
    linears = [LinearSize(75, 320, weight_format, bias=True), LinearSize(9, 70, weight_format)]
    check(check_name("linear", weight_format), model, linears=linears)
    check(check_name("experts", weight_format), model, experts=[ExpertsSize(3, 64, weight_format)])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="too slow for the interpreter")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("paged_attention", {"heads": 28, "kv_heads": 4, "head_size": 128}),
        ("paged_attention", {"heads": 16, "kv_heads": 2, "head_size": 256}),
        ("paged_attention", {"heads": 64, "kv_heads": 8, "head_size": 64, "sinks": True}),
        (
            "latent_attention",
            {"heads": 128, "kv_heads": 1, "head_size": 512, "latent": LatentShape(64, 128, 128)},
        ),
        ("causal_conv1d", {"recurrent": RecurrentShape(4, 16, 128, 48, 128)}),
        ("gated_delta_rule", {"recurrent": RecurrentShape(4, 16, 128, 48, 128)}),
        ("route", {"routing": Routing(256, 8, sigmoid=True, groups=8, top_groups=4)}),
        ("add_rms_norm", {"hidden_size": 16384}),
        ("sample", {"vocab_size": 248320}),
    ],
    ids=str,
)
def test_the_sizes_of_released_models(check, name, keys, dtype):
    check(name, replace(ODD, dtype=dtype, **keys), depth=3)
