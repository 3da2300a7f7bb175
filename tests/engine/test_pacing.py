"""Prompts beside streams: the pacer on hardware whose times are made up, and the engine's use of it."""

import random
from itertools import pairwise
from typing import NamedTuple

import pytest

from npu_runtime import SamplingParams
from npu_runtime.engine.pacer import Load, Pacer
from tests.support import timing
from tests.support.checkpoints import random_prompts


class Hardware(NamedTuple):
    decode: float
    eager: float  # what a step with a prompt costs before its first token
    per_token: float
    max_tokens: int

    def seconds(self, prompt_tokens):
        return self.eager + self.per_token * prompt_tokens if prompt_tokens else self.decode


ON_EACH = pytest.mark.parametrize(
    "hardware",
    [
        pytest.param(Hardware(0.5, 0.55, 0.1, 512), id="a large model on a CPU"),
        pytest.param(Hardware(0.02, 0.03, 0.003, 512), id="a small model on a CPU"),
        pytest.param(Hardware(0.02, 0.04, 0.0003, 2048), id="an NPU"),
        pytest.param(Hardware(0.005, 0.15, 0.0001, 2048), id="an NPU behind a slow host"),
    ],
)


def prefill(hardware, load, tokens, disturbed_step=None, pacer=None):
    """The prompt tokens of each step until these are done, on an engine that has served a short prompt."""
    pacer, steps = pacer or Pacer(hardware.max_tokens), []
    pacer.record(Load(0, 1, True), 20, 3 * hardware.seconds(20))
    pacer.record(load, 0, hardware.decode)
    while tokens:
        steps.append(min(pacer.allowance(load), hardware.max_tokens - load.decoding, tokens))
        pacer.count(load, steps[-1])
        pacer.record(
            load, steps[-1], hardware.seconds(steps[-1]) * (50 if len(steps) == disturbed_step else 1)
        )
        tokens -= steps[-1]
    return steps


@ON_EACH
@pytest.mark.parametrize("disturbed_step", [None, 7, 8])
def test_a_long_prompt_leaves_short_gaps_and_still_gets_on(hardware, disturbed_step):
    steps = prefill(hardware, Load(4, 1, False), 30_000, disturbed_step)
    seconds = list(map(hardware.seconds, steps))
    assert max(seconds) <= 1.3 * max(8 * hardware.decode, 2 * hardware.eager)
    assert steps.count(0) > 0.6 * len(steps)
    alone = sum(map(hardware.seconds, prefill(hardware, Load(0, 1, False), 30_000)))
    assert sum(seconds) < 2 * alone


@ON_EACH
@pytest.mark.parametrize("load", [Load(0, 1, False), Load(4, 9, True)], ids=["idle", "one batch"])
def test_where_no_stream_is_interrupted_chunks_are_whole(hardware, load):
    room = hardware.max_tokens - load.decoding
    assert prefill(hardware, load, 5 * room) == [room] * 5


@ON_EACH
def test_a_backlog_is_worked_off_at_nearly_full_speed(hardware):
    paced, alone = (
        sum(map(hardware.seconds, prefill(hardware, Load(streams, 40, False), 200_000))) for streams in (4, 0)
    )
    assert paced < 1.07 * alone


def test_chunks_recover_when_the_host_becomes_slower():
    pacer, load = Pacer(2048), Load(4, 1, False)
    prefill(Hardware(0.005, 0.15, 0.0001, 2048), load, 4000, pacer=pacer)
    steps = prefill(Hardware(0.005, 0.9, 0.0001, 2048), load, 30_000, pacer=pacer)
    assert max(steps[-6:]) > 1000


def test_a_prompt_after_a_quiet_spell_does_not_wait():
    pacer, load = Pacer(512), Load(4, 1, False)
    allowed = []
    for prompt_tokens in (10, 0, 0, 0):
        pacer.count(load, prompt_tokens)
        allowed.append(pacer.allowance(load) > 0)
    assert allowed == [False, False, True, True]


def start(engine, prompt_len, max_tokens):
    (prompt,) = random_prompts(prompt_len)
    (request,) = engine.intake.accept(prompt, SamplingParams(max_tokens=max_tokens, ignore_eos=True))
    engine.add(request)
    return request


def test_a_stream_gets_a_token_in_every_step_while_a_prompt_is_cut_up(load):
    engine = load()._engine
    stream = start(engine, 3, 600)
    engine.step()
    long, computed = start(engine, 500, 5), [0]
    while not long.has_output:
        assert stream in engine.step()
        computed.append(long.sequence.num_computed)
    chunks = [later - earlier for earlier, later in pairwise(computed)]
    assert chunks[0] == 16
    assert all(chunks[::3])
    assert not any(chunks[1::3] + chunks[2::3])


def test_answers_that_share_a_prompt_are_no_backlog(load):
    engine = load()._engine
    start(engine, 3, 600)
    engine.step()
    for request in engine.intake.accept(*random_prompts(500), SamplingParams(n=8)):
        engine.add(request)
    assert engine._load() == Load(decoding=1, prefills=1, is_one_batch=False)


def test_many_prompts_of_one_call_are_no_backlog_and_are_paced_only_beside_others(load):
    engine = load()._engine
    stream = start(engine, 3, 600)
    engine.step()
    for prompt in random_prompts(*[50] * 6):
        (request,) = engine.intake.accept(prompt, SamplingParams())
        request.is_bulk = True
        engine.add(request)
    assert engine._load() == Load(decoding=1, prefills=1, is_one_batch=False, is_bulk=True)
    others = [start(engine, 50, 5) for _ in range(2)]
    assert engine._load() == Load(decoding=1, prefills=2, is_one_batch=False)
    for request in (stream, *others):
        engine.remove(request)
    assert engine._load().is_one_batch


@ON_EACH
def test_bulk_prompts_leave_shorter_gaps_and_still_get_on(hardware):
    steps = prefill(hardware, Load(4, 1, False, is_bulk=True), 30_000)
    shortest = hardware.seconds(16)
    assert max(map(hardware.seconds, steps)) <= shortest + max(0.05, 2 * shortest)
    alone = sum(map(hardware.seconds, prefill(hardware, Load(0, 1, False), 30_000)))
    assert sum(map(hardware.seconds, steps)) < 3 * alone


def test_most_steps_only_decode_when_a_request_arrives_before_each(load, monkeypatch):
    timing.pace_by_made_up_times(monkeypatch)
    engine, source = load(max_num_seqs=32, enable_prefix_caching=False)._engine, random.Random(0)
    requests = []
    for _ in range(90):
        requests.append(start(engine, source.choice([5, 20, 20, 100]), 12))
        engine.step()
    stats = engine.stats
    assert stats.replayed_steps - stats.piecewise_steps >= 1.8 * (stats.eager_steps + stats.piecewise_steps)
    assert all(request.ended for request in requests[:10])


@pytest.mark.parametrize("variant", ["llama", "qwen3.5"])
@pytest.mark.parametrize("phase", range(3))
def test_beside_decoding_a_short_prompt_passes_a_long_one_within_three_steps(
    load, monkeypatch, variant, phase
):
    engine = load(variant)._engine
    # Chunks of 80 tokens, whatever this machine's speed is.
    monkeypatch.setattr("npu_runtime.engine.pacer._MIN_CHUNK_TOKENS", 80)
    monkeypatch.setattr(engine._pacer, "record", lambda *_: None)
    start(engine, 3, 600)
    engine.step()
    long = start(engine, 630, 5)
    for _ in range(1 + phase):
        engine.step()
    (short,) = engine.intake.accept([9] * 100, SamplingParams())
    engine.add(short)
    for _ in range(3):
        engine.step()
    assert short.has_output
    assert 80 < long.sequence.num_computed < 630
