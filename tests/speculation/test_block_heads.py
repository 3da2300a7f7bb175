"""DFlash and DSpark heads draft what their own code would, or are refused."""

from functools import partial

import pytest
import torch

from npu_runtime import ConfigError, EngineConfig, SamplingParams
from npu_runtime.checkpoint.architecture import Architecture
from npu_runtime.diagnostics.outline import Outline
from tests.support import checkpoints
from tests.support.block_heads import BlockHead
from tests.support.draft_logits import check_head

FULL = pytest.mark.full


@pytest.mark.parametrize("platform", ["cpu", pytest.param("reference", marks=FULL)])
@pytest.mark.parametrize(
    ("keys", "depth"),
    [
        ({}, 5),
        ({"slides": True, "markov": "vanilla"}, 6),
        ({"causal": True}, 2),
        ({"use_swa": True, "swa_window_size": 9}, 3),
        ({"layout": "speculators", "slides": True, "width": 40}, 3),
        ({"layout": "speculators", "slides": True, "sliding_window_non_causal": True, "markov": "gated"}, 3),
        ({"layout": "speculators", "markov": "vanilla", "sample_from_anchor": False}, 1),
        ({"layout": "deepspec", "markov": "gated"}, 1),
        ({"layout": "deepspec", "slides": True, "is_causal": False}, 4),
    ],
    ids=str,
)
def test_draft_logits(five_layers, load, monkeypatch, caplog, tmp_path, keys, depth, platform):
    head = BlockHead(five_layers, **keys)
    check_head(partial(load, five_layers), head, head.save(tmp_path), monkeypatch, depth, platform=platform)
    assert str(tmp_path) not in caplog.text


@pytest.mark.parametrize("variant", ["qwen3.5", "gpt-oss", pytest.param("deepseek-v3", marks=FULL)])
def test_on_models_with_other_caches(tiny, load, monkeypatch, tmp_path, variant):
    head = BlockHead(tiny(variant), slides=True)
    check_head(partial(load, variant), head, head.save(tmp_path), monkeypatch)


def test_it_has_the_window_of_a_model_whose_layers_all_slide(load, monkeypatch, tmp_path):
    folder = checkpoints.write(tmp_path / "model", "mistral", sliding_window=24)
    head = BlockHead(folder)
    settings = head.save(tmp_path / "head")
    # The block's four rows are among the keys of that window.
    head.keys = {"use_swa": True, "swa_window_size": 24 - 4}
    check_head(partial(load, folder), head, settings, monkeypatch)


def test_it_borrows_an_embedding_without_the_models_factor(tiny, load, monkeypatch, tmp_path):
    head = BlockHead(tiny("granite"))
    assert head.target[0].config.embedding_multiplier != 1
    check_head(partial(load, "granite"), head, head.save(tmp_path), monkeypatch, share=1e-3)


def test_rounded_to_int8_beside_a_16_bit_model(five_layers, load, monkeypatch, tmp_path):
    """With a profile run too, in which the block is shorter than the deepest step."""
    head = BlockHead(five_layers, "deepspec", "gated")
    settings = head.save(tmp_path)
    check_head(partial(load, five_layers, dtype="float16"), head, settings, monkeypatch, share=0.1)
    params = SamplingParams(seed=1, logprobs=2, max_tokens=20, ignore_eos=True)
    llm = load(five_layers, dtype="float16", speculative_config=settings | {"method": "auto"})
    assert llm.generate([[5, 6]], params) == load(five_layers, dtype="float16").generate([[5, 6]], params)
    assert llm.stats.drafted_tokens > 0


def test_what_early_heads_leave_out_or_store_elsewhere(five_layers, load, monkeypatch, tmp_path):
    head = BlockHead(five_layers, "speculators", "vanilla", sample_from_anchor=False)
    del head.config["sample_from_anchor"], head.config["aux_hidden_state_layer_ids"]
    head.config["speculators_config"] = {"proposal_methods": [{"speculative_tokens": 5}]}
    # As z-lab spreads three taps over five layers: the outputs of 1, 1.5 and 2.
    head.taps = [2, 3, 3]
    stored = head.stored
    head.stored = {f"logit_head.{name}" if "_head.m" in name else name: stored[name] for name in stored}
    settings = head.save(tmp_path)
    head.stored = stored
    check_head(partial(load, five_layers), head, settings, monkeypatch)


@pytest.mark.parametrize(
    ("variant", "block_size", "settings", "depths"),
    [
        ("qwen3", 6, {}, (5, 5)),
        ("qwen3", 32, {}, (15, 15)),
        ("qwen3", 6, {"method": "auto"}, (5, 11)),
        ("qwen3", 16, {"method": "auto"}, (15, 15)),
        ("qwen3", 16, {"method": "auto", "num_speculative_tokens": 7}, (7, 7)),
        ("qwen3", 6, {"method": "auto", "num_speculative_tokens": 7}, (5, 7)),
        ("qwen3.5", 16, {}, (3, 3)),
    ],
)
def test_the_block_sets_the_depth(tiny, tmp_path, variant, block_size, settings, depths):
    head = BlockHead(tiny(variant))
    head.config["block_size"] = block_size
    config = EngineConfig(
        model=tiny(variant), platform="cpu", speculative_config=head.save(tmp_path) | settings
    )
    limits = Outline(config, Architecture(tiny(variant))).blueprint.limits
    assert (limits.head_depth, limits.max_depth) == depths


@pytest.mark.parametrize(
    ("keys", "own_keys", "settings", "cause"),
    [
        ({}, {"markov_rank": 8, "markov_head_type": "rnn"}, {}, "'markov_head_type' cannot be 'rnn'"),
        ({}, {"markov_rank": 8}, {}, "has no tensor markov_head.markov_w1"),
        ({}, {"attention_value_scale": 0.5}, {}, "'attention_value_scale'.* is not supported"),
        ({}, {"shift_label": True}, {}, "'shift_label'.* is not supported"),
        ({}, {"projector_type": "other"}, {}, "'projector_type' cannot be"),
        ({}, {"use_aux_hidden_state": False}, {}, "'use_aux_hidden_state': false"),
        ({}, {"use_swa": True}, {}, "neither 'swa_window_size'"),
        ({}, {"mask_token_id": None}, {}, "'mask_token_id' is required"),
        ({}, {"mask_token_id": 1000}, {}, "has the mask token 1000"),
        ({}, {"target_layer_ids": [0, 1, 4]}, {}, "but the model has 5"),
        ({"is_neox_style": False}, {}, {}, "'is_neox_style': false"),
        ({"model_type": "gemma4"}, {}, {}, "'model_type' cannot be 'gemma4'"),
        ({"final_logit_softcapping": 30}, {}, {}, "'final_logit_softcapping'"),
        ({"num_hidden_layers": 2}, {}, {}, "has the tensors .*layers.2"),
        ({"hidden_size": 64}, {}, {}, "is for a model of width 64"),
        ({"architectures": ["DFlash2DraftModel"]}, {}, {}, "kind DFlash2"),
        ({}, {}, {"num_speculative_tokens": 6}, "block holds 5 drafts"),
        ({}, {}, {"method": "eagle3"}, "needs the method 'dflash'"),
        ({}, {}, {"method": "draft_model"}, "needs the method 'dflash'"),
    ],
)
def test_what_is_not_honoured_is_refused(five_layers, load, tmp_path, keys, own_keys, settings, cause):
    head = BlockHead(five_layers)
    head.config |= keys
    head.config["dflash_config"] |= own_keys
    with pytest.raises(ConfigError, match=cause):
        load(five_layers, speculative_config=head.save(tmp_path) | settings)


def test_a_mask_embedding_of_its_own_is_refused(five_layers, load, tmp_path):
    settings = BlockHead(five_layers).save(tmp_path)
    torch.save(torch.ones(72), tmp_path / "mask_embedding.pt")
    with pytest.raises(ConfigError, match=r"mask_embedding\.pt"):
        load(five_layers, speculative_config=settings)
