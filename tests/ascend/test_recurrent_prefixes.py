"""Kept states and shared cache memory on the emulated chips."""

import pytest

from npu_runtime import SamplingParams
from npu_runtime.cache_spec import Sharing
from npu_runtime.platforms.ascend.platform import AscendPlatform
from npu_runtime.runner.batch import ResetPage
from npu_runtime.runner.caches import Caches
from tests.emulator import scenarios
from tests.engine.test_recurrent_prefixes import note_commands
from tests.support import chats, heads, oracle
from tests.support.checkpoints import random_prompts

FULL = pytest.mark.full
ONE_DRAFT = {"num_speculative_tokens": 1, "adaptive_depth": False}
TORCHAIR = {"additional_config": {"torchair_graph_config": {"enabled": True}}}


@pytest.fixture(scope="module")
def hybrid(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid") / "model"
    settings = heads.add_head(checkpoint("qwen3.5"), folder, "mtp")[1]
    (folder / "chat_template.jinja").write_text(chats.THINKING_TEMPLATE)
    return folder, settings | ONE_DRAFT


def check(llm, folder, prompts, completions):
    dtype = scenarios.dtype_of(llm)
    for prompt, completion in zip(prompts, completions, strict=True):
        oracle.check_greedy_completion(folder, dtype, oracle.TOLERANCES[dtype], prompt, completion)


@pytest.mark.parametrize(
    ("chip", "with_mtp", "keys"),
    [
        ("310p", True, {}),
        ("a2", False, {}),
        pytest.param("310p", False, {}, marks=FULL),
        pytest.param("a3", True, {}, marks=FULL),
        pytest.param("a2", False, TORCHAIR, marks=FULL),
    ],
)
def test_a_chat_resumes_from_kept_states(emulate, load_emulated, hybrid, chip, with_mtp, keys):
    emulate(chip)
    folder, drafts = hybrid
    keys = keys | {"max_model_len": 512, "max_num_batched_tokens": 256, "num_gpu_blocks_override": None}
    llm = load_emulated(folder, speculative_config=drafts if with_mtp else None, **keys)
    sharing = Sharing.NONE if chip == "310p" or "additional_config" in keys else Sharing.OVERLAID
    assert llm._engine.runner.caches.layout.sharing is sharing
    prompts, answers = chats.hold_chat(llm, 200, 6, 6, turns=2, logit_bias={})
    assert llm.stats.prefix_hit_tokens >= 128
    # The last of these crosses a block boundary while it decodes, and is then continued.
    params = SamplingParams(temperature=0, max_tokens=5, logprobs=2, ignore_eos=True)
    prompts += random_prompts(126)
    answers += llm.generate(prompts[-1:], params)
    prompts.append(prompts[-1] + answers[-1].token_ids)
    hits = llm.stats.prefix_hit_tokens
    answers += llm.generate(prompts[-1:], params)
    assert llm.stats.prefix_hit_tokens == hits + 128
    check(llm, folder, prompts, answers)


def test_on_the_a2_states_and_blocks_take_turns_in_the_same_memory(
    emulate, load_emulated, hybrid, monkeypatch
):
    memory = emulate("a2").emulated
    folder, _ = hybrid
    monkeypatch.setattr(AscendPlatform, "cache_budget", lambda platform, step: 3_200_000)
    commands = note_commands(monkeypatch)
    llm = load_emulated(folder, max_model_len=400, max_num_batched_tokens=256, num_gpu_blocks_override=None)
    assert llm._engine.runner.caches.layout.sharing is Sharing.OVERLAID
    params = SamplingParams(temperature=0, max_tokens=3, logprobs=2, ignore_eos=True)
    for length in (390, 20, 380):
        prompts = random_prompts(*range(length, length + 2))
        check(llm, folder, prompts, llm.generate(prompts, params))
    assert any(isinstance(command, ResetPage) for command in commands)
    assert not memory.ran.slow_kernels


@pytest.mark.parametrize("chip", ["a2", pytest.param("310p", marks=FULL)])
def test_sequences_that_reach_a_boundary_together_keep_their_states_together(
    emulate, load_emulated, hybrid, monkeypatch, chip
):
    memory = emulate(chip).emulated
    folder, _ = hybrid
    batches, copy_together = [], Caches._copy_together
    monkeypatch.setattr(
        Caches, "_copy_together", lambda *args: batches.append(args[1]) or copy_together(*args)
    )
    llm = load_emulated(folder, max_model_len=256, max_num_batched_tokens=512, num_gpu_blocks_override=None)
    params = SamplingParams(temperature=0, max_tokens=5, logprobs=2, ignore_eos=True)
    # Loading casts weights with a slow kernel.
    memory.ran.clear()
    prompts = random_prompts(*[126] * 3)
    prompts = [
        prompt + each.token_ids for prompt, each in zip(prompts, llm.generate(prompts, params), strict=True)
    ]
    hits = llm.stats.prefix_hit_tokens
    check(llm, folder, prompts, llm.generate(prompts, params))
    assert llm.stats.prefix_hit_tokens == hits + 3 * 128
    assert {len(copies) for copies in batches} == {3}
    assert not memory.ran.slow_kernels
