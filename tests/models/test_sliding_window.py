"""A model with sliding-window layers agrees with transformers far past its window."""

import json
import shutil
from contextlib import closing
from functools import cache

import pytest
import torch

from npu_runtime import ConfigError, EngineConfig, InvalidRequestError, SamplingParams
from npu_runtime.checkpoint.architecture import Architecture
from tests.emulator.scenarios import FIXED_DEPTH
from tests.server.harness import Server, text_of, write_repository
from tests.support import drafts, heads, sliding
from tests.support.checkpoints import CONTEXT, edit_tensors, random_prompts
from tests.support.sliding import WINDOW

FULL = pytest.mark.full
# Chunks that are longer than the window and end inside blocks.
SMALL = {
    "block_size": 16,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 40,
    "compilation_config": {"cudagraph_capture_sizes": [4]},
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return cache(lambda name: sliding.write(tmp_path_factory.mktemp(name), name))


def edit_config(folder, **keys):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def windows_of(folder, **keys):
    spec = Architecture(folder).spec.as_served(EngineConfig(model=folder, **keys))
    return [layer.window for layer in spec.layers], spec.max_context


@pytest.mark.parametrize(
    ("model", "platform"),
    [
        ("all-sliding", "cpu"),
        ("sliding-first", "cpu"),
        ("full-first", "reference"),
        ("moe", "cpu"),
        pytest.param("all-sliding", "reference", marks=FULL),
        pytest.param("sliding-first", "reference", marks=FULL),
        pytest.param("full-first", "cpu", marks=FULL),
    ],
)
def test_chunks_graphs_and_prefix_hits_agree_with_transformers(load, checkpoint, model, platform):
    folder = checkpoint(model)
    llm = load(folder, platform=platform, num_gpu_blocks_override=200, **SMALL)
    prompts = random_prompts(300, 1, WINDOW - 1, 70)
    sliding.check_answers(llm, folder, prompts, 40)
    assert llm.stats.replayed_steps > 0
    sliding.check_answers(llm, folder, [prompts[0] + prompts[2]], 5)
    assert llm.stats.prefix_hit_tokens == 288
    # A prompt that leaves the first in its middle needs blocks that the first has long passed.
    sliding.check_answers(llm, folder, [prompts[0][:150] + prompts[2]], 5)


@pytest.mark.parametrize("platform", ["cpu", pytest.param("reference", marks=FULL)])
def test_a_cache_much_smaller_than_the_sequence_serves_it(load, checkpoint, platform):
    folder = checkpoint("all-sliding")
    llm = load(folder, platform=platform, num_gpu_blocks_override=8, **SMALL)
    sliding.check_answers(llm, folder, random_prompts(CONTEXT - 100), 100)
    assert llm.stats.preemptions == 0


def test_without_a_length_the_context_shrinks_to_what_the_full_layers_can_keep(load, checkpoint):
    folder = checkpoint("full-first")
    llm = load(folder, num_gpu_blocks_override=20, **SMALL)
    longest = llm._engine.runner.limits.max_model_len
    # The setting counts blocks of all layers, and the full layer gets those that the sliding one leaves.
    assert 20 * 16 < longest < CONTEXT
    sliding.check_answers(llm, folder, random_prompts(longest - 30), 30)


@pytest.mark.parametrize(("model", "blocks"), [("all-sliding", 8), ("sliding-first", 7)])
def test_preemption_changes_no_bit(load, checkpoint, model, blocks):
    folder, prompts = checkpoint(model), random_prompts(3, 9, 14, 50)
    keys = {"max_model_len": 128, **SMALL}
    roomy = load(folder, enforce_eager=True, num_gpu_blocks_override=200, max_model_len=128)
    crowded = load(folder, num_gpu_blocks_override=blocks, **keys)
    assert sliding.check_answers(crowded, folder, prompts, 70) == roomy.generate(prompts, sliding.greedy(70))
    assert crowded.stats.preemptions > 0


@pytest.mark.parametrize(
    ("model", "method"),
    [
        ("sliding-first", "ngram"),
        ("all-sliding", "eagle"),
        pytest.param("all-sliding", "ngram", marks=FULL),
        pytest.param("full-first", "eagle", marks=FULL),
        pytest.param("sliding-first", "eagle", marks=FULL),
    ],
)
def test_drafts_change_no_bit(load, checkpoint, tmp_path, monkeypatch, model, method):
    folder, settings = checkpoint(model), {"method": method}
    if method == "eagle":
        folder = tmp_path / "model"
        _, settings = heads.add_head(checkpoint(model), folder, method)
    keys = {"num_gpu_blocks_override": 60, "max_model_len": 160, **SMALL}
    prompts = random_prompts(2, 19, 90)
    expected = sliding.check_answers(load(folder, **keys), folder, prompts, 60)
    drafts.let_scripts_overrule_heads(monkeypatch)
    llm = load(folder, speculative_config=settings | FIXED_DEPTH, **keys)
    drafts.script(llm, monkeypatch, prompts, expected, 0.7)
    assert llm.generate(prompts, sliding.greedy(60)) == expected
    assert 0 < llm.stats.accepted_by_position[2] < llm.stats.drafted_tokens / 3


def test_a_head_with_a_window_of_its_own_loads(load, tiny, tmp_path):
    folder = tmp_path / "model"
    _, settings = heads.add_head(tiny("qwen2"), folder, "eagle")
    window = {"use_sliding_window": True, "sliding_window": 8, "layer_types": ["sliding_attention"]}
    edit_config(settings["model"], model_type="qwen3", **window)
    norms = {f"layers.0.self_attn.{name}.weight": torch.ones(64) for name in ("q_norm", "k_norm")}
    edit_tensors(settings["model"], lambda tensors: tensors.update(norms))
    llm = load(folder, speculative_config=settings | FIXED_DEPTH, **SMALL)
    sliding.check_answers(llm, folder, random_prompts(50), 20)
    assert llm.stats.drafted_tokens > 0


@FULL
def test_two_ranks_agree_with_transformers(load, checkpoint):
    folder = checkpoint("sliding-first")
    keys = {"tensor_parallel_size": 2, "num_gpu_blocks_override": 9, "max_model_len": 200, **SMALL}
    with closing(load(folder, **keys)) as llm:
        sliding.check_answers(llm, folder, random_prompts(130, 3, 40, 9), 60)
        assert llm.stats.preemptions > 0


@FULL
def test_triton_serves_it_past_its_window(load, checkpoint, tmp_path):
    folder, text = checkpoint("sliding-first"), "the lazy dog jumps over those foxes " * 10
    params = {"temperature": 0, "max_tokens": 100, "ignore_eos": True}
    (expected,) = load(folder).generate(text, SamplingParams(**params))
    repository = write_repository(tmp_path, llm={"model": str(folder), "platform": "cpu", **SMALL})
    with Server("--model-repository", repository).wait_until_ready() as server, server.grpc() as stream:
        assert text_of(stream.ask(text, stream=True, sampling_parameters=params)) == expected.text


def test_the_setting_caps_the_context_at_the_window(load, checkpoint):
    folder = checkpoint("full-first")
    llm = load(folder, disable_sliding_window="true", **SMALL)
    sliding.check_answers(llm, folder, random_prompts(WINDOW - 5), 5)
    with pytest.raises(InvalidRequestError, match=f"'max_model_len' is {WINDOW}"):
        llm.generate(random_prompts(WINDOW))
    with pytest.raises(ConfigError, match=f"the largest valid value for this model and platform is {WINDOW}"):
        load(folder, disable_sliding_window=True, max_model_len=WINDOW + 1)


@pytest.mark.parametrize(
    ("model", "keys", "windows", "context"),
    [
        ("full-first", {"disable_sliding_window": None}, [0, WINDOW], CONTEXT),
        ("full-first", {"max_model_len": WINDOW + 1}, [0, WINDOW], CONTEXT),
        ("full-first", {"max_model_len": WINDOW}, [0, 0], CONTEXT),
        ("moe", {"disable_sliding_window": "false"}, [WINDOW] * 3, CONTEXT),
        ("moe", {"disable_sliding_window": True}, [0] * 3, WINDOW),
    ],
)
def test_a_layer_slides_only_if_the_context_can_outgrow_its_window(checkpoint, model, keys, windows, context):
    assert windows_of(checkpoint(model), **keys) == (windows, context)


def test_an_architecture_that_masks_no_window_ends_at_it(tiny, tmp_path):
    shutil.copy(tiny("llama") / "config.json", tmp_path)
    edit_config(tmp_path, sliding_window=32, layer_types=["sliding_attention"] * 2)
    assert windows_of(tmp_path) == ([0, 0], 32)


@pytest.mark.parametrize("keys", [{"use_sliding_window": False}, {"sliding_window": 0}])
def test_sliding_layers_without_a_window_are_refused(checkpoint, tmp_path, keys):
    shutil.copy(checkpoint("all-sliding") / "config.json", tmp_path)
    edit_config(tmp_path, **keys)
    with pytest.raises(ConfigError, match="needs a positive 'sliding_window'"):
        Architecture(tmp_path)
