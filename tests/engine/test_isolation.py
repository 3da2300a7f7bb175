"""A request that is slow, huge or broken costs the others nothing."""

import threading
from itertools import count

import pytest

from npu_runtime import InvalidRequestError, NpuError, SamplingParams
from npu_runtime.engine.request import Request
from npu_runtime.engine.tokenizer import Tokenizer
from npu_runtime.request_limits import RequestLimits
from npu_runtime.sampling.matcher import GrammarMatcher
from tests.support import drafts, heads, timing
from tests.support.checkpoints import random_prompts

PLAIN = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True)
ALL_SLOW = "npu_runtime.engine.matchers._SLOW_SECONDS", -1
LETTERS = {"structured_outputs": {"regex": "[a-z]{20}"}, "max_tokens": 30}


def test_streams_and_prompts_go_on_while_a_grammar_is_stuck(load, monkeypatch):
    llm, guided, freed = load(), SamplingParams(temperature=0, **LETTERS), threading.Event()
    expected, expected_plain = llm.generate(["the", "a dog " * 20], [guided, PLAIN])
    stuck, allowed = llm.stream("the", guided), GrammarMatcher.allowed
    monkeypatch.setattr(*ALL_SLOW)
    monkeypatch.setattr(GrammarMatcher, "allowed", lambda matcher: freed.wait(60) and allowed(matcher))
    first = next(stuck)
    assert llm.generate("a dog " * 20, PLAIN) == [expected_plain]
    freed.set()
    second = next(stuck)
    assert len(second.token_ids) == 1
    assert first.text + second.text + "".join(part.text for part in stuck) == expected.text


@pytest.mark.parametrize(("seconds", "held"), [(0.0009, 0), (0.0019, 2), (0.0021, 8)])
def test_a_step_spends_a_bounded_time_on_grammars(load, monkeypatch, seconds, held):
    engine, readings = load()._engine, count(0, seconds)
    monkeypatch.setattr("time.thread_time", lambda: next(readings))
    for request in engine.intake.accept("the", SamplingParams(n=8, **LETTERS)):
        engine.add(request)
    assert len(engine.step()) == 8
    assert len(engine._matchers.paused) == held


def test_a_grammar_of_blank_lines_is_refused_at_once(load):
    """A quadratic search would outlast the test's time limit."""
    limits = RequestLimits(max_schema_bytes=1 << 22)
    params = SamplingParams.model_validate({"structured_outputs": {"grammar": "\n" * 10**6}}, context=limits)
    with pytest.raises(InvalidRequestError, match="must be in Lark"):
        load().generate("the", params)


@pytest.mark.parametrize("key", ["stop_token_ids", "allowed_token_ids", "stop", "bad_words", "logit_bias"])
def test_a_long_list_of_wrong_values_is_refused_at_its_first(key):
    with pytest.raises(InvalidRequestError) as refusal:
        SamplingParams(**{key: [-1] * 1000})
    assert str(refusal.value).count("cannot be") == 1
    assert refusal.value.__context__.error_count() <= 2


@pytest.mark.parametrize("form", [str, str.encode])
def test_countless_brackets_are_refused_unparsed(form):
    with pytest.raises(InvalidRequestError, match="opens 500002 brackets"):
        RequestLimits().read_parameters(form('{"stop": [' + "[]," * 500_000), "the parameters")


@pytest.mark.parametrize(("variant", "method"), [("llama", "eagle"), ("qwen3.5", "ngram")])
def test_sitting_steps_out_changes_no_answer(tiny, load, monkeypatch, tmp_path, variant, method):
    folder, settings = tiny(variant), {"method": method}
    if method == "eagle":
        folder = tmp_path / "model"
        _, settings = heads.add_head(tiny(variant), folder, method)
    params = [
        SamplingParams(seed=1, temperature=temperature, frequency_penalty=1, logprobs=1, **keys)
        for keys in (LETTERS, {"max_tokens": 30}, LETTERS | {"stop": "e"})
        for temperature in (0, 1)
    ]
    prompts = random_prompts(*range(10, 16))
    expected = load(folder, enforce_eager=True).generate(prompts, params)
    drafts.let_scripts_overrule_heads(monkeypatch)
    drafts.ignore_the_matchers_time(monkeypatch)
    timing.wait_for_slow_matchers(monkeypatch)
    fixed = settings | {"num_speculative_tokens": 3, "adaptive_depth": False}
    llm = load(folder, speculative_config=fixed, max_model_len=64, num_gpu_blocks_override=9)
    drafts.script(llm, monkeypatch, prompts, expected, 0.7)
    matchers, turns = llm._engine._matchers, count()
    release = matchers.release
    monkeypatch.setattr(*ALL_SLOW)
    monkeypatch.setattr(matchers, "release", lambda: [] if next(turns) % 3 else release())
    assert llm.generate(prompts, params) == expected
    assert llm.stats.preemptions > 0
    assert not matchers.paused
    assert llm.stats.kv_cache_usage == 0


def test_a_slow_grammar_that_leaves_no_token_fails_alone(load, monkeypatch):
    llm = load()
    monkeypatch.setattr(*ALL_SLOW)
    with pytest.raises(InvalidRequestError, match="leave no token"):
        llm.generate("the", SamplingParams(structured_outputs={"regex": "yz"}, bad_words=["z"]))
    assert llm.stats.running == 0
    assert llm.generate("the", PLAIN)[0].finish_reason == "length"


def test_a_fault_in_one_answer_fails_only_that_request(load, monkeypatch):
    llm = load()
    expected = llm.generate("the", PLAIN)[0]
    healthy = llm.stream("the", PLAIN)
    first = next(healthy)

    def panic(request, text):
        raise BaseException("as pyo3 raises it")

    monkeypatch.setattr(Request, "_apply_stop_strings", panic)
    with pytest.raises(NpuError, match="as pyo3"):
        llm.generate("a dog", SamplingParams(stop="x"))
    assert first.text + "".join(part.text for part in healthy) == expected.text


def test_a_prompt_far_too_long_is_refused_by_its_beginning(smollm, load, monkeypatch):
    llm, lengths, encode = load(smollm, max_model_len=4096, max_num_seqs=1), [], Tokenizer.encode
    monkeypatch.setattr(
        Tokenizer, "encode", lambda self, text: lengths.append(len(text)) or encode(self, text)
    )
    with pytest.raises(InvalidRequestError, match="too long: it has 300000 characters"):
        llm.generate("word " * 60_000)
    assert sum(lengths) < 40_000
    (few_long_tokens,) = llm._engine.intake.accept(" internationally" * 4000, PLAIN)
    assert few_long_tokens.sequence.prompt_len == 4000
