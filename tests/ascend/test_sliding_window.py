"""Sliding-window layers on each emulated chip."""

from functools import cache, partial

import pytest

from tests.ascend import attention_stand_ins
from tests.ascend.test_engine import OLDER_NNAL
from tests.ascend.test_operator_trial import trial, warnings_of
from tests.ascend.test_torchair import torchair
from tests.emulator import scenarios
from tests.support import heads, sliding
from tests.support.checkpoints import random_prompts

FULL = pytest.mark.full
FALLBACK = {"fallback_operators": ["paged_attention"]}


@pytest.fixture(scope="module")
def sliding_checkpoint(tmp_path_factory):
    @cache
    def write(name, head_size=64):
        return sliding.write(tmp_path_factory.mktemp(name), name, head_dim=head_size)

    return write


@pytest.mark.parametrize(
    ("chip", "lacks", "model", "head_size", "keys"),
    [
        ("a2", (), "sliding-first", 64, {}),
        ("310p", (), "sliding-first", 64, {}),
        pytest.param("a3", (), "all-sliding", 128, {}, marks=FULL),
        pytest.param("a3", (), "full-first", 512, {}, marks=FULL),
        pytest.param("a2", (), "full-first", 128, torchair(), marks=FULL),
        pytest.param("a2", (), "full-first", 64, FALLBACK, marks=FULL),
        pytest.param("310p", OLDER_NNAL, "all-sliding", 128, {}, marks=FULL),
        pytest.param("310p", (), "full-first", 64, FALLBACK, marks=FULL),
    ],
)
def test_prefills_and_replayed_steps_agree_with_transformers(
    emulate, load_emulated, sliding_checkpoint, chip, lacks, model, head_size, keys
):
    npu = emulate(chip, lacks=lacks)
    memory = npu.emulated
    folder = sliding_checkpoint(model, head_size)
    llm = load_emulated(folder, dtype="float16", **keys)
    traced_at_load = len(npu.traced_graphs)
    # While they decode, one sequence outgrows the window, one enters a new block and one leaves a block.
    sliding.check_answers(llm, folder, random_prompts(15, 380, 270), 12, "float16")
    assert llm.stats.replayed_steps > 0
    assert len(npu.traced_graphs) == traced_at_load

    stream = llm.stream(random_prompts(300)[0], sliding.greedy(4))
    next(stream)
    memory.ran.clear()
    list(stream)
    assert not memory.ran.slow_kernels


@pytest.mark.parametrize(
    ("chip", "lacks", "model", "method"),
    [
        ("310p", OLDER_NNAL, "mostly-full", "ngram"),
        pytest.param("310p", OLDER_NNAL, "all-sliding", "eagle", marks=FULL),
        pytest.param("310p", (), "full-first", "ngram", marks=FULL),
        pytest.param("a2", (), "sliding-first", "eagle", marks=FULL),
        pytest.param("a3", (), "all-sliding", "ngram", marks=FULL),
    ],
)
def test_drafts_leave_the_output_right(
    emulate, load_emulated, sliding_checkpoint, tmp_path, monkeypatch, chip, lacks, model, method
):
    emulate(chip, lacks=lacks)
    folder, settings = sliding_checkpoint(model), {"method": method}
    if method == "eagle":
        folder = tmp_path / "model"
        _, settings = heads.add_head(sliding_checkpoint(model), folder, method)
    scenarios.check_speculation(
        partial(load_emulated, folder), folder, settings, monkeypatch, dtype="float16"
    )


def test_within_its_window_a_model_keeps_the_310ps_decode_call(emulate, load_emulated, sliding_checkpoint):
    memory = emulate("310p").emulated
    llm = load_emulated(sliding_checkpoint("all-sliding"), max_model_len=sliding.WINDOW, enforce_eager=True)
    memory.calls.clear()
    llm.generate(random_prompts(5), sliding.greedy(4))
    assert memory.calls["_npu_paged_attention"] > 0
    assert memory.calls["_npu_paged_attention_splitfuse"] == 0


@pytest.mark.parametrize(
    ("chip", "extra_keys"),
    [("a2", 1), pytest.param("a2", 0, marks=FULL), pytest.param("310p", 0, marks=FULL)],
)
def test_the_trial_at_load_notices_a_window_that_is_one_key_too_long(
    emulate, sliding_checkpoint, monkeypatch, caplog, chip, extra_keys
):
    emulate(chip)
    band_bias = attention_stand_ins.band_bias
    monkeypatch.setattr(
        attention_stand_ins,
        "band_bias",
        lambda queries, context, earlier_keys: band_bias(queries, context, earlier_keys + extra_keys),
    )
    trial(sliding_checkpoint("all-sliding"))
    assert list(warnings_of(caplog)) == ["paged_attention"] * extra_keys
