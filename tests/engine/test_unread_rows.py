"""In an eager prefill, the last layer finishes only the rows that something reads."""

import pytest

from npu_runtime import SamplingParams
from tests.support.checkpoints import random_prompts

GREEDY = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=4)
SCORING = GREEDY.model_copy(update={"prompt_logprobs": 0})


def note_rows(mixer):
    """Returns a list that gets the number of rows in each call of the mixer's output projection."""
    counts = []
    project = mixer.output

    def note_and_project(x, adapter_slots):
        counts.append(len(x))
        return project(x, adapter_slots)

    mixer.output = note_and_project
    return counts


@pytest.mark.parametrize("name", ["llama", "qwen3.5-moe", "deepseek-v3"])
def test_only_sampled_rows_are_finished_and_no_bit_changes(load, name):
    llm = load(name, enforce_eager=True, enable_prefix_caching=False)
    rows = note_rows(llm._engine.runner.model.mixers[-1])
    prompts = random_prompts(9, 21)
    shortened = llm.generate(prompts, GREEDY)
    assert rows == [2, 2, 2]
    rows.clear()
    whole = llm.generate(prompts, SCORING)
    assert rows == [30, 2, 2]
    assert [each.logprobs for each in shortened] == [each.logprobs for each in whole]
