"""Whatever model.json or a request's parameters hold, the only errors are those meant for the user."""

import json
from contextlib import suppress

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from npu_runtime import ConfigError, InvalidRequestError, SamplingParams, UnsupportedRequestError
from npu_runtime.config import (
    METHODS,
    CompilationConfig,
    EngineConfig,
    SpeculativeConfig,
    local_folder,
    read_config,
    vllm_keys,
)
from npu_runtime.request_limits import DEFAULT_LIMITS, RequestLimits
from npu_runtime.sampling.structure import Structure

EXAMPLES = pytest.mark.parametrize("examples", [100, pytest.param(3000, marks=pytest.mark.full)])
# JSON can spell NUL and half of a surrogate pair.
TEXTS = st.text(st.characters() | st.sampled_from("\0\ud800\udcff~/., "), max_size=8)
WORDS = st.sampled_from([*METHODS, "true", "auto", "BF16", "1", "-1", "0.5", "nan", "1e999", "~\0", "{}"])
SCALARS = st.none() | st.booleans() | st.integers() | st.just(10**400) | st.floats() | TEXTS | WORDS
VALUES = SCALARS | st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=5,
)


def objects(kind, *other_keys, valid=(), **nested):
    """A few keys on top of a valid object, so that the later checks are reached too."""
    keys = [field.alias or name for name, field in kind.model_fields.items()]
    pairs = st.tuples(st.sampled_from([*keys, *other_keys]), VALUES) | st.tuples(TEXTS, SCALARS)
    for key, values in nested.items():
        pairs |= st.tuples(st.just(key), values)
    return st.lists(pairs, min_size=1, max_size=3).map(lambda drawn: dict(valid) | dict(drawn))


@st.composite
def encoded(draw, values):
    text = json.dumps(draw(values)).encode(draw(st.sampled_from(["utf-8", "utf-16"])))
    if draw(st.integers(0, 3)):
        return text
    place = draw(st.integers(0, len(text)))
    return text[:place] + draw(st.binary(max_size=4)) + text[place + draw(st.integers(0, 99)) :]


SETTINGS = objects(
    EngineConfig,
    "headless",
    *vllm_keys.MOVED,
    *vllm_keys._OLDER_SPECULATION,
    valid={"model": "m"},
    model=TEXTS | WORDS,
    compilation_config=objects(CompilationConfig),
    speculative_config=objects(SpeculativeConfig, valid={"method": "mtp"}),
    request_limits=objects(RequestLimits),
)
PARAMETERS = objects(
    SamplingParams,
    "guided_decoding",
    logit_bias=st.dictionaries(WORDS, SCALARS, max_size=2),
    structured_outputs=objects(Structure) | objects(Structure).map(json.dumps),
)


@EXAMPLES
def test_any_model_json(examples, tmp_path):
    @settings(max_examples=examples)
    @given(encoded(SETTINGS) | encoded(VALUES) | st.binary())
    @example(b'{"model": "~\\u0000"}')
    @example(b'{"model": "m", "device_ids": ' + b"[" * 900 + b"]" * 900 + b"}")
    @example(b'{"model": "m", "seed": ' + b"9" * 5000 + b"}")
    def check(content):
        (tmp_path / "model.json").write_bytes(content)
        with suppress(ConfigError):
            local_folder(read_config(tmp_path / "model.json").model)

    check()


@EXAMPLES
def test_any_sampling_parameters(examples, load):
    intake = load(enforce_eager=True)._engine.intake

    @settings(max_examples=examples)
    @given(encoded(PARAMETERS) | encoded(VALUES) | st.binary())
    @example(b'{"structured_outputs": {"regex": "\\ud800"}}')
    @example(b'{"structured_outputs": {"json": {"a": ' + b"[" * 900 + b"]" * 900 + b"}}}")
    def check(content):
        with suppress(InvalidRequestError, UnsupportedRequestError):
            keys = DEFAULT_LIMITS.read_parameters(content, "parameters")
            intake.accept("the", SamplingParams.model_validate(keys))

    check()
