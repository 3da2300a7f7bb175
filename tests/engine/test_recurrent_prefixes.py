"""Recurrent models: kept states, and the memory that states share with the blocks."""

import os
import shutil
from contextlib import closing
from mmap import PAGESIZE
from pathlib import Path

import pytest

from npu_runtime import SamplingParams
from npu_runtime.cache_spec import Sharing
from npu_runtime.platforms.cpu.platform import CpuPlatform
from npu_runtime.platforms.reference.platform import ReferencePlatform
from npu_runtime.platforms.registry import PLATFORMS
from npu_runtime.runner.batch import ResetPage
from npu_runtime.runner.caches import Caches
from tests.emulator.scenarios import FIXED_DEPTH
from tests.engine.test_overlap import AsynchronousCpu
from tests.server.harness import Server, text_of, wait_for, write_repository
from tests.support import chats, checkpoints, drafts, heads, oracle
from tests.support.checkpoints import random_prompts

FULL = pytest.mark.full
TEMPLATES_VARIABLE = "CHAT_TEMPLATES"
UNCACHED = {"enable_prefix_caching": False}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """With an MTP head. A state takes as much memory as a few blocks."""
    sizes = {"linear_key_head_dim": 16, "linear_value_head_dim": 32, "max_position_embeddings": 12000}
    source = checkpoints.write(tmp_path_factory.mktemp("source"), "qwen3.5", **sizes)
    (source / "chat_template.jinja").write_text(chats.THINKING_TEMPLATE)
    folder = tmp_path_factory.mktemp("hybrid") / "model"
    heads.add_head(source, folder, "mtp")
    return folder


def speculation(method):
    return {"speculative_config": method and {"method": method} | FIXED_DEPTH}


@pytest.mark.parametrize(
    ("platform", "method"),
    [("cpu", None), ("cpu", "mtp"), ("asynchronous", None), pytest.param("cpu", "ngram", marks=FULL)],
)
def test_each_turn_of_a_chat_reuses_the_last_and_changes_no_bit(hybrid, load, monkeypatch, platform, method):
    monkeypatch.setitem(PLATFORMS, "asynchronous", AsynchronousCpu)
    llm = load(hybrid, platform=platform, max_model_len=1024, **speculation(method))
    prompts, answers = chats.hold_chat(llm, 200, 40, 37, turns=5)
    plain = load(hybrid, max_model_len=1024, **UNCACHED)
    params = chats.chat_params(llm, 37)
    assert answers == plain.generate(prompts, params)

    # A client that sends its last answer back as it was finds the state near that answer's end.
    continued = prompts[-1] + answers[-1].token_ids + [7] * 5
    hits = llm.stats.prefix_hit_tokens
    assert llm.generate([continued], params) == plain.generate([continued], params)
    assert len(continued) - (llm.stats.prefix_hit_tokens - hits) <= 5 + 16


@FULL
@pytest.mark.parametrize("method", [None, "mtp"])
def test_ten_turns_through_the_released_template(hybrid, load, tmp_path, method):
    if not os.environ.get(TEMPLATES_VARIABLE):
        pytest.skip(f"{TEMPLATES_VARIABLE} names no folder with Qwen3.5-4B.jinja")
    folder = shutil.copytree(hybrid, tmp_path / "model")
    shutil.copy(Path(os.environ[TEMPLATES_VARIABLE], "Qwen3.5-4B.jinja"), folder / "chat_template.jinja")
    llm = load(folder, **speculation(method))
    prompts, answers = chats.hold_chat(llm, 4000, 300, 300, turns=10)
    assert answers == load(folder, **UNCACHED).generate(prompts, chats.chat_params(llm, 300))


@pytest.mark.parametrize("prompt_len", [13, 14, 15, 16])
def test_a_state_is_kept_at_a_boundary_among_accepted_drafts(hybrid, load, monkeypatch, prompt_len):
    params = SamplingParams(temperature=0, max_tokens=12, logprobs=1, ignore_eos=True)
    prompts = random_prompts(prompt_len)
    plain = load(hybrid, max_model_len=64, enforce_eager=True, **UNCACHED)
    expected = plain.generate(prompts, params)
    llm = load(hybrid, max_model_len=64, enforce_eager=True, **speculation("ngram"))
    with monkeypatch.context() as patch:
        drafts.script(llm, patch, prompts, expected, chance_right=1)
        assert llm.generate(prompts, params) == expected
    continued = [prompts[0] + expected[0].token_ids]
    assert llm.generate(continued, params) == plain.generate(continued, params)
    assert llm.stats.prefix_hit_tokens == (16 if prompt_len < 16 else 0)


def with_budget(monkeypatch, num_bytes):
    for platform in (CpuPlatform, ReferencePlatform):
        monkeypatch.setattr(platform, "cache_budget", lambda self, step: num_bytes)


def note_commands(monkeypatch):
    noted, carry_out = [], Caches.carry_out
    monkeypatch.setattr(
        Caches, "carry_out", lambda self, queue: (noted.extend(queue), carry_out(self, queue))
    )
    return noted


def short_then_long_then_short():
    """The prompts of each wave, which needs first most of the memory for states and then for blocks."""
    shared, long, *short = random_prompts(150, 560, *range(20, 32))
    return [short, [long], [shared + each for each in short[:6]]]


@pytest.mark.parametrize(
    ("platform", "method", "budget"),
    [
        ("cpu", None, 560_000),
        ("asynchronous", None, 560_000),
        ("cpu", "mtp", 1_300_000),
        ("reference", None, 560_000),
        pytest.param("reference", "mtp", 1_300_000, marks=FULL),
    ],
)
def test_states_and_blocks_take_turns_in_one_budget(hybrid, load, monkeypatch, platform, method, budget):
    monkeypatch.setitem(PLATFORMS, "asynchronous", AsynchronousCpu)
    params = SamplingParams(temperature=0, max_tokens=40, logprobs=2, ignore_eos=True)
    plain = load(hybrid, max_model_len=600, **UNCACHED)
    with_budget(monkeypatch, budget)
    commands = note_commands(monkeypatch)
    llm = load(hybrid, platform=platform, max_model_len=600, max_num_seqs=32, **speculation(method))
    layout = llm._engine.runner.caches.layout
    assert layout.sharing is (Sharing.OVERLAID if platform == "reference" else Sharing.ON_DEMAND)
    assert 2 < llm._engine.runner.limits.max_num_seqs < 32
    for prompts in short_then_long_then_short():
        completions = llm.generate(prompts, params)
        if platform == "reference":
            for prompt, completion in list(zip(prompts, completions, strict=True))[-2:]:
                oracle.check_greedy_completion(
                    hybrid, "float32", oracle.TOLERANCES["float32"], prompt, completion
                )
        else:
            assert completions == plain.generate(prompts, params)
    assert llm.stats.prefix_hit_tokens > 0
    assert any(isinstance(command, ResetPage) for command in commands)


def test_the_cpu_gives_the_memory_of_a_page_back_when_it_changes_hands(load, monkeypatch, tmp_path):
    budget = 48 << 20
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256}
    folder = checkpoints.write(tmp_path, "qwen3.5", **sizes)
    with_budget(monkeypatch, budget)
    llm = load(folder, max_num_seqs=64, enforce_eager=True)
    caches = llm._engine.runner.caches

    def resident_bytes():
        tensors = [tensor for cache in caches.kv for tensor in (cache.keys, cache.values)]
        tensors += [state.matrices for state in caches.states]
        pagemap = Path("/proc/self/pagemap")
        with pagemap.open("rb") as entries:
            present = 0
            for tensor in tensors:
                entries.seek(tensor.data_ptr() // PAGESIZE * 8)
                present += sum(byte >> 7 for byte in entries.read(tensor.nbytes // PAGESIZE * 8)[7::8])
        return present * PAGESIZE

    llm.generate(random_prompts(*[3] * 64), SamplingParams(max_tokens=2))
    assert resident_bytes() > 0.7 * budget
    llm.generate(random_prompts(*[600] * 16), SamplingParams(max_tokens=2))
    assert resident_bytes() <= budget


@pytest.mark.parametrize(
    "sizes", [{"data_parallel_size": 2}, pytest.param({"tensor_parallel_size": 2}, marks=FULL)]
)
def test_workers_keep_states_too_and_a_turn_goes_to_the_replica_that_has_them(hybrid, load, sizes):
    with closing(load(hybrid, max_model_len=1024, **speculation("mtp"), **sizes)) as llm:
        # The first replica is busy, so the chat starts on the other.
        with closing(llm.stream([5, 6], SamplingParams(max_tokens=900, ignore_eos=True))) as other:
            next(other)
            chats.hold_chat(llm, 200, 40, 5, turns=1)
        hits = llm.stats.prefix_hit_tokens
        prompts, answers = chats.hold_chat(llm, 200, 40, 21, turns=3, logit_bias={})
        assert llm.stats.prefix_hit_tokens - hits > 3 * 200
    for prompt, answer in zip(prompts, answers, strict=True):
        oracle.check_greedy_completion(hybrid, "float32", oracle.TOLERANCES["float32"], prompt, answer)


@FULL
def test_through_triton_the_second_turn_hits_and_gives_the_same_text(hybrid, load, tmp_path):
    plain = load(hybrid, max_model_len=1024, **UNCACHED)
    params = {"temperature": 0, "max_tokens": 20, "ignore_eos": True}
    messages = [{"role": "user", "content": chats.letters(300, seed=0)}]
    settings = {"model": str(hybrid), "platform": "cpu", "max_model_len": 1024, **speculation("mtp")}
    repository = write_repository(tmp_path, llm=settings)
    with Server("--model-repository", repository).wait_until_ready() as server, server.grpc() as stream:
        for _ in range(2):
            prompt = plain.chat_prompt(messages)
            text = text_of(stream.ask(prompt, stream=True, sampling_parameters=params))
            assert text == plain.generate(prompt, SamplingParams(**params))[0].text
            messages += [{"role": "assistant", "content": "YES"}, {"role": "user", "content": "AND"}]
        wait_for(lambda: server.metric("vllm:prefix_cache_hits_total") >= 300 - 16)
