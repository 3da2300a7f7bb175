"""The settings `chat_template`, `generation_config` and `override_generation_config`."""

import json
import shutil

import pytest

from npu_runtime import ConfigError, InvalidRequestError, SamplingParams
from npu_runtime.chat.conversation import Conversation
from tests.chat.prompting import Chat, user

TEMPLATE = "{% for m in messages %}\n[é] {{ m.content }}\n{% endfor %}\n"


def write_generation_config(folder, **keys):
    folder.mkdir(exist_ok=True)
    (folder / "generation_config.json").write_text(json.dumps(keys))
    return folder


@pytest.fixture
def folder(tagged_folder, tmp_path):
    return shutil.copytree(tagged_folder, tmp_path / "model")


def test_a_template_may_be_a_text_or_a_file_as_editors_save_it(folder, tmp_path):
    saved = "\ufeff" + TEMPLATE.replace("\n", "\r\n")
    (tmp_path / "chat.jinja").write_bytes(saved.encode())
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    for setting in (TEMPLATE, saved, tmp_path / "chat.jinja", tmp_path / "chat_template.json"):
        assert Chat(folder, setting).text([user("Hi")]) == "[é] Hi\n"


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"chat_template": "templates/missing.jinja"}, "is no file and no Jinja template"),
        ({"chat_template": "a\n{% for m in messages %}"}, "'chat_template' is not valid Jinja: line 2"),
        ({"chat_template": "{{ messages | nonsense }}"}, "No filter named 'nonsense'"),
        ({"tool_call_parser": "hermez"}, "tool_call_parser"),
        ({"reasoning_parser": "qwen9"}, "reasoning_parser"),
        ({"generation_config": "nowhere"}, "'generation_config' must be auto, vllm or a folder"),
        ({"override_generation_config": {"temperature": 9}}, "'temperature' cannot be 9"),
        ({"override_generation_config": {"temprature": 1}}, "nearest valid value is 'temperature'"),
    ],
)
def test_a_bad_setting_fails_the_load(load, keys, cause):
    with pytest.raises(ConfigError, match=cause):
        load(**keys)


@pytest.mark.parametrize(
    ("template", "cause"), [(None, "has no chat template"), ("{% if", "not valid Jinja")]
)
def test_a_checkpoint_without_a_usable_template_fails_only_its_chats(folder, template, cause):
    (folder / "chat_template.jinja").unlink()
    if template:
        (folder / "chat_template.jinja").write_text(template)
    chat = Chat(folder)
    with pytest.raises(InvalidRequestError, match=cause):
        chat.ids([user("Hi")])


def test_a_request_overrides_the_default_for_thinking_under_either_name(folder):
    chat = Chat(folder, "{{ enable_thinking }}", default_chat_template_kwargs={"enable_thinking": False})
    assert chat.text([user("Hi")]) == "False"
    assert chat.text([user("Hi")], variables={"thinking": True}) == "True"


def test_the_defaults_come_from_the_checkpoint_a_folder_or_nowhere(folder, tmp_path):
    stored = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "min_p": 0.1, "repetition_penalty": 1.05}
    write_generation_config(folder, **stored, max_new_tokens=50, do_sample=True, max_length=20)
    other = write_generation_config(tmp_path / "other", top_k=3)

    def defaults(**settings):
        return Chat(folder, **settings).model.sampling_defaults

    assert defaults() == stored | {"max_tokens": 50}
    assert defaults(override_generation_config={"top_k": "5"}) == stored | {"max_tokens": 50, "top_k": 5}
    assert defaults(generation_config="vllm") == {}
    assert defaults(generation_config="vllm", override_generation_config={"top_p": 0.5}) == {"top_p": 0.5}
    assert defaults(generation_config=other) == {"top_k": 3}


def test_a_chat_takes_from_the_checkpoint_what_it_leaves_out(tiny, load, tmp_path):
    llm = load(write_generation_config(shutil.copytree(tiny(), tmp_path / "greedy"), do_sample=True, top_k=1))

    def count_different(**keys):
        answers = llm.chat([user("Hi")], SamplingParams(n=4, max_tokens=8, seed=0, **keys))
        return len({tuple(answer.token_ids) for answer in answers})

    assert count_different() == 1
    assert count_different(top_k=0) == 4


def test_the_defaults_belong_to_the_model_and_not_to_a_separate_tokenizer(folder, tmp_path):
    write_generation_config(folder, top_k=1)
    separate = write_generation_config(shutil.copytree(folder, tmp_path / "separate"), top_k=2)
    assert Chat(folder, tokenizer=separate).model.sampling_defaults == {"top_k": 1}


def test_an_odd_value_in_the_checkpoint_is_left_out_with_a_warning(folder, caplog):
    write_generation_config(folder, temperature=5, top_p=0, top_k=None, min_p=[], repetition_penalty=1.1)
    assert Chat(folder).model.sampling_defaults == {"repetition_penalty": 1.1}
    assert "'temperature' cannot be 5" in caplog.text


def test_only_a_length_from_the_settings_limits_a_request(folder):
    def max_tokens(asked, **settings):
        model = Chat(folder, **settings).model
        return model.prepare(
            Conversation([user("Hi")]), SamplingParams(max_tokens=asked)
        ).answer.params.max_tokens

    write_generation_config(folder, max_new_tokens=5)
    limited = {"override_generation_config": {"max_new_tokens": 7}}
    assert max_tokens(9) == 9
    assert [max_tokens(asked, **limited) for asked in (3, 9, None)] == [3, 7, 7]
