"""A tokenizer gives the ids of its own tokenizer.json, whichever class the other files name.

This file needs no model, so it runs under every release of transformers.
"""

import json

import pytest
import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers

from npu_runtime import ConfigError
from npu_runtime.engine.tokenizer import Tokenizer

CORPUS = ["In 2024 it's 12345 foxes, cafe\u0301 and 北京.\n\n  The   END of it\n"] * 4
TEXTS = [*CORPUS[:1], " 2024", "it<s>it </s> it <tag> it", "a <|endoftext|> <unk> b"]
CLASSES = ["Qwen2Tokenizer", "GPT2Tokenizer", "LlamaTokenizerFast", "PreTrainedTokenizerFast", None]


def byte_level():
    """Unlike Qwen's and GPT-2's classes, it takes digits in threes and does not normalise."""
    tokenizer = tokenizers.Tokenizer(models.BPE(ignore_merges=True))
    split = pre_tokenizers.Split(Regex(r"\p{N}{1,3}| ?[\p{L}\p{M}']+|\s+"), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, pre_tokenizers.ByteLevel.alphabet()


def like_llama_2():
    """Unlike Llama's class, it puts a space after each special token too."""
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse()])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer, sorted(set("".join(TEXTS)))


def write(folder, kind, model_type="llama", **settings):
    tokenizer, alphabet = kind()
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.add_tokens([AddedToken("<tag>", normalized=False)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return tokenizer


def check_ids(folder, own):
    tokenizer = Tokenizer(folder)
    assert tokenizer.size == own.get_vocab_size()
    for text in TEXTS:
        token_ids = own.encode(text).ids
        assert tokenizer.encode(text) == token_ids
        assert tokenizer.text_of(token_ids) == own.decode(token_ids, skip_special_tokens=False)
    return tokenizer


@pytest.mark.parametrize("kind", [byte_level, like_llama_2])
@pytest.mark.parametrize(
    ("model_type", "name"), [*(("llama", name) for name in CLASSES), ("qwen2", None), ("granite", None)]
)
def test_no_class_rebuilds_the_pipeline(tmp_path, kind, model_type, name):
    check_ids(tmp_path, write(tmp_path, kind, model_type, tokenizer_class=name))


@pytest.mark.parametrize("kind", [byte_level, like_llama_2])
@pytest.mark.parametrize("is_on", [True, False])
def test_no_switch_of_the_settings_edits_the_pipeline(tmp_path, kind, is_on):
    switches = dict.fromkeys(["add_bos_token", "add_eos_token", "add_prefix_space", "legacy"], is_on)
    check_ids(tmp_path, write(tmp_path, kind, bos_token="<s>", eos_token="</s>", **switches))


def test_the_settings_may_make_a_token_special_but_not_change_where_it_matches(tmp_path):
    tag_id = write(tmp_path, byte_level).token_to_id("<tag>")
    tag = {"content": "<tag>", "special": True, "lstrip": True, "rstrip": True}
    tokenizer = check_ids(tmp_path, write(tmp_path, byte_level, added_tokens_decoder={tag_id: tag}))
    assert tag_id in tokenizer.special_ids


def test_the_settings_may_add_a_token(tmp_path):
    size = write(tmp_path, byte_level).get_vocab_size()
    write(tmp_path, byte_level, added_tokens_decoder={size: {"content": "<new>", "special": True}})
    assert Tokenizer(tmp_path).encode("<new>") == [size]


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ({"tokenizer_class": "LlamaTokenizer"}, {"bos_token": "<s>", "eos_token": "</s>"}),
        ({"tokenizer_class": "LlamaTokenizer", "bos_token": None}, {"eos_token": "</s>"}),
    ],
)
def test_a_class_still_names_the_tokens_that_the_file_has(tmp_path, settings, names):
    write(tmp_path, like_llama_2, **settings)
    tokenizer = Tokenizer(tmp_path)
    assert (tokenizer.named_tokens, tokenizer.eos_token_id) == (names, 1)


@pytest.mark.parametrize("name", ["chat_template.jinja", "additional_chat_templates/tool_use.jinja"])
def test_the_bom_of_a_template_stays_out_of_the_prompt(tmp_path, name):
    write(tmp_path, byte_level)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{{ messages }}", "utf-8-sig")
    assert list(Tokenizer(tmp_path).chat_templates.values()) == ["{{ messages }}"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_in_another_encoding_is_named(tmp_path, encoding):
    write(tmp_path, byte_level)
    (tmp_path / "tokenizer_config.json").write_text("{}", encoding)
    with pytest.raises(ConfigError, match=r"tokenizer_config\.json must be saved as UTF-8 without a BOM"):
        Tokenizer(tmp_path)
