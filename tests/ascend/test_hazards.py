"""Logits that are not finite, and a `max_model_len` of 256k, on each emulated chip."""

import pytest

from npu_runtime import ConfigError
from tests.ascend.conftest import MODELS
from tests.ascend.test_engine import OLDER_NNAL
from tests.emulator import hazards
from tests.emulator.hazards import LONG_CONTEXT
from tests.support import checkpoints

FULL = pytest.mark.full


@pytest.mark.parametrize(
    ("chip", "model", "method"),
    [
        ("310p", "llama-128", None),
        pytest.param("a2", "llama-128", None, marks=FULL),
        pytest.param("a2", "qwen3.5-moe", "mtp", marks=FULL),
        pytest.param("a3", "deepseek-v3", "ngram", marks=FULL),
        pytest.param("a2", "glm-5.2", "mtp", marks=FULL),
        pytest.param("a3", "gpt-oss", None, marks=FULL),
        pytest.param("310p", "qwen3.5-moe", "mtp", marks=FULL),
    ],
)
def test_failures_stay_alone(emulate, load_emulated, checkpoint, tmp_path, chip, model, method):
    emulate(chip)
    keys = {"max_num_batched_tokens": 300, "max_model_len": 640}
    llm = hazards.load_poisoned(load_emulated, checkpoint(model), tmp_path / "model", method, **keys)
    hazards.check_failures_stay_alone(llm)


def write_long_model(folder, model):
    variant, keys = MODELS[model]
    one_kv_head = {} if "kv_lora_rank" in keys else {"num_attention_heads": 2, "num_key_value_heads": 1}
    return checkpoints.write(folder, variant, **keys | one_kv_head, max_position_embeddings=2 * LONG_CONTEXT)


@FULL
@pytest.mark.parametrize(
    ("chip", "model", "method", "lacks"),
    [
        ("310p", "qwen3-64", "ngram", OLDER_NNAL),
        ("310p", "qwen3-64", None, ()),
        ("a2", "llama-128", "eagle", ()),
        ("a3", "qwen3.5", "mtp", ()),
    ],
)
def test_a_long_context_starts(emulate, load, tmp_path, chip, model, method, lacks):
    emulate(chip, lacks=lacks)
    source = write_long_model(tmp_path / "source", model)
    largest = hazards.check_long_context(
        load, source, tmp_path / "model", method, platform="emulated", **hazards.NARROW
    )
    # The cache's own tensors are the largest. Under recurrent state, one holds both the keys and the values.
    assert largest < (2 if model == "qwen3.5" else 1) * 512 << 20


@pytest.mark.parametrize("chip", ["a2", "310p"])
def test_a_context_beyond_the_chips_limit_is_refused(emulate, load, tmp_path, chip):
    emulate(chip)
    with pytest.raises(ConfigError, match=f"largest valid value .* is {LONG_CONTEXT}"):
        load(write_long_model(tmp_path, "llama-128"), platform="emulated", max_model_len=LONG_CONTEXT + 1)
