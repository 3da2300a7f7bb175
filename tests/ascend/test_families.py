"""Each further family on the emulated chips, in graphs and on the fused calls that are meant for it."""

from functools import partial

import pytest

from npu_runtime import ConfigError, SamplingParams
from tests.ascend.conftest import FAMILIES
from tests.ascend.test_operator_trial import warnings_of
from tests.ascend.test_torchair import convert, frozen, torchair  # noqa: F401
from tests.emulator import scenarios
from tests.support import heads, oracle
from tests.support.checkpoints import random_prompts
from tests.support.mxfp4 import mxfp4
from tests.support.quantised import W8A8_TOLERANCE, modelslim

full = pytest.mark.full
ATTENTION = "npu_fused_infer_attention_score"
SPARSE = {"npu_lightning_indexer", "npu_sparse_flash_attention"}
EXPERTS = {"npu_grouped_matmul"}
SIGMOID = {"npu_moe_gating_top_k", *EXPERTS}
SOFTMAX = {"npu_moe_gating_top_k_softmax_v2", *EXPERTS}
ON_A2_A3 = {
    "mistral": {ATTENTION},
    "granite": {ATTENTION},
    "mixtral": {ATTENTION, *SOFTMAX},
    "minimax-m2": {ATTENTION, *SIGMOID},
    "glm4-moe": {ATTENTION, *SIGMOID},
    "qwen3-next": {ATTENTION, "npu_recurrent_gated_delta_rule", *SOFTMAX},
    "gpt-oss": {f"{ATTENTION}_v2", "npu_clipped_swiglu", *SOFTMAX},
    "kimi-k2": {ATTENTION, *SIGMOID},
    "glm4-moe-lite": {ATTENTION, *SIGMOID},
    **dict.fromkeys(("deepseek-v3.2", "glm-5", "glm-5.2"), SPARSE | SIGMOID),
}
ON_310P = {
    "mistral": {"_npu_paged_attention_splitfuse"},
    "granite": {"_npu_paged_attention"},
    **dict.fromkeys(("mixtral", "minimax-m2", "glm4-moe", "qwen3-next"), EXPERTS | {"_npu_paged_attention"}),
    "gpt-oss": EXPERTS,
}
USUAL = {("a2", "gpt-oss"), ("a3", "glm-5.2")}
GREEDY = SamplingParams(temperature=0, max_tokens=4, logprobs=5, ignore_eos=True)
ONE_SIZE = {"compilation_config": {"cudagraph_capture_sizes": [2], "cudagraph_mode": "FULL_DECODE_ONLY"}}


def matrix():
    """The A2 and the A3 have the same operators, so they take turns. Only bfloat16 fuses the delta rule."""
    for number, model in enumerate(FAMILIES):
        chip = "a2" if model == "qwen3-next" else ("a2", "a3")[number % 2]
        yield pytest.param(chip, model, ON_A2_A3[model], marks=[full] * ((chip, model) not in USUAL))
        if model in ON_310P:
            yield pytest.param("310p", model, ON_310P[model], marks=full)


def slow_kernels_of_decoding(llm, memory):
    stream = llm.stream([5, 6, 7], SamplingParams(max_tokens=6, ignore_eos=True, top_p=0.9, seed=0))
    next(stream)
    memory.ran.clear()
    before = llm.stats.replayed_steps
    list(stream)
    assert llm.stats.replayed_steps > before
    return sorted(memory.ran.slow_kernels)


@pytest.mark.parametrize(("chip", "model", "calls"), list(matrix()))
def test_a_crowded_batch_agrees_with_transformers(emulate, load_emulated, checkpoint, chip, model, calls):
    memory = emulate(chip).emulated
    llm = load_emulated(model, dtype="float16" if chip == "a3" else "auto")
    scenarios.check_crowded_batch(llm, checkpoint(model))
    assert calls <= set(memory.calls)
    assert slow_kernels_of_decoding(llm, memory) == []
    step = scenarios.count_steps(llm, memory, temperature=0)[1]
    assert (step["launches"], step["synchronisations"]) == (3, 1)
    assert (step["refreshes"] > 0) == (chip != "310p" and not calls >= SPARSE)


@full
def test_sparse_mtp_leaves_the_output_right(emulate, load_emulated, checkpoint, tmp_path, monkeypatch):
    memory = emulate("a3").emulated
    folder = tmp_path / "model"
    _, settings = heads.add_head(checkpoint("glm-5.2"), folder, "mtp")
    load = partial(load_emulated, folder)
    llm = scenarios.check_speculation(load, folder, settings, monkeypatch, dtype="float16")
    step = scenarios.count_steps(llm, memory, temperature=0)[1]
    assert (llm.stats.depth, step["launches"], step["synchronisations"]) == (3, 3, 1)
    assert step["refreshes"] == 0
    assert slow_kernels_of_decoding(llm, memory) == []


@full
def test_replayed_drafts_of_a_sparse_head_are_right(
    emulate, load_emulated, checkpoint, tmp_path, monkeypatch
):
    emulate("a2")
    head, settings = heads.add_head(checkpoint("glm-5.2"), tmp_path / "model", "mtp")
    scenarios.check_draft_logits(partial(load_emulated, tmp_path / "model"), head, settings, monkeypatch)


@full
@pytest.mark.parametrize(
    ("model", "nodes"),
    [
        ("gpt-oss", {"FusedInferAttentionScore": 3, "ClippedSwiglu": 3}),
        ("glm-5.2", {"LightningIndexer": 3, "SparseFlashAttention": 6}),
        ("glm4-moe-lite", {"FusedInferAttentionScore": 3}),
        ("minimax-m2", {"FusedInferAttentionScore": 2}),
    ],
)
def test_the_real_torchair_converts_every_operator(convert, model, nodes):  # noqa: F811
    converted = convert(model, **torchair())
    kinds = [kind for kind, _ in converted.values()]
    assert {kind: kinds.count(kind) for kind in nodes} == nodes
    if "LightningIndexer" in nodes:
        # Anything between a write and the graph's own input would copy a whole cache in every step.
        written = [
            inputs[0].split(":")[0] for kind, inputs in converted.values() if kind == "ScatterNdUpdate"
        ]
        assert sum(converted[name][0] in ("Data", "RefData") for name in written) == 2 * 6 + 3


def check(llm, folder, tolerance):
    prompts = random_prompts(9, 40)
    for prompt, completion in zip(prompts, llm.generate(prompts, GREEDY), strict=True):
        oracle.check_greedy_completion(folder, "float32", tolerance, prompt, completion)
    assert llm.stats.replayed_steps


@full
@pytest.mark.parametrize("model", ["gpt-oss", "deepseek-v3.2"])
def test_a_traced_step_gives_the_right_tokens(emulate, load_emulated, checkpoint, model):
    emulate("a2")
    llm = load_emulated(model, dtype="float16", **torchair(graph_batch_sizes=[2]))
    check(llm, checkpoint(model), oracle.TOLERANCES["float16"])


@full
@pytest.mark.parametrize(
    ("chip", "model", "quantization"),
    [
        ("a2", "gpt-oss", "int4"),
        ("a3", "glm-5", "int8"),
        ("a2", "deepseek-v3.2", "int4"),
        ("310p", "minimax-m2", "int8"),
    ],
)
def test_quantised_weights_pass_the_trial_and_agree_with_the_reference(
    emulate, load_emulated, load, checkpoint, caplog, chip, model, quantization
):
    emulate(chip)
    keys = {"dtype": "float16", "quantization": quantization}
    llm = load_emulated(model, check_operators=True, **keys, **ONE_SIZE)
    assert warnings_of(caplog) == {}
    (prompt,) = random_prompts(30)
    (ours,) = llm.generate([prompt], GREEDY)
    reference = load(checkpoint(model), platform="reference", enforce_eager=True, **keys)
    scoring = SamplingParams(max_tokens=1, prompt_logprobs=0)
    (theirs,) = reference.generate([prompt + ours.token_ids], scoring)
    share = W8A8_TOLERANCE if quantization == "int8" else oracle.TOLERANCES["float16"]
    allowed = share * oracle.logits(checkpoint(model), "float32", prompt).abs().max()
    expected = theirs.prompt_logprobs[len(prompt) :]
    for token, own, other in zip(ours.token_ids, ours.logprobs, expected, strict=True):
        assert abs(own[token].logprob - other[token].logprob) < allowed


@pytest.mark.parametrize(
    ("chip", "quantization"),
    [("a2", None), pytest.param("a3", "int8", marks=full), pytest.param("310p", "int8", marks=full)],
)
def test_mxfp4_is_widened(emulate, load_emulated, checkpoint, tmp_path, caplog, chip, quantization):
    emulate(chip)
    folder, dequantised = mxfp4(checkpoint("gpt-oss"), tmp_path)
    with caplog.at_level("INFO", logger="npu_runtime"):
        llm = load_emulated(folder, dtype="float16", quantization=quantization, **ONE_SIZE)
    assert "has no MXFP4" in caplog.text
    check(llm, dequantised, W8A8_TOLERANCE if quantization else oracle.TOLERANCES["float16"])


@full
@pytest.mark.parametrize(
    ("chip", "kind", "calls"),
    [
        ("a2", "W8A16", {"npu_weight_quant_batchmatmul"}),
        ("310p", "W8A16", set()),
        ("310p", "W8A8S", {"npu_quantize", "npu_quant_matmul", "npu_quant_grouped_matmul_dequant"}),
    ],
)
def test_more_of_modelslims_formats(emulate, load_emulated, checkpoint, tmp_path, chip, kind, calls):
    memory = emulate(chip).emulated
    folder, dequantised = modelslim(checkpoint("qwen3-moe"), tmp_path, kind)
    llm = load_emulated(folder, dtype="float16", check_operators=True, **ONE_SIZE)
    memory.calls.clear()
    check(llm, dequantised, oracle.TOLERANCES["float16"] if kind == "W8A16" else W8A8_TOLERANCE)
    assert {name for name in memory.calls if "quant" in name} == calls


@pytest.mark.parametrize(
    ("chip", "model", "keys", "cause"),
    [
        ("a2", "gpt-oss", {"kv_cache_dtype": "int8"}, "takes sinks only with a cache of floats"),
        ("310p", "glm-5.2", {}, "no latent attention"),
    ],
)
def test_what_a_chip_cannot_run_is_refused(emulate, load_emulated, chip, model, keys, cause):
    emulate(chip)
    with pytest.raises(ConfigError, match=cause):
        load_emulated(model, **keys)
