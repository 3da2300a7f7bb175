"""At load, a fused call that is refused or wrong gives way to PyTorch."""

import logging
import re
from contextlib import closing, contextmanager
from functools import partial

import pytest
import torch

from npu_runtime import ConfigError, EngineConfig, SamplingParams
from npu_runtime.checkpoint.checkpoint import Checkpoint
from npu_runtime.runner.operator_trial import create_checked_platform
from tests.ascend import faults
from tests.ascend.conftest import MODELS, skip_without
from tests.emulator import scenarios
from tests.support import checkpoints, oracle, quantised, routers
from tests.support.checkpoints import random_prompts
from tests.support.ports import reserve_port
from tests.support.ranks import layout, torchrun

FULL = pytest.mark.full
GREEDY = SamplingParams(temperature=0, max_tokens=4, logprobs=5, ignore_eos=True)
ONE_SIZE = {"compilation_config": {"cudagraph_capture_sizes": [2]}}
DRAFTS = {"speculative_config": {"method": "ngram", "prompt_lookup_min": 1, **scenarios.FIXED_DEPTH}}


def trial(folder, **keys):
    config = EngineConfig(model=folder, platform="emulated", **keys)
    checkpoint = Checkpoint(folder)
    return create_checked_platform(config, checkpoint.architecture.shape(config), checkpoint)


def warnings_of(caplog):
    """By operator, why it fell back."""
    messages = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    return dict(
        re.findall(r"^(\w+) runs on its slow PyTorch fallback, since (.*)", "\n".join(messages), re.M)
    )


def check_answers(llm, folder):
    prompts = random_prompts(9, 20)
    dtype = scenarios.dtype_of(llm)
    for prompt, completion in zip(prompts, llm.generate(prompts, GREEDY), strict=True):
        oracle.check_greedy_completion(folder, dtype, oracle.TOLERANCES[dtype], prompt, completion)


def note_calls(npu):
    """Each vendor call from now on, with the dtypes of the tensors that it is given."""
    seen = set()
    compute = npu.emulated.compute

    def noting(operator, args, kwargs):
        if operator.namespace in ("npu", "atb"):
            given = [*enumerate(args), *kwargs.items()]
            dtypes = frozenset((name, each.dtype) for name, each in given if isinstance(each, torch.Tensor))
            seen.add((operator.name(), dtypes))
        return compute(operator, args, kwargs)

    npu.emulated.compute = noting
    return seen


@pytest.mark.parametrize(
    ("chip", "cann", "model", "int8", "keys"),
    [
        ("a3", "9.1.0", "deepseek-v3", "loaded", DRAFTS),
        ("310p", "9.1.0", "qwen3.5-moe", None, DRAFTS),
        pytest.param("a2", "9.1.0", "qwen3.5-moe", None, DRAFTS, marks=FULL),
        pytest.param("a2", "9.1.0", "qwen3-moe", "static", {"dtype": "float16"}, marks=FULL),
        pytest.param("a2", "9.0.0", "qwen2-48", "loaded", {}, marks=FULL),
        pytest.param("a3", "9.1.0", "deepseek-v3", None, {}, marks=FULL),
        pytest.param("310p", "9.0.0", "granite-moe", "loaded", DRAFTS, marks=FULL),
        pytest.param("310p", "9.1.0", "qwen3-moe", "static", {}, marks=FULL),
    ],
)
def test_the_trial_makes_every_call_that_the_model_makes(
    emulate, load_emulated, checkpoint, tmp_path, caplog, chip, cann, model, int8, keys
):
    folder = checkpoint(model)
    if int8 == "static":
        folder = quantised.modelslim(folder, tmp_path, kind="W8A8")[0]
    keys = keys | {"quantization": "int8" if int8 == "loaded" else None}
    npu = emulate(chip, cann=cann)
    seen = note_calls(npu)
    trial(folder, **keys)
    tried = set(seen)
    assert warnings_of(caplog) == {}

    seen.clear()
    llm = load_emulated(folder, check_operators=False, enforce_eager=True, **keys)
    for sampling in ({"top_k": 5}, {"top_p": 0.5}, scenarios.ALL_OPTIONS):
        # The longest takes two chunks, the second of them beside sequences that decode.
        llm.generate(
            [[5, 6, 5, 6], *random_prompts(1, 130)], SamplingParams(max_tokens=5, seed=0, **sampling)
        )
    assert (llm.stats.drafted_tokens > 0) == ("speculative_config" in keys)
    assert len(seen) > 5
    assert seen <= tried, seen - tried


@pytest.mark.parametrize(
    ("chip", "model", "fault", "call", "operator"),
    [
        ("a2", "qwen3-64", faults.refuse, "npu_mrope", "rotary"),
        ("310p", "qwen3-64", faults.spoil, "npu_rms_norm", "rms_norm"),
        pytest.param(
            "310p", "qwen3-64", faults.refuse, "_npu_paged_attention", "paged_attention", marks=FULL
        ),
        pytest.param(
            "a2", "qwen3.5", faults.refuse, "npu_recurrent_gated_delta_rule", "gated_delta_rule", marks=FULL
        ),
        pytest.param(
            "a2", "llama-128", faults.spoil, "npu_fused_infer_attention_score", "paged_attention", marks=FULL
        ),
    ],
)
def test_the_model_answers_rightly_despite_a_faulty_call(
    emulate, load_emulated, checkpoint, caplog, chip, model, fault, call, operator
):
    fault(emulate(chip), call)
    llm = load_emulated(model, check_operators=True, **ONE_SIZE)
    ((blamed, reason),) = warnings_of(caplog).items()
    assert (blamed, call in reason) == (operator, True)
    assert (faults.REFUSAL in reason) == (fault is faults.refuse)
    check_answers(llm, checkpoint(model))
    assert llm.stats.replayed_steps > 0


@pytest.mark.parametrize(
    ("chip", "model", "keys", "call", "kept"),
    [
        (
            "a2",
            "granite-moe",
            {"quantization": "int8"},
            "npu_grouped_matmul_swiglu_quant_v2",
            "npu_grouped_matmul",
        ),
        pytest.param(
            "a3",
            "deepseek-v3",
            {},
            "npu_transpose_batchmatmul",
            "npu_fused_infer_attention_score",
            marks=FULL,
        ),
        pytest.param(
            "a2", "qwen3.5", {}, "npu_chunk_gated_delta_rule", "npu_recurrent_gated_delta_rule", marks=FULL
        ),
        pytest.param("310p", "qwen3.5", {}, "index_copy_", "index_put_", marks=FULL),
    ],
)
def test_a_refused_optional_call_costs_its_operator_nothing_else(
    emulate, load_emulated, checkpoint, caplog, chip, model, keys, call, kept
):
    npu = emulate(chip)
    skip_without(npu, call)
    faults.refuse(npu, call)
    llm = load_emulated(model, check_operators=True, enforce_eager=True, **keys)
    assert f"{call} is not used, since" in caplog.text
    assert warnings_of(caplog) == {}
    npu.emulated.calls.clear()
    if keys:
        assert len(llm.generate(random_prompts(9), GREEDY)[0].token_ids) == GREEDY.max_tokens
    else:
        check_answers(llm, checkpoint(model))
    assert npu.emulated.calls[kept] > 0


@pytest.mark.parametrize(
    ("chip", "model", "int8", "fault", "call", "operator"),
    [
        # The checks of attention and of the experts make these calls too.
        ("a2", "qwen3-64", False, faults.skip, "npu_scatter_pa_kv_cache", "write_kv"),
        ("a2", "granite-moe", False, faults.spoil, "npu_swiglu", "swiglu"),
        pytest.param("a2", "qwen3.5", False, faults.spoil, "npu_rms_norm", "rms_norm", marks=FULL),
        pytest.param("a2", "qwen3-64", True, faults.spoil, "npu_quant_matmul", "linear", marks=FULL),
        pytest.param("a2", "qwen3-64", False, faults.refuse, "npu_top_k_top_p", "top_k_top_p", marks=FULL),
        pytest.param("a2", "granite-moe", False, faults.spoil, "npu_grouped_matmul", "experts", marks=FULL),
        pytest.param(
            "310p", "granite-moe", False, faults.refuse, "npu_moe_gating_top_k_softmax", "route", marks=FULL
        ),
        pytest.param(
            "310p", "qwen3-64", False, faults.refuse, "_npu_reshape_and_cache", "write_kv", marks=FULL
        ),
    ],
)
def test_only_the_faulty_operator_is_blamed(
    emulate, checkpoint, caplog, chip, model, int8, fault, call, operator
):
    fault(emulate(chip), call)
    platform = trial(checkpoint(model), quantization="int8" if int8 else None)
    ((blamed, reason),) = warnings_of(caplog).items()
    assert (blamed, call in reason) == (operator, True)
    assert platform.traits.config.fallback_operators == (operator,)


def test_a_call_that_leaves_the_device_unusable_is_named_with_the_way_out(emulate, checkpoint):
    npu = emulate("a2")
    faults.break_device(npu, "npu_swiglu")
    with pytest.raises(ConfigError, match=r'npu_swiglu was refused.*"fallback_operators": \["swiglu"\]'):
        trial(checkpoint("qwen3-64"))


def test_the_setting_turns_the_trial_off(emulate, checkpoint):
    seen = note_calls(emulate("a2"))
    trial(checkpoint("qwen3-64"), check_operators=False)
    assert seen == set()


def test_the_trial_frees_its_memory(emulate, checkpoint):
    memory = emulate("310p").emulated
    unchecked = trial(checkpoint("granite-moe"), check_operators=False)
    expected = memory.allocated
    del unchecked
    assert memory.allocated == 0
    checked = trial(checkpoint("granite-moe"))
    assert memory.allocated == expected
    assert checked.traits.config.fallback_operators == ()


@contextmanager
def two_ranks(chip, *fault):
    """The settings of an engine whose second rank is another process, which alone has this fault."""
    port, torchrun_port = reserve_port(), reserve_port()
    worker = ["-m", "tests.ascend.emulated_worker", chip, f"127.0.0.1:{port}", *fault]
    with torchrun(1, torchrun_port, *worker):
        yield {"nnodes": 2, "master_addr": "127.0.0.1", "master_port": port}


def test_all_ranks_fall_back_when_one_fails(emulate, load_emulated, tmp_path, caplog, capfd):
    keys = MODELS["granite-moe"][1] | {"hidden_size": 1024, "initializer_range": 0.04}
    folder = checkpoints.write(
        tmp_path, "granite-moe", routers.make_decisive, num_attention_heads=4, num_key_value_heads=4, **keys
    )
    emulate("a3")
    load = partial(load_emulated, folder, check_operators=True, dtype="float16", **layout(tp=2, ep=True))
    with two_ranks("a3", "refuse", "npu_grouped_matmul") as hosts, closing(load(**hosts, **ONE_SIZE)) as llm:
        # MC2 needs the fused experts, so ranks that disagreed would wait in different collectives.
        assert not llm._engine.runner.dispatch.uses_mc2
        check_answers(llm, folder)
    reason = f"on rank 1 npu_grouped_matmul was refused: {faults.REFUSAL}"
    assert warnings_of(caplog) == {"experts": reason}
    assert f"experts runs on its slow PyTorch fallback, since {reason}" in capfd.readouterr().err
