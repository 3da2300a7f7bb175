"""Reasoning, content and calls, as a model writes them under the grammar and as the reader returns them."""
# ruff: noqa: RUF001

import json
import pickle
import random
import re
import subprocess
import sys
from itertools import pairwise

import pytest

from npu_runtime import ConfigError, InvalidRequestError
from npu_runtime.chat import formats
from npu_runtime.chat.events import Arguments
from npu_runtime.chat.formats import ChatFormat, recognise
from tests.chat.answering import (
    EVERY_FORMAT,
    FORMATS,
    MARKER_TOKENS,
    WEATHER,
    RefusedError,
    in_full,
    read,
    write_calls,
)

OSLO = ("weather", {"city": "Oslo"})
BERN = ("weather", {"city": "Bern"})
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
NAME_LAST = '{"arguments": {"city": "Bern"}, "name": "weather"}'
TAGGED_FORMATS = ["qwen_xml", *map(in_full, ["deepseek_v32", "glm_45", "glm_47", "minimax"])]
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
NUMBER = {"json": {"type": "object", "properties": {"v": {"type": "integer"}}, "required": ["v"]}}


def function(city):
    return f"<function=weather>\n<parameter=city>\n{city}\n</parameter>\n"


def reasoning_in(name):
    return ANALYSIS if name == "gpt_oss" else "<think>\nHm.\n</think>\n\n"


@pytest.mark.parametrize("markers_are", ["special", in_full("added"), in_full("ordinary")])
@pytest.mark.parametrize("name", FORMATS)
def test_reasoning_and_calls_are_read_back_whether_forced_or_not(speaker_with, name, markers_are):
    speaker = speaker_with(markers_are)
    text = reasoning_in(name) + write_calls(FORMATS[name], OSLO, BERN)
    for choice in ("auto", "required"):
        answer = speaker.recite(speaker.plan(name, choice=choice), text)
        assert answer.parts == ("Hm.", "", [OSLO, BERN], "tool_calls")
        assert len(set(answer.ids)) == 2


@pytest.mark.parametrize(
    ("name", "text", "calls"),
    [
        ("granite", '<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo"}}]', [OSLO]),
        ("granite", '<tool_call>[{"name":"weather","arguments":{"city":"Oslo"}}]</tool_call>', [OSLO]),
        ("granite", '<tool_call>{"name":"weather","arguments":{"city":"Oslo"}}', [OSLO]),
        ("granite", '[\n  {\n "name": "weather",\n "arguments": {\n "city": "Oslo"\n }\n }\n]', [OSLO]),
        ("llama", '{"name": "weather", "parameters": {"city": "Oslo"}}', [OSLO]),
        (
            "llama",
            '<|python_tag|>{"type": "function", "name": "weather", "parameters": {}}',
            [("weather", {})],
        ),
        (
            "deepseek_v3",
            "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n"
            '```json\n{"city": "Oslo"}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>',
            [OSLO],
        ),
        ("deepseek_v31", '<｜tool▁call▁begin｜>weather<｜tool▁sep｜>{"city": "Oslo"}', [OSLO]),
        ("hermes", CALL.removesuffix("\n</tool_call>"), [OSLO]),
        ("hermes", CALL.removeprefix("<tool_call>\n"), [OSLO]),
        ("hermes", CALL.removesuffix("</tool_call>") + CALL, [OSLO, OSLO]),
        ("hermes", f"<tool_call>{NAME_LAST}</tool_call>{CALL}", [BERN, OSLO]),
        ("hermes", '<tool_call>\n{"name": "weather"}\n</tool_call>', [("weather", {})]),
        ("granite", f'<|tool_call|>[{{"name": "weather"}}, {NAME_LAST}]', [("weather", {}), BERN]),
        ("mistral_list", f"[TOOL_CALLS][{NAME_LAST}, {NAME_LAST}]", [BERN, BERN]),
        (
            "gpt_oss",
            '<|channel|>analysis to=functions.weather <|constrain|>json<|message|>{"city":"Oslo"}',
            [OSLO],
        ),
        ("qwen_xml", f"<tool_call>\n{function('Bern')}</tool_call>", [BERN]),
        ("qwen_xml", f"{function('Bern')}</function>\n</tool_call>", [BERN]),
        (
            "qwen_xml",
            f"<tool_call>\n{function('Oslo')}</function>\n<tool_call>\n{function('Bern')}</function>\n</tool_call>",
            [OSLO, BERN],
        ),
        ("qwen_xml", "<function=weather><parameter=city>Oslo</parameter></function>", [OSLO]),
        ("minimax", '<invoke name="weather"><parameter name="city">Oslo</parameter></invoke>', [OSLO]),
        ("glm_47", "<tool_call>weather</tool_call>", [("weather", {})]),
        ("mistral", '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}', [OSLO]),
        ("mistral", '[TOOL_CALLS]weather{"city": "Oslo"}', [OSLO]),
        ("mistral_list", '[TOOL_CALLS] [{"name": "weather", "arguments": {"city": "Oslo"}}]', [OSLO]),
        (
            "gpt_oss",
            '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city":"Oslo"}',
            [OSLO],
        ),
    ],
)
def test_calls_are_read_where_they_have_one_reading(speaker, name, text, calls):
    assert speaker.recite(speaker.plan(name), text).parts == ("", "", calls, "tool_calls")


@pytest.mark.parametrize(
    ("name", "prompt", "text", "expected"),
    [
        ("hermes", "", " a < b <think>\n", ("", " a < b <think>\n", [], "stop")),
        ("hermes", "", "<think>\nWhy?\n</think>\n\nSo.", ("Why?", "So.", [], "stop")),
        ("hermes", "", "<think>\nCut o", ("Cut o", "", [], "stop")),
        ("hermes", "<think>\n", "<think>\nEasy.\n</think>\n\nFour.", ("Easy.", "Four.", [], "stop")),
        ("hermes", "<think></think>", "\n\nFour.", ("", "Four.", [], "stop")),
        ("hermes", "", f"Wait.\n{CALL}\n{CALL}\n", ("", "Wait.", [OSLO, OSLO], "tool_calls")),
        ("hermes", "", f"{CALL}\nDone.", ("", "Done.", [OSLO], "tool_calls")),
        ("hermes", "<think>", f"Maybe {CALL}?</think>No.", (f"Maybe {CALL}?", "No.", [], "stop")),
        ("hermes", "<think>", f"Maybe {CALL} or", (f"Maybe {CALL} or", "", [], "stop")),
        ("hermes", "<think>", f"Use <tool_call>.\n{CALL}", ("Use <tool_call>.", "", [OSLO], "tool_calls")),
        (
            "qwen_xml",
            "<think>\n",
            f"I will ask.\n<tool_call>\n{function('Oslo')}</function>\n</tool_call>",
            ("I will ask.", "", [OSLO], "tool_calls"),
        ),
        ("llama", "", '{"name": "Bob", "age": 3}', ("", '{"name": "Bob", "age": 3}', [], "stop")),
        ("llama", "", '{"name": "weather"}', ("", '{"name": "weather"}', [], "stop")),
        ("granite", "", "[1] says so.", ("", "[1] says so.", [], "stop")),
        ("granite", "", "[", ("", "[", [], "stop")),
        ("gpt_oss", "", f"{ANALYSIS}<|channel|>final<|message|>to be.", ("Hm.", "to be.", [], "stop")),
        (
            "gpt_oss",
            "",
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            + write_calls(FORMATS["gpt_oss"], OSLO),
            ("", "Wait.", [OSLO], "tool_calls"),
        ),
        (
            ChatFormat(formats.GRANITE, formats.THINK_AND_RESPOND),
            "",
            "<think>Hm.</think><response>So.</response>",
            ("Hm.", "So.", [], "stop"),
        ),
        (
            ChatFormat(formats.MISTRAL, formats.MISTRAL_THINK),
            "",
            "[THINK]Hm.[/THINK]So.",
            ("Hm.", "So.", [], "stop"),
        ),
    ],
)
def test_an_answer_is_split(speaker, name, prompt, text, expected):
    assert speaker.recite(speaker.plan(name, prompt=prompt), text).parts == expected


@pytest.mark.parametrize("keys", [{"choice": "required"}, {"structured_outputs": NUMBER}])
@pytest.mark.parametrize(("prompt", "start"), [("<think>", ""), ("", "<think>")])
def test_a_bound_answer_may_end_with_a_call_in_unclosed_reasoning(speaker, keys, prompt, start):
    plan = speaker.plan("hermes", prompt=prompt, **keys)
    assert speaker.recite(plan, f"{start}Hm.\n{CALL}").parts == ("Hm.", "", [OSLO], "tool_calls")
    assert speaker.recite(plan, start + CALL.replace('"Oslo"', "7")).finish_reason == "length"
    with pytest.raises(RefusedError):
        speaker.recite(plan, f"{start}Hm.")


@pytest.mark.parametrize("wrong", [CALL.replace('"Oslo"', "7"), CALL.replace("weather", "rain"), CALL[:-20]])
def test_a_wrong_call_in_unclosed_reasoning_stays_reasoning(speaker, wrong):
    assert speaker.recite(speaker.plan("hermes", prompt="<think>"), wrong).parts == (wrong, "", [], "stop")


@pytest.mark.parametrize("name", TAGGED_FORMATS)
@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "array"}, "['a', 'b']", ["a", "b"]),
        ({"type": "array"}, """['it\\'s "x"', "</parameter>"]""", ['it\'s "x"', "</parameter>"]),
        ({"type": "object"}, "{'k': True, 'n': None}", {"k": True, "n": None}),
        ({"enum": [1, 2, "open"]}, "2", 2),
        ({"enum": [1, 2, "open"]}, "open", "open"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "number"}, "1e999", float("inf")),
        ({"type": "boolean"}, "True", True),
        ({"$ref": "#/$defs/zip"}, "12345", "12345"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": ["string", "null"], "pattern": "^[A-Z]{2}$"}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": ["string", "integer"], "minimum": 5}, "3", "3"),
        ({}, "[1, 2]", [1, 2]),
        ({}, "[INFO] NaN", "[INFO] NaN"),
        ({"type": "string"}, "\n  two\nlines \n", "\n  two\nlines \n"),
        ({"type": "string"}, "", ""),
    ],
)
def test_the_schema_gives_a_value_between_tags_its_type(speaker, name, schema, text, value):
    schemas = {"f": {"properties": {"a": schema}, "$defs": {"zip": {"type": "string"}}}}
    written = write_calls(FORMATS[name], ("f", {"a": "@"})).replace("@", text)
    if not isinstance(value, str):
        written = written.replace('string="true"', 'string="false"')
    assert speaker.recite(speaker.plan(name, schemas), written).calls == [("f", {"a": value})]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "a <parameter=b>\n</function>\n", "a <parameter=b>\n</function>\n"),
        ({"type": "string"}, "", ""),
        ({"type": "string", "format": "date"}, "2024-01-31", "2024-01-31"),
        ({"enum": [1, "open"]}, "open", "open"),
        ({"type": "integer"}, "3", 3),
        ({"type": "array"}, "['a']", ["a"]),
    ],
)
@pytest.mark.parametrize("layout", ["\n@\n", "@</parameter>"], ids=["no closing tag", "no padding"])
def test_qwen_may_leave_out_what_surrounds_a_value(speaker, layout, schema, text, value):
    schemas = {"f": {"properties": {"a": schema, "b": schema}, "required": ["a", "b"]}}
    if "</parameter>" in layout:
        text, value = (each.strip() if isinstance(each, str) else each for each in (text, value))
    written = layout.replace("@", text)
    call = f"<tool_call>\n<function=f>\n<parameter=b>{written}<parameter=a>{written}</function>\n</tool_call>"
    answer = speaker.recite(speaker.plan("qwen_xml", schemas), f"{call}\n{call}\nDone.")
    assert answer.parts == ("", "Done.", [("f", {"a": value, "b": value})] * 2, "tool_calls")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>{"name": "weather"}'),
        ("hermes", '<tool_call>{"arguments": {"city": "Oslo"}, "name": "now"}'),
        ("qwen_xml", "<tool_call><function=weather><parameter=note>\nHi\n</function>\n</tool_call>"),
    ],
)
def test_a_call_that_strays_from_the_format_is_still_held_to_its_schema(speaker, name, text):
    schemas = {"weather": WEATHER["weather"] | {"required": ["city"]}, "now": {"additionalProperties": False}}
    with pytest.raises(RefusedError):
        speaker.recite(speaker.plan(name, schemas), text)


@pytest.mark.parametrize("name", EVERY_FORMAT)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_whitespace_after_a_call_does_not_force_another(speaker, name, choice):
    answer = speaker.recite(speaker.plan(name, choice=choice), write_calls(FORMATS[name], OSLO) + "\n")
    assert answer.parts == ("", "", [OSLO], "tool_calls")


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_content_may_follow_a_call_that_no_marker_ends(speaker, name):
    answer = speaker.recite(speaker.plan(name), write_calls(FORMATS[name], OSLO) + "\n\nI have asked.")
    assert answer.parts == ("", "I have asked.", [OSLO], "tool_calls")


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_a_model_that_prefers_whitespace_completes_a_forced_call(speaker, name):
    schema = {"properties": {"a": {"const": [1]}}, "required": ["a"], "additionalProperties": False}
    plan = speaker.plan(ChatFormat(FORMATS[name].calls, None), {"f": schema}, "", "Required", False)
    space, *_ = speaker.encode(" ")
    answer, length = speaker.run(
        plan,
        lambda allowed, place: space if allowed >> space & 1 and place < 2000 else allowed.bit_length() - 1,
    )
    assert (answer.calls, answer.finish_reason) == ([("f", {"a": [1]})], "tool_calls")
    assert length < 2000


@pytest.mark.parametrize(
    ("continued", "expected"),
    [
        ("<think>\nLet me", (" see.", "Four.")),
        ("<think>Hm.</think>Let me", ("", " see.</think>Four.")),
        ("The tag <think> lets me", ("", " see.</think>Four.")),
    ],
)
def test_a_continued_message_may_be_inside_its_reasoning(speaker, continued, expected):
    plan = speaker.plan("hermes", prompt=continued, continued=continued)
    assert speaker.recite(plan, " see.</think>Four.").parts == (*expected, [], "stop")


@pytest.mark.parametrize("name", FORMATS)
def test_arguments_stream_and_a_cut_call_ends_with_length(speaker, name):
    plan = speaker.plan(name, {"f": {"properties": {"a": {"type": ["string", "null"]}}}})
    text = write_calls(FORMATS[name], ("f", {"a": "a long text"}))
    cut = text.index(" text")
    events = plan.reader().feed(text[:cut], None)
    assert "".join(each.text for each in events if isinstance(each, Arguments)) == '{"a": "a long'
    for length in range(cut - 12, cut + len(" text") + 2):
        assert read(plan, [text[:length]], "stop").finish_reason == "length"
    assert read(plan, [text], "length").finish_reason == "length"


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "llama"])
def test_a_call_that_is_cut_within_its_name_ends_with_length(speaker, name):
    text = write_calls(FORMATS[name], OSLO).partition("ther")[0]
    assert read(speaker.plan(name), [text]).parts == ("", "", [], "length")


def test_a_marker_may_begin_as_a_call_without_one_does(speaker):
    plan = speaker.plan(ChatFormat(formats.MISTRAL_LIST, formats.MISTRAL_THINK))
    assert read(plan, list("[THINK]Hm.[/THINK][1]")).parts == ("Hm.", "[1]", [], "stop")


def test_a_stop_token_within_a_call_cuts_it_short(speaker):
    plan = speaker.plan("hermes", stop_token_ids=speaker.encode("O"))
    assert speaker.recite(plan, CALL).finish_reason == "length"


@pytest.mark.parametrize("name", FORMATS)
def test_the_cuts_make_no_difference(speaker, name):
    source = random.Random(0)
    call = write_calls(FORMATS[name], ("weather", {"city": 'O"s\\lo', "n": [1.5, None], "t": True}))
    own = " ".join(FORMATS[name].calls.texts + FORMATS[name].reasoning.texts)
    fragments = [*filter(own.__contains__, MARKER_TOKENS), *[call] * 4, *"<{[\n a", "END", reasoning_in(name)]
    plans = [speaker.plan(name, prompt=prompt, stop=["END"]) for prompt in ("", "<think>")]
    for _ in range(30):
        chosen = source.choices(fragments, k=source.randrange(6))
        text = "".join(
            each[: source.randrange(len(each))] if source.random() < 0.2 else each for each in chosen
        )
        cuts = sorted(source.choices(range(len(text) + 1), k=source.choice([2, len(text)])))
        pieces = [text[begin:end] for begin, end in pairwise([0, *cuts, None])]
        plan = source.choice(plans)
        assert read(plan, pieces) == read(plan, [text]), text


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_without_parallel_calls_there_is_one(speaker, name):
    plan = speaker.plan(name, parallel=False)
    assert speaker.recite(plan, write_calls(FORMATS[name], OSLO)).calls == [OSLO]
    with pytest.raises(RefusedError):
        speaker.recite(plan, write_calls(FORMATS[name], OSLO, BERN))


def test_without_tools_a_call_is_text_and_nothing_is_constrained(speaker_with):
    speaker = speaker_with("added")
    plan = speaker.plan("hermes", choice="none")
    assert plan.params.model_dump(exclude_defaults=True) == {"max_tokens": None}
    assert speaker.recite(plan, CALL).parts == ("", CALL, [], "stop")


def test_ids_have_the_form_that_the_template_wants(speaker):
    def ids(name, text):
        return speaker.recite(speaker.plan(name), text).ids

    assert re.fullmatch("[A-Za-z0-9]{9}", *ids("mistral", "[TOOL_CALLS]weather[ARGS]{}"))
    assert re.fullmatch("[A-Za-z0-9]{9}", *ids("mistral_list", write_calls(FORMATS["mistral_list"], OSLO)))
    repeated = re.sub(r":\d", ":4", write_calls(FORMATS["kimi"], OSLO, BERN))
    assert ids("kimi", repeated) == ["functions.weather:4", "functions.weather:5"]


@pytest.mark.parametrize(
    ("name", "stop", "text", "expected"),
    [
        (
            "hermes",
            "Step",
            "<think>Step 1. Step 2. </think>It is 4. Step 3.",
            ("Step 1. Step 2.", "It is 4. ", []),
        ),
        ("hermes", "\n", "<think>\nHm.\n</think>\n\nOne.\nTwo.", ("Hm.", "One.", [])),
        ("hermes", "\n", "One.\n", ("", "One.", [])),
        ("hermes", "Oslo", f"{CALL}In Oslo.", ("", "In ", [OSLO])),
        ("llama", "Bob", '{"name": "Bob"}', ("", '{"name": "', [])),
        ("gpt_oss", "al", f"{ANALYSIS}<|channel|>final<|message|>So, also.", ("Hm.", "So, ", [])),
    ],
)
def test_stop_strings_end_only_the_content(speaker, name, stop, text, expected):
    answer = speaker.recite(speaker.plan(name, stop=[stop]), text)
    assert answer.parts == (*expected, "tool_calls" if expected[2] else "stop")
    assert answer.stop_reason == stop


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_no_stop_string_ends_a_call(speaker, name):
    plan = speaker.plan(name, stop=["\n", "Oslo", "<", "{", "to"])
    assert speaker.recite(plan, "\n\n" + write_calls(FORMATS[name], OSLO)).calls == [OSLO]


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_a_response_format_binds_the_content_and_not_the_calls(speaker, name):
    content = ("<|channel|>final<|message|>" if name == "gpt_oss" else "") + '{"v": 3}'
    auto, required = (
        speaker.plan(name, choice=each, structured_outputs=NUMBER) for each in ("auto", "required")
    )
    assert speaker.recite(auto, reasoning_in(name) + content).parts == ("Hm.", '{"v": 3}', [], "stop")
    for plan in (auto, required):
        assert speaker.recite(plan, write_calls(FORMATS[name], OSLO)).parts == ("", "", [OSLO], "tool_calls")
    for plan, text in ((auto, "Hello"), (auto, content.replace("3", "true")), (required, content)):
        with pytest.raises(RefusedError):
            speaker.recite(plan, text)


def test_granite_may_reason_before_a_response_format(speaker):
    plan = speaker.plan(ChatFormat(formats.GRANITE, formats.THINK_AND_RESPOND), structured_outputs=NUMBER)
    answer = speaker.recite(plan, '<think>Hm.</think><response>{"v": 3}')
    assert answer.parts == ("Hm.", '{"v": 3}', [], "stop")


def test_allowed_tools_narrow_the_choice(speaker):
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "weather"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    plan = speaker.plan("hermes", WEATHER | {"rain": {}}, choice=choice)
    assert speaker.recite(plan, CALL).calls == [OSLO]
    for text in ("Hello", write_calls(FORMATS["hermes"], ("rain", {}))):
        with pytest.raises(RefusedError):
            speaker.recite(plan, text)


def test_llama_may_answer_with_a_name_of_its_own_beside_tools(speaker):
    plan = speaker.plan("llama", structured_outputs={"json_object": True})
    assert speaker.recite(plan, '{"name": "Bob"}').parts == ("", '{"name": "Bob"}', [], "stop")
    assert speaker.recite(plan, write_calls(FORMATS["llama"], OSLO)).calls == [OSLO]


@pytest.mark.parametrize("prompt", ["", "<think>\n"])
@pytest.mark.parametrize(
    ("structure", "content"),
    [
        ({"json": {"const": "a <tool_call> b"}}, '"a <tool_call> b"'),
        ({"json_object": True}, '{\n  "a": 1\n}'),
        ({"regex": "[0-9/]+"}, "1/2"),
        ({"choice": ["yes", "no"]}, "no"),
        ({"grammar": 'root ::= "(" [a-c]+ ")"'}, "(ab)"),
        ({"grammar": 'start: "a" "b" // two\n%ignore " "'}, "a b"),
        (
            {
                "structural_tag": {
                    "structures": [{"begin": "@f", "schema": {}, "end": ";"}],
                    "triggers": ["@"],
                }
            },
            "So @f1;",
        ),
    ],
)
def test_reasoning_may_precede_any_structure(speaker, prompt, structure, content):
    plan = speaker.plan("hermes", prompt=prompt, structured_outputs=structure)
    text = ("" if prompt else "<think>") + "Hm.\n</think>\n\n" + content
    assert speaker.recite(plan, text).parts == ("Hm.", content, [], "stop")
    with pytest.raises(RefusedError):
        speaker.recite(plan, text.replace(content, "@x"))


def test_a_forced_call_needs_no_known_template(speaker):
    plan = speaker.plan(recognise("{{ messages }}"), choice={"function": {"name": "weather"}})
    assert speaker.recite(plan, CALL).calls == [OSLO]
    with pytest.raises(RefusedError):
        speaker.recite(plan, "Hello")


def test_a_parser_name_overrides_the_template():
    assert recognise("<tool_call> <think>") == ChatFormat(formats.HERMES, formats.THINK)
    assert recognise("<tool_call>", " Qwen3_Coder", "mistral") == ChatFormat(
        formats.QWEN_XML, formats.MISTRAL_THINK
    )
    assert recognise("[TOOL_CALLS] [ARGS]", "mistral").calls == formats.MISTRAL
    assert recognise(None, "openai") == FORMATS["gpt_oss"]
    with pytest.raises(ConfigError, match=r"'tool_call_parser' cannot be 'hermez'.*'hermes'"):
        recognise("", "hermez")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"choice": "sometimes"}, "'tool_choice' cannot be 'sometimes'"),
        ({"choice": {"function": {"name": "rain"}}}, "'tool_choice' cannot be"),
        ({"schemas": {'a"b': {}}}, "a tool cannot be named"),
        ({"schemas": {"f": [1]}}, "a tool is a function with a name"),
        (
            {"schemas": {"f": {"properties": {"a": {"type": "text"}}}}, "choice": "required"},
            "tool 'f'.*'text'",
        ),
        ({"schemas": {f"f{number}": {} for number in range(1501)}}, "1501 tools, but the limit is 1500"),
        ({"detokenize": False}, "'detokenize' must be true"),
    ],
)
def test_wrong_tools_are_explained(speaker, keys, message):
    with pytest.raises(InvalidRequestError, match=message):
        speaker.plan("hermes", **keys)


@pytest.mark.full
def test_a_plan_is_read_without_torch_or_transformers(speaker):
    program = (
        "import json, pickle, sys; reader = pickle.load(sys.stdin.buffer).reader();"
        f"reader.feed({CALL!r}, 'stop');"
        "print(json.dumps([reader.finish_reason, *{'torch', 'transformers'} & sys.modules.keys()]))"
    )
    plan = pickle.dumps(speaker.plan("hermes", WEATHER, prompt="<think>"))
    printed = subprocess.run([sys.executable, "-c", program], input=plan, capture_output=True, check=True)
    assert json.loads(printed.stdout) == ["tool_calls"]
