"""DeepSeek-V3.2 has no template of its own, so it gets ours."""
# ruff: noqa: RUF001

import json
import shutil

import pytest

from npu_runtime import EngineConfig, InvalidRequestError
from npu_runtime.chat.conversation import Conversation
from npu_runtime.chat.formats import DEEPSEEK_V32, THINK, ChatFormat, recognise
from npu_runtime.chat.model import ChatModel
from npu_runtime.engine.tokenizer import Tokenizer
from tests.chat.prompting import WEATHER, assistant, call, result, system, user

PROGRAM = '''
raise SystemExit("the code of the checkpoint was run")
TOOLS_SYSTEM_TEMPLATE = """Write "<{dsml_token}invoke>" {% raw \\\\n {thinking_end_token}
{tool_schemas}
End."""
'''
BEGIN = "<｜begin▁of▁sentence｜>"
END = "<｜end▁of▁sentence｜>"


@pytest.fixture
def folder(tagged_folder, tmp_path):
    folder = shutil.copytree(tagged_folder, tmp_path / "model", ignore=shutil.ignore_patterns("*.jinja"))
    (folder / "config.json").write_text(json.dumps({"model_type": "deepseek_v32"}))
    (folder / "encoding").mkdir()
    (folder / "encoding/encoding_dsv32.py").write_text(PROGRAM)
    return folder


def prompt(folder, messages, tools=(), **variables):
    model = ChatModel(Tokenizer(folder), EngineConfig(model=folder), 10_000)
    return model.prompt(Conversation(messages, list(tools), variables=variables)).text


@pytest.mark.parametrize(("variables", "opening"), [({}, "</think>"), ({"enable_thinking": True}, "<think>")])
def test_only_the_last_turn_may_think(folder, variables, opening):
    messages = [system("Be brief."), user("A?"), assistant("B.", reasoning_content="Hm."), user("C?")]
    assert prompt(folder, messages, **variables) == (
        f"{BEGIN}Be brief.<｜User｜>A?<｜Assistant｜></think>B.{END}<｜User｜>C?<｜Assistant｜>{opening}"
    )


def test_tools_are_introduced_in_the_words_of_the_checkpoint(folder):
    calls = [call("1", '{"city": "北京", "days": [1]}'), call("2", "{}")]
    messages = [
        user("A?"),
        assistant(None, *calls, reasoning_content="Hm."),
        result("x", "1"),
        result("y", "2"),
    ]
    assert prompt(folder, messages, [WEATHER], thinking=True) == (
        f'{BEGIN}\n\nWrite "<｜DSML｜invoke>" {{% raw \\n </think>\n{json.dumps(WEATHER["function"])}\nEnd.'
        "<｜User｜>A?<｜Assistant｜><think>Hm.</think>\n\n<｜DSML｜function_calls>\n"
        '<｜DSML｜invoke name="weather">\n'
        '<｜DSML｜parameter name="city" string="true">北京</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="days" string="false">[1]</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
        f'<｜DSML｜invoke name="weather">\n\n</｜DSML｜invoke>\n</｜DSML｜function_calls>{END}'
        "\n\n<function_results>\n<result>x</result>\n<result>y</result>\n</function_results>\n\n<think>"
    )
    assert recognise(Tokenizer(folder).chat_templates["default"]) == ChatFormat(DEEPSEEK_V32, THINK)


def test_a_tokenizer_without_a_config_is_known_by_the_program(folder):
    (folder / "config.json").unlink()
    assert "weather" in prompt(folder, [user("A?")], [WEATHER])


@pytest.mark.parametrize("program", [None, "x = (", "x = " + "-" * 10_000 + "1"], ids=["none", "cut", "deep"])
def test_without_a_readable_program_only_tools_are_refused(folder, program):
    if program:
        (folder / "encoding/encoding_dsv32.py").write_text(program)
    else:
        shutil.rmtree(folder / "encoding")
    assert prompt(folder, [user("A?")]).endswith("A?<｜Assistant｜></think>")
    with pytest.raises(InvalidRequestError, match="no place for 'tools'"):
        prompt(folder, [user("A?")], [WEATHER])


def test_a_template_in_the_folder_counts(folder):
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    assert prompt(folder, [user("A?")]) == "A?!"
