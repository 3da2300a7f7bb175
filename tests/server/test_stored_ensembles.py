"""A `chat` ensemble that an earlier release wrote, beside the one that `init` writes now."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests.server.harness import COMMAND, PATIENCE, Server, write_repository
from tests.support.checkpoints import write_sentencepiece_tokenizer

RELEASED_MODELS = Path(__file__).with_name("released_models")
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"


@pytest.mark.full
@pytest.mark.parametrize(
    ("is_stored", "settings", "extra_tokens"),
    # A stored ensemble adds BOS. As text, `</s>` takes four tokens.
    [(True, {}, 1), (False, {}, 3), (False, {"special_tokens_in_messages": True}, 0)],
)
def test_each_repository_reads_messages_in_its_way_and_keeps_its_sampling_defaults(
    tiny, tmp_path, is_stored, settings, extra_tokens
):
    model = shutil.copytree(tiny(), tmp_path / "model")
    write_sentencepiece_tokenizer(model)
    (model / "generation_config.json").write_text(json.dumps({"top_k": 1, "max_new_tokens": 1}))
    keys = {"model": str(model), "platform": "cpu", "max_num_seqs": 2, "chat_template": TEMPLATE, **settings}
    (tmp_path / "model.json").write_text(json.dumps(keys))
    subprocess.run([COMMAND, "init", tmp_path / "models", tmp_path / "model.json"], check=True)
    if is_stored:
        shutil.copytree(RELEASED_MODELS, tmp_path / "models", dirs_exist_ok=True)

    content = "the fox</s>"
    plain_ids = AutoTokenizer.from_pretrained(model).encode(content, add_special_tokens=False)
    request = {"messages": json.dumps([{"role": "user", "content": content}]), "ignore_eos": True}
    if is_stored:
        # It is dropped, so `max_logprobs` does not limit it.
        request["prompt_logprobs"] = 99
    with Server("--model-repository", tmp_path / "models") as server:
        server.wait_until_ready()
        answers = [server.generate(request | {"seed": seed}, "chat")[1] for seed in (1, 2)]
    assert answers[0]["num_input_tokens"] == len(plain_ids) + extra_tokens
    assert answers[0]["num_output_tokens"] > 1
    assert answers[0]["text_output"] != answers[1]["text_output"]


@pytest.mark.full
def test_a_bad_chat_setting_fails_the_start(tiny, tmp_path):
    write_repository(tmp_path, llm={"model": tiny(), "platform": "cpu", "chat_template": "{% if"})
    with Server("--model-repository", tmp_path) as server:
        assert server.process.wait(PATIENCE) != 0
        assert "'chat_template' is not valid Jinja" in server.output
