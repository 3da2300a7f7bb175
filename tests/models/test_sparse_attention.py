"""Sparse attention with random indexers, on contexts that are many times as long as their choice."""

import gc
import os
from functools import cache
from pathlib import Path

import pytest

from npu_runtime import ConfigError, EngineConfig, SamplingParams
from npu_runtime.checkpoint.architecture import Architecture
from npu_runtime.layers.sparse_attention import Choice
from tests.engine.test_invariance import ALONE, CONDITIONS, workload
from tests.support import checkpoints, int8_cache, oracle, routers
from tests.support.checkpoints import random_prompts

FULL = pytest.mark.full
EXACT = oracle.TOLERANCES["float32"]
GREEDY = SamplingParams(temperature=0, max_tokens=6, logprobs=20, ignore_eos=True)
SMALL = {
    "max_num_seqs": 3,
    "max_num_batched_tokens": 32,
    "max_model_len": 96,
    "compilation_config": {"cudagraph_capture_sizes": [3]},
}


@pytest.fixture(scope="module")
def with_random_indexers(tmp_path_factory):
    return cache(
        lambda variant, **keys: checkpoints.write(
            tmp_path_factory.mktemp(variant), variant, routers.make_random, **keys
        )
    )


def check(llm, folder, prompts):
    for prompt, completion in zip(prompts, llm.generate(prompts, GREEDY), strict=True):
        oracle.check_greedy_completion(folder, "float32", EXACT, prompt, completion)


@pytest.mark.parametrize(
    ("variant", "platform"),
    [
        ("glm-5.2", "cpu"),
        ("deepseek-v3.2", "reference"),
        pytest.param("deepseek-v3.2", "cpu", marks=FULL),
        pytest.param("glm-5.2", "reference", marks=FULL),
    ],
)
def test_graphs_pieces_and_prefix_hits_agree_with_transformers(with_random_indexers, load, variant, platform):
    folder = with_random_indexers(variant)
    pieces = {
        "compilation_config": {"cudagraph_capture_sizes": [3, 32], "cudagraph_mode": "FULL_AND_PIECEWISE"}
    }
    llm = load(folder, platform=platform, **SMALL | pieces)
    # The second prompt outgrows the choice while it decodes.
    single, short, long = random_prompts(1, 6, 70)
    check(llm, folder, [single, short, long])
    check(llm, folder, [long + short])
    assert min(llm.stats.replayed_steps, llm.stats.piecewise_steps, llm.stats.prefix_hit_tokens) > 0
    # Each piecewise graph would otherwise keep a whole step's positions.
    assert all(each.positions is None for each in gc.get_objects() if type(each) is Choice)


@FULL
def test_the_released_number_of_positions_agrees_with_transformers(with_random_indexers, load):
    keys = {"index_topk": 2048, "max_position_embeddings": 4096, "num_hidden_layers": 2}
    folder = with_random_indexers("glm-5", **keys)
    prompts = random_prompts(2200)
    settings = SMALL | {"max_model_len": 2304, "max_num_batched_tokens": 128}
    check(load(folder, **settings), folder, prompts)
    with pytest.raises(oracle.MismatchError):
        check(load(folder, hf_overrides={"index_topk": 4096}, **settings), folder, prompts)


@pytest.mark.parametrize(
    "overrides",
    [
        {"index_topk": 96},
        pytest.param({"index_topk": 10}, marks=FULL),
        pytest.param({"indexer_rope_interleave": False}, marks=FULL),
        pytest.param({"indexer_types": ["full", "shared", "shared", "full", "shared", "shared"]}, marks=FULL),
    ],
    ids=["dense", "one more position", "other pairs", "another layer's choice"],
)
def test_another_choice_would_be_noticed(with_random_indexers, load, overrides):
    folder = with_random_indexers("glm-5.2")
    with pytest.raises(oracle.MismatchError):
        check(load(folder, hf_overrides=overrides, enforce_eager=True, **SMALL), folder, random_prompts(70))


@pytest.mark.parametrize(("max_model_len", "has_keys"), [(9, []), (10, [0, 1, 3])])
def test_only_indexers_that_can_leave_a_position_out_keep_keys(
    with_random_indexers, load, max_model_len, has_keys
):
    folder = with_random_indexers("glm-5.2")
    keys = {"max_model_len": max_model_len, "enforce_eager": True}
    llm = load(folder, **keys)
    caches = llm._engine.runner.caches.layers
    assert [layer for layer, each in enumerate(caches) if each.index_keys is not None] == has_keys
    assert bool(Architecture(folder).shape(EngineConfig(model=folder, **keys)).indexer) == bool(has_keys)
    check(llm, folder, random_prompts(5))


@pytest.fixture(scope="module")
def run(with_random_indexers, load):
    def run(settings):
        llm = load(with_random_indexers("glm-5.2"), dtype="bfloat16", max_model_len=336, **settings)
        return llm.generate(*workload()), llm.stats

    return run


@pytest.fixture(scope="module")
def alone(run):
    return run(ALONE)[0]


@FULL
@pytest.mark.parametrize("condition", ["padded graph batches", "small chunks", "preemption with prefix hits"])
def test_the_cpu_is_bit_exact(run, alone, condition):
    settings, counter = CONDITIONS[condition]
    completions, stats = run(settings)
    assert getattr(stats, counter) > 0
    assert completions == alone


@FULL
def test_an_int8_cache_agrees_with_transformers(tiny, load):
    llm = load("glm-5", platform="reference", kv_cache_dtype="int8", **SMALL)
    int8_cache.check_answers(llm, tiny("glm-5"), random_prompts(1, 70))


@pytest.mark.parametrize(
    ("overrides", "shared"),
    [
        ({"index_topk_pattern": "FSF"}, [1]),
        ({"index_topk_freq": 2}, [2]),
        ({"index_topk_freq": 3, "index_skip_topk_offset": 1}, [1, 2]),
    ],
)
def test_deepseek_shares_indexers_by_the_keys_of_vllm(tiny, overrides, shared):
    layers = Architecture(tiny("deepseek-v3.2"), overrides).spec.layers
    assert [index for index, layer in enumerate(layers) if layer.mixer.indexer.borrowed] == shared


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"indexer_types": ["shared", "full", "full"]}, "first layer cannot be 'shared'"),
        ({"indexer_types": ["full", "shared"]}, "'indexer_types' lists 2 layers"),
        ({"indexer_types": ["full", "half", "full"]}, "'indexer_types' cannot hold 'half'"),
        ({"index_topk": 0}, "'index_topk' to be at least 1"),
        ({"index_head_dim": 8}, "'index_head_dim' to be at least 12"),
        ({"indexer_rope_interleave": "false"}, "must be true or false"),
        ({"moe_router_dtype": "float8"}, "'moe_router_dtype' must be"),
    ],
)
def test_an_impossible_config_is_named(tiny, overrides, cause):
    with pytest.raises(ConfigError, match=cause):
        Architecture(tiny("glm-5"), overrides)


@pytest.mark.parametrize(
    ("name", "indexers", "rotates_pairs", "head_shares"),
    [
        ("deepseek-ai--DeepSeek-V3.2", 61, False, False),
        ("zai-org--GLM-5.1", 78, True, False),
        ("zai-org--GLM-5.2-FP8", 21, True, True),
    ],
)
def test_released_configs(tmp_path, name, indexers, rotates_pairs, head_shares):
    if "RELEASED_CONFIGS" not in os.environ:
        pytest.skip("RELEASED_CONFIGS does not name the folder of released configs")
    (tmp_path / "config.json").symlink_to(Path(os.environ["RELEASED_CONFIGS"], f"{name}.json").resolve())
    spec = Architecture(tmp_path).spec
    assert sum(not layer.mixer.indexer.borrowed for layer in spec.layers) == indexers
    of_head = spec.mtp.layer.mixer.indexer
    assert (of_head.interleaved_rope, of_head.borrowed, of_head.lent) == (rotates_pairs, False, head_shares)
