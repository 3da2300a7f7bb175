"""`triton-npu plan`: the memory that it computes, and its bound on speed."""

import argparse
import json
import subprocess
from pathlib import Path

import pytest

from npu_runtime import ConfigError, EngineConfig
from npu_runtime.checkpoint.architecture import Architecture
from npu_runtime.cli import plan as plan_command
from npu_runtime.diagnostics.layouts import Assumptions
from npu_runtime.diagnostics.needs import Load, step_needs
from npu_runtime.diagnostics.outline import Outline
from npu_runtime.diagnostics.plan import plan
from npu_runtime.diagnostics.speed import speed_bound
from npu_runtime.platforms.pytorch.operators import TorchOperators
from npu_runtime.platforms.traits import PeakRates
from tests.server.harness import COMMAND
from tests.support.ranks import layout, write_settings

# transformers' defaults are the sizes of these two models.
RELEASED = {
    "deepseek-ai/DeepSeek-V3": {
        "model_type": "deepseek_v3",
        "dtype": "bfloat16",
        "max_position_embeddings": 163840,
    },
    "Qwen/Qwen3.5-35B-A3B": {
        "model_type": "qwen3_5_moe",
        "text_config": {"dtype": "bfloat16", "max_position_embeddings": 262144},
        "vision_config": {"out_hidden_size": 2048},
    },
}
DENSE = {
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "vocab_size": 1000,
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
}
# The elements of its matrices: q, k, v and o; gate, up and down; the logit head.
ATTENTION = 512 * (4 + 2 + 2 + 4) * 128
MLP = 3 * 512 * 1536
LOGITS = 1000 * 512
KV_BYTES_PER_TOKEN = 2 * 2 * 128 * 2


@pytest.mark.parametrize(
    ("variant", "quantization"),
    [
        ("qwen3.5", None),
        ("deepseek-v3", "int8"),
        ("granite-moe", None),
        ("gpt-oss", None),
        ("minimax-m2", "int8"),
    ],
)
def test_the_plan_is_what_the_engine_loads(tiny, load, monkeypatch, variant, quantization):
    placed = []

    def counting(place):
        def count(*arguments):
            tensor = place(*arguments)
            placed.append(tensor.nbytes)
            return tensor

        return count

    for name in ("place", "place_exact", "place_integers", "place_stack"):
        monkeypatch.setattr(TorchOperators, name, counting(getattr(TorchOperators, name)))
    monkeypatch.setattr("npu_runtime.diagnostics.plan.describe_size", str)
    runner = load(variant, platform="reference", quantization=quantization)._engine.runner
    weight_bytes = sum(placed)
    facts, _ = plan(runner.platform.traits.config, Architecture(tiny(variant)), Assumptions(1 << 30, 1))
    assert facts["weights per rank"] == str(weight_bytes)
    state_bytes = sum(state.window[0].nbytes + state.matrices[0].nbytes for state in runner.caches.states)
    assert facts.get("state per rank", "0").split()[0] == str(state_bytes)
    assert facts["tokens that fit"].startswith(f"{runner.caches.layout.num_tokens:,};")
    assert facts["graph sizes"] == ", ".join(str(graph.size) for graph in runner.graphs)
    assert facts["piecewise sizes"] == ", ".join(str(graph.size) for graph in runner.piecewise_graphs)


def run_plan(folder, name, *flags):
    write_settings(folder / "config.json", **RELEASED[name])
    return subprocess.run([COMMAND, "plan", folder, *flags], capture_output=True, text=True)


@pytest.mark.parametrize("name", RELEASED)
@pytest.mark.full
def test_the_plans_in_the_docs_are_true(tmp_path, name):
    docs = (Path(__file__).parents[2] / "docs" / "parallel.md").read_text()
    flags, _, rest = docs.split(f"$ triton-npu plan {name} ")[1].partition("\n")
    assert run_plan(tmp_path, name, *flags.split()).stdout == rest.split("```")[0]


def test_the_310p_refuses_latent_attention(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(RELEASED["deepseek-ai/DeepSeek-V3"]))
    with pytest.raises(ConfigError, match=r"ascend_310p .* no latent attention"):
        plan(EngineConfig(model="m", platform="ascend_310p"), Architecture(tmp_path), Assumptions(None, 1))


def outline_of(folder, model, **keys):
    write_settings(folder / "config.json", **model)
    return Outline(EngineConfig(model="m", **{"platform": "ascend_a2"} | keys), Architecture(folder))


@pytest.mark.parametrize("tied", [False, True])
def test_a_dense_step_by_hand(tmp_path, tied):
    needs = step_needs(outline_of(tmp_path, DENSE | {"tie_word_embeddings": tied}), Load(3, context=100))
    elements = 2 * (ATTENTION + MLP) + LOGITS
    # Each stream reads 100 tokens and writes one, in both layers.
    assert needs.bytes == 2 * elements + 3 * 2 * 101 * KV_BYTES_PER_TOKEN
    assert needs.float_operations == 2 * 3 * (elements + 2 * 100 * 4 * (128 + 128))
    assert needs.int8_operations == 0


def test_shared_int8_experts_by_hand(tmp_path):
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
    model = DENSE | experts | {"model_type": "qwen3_moe"}
    outline = outline_of(tmp_path, model, quantization="int8", **layout(dp=2, ep=True))
    needs = step_needs(outline, Load(3, context=100))
    # Rank 0 has two of the streams and four of the experts. An int8 matrix has a float32 scale an output.
    expert = 3 * 512 * 256
    chosen = 4 * (1 - (6 / 8) ** 3)
    layer = ATTENTION + 4 * (8 * 128 + 512) + 2 * 8 * 512 + chosen * (expert + 4 * (2 * 256 + 512))
    assert needs.bytes == pytest.approx(2 * layer + 2 * LOGITS + 2 * 2 * 101 * KV_BYTES_PER_TOKEN)
    # Half of the six choices fall on this rank.
    assert needs.int8_operations == 2 * 2 * (2 * ATTENTION + 3 * expert)


def test_recurrent_state_by_hand(tmp_path):
    hybrid = {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    }
    outline = outline_of(
        tmp_path, DENSE | hybrid, platform="reference", speculative_config={"method": "ngram"}
    )
    state = 4 * 4 * 128 * 128 + 2 * 3 * (2 + 2 + 4) * 128
    one, two = (step_needs(outline, Load(streams, context=100, depth=2)).bytes for streams in (1, 2))
    # A stream reads its state, and writes it after each of its three tokens.
    assert two - one == 4 * state + (102 + 3) * KV_BYTES_PER_TOKEN


def test_each_draft_takes_a_pass_over_the_head(tmp_path):
    latent = {
        "model_type": "deepseek_v3",
        "num_key_value_heads": 4,
        "q_lora_rank": 64,
        "first_k_dense_replace": 1,
        "n_routed_experts": 8,
        "num_experts_per_tok": 8,
        "n_group": 1,
        "topk_group": 1,
        "moe_intermediate_size": 32,
    }
    model = {key: value for key, value in (DENSE | latent).items() if key != "head_dim"}
    outline = outline_of(tmp_path, model, speculative_config={"method": "mtp"})
    attention = 512 * (64 + 576) + 64 * 4 * 192 + 512 * 4 * 256 + 4 * 128 * 512
    experts = 8 * 512 + (8 + 1) * 3 * 512 * 32
    plain, drafting = (step_needs(outline, Load(1, 100, depth)).bytes for depth in (0, 2))
    assert plain == 2 * (2 * attention + MLP + experts + LOGITS + 2 * 101 * 576)
    head = 512 * 1024 + attention + experts + LOGITS
    # The model's two layers read and write two more tokens. The passes read 99 and 100, and write one each.
    assert drafting - plain == 2 * (2 * head + (2 * 4 + 100 + 101) * 576)


def test_past_its_chosen_positions_sparse_attention_reads_only_more_index_keys(tmp_path):
    sparse = {"model_type": "deepseek_v32", "num_key_value_heads": 4, "index_topk": 2048, "index_n_heads": 64}
    model = {key: value for key, value in (DENSE | sparse).items() if key != "head_dim"}
    outline = outline_of(tmp_path, model, platform="reference")
    short, long = (step_needs(outline, Load(1, context)) for context in (3000, 4000))
    # Both layers have an indexer, whose keys are 128 numbers in bfloat16.
    assert long.bytes - short.bytes == pytest.approx(2 * 1000 * 128 * 2)
    assert long.float_operations - short.float_operations == pytest.approx(2 * 1000 * 2 * 64 * 128)


def test_the_slower_of_memory_and_arithmetic_sets_the_bound(tmp_path):
    outline = outline_of(tmp_path, DENSE, quantization="int8", speculative_config={"method": "ngram"})
    load = Load(5, context=100, depth=1)
    moved, floats, integers = step_needs(outline, load)
    assert speed_bound(outline, load, PeakRates(moved / 2, 2 * floats, integers)) == (10 / 2, moved, True)
    assert speed_bound(outline, load, PeakRates(moved / 2, floats, integers / 3)) == (10 / 4, moved, False)


def printed_plan(capsys, folder, *flags, **keys):
    write_settings(folder / "config.json", **DENSE)
    settings = write_settings(folder / "model.json", model=folder, **keys)
    parser = argparse.ArgumentParser()
    plan_command.register(parser.add_subparsers())
    plan_command.run(parser.parse_args(["plan", str(settings), *flags]))
    lines = (line.partition("  ") for line in capsys.readouterr().out.splitlines())
    return {name: value.strip() for name, _, value in lines}


def test_the_command_prints_a_bound(tmp_path, capsys):
    facts = printed_plan(capsys, tmp_path, platform="ascend_a2", speculative_config={"method": "ngram"})
    assert facts["speed"].startswith("an upper bound, not a measurement: 1,600 GB/s")
    weights = 2 * (2 * (ATTENTION + MLP) + LOGITS)
    for name, streams in (("1 stream", 1), ("256 streams", 256)):
        rate = streams * 1.6e12 / (weights + streams * 2 * 1025 * KV_BYTES_PER_TOKEN)
        assert facts[name].startswith(f"at most {int(rate) + 1:,} tokens/s")
    # A step verifies at most 512 tokens, so a full batch has one draft a stream.
    for name in ("1 stream, depth 11", "256 streams, depth 1"):
        assert facts[name].endswith("if every draft is accepted")


def test_a_full_batch_is_what_fits_in_the_cache(tmp_path, capsys):
    facts = printed_plan(capsys, tmp_path, platform="ascend_a2", num_gpu_blocks_override=41, **layout(dp=2))
    assert [name for name in facts if "stream" in name] == ["1 stream", "10 streams"]


def test_a_platform_without_published_rates_needs_a_bandwidth(tmp_path, capsys):
    flags = ("--platform", "cuda", "--device-memory", "24")
    facts = printed_plan(capsys, tmp_path, *flags)
    assert "give --bandwidth" in facts["speed"]
    assert "1 stream" not in facts
    facts = printed_plan(capsys, tmp_path, *flags, "--bandwidth", "1.6")
    rate = 1.6e9 / (2 * (2 * (ATTENTION + MLP) + LOGITS) + 2 * 1025 * KV_BYTES_PER_TOKEN)
    assert facts["1 stream"].startswith(f"at most {int(rate) + 1} tokens/s")


def test_the_buffers_of_collectives_come_out_of_the_cache(tmp_path, monkeypatch):
    write_settings(tmp_path / "config.json", **DENSE)
    monkeypatch.setattr("npu_runtime.diagnostics.plan.describe_size", str)
    config = EngineConfig(model="m", platform="ascend_a2", **layout(tp=2))
    caches = []
    for megabytes in (100, 300):
        monkeypatch.setenv("HCCL_BUFFSIZE", str(megabytes))
        facts, _ = plan(config, Architecture(tmp_path), Assumptions(2 << 30, 1))
        assert facts["collective buffers"] == f"{2 * megabytes << 20} a rank"
        caches.append(int(facts["KV cache per rank"].partition(",")[0]))
    assert caches[0] - caches[1] == 400 << 20


# The sizes of Qwen3.5-27B.
LARGE_HYBRID = {
    "model_type": "qwen3_5",
    "text_config": {
        "dtype": "bfloat16",
        "max_position_embeddings": 262144,
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_hidden_layers": 64,
        "num_attention_heads": 24,
        "linear_num_value_heads": 48,
    },
}


def command_output(folder, capsys, model, *flags):
    write_settings(folder / "config.json", **model)
    parser = argparse.ArgumentParser()
    plan_command.register(parser.add_subparsers())
    plan_command.run(parser.parse_args(["plan", str(folder), *flags]))
    lines = capsys.readouterr().out.splitlines()
    return {name: value.strip() for name, value in (line.split("  ", 1) for line in lines)}


def test_a_large_recurrent_model_fits_one_a2_with_fewer_sequences(tmp_path, capsys):
    facts = command_output(tmp_path, capsys, LARGE_HYBRID, "--platform", "ascend_a2", "--check")
    assert facts["weights per rank"] == "50.1 GiB"
    assert (
        facts["state per rank"] == "74.8 MiB a sequence, from the KV cache's memory, for up to 18 sequences"
    )
    assert facts["graph sizes"].endswith(", 18")


# With 1 MiB for a step, DENSE has 14 MiB of weights, and needs 64 MiB for 32,768 tokens.
def on_small_devices(gibibytes, *flags):
    return "--platform", "ascend_a2", "--device-memory", gibibytes, "--step-memory", "0.001", *flags


@pytest.mark.parametrize(("gibibytes", "devices"), [("0.1", "1"), ("0.085", None)])
def test_auto_takes_the_fewest_devices_that_hold_a_long_request(tmp_path, capsys, gibibytes, devices):
    flags = on_small_devices(gibibytes, "--devices", "Auto")
    if devices:
        assert command_output(tmp_path, capsys, DENSE, *flags)["devices"] == devices
    else:
        # The collectives' buffers alone would fill devices as small as these.
        with pytest.raises(ConfigError, match="no layout of up to 128 devices is enough"):
            command_output(tmp_path, capsys, DENSE, *flags)


def test_a_model_that_does_not_fit_gets_a_layout_that_does_and_fails_the_check(tmp_path, capsys):
    model = DENSE | {"vocab_size": 1_000_000}
    facts = command_output(tmp_path, capsys, model, *on_small_devices("1.4"))
    assert facts["tokens that fit"] == "none: the model does not fit"
    assert facts["what would fit"] == "--devices 4 is enough, with tensor_parallel_size 4"
    with pytest.raises(ConfigError, match="does not fit; --devices 4 is enough"):
        command_output(tmp_path, capsys, model, *on_small_devices("1.4", "--check", "--devices", "2"))
    capsys.readouterr()
    assert (
        command_output(tmp_path, capsys, model, *on_small_devices("1.4", "--devices", "auto"))["devices"]
        == "4"
    )


@pytest.mark.parametrize(
    ("experts", "width", "devices"),
    [(64, 1024, "4"), (64, 1056, "3"), (63, 1024, "3"), (257, 257, "3")],
    ids=["ragged slices", "equal slices", "whole experts", "nothing else"],
)
def test_auto_avoids_ragged_slices_of_experts(tmp_path, capsys, experts, width, devices):
    """Each model has about 400 MiB of experts, of which a device holds a third but not a half."""
    sizes = {"num_experts": experts, "num_experts_per_tok": 2, "moe_intermediate_size": width}
    model = DENSE | sizes | {"model_type": "qwen3_moe"}
    flags = ("--platform", "cuda", "--device-memory", "0.2", "--step-memory", "0.001", "--devices", "auto")
    assert command_output(tmp_path, capsys, model, *flags, "--max-model-len", "64")["devices"] == devices


def test_the_check_fails_for_more_blocks_than_the_device_holds(tmp_path):
    write_settings(tmp_path / "config.json", **DENSE)
    for blocks, fits in ((1000, True), (1_000_000, False)):
        config = EngineConfig(model="m", platform="ascend_a2", num_gpu_blocks_override=blocks)
        assert plan(config, Architecture(tmp_path), Assumptions(None, 1)).fits == fits
