"""Each key and tensor that would change an EAGLE head's drafts is honoured or refused."""

from functools import partial

import pytest
import torch

from npu_runtime import ConfigError
from tests.support.draft_logits import check_head
from tests.support.published_heads import Eagle31
from tests.support.shaped_heads import edit_head, write_head

FULL = pytest.mark.full


@pytest.mark.parametrize("platform", ["cpu", pytest.param("reference", marks=FULL)])
@pytest.mark.parametrize(
    "keys",
    [
        {"fc_norm": True, "norm_output": True, "width": 40},
        {"norm_before_fc": True, "norm_before_residual": True, "window": 20, "rotary_share": 0.5},
        {"deepspec": True},
        {"use_aux_hidden_state": False},
    ],
    ids=str,
)
def test_draft_logits(five_layers, load, monkeypatch, tmp_path, keys, platform):
    head = Eagle31(five_layers, **keys)
    check_head(partial(load, five_layers), head, head.save(tmp_path), monkeypatch, platform=platform)


@pytest.mark.parametrize(
    ("method", "keys", "tensors", "cause"),
    [
        ("eagle3", {}, {"fc_norm.0.weight": 72}, "has the tensors .*fc_norm.0.weight"),
        ("eagle3", {}, {"layers.0.self_attn.q_proj.bias": 128}, "has the tensors .*q_proj.bias"),
        ("eagle3", {}, {"layers.0.self_attn.q_norm.weight": 32}, "has the tensors .*q_norm"),
        ("eagle3", {}, {"mask_hidden": 144}, "has the tensors .*mask_hidden"),
        ("eagle", {}, {"pre_lm_head_layernorm.weight": 72}, "has the tensors .*pre_lm_head_layernorm"),
        ("mtp", {}, {"more.weight": 72}, "has the tensors .*more"),
        ("eagle3", {"fc_norm": True}, {}, "has no tensor fc_norm.0.weight"),
        ("eagle3", {"eagle_config": {"norm_before_fc": True}}, {}, "has no tensor input_norm.weight"),
        ("eagle3", {"fc_norm": True, "norm_before_fc": True}, {}, "exclude each other"),
        ("eagle3", {"norm_output": "perhaps"}, {}, "'norm_output' cannot be"),
        ("eagle3", {"target_hidden_size": 80}, {}, "is for a model of width 80"),
        ("eagle3", {"use_qk_norm": True}, {}, "has 'use_qk_norm': True"),
        ("eagle", {"is_causal": False}, {}, "'is_causal'"),
        ("eagle3", {"architectures": ["PEagleDraftModel"]}, {}, "kind P-EAGLE"),
        ("eagle3", {"ptd_token_id": 0}, {}, "kind P-EAGLE"),
        ("auto", {"architectures": ["DFlash2DraftModel"]}, {}, "kind DFlash2"),
        ("auto", {"speculators_model_type": "xpress"}, {}, "kind XPress"),
        ("auto", {"dflash_config": {"projector_type": "domino"}}, {}, "kind Domino"),
    ],
)
def test_what_is_not_honoured_is_refused(load, tmp_path, method, keys, tensors, cause):
    settings = write_head(tmp_path, "eagle3" if method == "auto" else method)
    edit_head(settings, keys, {name: torch.ones(size) for name, size in tensors.items()})
    with pytest.raises(ConfigError, match=cause):
        load(speculative_config=settings | {"method": method})


def test_tensors_that_change_no_draft_are_accepted(load, tmp_path):
    idle = {
        "layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16),
        "layers.0.self_attn.k_scale": torch.ones(1),
        "layers.0.self_attn.o_proj.bias": torch.zeros(72),
        "verifier_norm.weight": torch.ones(72),
    }
    load(speculative_config=edit_head(write_head(tmp_path, "eagle3"), tensors=idle), enforce_eager=True)
