"""Small random checkpoints of the families that build on DeepSeek's latent attention."""

import torch
from safetensors.torch import load_file, save_file

from tests.support.variant import Variant, build_text_model, rewrite_config

_LAYERS = {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "num_key_value_heads": 6,
    "q_lora_rank": 44,
    "kv_lora_rank": 41,
    "qk_nope_head_dim": 19,
    "qk_rope_head_dim": 12,
    "v_head_dim": 21,
    "n_routed_experts": 16,
    "num_experts_per_tok": 3,
    "n_group": 1,
    "topk_group": 1,
    "moe_intermediate_size": 37,
    "routed_scaling_factor": 1.8,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_layer_freq": 1,
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 8.0,
    "original_max_position_embeddings": 80,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
_KIMI = {**_LAYERS, "num_nextn_predict_layers": 0, "rope_parameters": {**_YARN, "beta_fast": 1.0}}
_SPARSE = {**_LAYERS, "index_n_heads": 13, "index_head_dim": 23, "index_topk": 9}
_DEEPSEEK_V32 = {**_SPARSE, "n_group": 4, "topk_group": 2, "rope_parameters": _YARN}
_GLM_5 = {**_SPARSE, "rope_interleave": True, "indexer_rope_interleave": True}
# Layers 1 and 3 have an indexer that others share, and layer 0 has one to itself.
_GLM_52 = {
    **_GLM_5,
    "num_hidden_layers": 6,
    "indexer_types": ["full", "full", "shared", "full", "shared", "shared"],
    "index_share_for_mtp_iteration": True,
}


def _build_as_deepseek(model_type, keys):
    return build_text_model("deepseek_v3", keys)


def _save_kimi_k2(model, folder):
    """Its config.json names the checkpoint's own code, which is not there."""
    model.save_pretrained(folder)
    own_code = {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}
    rewrite_config(folder, lambda keys: keys | {"model_type": "kimi_k2", "auto_map": own_code})


def _save_kimi_k25(model, folder):
    """The whole text model lies under `language_model`, beside a vision tower."""
    _save_kimi_k2(model, folder)
    file = folder / "model.safetensors"
    tensors = {f"language_model.{name}": tensor.clone() for name, tensor in load_file(file).items()}
    save_file(tensors | {"vision_tower.encoder.final_layernorm.weight": torch.ones(8)}, file)
    outer = {
        "model_type": "kimi_k25",
        "auto_map": {"AutoConfig": "configuration_kimi_k25.KimiK25Config"},
        "tie_word_embeddings": False,
        "vision_config": {"vt_hidden_size": 8},
    }
    rewrite_config(folder, lambda keys: outer | {"text_config": keys})


VARIANTS = {
    "glm4-moe-lite": Variant("glm4_moe_lite", _LAYERS),
    "kimi-k2": Variant("kimi_k2", _KIMI, _build_as_deepseek, _save_kimi_k2),
    "kimi-k2.5": Variant("kimi_k25", _KIMI, _build_as_deepseek, _save_kimi_k25),
    "deepseek-v3.2": Variant("deepseek_v32", _DEEPSEEK_V32),
    "glm-5": Variant("glm_moe_dsa", _GLM_5),
    "glm-5.2": Variant("glm_moe_dsa", _GLM_52),
}
