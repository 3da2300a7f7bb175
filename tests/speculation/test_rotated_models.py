"""On a checkpoint that QuaRot has rotated, a head drafts as it does on the plain one."""

import copy
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

from npu_runtime import ConfigError, EngineConfig
from npu_runtime.checkpoint.architecture import Architecture
from npu_runtime.diagnostics.outline import Outline
from tests.speculation.test_built_in_head import NAMES_ITS_ROTATION, QUAROT, describe, store_ends
from tests.support import checkpoints, quantised
from tests.support.block_heads import BlockHead, SmallModel
from tests.support.draft_logits import check_head
from tests.support.published_heads import Eagle31


@pytest.fixture(scope="module")
def rotated(five_layers, tmp_path_factory):
    folder = shutil.copytree(five_layers, tmp_path_factory.mktemp("rotated") / "model")
    checkpoints.edit_tensors(folder, quantised.rotate_deepseek)
    describe(folder, NAMES_ITS_ROTATION)
    (folder / "optional").mkdir()
    rotation = quantised.random_rotation(72).contiguous()
    save_file({"global_rotation": rotation}, folder / "optional" / "q.safetensors")
    return folder


@pytest.mark.parametrize("keys", [{"fc_norm": True}, {"deepspec": True}], ids=str)
def test_eagle3(five_layers, rotated, load, monkeypatch, tmp_path, keys):
    head = Eagle31(five_layers, **keys)
    check_head(partial(load, rotated), head, head.save(tmp_path), monkeypatch)


@pytest.mark.parametrize("borrows_embedding", [False, True])
def test_a_block_head(five_layers, rotated, load, monkeypatch, tmp_path, borrows_embedding):
    head = BlockHead(five_layers, "deepspec", "vanilla")
    if borrows_embedding:
        del head.stored["embed_tokens.weight"]
    check_head(partial(load, rotated), head, head.save(tmp_path), monkeypatch)


def test_a_draft_model_needs_no_rotation(rotated, load, monkeypatch, tmp_path):
    folder = shutil.copytree(rotated, tmp_path / "model", ignore=shutil.ignore_patterns("optional"))
    model = SmallModel(tmp_path / "small")
    check_head(partial(load, folder), model, model.settings, monkeypatch)


def test_plan_counts_the_rotation(five_layers, rotated, tmp_path):
    settings = Eagle31(five_layers).save(tmp_path)
    plain, turned = (
        Outline(EngineConfig(model=each, platform="cpu", speculative_config=settings), Architecture(each))
        for each in (five_layers, rotated)
    )
    assert turned.weight_bytes - plain.weight_bytes == 72 * 72 * 4


def test_what_cannot_be_turned_back_is_refused(five_layers, rotated, load, tmp_path):
    settings = Eagle31(five_layers, use_aux_hidden_state=False).save(tmp_path / "head")
    with pytest.raises(ConfigError, match="reads the model's last state"):
        load(rotated, speculative_config=settings)
    with pytest.raises(ConfigError, match="borrows the model's logit head"):
        load(rotated, speculative_config=BlockHead(five_layers).save(tmp_path / "block"))
    without_file = shutil.copytree(rotated, tmp_path / "model", ignore=shutil.ignore_patterns("optional"))
    with pytest.raises(ConfigError, match=r"needs .*q\.safetensors"):
        load(without_file, speculative_config=settings)


def test_a_built_in_head_gets_the_gains_of_the_models_last_norm_back(
    speculating, load, monkeypatch, tmp_path
):
    """As ModelSlim stores GLM-5 (model/glm_5/model_adapter.py), and as vllm-ascend computes it."""
    source, head, settings = speculating("deepseek-v3", "mtp")
    folder = shutil.copytree(source, tmp_path / "model")
    head = copy.deepcopy(head)
    store_ends(folder, head)
    checkpoints.edit_tensors(folder, quantised.rotate_deepseek)
    describe(folder, QUAROT | {"is_rot_used": True})
    with pytest.raises(ConfigError, match=r"has no tensor rot\.weight"):
        load(folder, speculative_config=settings)
    assert load(folder, speculative_config={"method": "auto"}, enforce_eager=True)._engine.runner.head is None

    gains = head.target[0].model.norm.weight.data
    rotation = quantised.random_rotation(len(gains))
    checkpoints.edit_tensors(folder, lambda all_: all_.update({"rot.weight": rotation.T * gains @ rotation}))
    # Every pass gets the model's gains. Those of the head's own last norm reach only its logits.
    own_gains = head.mtp.layers[0].post_norm.weight.data
    head.mtp.shared_head.weight.data *= own_gains / gains
    own_gains.copy_(gains)
    assert not torch.allclose(gains, torch.ones_like(gains))
    head.tokens_of = lambda logits: logits.argmax(-1).tolist()
    check_head(partial(load, folder), head, settings, monkeypatch)
