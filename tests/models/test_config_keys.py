"""A key of config.json that changes the arithmetic is honoured or refused."""

import json
import os
from dataclasses import replace
from importlib import metadata
from itertools import count
from pathlib import Path

import pytest
import torch

from npu_runtime import ConfigError
from npu_runtime.checkpoint.architecture import Architecture
from npu_runtime.checkpoint.model_types import MODEL_TYPES
from npu_runtime.moe.spec import MoeSpec

# No family has one of these values by default.
OF_EVERY_MODEL = {
    "partial_rotary_factor": 0.75,
    "rotary_dim": 24,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
    "clip_qkv": 8.0,
    "query_pre_attn_scalar": 144,
    "attention_multiplier": 0.3,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.2,
    "logits_scaling": 8.0,
    "logit_scale": 0.5,
    "swiglu_limit": 3.0,
    "hidden_act": "gelu",
    "is_causal": False,
    "position_embedding_type": "nope",
    "attention_chunk_size": 100,
    "index_topk": 100,
    "llama_4_scaling": {"beta": 0.1, "original_max_position_embeddings": 100},
    "dual_chunk_attention_config": {"chunk_size": 100, "local_size": 10},
}
OF_EXPERTS = {
    "scoring_func": "sqrtsoftplus",
    "topk_method": "group_limited_greedy",
    "moe_layer_freq": 2,
    "decoder_sparse_step": 2,
    "mlp_only_layers": [5],
    "first_k_dense_replace": 5,
    "norm_topk_prob": False,
    "routed_scaling_factor": 1.5,
    "n_group": 2,
    "n_shared_experts": 3,
    "shared_intermediate_size": 96,
    "shared_expert_intermediate_size": 96,
}
AS_RELEASED = {"qwen3_moe": {"norm_topk_prob": True}, "glm4_moe": {"head_dim": 128}}
NESTED = ("idefics3", "kimi_k25", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe")
OWN_CODE = {"auto_map": {"AutoModel": "modeling.Model"}}


@pytest.fixture
def read(tmp_path):
    numbers = count()

    def read(model_type, overrides=None, **keys):
        folder = tmp_path / str(next(numbers))
        folder.mkdir()
        keys = AS_RELEASED.get(model_type, {}) | keys
        keys = {"text_config": keys} if model_type in NESTED else keys
        (folder / "config.json").write_text(json.dumps({"model_type": model_type, **keys}))
        return Architecture(folder, overrides).spec

    return read


@pytest.mark.parametrize(
    "model_type",
    [
        pytest.param(name, marks=() if name in ("llama", "deepseek_v3", "gpt_oss") else pytest.mark.full)
        for name in MODEL_TYPES
    ],
)
def test_no_key_that_own_code_may_read_leaves_the_model_as_it_was(read, model_type, caplog):
    usual = read(model_type)
    # A key that a later release of transformers adds to the class shows up here.
    assert not caplog.text
    ignored = []
    for key, value in (OF_EVERY_MODEL | (OF_EXPERTS if usual.find(MoeSpec) else {})).items():
        try:
            spec = read(model_type, **OWN_CODE, **{key: value})
        except ConfigError as refusal:
            is_answered = key in str(refusal) or str(value) in str(refusal)
        else:
            is_answered = replace(spec, rope={}) != replace(usual, rope={})
        if not is_answered:
            ignored.append(key)
    assert ignored == []


@pytest.mark.parametrize(
    ("model_type", "key", "wrong", "right"),
    [
        ("mistral", "partial_rotary_factor", 0.5, 1.0),
        ("llama", "is_causal", False, True),
        ("llama", "qkv_bias", True, False),
        ("llama", "use_qk_norm", True, False),
        ("qwen2", "mlp_bias", True, False),
        ("qwen3_moe", "shared_expert_intermediate_size", 512, 0),
        ("qwen3_5", "attn_output_gate", False, True),
        ("qwen3_5", "output_gate_type", "sigmoid", "silu"),
        ("deepseek_v3", "scoring_func", "softmax", "sigmoid"),
        ("deepseek_v3", "topk_method", "greedy", "noaux_tc"),
        ("kimi_k25", "moe_layer_freq", 2, 1),
        ("minimax_m2", "use_routing_bias", False, True),
        ("minimax_m2", "qk_norm_type", "per_head", "per_layer"),
    ],
)
def test_a_refusal_names_the_value_that_works(read, model_type, key, wrong, right):
    with pytest.raises(ConfigError, match=f"{key!r}: {wrong!r}, but .* only with {json.dumps(right)}"):
        read(model_type, **{key: wrong})
    assert read(model_type, {key: right}, **{key: wrong}).layers == read(model_type).layers


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("qwen2", {"attention_bias": False, "mlp_bias": False, "partial_rotary_factor": 1}),
        ("llama", {"sliding_window": 128, "use_sliding_window": False, "max_window_layers": 28}),
        ("llama", {"rope_interleaved": False, "is_llama_config": True, "attn_logit_softcapping": None}),
        ("llama", {"transformers.js_config": {"kv_cache_dtype": "float16"}, "trained_by": "someone"}),
        ("qwen3", {"norm_topk_prob": True, "num_experts": 0, "use_qk_norm": True}),
        ("qwen3_5", {"output_gate_type": "swish", "mlp_only_layers": [], "mamba_ssm_dtype": "float32"}),
    ],
)
def test_leftovers_that_change_nothing_are_accepted_quietly(read, model_type, keys, caplog):
    spec = read(model_type, **keys)
    usual = read(model_type)
    assert (spec.layers, spec.max_context) == (usual.layers, usual.max_context)
    assert not caplog.text


def test_a_key_of_long_contexts_ends_the_context_where_it_sets_in(read, caplog):
    # As in Qwen2.5-7B-Instruct-1M.
    chunks = {"chunk_size": 262144, "local_size": 8192, "original_max_position_embeddings": 262144}
    spec = read("qwen2", max_position_embeddings=1010000, dual_chunk_attention_config=chunks)
    assert spec.max_context == 262144
    assert "dual_chunk_attention_config" in caplog.text
    assert read("llama", sliding_window=512, **OWN_CODE).max_context == 512
    with pytest.raises(ConfigError, match="gives no length"):
        read("llama", sliding_window=-1, **OWN_CODE)


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        ("llama", "partial_rotary_factor", 0.5),
        ("llama", "sliding_window", 512),
        ("llama", "sliding_window", -1),
        ("qwen2", "position_embedding_type", "absolute"),
        ("qwen3", "final_logit_softcapping", 30.0),
        ("qwen3_moe", "routed_scaling_factor", 2.5),
    ],
)
def test_a_leftover_that_transformers_ignores_only_gives_a_warning(read, model_type, key, value, caplog):
    assert replace(read(model_type, **{key: value}), rope={}) == replace(read(model_type), rope={})
    assert f"{key!r}: {value!r} is taken for a leftover" in caplog.text


def test_a_draft_head_is_refused_only_for_a_key_that_changes_its_arithmetic(tmp_path, caplog):
    keys = {"model_type": "llama", "num_hidden_layers": 1, "layer_types": ["linear_attention"], **OWN_CODE}
    keys |= {"bias": True, "sliding_window": 128, "max_position_embeddings": 2048}
    (tmp_path / "config.json").write_text(json.dumps(keys))
    assert Architecture(tmp_path, is_draft_head=True).spec.max_context == 2048
    assert "'bias'" not in caplog.text
    (tmp_path / "config.json").write_text(json.dumps(keys | {"swiglu_limit": 7.0}))
    with pytest.raises(ConfigError, match="swiglu_limit"):
        Architecture(tmp_path, is_draft_head=True)


def test_a_kind_of_layer_that_the_family_lacks_is_refused(read):
    with pytest.raises(ConfigError, match="chunked_attention"):
        read("qwen3", num_hidden_layers=2, layer_types=["full_attention", "chunked_attention"])


def test_an_unknown_key_that_some_code_may_read_is_named(read, caplog):
    rope = {"rope_type": "linear", "factor": 2.0, "attn_factor": 0.9}
    read("llama", scale_depth=1.4, rope_scaling=rope, **OWN_CODE)
    assert "['attn_factor', 'scale_depth']" in caplog.text


def test_minimax_rotates_the_share_of_a_head_that_its_own_code_does(read):
    assert read("minimax_m2", rotary_dim=32).rotary_size == 32


@pytest.mark.parametrize(
    ("keys", "dtype"),
    [
        ({"model_type": "gpt_oss"}, torch.bfloat16),
        ({"model_type": "minimax_m2"}, torch.bfloat16),
        ({"model_type": "gpt_oss", "dtype": "float32"}, torch.float32),
        ({"model_type": "llama"}, torch.float32),
    ],
)
def test_a_config_without_a_dtype_gets_that_of_its_family(tmp_path, keys, dtype):
    (tmp_path / "config.json").write_text(json.dumps(keys))
    assert Architecture(tmp_path).dtype == dtype


def test_an_old_transformers_is_named_with_the_release_to_install(read, monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda name: "5.2.0")
    with pytest.raises(ConfigError, match=r"5\.2\.0 is too old .* 'transformers>=5\.20,<6'"):
        read("glm_moe_dsa", index_topk=77)


@pytest.mark.skipif("RELEASED_CONFIGS" not in os.environ, reason="RELEASED_CONFIGS names no folder")
def test_every_key_of_the_released_configs_is_known(tmp_path, caplog):
    texts = [path.read_text() for path in Path(os.environ["RELEASED_CONFIGS"]).glob("*.json")]
    served = [text for text in texts if json.loads(text).get("model_type") in MODEL_TYPES]
    assert served
    for text in served:
        (tmp_path / "config.json").write_text(text)
        Architecture(tmp_path)
    assert not caplog.text
