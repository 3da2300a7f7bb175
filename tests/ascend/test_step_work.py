"""A step takes the chip's fast kernels, and does no work that its batch does not need."""

import weakref
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from npu_runtime import ConfigError, EngineConfig, SamplingParams
from npu_runtime.moe.dispatch import plan_dispatch
from npu_runtime.platforms.ascend import aclnn_attention
from npu_runtime.platforms.capture_rules import OperatorInterceptor
from npu_runtime.platforms.operands import Routing
from npu_runtime.platforms.registry import create_traits
from npu_runtime.runner.graph_plan import plan_graph_shapes
from npu_runtime.runner.limits import Limits
from tests.ascend.conftest import skip_without
from tests.ascend.test_refusals import TYPICAL_MODEL, start
from tests.emulator import scenarios
from tests.support import checkpoints
from tests.support.checkpoints import random_prompts
from tests.support.ranks import layout

ONE_SIZE = {"compilation_config": {"cudagraph_capture_sizes": [1]}, "max_num_seqs": 1}
OPTIONS = {
    "min_tokens": 6,
    "logit_bias": {3: 1},
    "repetition_penalty": 1.2,
    "min_p": 0.01,
    "top_k": 20,
    "top_p": 0.9,
    "logprobs": 2,
}


def decode_tally(llm, memory, **keys):
    """Of the decode steps of one request."""
    stream = llm.stream([5, 6, 7], SamplingParams(max_tokens=6, ignore_eos=True, seed=0, **keys))
    next(stream)
    memory.ran.clear()
    list(stream)
    return memory.ran.kernels.total(), memory.ran.bytes.total(), sorted(memory.ran.slow_kernels)


def note_calls(monkeypatch, llm, name):
    """Gains the arguments of each eager call of a vendor's operator."""
    calls, runner = [], llm._engine.runner
    forward = runner.forward

    def note(operator, args, kwargs):
        if operator.overloadpacket.__name__ == name:
            calls.append(args)
        return operator(*args, **kwargs)

    def noting(step):
        with OperatorInterceptor(note):
            return forward(step)

    monkeypatch.setattr(runner, "forward", noting)
    return calls


@pytest.mark.parametrize("chip", ["a2", "310p"])
def test_each_sampling_option_costs_only_the_requests_that_use_it(emulate, load_emulated, tmp_path, chip):
    # Beyond the sizes at which the 310P moves a scatter or a gather to its AI CPU.
    folder = checkpoints.write(tmp_path, "qwen3", vocab_size=50_000, max_position_embeddings=1 << 16)
    tallies = []
    for context in (1 << 9, 1 << 15):
        memory = emulate(chip).emulated
        llm = load_emulated(folder, max_model_len=context, num_gpu_blocks_override=256, **ONE_SIZE)
        tallies.append(decode_tally(llm, memory, **OPTIONS))
    (kernels, moved, slow), with_long_limit = tallies
    assert slow == []
    # Only the attention calls, whose cost is counted from whole tensors here, see the wider block table.
    assert with_long_limit[0] == kernels
    assert with_long_limit[1] - moved < 1 << 15
    for left_out in OPTIONS.keys() - {"top_k", "top_p"}:
        fewer = {key: value for key, value in OPTIONS.items() if key != left_out}
        assert decode_tally(llm, memory, **fewer)[0] < kernels, left_out
    assert llm.stats.eager_steps == 6


def test_with_few_graphs_one_stream_has_its_own_and_none_samples():
    sizes, variants = start("310p", layout(tp=2), layers=40).traits.plan_graphs(32)
    assert (sizes, variants) == ([1, 6, 32], (None,))


@pytest.mark.parametrize(
    ("layers", "sizes", "graphs"), [(64, {"tp": 4}, 2), (40, {"tp": 2, "dp": 2}, 1), (16, {"tp": 2}, 8)]
)
def test_the_310p_has_graphs_for_as_many_collectives_as_it_has_events(layers, sizes, graphs):
    assert start("310p", layout(**sizes), layers=layers).traits.max_graphs == graphs


@pytest.mark.parametrize(("sizes", "graphs"), [({"tp": 8}, 1), ({"dp": 8}, 2)])
def test_a_norm_over_all_heads_takes_events_under_tensor_parallelism(sizes, graphs):
    assert start("310p", layout(**sizes), layers=62, norms_across_ranks=True).traits.max_graphs == graphs


def test_a_chip_with_room_for_one_graph_gets_one_or_the_two_that_are_listed():
    def planned(**keys):
        traits = start("310p", layout(tp=2, dp=2) | keys, layers=48).traits
        limits = Limits(
            4096,
            32,
            2048,
            20,
            128,
            1000,
            max_depth=3 if "speculative_config" in keys else 0,
            max_verified_tokens=512,
        )
        return [
            shape[:2]
            for shape in plan_graph_shapes(
                traits, limits, plan_dispatch(traits.config, traits.dispatch, 32, 4)
            )
        ]

    assert planned(speculative_config={"method": "ngram"}) == [(32, 0)]
    assert len(planned(compilation_config={"cudagraph_capture_sizes": [1, 8]})) == 2


@pytest.mark.parametrize(
    ("sizes", "has_experts", "is_refused"),
    [({"tp": 2}, False, True), ({"dp": 2}, True, True), ({"tp": 2, "dp": 2}, False, False)],
)
def test_the_310p_keeps_its_collectives_within_a_host(sizes, has_experts, is_refused):
    config = EngineConfig(model="m", platform="ascend_310p", nnodes=2, master_addr="h", **layout(**sizes))
    model = TYPICAL_MODEL if has_experts else replace(TYPICAL_MODEL, routing=None)
    with pytest.raises(ConfigError, match="stay within one host") if is_refused else nullcontext():
        create_traits(config, model)


@pytest.mark.parametrize(
    ("sizes", "fallbacks"),
    [
        ({}, set()),
        ({"routing": Routing(experts=40, top_k=8)}, {"route"}),
        ({"hidden_size": 80}, {"experts"}),
        ({"hidden_size": 2880}, set()),
    ],
)
def test_experts_that_the_310p_does_not_take_run_in_pytorch(sizes, fallbacks):
    assert start("310p", **sizes).traits.fallbacks - {"gated_delta_rule"} == fallbacks


@pytest.mark.parametrize("chip", ["a2", "310p"])
def test_packing_experts_lets_go_of_each_matrix_and_so_of_its_mapped_file(chip):
    platform = start(chip)
    held = weakref.WeakSet()

    def matrices():
        for _ in range(8):
            assert len(held) <= 2
            matrix = torch.ones(32, 32, dtype=platform.ops.dtype)
            held.add(matrix.untyped_storage())
            yield matrix

    with platform.activate():
        assert platform.ops.pack_experts(matrices(), 8).data.shape == (8, 32, 32)


def test_rows_that_decode_stay_out_of_the_delta_rules_prefill_kernel(emulate, load_emulated, monkeypatch):
    skip_without(emulate("a2"), "npu_chunk_gated_delta_rule")
    llm = load_emulated("qwen3.5")
    running, arriving = random_prompts(3, 9)
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    stream = llm.stream(running, params)
    next(stream)
    prefills = note_calls(monkeypatch, llm, "npu_chunk_gated_delta_rule")
    decodes = note_calls(monkeypatch, llm, "npu_recurrent_gated_delta_rule")
    llm.generate([arriving], params)
    assert [len(query) for query, *_ in prefills] == [9, 9]
    assert [len(query) for query, *_ in decodes] == [1, 1]


def test_cann_9_0_keeps_the_delta_rules_decode_kernel(emulate, load_emulated, checkpoint, caplog):
    memory = emulate("a2", cann="9.0.0").emulated
    scenarios.check_crowded_batch(load_emulated("qwen3.5"), checkpoint("qwen3.5"))
    assert memory.calls["npu_recurrent_gated_delta_rule"] > 0 == memory.calls["npu_chunk_gated_delta_rule"]
    assert "gated_delta_rule is slower without npu_chunk_gated_delta_rule" in caplog.text


@pytest.mark.parametrize("model", ["qwen3-64", "llama3-256"])
def test_one_attention_call_serves_queries_of_any_lengths(emulate, load_emulated, model):
    memory = emulate("a2").emulated
    llm = load_emulated(model, enforce_eager=True)
    memory.calls.clear()
    llm.generate(random_prompts(3, 9, 1), SamplingParams(max_tokens=1))
    assert memory.calls["npu_fused_infer_attention_score"] == len(llm._engine.runner.caches.layers)


def test_a_long_latent_context_is_expanded_a_few_heads_at_a_time(
    emulate, load_emulated, checkpoint, monkeypatch
):
    monkeypatch.setattr(aclnn_attention, "_EXPANDED_ELEMENTS", 3 * 128 * 128)
    emulate("a3")
    llm = load_emulated("deepseek-v3", dtype="float16", enforce_eager=True)
    calls = note_calls(monkeypatch, llm, "npu_fused_infer_attention_score")
    scenarios.check_crowded_batch(llm, checkpoint("deepseek-v3"))
    expanded = [keys for query, keys, _ in calls if query.dim() == 3]
    assert {keys.shape[1] for keys in expanded} >= {1, 3, 4}
    assert max(map(torch.numel, expanded)) <= 3 * 128 * 128


def test_an_old_cann_gets_a_warning_and_fallbacks(emulate, load_emulated, checkpoint, caplog):
    emulate("a2", cann="8.5.0")
    scenarios.check_crowded_batch(load_emulated(check_operators=True), checkpoint("llama-128"))
    assert "CANN 8.5.0 is older than 9.0, the oldest tested release" in caplog.text
    assert "write_kv runs on its slow PyTorch fallback" in caplog.text
