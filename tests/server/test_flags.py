"""`serve` with settings as flags, through the hub's client, two ranks, the ensembles and the gateway."""

import json
import shutil
from contextlib import closing

import pytest

from npu_runtime import LLM, SamplingParams
from tests.server.harness import Server
from tests.support.checkpoints import write_sentencepiece_tokenizer
from tests.support.mirror import MODEL, Mirror, point_client_at
from tests.support.quantised import edit_json

pytestmark = pytest.mark.full

GREEDY = {"temperature": 0, "max_tokens": 12}
MESSAGES = [{"role": "user", "content": "the quick fox"}]


def test_flags_reach_every_part_of_the_server(tiny, tmp_path, monkeypatch):
    folder = tmp_path / "my 设置"
    (folder / "words").mkdir(parents=True)
    write_sentencepiece_tokenizer(folder / "words")
    (folder / "chat.jinja").write_text("{% for m in messages %}over {{ m.content }}{% endfor %} and then")
    settings = {"model": MODEL, "tokenizer": "words", "chat_template": "chat.jinja", "max_model_len": 20}
    (folder / "model.json").write_text(json.dumps(settings))

    # The expected answers come from a folder that holds all that the settings ask for.
    whole = shutil.copytree(tiny(), tmp_path / "whole")
    shutil.copytree(folder / "words", whole, dirs_exist_ok=True)
    edit_json(whole / "config.json", lambda keys: keys.update(rms_norm_eps=0.5))
    with closing(LLM(whole, platform="cpu", enforce_eager=True)) as llm:
        (expected,) = llm.generate("over the quick fox and then", SamplingParams(**GREEDY))
        (without_bos,) = llm.generate(
            [llm._engine.tokenizer.encode("over the quick fox and then")[1:]], SamplingParams(**GREEDY)
        )

    flags = "--revision v1 --hf-overrides.rms_norm_eps 0.5 -tp 2 --max_model_len 0.1k --served-model-name a b"
    flags += " --platform cpu --enforce-eager --enable-auto-tool-choice --download-dir"
    with Mirror() as mirror:
        point_client_at(mirror.server_port, tmp_path / "hub", monkeypatch)
        mirror.tags["v1"] = mirror.publish(tiny())
        mirror.publish(tiny("qwen3"))
        arguments = [folder / "model.json", *flags.split(), tmp_path / "downloads"]
        with Server(*arguments, openai=True).wait_until_ready() as server:
            request = {"text_input": "over the quick fox and then", "parameters": GREEDY}
            assert server.generate(request)[1]["text_output"].endswith(expected.text)
            request = {"messages": json.dumps(MESSAGES), "sampling_parameters": json.dumps(GREEDY)}
            assert server.generate(request, "chat")[1]["text_output"].strip() == without_bos.text.strip()
            for name in ("a", "b", MODEL, "llm"):
                answer = server.openai().chat.completions.create(model=name, messages=MESSAGES, **GREEDY)
                assert answer.choices[0].message.content.strip() == without_bos.text.strip()
    assert list((tmp_path / "downloads").rglob("*.safetensors"))
    assert not list((tmp_path / "hub").rglob("*.json"))


def test_a_flag_that_the_load_refuses_is_named(tiny):
    with Server(tiny(), "--max-model-len", "1M") as server:
        assert server.process.wait(300) == 1
        assert "--max-model-len cannot be 1048576" in server.output
