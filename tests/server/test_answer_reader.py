"""Reasoning and tool calls in Qwen's formats."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from npu_runtime.gateway.reader import AnswerReader
from npu_runtime.gateway.tools import Tools

PROPERTIES = {
    "zip": {"$ref": "#/$defs/zip"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "level": {"enum": ["1", "2"]},
}
TOOLS = Tools({"f": {"properties": PROPERTIES, "$defs": {"zip": {"type": "string"}}}}, [], several=True)
CALL = '<tool_call>\n{"name": "f", "arguments": {"city": "北京"}}\n</tool_call>'
VALUES = {
    "zip": "12345",
    "note": "null",
    "level": "1",
    "days": "3",
    "metric": "True",
    "hours": "[1, 2]",
    "x": "NaN",
}
TAGGED = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in VALUES.items())
TYPED = VALUES | {"note": None, "days": 3, "metric": True, "hours": [1, 2]}
FRAGMENTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", CALL, "<", "</t", "\n", " ", "a"]


def read(pieces, tools=TOOLS, is_thinking=False):
    reader = AnswerReader(tools, is_thinking, may_think=True)
    deltas = [reader.feed(piece, place == len(pieces) - 1) for place, piece in enumerate(pieces)]
    calls = [(call.name, json.loads(call.arguments)) for delta in deltas for call in delta.calls]
    return "".join(each.reasoning for each in deltas), "".join(each.content for each in deltas), calls


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" a < b <think>\n", ("", " a < b <think>\n", [])),
        ("<think>\nWhy?\n</think>\n\nSo.", ("Why?", "So.", [])),
        ("<think>\nCut o", ("Cut o", "", [])),
        (f"One moment.\n{CALL}\n{CALL}", ("", "One moment.", [("f", {"city": "北京"})] * 2)),
        (f"<tool_call>\n<function=f>\n{TAGGED}</function>\n</tool_call>", ("", "", [("f", TYPED)])),
        ('<tool_call>\n{"name": "f", "argu', ("", '<tool_call>\n{"name": "f", "argu', [])),
    ],
)
def test_an_answer_is_split(text, expected):
    assert read([text]) == read(list(text)) == expected


def test_without_tools_a_call_is_text_and_without_parallel_calls_one_is_kept():
    assert read([CALL], tools=None) == ("", CALL, [])
    assert len(read([CALL * 2], Tools(TOOLS.schemas, [], several=False))[2]) == 1


@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=10).map("".join),
    st.sets(st.integers(0, 150)),
    st.booleans(),
)
def test_the_cuts_make_no_difference(text, cuts, is_thinking):
    pieces = [text[begin:end] for begin, end in pairwise([0, *sorted(cuts), None])]
    assert read(pieces, is_thinking=is_thinking) == read([text], is_thinking=is_thinking)
