"""A small tokenizer in the files that Kimi-K2 publishes, with the `tiktoken` package as its oracle."""

import base64
import json
import random

import tiktoken
import torch
from transformers import AutoConfig, AutoModelForCausalLM

# Spelt out as Kimi's code has it, and not taken from the engine.
PATTERN = (
    r"[\p{Han}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PARTS = [
    *(
        "the",
        "The",
        "THE",
        "aaa",
        "ab",
        "'s",
        "'LL",
        "é",
        "e\u0301",
        "ǅ",
        "北京",
        "々",
        "の",
        "한",
        "мир",
        "🦀",
    ),
    *("1", "2024", "٣", " ", "  ", "\n", "\r\n", "\t", "\u00a0", "\u3000", "。", "!", "{", '"'),
]
# By their distance from the last ordinary token, with whether they are special.
ADDED = {
    0: ("[BOS]", True),
    1: ("[EOS]", True),
    2: ("<|im_end|>", True),
    3: ("<|im_user|>", True),
    4: ("<|im_assistant|>", True),
    10: ("<|im_system|>", True),
    11: ("<|tool_calls_section_begin|>", False),
    12: ("<|tool_calls_section_end|>", False),
    13: ("<|tool_call_begin|>", False),
    14: ("<|tool_call_argument_begin|>", False),
    15: ("<|tool_call_end|>", False),
    17: ("<|im_middle|>", True),
    254: ("[UNK]", True),
    255: ("[PAD]", True),
}
TEMPLATE = (
    "{% for m in messages %}<|im_{{ m.role }}|>{{ m.role }}<|im_middle|>{{ m.content }}<|im_end|>{% endfor %}"
    "<|im_assistant|>assistant<|im_middle|>"
)


def write_kimi_tokenizer(folder, ordinary_tokens):
    """Returns the oracle. Its tokens are cut from a text at random, so many span two pieces of the split."""
    source = random.Random(0)
    text = "".join(source.choices(PARTS, k=5000)).encode()
    ranks = {bytes([byte]): byte for byte in range(256)}
    while len(ranks) < ordinary_tokens:
        start = source.randrange(len(text))
        ranks.setdefault(text[start : start + source.randint(2, 6)], len(ranks))
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items()]
    (folder / "tiktoken.model").write_text("".join(lines))
    added = {len(ranks) + place: {"content": name, "special": flag} for place, (name, flag) in ADDED.items()}
    settings = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": added,
        "additional_special_tokens": ["<|im_end|>", "<|im_user|>", "<|im_assistant|>"],
        **{f"{name}_token": f"[{name.upper()}]" for name in ("bos", "eos", "unk", "pad")},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('the code of the checkpoint was run')")
    special = {
        added[each]["content"] if each in added else f"<|reserved_token_{each}|>": each
        for each in range(len(ranks), len(ranks) + 256)
    }
    return tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special)


def write_model_for(oracle, folder):
    """The smallest model that has this vocabulary."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    eos_token_id = oracle.encode_single_token("[EOS]")
    config = AutoConfig.for_model("llama", vocab_size=oracle.n_vocab, eos_token_id=eos_token_id, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
