"""Each family's answers through the real engine and gateway, from a model that recites them."""
# ruff: noqa: RUF001

import json
import re
from typing import NamedTuple

import openai
import pytest

from tests.chat.prompting import published
from tests.server.harness import Server, wait_for, write_repository
from tests.support.reciter import Reciter

pytestmark = pytest.mark.full


class Family(NamedTuple):
    template: str
    # As in the family's own tokenizer: the tokens that end a turn, other special ones, and other added ones.
    ends: str
    special: str
    added: str = ""


_QWEN = ("<|im_end|> <|endoftext|>", "<|im_start|>", "<think> </think> <tool_call> </tool_call>")
FAMILIES = {
    "qwen": Family("Qwen-Qwen3-0.6B", *_QWEN),
    "qwen-xml": Family("Qwen3.5-4B", *_QWEN),
    "granite": Family(
        "ibm-granite-granite-3.3-2B-Instruct",
        "<|end_of_text|>",
        "<|start_of_role|> <|end_of_role|> <|tool_call|>",
    ),
    "llama": Family(
        "meta-llama-Llama-3.1-8B-Instruct",
        "<|eot_id|> <|eom_id|>",
        "<|start_header_id|> <|end_header_id|> <|python_tag|>",
    ),
    "deepseek": Family(
        "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
        "<｜end▁of▁sentence｜>",
        "",
        "<｜User｜> <｜Assistant｜> <think> </think> <｜tool▁calls▁begin｜> "
        "<｜tool▁call▁begin｜> <｜tool▁sep｜> <｜tool▁call▁end｜> <｜tool▁calls▁end｜>",
    ),
    "mistral": Family(
        "Mistral-Small-3.2-24B-Instruct-2506", "</s>", "[INST] [/INST] [TOOL_CALLS] [CALL_ID] [ARGS]"
    ),
    "glm": Family(
        "GLM-4.6",
        "<|user|> <|observation|>",
        "<|system|> <|assistant|>",
        "<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
    ),
    "gpt-oss": Family(
        "openai-gpt-oss-120b",
        "<|return|> <|call|>",
        "<|start|> <|end|> <|channel|> <|message|> <|constrain|>",
    ),
}
PROPERTIES = {
    "city": {"type": "string"},
    "days": {"type": "integer", "minimum": 1},
    "unit": {"enum": [1, 2, "open"]},
    "tags": {"type": "array"},
    "more": {"type": "object"},
    "size": {"type": "number"},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": listed}}}
    for name, listed in (("weather", PROPERTIES), ("now", {}))
]
OSLO = ("weather", {"city": "Oslo"})
BERN = ("weather", {"city": "Bern"})
JSON_CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'
CALL = f"<tool_call>\n{JSON_CALL}\n</tool_call>"
LLAMA_CALL = JSON_CALL.replace("arguments", "parameters")
CLOSERS = "</function>\n</tool_call>"
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
REQUIRED = {"tool_choice": "required"}
NO_TOOLS = {"tools": openai.omit}


def function(**arguments):
    tags = (f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return "<function=weather>\n" + "".join(tags)


def format_of(schema):
    whole = {"type": "object", "properties": {"v": schema}, "required": ["v"]}
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": whole}}}


def calling(*calls, reasoning="", content=""):
    return reasoning, content, list(calls), "tool_calls"


def saying(content, reasoning=""):
    return reasoning, content, [], "stop"


NUMBER = format_of({"type": "integer"})
# The family, what its model writes, the keys of the request, and the right answer.
CASES = [
    ("qwen", f"<think>\nHm.\n</think>\n\nOh.\n{CALL}", {}, calling(OSLO, reasoning="Hm.", content="Oh.")),
    ("qwen", f"<think>Hm.</think>{CALL}\n{CALL}\n", REQUIRED, calling(OSLO, OSLO, reasoning="Hm.")),
    ("qwen", CALL, {"tool_choice": "Required"}, calling(OSLO)),
    ("qwen", '<tool_call>{"arguments": {"city": "Oslo"}, "name": "weather"}</tool_call>', {}, calling(OSLO)),
    ("qwen", '<tool_call>\n{"name": "now"}\n</tool_call>', {}, calling(("now", {}))),
    ("qwen", CALL, NO_TOOLS, saying(CALL)),
    ("qwen", CALL, {"tool_choice": "none"}, saying(CALL)),
    ("qwen", CALL, NUMBER, calling(OSLO)),
    ("qwen", CALL, NUMBER | REQUIRED, calling(OSLO)),
    ("qwen", '<think>Hm.</think>\n\n{"v": 3}', NUMBER, saying('{"v": 3}', "Hm.")),
    (
        "qwen",
        "<think>Step 1. Step 2. </think>It is 4. Step 3.",
        NO_TOOLS | {"stop": ["Step"]},
        saying("It is 4. ", "Step 1. Step 2."),
    ),
    ("qwen-xml", "<think>\nEasy.\n</think>\n\nFour.", NO_TOOLS, saying("Four.", "Easy.")),
    (
        "qwen-xml",
        f"I will ask.\n<tool_call>\n{function(city='Oslo')}{CLOSERS}",
        {},
        calling(OSLO, reasoning="I will ask."),
    ),
    ("qwen-xml", f"</think><tool_call>\n{function(city='Bern')}</tool_call>", {}, calling(BERN)),
    (
        "qwen-xml",
        f"Hm.\n<tool_call>\n{function(city='Oslo')}{CLOSERS}",
        REQUIRED,
        calling(OSLO, reasoning="Hm."),
    ),
    ("qwen-xml", f"</think>{function(city='Bern')}{CLOSERS}", {}, calling(BERN)),
    (
        "qwen-xml",
        f"</think><tool_call>\n{function(city='Oslo')}</function>\n<tool_call>\n{function(city='Bern')}{CLOSERS}",
        {},
        calling(OSLO, BERN),
    ),
    (
        "qwen-xml",
        "</think><tool_call>\n" + function(tags=["a", "b"], more={"k": True}, unit=2, size="1e999") + CLOSERS,
        {},
        calling(("weather", {"tags": ["a", "b"], "more": {"k": True}, "unit": 2, "size": float("inf")})),
    ),
    (
        "qwen-xml",
        "</think><tool_call>\n"
        + function(days=3, unit="open", city="Oslo").replace("</parameter>\n", "")
        + CLOSERS,
        {},
        calling(("weather", {"days": 3, "unit": "open", "city": "Oslo"})),
    ),
    ("granite", f"<|tool_call|>[{JSON_CALL}]", {}, calling(OSLO)),
    ("granite", f"<|tool_call|>[{JSON_CALL}, {JSON_CALL}]\n", REQUIRED, calling(OSLO, OSLO)),
    ("granite", "<think>Hm.</think><response>[1] So.</response>", {}, saying("[1] So.", "Hm.")),
    ("llama", LLAMA_CALL, {}, calling(OSLO)),
    ("llama", f"<|python_tag|>{LLAMA_CALL}; {LLAMA_CALL}\n<|eom_id|>", {}, calling(OSLO, OSLO)),
    ("llama", f"{LLAMA_CALL}\n\nI have asked.", {}, calling(OSLO, content="I have asked.")),
    ("llama", LLAMA_CALL, NUMBER, calling(OSLO)),
    ("llama", '{"name": "Bob"}', {}, saying('{"name": "Bob"}')),
    ("llama", LLAMA_CALL, NO_TOOLS, saying(LLAMA_CALL)),
    (
        "deepseek",
        "Hm.</think><｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n"
        '```json\n{"city": "Oslo"}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>',
        REQUIRED,
        calling(OSLO, reasoning="Hm."),
    ),
    ("mistral", 'Oh.[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}\n', {}, calling(OSLO, content="Oh.")),
    ("mistral", "[TOOL_CALLS]now[CALL_ID]a1b2c3d4e[ARGS]{} Done.", {}, calling(("now", {}), content="Done.")),
    (
        "glm",
        "\n<think>Hm.</think>\n<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>12</arg_value>\n"
        "<arg_key>days</arg_key>\n<arg_value>12</arg_value>\n</tool_call><|observation|>",
        {},
        calling(("weather", {"city": "12", "days": 12}), reasoning="Hm."),
    ),
    *(
        (
            "gpt-oss",
            f"{ANALYSIS}<|channel|>{channel} to=functions.weather "
            '<|constrain|>json<|message|>{"city":"Oslo"}<|call|>',
            keys,
            calling(OSLO, reasoning="Hm."),
        )
        for channel in ("commentary", "analysis")
        for keys in ({}, REQUIRED)
    ),
    ("gpt-oss", f"{ANALYSIS}<|channel|>final<|message|>北京 🦀", NO_TOOLS, saying("北京 🦀", "Hm.")),
    ("gpt-oss", f'{ANALYSIS}<|channel|>final<|message|>{{"v": 3}}', NUMBER, saying('{"v": 3}', "Hm.")),
]


class Stage:
    """One server with a reciting model of each family."""

    def __init__(self, server, reciters):
        self.server = server
        self._reciters = reciters
        self._client = server.openai()

    def tokenize(self, family, messages, **keys):
        status, body = self.server.ask_gateway("/tokenize", {"model": family, "messages": messages, **keys})
        assert status == 200, body
        return json.loads(body)["tokens"]

    def ask(self, family, answer, later_messages=(), extra_body=None, **keys):
        """The model prefers `answer`. A "¦" in it ends a token. Returns the parts that a client gets."""
        keys = {"tools": TOOLS} | keys
        prompt_keys = {key: keys[key] for key in ("tools", "tool_choice") if keys.get(key)} | (
            extra_body or {}
        )

        def messages(script):
            return [{"role": "user", "content": script}, *later_messages]

        script = self._reciters[family].aligned_script(
            answer.split("¦"), lambda script: self.tokenize(family, messages(script), **prompt_keys)
        )
        keys = {"temperature": 0, "max_tokens": 300, "extra_body": extra_body} | keys
        whole, chunks = (
            self._client.chat.completions.create(
                model=family, messages=messages(script), stream=stream, **keys
            )
            for stream in (False, True)
        )
        parts = _join([whole.choices[0].message], whole.choices[0].finish_reason)
        choices = [chunk.choices[0] for chunk in chunks]
        assert _join([choice.delta for choice in choices], choices[-1].finish_reason) == parts
        return parts


def _join(messages, finish_reason):
    reasoning = "".join(getattr(each, "reasoning_content", None) or "" for each in messages)
    content = "".join(each.content or "" for each in messages)
    calls = []
    for piece in (call.function for each in messages for call in each.tool_calls or ()):
        if piece.name:
            calls.append([piece.name, ""])
        calls[-1][1] += piece.arguments or ""
    if finish_reason == "tool_calls":
        assert not any(re.search("Infinity|NaN", text) for _, text in calls)
        calls = [(name, json.loads(text)) for name, text in calls]
    return reasoning, content, calls, finish_reason


def write_models(folder):
    corpus = [answer for _, answer, _, _ in CASES]
    reciters = {}
    for name, (template, ends, special, added) in FAMILIES.items():
        tokens = special.split(), added.split(), ends.split()
        reciters[name] = Reciter(folder / name, published(template), *tokens, corpus)
    settings = {"platform": "cpu", "enforce_eager": True, "max_num_seqs": 2}
    write_repository(folder / "models", **{name: {"model": folder / name, **settings} for name in FAMILIES})
    return reciters


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    reciters = write_models(folder)
    with Server("--model-repository", folder / "models", openai=True) as server:
        # Each model gets the harness's whole patience.
        for count in range(len(FAMILIES)):
            wait_for(lambda count=count: server.output.count("] loaded on") > count)
        yield Stage(server.wait_until_ready(), reciters)
        assert "Traceback" not in server.output


@pytest.mark.parametrize(("family", "answer", "keys", "expected"), CASES, ids=range(len(CASES)))
def test_a_natural_answer_is_allowed_and_read(stage, family, answer, keys, expected):
    assert stage.ask(family, answer, **keys) == expected


@pytest.mark.parametrize("tools", [TOOLS, openai.omit], ids=["tools", "no tools"])
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "array", "items": {"type": "integer"}, "uniqueItems": True}, "[1, 2]"),
        ({"type": "string", "format": "path"}, '"/a"'),
        ({"propertyNames": {"type": "string"}, "additionalProperties": {"type": "integer"}}, '{"a": 1}'),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, '"a"'),
        ({"type": "string", "pattern": "^(?!\\.)[a-z.]+$"}, '"a.b"'),
        ({"const": "a <|im_end|> b"}, '"a <|im¦_end|> b"'),
        ({"const": "a <tool_call> b"}, '"a <tool¦_call> b"'),
    ],
)
def test_everyday_schemas_give_an_answer_of_their_shape(stage, schema, value, tools):
    answer = f'{{"v": {value}}}'
    assert stage.ask("qwen", answer, tools=tools, **format_of(schema)) == saying(answer.replace("¦", ""))


def test_a_call_that_is_cut_short_ends_with_length(stage):
    *_, calls, finish_reason = stage.ask("qwen", CALL.replace("Oslo", "z" * 100), max_tokens=60)
    assert ([name for name, _ in calls], finish_reason) == (["weather"], "length")


@pytest.mark.parametrize(
    ("written", "answer", "expected"),
    [
        ("1, 2,", " 3.", saying(" 3.")),
        ("<think>\nLet me", " see.\n</think>\n\nFour.", saying("Four.", " see.")),
    ],
)
def test_the_last_message_is_continued(stage, written, answer, expected):
    keys = {"continue_final_message": True, "add_generation_prompt": False}
    assert stage.ask("qwen", answer, [{"role": "assistant", "content": written}], keys) == expected


@pytest.mark.parametrize("arguments", ['{"city": "Oslo"}', '{"city": "Os'])
@pytest.mark.parametrize("family", FAMILIES)
def test_an_earlier_call_reaches_the_prompt(stage, family, arguments):
    call = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    history = [
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "sleet"},
    ]
    tokens = stage.tokenize(family, history)
    _, body = stage.server.ask_gateway("/detokenize", {"model": family, "tokens": tokens})
    assert re.search(r"Weather\?.*weather.*Os.*sleet", json.loads(body)["prompt"], re.DOTALL)


def test_tools_that_the_template_cannot_list_are_refused(stage):
    with pytest.raises(openai.BadRequestError, match="no place for 'tools'"):
        stage.server.openai().chat.completions.create(
            model="deepseek", messages=[{"role": "user", "content": "Hi"}], tools=TOOLS
        )
