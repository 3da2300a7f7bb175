"""The choice of a strategy, MC2's capacity, and the profile's routing."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from npu_runtime import ConfigError, EngineConfig, SamplingParams
from npu_runtime.checkpoint.architecture import Architecture
from npu_runtime.moe.dispatch import Strategy, choose_strategy, mc2_capacity, plan_dispatch
from npu_runtime.platforms.operands import Routing
from npu_runtime.platforms.pytorch.operators import TorchOperators
from npu_runtime.platforms.registry import create_traits
from npu_runtime.platforms.traits import ModelShape
from npu_runtime.runner.graph_plan import plan_graph_shapes
from npu_runtime.runner.limits import Limits, resolve_limits
from npu_runtime.step import GREEDY
from tests.support import checkpoints, routers
from tests.support.ranks import layout, write_settings


def traits_of(platform, experts=256, hidden_size=7168, **keys):
    model = ModelShape(torch.float16, 61, hidden_size, 16, 2, 128, 1000, Routing(experts, top_k=8))
    return create_traits(EngineConfig(model="m", platform=platform, **keys), model)


@pytest.mark.parametrize(
    ("platform", "ep_size", "keys", "within", "beyond"),
    [
        ("ascend_a3", 1, {}, "all-gather", "all-gather"),
        ("ascend_a3", 2, {}, "MC2", "all-to-all"),
        ("ascend_a3", 32, {"hidden_size": 512}, "all-gather", "all-to-all"),
        ("ascend_a3", 32, {"additional_config": {"enable_mc2": "false"}}, "all-gather", "all-to-all"),
        ("ascend_a3", 32, {"fallback_operators": "experts"}, "all-gather", "all-to-all"),
        ("ascend_a2", 8, {"experts": 64}, "all-gather", "all-gather"),
        ("ascend_a2", 16, {}, "MC2", "all-gather"),
        ("ascend_a2", 16, {"experts": 512}, "all-gather", "all-gather"),
        ("ascend_310p", 16, {}, "all-gather", "all-gather"),
        ("cuda", 4, {}, "all-gather", "all-gather"),
        ("cuda", 8, {}, "all-gather", "all-to-all"),
    ],
)
def test_the_strategy_by_chip(platform, ep_size, keys, within, beyond):
    rules = traits_of(platform, **keys).dispatch
    assert [choose_strategy(rules, ep_size, tokens, 64).value for tokens in (1, 64, 65)] == [
        within,
        within,
        beyond,
    ]


@pytest.mark.parametrize(
    ("sequences", "query_len", "capacity"), [(16, 3, 48), (5, 3, 16), (1, 1, 4), (4096, 2, 2048)]
)
def test_capacity(sequences, query_len, capacity):
    assert mc2_capacity(sequences, query_len, tp_size=4, tokens_per_rank=512) == capacity


@given(
    platform=st.sampled_from(["ascend_a2", "ascend_a3", "ascend_310p", "cuda", "cpu"]),
    tp=st.sampled_from([1, 2, 4, 8]),
    dp=st.sampled_from([2, 4, 16]),
    sequences=st.integers(1, 4096),
    query_len=st.integers(1, 8),
    requested=st.lists(st.integers(1, 5000), max_size=1),
)
def test_no_graph_exceeds_the_capacity(platform, tp, dp, sequences, query_len, requested):
    traits = traits_of(
        platform, compilation_config={"cudagraph_capture_sizes": requested}, **layout(tp, dp, True)
    )
    dispatch = plan_dispatch(traits.config, traits.dispatch, sequences, query_len)
    assert dispatch.capacity % tp == 0
    assert dispatch.capacity < sequences * query_len + tp
    if dispatch.uses_mc2:
        assert dispatch.capacity // tp <= (256 if platform == "ascend_a2" else 512)
    limits = Limits(
        100, sequences, 1 << 20, 0, 128, 1000, max_depth=query_len - 1, max_verified_tokens=1 << 20
    )
    shapes = plan_graph_shapes(traits, limits, dispatch)
    assert len(shapes) <= traits.max_graphs
    # A chip with room for one graph gives it to plain decoding.
    query_len = 1 if traits.max_graphs == 1 else query_len
    sizes = [shape.size for shape in shapes if shape.depth == query_len - 1]
    assert 0 < sizes[-1] * query_len <= dispatch.capacity
    assert dispatch.strategy(sizes[-1] * query_len) is not Strategy.ALL_TO_ALL
    assert platform != "ascend_310p" or len(sizes) <= 2


def test_only_the_profile_run_balances_the_routing(load, tmp_path, monkeypatch):
    counts, experts = [], TorchOperators.experts

    def counting(ops, x, weights, ids, held):
        counts.append(ids.flatten().bincount(minlength=held.total).tolist())
        return experts(ops, x, weights, ids, held)

    monkeypatch.setattr(TorchOperators, "experts", counting)
    folder = checkpoints.write(tmp_path, "granite-moe", routers.make_skewed)
    llm = load(folder, platform="reference", max_num_batched_tokens=64, enforce_eager=True)
    # Both layers in the largest step, and then in the prefill of two tokens.
    assert counts == [[16] * 8] * 2 + [[1] * 4 + [0] * 4] * 2
    llm.generate([list(range(64))], SamplingParams(max_tokens=1))
    # The last layer finishes only the row that is sampled.
    assert counts[4:] == [[64, 64, *[0] * 6], [1, 1, *[0] * 6]]


@pytest.mark.parametrize(
    ("variant", "keys", "cause"),
    [
        ("llama", layout(tp=3), "'tensor_parallel_size' cannot be 3.* choose from 1, 2, 6"),
        ("qwen3.5", layout(tp=6), "choose from 1, 2$"),
        ("llama", layout(dp=2, ep=True), "needs a model with experts"),
        ("granite-moe", layout(dp=3, ep=True), "cannot share 8 experts equally among 3"),
        ("llama", {"device_ids": [0], **layout(tp=2)}, "has 1 devices, but this engine uses 2"),
        ("llama", {"nnodes": 2, **layout(dp=3)}, r"'nnodes' \(2\) must divide"),
        ("llama", {"nnodes": 2, **layout(dp=2)}, "needs 'master_addr'"),
        ("llama", {"nnodes": 2, "master_addr": "localhost", **layout(dp=2)}, "which stands for 127.0.0.1"),
        ("llama", layout(tp=1024, dp=2), "the most is 1024"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(load, variant, keys, cause):
    with pytest.raises(ConfigError, match=cause):
        load(variant, **keys)


@pytest.mark.parametrize("method", ["ngram", "mtp"])
def test_speculation_leaves_greedy_decoding_its_own_graphs(tmp_path, method):
    write_settings(tmp_path / "config.json", model_type="qwen3", num_hidden_layers=64)
    config = EngineConfig(
        model="m", platform="ascend_a2", speculative_config={"method": method}, **layout(tp=4)
    )
    architecture = Architecture(tmp_path)
    traits = create_traits(config, architecture.shape(config))
    limits = resolve_limits(config, architecture.spec, traits)
    shapes = plan_graph_shapes(
        traits, limits, plan_dispatch(config, traits.dispatch, 256, 1 + limits.max_depth)
    )
    greedy = [shape for shape in shapes if shape.options == GREEDY]
    assert len(shapes) <= traits.max_graphs
    assert [shape.size for shape in greedy if shape.depth == 0] == traits.default_graph_sizes(256)
    assert {shape.depth for shape in greedy} >= {0, limits.max_depth}
