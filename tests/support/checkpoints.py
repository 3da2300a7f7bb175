"""Small random checkpoints, written by transformers, at sizes that fit no vector width."""

import copy
import random

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

from tests.support import gqa_variants, latent_variants, routers
from tests.support.variant import Variant

VOCAB_SIZE = 331
CONTEXT = 640
BOS, EOS = 0, 1
_SPECIAL = ["<s>", "</s>"]
_TEXT = "the quick brown fox jumps over a lazy dog, and then the other foxes jump over those dogs"
_TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}[assistant]"

_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 72,
    "intermediate_size": 101,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.15,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
_SCALED = {"rope_theta": 10000.0, "factor": 8.0, "original_max_position_embeddings": CONTEXT // 8}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_SCALED}
_YARN_TUNED = {"beta_fast": 8.0, "beta_slow": 2.0, "mscale": 1.0, "mscale_all_dim": 0.5, "truncate": False}
_GRANITE = {
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "intermediate_size": 37,
    "embedding_multiplier": 6.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.2,
    "logits_scaling": 3.0,
    "rms_norm_eps": 0.1,
    "tie_word_embeddings": True,
}
_EXPERTS = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 37}
_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 27,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "num_position_embeddings": 4}
_DEEPSEEK = {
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
    "n_group": 4,
    "topk_group": 2,
    "moe_intermediate_size": 37,
    "rope_parameters": {"rope_type": "yarn", **_SCALED, "mscale": 1.0, "mscale_all_dim": 1.0},
}
_DEEPSEEK_PLAIN = {
    "q_lora_rank": None,
    "rope_interleave": False,
    "attention_bias": True,
    "norm_topk_prob": False,
    "n_shared_experts": 2,
    "rope_parameters": None,
}


def _build_with_vision(model_type, keys):
    tied = keys.get("tie_word_embeddings", False)
    config = AutoConfig.for_model(
        model_type, text_config=keys, vision_config=_VISION, tie_word_embeddings=tied
    )
    return AutoModelForImageTextToText.from_config(config)


def _save_with_stacked_experts(model, folder):
    model.save_pretrained(folder, save_original_format=False)


def _save_in_shards(model, folder):
    model.save_pretrained(folder, max_shard_size="100KB")


_NESTED = {"build": _build_with_vision, "save": _save_with_stacked_experts}

# Between them these use each shared layer, so the default suite runs them more widely than the others.
CORE_VARIANTS = {
    "llama": Variant("llama", {}),
    "llama-biased": Variant("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6}),
    "llama3-rope": Variant(
        "llama", {"rope_parameters": _LLAMA3, "head_dim": 32, "tie_word_embeddings": True}
    ),
    "llama-linear-rope": Variant(
        "llama",
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 5e3, "factor": 4.0}},
    ),
    "llama-yarn": Variant(
        "llama", {"rope_parameters": {"rope_type": "yarn", **_SCALED, **_YARN_TUNED}}, save=_save_in_shards
    ),
    "qwen2": Variant("qwen2", {"num_key_value_heads": 1, "tie_word_embeddings": True}, save=_save_in_shards),
    "qwen3": Variant("qwen3", {"head_dim": 64}),
    "qwen3-yarn": Variant("qwen3", {"head_dim": 40, "rope_parameters": {"rope_type": "yarn", **_SCALED}}),
    "granite-moe": Variant("granitemoe", _GRANITE),
    "qwen3-moe": Variant(
        "qwen3_moe",
        {**_EXPERTS, "head_dim": 32, "num_hidden_layers": 3, "mlp_only_layers": [1]},
        save=_save_in_shards,
    ),
    "qwen3.5": Variant("qwen3_5", {**_HYBRID, "tie_word_embeddings": True}, **_NESTED),
    "qwen3.5-moe": Variant(
        "qwen3_5_moe", {**_HYBRID, **_EXPERTS, "shared_expert_intermediate_size": 43}, **_NESTED
    ),
    "deepseek-v3": Variant("deepseek_v3", _DEEPSEEK),
    "deepseek-v3-plain": Variant("deepseek_v3", _DEEPSEEK | _DEEPSEEK_PLAIN),
}
VARIANTS = CORE_VARIANTS | gqa_variants.VARIANTS | latent_variants.VARIANTS
# For the operators that a dense model does not use.
VARIANT_WITH = {
    **dict.fromkeys(("gate", "add", "causal_conv1d", "gated_delta_rule", "route", "experts"), "qwen3.5-moe"),
    "latent_attention": "deepseek-v3",
    "rms_norm_across": "minimax-m2",
    **dict.fromkeys(("layer_norm", "choose_positions", "sparse_attention"), "glm-5.2"),
}


def write(folder, name, router=routers.make_decisive, **overrides):
    """In the layout of the released checkpoints."""
    variant = VARIANTS[name]
    torch.manual_seed(0)
    model = variant.build(variant.model_type, copy.deepcopy({**_COMMON, **variant.keys, **overrides}))
    for parameter_name, parameter in model.named_parameters():
        # Norms start at one and biases at zero, which would hide a layer that ignores them.
        if parameter.ndim == 1:
            parameter.data += torch.randn_like(parameter) * 0.2
        # Each head would forget within a token, which would hide a wrong state.
        if parameter_name.endswith("A_log"):
            parameter.data = torch.linspace(-5, 1, len(parameter))
    router(model)
    variant.save(model, folder)
    write_byte_level_tokenizer(folder)
    return folder


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


def write_byte_level_tokenizer(folder):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=_SPECIAL, initial_alphabet=alphabet)
    tokenizer.train_from_iterator([_TEXT], trainer)
    _save(tokenizer, folder)


def write_sentencepiece_tokenizer(folder):
    """Like Llama 2's: spaces are part of words, unknown text falls back to bytes, and BOS is added."""
    pieces = [*_SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += sorted({"▁", *_TEXT.replace(" ", ""), *(f"▁{word}" for word in _TEXT.split())})
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=EOS, byte_fallback=True))
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    _save(tokenizer, folder)


def _save(tokenizer, folder):
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
    wrapped.chat_template = _TEMPLATE
    wrapped.save_pretrained(folder)


def random_prompts(*lengths):
    source = random.Random(0)
    return [[source.randrange(2, VOCAB_SIZE) for _ in range(length)] for length in lengths]
