"""The guard's outlines of requests, against what Python's JSON parser and protobuf find in them."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2

from npu_runtime.serving.guard.json_outline import MOST_DEPTH, MOST_KEYS, JsonOutline
from npu_runtime.serving.guard.limits import RefusedError
from npu_runtime.serving.guard.message_outline import MessageOutline

TEXTS = st.text('"\\[]{}:,u0é中\n', max_size=8)
VALUES = st.recursive(
    TEXTS | st.integers(0, 9),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=12,
)
PIECE_SIZES = st.integers(1, 40)
SEEDED = settings(derandomize=True, max_examples=60, deadline=None)


def outline_of(text, piece_size, beginning=""):
    outline = JsonOutline()
    outline.feed(beginning.encode())
    content = text.encode()
    for start in range(0, len(content), piece_size):
        outline.feed(content[start : start + piece_size])
    return outline


def members(value):
    return list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []


def depth_of(value):
    return isinstance(value, dict | list) + max(map(depth_of, members(value)), default=0)


def keys_in(value):
    return (len(value) if isinstance(value, dict) else 0) + sum(map(keys_in, members(value)))


@SEEDED
@given(VALUES, PIECE_SIZES)
def test_depth_is_exact_however_the_body_is_cut(value, piece_size):
    room = MOST_DEPTH - depth_of(value)
    outline_of(json.dumps(value), piece_size, "[" * room)
    with pytest.raises(RefusedError, match="nested"):
        outline_of(json.dumps(value), piece_size, "[" * (room + 1))


@settings(SEEDED, max_examples=15)
@given(VALUES, PIECE_SIZES)
def test_keys_are_counted_exactly_however_the_body_is_cut(value, piece_size):
    room = MOST_KEYS - keys_in(value)
    outline_of(json.dumps(value), piece_size, '{"a":' + '1,"a":' * (room - 1))
    with pytest.raises(RefusedError, match="keys"):
        outline_of(json.dumps(value), piece_size, '{"a":' + '1,"a":' * room)


@SEEDED
@given(st.lists(TEXTS, max_size=9), st.lists(st.integers(1, 999), max_size=4), PIECE_SIZES)
def test_a_shape_counts_only_beside_inline_data(texts, shape, piece_size):
    elements = 1
    for size in shape:
        elements *= size
    inline = {"data": [*texts, "shape", [7], {}], "parameters": {"shape": [3]}, "shape": shape}
    in_shared_memory = {"name": "data", "shape": [10**9], "parameters": {"data": 1}}
    request = {"inputs": [in_shared_memory, inline, in_shared_memory, inline]}
    assert outline_of(json.dumps(request, indent=1), piece_size).inline_elements == 2 * elements


@SEEDED
@given(TEXTS, st.booleans())
def test_escapes_never_count_for_more_than_their_text(text, ensure_ascii):
    outline = outline_of(json.dumps(text, ensure_ascii=ensure_ascii), 1000)
    assert outline.content_bytes <= len(text.encode())
    assert outline.content_bytes >= len(text) - 4 * text.count("\\u")


@SEEDED
@given(TEXTS, st.booleans(), st.booleans(), PIECE_SIZES)
def test_a_message_is_understood_in_any_order_and_however_it_is_cut(model, classes, name_first, piece_size):
    request = service_pb2.ModelInferRequest(id="1", raw_input_contents=[b"\x0eclassification" * 20, b""])
    request.outputs.add(name="a_classification").parameters[
        "classification" if classes else "a"
    ].int64_param = 1
    parts = [request.SerializeToString(), service_pb2.ModelInferRequest(model_name=model).SerializeToString()]
    message = b"".join(parts[::-1] if name_first else parts)
    outline = MessageOutline()
    for start in range(0, len(message), piece_size):
        outline.feed(message[start : start + piece_size])
    assert (outline.model, outline.asks_for_classes) == (model, classes)
