"""Speculation on each emulated chip."""

from functools import partial

import pytest
import torch

from npu_runtime import ConfigError
from tests.ascend.conftest import MODELS
from tests.ascend.test_engine import OLDER_NNAL
from tests.ascend.test_torchair import torchair
from tests.emulator import scenarios
from tests.support import block_heads, checkpoints, drafts, heads, int8_cache
from tests.support.draft_logits import check_beside_lookup

FULL = pytest.mark.full


@pytest.mark.parametrize(
    ("chip", "model", "method", "lacks", "keys"),
    [
        ("a2", "qwen3.5", "mtp", (), {}),
        pytest.param("310p", "qwen3.5-moe", "mtp", (), {}, marks=FULL),
        pytest.param("a3", "deepseek-v3", "mtp", (), {"dtype": "float16"}, marks=FULL),
        pytest.param("a2", "llama-128", "eagle", (), {"enforce_eager": True}, marks=FULL),
        pytest.param("a2", "llama-128", "suffix", (), {}, marks=FULL),
        ("310p", "qwen3-64", "ngram", OLDER_NNAL, {}),
        pytest.param(
            "a3",
            "deepseek-v3",
            "mtp",
            (),
            {"dtype": "float16", **torchair(graph_batch_sizes=[5])},
            marks=FULL,
        ),
    ],
)
def test_mixed_drafts_leave_the_output_right(
    emulate, load_emulated, checkpoint, tmp_path, monkeypatch, chip, model, method, lacks, keys
):
    npu, folder, settings = emulate(chip, lacks=lacks), checkpoint(model), {"method": method}
    if method in ("mtp", "eagle"):
        folder = tmp_path / "model"
        _, settings = heads.add_head(checkpoint(model), folder, method)
    llm = scenarios.check_speculation(
        lambda **own: load_emulated(folder, **own), folder, settings, monkeypatch, **keys
    )
    if "enforce_eager" not in keys and settings["method"] == "mtp":
        greedy = scenarios.count_steps(llm, npu.emulated, temperature=0)[1]
        assert (llm.stats.depth, greedy["launches"], greedy["synchronisations"]) == (3, 3, 1)
        assert scenarios.count_steps(llm, npu.emulated, **scenarios.ALL_OPTIONS)[1]["synchronisations"] == 1


@pytest.mark.parametrize(
    ("chip", "model", "method"),
    [
        ("a2", "llama-128", "eagle"),
        pytest.param("a3", "qwen3.5", "mtp", marks=FULL),
        pytest.param("310p", "qwen3.5", "mtp", marks=FULL),
    ],
)
def test_replayed_drafts_are_right_at_every_position(
    emulate, load_emulated, checkpoint, tmp_path, monkeypatch, chip, model, method
):
    """Each pass of the head needs lengths of its own."""
    emulate(chip)
    head, settings = heads.add_head(checkpoint(model), tmp_path / "model", method)
    scenarios.check_draft_logits(
        lambda **own: load_emulated(tmp_path / "model", **own), head, settings, monkeypatch
    )


@FULL
@pytest.mark.parametrize("chip", ["a2", "a3", "310p"])
@pytest.mark.parametrize("method", scenarios.METHODS)
def test_every_proposer(emulate, load_emulated, checkpoint, tmp_path, monkeypatch, chip, method):
    emulate(chip)
    source = checkpoint("qwen3.5" if method == "mtp" else "llama-128")
    if method == "eagle3":
        source = checkpoints.write(
            tmp_path / "source", "llama", **MODELS["llama-128"][1], num_hidden_layers=5
        )
    scenarios.check_proposer(partial(load_emulated, dtype="float16"), source, method, tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("chip", "model", "method", "lacks", "keys"),
    [
        ("a2", "llama-128", "eagle", (), {}),
        pytest.param("a2", "qwen3.5", "mtp", (), {"dtype": "bfloat16"}, marks=FULL),
        pytest.param("a2", "llama-128", "eagle", (), {"kv_cache_dtype": "int8"}, marks=FULL),
        pytest.param("a3", "deepseek-v3", "mtp", (), {}, marks=FULL),
        pytest.param("a3", "deepseek-v3", "mtp", (), torchair(graph_batch_sizes=[5]), marks=FULL),
        pytest.param("310p", "qwen3.5-moe", "mtp", (), {}, marks=FULL),
        pytest.param("310p", "qwen3-64", "eagle", OLDER_NNAL, {}, marks=FULL),
    ],
)
def test_a_head_beside_a_lookup(
    emulate, load_emulated, checkpoint, tmp_path, monkeypatch, chip, model, method, lacks, keys
):
    npu = emulate(chip, lacks=lacks)
    folder = tmp_path / "model"
    head, settings = heads.add_head(checkpoint(model), folder, method)
    llm = scenarios.check_auto(partial(load_emulated, folder), folder, head, settings, monkeypatch, **keys)
    drafts.choose_depths_at_random(llm, monkeypatch, [3])
    decode = scenarios.count_steps(llm, npu.emulated, temperature=0)[1]
    assert (llm.stats.depth, decode["synchronisations"]) == (3, 1)
    assert decode["launches"] <= 4


@pytest.mark.parametrize(
    ("chip", "model", "method", "lacks", "keys"),
    [
        ("a2", "llama-128", "dflash", (), {}),
        pytest.param("310p", "qwen3-64", "dspark", (), {}, marks=FULL),
        ("a3", "qwen3-64", "draft_model", (), {}),
        pytest.param("a2", "qwen3.5", "dspark", (), {}, marks=FULL),
        pytest.param("a3", "deepseek-v3", "dflash", (), {}, marks=FULL),
        pytest.param("310p", "qwen3-64", "dflash", (), {}, marks=FULL),
        pytest.param("310p", "qwen3-64", "dflash", OLDER_NNAL, {}, marks=FULL),
        pytest.param("310p", "qwen3.5", "draft_model", (), {}, marks=FULL),
        *(
            pytest.param("a2", "llama-128", method, (), keys, marks=FULL)
            for method in block_heads.METHODS
            for keys in ({"kv_cache_dtype": "int8"}, torchair(graph_batch_sizes=[5]))
        ),
    ],
)
def test_drafters_of_many_layers(
    emulate, load_emulated, checkpoint, tmp_path, monkeypatch, chip, model, method, lacks, keys
):
    npu = emulate(chip, lacks=lacks)
    load = partial(load_emulated, model)
    # Both the model's cache and the drafter's are rounded.
    share = 2 * int8_cache.TOLERANCE if "kv_cache_dtype" in keys else None
    decode = scenarios.check_drafter(
        load, checkpoint(model), npu.emulated, method, tmp_path, monkeypatch, share, **keys
    )
    assert "additional_config" in keys or decode["launches"] <= 4


@FULL
@pytest.mark.parametrize(("chip", "method"), [("a2", "dspark"), ("310p", "dflash"), ("a3", "draft_model")])
def test_such_a_drafter_beside_a_lookup(
    emulate, load_emulated, checkpoint, tmp_path, monkeypatch, chip, method
):
    emulate(chip)
    folder = checkpoint("llama-128")
    head, settings = block_heads.write_drafter(folder, tmp_path, method)
    head.round_to(torch.float16)
    keys = {"dtype": "float16", "compilation_config": {"cudagraph_capture_sizes": [6]}}
    completions, expected = check_beside_lookup(load_emulated, head, settings, monkeypatch, **keys)
    assert [each.token_ids for each in completions] == [each.token_ids for each in expected]


def test_the_fused_delta_rule_limits_the_depth(emulate, load_emulated):
    emulate("a2")
    with pytest.raises(ConfigError, match=r"largest valid value .* is 7"):
        load_emulated("qwen3.5", speculative_config={"method": "ngram", "num_speculative_tokens": 8})
