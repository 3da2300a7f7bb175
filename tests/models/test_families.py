"""The families with grouped-query attention, in the layouts and weight formats of their releases."""

import ast
import io
import re
import shutil
import sys
from functools import partial
from pathlib import Path
from types import ModuleType

import pytest
import torch

from npu_runtime import ConfigError, EngineConfig, SamplingParams
from npu_runtime.checkpoint.model_types import MODEL_TYPES
from npu_runtime.diagnostics.selftest import Selftest
from npu_runtime.moe.spec import MoeSpec
from npu_runtime.platforms.cpu.operators import CpuOperators
from npu_runtime.platforms.group import Group
from npu_runtime.platforms.operands import Routing
from npu_runtime.platforms.pytorch.operators import TorchOperators
from npu_runtime.training.material import Material
from npu_runtime.training.train import Training
from tests.emulator.scenarios import FIXED_DEPTH
from tests.support import checkpoints, heads, int4, oracle, quantised
from tests.support.checkpoints import random_prompts
from tests.support.fp8 import block_fp8
from tests.support.mxfp4 import mxfp4
from tests.support.quantised import W8A8_TOLERANCE, Pair, copy_checkpoint, read_tensors
from tests.support.variant import Variant

full = pytest.mark.full
SMALL = {"max_num_seqs": 3, "max_model_len": 96, "compilation_config": {"cudagraph_capture_sizes": [3]}}
GREEDY = SamplingParams(temperature=0, max_tokens=5, logprobs=20, ignore_eos=True)
PROMPTS = random_prompts(1, 9, 60)
# `cpu` rounds the inputs of integer weights.
TOLERANCES = {"reference": oracle.TOLERANCES["float32"], "cpu": W8A8_TOLERANCE}


def modules(parent, names, part="weight"):
    return {f"{parent}.{name}.{part}" for name in names.split()}


_NORMS = {"input_layernorm.weight", "post_attention_layernorm.weight"}
_ATTENTION = _NORMS | modules("self_attn", "q_proj k_proj v_proj o_proj")
_QK_NORMS = modules("self_attn", "q_norm k_norm")
_QKV_BIASES = modules("self_attn", "q_proj k_proj v_proj", "bias")
_MLP = "gate_proj up_proj down_proj"
_MIXTRAL = _ATTENTION | modules("block_sparse_moe", "gate experts.N.w1 experts.N.w2 experts.N.w3")
_EXPERTS = {"mlp.gate.weight"} | modules("mlp", _MLP) | modules("mlp.experts.N", _MLP)
# The tensors below `model.layers.N`, as vLLM's loaders expect them.
RELEASED_NAMES = {
    "mistral": _ATTENTION | modules("mlp", _MLP),
    "mixtral": _MIXTRAL,
    "minimax-m2": _MIXTRAL | _QK_NORMS | {"block_sparse_moe.e_score_correction_bias"},
    "glm4-moe": {
        *(_ATTENTION | _QK_NORMS | _QKV_BIASES | _EXPERTS),
        *modules("mlp.shared_experts", _MLP),
        "mlp.gate.e_score_correction_bias",
    },
    "qwen3-next": {
        *(_ATTENTION | _QK_NORMS | _EXPERTS),
        *modules("mlp.shared_expert", _MLP),
        *modules("linear_attn", "in_proj_qkvz in_proj_ba conv1d norm out_proj"),
        *("linear_attn.A_log", "linear_attn.dt_bias", "mlp.shared_expert_gate.weight"),
    },
    "gpt-oss": {
        *(_ATTENTION | _QKV_BIASES),
        *("self_attn.o_proj.bias", "self_attn.sinks", "mlp.router.weight", "mlp.router.bias"),
        *(f"mlp.experts.{name}{part}" for name in ("gate_up_proj", "down_proj") for part in ("", "_bias")),
    },
}


@pytest.mark.parametrize("variant", RELEASED_NAMES)
def test_the_random_checkpoints_have_the_released_names(tiny, variant):
    """transformers writes them, and its own names for many of these tensors are different."""
    names = (re.sub(r"\.\d+\.", ".N.", name) for name in read_tensors(tiny(variant)))
    in_layers = {name.removeprefix("model.layers.N.") for name in names if ".layers." in name}
    assert in_layers == RELEASED_NAMES[variant]


def check(llm, folder, share):
    for prompt, completion in zip(PROMPTS, llm.generate(PROMPTS, GREEDY), strict=True):
        oracle.check_greedy_completion(folder, "float32", share, prompt, completion)
    assert llm.stats.replayed_steps > 0


@full
@pytest.mark.parametrize(
    ("variant", "ending"),
    [
        *(("gpt-oss", name) for name in ("sinks", "router.bias", "gate_up_proj_bias", "down_proj_bias")),
        ("minimax-m2", "e_score_correction_bias"),
    ],
)
def test_a_small_tensor_shows_in_the_comparison(tiny, load, tmp_path, variant, ending):
    tensors = read_tensors(tiny(variant))
    tensors |= {name: torch.zeros_like(each) for name, each in tensors.items() if name.endswith(ending)}
    llm = load(copy_checkpoint(tiny(variant), tmp_path / "model", tensors), **SMALL)
    with pytest.raises(oracle.MismatchError):
        check(llm, tiny(variant), oracle.TOLERANCES["float32"])


def at_load():
    """Each family with both formats, and on both platforms."""
    quick = [("gpt-oss", "int4"), ("qwen3-next", "int8")]
    families = ["gpt-oss", "qwen3-next", "minimax-m2", "glm4-moe", "mixtral", "granite", "mistral"]
    for row, variant in enumerate(families):
        for column, kind in enumerate(["int8", "int4"]):
            platform = ["cpu", "reference"][(row + column) % 2]
            yield pytest.param(variant, kind, platform, marks=[full] * ((variant, kind) not in quick))


@pytest.mark.parametrize(("variant", "kind", "platform"), list(at_load()))
def test_quantisation_at_load(tiny, load, tmp_path, monkeypatch, variant, kind, platform):
    """Each platform has its own quantiser, so the oracle takes the rows that this one has made."""
    operators = CpuOperators if platform == "cpu" else TorchOperators
    quantise = operators.quantise
    made = []

    def noting(ops, matrix, bits):
        made.append((ops, matrix.clone(), quantise(ops, matrix, bits)))
        return made[-1][-1]

    monkeypatch.setattr(operators, "quantise", noting)
    llm = load(variant, platform=platform, quantization=kind, **SMALL)
    rounded = {}
    for ops, matrix, result in made:
        restored = ops.pack_linear(result, None)(torch.eye(matrix.shape[1])).T.clone()
        rounded |= {row.numpy().tobytes(): own for row, own in zip(matrix, restored, strict=True)}
    tensors = read_tensors(tiny(variant))
    for name, tensor in tensors.items():
        matrices = tensor.mT if name.endswith("_proj") else [tensor.view(-1, tensor.shape[-1])]
        for row in (row for matrix in matrices for row in matrix):
            own = rounded.get(row.numpy().tobytes())
            if own is not None:
                row.copy_(own)
            else:
                assert not re.search(r"(_proj|_qkvz|\.w\d)(\.weight)?$", name)
    check(llm, copy_checkpoint(tiny(variant), tmp_path / "twin", tensors), TOLERANCES[platform])


def separate_gpt_oss_experts(source, folder):
    """In W8A8. Quantisers take gpt-oss's stacks apart, into linear layers with biases."""
    tensors = read_tensors(source)
    places = {}
    for name in [name for name in tensors if name.endswith("_proj")]:
        stack = tensors.pop(name)
        biases = tensors.pop(f"{name}_bias")
        parts = (
            {"down": slice(None)} if "down" in name else {"gate": slice(0, None, 2), "up": slice(1, None, 2)}
        )
        for expert in range(len(stack)):
            for part, columns in parts.items():
                module = f"{name.rpartition('.')[0]}.{expert}.{part}_proj"
                tensors[f"{module}.weight"] = stack[expert, :, columns].T
                tensors[f"{module}.bias"] = biases[expert, columns]
                places[f"{module}.weight"] = (name, expert, columns)
    plain = read_tensors(source)
    for name in quantised.projection_names(tensors):
        tensors[name], tensors[f"{name}_scale"] = values, scales = quantised.round_to_int8(tensors[name])
        if name in places:
            stack, expert, columns = places[name]
            plain[stack][expert, :, columns] = (values * scales).T
        else:
            plain[name] = values * scales
    settings = quantised.compressed(source, folder / "stacked").quantised
    return Pair(
        copy_checkpoint(settings, folder / "quantised", tensors),
        copy_checkpoint(source, folder / "dequantised", plain),
    )


STORED = {
    "gpt-oss in MXFP4": ("gpt-oss", mxfp4),
    "gpt-oss in W8A8": ("gpt-oss", separate_gpt_oss_experts),
    "MiniMax in FP8": ("minimax-m2", partial(block_fp8, fmt="float8_e4m3fn")),
    "MiniMax from ModelSlim": ("minimax-m2", partial(quantised.modelslim, kind="W8A8_DYNAMIC")),
    "GLM from ModelSlim": ("glm4-moe", partial(quantised.modelslim, kind="W8A8")),
    "Mixtral in GPTQ": ("mixtral", partial(int4.gptq, rule=int4.Rule(shuffle=0))),
    "Qwen3-Next in AWQ": ("qwen3-next", int4.awq),
    "Qwen3-Next in W8A8": ("qwen3-next", quantised.compressed),
}


@pytest.mark.parametrize(
    ("name", "platform"),
    [
        ("gpt-oss in MXFP4", "cpu"),
        ("MiniMax in FP8", "reference"),
        *(pytest.param(name, "reference", marks=full) for name in STORED if name != "MiniMax in FP8"),
        *(pytest.param(name, "cpu", marks=full) for name in ("gpt-oss in W8A8", "Mixtral in GPTQ")),
    ],
)
def test_quantised_releases(tiny, load, tmp_path, name, platform):
    variant, convert = STORED[name]
    pair = convert(tiny(variant), tmp_path)
    check(load(pair.quantised, platform=platform, **SMALL), pair.dequantised, TOLERANCES[platform])


def test_quantised_stacks_of_gpt_oss_in_an_unknown_layout_are_refused(tiny, load, tmp_path):
    with pytest.raises(ConfigError, match="stack of quantised experts in an unknown layout"):
        load(quantised.compressed(tiny("gpt-oss"), tmp_path).quantised, **SMALL)


@pytest.mark.parametrize("variant", ["gpt-oss", "minimax-m2", pytest.param("glm4-moe", marks=full)])
def test_batches_chunks_and_prefix_hits_change_no_bit(load, variant):
    shared, *own = random_prompts(48, 1, 30, 9)
    prompts = [own[0], shared + own[1], shared + own[2]]
    params = SamplingParams(temperature=0, max_tokens=30, logprobs=3, ignore_eos=True)
    keys = {"dtype": "bfloat16", "max_model_len": 128}
    alone = load(variant, max_num_seqs=1, enforce_eager=True, enable_prefix_caching=False, **keys)
    expected = [(each.token_ids, each.logprobs) for each in alone.generate(prompts, params)]
    crowded = load(variant, max_num_seqs=3, max_num_batched_tokens=13, **keys)
    for _ in range(2):
        assert [(each.token_ids, each.logprobs) for each in crowded.generate(prompts, params)] == expected
    assert crowded.stats.prefix_hit_tokens > 0


@full
@pytest.mark.parametrize(("variant", "method"), [("gpt-oss", "eagle3"), ("minimax-m2", "mtp")])
def test_a_family_without_a_head_drafts_with_a_separate_one(tiny, load, tmp_path, variant, method):
    if method == "mtp":
        config = EngineConfig(model=tiny(variant), platform="cpu", max_model_len=64)
        Training(config, tmp_path, 2, 64, Material(), lambda *_: None).run()
        settings = {"method": "mtp", "model": tmp_path}
    else:
        _, settings = heads.add_head(tiny(variant), tmp_path / "model", method)
    llm = load(variant, speculative_config=settings | FIXED_DEPTH, **SMALL)
    assert llm.generate(PROMPTS, GREEDY) == load(variant, **SMALL).generate(PROMPTS, GREEDY)
    assert llm.stats.drafted_tokens > 0


@full
@pytest.mark.parametrize(
    ("variant", "line"), [("gpt-oss", "int4_experts"), ("minimax-m2", "rms_norm_across")]
)
def test_selftest_checks_what_a_family_needs(tiny, tmp_path, variant, line):
    folder = mxfp4(tiny(variant), tmp_path).quantised if variant == "gpt-oss" else tiny(variant)
    console = io.StringIO()
    selftest = Selftest(EngineConfig(model=folder, platform="cpu", **SMALL), io.StringIO(), console)
    selftest.run()
    assert re.search(rf"\n{line} +ok ", console.getvalue())
    assert selftest.failed == []


@pytest.mark.parametrize(
    ("inner_size", "step", "sizes"),
    [(2880, 32, [736, 704, 736, 704]), (96, 32, [24] * 4), (37, 1, [10, 9, 9, 9])],
)
def test_slices_of_experts_keep_groups_whole_where_there_are_enough(inner_size, step, sizes):
    moe = MoeSpec(Routing(8, 2), inner_size, slice_step=step)
    slices = [moe.slice_of(Group(4, rank)) for rank in range(4)]
    assert list(map(len, slices)) == sizes
    assert [feature for each in slices for feature in each] == list(range(inner_size))


def test_the_files_in_mistrals_own_format_are_not_read(tiny, load, tmp_path):
    folder = shutil.copytree(tiny("mistral"), tmp_path / "model")
    for name in ("consolidated.safetensors", "params.json", "tekken.json", "tokenizer.model.v3"):
        (folder / name).write_text("not readable")
    texts = ["the quick brown fox"]
    expected = load("mistral", **SMALL).generate(texts, GREEDY)
    assert load(folder, **SMALL).generate(texts, GREEDY) == expected


def test_an_odd_number_of_rotated_features_is_refused(load):
    with pytest.raises(ConfigError, match="would rotate 9 of a head's 32 features"):
        load("minimax-m2", hf_overrides={"rotary_dim": 9})


def test_minimax_announces_an_mtp_head_but_has_none(load):
    with pytest.raises(ConfigError, match="no MTP head; make one with `triton-npu train-mtp`"):
        load("minimax-m2", speculative_config={"method": "mtp"})


def test_the_family_that_contributing_md_adds_works(load, tmp_path, monkeypatch):
    guide = (Path(__file__).parents[2] / "CONTRIBUTING.md").read_text().split("## Adding a model")[1]
    module = ModuleType("npu_runtime.models." + re.search(r"models/(\w+)\.py", guide)[1])
    exec(re.search(r"```python\n(.*?)```", guide, re.DOTALL)[1], vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setattr(module.__name__, module, raising=False)
    model_type, function = re.search(r'`"(\w+)": "(.*?)"` to `MODEL_TYPES`', guide).groups()
    assert model_type not in MODEL_TYPES
    monkeypatch.setitem(MODEL_TYPES, model_type, function)
    name, arguments = re.search(r'`"(.*?)": Variant(.*?)` to `VARIANTS`', guide).groups()
    monkeypatch.setitem(checkpoints.VARIANTS, name, Variant(*ast.literal_eval(arguments)))
    folder = checkpoints.write(tmp_path, name)
    check(load(folder, **SMALL), folder, oracle.TOLERANCES["float32"])
