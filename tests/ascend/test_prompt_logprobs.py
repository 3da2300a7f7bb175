"""Prompt logprobs on each emulated chip."""

import pytest

from tests.emulator import piecewise, scenarios
from tests.support.prompt_logprobs import check_crowded_batch

FULL = pytest.mark.full
EAGER = {"enforce_eager": True}


@pytest.mark.parametrize(
    ("chip", "model", "keys"),
    [
        ("a2", "qwen3-64", piecewise.IN_PIECES),
        ("310p", "qwen3-64", EAGER),
        pytest.param("a3", "deepseek-v3", {}, marks=FULL),
        pytest.param("a2", "qwen3.5-moe", EAGER, marks=FULL),
        pytest.param("310p", "granite-moe", piecewise.IN_PIECES, marks=FULL),
    ],
)
def test_they_agree_with_transformers(emulate, load_emulated, checkpoint, chip, model, keys):
    emulate(chip)
    llm = load_emulated(model, **keys)
    check_crowded_batch(llm, checkpoint(model), scenarios.dtype_of(llm))
