"""The ways in which released checkpoints store experts, text models and quantised weights."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from safetensors.torch import load_file

from npu_runtime import ConfigError, SamplingParams
from npu_runtime.checkpoint.checkpoint import Checkpoint
from tests.support import checkpoints, heads, oracle, routers
from tests.support.checkpoints import random_prompts

PARAMS = SamplingParams(temperature=0, max_tokens=6, logprobs=5, ignore_eos=True)
PROMPTS = random_prompts(40)
BLOCK = (16, 32)


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(edit(config)))


@pytest.mark.parametrize(
    ("variant", "names"),
    [
        ("granite-moe", ["model.layers.0.block_sparse_moe.input_linear.weight"]),
        ("deepseek-v3", ["model.layers.1.mlp.experts.15.up_proj.weight"]),
        (
            "qwen3.5-moe",
            ["model.language_model.layers.0.mlp.experts.gate_up_proj", "model.visual.pos_embed.weight"],
        ),
    ],
)
def test_the_random_checkpoints_have_the_released_names(tiny, variant, names):
    assert load_file(tiny(variant) / "model.safetensors").keys() >= set(names)


@pytest.mark.parametrize("platform", ["cpu", "reference"])
@pytest.mark.parametrize("variant", ["granite-moe", "qwen3-moe", "qwen3.5-moe", "deepseek-v3"])
def test_random_routers_agree_with_transformers_in_float32(load, tmp_path, variant, platform):
    folder = checkpoints.write(tmp_path, variant, routers.make_random)
    (completion,) = load(folder, platform=platform).generate(PROMPTS, PARAMS)
    oracle.check_greedy_completion(folder, "float32", oracle.TOLERANCES["float32"], PROMPTS[0], completion)


def test_a_text_only_checkpoint_with_a_tensor_for_each_expert(tiny, load, tmp_path):
    def unfuse(tensors):
        for name, tensor in list(tensors.items()):
            del tensors[name]
            if "visual" not in name:
                pieces = heads.per_expert(name.replace("language_model.", ""), tensor)
                tensors |= {own: piece.clone() for own, piece in pieces.items()}

    folder = shutil.copytree(tiny("qwen3.5-moe"), tmp_path / "model")
    checkpoints.edit_tensors(folder, unfuse)
    edit_config(folder, lambda config: config["text_config"])
    assert load(folder).generate(PROMPTS, PARAMS) == load("qwen3.5-moe").generate(PROMPTS, PARAMS)


@pytest.fixture(scope="module")
def quantised(tiny, tmp_path_factory):
    """A block-FP8 checkpoint as DeepSeek's, with partial blocks at the edges, and its weights in float32."""
    fp8, plain = (
        shutil.copytree(tiny("deepseek-v3"), tmp_path_factory.mktemp("fp8") / "model") for _ in "ab"
    )
    restored = {}

    def quantise(tensors):
        for name in [name for name in tensors if "_proj" in name]:
            weight = tensors[name]
            scales = F.max_pool2d(weight.abs()[None], BLOCK, ceil_mode=True)[0].clamp(min=1e-4) / 448
            spread = torch.kron(scales, torch.ones(BLOCK))[: weight.shape[0], : weight.shape[1]]
            tensors[name], tensors[f"{name}_scale_inv"] = (weight / spread).to(torch.float8_e4m3fn), scales
            restored[name] = tensors[name].float() * spread

    checkpoints.edit_tensors(fp8, quantise)
    checkpoints.edit_tensors(plain, lambda tensors: tensors.update(restored))
    method = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": BLOCK,
    }
    edit_config(fp8, lambda config: config | {"quantization_config": method})
    return fp8, plain


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_block_fp8_is_dequantised(load, quantised, dtype):
    fp8, plain = quantised
    keys = {"dtype": dtype, "allow_bf16_products": False}
    (completion,) = load(fp8, **keys).generate(PROMPTS, PARAMS)
    assert [completion] == load(plain, **keys).generate(PROMPTS, PARAMS)
    oracle.check_greedy_completion(plain, dtype, oracle.tolerance("cpu", dtype), PROMPTS[0], completion)


def test_a_shard_of_an_fp8_tensor_may_start_inside_a_block(quantised):
    shard = ("model.layers.0.mlp.down_proj.weight", (72, 101), ([70, 3, 40], range(50, 101)))
    assert torch.equal(*(Checkpoint(folder).tensors.read(*shard) for folder in quantised))


def test_fp8_without_its_config_is_refused(load, quantised, tmp_path):
    folder = shutil.copytree(quantised[0], tmp_path / "model")
    edit_config(folder, lambda config: config | {"quantization_config": None})
    with pytest.raises(ConfigError, match=r"is FP8, but config\.json has no"):
        load(folder)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"num_experts_per_tok": 9}, "cannot take 9 of 16 experts from 2 of 4"),
        ({"n_group": 3}, "from 2 of 3 equal groups"),
    ],
)
def test_impossible_routing_is_named(tiny, load, tmp_path, keys, cause):
    folder = shutil.copytree(tiny("deepseek-v3"), tmp_path / "model")
    edit_config(folder, lambda config: config | keys)
    with pytest.raises(ConfigError, match=cause):
        load(folder)
