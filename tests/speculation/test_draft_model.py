"""A small model as the drafter."""

from functools import partial

import pytest

from npu_runtime import ConfigError, SamplingParams
from tests.support import checkpoints
from tests.support.block_heads import SmallModel
from tests.support.draft_logits import check_head

SLIDING = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}


@pytest.mark.parametrize("platform", ["cpu", pytest.param("reference", marks=pytest.mark.full)])
@pytest.mark.parametrize(
    ("variant", "small", "keys"),
    [
        ("llama", "qwen3", SLIDING),
        ("qwen3.5", "llama", {"tie_word_embeddings": True}),
        ("gpt-oss", "granite", {}),
    ],
)
def test_draft_logits(load, monkeypatch, tmp_path, variant, small, keys, platform):
    model = SmallModel(tmp_path, small, **keys)
    check_head(partial(load, variant), model, model.settings, monkeypatch, platform=platform)


def test_a_model_accepts_all_of_its_own_drafts(tiny, load):
    """No pass computes the last draft, so this shows that it reaches the drafter's cache."""
    settings = {"method": "draft_model", "model": tiny(), "adaptive_depth": False}
    llm = load(speculative_config=settings)
    llm.generate(
        checkpoints.random_prompts(9, 30), SamplingParams(temperature=0, max_tokens=21, ignore_eos=True)
    )
    assert llm.stats.accepted_tokens == llm.stats.drafted_tokens == 2 * 15


@pytest.mark.parametrize(
    ("variant", "cause"),
    [("qwen3.5", "recurrent layers"), ("deepseek-v3", "latent attention"), ("qwen3-moe", "experts")],
)
def test_layers_that_are_refused(tiny, load, variant, cause):
    with pytest.raises(ConfigError, match=f"is a model with {cause}"):
        load(speculative_config={"method": "auto", "model": tiny(variant)})


def test_another_vocabulary_is_refused(load, tmp_path):
    with pytest.raises(ConfigError, match="has 400 tokens, but the model has"):
        load(speculative_config=SmallModel(tmp_path, vocab_size=400).settings)


def test_a_model_is_no_block_head(tiny, load):
    with pytest.raises(ConfigError, match="needs the method 'draft_model'"):
        load(speculative_config={"method": "dflash", "model": tiny()})
