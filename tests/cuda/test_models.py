"""Whole models on the kernels. `tests/platforms/` has more, with graphs, for a real GPU."""

import pytest

from npu_runtime import SamplingParams
from npu_runtime.platforms.registry import PLATFORMS
from tests.emulator import scenarios
from tests.support import checkpoints, heads, oracle, pooling

SMALL = {"max_num_seqs": 2, "max_num_batched_tokens": 24, "max_model_len": 64, "num_gpu_blocks_override": 16}


@pytest.fixture
def on_kernels(start, monkeypatch):
    """Settings for `load`. The interpreter cannot be captured, and a trial would hide a wrong kernel."""
    monkeypatch.setitem(PLATFORMS, "kernels", lambda config, model: start(model, config))
    return {"platform": "kernels", "dtype": "float32", "enforce_eager": True, "check_operators": False}


def check_answers(llm, folder):
    prompts = checkpoints.random_prompts(37, 5)
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=5, ignore_eos=True)
    for prompt, completion in zip(prompts, llm.generate(prompts, params), strict=True):
        oracle.check_greedy_completion(folder, "float32", oracle.TOLERANCES["float32"], prompt, completion)


@pytest.mark.parametrize("variant", ["qwen3", "deepseek-v3", "gpt-oss", "glm-5.2"])
def test_a_model_agrees_with_transformers(tiny, load, on_kernels, variant):
    check_answers(load(variant, **on_kernels, **SMALL), tiny(variant))


def test_a_recurrent_model_with_drafts_agrees_with_transformers(tiny, load, on_kernels, tmp_path):
    folder = tmp_path / "model"
    _, settings = heads.add_head(tiny("qwen3.5"), folder, "mtp")
    llm = load(folder, speculative_config=settings | scenarios.FIXED_DEPTH, **on_kernels, **SMALL)
    check_answers(llm, folder)
    assert llm.stats.drafted_tokens > 0


def test_an_embedder_agrees_with_transformers(tiny_pooling, load_pooling, on_kernels):
    llm = load_pooling("bert", max_num_batched_tokens=64, **on_kernels)
    pooling.check_outputs(llm, tiny_pooling("bert"), "bert", 1e-4, (1, 3, 30, 9))
