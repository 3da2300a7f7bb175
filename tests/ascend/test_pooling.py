"""Embedders and rerankers on the emulated chips."""

import pytest
import torch

from npu_runtime import ConfigError
from tests.ascend.test_piecewise import TORCHAIR
from tests.ascend.test_selftest import selftest
from tests.support import pooling

FULL = pytest.mark.full


@pytest.fixture
def load_on_chip(load_pooling):
    return lambda name, **keys: load_pooling(
        name, **{"platform": "emulated", "check_operators": False} | keys
    )


@pytest.mark.parametrize(
    ("chip", "cann", "name", "attention"),
    [
        ("a2", "9.1.0", "bert", "npu_fused_infer_attention_score"),
        ("310p", "9.1.0", "bert", "_npu_flash_attention_unpad"),
        pytest.param("a3", "9.1.0", "qwen3-reranker", "npu_fused_infer_attention_score", marks=FULL),
        pytest.param("a3", "9.1.0", "xlm-roberta", "npu_fused_infer_attention_score", marks=FULL),
        pytest.param("310p", "9.1.0", "bert-reranker", "_npu_flash_attention_unpad", marks=FULL),
        pytest.param("310p", "9.1.0", "qwen3", "_npu_flash_attention_v3", marks=FULL),
    ],
)
def test_a_step_takes_fast_kernels_and_one_synchronisation(
    emulate, load_on_chip, tiny_pooling, chip, cann, name, attention
):
    memory = emulate(chip, cann=cann).emulated
    llm = load_on_chip(name, **{} if name.startswith("bert") else {"dtype": "float16"})
    assert llm._engine.runner.platform.traits.dtype == torch.float16
    for lengths, replays in (((2,), 1), ((5,), 1), ((40,) * 8, 0)):
        for counter in (memory.ran, memory.counts, memory.calls):
            counter.clear()
        before = llm.stats.replayed_steps
        pooling.check_outputs(llm, tiny_pooling(name), name, 1e-2, lengths)
        assert llm.stats.replayed_steps - before == replays
        assert not memory.ran.slow_kernels
        assert memory.counts["synchronisations"] == 1
        assert memory.calls[attention] == 2
    pooling.check_outputs(llm, tiny_pooling(name), name, 1e-2)


@FULL
@pytest.mark.parametrize(
    ("chip", "cann", "name", "keys"),
    [
        ("310p", "9.0.1", "qwen3", {}),
        ("a2", "9.1.0", "bert", {"quantization": "int8"}),
        ("310p", "9.1.0", "bert", {"fallback_operators": ["packed_attention", "add_layer_norm"]}),
        ("a2", "9.1.0", "qwen3", {"fallback_operators": ["packed_attention"], "dtype": "float16"}),
    ],
)
def test_older_masks_int8_and_fallbacks(emulate, load_on_chip, tiny_pooling, chip, cann, name, keys):
    emulate(chip, cann=cann)
    pooling.check_outputs(load_on_chip(name, **keys), tiny_pooling(name), name, 3e-2)


@FULL
@pytest.mark.parametrize(("chip", "name"), [("a2", "qwen3"), ("310p", "bert")])
def test_the_trial_and_selftest_pass(emulate, tiny_pooling, caplog, chip, name):
    emulate(chip)
    failed, console = selftest(tiny_pooling(name))
    assert not failed
    assert "the worst of" in console
    assert "fallback" not in caplog.text


def test_torchair_is_refused(emulate, load_on_chip):
    emulate("a2")
    with pytest.raises(ConfigError, match="torchair compiles only decode steps"):
        load_on_chip("bert", **TORCHAIR)
