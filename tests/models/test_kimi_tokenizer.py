"""Kimi's tiktoken.model gives the ids of the `tiktoken` package."""

import json
import random
import re

import pytest

from npu_runtime import ConfigError, SamplingParams
from npu_runtime.checkpoint import tokenizer_files
from npu_runtime.engine.tokenizer import Tokenizer
from tests.support.kimi_tokenizer import PARTS, write_kimi_tokenizer, write_model_for

SIZE = 3000


@pytest.fixture
def oracle(tmp_path):
    return write_kimi_tokenizer(tmp_path, SIZE)


def test_texts_have_the_ids_of_tiktoken_and_decode_to_themselves(tmp_path, oracle):
    tokenizer = Tokenizer(tmp_path)
    source = random.Random(0)
    parts = [*PARTS * 3, "[BOS]", "<|im_end|>", "<|tool_call_end|>", f"<|reserved_token_{SIZE + 5}|>", "[EO"]
    for _ in range(1000):
        text = "".join(source.choices(parts, k=source.randint(1, 30)))
        token_ids = oracle.encode(text, allowed_special="all")
        assert tokenizer.encode(text) == token_ids, text
        assert tokenizer.text_of(token_ids) == text
    assert (tokenizer.size, tokenizer.eos_token_id) == (SIZE + 256, SIZE + 1)
    assert tokenizer.decode([97, SIZE + 2, SIZE + 15], at_start=True) == "a<|tool_call_end|>"


def test_a_second_start_reads_the_start_cache_until_the_file_changes(tmp_path, oracle, monkeypatch):
    Tokenizer(tmp_path)
    with monkeypatch.context() as patch:
        patch.delattr(tokenizer_files, "load_tokenizer")
        assert Tokenizer(tmp_path).encode("The 北京") == oracle.encode("The 北京")
    path = tmp_path / "tiktoken.model"
    text = path.read_text().replace("YQ== 97", "YQ== 98").replace("Yg== 98", "Yg== 97")
    path.write_text(text, "utf-8-sig", newline="\r\n")
    assert Tokenizer(tmp_path).encode("a") == [98]


def test_the_engine_holds_a_chat_and_keeps_to_a_grammar(tmp_path, oracle, load):
    write_model_for(oracle, tmp_path)
    llm = load(tmp_path, max_model_len=128)
    messages = [{"role": "user", "content": "The [EOS]"}]
    assert llm.chat_prompt(messages).startswith("<|im_user|>user<|im_middle|>The [EOS]<|im_end|>")
    pattern = "北京[0-9]{4} (the|мир)"
    params = SamplingParams(seed=0, max_tokens=40, structured_outputs={"regex": pattern})
    (answer,) = llm.chat(messages, params)
    assert re.fullmatch(pattern, answer.text)
    assert oracle.decode(answer.token_ids).removesuffix("[EOS]") == answer.text


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("tiktoken.model", lambda text: text + "<html>", f"line {SIZE + 1} is not a token"),
        ("tiktoken.model", lambda text: text.replace("YQ== 97\n", ""), "lacks some ids"),
        (
            "tiktoken.model",
            lambda text: "".join(text.splitlines(True)[:1000]),
            "does not fit the 1000 tokens",
        ),
        ("tokenizer_config.json", lambda text: text.replace("_kimi", "_other"), "add a tokenizer.json"),
        ("tokenizer_config.json", lambda text: json.dumps({}), "does not name Kimi's"),
    ],
)
def test_files_that_would_give_other_ids_are_refused(tmp_path, oracle, name, edit, message):
    (tmp_path / name).write_text(edit((tmp_path / name).read_text()))
    with pytest.raises(ConfigError, match=message):
        Tokenizer(tmp_path)
