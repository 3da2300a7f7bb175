"""Small random checkpoints of more families with grouped-query attention."""

from transformers import AutoModelForCausalLM, MinistralConfig

from tests.support.variant import Variant, build_text_model, rewrite_config


def _build_ministral(_, keys):
    return AutoModelForCausalLM.from_config(MinistralConfig(**keys))


def _save_as_mistral(model, folder):
    """Ministral-8B was released under Mistral's type, with `layer_types`."""
    model.save_pretrained(folder)
    released = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    rewrite_config(folder, lambda keys: keys | released)


def _save_minimax(model, folder):
    """With the keys that MiniMax's own code reads."""
    model.save_pretrained(folder)

    def as_released(keys):
        rope = keys.pop("rope_parameters")
        keys.pop("partial_rotary_factor", None)
        keys["rope_theta"] = rope["rope_theta"]
        keys["rotary_dim"] = int(keys["head_dim"] * rope["partial_rotary_factor"])
        keys.update(use_qk_norm=True, qk_norm_type="per_layer", scoring_func="sigmoid", use_routing_bias=True)
        keys.update(use_mtp=True, num_mtp_modules=3, shared_intermediate_size=0)
        return keys

    rewrite_config(folder, as_released)


def _build_gpt_oss(model_type, keys):
    model = build_text_model(model_type, keys)
    for name, parameter in model.named_parameters():
        # The experts' biases are matrices. A sink must be large to matter among hundreds of keys.
        if name.endswith("_proj_bias"):
            parameter.data.normal_(0, 0.3)
        if name.endswith("sinks"):
            parameter.data.uniform_(0, 5)
    return model


_MIXTRAL = {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 37}
_GRANITE = {
    "embedding_multiplier": 6.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.2,
    "logits_scaling": 3.0,
    "rms_norm_eps": 0.1,
    "attention_bias": True,
    "mlp_bias": True,
    "tie_word_embeddings": True,
}
_GLM = {
    "num_hidden_layers": 3,
    "head_dim": 32,
    "attention_bias": True,
    "use_qk_norm": True,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 37,
    "routed_scaling_factor": 2.5,
}
_MINIMAX = {
    **_MIXTRAL,
    "head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5e4, "partial_rotary_factor": 0.5},
}
_QWEN3_NEXT = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "mlp_only_layers": [2],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 27,
    "num_experts": 12,
    "num_experts_per_tok": 3,
    "norm_topk_prob": False,
    "moe_intermediate_size": 37,
    "shared_expert_intermediate_size": 43,
}
_GPT_OSS = {
    # MXFP4 needs whole groups of 32. Two or four ranks cannot share the five of an expert equally.
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 3,
    "head_dim": 64,
    "num_local_experts": 8,
    "num_experts_per_tok": 3,
    "sliding_window": 21,
    # So low that many outputs are clamped.
    "swiglu_limit": 1.5,
    "initializer_range": 0.1,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 15000.0,
        "factor": 8.0,
        "original_max_position_embeddings": 80,
        "truncate": False,
    },
}
_MINISTRAL = {"sliding_window": 21, "head_dim": 32, "layer_types": ["full_attention", "sliding_attention"]}

VARIANTS = {
    "mistral": Variant("mistral", {"sliding_window": 21, "head_dim": 32}),
    "ministral": Variant("mistral", _MINISTRAL, _build_ministral, _save_as_mistral),
    "mixtral": Variant("mixtral", _MIXTRAL),
    "granite": Variant("granite", _GRANITE),
    "glm4-moe": Variant("glm4_moe", _GLM),
    "minimax-m2": Variant("minimax_m2", _MINIMAX, save=_save_minimax),
    "qwen3-next": Variant("qwen3_next", _QWEN3_NEXT),
    "gpt-oss": Variant("gpt_oss", _GPT_OSS, _build_gpt_oss),
}
