"""A request whose logits are not finite leaves nothing behind that another could meet."""

import pytest

from npu_runtime import NpuError, SamplingParams
from tests.emulator import hazards, scenarios
from tests.platforms.test_cuda import needs_gpu
from tests.support.checkpoints import random_prompts

FULL = pytest.mark.full
SMALL = scenarios.CROWDED | {"max_model_len": 160, "compilation_config": {"cudagraph_capture_sizes": [2]}}
MODELS = [("llama", None), ("llama", "eagle"), ("qwen3.5-moe", "mtp"), ("deepseek-v3", "ngram")]
QUICK = [("cpu", "llama", None), ("cpu", "qwen3.5-moe", "mtp"), ("emulated_cuda", "llama", None)]


@pytest.mark.parametrize(
    ("platform", "variant", "method"),
    [
        pytest.param(
            platform,
            *model,
            marks=[FULL] * ((platform, *model) not in QUICK) + [needs_gpu] * (platform == "cuda"),
        )
        for platform in ("cpu", "reference", "emulated_cuda", "cuda")
        for model in MODELS
    ],
)
@pytest.mark.usefixtures("gpu")
def test_failures_stay_alone(tiny, load, tmp_path, platform, variant, method):
    llm = hazards.load_poisoned(load, tiny(variant), tmp_path / "model", method, platform=platform, **SMALL)
    hazards.check_failures_stay_alone(llm)


def test_a_failed_answer_is_never_drafted_for_another_request(tiny, load, tmp_path):
    llm = hazards.load_poisoned(load, tiny(), tmp_path / "model", "suffix", **SMALL)
    prompts = random_prompts(5)
    (expected,) = load().generate(prompts, hazards.HEALTHY)
    # It gives two of the same tokens, and then the one that fails, without stopping there.
    params = SamplingParams(temperature=0, min_tokens=2, logit_bias={hazards.POISON: 100})
    (failing,) = llm._engine.intake.accept(prompts[0], params)
    llm._engine.add(failing)
    llm._engine.step()
    failing.sequence.stop_token_ids = frozenset()
    while llm._engine.has_work:
        llm._engine.step()
    assert isinstance(failing.error, NpuError)
    assert failing.sequence.token_ids[5:] == [*expected.token_ids[:2], hazards.POISON]
    assert llm.generate(prompts, hazards.HEALTHY)[0].token_ids == expected.token_ids
