"""Int8 at load, and W8A8 checkpoints, against transformers on the dequantised weights.

`reference` does not round activations, so there every stored number must be right to float32's tolerance.
"""

import io
import itertools
import json
import logging
import re
import shutil
from contextlib import closing
from functools import cache, partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from npu_runtime import ConfigError, EngineConfig, SamplingParams
from npu_runtime.checkpoint.architecture import Architecture
from npu_runtime.checkpoint.checkpoint import Checkpoint
from npu_runtime.checkpoint.download import model_folder
from npu_runtime.diagnostics.layouts import Assumptions
from npu_runtime.diagnostics.plan import plan
from npu_runtime.diagnostics.selftest import Selftest
from npu_runtime.layers.quantisation import join_outputs
from npu_runtime.platforms.host import peak_tensor_bytes
from npu_runtime.platforms.matrices import as_float
from npu_runtime.platforms.operands import Int8Matrix, StaticInput
from npu_runtime.platforms.pytorch.operators import TorchOperators
from npu_runtime.platforms.quantisers import quantise_int8
from npu_runtime.training.material import Material
from npu_runtime.training.train import Training
from tests.emulator.scenarios import FIXED_DEPTH
from tests.server.harness import Server, text_of, write_repository
from tests.support import checkpoints, drafts, heads, oracle, quantised, routers
from tests.support.checkpoints import random_prompts
from tests.support.mirror import MODEL, Mirror, point_client_at
from tests.support.quantised import W8A8_TOLERANCE, compressed, edit_json, modelslim
from tests.support.ranks import FOR_FOUR, layout

full = pytest.mark.full
SMALL = {"max_num_seqs": 3, "max_model_len": 96, "compilation_config": {"cudagraph_capture_sizes": [3]}}
GREEDY = SamplingParams(temperature=0, max_tokens=5, logprobs=20, ignore_eos=True)
PROMPTS = random_prompts(1, 9, 60)
EXACT = oracle.TOLERANCES["float32"]
STORED = {
    "static": ("llama-biased", partial(modelslim, kind="W8A8", floats="down_proj", int64_scales=True)),
    "static, smoothed": ("llama", partial(modelslim, kind="W8A8", shifted=True)),
    "dynamic, older": ("llama", partial(modelslim, kind="W8A8_DYNAMIC", shifted=True, wrapped="plain")),
    "older, a float layer": (
        "llama",
        partial(modelslim, kind="W8A8_DYNAMIC", floats="1.self_attn.v_proj", wrapped="copy"),
    ),
    "static, latent": ("deepseek-v3", partial(modelslim, kind="W8A8")),
    "dynamic": ("qwen3.5-moe", partial(modelslim, kind="W8A8_DYNAMIC")),
    "mix, smoothed": ("qwen2", partial(modelslim, kind="W8A8_MIX", shifted=True)),
    "sparse": ("llama-biased", partial(modelslim, kind="W8A8S", int64_scales=True)),
    "weights only": ("qwen3-moe", partial(modelslim, kind="W8A16", shifted=True)),
    "by channel": (
        "qwen3-moe",
        partial(compressed, ignore=["re:.*0.self_attn.k_proj", "re:.*2.mlp.experts.3"]),
    ),
    "by tensor": ("llama-biased", partial(compressed, static=True, per_tensor=True)),
    "stacked": ("granite-moe", compressed),
}


@pytest.fixture(scope="module")
def stored(tiny, tmp_path_factory):
    return cache(lambda name: STORED[name][1](tiny(STORED[name][0]), tmp_path_factory.mktemp("int8")))


def check(llm, dequantised, share):
    for prompt, completion in zip(PROMPTS, llm.generate(PROMPTS, GREEDY), strict=True):
        oracle.check_greedy_completion(dequantised, "float32", share, prompt, completion)
    assert llm.stats.replayed_steps > 0


def tolerance(platform):
    return EXACT if platform == "reference" else W8A8_TOLERANCE


def on_both_platforms(names, quick):
    """Those outside `quick` are marked `full`."""
    cases = itertools.product(names, ("reference", "cpu"))
    return [pytest.param(*case, marks=[full] * (case not in quick)) for case in cases]


@pytest.mark.parametrize(
    ("variant", "platform"),
    on_both_platforms(
        ["qwen2", "granite-moe", "qwen3.5-moe", "deepseek-v3"],
        quick=[("qwen3.5-moe", "reference"), ("granite-moe", "cpu")],
    ),
)
def test_int8_at_load(tiny, load, tmp_path, caplog, variant, platform):
    with caplog.at_level(logging.INFO):
        llm = load(variant, platform=platform, quantization=" Int8", **SMALL)
    assert ": int8 and float32," in caplog.text
    check(llm, quantised.as_loaded(tiny(variant), tmp_path / "twin", platform == "cpu"), tolerance(platform))
    model = llm._engine.runner.model
    assert (model.logits.linear.weight.scales is not None) == (platform == "cpu")
    assert (model.logits.linear.weight is model.embedding.table) == model.spec.tied_head
    with pytest.raises(oracle.MismatchError):
        check(llm, tiny(variant), EXACT)


@pytest.mark.parametrize(
    ("name", "platform"),
    on_both_platforms(
        STORED,
        quick=[
            ("static", "reference"),
            ("by channel", "reference"),
            ("sparse", "reference"),
            ("weights only", "reference"),
            ("static, smoothed", "cpu"),
            ("older, a float layer", "reference"),
        ],
    ),
)
def test_w8a8_checkpoints_load_as_they_are(stored, load, caplog, name, platform):
    llm = load(stored(name).quantised, platform=platform, **SMALL)
    # A static layer's bias comes back rounded to a step of its output.
    rounded = platform == "reference" and name in ("static", "static, smoothed", "sparse")
    share = EXACT if name == "weights only" else tolerance(platform)
    check(llm, stored(name).dequantised, 1e-3 if rounded else share)
    _, block = llm._engine.runner.model._layers[1]
    # The CPU's integer kernels always round their inputs.
    is_widened = (name, platform) == ("weights only", "cpu")
    assert (block.mixer.output.base.weight.scales is None) == is_widened
    assert ("has no W8A16" in caplog.text) == is_widened
    assert ("int8" not in llm._engine.runner.platform.traits.describe_weights()) == is_widened


def test_int8_lets_the_cpu_keep_the_weights_of_w8a16(stored, load):
    llm = load(stored("weights only").quantised, quantization="int8", enforce_eager=True)
    _, block = llm._engine.runner.model._layers[2]
    assert block.mixer.output.base.weight.scales is not None
    assert block._mlp._experts.down.scales is not None


@pytest.mark.parametrize(("groups", "has_offsets"), [(1, True), (3, False), (3, True)])
def test_w8a16_with_groups_or_offsets_is_widened(tiny, tmp_path, caplog, groups, has_offsets):
    folder = modelslim(tiny("llama"), tmp_path, "W8A16").quantised
    generator = torch.Generator().manual_seed(0)
    scales = torch.rand(72, groups, generator=generator)
    offsets = torch.randint(-9, 9, (72, groups), generator=generator).float() * has_offsets
    edited = {f"{O_PROJ}.weight_scale": scales, f"{O_PROJ}.weight_offset": offsets}
    for shard in folder.glob("*.safetensors"):
        save_file({name: edited.get(name, x).clone() for name, x in load_file(shard).items()}, shard)
    edit_json(folder / DESCRIPTION, lambda keys: keys.update(group_size=0 if groups == 1 else 72 // groups))
    values = quantised.read_tensors(folder)[f"{O_PROJ}.weight"].view(72, groups, -1)
    expected = ((values - offsets[..., None]) * scales[..., None]).flatten(1)
    tensors = Checkpoint(folder).tensors
    assert "widened to floats" in caplog.text
    assert tensors.bits(f"{O_PROJ}.weight") is None
    assert tensors.read(f"{O_PROJ}.weight", (72, 72), ([5, 1], range(20, 60))).equal(expected[[5, 1], 20:60])


@pytest.mark.parametrize("differing", ["weight", "bias"])
def test_a_float_layer_after_two_norms_that_differ_is_refused(tiny, tmp_path, differing):
    pair = modelslim(
        tiny("llama"), tmp_path, "W8A8_DYNAMIC", floats="1.self_attn.v_proj", shifted=True, wrapped="copy"
    )
    Checkpoint(pair.quantised)
    name = f"model.layers.1.input_layernorm.{differing}"
    for shard in pair.quantised.glob("*.safetensors"):
        save_file({key: x + 1 if key == name else x.clone() for key, x in load_file(shard).items()}, shard)
    with pytest.raises(ConfigError, match=r"plain norm before model.layers.1.self_attn.v_proj"):
        Checkpoint(pair.quantised)


def test_only_a_static_layer_has_a_calibrated_input(stored):
    def static_input(name):
        tensors = Checkpoint(stored(name).quantised).tensors
        return tensors.read_quantised("model.layers.0.self_attn.o_proj.weight", (72, 72), ()).static_input

    assert static_input("static") == static_input("by tensor") is not None
    assert static_input("sparse") == static_input("static")
    assert static_input("mix, smoothed") is static_input("stacked") is None


def test_w8a16_keeps_its_mark_when_projections_are_fused(stored):
    def fused(name):
        tensors = Checkpoint(stored(name).quantised).tensors
        width = quantised.read_tensors(stored(name).dequantised)[f"{O_PROJ}.weight"].shape
        return join_outputs([tensors.read_quantised(f"{O_PROJ}.weight", width, ())] * 2, torch.float32)

    assert (fused("weights only").int8_inputs, fused("sparse").int8_inputs) == (False, True)


def test_fused_projections_take_an_input_range_that_covers_each():
    parts = [
        Int8Matrix(torch.ones(1, 1, dtype=torch.int8), torch.ones(1), static)
        for static in (StaticInput(0.1, -128), StaticInput(0.1, 127))
    ]
    scale, offset = join_outputs(parts, torch.float32).static_input
    assert ((-128 - offset) * scale, (127 - offset) * scale) == pytest.approx((-25.5, 25.5), abs=0.11)


def test_quantising_holds_little_beside_the_result():
    matrix = torch.randn(2048, 2048, generator=torch.Generator().manual_seed(0)).bfloat16()
    matrix[5] = 0
    assert peak_tensor_bytes(lambda: quantise_int8(matrix)) < 1.6 * matrix.numel()
    result = quantise_int8(matrix)
    errors = (as_float(result, torch.float32) - matrix).abs()
    assert (errors <= 0.501 * result.scales[:, None]).all()
    assert set(result.values.abs().amax(1).tolist()) == {0, 127}


@pytest.mark.parametrize("variant", ["qwen3.5-moe", pytest.param("deepseek-v3", marks=full)])
def test_batches_chunks_graphs_and_drafts_change_no_bit_on_cpu(tiny, load, tmp_path, monkeypatch, variant):
    _, settings = heads.add_head(tiny(variant), tmp_path / "model", "mtp")
    run = partial(load, tmp_path / "model", quantization="int8", dtype="bfloat16")
    params = [GREEDY.model_copy(update={"max_tokens": 12})] * len(PROMPTS)
    alone = run(max_num_seqs=1, enforce_eager=True).generate(PROMPTS, params)
    assert run(**SMALL, max_num_batched_tokens=7).generate(PROMPTS, params) == alone
    drafts.let_scripts_overrule_heads(monkeypatch)
    llm = run(**SMALL, speculative_config=settings | FIXED_DEPTH)
    drafts.script(llm, monkeypatch, PROMPTS, alone, 0.75)
    assert llm.generate(PROMPTS, params) == alone
    assert llm.stats.accepted_by_position[1] > 0


@pytest.mark.parametrize(
    ("variant", "method"), [("deepseek-v3", "mtp"), ("llama", "eagle"), ("llama", "eagle3")]
)
def test_draft_heads_are_int8_and_routers_are_not(tiny, load, tmp_path, monkeypatch, variant, method):
    source = (
        checkpoints.write(tmp_path / "deep", variant, num_hidden_layers=6)
        if method == "eagle3"
        else tiny(variant)
    )
    _, settings = heads.add_head(source, tmp_path / "model", method)
    float_outputs, pack = set(), TorchOperators.pack_linear

    def noting(ops, weight, bias):
        float_outputs.update([len(weight)] if isinstance(weight, torch.Tensor) else [])
        return pack(ops, weight, bias)

    monkeypatch.setattr(TorchOperators, "pack_linear", noting)
    keys = {"quantization": "int8", "speculative_config": settings | FIXED_DEPTH, "enforce_eager": True}
    llm = load(tmp_path / "model", platform="reference", **SMALL, **keys)
    llm.generate(PROMPTS[:1], GREEDY)
    assert llm.stats.drafted_tokens > 0
    # The logit heads, and DeepSeek's routers.
    others = {"mtp": {16}, "eagle": set(), "eagle3": {heads.Eagle3.DRAFT_VOCAB_SIZE}}[method]
    assert float_outputs == {checkpoints.VOCAB_SIZE, *others}


@full
@pytest.mark.parametrize(
    ("variant", "kind", "platform", "sizes"),
    [
        ("llama-biased", "W8A8", "reference", layout(tp=2)),
        ("qwen3.5-moe", "W8A8_DYNAMIC", "reference", layout(tp=2)),
        ("granite-moe", None, "cpu", layout(tp=2, ep=True)),
    ],
)
def test_ranks(load, tmp_path, variant, kind, platform, sizes):
    source = checkpoints.write(tmp_path / "source", variant, routers.make_decisive, **FOR_FOUR)
    if kind:
        (folder, twin), share = modelslim(source, tmp_path, kind), 1e-3
    else:
        folder, twin, share = source, quantised.as_loaded(source, tmp_path / "twin", True), W8A8_TOLERANCE
    with closing(
        load(folder, platform=platform, quantization=None if kind else "int8", **SMALL, **sizes)
    ) as llm:
        check(llm, twin, share)


def group(config):
    return config["quantization_config"]["config_groups"]["group_0"]


O_PROJ = "model.layers.0.self_attn.o_proj"
DESCRIPTION = "quant_model_description.json"


@pytest.mark.parametrize(
    ("name", "file", "edit", "message"),
    [
        (
            "static",
            DESCRIPTION,
            lambda keys: keys.update({f"{O_PROJ}.weight": "W4A4_DYNAMIC"}),
            "W4A4_DYNAMIC",
        ),
        ("sparse", DESCRIPTION, lambda keys: keys.update({f"{O_PROJ}.weight": "W8A8SC"}), "serve the W8A8S"),
        ("static", DESCRIPTION, lambda keys: keys.update(group_size=64), "each 64 weights"),
        ("static", DESCRIPTION, lambda keys: keys.update(metadata={"quarot": {}}), "rotations"),
        ("stacked", "config.json", lambda keys: group(keys)["weights"].update(num_bits=2), "weights int2"),
        ("stacked", "config.json", lambda keys: group(keys)["weights"].update(type="float"), "float8"),
        ("stacked", "config.json", lambda keys: group(keys)["weights"].update(symmetric=False), "asymmetric"),
        ("stacked", "config.json", lambda keys: group(keys).update(input_activations=None), "unquantised"),
        ("stacked", "config.json", lambda keys: group(keys).update(targets=["re:("]), "no valid 'targets'"),
        ("stacked", "config.json", lambda keys: keys.pop("quantization_config"), "is int8, but"),
    ],
)
def test_other_schemes_are_refused(stored, load, tmp_path, name, file, edit, message):
    folder = shutil.copytree(stored(name).quantised, tmp_path / "model")
    edit_json(folder / file, edit)
    with pytest.raises(ConfigError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("part", "tensor", "message"),
    [
        ("weight_zero_point", torch.ones(72, 1), "only symmetric"),
        ("weight_scale", torch.ones(72, 2), "one scale for each of the 72 outputs"),
        ("input_scale", torch.zeros(1), "never calibrated"),
        ("input_scale", torch.ones(72), "one finite number"),
        ("weight", torch.ones(72, 72), "not int8"),
    ],
)
def test_wrong_tensors_are_refused(stored, load, tmp_path, part, tensor, message):
    folder = shutil.copytree(stored("by tensor").quantised, tmp_path / "model")
    checkpoints.edit_tensors(folder, lambda tensors: tensors.update({f"{O_PROJ}.{part}": tensor}))
    with pytest.raises(ConfigError, match=message):
        load(folder)


def test_the_key_must_agree_with_the_checkpoint(stored, load, tmp_path):
    static = stored("static").quantised
    for folder, key, message in [
        ("llama", "ascend", "not quantised; use 'int8'"),
        (static, "compressed_tensors", "the checkpoint's is 'ascend'"),
        ("llama", "fp4", "choose from int8, int4, ascend, compressed-tensors"),
    ]:
        with pytest.raises(ConfigError, match=message):
            load(folder, quantization=key)
    for key, float_layers_stay in (("Ascend", True), ("int8", False)):
        _, block = load(static, quantization=key, **SMALL)._engine.runner.model._layers[0]
        assert (block._mlp._down.base.weight.scales is None) == float_layers_stay
    rotated = shutil.copytree(static, tmp_path / "model")
    edit_json(rotated / DESCRIPTION, lambda keys: keys.update(optional={"quarot": {}}))
    load(rotated, speculative_config={"method": "ngram"}, **SMALL)
    with pytest.raises(ConfigError, match="rotated this checkpoint's hidden states"):
        load(rotated, speculative_config={"method": "eagle3", "model": "a/head"})


def test_a_download_takes_modelslims_files(stored, load, tmp_path, monkeypatch):
    with Mirror() as mirror:
        point_client_at(mirror.server_port, tmp_path, monkeypatch)
        mirror.publish(stored("static").quantised)
        folder = model_folder(MODEL)
    check(load(folder, **SMALL), stored("static").dequantised, W8A8_TOLERANCE)


def test_plan_counts_int8_weights(stored, tmp_path):
    def mebibytes(folder, **keys):
        config = EngineConfig(model=folder, dtype="float16", max_model_len=16, **{"platform": "cuda"} | keys)
        facts, _ = plan(config, Architecture(folder), Assumptions(1 << 34, 1))
        return float(re.fullmatch(r"(.*) MiB", facts["weights per rank"])[1])

    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "vocab_size": 8192, "head_dim": 128}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 8}
    folders = [shutil.copytree(each, tmp_path / str(at)) for at, each in enumerate(stored("static"))]
    folders.append(shutil.copytree(stored("by tensor").quantised, tmp_path / "compressed"))
    for folder in folders:
        edit_json(folder / "config.json", lambda keys: keys.update(sizes))
    static, plain, by_tensor = folders
    # In Mi weights: 32 in the layers, of which 8 are down projections, and 16 in the two ends.
    # The CPU adds a scale of 2 bytes to each 64.
    assert [
        mebibytes(plain),
        mebibytes(plain, quantization="int8"),
        mebibytes(plain, quantization="int8", platform="cpu"),
        mebibytes(static),
        mebibytes(by_tensor),
    ] == pytest.approx([96, 64, 49.5, 72, 64], abs=0.3)


@full
def test_selftest_checks_the_int8_operators(tiny):
    config = EngineConfig(model=tiny("granite-moe"), platform="cpu", quantization="int8", **SMALL)
    selftest = Selftest(config, io.StringIO(), console := io.StringIO())
    selftest.run()
    assert re.search(r"(?s)int8_linear +ok .*\nint8_experts +ok ", console.getvalue())
    assert selftest.failed == []


@full
def test_train_mtp_learns_from_an_int8_model(tiny, load, tmp_path):
    config = EngineConfig(model=tiny("qwen2"), platform="cpu", quantization="int8", max_model_len=64)
    Training(config, tmp_path, 3, 64, Material(), lambda *_: None).run()
    llm = load(
        "qwen2", quantization="int8", speculative_config={"method": "mtp", "model": tmp_path, **FIXED_DEPTH}
    )
    assert llm.generate(PROMPTS, GREEDY) == load("qwen2", quantization="int8").generate(PROMPTS, GREEDY)
    assert llm.stats.drafted_tokens > 0


@full
def test_triton_serves_smollm_in_int8(smollm, tmp_path):
    prompt, settings = (
        "France is in Europe, and its capital is",
        {"quantization": "INT8", "max_model_len": 64},
    )
    write_repository(
        tmp_path / "models", llm={"model": smollm, "platform": "cpu", "max_num_seqs": 1, **settings}
    )
    with Server("--model-repository", tmp_path / "models") as server:
        server.wait_until_ready()
        with server.grpc() as stream:
            parameters = json.dumps({"temperature": 0, "max_tokens": 4})
            text = text_of(stream.ask(prompt, sampling_parameters=parameters))
        assert "int8 and bfloat16" in server.output
    assert "Paris" in text
