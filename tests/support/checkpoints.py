"""Small random checkpoints, written by transformers, at sizes that fit no vector width."""

import random

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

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

VARIANTS = {
    "llama": ("llama", {}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6}),
    "llama3-rope": ("llama", {"rope_parameters": _LLAMA3, "head_dim": 32, "tie_word_embeddings": True}),
    "llama-linear-rope": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 5e3, "factor": 4.0}},
    ),
    "llama-yarn": ("llama", {"rope_parameters": {"rope_type": "yarn", **_SCALED, **_YARN_TUNED}}),
    "qwen2": ("qwen2", {"num_key_value_heads": 1, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 64}),
    "qwen3-yarn": ("qwen3", {"head_dim": 40, "rope_parameters": {"rope_type": "yarn", **_SCALED}}),
}
_SHARDED = {"qwen2", "llama-yarn"}


def write(folder, name, **overrides):
    model_type, keys = VARIANTS[name]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(model_type, **{**_COMMON, **keys, **overrides})
    )
    for parameter in model.parameters():
        # Norms start at one and biases at zero, which would hide a layer that ignores them.
        if parameter.ndim == 1:
            parameter.data += torch.randn_like(parameter) * 0.2
    model.save_pretrained(folder, max_shard_size="100KB" if name in _SHARDED else "1GB")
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
