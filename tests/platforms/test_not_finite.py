"""A request whose logits are not finite leaves nothing behind that another could meet."""

import pytest

from npu_runtime import SamplingParams
from npu_runtime.platforms.pytorch.attention import DenseAttention
from npu_runtime.speculation.proposer import Suggestion
from tests.emulator import hazards, scenarios
from tests.platforms.test_cuda import needs_gpu
from tests.support import drafts
from tests.support.checkpoints import random_prompts

FULL = pytest.mark.full
SMALL = scenarios.CROWDED | {"max_model_len": 160, "compilation_config": {"cudagraph_capture_sizes": [2]}}
MODELS = [
    ("llama", None),
    ("llama", "eagle"),
    ("qwen3.5-moe", "mtp"),
    ("deepseek-v3", "ngram"),
    ("glm-5.2", "mtp"),
]
QUICK = [("cpu", "llama", None), ("cpu", "qwen3.5-moe", "mtp"), ("emulated_cuda", "qwen3.5-moe", "mtp")]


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


def test_the_last_token_of_an_answer_is_never_drafted(tiny, load, tmp_path):
    llm = hazards.load_poisoned(load, tiny(), tmp_path / "model", "suffix", **SMALL)
    prompts = random_prompts(5)
    params = SamplingParams(temperature=0, min_tokens=3, logit_bias={hazards.POISON: 100})
    (planted,) = llm.generate(prompts, params)
    assert planted.token_ids[3:] == [hazards.POISON]
    suggestion = llm._engine.speculator.proposer.suggest("another", prompts[0] + planted.token_ids[:2], 3)
    assert list(suggestion.token_ids) == planted.token_ids[2:3]


def serve_with_poisoned_drafts(llm, monkeypatch):
    """One of two requests gets a wrong draft that is NaN in every step. Returns its sequence."""
    engine, prompts = llm._engine, random_prompts(15, 6)
    params = SamplingParams(seed=3, frequency_penalty=1, max_tokens=6, min_tokens=6)
    monkeypatch.setattr(engine.speculator.proposer, "suggest", lambda *_: Suggestion())
    expected = [each.token_ids for each in llm.generate(prompts, params)]
    requests = [request for prompt in prompts for request in engine.intake.accept(prompt, params)]
    target = requests[0].sequence
    poisoned = Suggestion(range(3), [hazards.POISON] * 3)
    monkeypatch.setattr(
        engine.speculator.proposer,
        "suggest",
        lambda sequence, *_: poisoned if sequence is target else Suggestion(),
    )
    for request in requests:
        engine.add(request)
    while engine.has_work:
        engine.step()
    assert [request.error for request in requests] == [None, None]
    assert [request.take_output().token_ids for request in requests] == expected
    assert llm.stats.kv_cache_usage == 0
    hazards.check_no_nan_is_cached(llm)
    return target


@pytest.mark.parametrize(
    ("platform", "variant", "method"),
    [
        ("cpu", "llama", "ngram"),
        ("cpu", "qwen3.5-moe", "mtp"),
        pytest.param("emulated_cuda", "llama", "eagle", marks=FULL),
    ],
)
@pytest.mark.usefixtures("gpu")
def test_a_draft_that_is_not_finite_fails_nobody(
    tiny, load, monkeypatch, tmp_path, platform, variant, method
):
    drafts.let_scripts_overrule_heads(monkeypatch)
    llm = hazards.load_poisoned(load, tiny(variant), tmp_path / "model", method, platform=platform, **SMALL)
    assert serve_with_poisoned_drafts(llm, monkeypatch).admissions > 1


def test_a_rejected_draft_is_erased_where_it_spoils_no_other_row(tiny, load, monkeypatch, tmp_path):
    """As under a kernel that never reads the values that it masks."""
    attend = DenseAttention.attend
    monkeypatch.setattr(
        DenseAttention,
        "attend",
        lambda self, queries, keys, values, *rest: attend(self, queries, keys, values.nan_to_num(), *rest),
    )
    keys = SMALL | {"platform": "reference", "enforce_eager": True}
    llm = hazards.load_poisoned(load, tiny(), tmp_path / "model", "ngram", **keys)
    assert serve_with_poisoned_drafts(llm, monkeypatch).admissions == 1
