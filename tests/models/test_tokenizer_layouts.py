"""Tokenizers and RoPE settings in the layouts that published checkpoints have."""

import json
import shutil

import pytest
import sentencepiece
import tokenizers

from npu_runtime import ConfigError
from npu_runtime.checkpoint.architecture import Architecture
from npu_runtime.engine.tokenizer import Tokenizer
from tests.support.checkpoints import write_sentencepiece_tokenizer

TEXT = "Hello big world\n"


@pytest.mark.parametrize("name", ["LlamaTokenizerFast", "LlamaTokenizer", "CodeLlamaTokenizer"])
def test_a_byte_level_tokenizer_may_name_the_class_of_llama(smollm, tmp_path, name):
    for file in ("tokenizer.json", "config.json"):
        shutil.copy(smollm / file, tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": name}))
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode(TEXT) == [19556, 2066, 905, 198]
    assert tokenizer.decode([19556, 2066, 905, 198], at_start=True) == TEXT


def test_a_sentencepiece_tokenizer_may_name_a_byte_level_class(tmp_path):
    write_sentencepiece_tokenizer(tmp_path)
    described = tmp_path / "tokenizer.json"
    keys = json.loads(described.read_text())
    pieces = [piece for piece, _ in keys["model"]["vocab"]]
    vocabulary = {piece: token_id for token_id, piece in enumerate(pieces)}
    keys["model"] = {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True}
    described.write_text(json.dumps(keys))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GPT2Tokenizer"}))
    assert Tokenizer(tmp_path).encode(TEXT) == tokenizers.Tokenizer.from_file(str(described)).encode(TEXT).ids


@pytest.mark.parametrize("described", [{"tokenizer_class": "LlamaTokenizer"}, None])
def test_the_only_vocabulary_may_be_a_sentencepiece_model(tiny, tmp_path, described):
    shutil.copy(tiny() / "config.json", tmp_path)
    if described:
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(described))
    with (tmp_path / "tokenizer.model").open("wb") as file:
        # With the options that Llama 2's was trained with.
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["Hello big world, the quick brown fox jumps over a lazy dog"]),
            model_writer=file,
            model_type="bpe",
            vocab_size=320,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    reference = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    tokenizer = Tokenizer(tmp_path)
    text = "Hello big wörld\n the fox"
    assert tokenizer.encode_as_written(text) == reference.encode(text)
    assert tokenizer.decode(reference.encode(text), at_start=True) == text


def test_a_damaged_sentencepiece_model_is_named(tiny, tmp_path):
    shutil.copy(tiny() / "config.json", tmp_path)
    (tmp_path / "tokenizer.model").write_bytes(b"\x00 not a model" * 100)
    with pytest.raises(ConfigError, match=r"tokenizer\.model is not a SentencePiece model"):
        Tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("place", "type_key"),
    [("flat", "type"), ("in text_config", "rope_type"), ("beside text_config", "rope_type")],
)
def test_yarn_added_as_model_cards_say_keeps_the_base(tiny, tmp_path, place, type_key):
    keys = json.loads((tiny("llama" if place == "flat" else "qwen3.5") / "config.json").read_text())
    text = keys.get("text_config", keys)
    text["rope_parameters"]["rope_theta"] = 1_000_000.0
    trained = dict(text["rope_parameters"])
    scaling = {"factor": 4.0, "original_max_position_embeddings": 640}
    (keys if place == "beside text_config" else text)["rope_scaling"] = {type_key: "yarn", **scaling}
    (tmp_path / "config.json").write_text(json.dumps(keys))
    spec = Architecture(tmp_path).spec
    expected = {key: trained[key] for key in ("rope_theta", "partial_rotary_factor") if key in trained}
    assert spec.rope.items() >= (expected | scaling | {"rope_type": "yarn"}).items()
    assert spec.max_context == 4 * 640
