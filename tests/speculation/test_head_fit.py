"""A draft head that does not fit is refused with the cause, before the model's weights are loaded."""

import pytest
import torch
from safetensors.torch import load_file

from npu_runtime import ConfigError, SamplingParams
from npu_runtime.runner import blueprint
from tests.support.checkpoints import VOCAB_SIZE
from tests.support.shaped_heads import DRAFT_VOCAB_SIZE, edit_head, write_eagle_with_layer_of, write_head

METHODS = ["mtp", "eagle", "eagle3"]
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
TAPS = "eagle_aux_hidden_state_layer_ids"


@pytest.fixture
def refuse(load, monkeypatch):
    monkeypatch.setattr(blueprint, "Decoder", lambda *_: pytest.fail("the model was loaded first"))

    def refuse(settings, cause, model="llama"):
        with pytest.raises(ConfigError, match=cause):
            load(model, speculative_config=settings)

    return refuse


@pytest.mark.parametrize("method", METHODS)
def test_a_head_may_have_other_attention_than_its_model(load, tmp_path, method):
    llm = load(speculative_config=write_head(tmp_path, method, heads=3, kv_heads=1, head_size=10))
    assert llm.generate([[5, 6]], GREEDY) == load().generate([[5, 6]], GREEDY)
    assert llm.stats.drafted_tokens


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ({"hidden_size": 64}, "is for a model of width 64"),
        ({"head_size": 31}, "draft head in .*RoPE (needs|requires) an even"),
        ({"kv_heads": 3}, "draft head in .*4 attention heads, not a multiple of its 3 KV heads"),
        ({"kv_heads": 8}, "draft head in .*4 attention heads, not a multiple of its 8 KV heads"),
        ({"inner_size": 0}, "has an MLP of size 0|'inner_size' cannot be 0"),
    ],
)
def test_sizes_that_cannot_work(refuse, tmp_path, method, sizes, cause):
    refuse(write_head(tmp_path, method, **sizes), cause)


@pytest.mark.parametrize("method", METHODS)
def test_another_vocabulary(refuse, tmp_path, method):
    refuse(edit_head(write_head(tmp_path, method), {"vocab_size": 400}), "with 400 tokens, but this one has")


@pytest.mark.parametrize("method", METHODS)
def test_every_tensor_is_checked_for_its_presence_and_shape(refuse, tmp_path, method):
    settings = write_head(tmp_path, method)
    for name, tensor in load_file(tmp_path / "model.safetensors").items():
        tensor = tensor.clone()
        refuse(edit_head(settings, tensors={name: tensor[..., 1:].contiguous()}), f"tensor {name} has shape")
        refuse(edit_head(settings, tensors={name: None}), f"has no tensor {name}")
        edit_head(settings, tensors={name: tensor})


@pytest.mark.parametrize(
    ("offset", "cause"),
    [(0.5, "not whole numbers"), (torch.nan, "not whole"), (-1, "outside"), (VOCAB_SIZE - 99, "outside")],
)
def test_a_map_to_tokens_that_do_not_exist(refuse, tmp_path, offset, cause):
    d2t = torch.full([DRAFT_VOCAB_SIZE], offset)
    refuse(edit_head(write_head(tmp_path, "eagle3"), tensors={"d2t": d2t}), f"d2t .*{cause}")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({TAPS: [0, 2]}, r"reads the layers \[0, 2\], but the model has 2"),
        ({TAPS: [0, 1, 1]}, "tensor fc.weight has shape"),
        ({"eagle_config": {TAPS: [0, 1]}}, r"reads the layers \[1, 2\]"),
        ({"eagle_config": {TAPS: ["0", "1"]}}, "must list layers"),
        ({"num_hidden_layers": 2}, "has 2 layers"),
    ],
)
def test_layers_that_do_not_exist(refuse, tmp_path, keys, cause):
    refuse(edit_head(write_head(tmp_path, "eagle3"), keys), cause)


def test_more_experts_than_the_metrics_count(refuse, tmp_path):
    settings = write_eagle_with_layer_of(tmp_path, "qwen3-moe", mlp_only_layers=[], num_experts=32)
    refuse(settings, "has 32 experts .* but the model has 12 experts .* 'disable_log_stats'", "qwen3-moe")


@pytest.mark.parametrize(
    ("model", "routing", "keys"),
    [
        ("llama", {}, {}),
        ("qwen3-moe", {"num_experts": 8, "num_experts_per_tok": 2, "norm_topk_prob": True}, {}),
        ("qwen3-moe", {"num_experts": 32}, {"disable_log_stats": True}),
    ],
)
def test_experts_of_its_own_kind_still_draft(load, tmp_path, model, routing, keys):
    settings = write_eagle_with_layer_of(tmp_path, "qwen3-moe", mlp_only_layers=[], **routing)
    llm = load(model, speculative_config=settings | {"adaptive_depth": False}, enforce_eager=True, **keys)
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    assert llm.generate([[5, 6]], params) == load(model, enforce_eager=True).generate([[5, 6]], params)
    assert llm.stats.drafted_tokens > 0


@pytest.mark.parametrize("model", ["llama", "qwen3.5"])
def test_a_checkpoint_without_a_built_in_head(refuse, model):
    refuse({"method": "mtp"}, "this checkpoint has no MTP head", model)


def test_eagle3_with_latent_attention(refuse, tmp_path):
    settings = edit_head(write_eagle_with_layer_of(tmp_path, "deepseek-v3"), {TAPS: [0, 1]})
    refuse(settings | {"method": "eagle3"}, "has latent attention")
