"""The whole engine on each emulated chip."""

import itertools
import json
import re
from pathlib import Path

import pytest

from npu_runtime import SamplingParams
from npu_runtime.platforms.operators import OPERATOR_NAMES, POOLING_OPERATOR_NAMES
from tests.ascend.conftest import MODELS, skip_without
from tests.ascend.emulated_npu import SOC_VERSIONS
from tests.emulator import scenarios
from tests.server.harness import Server, text_of
from tests.support import checkpoints, oracle
from tests.support.checkpoints import random_prompts

ROOT = Path(__file__).parents[2]
CHIPS = list(SOC_VERSIONS)
MODES = ["eager", "graph"]
OLDER_NNAL = ("_npu_flash_attention_v3", "_npu_paged_attention_splitfuse_v2")
# Those that change a layout which another operator shares.
USUAL_FALLBACKS = {("a2", "paged_attention"), ("310p", "linear"), ("310p", "write_kv")}
OF_LATENT_MODELS = ("latent_attention", "layer_norm", "choose_positions", "sparse_attention")


def matrix():
    """By default each model runs on both sets of operators and in both modes. The A3 has the A2's."""
    for chip, (m, model), mode in itertools.product(CHIPS, enumerate(MODELS), MODES):
        if chip != "310p" or "deepseek" not in model:
            usual = [(("a3", "a2")[m // 2 % 2], MODES[m % 2]), ("310p", MODES[1 - m % 2])]
            if "deepseek" in model:
                usual.append(("a2", MODES[1 - m % 2]))
            yield pytest.param(chip, model, mode, marks=[pytest.mark.full] * ((chip, mode) not in usual))


@pytest.mark.parametrize(("chip", "model", "mode"), list(matrix()))
def test_a_crowded_batch_agrees_with_transformers(emulate, load_emulated, checkpoint, chip, model, mode):
    emulate(chip)
    llm = load_emulated(model, enforce_eager=mode == "eager", dtype="float16" if chip == "a3" else "auto")
    assert llm._engine.runner.platform.chip.name == f"ascend_{chip}"
    assert scenarios.dtype_of(llm) == ("bfloat16" if chip == "a2" else "float16")
    scenarios.check_crowded_batch(llm, checkpoint(model))
    assert (llm.stats.replayed_steps > 0) == (mode == "graph")


@pytest.mark.full
@pytest.mark.parametrize(("chip", "mode"), list(itertools.product(CHIPS, MODES)))
def test_smollm_agrees_with_transformers(emulate, load_emulated, smollm, chip, mode):
    emulate(chip)
    llm = load_emulated(
        smollm, enforce_eager=mode == "eager", compilation_config={"cudagraph_capture_sizes": [5]}
    )
    scenarios.check_crowded_batch(llm, smollm, new_tokens=8)
    assert (
        "Paris"
        in llm.generate(
            "France is in Europe, and its capital is", SamplingParams(temperature=0, max_tokens=3)
        )[0].text
    )


@pytest.mark.full
@pytest.mark.parametrize("chip", ["a3", "310p"])
def test_tokens_are_those_of_the_reference_platform(emulate, load_emulated, load, checkpoint, chip):
    emulate(chip)
    prompts = random_prompts(130, 3, 40)
    params = SamplingParams(temperature=0, max_tokens=12, logprobs=20, ignore_eos=True)
    theirs = load(checkpoint("qwen3-64"), platform="reference", dtype="float16").generate(prompts, params)
    ours = load_emulated("qwen3-64", dtype="float16").generate(prompts, params)
    for prompt, emulated, reference in zip(prompts, ours, theirs, strict=True):
        scale = oracle.logits(checkpoint("qwen3-64"), "float16", prompt).abs().max()
        for token, expected, top in zip(
            emulated.token_ids, reference.token_ids, reference.logprobs, strict=True
        ):
            if token != expected:
                assert top[expected].logprob - top[token].logprob <= oracle.TOLERANCES["float16"] * scale
                break


@pytest.mark.parametrize("chip", ["a2", "310p"])
def test_sampling_options_are_replayed(emulate, load_emulated, chip):
    emulate(chip)
    llm = load_emulated(dtype="float16")
    scenarios.check_sampling_options(llm)
    # One for each call of `generate`.
    assert llm.stats.eager_steps == 12


@pytest.mark.parametrize("top_p", [1, 0.999])
def test_any_top_k_takes_one_fused_call(emulate, load_emulated, tmp_path, top_p):
    npu = emulate("a2")
    llm = load_emulated(checkpoints.write(tmp_path, "qwen3", vocab_size=3000))
    npu.emulated.calls.clear()
    params = SamplingParams(temperature=2, top_k=1500, top_p=top_p, seed=0, logprobs=0, ignore_eos=True)
    (completion,) = llm.generate([[5]], params)
    assert 1024 < max(entry.rank for top in completion.logprobs for entry in top.values()) <= 1500
    assert llm.stats.replayed_steps == npu.emulated.calls["npu_top_k_top_p"] == len(completion.token_ids)


@pytest.mark.parametrize(
    ("chip", "lacks", "calls"),
    [
        ("a2", (), "npu_mrope npu_scatter_pa_kv_cache npu_fused_infer_attention_score npu_top_k_top_p"),
        (
            "310p",
            (),
            "npu_apply_rotary_pos_emb _npu_reshape_and_cache _npu_paged_attention " + " ".join(OLDER_NNAL),
        ),
        (
            "310p",
            OLDER_NNAL,
            "npu_apply_rotary_pos_emb _npu_reshape_and_cache _npu_paged_attention "
            "_npu_flash_attention _npu_paged_attention_splitfuse npu_format_cast",
        ),
    ],
    ids=["a2", "310p", "310p with an older NNAL"],
)
def test_the_fused_calls_are_the_ones_that_run(emulate, load_emulated, checkpoint, chip, lacks, calls):
    npu = emulate(chip, lacks=lacks)
    skip_without(npu, *calls.split())
    llm = load_emulated(enforce_eager=True)
    npu.emulated.calls.clear()
    npu.emulated.counts.clear()
    scenarios.check_crowded_batch(llm, checkpoint("llama-128"))
    llm.generate([[5, 6]], SamplingParams(max_tokens=2, **scenarios.ALL_OPTIONS))
    vendor_calls = {name for name in npu.emulated.calls if "npu" in name}
    assert vendor_calls == {"npu_rms_norm", "npu_add_rms_norm", "npu_swiglu", *calls.split()}
    assert npu.emulated.counts["synchronisations"] == llm.stats.eager_steps


@pytest.mark.parametrize(
    ("chip", "model", "calls"),
    [
        (
            "a2",
            "qwen3.5-moe",
            "npu_moe_gating_top_k_softmax_v2 npu_recurrent_gated_delta_rule npu_chunk_gated_delta_rule",
        ),
        (
            "a3",
            "deepseek-v3",
            "npu_moe_gating_top_k npu_fused_infer_attention_score npu_transpose_batchmatmul",
        ),
        ("310p", "qwen3.5-moe", "npu_moe_gating_top_k_softmax _npu_paged_attention"),
    ],
)
def test_experts_and_their_models_run_fused_and_wait_for_the_device_once(
    emulate, load_emulated, chip, model, calls
):
    npu = emulate(chip)
    skip_without(npu, *calls.split())
    memory = npu.emulated
    llm = load_emulated(model)
    first, decode = scenarios.count_steps(llm, memory, prompt_len=70, temperature=0)
    experts = {"npu_moe_init_routing_v2", "npu_grouped_matmul", "npu_moe_token_unpermute"}
    assert memory.calls.keys() >= {*experts, *calls.split()}
    assert (first["synchronisations"], decode["synchronisations"], decode["launches"]) == (1, 1, 3)


def test_the_310p_routes_more_rows_than_its_call_takes(emulate, load_emulated, checkpoint):
    emulate("310p")
    llm = load_emulated("granite-moe", max_num_batched_tokens=1500)
    prompts = random_prompts(400, 400, 400)
    completions = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=1, logprobs=5))
    assert llm.stats.eager_steps == 1
    share = oracle.TOLERANCES["float16"]
    oracle.check_greedy_completion(checkpoint("granite-moe"), "float16", share, prompts[2], completions[2])


@pytest.mark.parametrize(
    ("chip", "name"),
    [
        pytest.param(chip, name, marks=[pytest.mark.full] * ((chip, name) not in USUAL_FALLBACKS))
        for chip, name in itertools.product(["a2", "310p"], OPERATOR_NAMES)
        if (chip != "310p" or name not in OF_LATENT_MODELS) and name not in POOLING_OPERATOR_NAMES
    ],
)
def test_any_operator_can_fall_back_inside_the_graph(emulate, load_emulated, checkpoint, chip, name):
    npu = emulate(chip)
    model = checkpoints.VARIANT_WITH.get(name, "llama-128")
    usual = load_emulated(model, enforce_eager=True)._engine.runner.platform.ops.calls.get(name, ())
    npu.emulated.calls.clear()
    llm = load_emulated(model, fallback_operators=[name])
    scenarios.check_crowded_batch(llm, checkpoint(model))
    # The masks are cast to NZ too, and the other norms share the call of the norm across ranks.
    shared = {"npu_rms_norm"} if name == "rms_norm_across" else {"npu_format_cast"}
    assert not (set(usual) - shared) & npu.emulated.calls.keys()
    assert llm.stats.replayed_steps > 0


def test_the_310p_takes_the_older_masks_before_cann_9_1(emulate, load_emulated, checkpoint):
    npu = emulate("310p", cann="9.0.1")
    scenarios.check_crowded_batch(load_emulated(), checkpoint("llama-128"))
    assert npu.emulated.calls.keys().isdisjoint(OLDER_NNAL)


def test_without_nnal_the_310p_warns_and_still_serves(emulate, load_emulated, checkpoint, caplog):
    emulate("310p", lacks=("_npu_paged_attention", "_npu_reshape_and_cache", *OLDER_NNAL))
    scenarios.check_crowded_batch(load_emulated(), checkpoint("llama-128"))
    assert "_npu_paged_attention is missing; install NNAL" in caplog.text


@pytest.mark.parametrize(
    ("chip", "lacks"), [("a2", ()), pytest.param("310p", (), marks=pytest.mark.full), ("310p", OLDER_NNAL)]
)
def test_memory_grows_with_the_context_limit_and_not_its_square(
    emulate, load_emulated, tmp_path, chip, lacks
):
    folder = checkpoints.write(tmp_path, "qwen3", max_position_embeddings=1 << 18)
    peaks = []
    for context in (1 << 14, 1 << 16):
        memory = emulate(chip, lacks=lacks).emulated
        keys = {"max_num_seqs": 1, "max_num_batched_tokens": 32, "num_gpu_blocks_override": None}
        llm = load_emulated(folder, max_model_len=context, **keys)
        memory.peak = memory.allocated
        llm.generate(random_prompts(70), SamplingParams(max_tokens=2))
        peaks.append(memory.peak)
    assert peaks[0] < peaks[1] <= 4 * peaks[0]


def test_the_310p_gives_the_cache_half_of_what_is_left(emulate, load_emulated):
    blocks = {}
    for chip in ("a2", "310p"):
        npu = emulate(chip)
        # Without them the 310P holds no masks, so it has more left than the A2.
        skip_without(npu, *OLDER_NNAL)
        npu.runtime.total_bytes = 1 << 28
        keys = {"max_num_seqs": 1024, "max_num_batched_tokens": 1024, "num_gpu_blocks_override": None}
        llm = load_emulated(enforce_eager=True, **keys)
        blocks[chip] = llm._engine.runner.caches.layout.num_blocks
    assert 0.3 < blocks["310p"] / blocks["a2"] <= 0.5


def test_a_long_batch_of_padding_rows_writes_to_slots_of_their_own(emulate, load_emulated, checkpoint):
    emulate("a2")
    keys = {
        "max_num_seqs": 140,
        "max_num_batched_tokens": 140,
        "compilation_config": {"cudagraph_capture_sizes": [140]},
    }
    (prompt,) = random_prompts(4)
    (completion,) = load_emulated(**keys).generate(
        [prompt], SamplingParams(temperature=0, max_tokens=3, logprobs=5)
    )
    oracle.check_greedy_completion(
        checkpoint("llama-128"), "bfloat16", oracle.TOLERANCES["bfloat16"], prompt, completion
    )


@pytest.mark.parametrize(
    ("chip", "mode"),
    [
        pytest.param(chip, mode, marks=[pytest.mark.full] * ((chip, mode) != ("a2", "graph")))
        for chip, mode in itertools.product(CHIPS, MODES)
    ],
)
def test_the_launch_table_in_the_docs_is_true(emulate, load_emulated, tmp_path, chip, mode):
    folder = checkpoints.write(tmp_path, "llama", head_dim=128, intermediate_size=96, num_hidden_layers=32)
    memory = emulate(chip).emulated
    llm = load_emulated(
        folder, enforce_eager=mode == "eager", compilation_config={"cudagraph_capture_sizes": [2]}
    )
    streams = [llm.stream([5, 6], SamplingParams(temperature=0, ignore_eos=True))]
    next(streams[0])
    _, decode = scenarios.count_steps(llm, memory, temperature=0)
    family = "310P" if chip == "310p" else "A2, A3"
    counts = " | ".join(str(decode[name]) for name in ("launches", "refreshes", "synchronisations"))
    row = f"| {family} | {mode} | {counts} |"
    assert row in (ROOT / "docs" / "ascend.md").read_text().splitlines()


def test_through_a_real_triton_with_two_instances(emulate, load_emulated, checkpoint, tmp_path, monkeypatch):
    (tmp_path / "from_the_toolkit.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    settings = {"model": str(checkpoint("qwen3-64")), "platform": "emulated", "device_ids": [3, 1]}
    (tmp_path / "llm" / "1").mkdir(parents=True)
    (tmp_path / "llm" / "config.pbtxt").write_text(
        'backend: "python"\ninstance_group [{ count: 2, kind: KIND_MODEL }]'
    )
    (tmp_path / "llm" / "1" / "model.json").write_text(
        json.dumps(settings | scenarios.CROWDED | scenarios.TWO_SIZES)
    )
    (tmp_path / "llm" / "1" / "model.py").write_text(
        f"import sys\nsys.path.append({str(ROOT)!r})\n"
        "from tests.ascend.emulated_backend import TritonPythonModel\n"
    )
    emulate("a2")
    params = {"temperature": 0, "max_tokens": 20, "ignore_eos": True}
    (expected,) = load_emulated("qwen3-64").generate("the lazy dog", SamplingParams(**params))
    with Server("--model-repository", tmp_path).wait_until_ready() as server, server.grpc() as stream:
        for _ in range(3):
            assert (
                text_of(stream.ask("the lazy dog", stream=True, sampling_parameters=params)) == expected.text
            )
        assert server.settled_steps() == 60
        assert (server.counter("replayed_steps"), server.counter("piecewise_steps")) == (60, 3)
        assert sorted(re.findall(r"emulating device (\d)", server.output)) == ["1", "3"]
