"""Ten times the prompt, the answer or the queue may cost the host ten times the work and memory, and no more.

Work is counted in lines of this package that run. Attention's own arithmetic is no part of it.
"""

import gc
import random
import sys
import tracemalloc
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest

import npu_runtime
from npu_runtime import SamplingParams
from npu_runtime.config import SpeculativeConfig
from npu_runtime.speculation import ngram
from npu_runtime.speculation.suffix import SuffixProposer
from tests.emulator import hazards
from tests.support import checkpoints
from tests.support.checkpoints import VOCAB_SIZE, random_prompts

FULL = pytest.mark.full
PACKAGE = str(Path(npu_runtime.__file__).parent)
# Fixed costs keep a linear ratio under ten. Lists and dictionaries grow in leaps.
MOST_WORK, MOST_MEMORY = 11, 13
SETTINGS = {"max_num_seqs": 4, "max_model_len": 8192, "max_num_batched_tokens": 128}
OPTIONS = {
    "plain": {"temperature": 0},
    "penalties": {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "min_tokens": 2},
    "logprobs": {"logprobs": 3},
    "stop strings": {"stop": ["never said", "nor this"]},
    "n": {"n": 3},
}
OPTIONS["all"] = {key: value for name in list(OPTIONS)[1:] for key, value in OPTIONS[name].items()}


class Job(NamedTuple):
    prompt: int = 8
    answer: int = 3
    queue: int = 1

    def run(self, llm, options, source):
        """Jobs that share a random source find nothing of each other in the cache."""
        prompts = [source.choices(range(VOCAB_SIZE), k=self.prompt) for _ in range(self.queue)]
        llm.generate(prompts, SamplingParams(max_tokens=self.answer, ignore_eos=True, seed=0, **options))


USUAL = {"prompt": Job(prompt=512), "answer": Job(answer=32), "queue": Job(queue=8)}


def count_lines(run):
    lines = 0

    def trace(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        return trace if frame.f_code.co_filename.startswith(PACKAGE) else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        run()
    finally:
        sys.settrace(before)
    return lines


def peak_bytes(run):
    """Python's and NumPy's, which include the activations."""
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    return checkpoints.write(folder, "llama", max_position_embeddings=8192, num_hidden_layers=1)


@pytest.fixture
def start(load, source, tmp_path):
    def start(method=None, **keys):
        keys |= hazards.with_proposer(source, tmp_path / "model", method)
        return load(tmp_path / "model", **SETTINGS | keys)

    return start


@pytest.mark.parametrize("dimension", USUAL)
@pytest.mark.parametrize(
    ("options", "method", "prefix_caching"),
    [
        ("all", "suffix", True),
        *(pytest.param(name, None, True, marks=FULL) for name in OPTIONS),
        *(pytest.param("plain", method, True, marks=FULL) for method in ("ngram", "suffix", "eagle")),
        pytest.param("all", "eagle", False, marks=FULL),
    ],
)
def test_ten_times_the_job(start, dimension, options, method, prefix_caching):
    llm, usual = start(method, enable_prefix_caching=prefix_caching), USUAL[dimension]
    larger = usual._replace(**{dimension: 10 * getattr(usual, dimension)})
    arguments = llm, OPTIONS[options], random.Random(0)
    # The first job fills tables and pools that later ones only read.
    usual.run(*arguments)
    for measure, most in ((peak_bytes, MOST_MEMORY), (count_lines, MOST_WORK)):
        small, large = (measure(partial(job.run, *arguments)) for job in (usual, larger))
        assert large <= most * small, measure.__name__


def work_of_decoding(llm, waiting, **options):
    """In steps whose one stream keeps these prompts from starting."""
    engine, params = llm._engine, SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
    requests = engine.intake.accept([5] * 17, params)
    engine.add(requests[0])
    engine.step()
    for prompt in waiting:
        for request in engine.intake.accept(prompt, SamplingParams(**options)):
            engine.add(request)
            requests.append(request)
    for _ in range(4):
        engine.step()
    lines = count_lines(lambda: [engine.step() for _ in range(8)])
    assert (engine.stats.running, engine.stats.waiting) == (1, len(requests) - 1)
    for request in requests:
        engine.remove(request)
    return lines


@pytest.mark.parametrize("n", [1, 3])
def test_a_step_costs_the_same_whatever_the_queue(start, n):
    llm = start(max_num_seqs=1)
    short, long = (work_of_decoding(llm, random_prompts(*[20] * depth), n=n) for depth in (20, 200))
    assert long <= 1.02 * short


def test_a_step_costs_the_same_whatever_the_cached_prompt_that_waits_for_blocks(start):
    llm = start(max_model_len=2048, num_gpu_blocks_override=128)
    (prompt,) = random_prompts(2040)
    short = work_of_decoding(llm, [prompt])
    llm.generate([prompt[:1900]], SamplingParams(max_tokens=1))
    assert work_of_decoding(llm, [prompt]) <= 1.02 * short


@pytest.mark.parametrize("kind", [ngram.NgramProposer, SuffixProposer])
def test_a_suggestion_costs_the_same_beyond_its_window(monkeypatch, kind):
    monkeypatch.setattr(ngram, "_WINDOW", 1000)

    def cost(length):
        proposer, token_ids = kind(SpeculativeConfig(method="ngram")), [*range(50)] * (length // 50)
        proposer.suggest(0, token_ids, 3)
        token_ids += [0]
        suggest = partial(proposer.suggest, 0, token_ids, 3)
        assert suggest().token_ids == [1, 2, 3]
        return count_lines(suggest), peak_bytes(suggest)

    (short_lines, short_bytes), (long_lines, long_bytes) = cost(2000), cost(20_000)
    assert long_lines == short_lines
    assert long_bytes <= 1.2 * short_bytes


def test_ended_requests_leave_nothing_behind(start):
    llm = start("ngram", num_gpu_blocks_override=16, max_model_len=128)
    source = random.Random(0)

    def objects_after(job):
        job.run(llm, OPTIONS["all"], source)
        # A finished request is let go at the next call.
        Job().run(llm, {}, source)
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(Job(prompt=20, queue=6))
    assert objects_after(Job(prompt=20, queue=60)) - before < 50
