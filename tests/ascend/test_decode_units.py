"""No decode step has a kernel on the AI CPU, or a legacy one."""

import itertools

import pytest

from npu_runtime import SamplingParams
from npu_runtime.speculation.proposer import Suggestion
from tests.ascend.conftest import MODELS
from tests.ascend.costs.kernels import Unit
from tests.ascend.emulated_npu import SOC_VERSIONS
from tests.emulator import scenarios
from tests.support import heads

SAMPLING = {"greedy": {"temperature": 0}, "top-p": {"temperature": 1, "top_p": 0.9, "seed": 0}}
SMALL_STEPS = {
    "compilation_config": {"cudagraph_capture_sizes": [2]},
    "max_num_seqs": 2,
    "max_num_batched_tokens": 16,
}
WITH_MTP = ("qwen3.5", "qwen3.5-moe", "deepseek-v3")


def always_suggest(sequence, token_ids, depth, salt, assumed):
    return Suggestion(range(depth), [5] * depth)


def matrix():
    """By default dense models run on one set of operators and the others on both, with drafts on one."""
    for chip, (m, model), drafts in itertools.product(SOC_VERSIONS, enumerate(MODELS), (False, True)):
        if chip != "310p" or "deepseek" not in model:
            usual = [(("a3", "a2")[m // 2 % 2], m % 2 == 0), ("310p", m % 2 == 1)]
            if "moe" not in model and "deepseek" not in model:
                usual = [usual[m // 2 % 2]]
            marks = [pytest.mark.full] * ((chip, drafts) not in usual)
            yield pytest.param(chip, model, drafts, marks=marks, id=f"{chip}-{model}" + "-drafts" * drafts)


@pytest.mark.parametrize(("chip", "model", "drafts"), list(matrix()))
def test_a_decode_step_stays_on_the_ai_core(
    emulate, load_emulated, checkpoint, tmp_path, monkeypatch, chip, model, drafts
):
    memory = emulate(chip).emulated
    folder = checkpoint(model)
    keys = dict(SMALL_STEPS)
    if drafts:
        settings = {"method": "ngram"}
        if model in WITH_MTP:
            folder = tmp_path / "model"
            _, settings = heads.add_head(checkpoint(model), folder, "mtp")
        keys["speculative_config"] = settings | scenarios.FIXED_DEPTH | {"num_speculative_tokens": 2}
    llm = load_emulated(folder, **keys)
    if drafts and model not in WITH_MTP:
        # A random model seldom repeats itself, so n-grams would find nothing to draft.
        monkeypatch.setattr(llm._engine.speculator.proposer, "suggest", always_suggest)
    slow = {}
    for name, sampling in SAMPLING.items():
        stream = llm.stream([5, 6, 7], SamplingParams(max_tokens=6, ignore_eos=True, **sampling))
        next(stream)
        memory.ran.clear()
        before = llm.stats
        list(stream)
        assert llm.stats.replayed_steps > before.replayed_steps
        assert (llm.stats.drafted_tokens > before.drafted_tokens) == drafts
        assert memory.ran.kernels[Unit.AI_CORE] > 0
        slow[name] = sorted(memory.ran.slow_kernels)
    assert slow == {name: [] for name in SAMPLING}
