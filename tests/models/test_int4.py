"""4-bit weights: checkpoints that load as they are, and `"quantization": "int4"`."""

import io
import json
import logging
import re
import shutil
from contextlib import closing
from functools import cache, partial

import pytest
import torch
from safetensors.torch import save_file

from npu_runtime import ConfigError, EngineConfig, SamplingParams
from npu_runtime.checkpoint.architecture import Architecture
from npu_runtime.checkpoint.checkpoint import Checkpoint
from npu_runtime.checkpoint.download import model_folder
from npu_runtime.diagnostics.layouts import Assumptions
from npu_runtime.diagnostics.plan import plan
from npu_runtime.diagnostics.selftest import Selftest
from npu_runtime.layers.int4_fusion import align_stack, join_int4
from npu_runtime.platforms.cpu.operators import CpuOperators
from npu_runtime.platforms.host import peak_tensor_bytes
from npu_runtime.platforms.matrices import as_float
from npu_runtime.platforms.operands import Int4Matrix
from npu_runtime.platforms.pytorch.operators import TorchOperators
from npu_runtime.platforms.quantisers import quantise_int4
from npu_runtime.training.material import Material
from npu_runtime.training.train import Training
from tests.emulator.scenarios import FIXED_DEPTH
from tests.server.harness import Server, text_of, write_repository
from tests.support import checkpoints, heads, int4, oracle
from tests.support.checkpoints import random_prompts
from tests.support.int4 import Rule
from tests.support.mirror import MODEL, Mirror, point_client_at
from tests.support.quantised import W8A8_TOLERANCE, copy_checkpoint, edit_json, read_tensors
from tests.support.ranks import layout

full = pytest.mark.full
SMALL = {"max_num_seqs": 3, "max_model_len": 96, "compilation_config": {"cudagraph_capture_sizes": [3]}}
GREEDY = SamplingParams(temperature=0, max_tokens=5, logprobs=20, ignore_eos=True)
PROMPTS = random_prompts(1, 9, 60)
TOLERANCES = {"reference": oracle.TOLERANCES["float32"], "cpu": W8A8_TOLERANCE}
O_PROJ = "model.layers.0.self_attn.o_proj"
# ModelSlim's groups must divide each row. Two ranks cut the MLP's middle group of 64 in half.
WHOLE_GROUPS = {
    "hidden_size": 128,
    "intermediate_size": 192,
    "moe_intermediate_size": 192,
    "num_attention_heads": 4,
    "head_dim": 32,
    "num_experts": 4,
}
SHUFFLED = Rule(shuffle=0)
SYMMETRIC = Rule(symmetric=True)
STORED = {
    "awq": ("qwen2", int4.awq),
    "awq, latent": ("deepseek-v3", partial(int4.awq, rules={"kv_a_proj_with_mqa": None})),
    "awq, by channel": ("llama-biased", partial(int4.awq, rule=Rule(None))),
    "gptq, reordered": ("llama-biased", partial(int4.gptq, rule=SHUFFLED, rules={"lm_head": SHUFFLED})),
    "gptq v2": ("qwen3.5", partial(int4.gptq, rule=Rule(64), layout="gptq_v2")),
    "gptq, by channel": ("qwen3", partial(int4.gptq, rule=Rule(None, symmetric=True))),
    "gptq, all unlike": (
        "qwen3.5-moe",
        partial(
            int4.gptq,
            rule=SYMMETRIC,
            rules={
                "k_proj": SHUFFLED,
                "in_proj_z": None,
                "1.mlp.shared_expert.gate_proj": SHUFFLED,
                "shared_expert.up_proj": Rule(64),
                r"experts\.1\.up_proj": SHUFFLED,
                r"experts\.2\.": Rule(64, shuffle=1),
            },
        ),
    ),
    "compressed, stacked": ("granite-moe", partial(int4.compressed, rule=SHUFFLED)),
    "compressed, stacks by name": ("qwen3.5-moe", partial(int4.compressed, rule=SYMMETRIC, stacked=True)),
    "compressed W4A8 and W8A8": (
        "qwen3-moe",
        partial(int4.compressed, rules={"[qv]_proj": 8, r"0\.mlp.*down_proj": 8}, int8_inputs=True),
    ),
    "compressed, one float expert": (
        "qwen3-moe",
        partial(int4.compressed, rule=Rule(None, symmetric=True), rules={r"experts\.3\.up": None}),
    ),
    "modelslim": ("deepseek-v3", partial(int4.modelslim, rules={"self_attn|shared": 8})),
    "modelslim, two levels": ("whole groups", partial(int4.modelslim, group_size=64)),
    "modelslim, older": ("whole groups", partial(int4.modelslim, group_size=32, older=True)),
}
QUICK = [("gptq, reordered", "reference"), ("gptq, all unlike", "cpu")]


@pytest.fixture(scope="module")
def stored(tiny, tmp_path_factory):
    @cache
    def source(variant):
        if variant == "whole groups":
            return checkpoints.write(tmp_path_factory.mktemp("source"), "qwen3-moe", **WHOLE_GROUPS)
        return tiny(variant)

    return cache(lambda name: STORED[name][1](source(STORED[name][0]), tmp_path_factory.mktemp("int4")))


@pytest.fixture
def copy_of(stored, tmp_path):
    return lambda name: shutil.copytree(stored(name).quantised, tmp_path / "model")


@pytest.fixture
def packed(monkeypatch):
    """The matrices that the reference platform is given for linear layers and for experts."""
    linears, experts = [], []
    pack_linear, pack_experts = TorchOperators.pack_linear, TorchOperators.pack_experts

    def noting_linear(ops, weight, bias):
        linears.append(weight)
        return pack_linear(ops, weight, bias)

    def noting_experts(ops, matrices, count):
        experts.append(list(matrices))
        return pack_experts(ops, experts[-1], count)

    monkeypatch.setattr(TorchOperators, "pack_linear", noting_linear)
    monkeypatch.setattr(TorchOperators, "pack_experts", noting_experts)
    return linears, experts


def check(llm, dequantised, share):
    for prompt, completion in zip(PROMPTS, llm.generate(PROMPTS, GREEDY), strict=True):
        oracle.check_greedy_completion(dequantised, "float32", share, prompt, completion)
    assert llm.stats.replayed_steps > 0


def edit_settings(folder, **keys):
    edit_json(folder / "config.json", lambda config: config["quantization_config"].update(keys))


@pytest.mark.parametrize(
    ("name", "platform"),
    [
        pytest.param(name, platform, marks=[full] * ((name, platform) not in QUICK))
        for name in STORED
        for platform in TOLERANCES
    ],
)
def test_checkpoints_load_as_they_are(stored, load, caplog, name, platform):
    with caplog.at_level(logging.INFO):
        llm = load(stored(name).quantised, platform=platform, **SMALL)
    assert ": int4 and " in caplog.text
    check(llm, stored(name).dequantised, TOLERANCES[platform])


@pytest.mark.parametrize(
    ("variant", "platform"),
    [
        ("granite-moe", "cpu"),
        *(pytest.param(name, "reference", marks=full) for name in ("qwen2", "qwen3.5-moe", "deepseek-v3")),
        *(pytest.param(name, "cpu", marks=full) for name in ("glm-5.2", "kimi-k2.5")),
    ],
)
def test_int4_at_load(tiny, load, tmp_path, monkeypatch, variant, platform):
    """Each platform has its own quantiser, so the twin takes the rows that this one has made."""
    operators = CpuOperators if platform == "cpu" else TorchOperators
    quantise = operators.quantise
    quantised = []

    def noting(ops, matrix, bits):
        quantised.append((ops, matrix.clone(), bits, quantise(ops, matrix, bits)))
        return quantised[-1][-1]

    monkeypatch.setattr(operators, "quantise", noting)
    llm = load(variant, platform=platform, quantization="Int4 ", **SMALL)
    restored_rows = {}
    for ops, matrix, bits, result in quantised:
        assert bits == (8 if len(matrix) == checkpoints.VOCAB_SIZE else 4)
        restored = ops.pack_linear(result, None)(torch.eye(matrix.shape[1])).T.clone()
        assert (restored - matrix).norm() < 0.12 * matrix.norm()
        restored_rows |= {row.numpy().tobytes(): own for row, own in zip(matrix, restored, strict=True)}
    tensors = read_tensors(tiny(variant))
    for tensor in tensors.values():
        for row in tensor.view(-1, tensor.shape[-1]):
            row.copy_(restored_rows.get(row.numpy().tobytes(), row))
    check(llm, copy_checkpoint(tiny(variant), tmp_path / "twin", tensors), TOLERANCES[platform])
    with pytest.raises(oracle.MismatchError):
        check(llm, tiny(variant), TOLERANCES["reference"])


def test_the_quantiser_beats_plain_rounding_and_holds_one_slab_in_floats():
    matrix = torch.randn(4096, 1000, generator=torch.Generator().manual_seed(0)).bfloat16()
    matrix[5] = 0
    assert peak_tensor_bytes(lambda: quantise_int4(matrix)) < 3 * matrix.numel()
    matrix = matrix[:64].float()
    result = quantise_int4(matrix)
    assert result.scales.equal(result.scales.half().float())
    restored = as_float(result, torch.float32)
    assert not restored[5].any()
    assert (restored - matrix).norm() < (int4.round_to_int4(matrix, Rule(64)).weight - matrix).norm()


@pytest.mark.parametrize(
    "name", ["awq", "gptq, reordered", "gptq v2", "modelslim, two levels", "modelslim, older"]
)
def test_any_shard_has_exactly_the_stored_weights(stored, name):
    tensors = Checkpoint(stored(name).quantised).tensors
    floats = read_tensors(stored(name).dequantised)
    weight_name = next(name for name in floats if name.endswith(".mlp.down_proj.weight"))
    weight = floats[weight_name]
    outputs, inputs = weight.shape
    shards = []
    for columns in (range(inputs), range(32, inputs), range(13, 77), range(3, 5), [70, 1, 2, 33]):
        for rows in (range(outputs), range(9, 30), [41, 3, 4]):
            shards.append(tensors.read_quantised(weight_name, (outputs, inputs), (rows, columns)))
            assert shards[-1].group_size % 32 == 0
            assert as_float(shards[-1], torch.float32).equal(weight[list(rows)][:, list(columns)])
    # Without activation order, a cut at a multiple of 32 costs no reordering at run time.
    assert (shards[3].order is None) == ("reordered" not in name)


def test_fusing_and_stacking_change_no_weight():
    generator = torch.Generator().manual_seed(0)

    def matrix(group_size, symmetric, shuffled):
        values = torch.randint(16, (3, 150), generator=generator, dtype=torch.uint8)
        scales = torch.rand(3, -(-150 // group_size), generator=generator)
        zero_points = None if symmetric else (scales * 15).to(torch.uint8)
        order = torch.randperm(150, generator=generator).int() if shuffled else None
        return Int4Matrix(values, scales, zero_points, group_size, 150, order)

    plain = [matrix(64, True, False), matrix(160, False, False), matrix(32, True, False)]
    mixed = [*plain, matrix(96, False, True), matrix(64, True, True)]
    for matrices in (plain, mixed):
        floats = torch.cat([as_float(each, torch.float32) for each in matrices])
        assert as_float(join_int4(matrices), torch.float32).equal(floats)
        stack = align_stack(matrices)
        assert len({(each.group_size, each.values.shape, each.order is None) for each in stack}) == 1
        assert torch.cat([as_float(each, torch.float32) for each in stack]).equal(floats)
    assert join_int4(plain).values.shape == (9, 150)


@pytest.mark.parametrize(
    "quantization", [None, pytest.param("int8", marks=full), pytest.param("int4", marks=full)]
)
def test_what_is_stored_in_4_bits_stays_so(stored, load, packed, quantization):
    load(
        stored("gptq, all unlike").quantised,
        platform="reference",
        quantization=quantization,
        enforce_eager=True,
        max_num_seqs=1,
        max_model_len=16,
    )
    linears, experts = packed
    stored_in_4_bits = sum(
        tensor.shape[0]
        for name, tensor in read_tensors(stored("gptq, all unlike").dequantised).items()
        if re.search(r"(_proj|in_proj_qkv)\.weight", name) and "visual" not in name
    )
    gates = 2 * 6 * 27 * (quantization == "int4")
    assert sum(each.shape[0] for each in linears if isinstance(each, Int4Matrix)) == stored_in_4_bits + gates
    assert all(isinstance(each, Int4Matrix) for stack in experts for each in stack)
    # The order of each down projection has gone into the rows of its gate and up.
    assert all(each.order is None for stack in experts[1::2] for each in stack)


@pytest.mark.parametrize("name", ["gptq, all unlike", pytest.param("awq, latent", marks=full)])
def test_batches_chunks_and_graphs_change_no_bit_on_cpu(stored, load, name):
    run = partial(load, stored(name).quantised, dtype="bfloat16", max_model_len=96)
    alone = run(max_num_seqs=1, enforce_eager=True).generate(PROMPTS, GREEDY)
    assert run(**SMALL, max_num_batched_tokens=7).generate(PROMPTS, GREEDY) == alone


@full
@pytest.mark.parametrize(
    ("variant", "method"), [("deepseek-v3", "mtp"), ("qwen3.5-moe", "mtp"), ("llama", "eagle")]
)
def test_draft_heads_in_4_bits(tiny, load, tmp_path, monkeypatch, packed, variant, method):
    _, settings = heads.add_head(tiny(variant), tmp_path / "model", method)
    model = int4.gptq(tmp_path / "model", tmp_path / "packed", SHUFFLED)
    head = int4.awq(settings["model"], tmp_path / "head") if "model" in settings else (None, None)
    linears, _ = packed
    proposed = []
    for folder, head_folder in zip(model, head, strict=True):
        own = settings | FIXED_DEPTH | ({"model": str(head_folder)} if head_folder else {})
        llm = load(folder, platform="reference", speculative_config=own, enforce_eager=True, **SMALL)
        with monkeypatch.context() as patch:
            likeliest = TorchOperators.likeliest
            proposed.append([])

            def noting(ops, logits, token_ids, likeliest=likeliest):
                proposed[-1].append(logits.clone())
                return likeliest(ops, logits, token_ids)

            patch.setattr(TorchOperators, "likeliest", noting)
            llm.generate(PROMPTS[1:2], GREEDY)
        if folder == model.quantised:
            with_head = sum(isinstance(each, Int4Matrix) for each in linears)
    torch.testing.assert_close(torch.cat(proposed[0]), torch.cat(proposed[1]), atol=1e-3, rtol=0)
    linears.clear()
    load(model.quantised, platform="reference", enforce_eager=True, **SMALL)
    assert with_head >= sum(isinstance(each, Int4Matrix) for each in linears) + 4


@full
@pytest.mark.parametrize(
    ("name", "platform", "sizes"),
    [
        ("gptq, reordered", "reference", layout(tp=2)),
        ("gptq, reordered", "cpu", layout(tp=2)),
        ("gptq, all unlike", "reference", layout(tp=2)),
        ("awq, latent", "reference", layout(tp=2, ep=True)),
        ("compressed, stacked", "cpu", layout(tp=2)),
        ("modelslim, two levels", "reference", layout(tp=2)),
    ],
)
def test_ranks(stored, load, name, platform, sizes):
    with closing(load(stored(name).quantised, platform=platform, **SMALL, **sizes)) as llm:
        check(llm, stored(name).dequantised, TOLERANCES[platform])


def o_proj_of(folder):
    return Checkpoint(folder).tensors.read(f"{O_PROJ}.weight", (72, 72), ())


@pytest.mark.parametrize(
    ("name", "file", "settings"),
    [
        ("awq", "quant_config.json", {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}),
        ("gptq, reordered", "quantize_config.json", {"bits": 4, "group_size": 32, "sym": False}),
    ],
)
def test_settings_in_the_quantisers_own_file(stored, copy_of, tmp_path, monkeypatch, name, file, settings):
    folder = copy_of(name)
    edit_json(folder / "config.json", lambda config: config.pop("quantization_config"))
    with pytest.raises(ConfigError, match=r"stored packed, but config\.json has no"):
        o_proj_of(folder)
    (folder / file).write_text(json.dumps(settings))
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")
    with Mirror() as mirror:
        mirror.has_api = True
        point_client_at(mirror.server_port, tmp_path / "hub", monkeypatch)
        mirror.publish(folder)
        downloaded = model_folder(MODEL)
    assert o_proj_of(downloaded).equal(o_proj_of(stored(name).dequantised))


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("quantize_config.json", '{"bits": 4, "group_size": 128}'),
        ("quantize_config.json", '{"bits": 8}'),
        ("quant_config.json", '{"w_bit": 4, "version": "GEMV"}'),
        ("quant_config.json", ""),
    ],
)
def test_a_float_checkpoint_ignores_a_quantisers_leftover_file(tiny, tmp_path, monkeypatch, file, text):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    (folder / file).write_text(text)
    with Mirror() as mirror:
        point_client_at(mirror.server_port, tmp_path / "hub", monkeypatch)
        mirror.publish(folder)
        downloaded = model_folder(MODEL)
    assert (downloaded / file).exists()
    assert Checkpoint(downloaded).architecture.scheme is None


def test_settings_inside_the_text_config(copy_of):
    folder = copy_of("gptq, all unlike")
    expected = Architecture(folder).scheme.formats
    edit_json(
        folder / "config.json",
        lambda config: config["text_config"].update(quantization_config=config.pop("quantization_config")),
    )
    assert Architecture(folder).scheme.formats == expected


@pytest.mark.parametrize("filler", [0, -1])
def test_a_g_idx_that_was_never_filled_in_reorders_nothing(tiny, tmp_path, filler):
    pair = int4.gptq(tiny("llama"), tmp_path, Rule(32))
    checkpoints.edit_tensors(pair.quantised, lambda tensors: tensors[f"{O_PROJ}.g_idx"].fill_(filler))
    assert o_proj_of(pair.quantised).equal(o_proj_of(pair.dequantised))


def test_gptq_zero_points_of_zero_and_an_unnamed_second_layout(tiny, tmp_path):
    source = shutil.copytree(tiny("llama"), tmp_path / "source")
    checkpoints.edit_tensors(source, lambda tensors: tensors[f"{O_PROJ}.weight"][::3].abs_())
    borrowing = int4.gptq(source, tmp_path / "first")
    unnamed = int4.gptq(source, tmp_path / "second", SYMMETRIC, pack=int4.pack_gptq_v2)
    for pair in (borrowing, unnamed):
        assert o_proj_of(pair.quantised).equal(o_proj_of(pair.dequantised))


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("awq", {"version": "GEMV"}, "AWQ in the layout 'gemv'"),
        ("awq", {"version": "marlin"}, "AWQ in the layout 'marlin'"),
        ("awq", {"group_size": 48}, "groups of 48 weights, not a multiple of 32"),
        ("awq", {"group_size": "32"}, "groups of '32' weights"),
        ("awq", {"group_size": 64}, r"o_proj.scales has shape \[3, 72\], but config.json implies \[2, 72\]"),
        ("awq", {"quant_method": "gptq"}, "o_proj.qweight has shape"),
        ("awq", {"quant_method": "bitsandbytes"}, "the method 'bitsandbytes'"),
        ("gptq, reordered", {"bits": 3}, "GPTQ at 3 bits"),
        ("gptq, reordered", {"dynamic": {".*mlp": {"bits": 8}}}, "GPTQ at 8 bits"),
        ("gptq, reordered", {"dynamic": {"(": {}}}, "no valid 'dynamic'"),
        ("gptq, reordered", {"is_marlin_format": True}, "GPTQ in the layout 'marlin'"),
        ("gptq, reordered", {"checkpoint_format": "bitblas"}, "GPTQ in the layout 'bitblas'"),
        ("gptq, reordered", {"pack_dtype": "int16"}, "packed into 'int16'"),
        ("gptq, reordered", {"rotation": "hadamard"}, "GPTQ and its 'rotation'"),
        ("compressed, stacked", {"format": "marlin-24"}, "in the format 'marlin-24'"),
    ],
)
def test_other_schemes_are_refused(copy_of, name, keys, message):
    folder = copy_of(name)
    edit_settings(folder, **keys)
    with pytest.raises(ConfigError, match=message):
        o_proj_of(folder)


@pytest.mark.parametrize(
    ("name", "part", "damage", "message"),
    [
        ("awq", "qweight", torch.Tensor.float, "qweight is torch.float32, but its format needs torch.int32"),
        ("awq", "scales", lambda scales: scales / 0, "scales of .*o_proj are not all finite"),
        ("awq", "qzeros", None, "has no tensor .*qzeros"),
        ("gptq, reordered", "g_idx", lambda groups: groups + 1, "g_idx names a group outside the 3"),
        ("gptq, reordered", "g_idx", None, "g_idx, which its reordered groups need"),
        ("compressed, stacked", "weight_g_idx", None, "g_idx, which its reordered groups need"),
        ("compressed, stacked", "weight_zero_point", None, "has no tensor .*weight_zero_point"),
        ("modelslim, older", "weight", lambda values: values * 2, "should have 4 bits, but its values run"),
        ("modelslim, older", "weight_offset_second", lambda offsets: offsets + 1, "only symmetric"),
        ("modelslim, older", "weight_scale_second", lambda scales: scales[:, :3], "into 3 groups"),
    ],
)
def test_damaged_tensors_are_refused(copy_of, name, part, damage, message):
    folder = copy_of(name)
    tensors = read_tensors(folder)
    tensor = tensors.pop(f"{O_PROJ}.{part}")
    if damage:
        tensors[f"{O_PROJ}.{part}"] = damage(tensor).contiguous()
    save_file(tensors, next(folder.glob("*.safetensors")))
    width = 128 if "modelslim" in name else 72
    with pytest.raises(ConfigError, match=message):
        Checkpoint(folder).tensors.read(f"{O_PROJ}.weight", (width, width), ())


def test_the_key_takes_vllms_names_and_must_agree_with_the_checkpoint(stored):
    def shape(name, key):
        folder = stored(name).quantised
        return Architecture(folder).shape(EngineConfig(model=folder, quantization=key))

    for name, keys in {"awq": ["AWQ", "awq_marlin"], "gptq v2": ["gptq_marlin", "moe_wna16"]}.items():
        assert all(shape(name, key).int4 for key in keys)
    with pytest.raises(ConfigError, match="is 'gptq', but the checkpoint's is 'awq'"):
        shape("awq", "gptq")


def test_plan_counts_4_bit_weights(stored, tmp_path):
    def mebibytes(folder, platform="cuda", **keys):
        config = EngineConfig(model=folder, dtype="float16", max_model_len=16, platform=platform, **keys)
        facts, _ = plan(config, Architecture(folder), Assumptions(1 << 34, 1))
        return float(re.fullmatch(r"(.*) MiB", facts["weights per rank"])[1])

    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "vocab_size": 8192, "head_dim": 128}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 8}
    gptq, plain = (shutil.copytree(each, tmp_path / each.name) for each in stored("gptq, reordered"))
    for folder in (gptq, plain):
        edit_json(folder / "config.json", lambda keys: keys.update(sizes))
    # In Mi weights: 32 in the layers, of which 8 are in attention, and 8 in each end. A group takes 5 bytes.
    assert mebibytes(plain, quantization="int4") == pytest.approx(32 * (0.5 + 5 / 64) + 16 * 2, abs=0.2)
    assert mebibytes(gptq) == pytest.approx(40 * (0.5 + 5 / 32) + 8 * 2, abs=0.2)
    assert mebibytes(gptq, "cpu") == pytest.approx(40 * (0.5 + 3 / 32) + 8 * 2, abs=0.3)
    edit_settings(gptq, group_size=128, lm_head=False, dynamic={"-:.*self_attn": {}})
    assert mebibytes(gptq) == pytest.approx(24 * (0.5 + 5 / 128) + 24 * 2, abs=0.2)


@full
def test_selftest_checks_the_4_bit_operators(stored):
    config = EngineConfig(model=stored("gptq, all unlike").quantised, platform="cpu", **SMALL)
    selftest = Selftest(config, io.StringIO(), console := io.StringIO())
    selftest.run()
    assert re.search(r"(?s)int4_linear +ok .*\nint4_experts +ok ", console.getvalue())


@full
def test_train_mtp_learns_from_a_4_bit_model(stored, load, tmp_path):
    folder = stored("gptq, reordered").quantised
    config = EngineConfig(model=folder, platform="cpu", max_model_len=64)
    Training(config, tmp_path, 3, 64, Material(), lambda *_: None).run()
    llm = load(folder, speculative_config={"method": "mtp", "model": tmp_path, **FIXED_DEPTH}, **SMALL)
    assert llm.generate(PROMPTS, GREEDY) == load(folder, **SMALL).generate(PROMPTS, GREEDY)
    assert llm.stats.drafted_tokens > 0


@full
def test_triton_serves_smollm_packed_by_awq(smollm, tmp_path):
    source = shutil.copytree(smollm, tmp_path / "source")
    folder = int4.awq(source, tmp_path).quantised
    settings = {"platform": "cpu", "max_num_seqs": 1, "max_model_len": 64, "quantization": "awq_marlin"}
    write_repository(tmp_path / "models", llm={"model": folder, **settings})
    with Server("--model-repository", tmp_path / "models") as server:
        server.wait_until_ready()
        with server.grpc() as stream:
            parameters = json.dumps({"temperature": 0, "max_tokens": 4})
            text = text_of(
                stream.ask("France is in Europe, and its capital is", sampling_parameters=parameters)
            )
        assert "int4 and bfloat16" in server.output
    assert "Paris" in text
