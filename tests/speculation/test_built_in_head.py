"""DeepSeek's MTP head stores its own embedding and logit head, which are not always copies of the model's."""

import copy
import json
import shutil

import pytest
import torch

from npu_runtime import ConfigError, EngineConfig
from npu_runtime.checkpoint.architecture import Architecture
from npu_runtime.speculation import mtp
from tests.speculation.test_drafts import logged_drafts
from tests.support import checkpoints, oracle, quantised

HEAD = "model.layers.3"
ENDS = {"embed_tokens": f"{HEAD}.embed_tokens.weight", "shared_head": f"{HEAD}.shared_head.head.weight"}
QUAROT = {"optional": {"quarot": {}}}
NAMES_ITS_ROTATION = {"optional": {"quarot": {"rotation_map": {"global_rotation": "optional/q.safetensors"}}}}


@pytest.fixture
def deepseek(speculating, tmp_path):
    """Copies of a checkpoint and of its head's oracle, which a test may change."""
    folder, head, _ = speculating("deepseek-v3", "mtp")
    return shutil.copytree(folder, tmp_path / "model"), copy.deepcopy(head)


def store_ends(folder, head):
    ends = {name: getattr(head.mtp, module).weight.data.clone() for module, name in ENDS.items()}
    checkpoints.edit_tensors(folder, lambda tensors: tensors.update(ends))


def describe(folder, keys):
    (folder / "quant_model_description.json").write_text(json.dumps(keys))


def check_drafts(load, monkeypatch, folder, head):
    entries = logged_drafts(load, monkeypatch, folder, {"method": "mtp"}, enforce_eager=True)
    assert len(entries) > 12
    for token_ids, drafted, logits in entries[::4]:
        expected = head.draft_logits(token_ids, drafted)
        assert (logits - expected).abs().max() <= oracle.TOLERANCES["float32"] * expected.abs().max()


@pytest.mark.parametrize("module", ENDS)
def test_a_head_drafts_with_its_own_matrix(deepseek, load, monkeypatch, module):
    folder, head = deepseek
    own = copy.deepcopy(getattr(head.mtp, module))
    # The first slice that is compared stays the same.
    monkeypatch.setattr(mtp, "_COMPARED_ROWS", 7)
    own.weight.data[7:] = own.weight.data[7:].flip(0)
    setattr(head.mtp, module, own)
    store_ends(folder, head)
    check_drafts(load, monkeypatch, folder, head)


def test_copies_of_the_models_matrices_take_no_memory(deepseek, load):
    folder, head = deepseek
    store_ends(folder, head)
    runner = load(folder, speculative_config={"method": "mtp"}, enforce_eager=True)._engine.runner
    assert runner.head._head.logits is runner.model.logits
    assert runner.head._head._embedding is runner.model.embedding


@pytest.mark.parametrize(
    "mark", [QUAROT, pytest.param({}, marks=pytest.mark.full)], ids=["marked", "unmarked"]
)
def test_a_head_that_quarot_rotated_with_the_model_drafts_as_the_plain_one_does(
    deepseek, load, monkeypatch, mark
):
    folder, head = deepseek
    store_ends(folder, head)
    checkpoints.edit_tensors(folder, quantised.rotate_deepseek)
    describe(folder, mark)
    # The final norms' gains are now in the logit heads, so the states that the head reads lack them.
    head_norm = head.mtp.layers[0].post_norm
    head.mtp.shared_head.weight.data *= head_norm.weight.data
    torch.nn.init.ones_(head_norm.weight)
    torch.nn.init.ones_(head.target[0].model.norm.weight)
    check_drafts(load, monkeypatch, folder, head)


@pytest.mark.parametrize(
    ("variant", "mark", "drafts"),
    [
        ("deepseek-v3", QUAROT, {"method": "eagle3", "model": "a/head"}),
        ("deepseek-v3", NAMES_ITS_ROTATION, {"method": "eagle", "model": "a/head"}),
        ("qwen3.5-moe", QUAROT, {"method": "mtp"}),
    ],
)
def test_other_heads_of_a_rotated_model_are_refused_unless_trained_on_it(
    tiny, tmp_path, variant, mark, drafts
):
    shutil.copy(tiny(variant) / "config.json", tmp_path)
    describe(tmp_path, mark)
    architecture = Architecture(tmp_path)
    architecture.shape(EngineConfig(model=tmp_path, speculative_config={"method": "mtp", "model": "a/head"}))
    with pytest.raises(ConfigError, match="rotated this checkpoint's hidden states"):
        architecture.shape(EngineConfig(model=tmp_path, speculative_config=drafts))
