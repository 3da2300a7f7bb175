"""An answer that ends with `tool_calls` fits its schemas, whichever allowed tokens the model chooses."""

import json
import random

import jsonschema
import pytest

from npu_runtime import SamplingParams
from npu_runtime.chat.answer import AnswerPlan
from npu_runtime.chat.reader import ReadingRules
from npu_runtime.sampling.markers import Markers
from tests.chat.answering import EVERY_FORMAT, FORMATS, MARKER_TOKENS, RefusedError, in_full, write_calls


def closed(properties, *required, **keys):
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
        **keys,
    }


SCHEMAS = {
    "get": closed(
        {"code": {"type": "string", "pattern": "^[A-C]{2}\\d$"}, "on": {"type": "boolean"}}, "code"
    ),
    "get_all": closed(
        {
            "short": {"type": "string", "minLength": 2, "maxLength": 4},
            "count": {"type": "integer", "minimum": 3, "maximum": 12},
            "share": {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
            "level": {"enum": [1, 2, "open", None, [True]]},
        },
        "short",
        "count",
    ),
    "nest": closed(
        {
            "tree": {"$ref": "#/$defs/tree"},
            "pair": {"type": "array", "prefixItems": [{"const": "a"}, {}], "maxItems": 2},
        },
        "tree",
        **{"$defs": {"tree": closed({"up": {"anyOf": [{"$ref": "#/$defs/tree"}, {"type": "null"}]}}, "up")}},
    ),
    "mixed": {
        "properties": {
            "either": {"anyOf": [{"type": "string", "pattern": "^x"}, {"type": "integer", "minimum": 5}]},
            "maybe": {"type": ["string", "null"], "format": "date"},
            "list": {"type": "array", "items": {"type": "string"}, "minItems": 1, "maxItems": 2},
        },
        "additionalProperties": {"type": "integer"},
        "anyOf": [{"required": ["either"]}, {"required": ["list"]}],
    },
    "map": {"patternProperties": {"^n": {"type": "null"}}, "additionalProperties": False, "maxProperties": 2},
    "both": {
        "allOf": [
            {"properties": {"a": {"minimum": 2}}},
            closed({"a": {"type": "integer", "maximum": 3}}, "a"),
        ]
    },
    "nothing": closed({}),
}
SCHEMAS = json.loads(json.dumps(SCHEMAS))
VALID = {
    "get": {"on": True, "code": "AB1"},
    "get_all": {"level": "open", "share": 0.5, "count": 12, "short": "é\n"},
    "nest": {"pair": ["a", {"k": [1]}], "tree": {"up": {"up": None}}},
    "mixed": {"other": 4, "maybe": "2024-02-29", "list": ["</tool_call>}", "]"], "either": 7},
    "map": {"no": None},
    "both": {"a": 3},
    "nothing": {},
}


def check_walks(speaker, name, count):
    """Walks until `count` answers have ended with calls."""
    chat_format = FORMATS[name]
    own = " ".join(chat_format.calls.texts + chat_format.reasoning.texts)
    calls = [write_calls(chat_format, call) for call in VALID.items()]
    signs = [*filter(own.__contains__, MARKER_TOKENS), *"\"'}],x7\n", "None", "null"]
    if chat_format.calls.is_json:
        signs += ['{"arguments": {"code": "AB1"}', ', "name": "get"', '{"name": "nothing"}']
    if chat_format.calls.tags:
        signs += chat_format.calls.tags.implied_ends
    # The endings of valid calls let a walk find its way out of a value.
    endings = [call[place:] for call in calls[:4] for place in range(1, len(call)) if call[place] in '<\n"}']
    whole = 0
    for seed in range(20 * count):
        source = random.Random(seed)
        choice = source.choice(["auto", "auto", "required"])
        plan = speaker.plan(name, SCHEMAS, source.choice(["", "", "<think>"]), choice, max_tokens=400)
        answer = speaker.walk(plan, source, [signs, calls, endings])
        assert answer.finish_reason != "stop" or (choice == "auto" and not answer.raw_calls), answer.text
        if answer.finish_reason == "tool_calls":
            whole += 1
            for called, arguments in answer.calls:
                jsonschema.validate(
                    arguments, SCHEMAS[called], format_checker=jsonschema.FormatChecker(["date"])
                )
        elif answer.finish_reason == "length":
            # The reader also says so of a call that it finds wrong, which the grammar should have prevented.
            # Only a call within open reasoning is beyond the grammar.
            is_unchecked = choice == "required" and answer.reasoning and not answer.raw_calls
            assert is_unchecked or len(speaker.encode(answer.text)) > 150, answer.text
        if whole == count:
            return
    pytest.fail(f"only {whole} walks ended with calls")


@pytest.mark.parametrize("name", ["hermes", "llama", "qwen_xml", "gpt_oss"])
def test_random_walks_end_in_valid_calls(speaker, name):
    check_walks(speaker, name, 2)


@pytest.mark.full
@pytest.mark.parametrize("markers_are", ["special", "added", "ordinary"])
@pytest.mark.parametrize("name", FORMATS)
def test_many_random_walks_end_in_valid_calls(speaker_with, name, markers_are):
    check_walks(speaker_with(markers_are), name, 30)


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_valid_arguments_may_come_in_any_order(speaker_with, name):
    speaker = speaker_with("added")
    text = write_calls(FORMATS[name], *VALID.items())
    assert speaker.recite(speaker.plan(name, SCHEMAS), text).calls == list(VALID.items())


@pytest.mark.parametrize("name", ["hermes", "qwen_xml", in_full("llama"), in_full("deepseek_v32")])
@pytest.mark.parametrize(
    "call",
    [
        ("get", {}),
        ("get", {"code": "AB"}),
        ("get", {"code": "AB1", "more": 1}),
        ("get_all", {"short": "abcde", "count": 3}),
        ("get_all", {"short": "ab", "count": 13}),
        ("nest", {"tree": {"up": {}}}),
        ("mixed", {"maybe": "2024-02-29"}),
        ("mixed", {"either": 7, "maybe": "2024-02-30"}),
        ("mixed", {"list": []}),
        ("map", {"n1": None, "n2": None, "n3": None}),
        ("both", {"a": 1}),
    ],
)
def test_a_call_that_has_begun_is_held_to_its_schema(speaker, name, call):
    with pytest.raises(RefusedError):
        speaker.recite(speaker.plan(name, SCHEMAS), write_calls(FORMATS[name], call))


@pytest.mark.parametrize("name", ["hermes", "qwen_xml"])
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "text"}, 1),
        ({"$ref": "#/$defs/missing"}, 1),
        ({"$ref": "https://example.invalid/schema"}, 1),
        ({"$ref": "#/properties/v"}, 1),
        ({"type": "string", "pattern": "("}, "a"),
        ({"type": "string", "pattern": "^(a)\\1\\b$", "maxLength": 2}, "aa"),
        ({"type": "string", "minLength": 3, "maxLength": 2}, "abc"),
        ({"type": "string", "minLength": 1, "maxLength": 100_000}, "abc"),
        ({"type": "integer", "minimum": "1", "maximum": 1e300, "required": True}, 1),
        ({"type": "array", "items": [{"type": "integer"}], "additionalItems": False}, [1]),
        ({"type": "array", "minItems": 1, "maxItems": 2**53}, [1]),
        ({"allOf": [{"anyOf": [{"minimum": each} for each in range(9)]}] * 9}, 9),
        ({"type": "number", "maximum": float("inf"), "enum": None}, 1),
        ("string", "a"),
    ],
)
def test_what_cannot_be_compiled_leaves_the_rest_enforced(speaker, name, schema, value):
    plan = speaker.plan(name, {"f": closed({"v": schema, "n": {"type": "integer"}}, "v", "n")})
    call = ("f", {"v": value, "n": 1})
    assert speaker.recite(plan, write_calls(FORMATS[name], call)).calls == [call]
    with pytest.raises(RefusedError):
        speaker.recite(plan, write_calls(FORMATS[name], ("f", {"v": value, "n": "one"})))


@pytest.mark.parametrize("name", ["hermes", "qwen_xml"])
@pytest.mark.parametrize(
    ("bounds", "valid", "wrong"),
    [({"exclusiveMinimum": 0, "maximum": 1}, 2.5e-05, 1e20), ({"minimum": 0.5}, 1e20, 1e-05)],
)
def test_a_number_with_bounds_may_have_an_exponent(speaker, name, bounds, valid, wrong):
    plan = speaker.plan(name, {"f": closed({"v": {"type": "number", **bounds}})})
    call = ("f", {"v": valid})
    assert speaker.recite(plan, write_calls(FORMATS[name], call)).calls == [call]
    with pytest.raises(RefusedError):
        speaker.recite(plan, write_calls(FORMATS[name], ("f", {"v": wrong})))


@pytest.mark.parametrize("name", ["hermes", "glm_47"])
def test_an_object_may_have_more_properties_than_a_rule_has_bits(speaker, name):
    names = [f"p{number}" for number in range(70)]
    plan = speaker.plan(name, {"f": closed({name: {"type": "integer"} for name in names}, *names[:60])})
    arguments = dict.fromkeys(names[56:60] + names[69:] + names[:56], 1)
    assert speaker.recite(plan, write_calls(FORMATS[name], ("f", arguments))).calls == [("f", arguments)]
    del arguments["p3"]
    with pytest.raises(RefusedError):
        speaker.recite(plan, write_calls(FORMATS[name], ("f", arguments)))


@pytest.mark.full
@pytest.mark.parametrize("name", ["hermes", "llama", "qwen_xml"])
def test_an_agent_may_have_a_hundred_large_tools(speaker, name):
    def tool(number):
        kinds = [
            {"type": "string", "maxLength": 10 + number},
            {"type": "integer", "minimum": number},
            {"enum": ["a"]},
        ]
        return closed({f"key_{number}_{place}": kinds[place % 3] for place in range(45)})

    schemas = {f"tool_{number}": tool(number) for number in range(100)}
    assert len(json.dumps(schemas)) > 200_000
    plan = speaker.plan(name, schemas)
    call = ("tool_99", {"key_99_1": 99, "key_99_0": "text"})
    assert speaker.recite(plan, "<think>Hm, <b>.</think>" + write_calls(FORMATS[name], call)).calls == [call]
    with pytest.raises(RefusedError):
        speaker.recite(plan, write_calls(FORMATS[name], ("tool_99", {"key_99_1": 98})))


@pytest.mark.full
@pytest.mark.parametrize("name", ["hermes", "qwen_xml"])
@pytest.mark.parametrize(("tools", "properties"), [(1500, 1), (1, 1500), (72, 1)])
def test_many_alternatives_do_not_fail_an_answer(speaker, name, tools, properties):
    schemas = {
        f"t{tool}": {"properties": {f"k{tool}_{place}": {"type": "string"} for place in range(properties)}}
        for tool in range(tools)
    }
    plan = speaker.plan(name, schemas)
    call = ("t0", {"k0_0": "a", "other": "b"})
    assert speaker.recite(plan, write_calls(FORMATS[name], call, call)).calls == [call, call]
    if (name, tools) == ("hermes", 72):
        name_last = json.dumps({"arguments": call[1], "name": "t0"})
        assert speaker.recite(plan, f"<tool_call>{name_last}").calls == [call]


def structured(**structure):
    return AnswerPlan(SamplingParams(structured_outputs=structure, max_tokens=200), ReadingRules(Markers()))


@pytest.mark.parametrize(
    ("schema", "valid", "wrong"),
    [
        ({"type": "array", "items": {"type": "integer"}, "uniqueItems": True}, [1, 2], ["a"]),
        *(({"type": "string", "format": each}, "a", 1) for each in ("path", "binary", "uuid4", "password")),
        (
            {"propertyNames": {"type": "string"}, "additionalProperties": {"type": "integer"}},
            {"a": 1},
            {"a": "b"},
        ),
        (
            {"propertyNames": {"enum": ["a.", "b"]}, "additionalProperties": {"type": "integer"}},
            {"b": 1},
            {"ax": 1},
        ),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, "a", 1),
        ({"type": "string", "pattern": "^(?!\\.)(?!.*(\\.)\\.)[a-z.]+$"}, "a.b", "A"),
        ({"type": "string", "pattern": "^(a)\\1$", "maxLength": 2}, "aa", "aaa"),
        ({"patternProperties": {"^(?!x)[a-z]+$": {}}, "additionalProperties": False}, {"a": 1}, {"A": 1}),
        ({"type": "integer", "minimum": 0, "maximum": 2**63 - 1}, 2**62, -1),
        ({"type": "number", "minimum": -1.7976931348623157e308}, 2.5, "a"),
        ({"oneOf": [{"type": "integer"}, {"type": "number", "maximum": 0}]}, 1, 0.5),
        (
            {"type": "object", "properties": {"title": {"const": {"title": 1}}}},
            {"title": {"title": 1}},
            {"title": {}},
        ),
    ],
)
def test_everyday_schemas_are_enforced_as_far_as_they_can_be(speaker, schema, valid, wrong):
    whole = {"type": "object", "properties": {"v": schema}, "required": ["v"]}
    tool_plan = speaker.plan("hermes", {"f": whole}, choice="required")
    for plan, write in (
        (structured(json=whole), json.dumps),
        (tool_plan, lambda arguments: write_calls(FORMATS["hermes"], ("f", arguments))),
    ):
        assert speaker.recite(plan, write({"v": valid})).finish_reason != "length"
        with pytest.raises(RefusedError):
            speaker.recite(plan, write({"v": wrong}))


@pytest.mark.parametrize("markers_are", ["special", "added"])
@pytest.mark.parametrize("text", ["a <|im_end|> b", "a <tool_call> b", "</s>", "[ARGS]"])
def test_a_structure_may_spell_an_added_token(speaker_with, markers_are, text):
    speaker = speaker_with(markers_are)
    regex = text.replace("|", r"\|").replace("[", r"\[")
    for structure, expected in (
        ({"json": {"const": text}}, json.dumps(text)),
        ({"regex": regex}, text),
        ({"choice": [text]}, text),
    ):
        answer = speaker.walk(structured(**structure), random.Random(0), [MARKER_TOKENS])
        assert (answer.content, answer.finish_reason) == (expected, "stop")


def test_a_skipped_token_is_allowed_only_where_a_grammar_names_it_or_it_ends_the_answer(speaker):
    with pytest.raises(RefusedError):
        speaker.recite(structured(regex=".*"), "a<|im_start|>")
    assert (
        speaker.recite(structured(grammar='start: /[a-z]+/ <|im_start|> "<b>"'), "a<|im_start|><b>").content
        == "a<b>"
    )
    plan = speaker.plan("hermes", stop_token_ids=speaker.encode("<|im_end|>"))
    assert speaker.recite(plan, "Hello<|im_end|>more").parts == ("", "Hello", [], "stop")
    with pytest.raises(RefusedError):
        speaker.recite(plan, '<tool_call>{"name": "weather", "arguments": {"city": "<|im_end|>')
