"""Buffers that keep their contents, and steps that are launched before the last one's text is handled."""

import math
import random
import shutil
import sys
from dataclasses import fields

import pytest
import torch

from npu_runtime import NpuError, SamplingParams
from npu_runtime.platforms.cpu.platform import CpuPlatform
from npu_runtime.platforms.cuda.platform import CudaPlatform
from npu_runtime.platforms.registry import PLATFORMS
from npu_runtime.runner.buffers import StepBuffers
from npu_runtime.step import Purpose
from tests.emulator.memory import EmulatedMemory
from tests.emulator.runtime import Runtime
from tests.platforms.test_cuda import EmulatedGpu
from tests.support import drafts, timing
from tests.support.checkpoints import EOS, VOCAB_SIZE, edit_tensors, random_prompts

GREEDY = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)
OPTIONS = [
    {"temperature": 0},
    {"temperature": 0, "stop": ["e", "o", " "]},
    {"stop_token_ids": list(range(30)), "min_tokens": 3, "max_tokens": 50},
    {"top_k": 20, "repetition_penalty": 1.3, "logprobs": 2},
    {"presence_penalty": 1, "logit_bias": {7: 3}},
    {"temperature": 0, "bad_words": ["the"], "max_tokens": 4},
]


class AsynchronousCpu(CpuPlatform):
    """Takes the engine's path for devices, with arithmetic that is bit-exact."""

    is_asynchronous = True


@pytest.fixture(autouse=True)
def _asynchronous(monkeypatch):
    monkeypatch.setitem(PLATFORMS, "asynchronous", AsynchronousCpu)


@pytest.fixture
def _untimed(monkeypatch):
    """The traffic of `serve` follows the steps, so its seed fixes it only if no time steers them."""
    timing.pace_by_made_up_times(monkeypatch)
    drafts.ignore_the_matchers_time(monkeypatch)


def steps_of(llm):
    return llm.stats.eager_steps + llm.stats.replayed_steps


def serve(engine, seed, requests=40):
    """Requests come and some are cancelled, at random. Returns the prompt, parameters and output of each."""
    source, (shared,) = random.Random(seed), random_prompts(40)
    served, live, ran_ahead = [], {}, 0
    while len(served) < requests or engine.has_work:
        if len(served) < requests and source.random() < 0.25:
            prompt = shared[: source.choice([0, 0, 17, 40])]
            prompt += [source.randrange(VOCAB_SIZE) for _ in range(source.randint(1, 30))]
            keys = {"max_tokens": source.randint(1, 60), "seed": len(served)} | source.choice(OPTIONS)
            (request,) = engine.intake.accept(prompt, SamplingParams(**keys))
            engine.add(request)
            served.append((prompt, request.sequence.params, request))
            live[request] = None
        if live and source.random() < 0.03:
            engine.remove(cancelled := source.choice(list(live)))
            del live[cancelled]
        for request in engine.step() if engine.has_work else ():
            assert request in live
            assert request.error is None
            if request.ended:
                del live[request]
        ran_ahead += engine._in_flight is not None
    assert not live
    assert engine.stats.kv_cache_usage == 0
    return [(prompt, params, request.take_output()) for prompt, params, request in served], ran_ahead


@pytest.mark.usefixtures("_untimed")
@pytest.mark.parametrize(
    ("variant", "speculation", "seed"),
    [
        ("llama", None, 0),
        ("qwen3.5", {"method": "ngram", "prompt_lookup_min": 1}, 1),
        *(pytest.param("qwen3.5-moe", None, seed, marks=pytest.mark.full) for seed in range(2, 8)),
    ],
)
def test_random_traffic_that_runs_ahead_gives_each_request_its_own_answer(
    load, monkeypatch, variant, speculation, seed
):
    keys = {"num_gpu_blocks_override": 14, "max_model_len": 160, "max_num_batched_tokens": 40}
    llm = load(variant, platform="asynchronous", speculative_config=speculation, **keys)
    if speculation:
        source = random.Random(seed)
        monkeypatch.setattr(llm._engine.speculator._policy, "choose", lambda *_: source.choice([0, 0, 2]))
        monkeypatch.setattr("npu_runtime.speculation.search_pauses._SEQUENCES_PER_SKIPPED_STEP", 1)
    served, ran_ahead = serve(llm._engine, seed)
    assert min(ran_ahead, llm.stats.preemptions) > 0
    alone = load(variant, max_num_seqs=1, enable_prefix_caching=False, max_model_len=160)
    for prompt, params, output in served:
        (expected,) = alone.generate([prompt], params)
        if output.finish_reason:
            assert output == expected
        else:
            assert output.token_ids == expected.token_ids[: len(output.token_ids)]


@pytest.mark.usefixtures("_untimed")
def test_buffers_that_were_updated_equal_those_that_are_written_afresh(load, monkeypatch):
    sizes = {"compilation_config": {"cudagraph_capture_sizes": [2, 8]}}
    engine = load(num_gpu_blocks_override=14, max_model_len=160, **sizes)._engine
    runner, prepare, compared = engine.runner, engine.runner._prepare, []

    def prepare_and_compare(batch, depth):
        prepared = prepare(batch, depth)
        if prepared.graph and not batch.chunks:
            kept, seats = prepared.buffers, runner.seats
            steady, seats._steady = seats._steady, None
            fresh = StepBuffers(seats, kept._shape, prepared.graph.options).fill(batch, Purpose.SERVE)
            seats._steady = steady
            kept.upload(batch)
            for ours, theirs in ((prepared.step, fresh), (prepared.step.sampling, fresh.sampling)):
                for field in fields(ours):
                    value, expected = getattr(ours, field.name), getattr(theirs, field.name)
                    if field.name == "uniform" and not prepared.seating.options.random:
                        continue
                    if isinstance(value, torch.Tensor):
                        assert torch.equal(value, expected), field.name
                    elif isinstance(value, tuple | int):
                        assert value == expected, field.name
            compared.append(len(batch))
        return prepared

    monkeypatch.setattr(runner, "_prepare", prepare_and_compare)
    serve(engine, seed=0, requests=25)
    assert set(compared) >= {1, 2, 3, 4}
    assert engine.stats.preemptions > 0


@pytest.mark.parametrize(("platform", "launched"), [("cpu", [1, 2, 3, 4]), ("asynchronous", [1, 3, 4, 4])])
def test_a_device_starts_the_next_step_before_a_token_is_handed_out(load, platform, launched):
    llm = load(platform=platform)
    stream = llm.stream([5, 6], GREEDY.model_copy(update={"max_tokens": 4}))
    assert [(len(part.token_ids), steps_of(llm)) for part in stream] == [(1, count) for count in launched]


def test_only_the_fence_keeps_the_host_off_a_buffer_that_is_being_copied(load, monkeypatch):
    device = EmulatedGpu(Runtime(EmulatedMemory()))
    monkeypatch.setitem(PLATFORMS, "emulated", lambda config, model: CudaPlatform(config, model, device))
    llm = load(platform="emulated", max_num_seqs=1, max_model_len=16, num_gpu_blocks_override=2)
    params = GREEDY.model_copy(update={"max_tokens": 4})
    llm.generate([[5, 6]], params)
    monkeypatch.setattr(CudaPlatform, "fence", lambda platform: lambda: None)
    with pytest.raises(NpuError, match="may still be copying"):
        llm.generate([[5, 6]], params)


def test_no_step_runs_for_a_sequence_that_a_token_has_stopped(load):
    llm = load(platform="asynchronous")
    token_ids = llm.generate([[5, 6]], GREEDY)[0].token_ids
    (stopped,) = llm.generate([[5, 6]], GREEDY.model_copy(update={"stop_token_ids": token_ids[5:6]}))
    assert len(stopped.token_ids) > 2
    assert steps_of(llm) == len(token_ids) + len(stopped.token_ids)


@pytest.mark.parametrize("stage", ["prepare", "launch", "collect"])
def test_a_fault_with_a_step_in_flight_fails_its_requests_and_no_later_one(load, monkeypatch, stage):
    llm = load(platform="asynchronous")
    expected = llm.generate([[5, 6]], GREEDY)
    stream = llm.stream([7, 8], GREEDY)
    next(stream), next(stream)
    with monkeypatch.context() as patch:
        patch.setattr(llm._engine.runner, stage, lambda *_: 1 / 0)
        with pytest.raises(NpuError, match="failed in a step"):
            next(stream)
    assert llm.generate([[5, 6]], GREEDY) == expected


def test_an_interrupt_between_two_tokens_ends_the_streams_that_it_left_half_way(load, monkeypatch):
    llm = load()
    expected = llm.generate([[5, 6]], GREEDY)
    first, second = llm.stream([5, 6], GREEDY), llm.stream([7, 8], GREEDY)
    next(first), next(second)

    def interrupt(chunks):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(llm._engine._schedulers[0], "commit", interrupt)
        with pytest.raises(KeyboardInterrupt):
            next(second)
    with pytest.raises(NpuError, match="interrupted"):
        list(first)
    assert llm.generate([[5, 6]], GREEDY) == expected


def test_logits_that_stop_being_finite_do_not_disturb_the_step_that_runs_ahead(tiny, load, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "poisoned")
    edit_tensors(folder, lambda tensors: tensors["model.embed_tokens.weight"][EOS].fill_(math.nan))
    llm, params = (
        load(folder, platform="asynchronous"),
        GREEDY.model_copy(update={"logit_bias": ((EOS, -99),)}),
    )
    (expected,) = llm.generate([[5, 6]], params)
    neighbour = llm.stream([5, 6], params)
    token_ids = next(neighbour).token_ids
    with pytest.raises(NpuError, match="not finite"):
        llm.generate([[7, 8]], SamplingParams(logit_bias={EOS: 100}, ignore_eos=True))
    assert token_ids + [token for part in neighbour for token in part.token_ids] == expected.token_ids


def test_a_decode_step_makes_a_few_calls_for_each_sequence_at_any_context(load):
    engine = load(max_num_seqs=32, compilation_config={"cudagraph_capture_sizes": [32]})._engine

    def calls(sequences, context):
        params = GREEDY.model_copy(update={"logit_bias": ((90, 100),)})
        requests = [engine.intake.accept([5] * context, params)[0] for _ in range(sequences)]
        for request in requests:
            engine.add(request)
        while requests[-1].sequence.num_generated < 4:
            engine.step()
        events = []
        sys.setprofile(lambda frame, event, _: events.append(event))
        engine.step()
        sys.setprofile(None)
        for request in requests:
            engine.remove(request)
        return events.count("call") + events.count("c_call")

    few, many = calls(2, 17), calls(32, 17)
    assert many - few <= 30 * 12
    assert calls(32, 17 + 16 * 30) == many
