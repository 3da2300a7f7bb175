"""A second start takes what transformers made of a checkpoint from the disk, and gets the same model."""

import gc
import json
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name

import pytest
from transformers import AutoConfig, AutoTokenizer

from npu_runtime import ConfigError, SamplingParams
from npu_runtime.checkpoint import start_cache
from npu_runtime.checkpoint.architecture import Architecture
from npu_runtime.checkpoint.completed_config import complete_config
from npu_runtime.checkpoint.model_types import MODEL_TYPES, read_model_config
from npu_runtime.engine.tokenizer import Tokenizer
from npu_runtime.garbage import collector_paused
from tests.models.test_loading import edit_config
from tests.support.checkpoints import write_sentencepiece_tokenizer

TEXT = "<s>the  quick fox</s> 12345 cafe\u0301 狐\n\n<|im_end|>"
SLOW_IMPORTS = ["huggingface_hub", "sympy", "torch._dynamo", "transformers"]
START = """
import json, sys
from npu_runtime import LLM, SamplingParams
llm = LLM(sys.argv[1], platform="cpu")
(answer,) = llm.chat([{"role": "user", "content": "the fox"}], SamplingParams(temperature=0, max_tokens=4))
print(json.dumps([answer.token_ids, sorted(sys.modules)]))
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv(start_cache.FOLDER_VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def folder(tiny, tmp_path, cache):
    return shutil.copytree(tiny(), tmp_path / "model")


def edit_tokenizer_config(folder, **keys):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def check_config(model_type, keys):
    describe = resolve_name(f"npu_runtime.models.{MODEL_TYPES[model_type]}")
    class_name = "deepseek_v3" if model_type == "kimi_k2" else model_type
    outer = AutoConfig.for_model(class_name, **json.loads(json.dumps(keys)))
    theirs = outer.get_text_config()
    if model_type.startswith("qwen3_vl"):
        # Its text class lacks the key, or has a default that the whole model does not follow.
        theirs.tie_word_embeddings = keys.get("text_config", {}).get("tie_word_embeddings", False)
    theirs.tie_word_embeddings = theirs.tie_word_embeddings or outer.tie_word_embeddings
    ours = complete_config(model_type, keys).text_model
    assert describe(ours) == describe(theirs)
    assert ours.eos_token_id == getattr(theirs, "eos_token_id", None)


def check_tokenizer(folder):
    theirs = AutoTokenizer.from_pretrained(folder)
    Tokenizer(folder)
    ours = Tokenizer(folder)
    token_ids = theirs.encode(TEXT, add_special_tokens=False)
    assert ours.encode_as_written(TEXT) == token_ids
    assert ours.encode("the fox") == theirs.encode("the fox")
    assert ours.text_of(token_ids) == theirs.backend_tokenizer.decode(token_ids, skip_special_tokens=False)
    assert ours.spell(list(range(ours.size))) == theirs.convert_ids_to_tokens(range(len(theirs)))
    assert ours.added_tokens == {each.content: each.special for each in theirs.added_tokens_decoder.values()}
    assert ours.eos_token_id == theirs.eos_token_id
    assert ours.named_tokens == theirs.special_tokens_map
    assert ours.chat_templates.get("default") == theirs.chat_template


def test_a_second_start_gives_the_same_answer_without_the_slow_imports(folder, load):
    messages = [{"role": "user", "content": "the fox"}]
    (first,) = load(folder).chat(messages, SamplingParams(temperature=0, max_tokens=4))
    output = subprocess.check_output([sys.executable, "-c", START, folder], timeout=120)
    token_ids, modules = json.loads(output)
    assert token_ids == first.token_ids
    assert [name for name in SLOW_IMPORTS if name in modules] == []


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_missing_keys_get_the_defaults_of_transformers(model_type):
    # Without these, transformers' defaults give no model that could run, or not the released one.
    needed = {"glm4_moe": {"head_dim": 128}, "kimi_k25": {"text_config": {}, "tie_word_embeddings": False}}
    check_config(model_type, needed.get(model_type, {}))


@pytest.mark.skipif("RELEASED_CONFIGS" not in os.environ, reason="RELEASED_CONFIGS names no folder")
def test_released_configs_describe_the_same_models_as_in_transformers():
    paths = Path(os.environ["RELEASED_CONFIGS"]).glob("*.json")
    served = [path for path in paths if json.loads(path.read_text()).get("model_type") in MODEL_TYPES]
    assert served
    for path in served:
        check_config(*read_model_config(path))


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"split_special_tokens": True},
        {"eos_token": "<|im_end|>", "extra_special_tokens": {"image_token": "<image>"}},
    ],
    ids=str,
)
def test_a_stored_tokenizer_has_the_tokens_that_its_settings_add(folder, keys):
    edit_tokenizer_config(folder, **keys)
    check_tokenizer(folder)


def test_a_stored_sentencepiece_tokenizer_equals_that_of_transformers(tmp_path):
    write_sentencepiece_tokenizer(tmp_path)
    check_tokenizer(tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("name", ["smollm", "granite"])
def test_a_stored_released_tokenizer_equals_that_of_transformers(name, request):
    check_tokenizer(request.getfixturevalue(name))


def test_an_edited_file_is_read_again(folder):
    Architecture(folder)
    assert Tokenizer(folder).named_tokens["eos_token"] == "</s>"
    edit_config(folder, rms_norm_eps=0.5)
    assert Architecture(folder).spec.epsilon == 0.5
    edit_tokenizer_config(folder, eos_token="<s>")
    assert Tokenizer(folder).named_tokens["eos_token"] == "<s>"
    (folder / "chat_template.jinja").write_text("{{ 1 }}")
    assert Tokenizer(folder).chat_templates == {"default": "{{ 1 }}"}
    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(ConfigError, match=r"tokenizer\.json"):
        Tokenizer(folder)


def test_another_release_of_transformers_is_asked_again(cache, monkeypatch):
    monkeypatch.setattr(start_cache, "_software_digest", start_cache._software_digest.__wrapped__)
    assert start_cache.cached("kind", [], lambda: {"release": 1}) == {"release": 1}
    assert start_cache.cached("kind", [], lambda: {"release": 2}) == {"release": 1}
    monkeypatch.setattr(start_cache.metadata, "version", lambda name: "99.0")
    assert start_cache.cached("kind", [], lambda: {"release": 2}) == {"release": 2}


def test_a_damaged_entry_is_replaced(folder, cache):
    expected = Tokenizer(folder).encode(TEXT)
    (entry,) = cache.glob("tokenizers/*")
    whole = entry.read_bytes()
    for damaged in (whole[:100], b"{}", whole.replace(b"<s>", b"<t>")):
        entry.write_bytes(damaged)
        assert Tokenizer(folder).encode(TEXT) == expected
        assert entry.read_bytes() == whole


def test_a_cache_that_cannot_be_written_only_slows_the_start(folder, cache, caplog):
    cache.write_text("a file is in the way")
    with caplog.at_level(logging.INFO, "npu_runtime"):
        assert Tokenizer(folder).encode("the")
    assert start_cache.FOLDER_VARIABLE in caplog.text


def test_a_user_without_a_home_gets_no_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(start_cache.FOLDER_VARIABLE, "~no-such-user/cache")
    assert start_cache.cached("kind", [], lambda: {"key": 1}) == {"key": 1}
    assert list(tmp_path.iterdir()) == []


def test_the_cache_removes_its_oldest_entries_and_no_other_file(cache):
    (cache / "kind").mkdir(parents=True)
    (cache / "kind" / "mine.json").write_text("{}")
    for number in range(40):
        start_cache.cached("kind", [bytes([number])], dict)
    assert len(list(cache.glob("kind/*"))) == 32 + 1
    assert (cache / "kind" / "mine.json").exists()


def test_the_garbage_collector_is_left_as_it_was():
    with pytest.raises(ImportError), collector_paused():
        raise ImportError
    assert gc.isenabled()
    gc.disable()
    try:
        with collector_paused():
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()
