"""W8A8 checkpoints in the layouts of ModelSlim and compressed-tensors, each beside its dequantised twin."""

import json
import re
import shutil
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support.checkpoints import random_prompts

# Where inputs are rounded to 8 bits too, as a share of the largest logit. docs/quantization.md states it.
W8A8_TOLERANCE = 1e-1

_PROJECTION = re.compile(
    r"((?<!weights)_proj(_qkvz?|_z|_with_mqa)?|\.w[123]|_linear|wq_b|mtp\.fc)(\.weight)?$"
)
_ENDS = ("embed_tokens.weight", "lm_head.weight")
_INT8 = {"num_bits": 8, "type": "int", "symmetric": True, "group_size": None, "dynamic": False}


class Pair(NamedTuple):
    quantised: object
    dequantised: object


def read_tensors(source):
    return {name: x.clone() for file in source.glob("*.safetensors") for name, x in load_file(file).items()}


def copy_checkpoint(source, folder, tensors=None, file="model.safetensors"):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*.safetensors*"))
    if tensors:
        save_file({name: x.contiguous().clone() for name, x in tensors.items()}, folder / file)
    return folder


def round_to_int8(weight, per_tensor=False):
    scales = (weight.abs().max()[None] if per_tensor else weight.abs().amax(-1, keepdim=True)) / 127
    scales = scales.masked_fill(scales == 0, 1e-7)
    return (weight / scales).round().to(torch.int8), scales


def projection_names(tensors):
    return [name for name in tensors if _PROJECTION.search(name) and "visual" not in name]


def _input_ranges(source):
    """The least and the largest input of each dense projection, with room for other prompts."""
    model, ranges = AutoModelForCausalLM.from_pretrained(source, experts_implementation="eager"), {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(
                lambda _, x, name=name: ranges.update({name: (1.2 * x[0].min(), 1.2 * x[0].max())})
            )
    with torch.no_grad():
        model(torch.tensor(random_prompts(200)))
    return lambda module: ranges.get(module.replace("language_model.", ""))


def _affine(low, high):
    scale = (high - low) / 255
    return scale[None], (-128 - low / scale).round()[None]


def as_loaded(source, folder, ends):
    """The float checkpoint that `"quantization": "int8"` amounts to."""
    tensors = read_tensors(source)
    for name in projection_names(tensors) + [name for name in tensors if ends and name.endswith(_ENDS)]:
        if "kv_b_proj" not in name:
            tensors[name] = torch.mul(*round_to_int8(tensors[name]))
    return copy_checkpoint(source, folder, tensors)


def modelslim(source, folder, kind, floats="no layer", shifted=False, int64_scales=False, wrapped=None):
    """Experts are never static. `shifted` moves a bias into the attention's norm, as smoothing does.

    `wrapped` keeps that norm below another, as the older format does: a "plain" one, or a "copy" of itself.
    """
    plain, ranges = read_tensors(source), _input_ranges(source)
    stored, kinds = dict(plain), {}
    for name in projection_names(plain):
        if re.search(floats, name):
            continue
        values, scales = round_to_int8(plain[name])
        plain[name] = values * scales
        del stored[name]
        for module, own in one_by_one(name, values, scales).items():
            bias, seen = plain.get(f"{module}.bias", torch.zeros(len(own[0]))), ranges(module)
            if shifted and module.endswith(("q_proj", "k_proj", "v_proj")):
                shift = torch.linspace(-0.3, 0.3, values.shape[1])
                stored[re.sub(r"self_attn.*", "input_layernorm.bias", module)] = shift
                bias = bias - plain[name] @ shift
            own_kind = kind if seen or kind == "W8A16" else "W8A8_DYNAMIC"
            parts = _modelslim_parts(own_kind, *own, bias, seen, int64_scales)
            stored.pop(f"{module}.bias", None)
            stored |= {f"{module}.{part}": tensor for part, tensor in parts.items()}
            kinds |= {f"{module}.{part}": own_kind for part in parts if part != "bias"}
    for name in [name for name in stored if wrapped and "input_layernorm" in name]:
        stored[name.replace("layernorm", "layernorm.module")] = stored[name]
        if wrapped == "plain" and name.endswith("bias"):
            del stored[name]
        elif wrapped == "plain":
            stored[name] = torch.ones_like(plain[name])
    quantised = copy_checkpoint(source, folder / "quantised")
    description = {"model_quant_type": kind, "version": "1.0.0", "metadata": {}, "group_size": 0}
    description |= dict.fromkeys(stored, "FLOAT") | kinds
    (quantised / "quant_model_description.json").write_text(json.dumps(description))
    files = {
        name: f"quant_model_weights-0000{at % 2 + 1}-of-00002.safetensors" for at, name in enumerate(stored)
    }
    for file in set(files.values()):
        save_file({name: stored[name].clone() for name in stored if files[name] == file}, quantised / file)
    (quantised / "quant_model_weights.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return Pair(quantised, copy_checkpoint(source, folder / "dequantised", plain))


def one_by_one(name, values, scales):
    """ModelSlim takes Qwen3.5's stacks of experts apart."""
    if name.endswith(".weight"):
        return {name.removesuffix(".weight"): (values, scales)}
    block, halves = name.rpartition(".")[0], ["gate", "up"] if "gate_up" in name else ["down"]
    return {
        f"{block}.{expert}.{half}_proj": own
        for expert, matrix in enumerate(zip(values, scales, strict=True))
        for half, *own in zip(halves, *(x.chunk(len(halves)) for x in matrix), strict=True)
    }


def _modelslim_parts(kind, values, scales, bias, seen, int64_scales):
    parts = {"weight": values}
    if kind not in ("W8A8", "W8A8S"):
        parts |= {"weight_scale": scales, "weight_offset": torch.zeros_like(scales)}
        parts |= {"bias": bias} if bias.any() else {}
    if kind not in ("W8A8_DYNAMIC", "W8A16"):
        input_scale, offset = _affine(*seen)
        steps = input_scale * scales[:, 0]
        parts |= {
            "input_scale": input_scale,
            "input_offset": offset,
            "deq_scale": steps.view(torch.int32).long() if int64_scales else steps,
            "quant_bias": (bias / steps - values.float().sum(1) * offset).round().int(),
        }
    return parts


def compressed(source, folder, static=False, per_tensor=False, ignore=()):
    plain, ranges = read_tensors(source), _input_ranges(source)
    stored = dict(plain)
    for name in projection_names(plain):
        module = name.removesuffix(".weight")
        if any(re.match(pattern.removeprefix("re:"), module) for pattern in ignore):
            continue
        stored[name], stored[f"{name}_scale"] = values, scales = round_to_int8(plain[name], per_tensor)
        plain[name] = values * scales
        if static and ranges(module):
            stored[f"{module}.input_scale"], offset = _affine(*ranges(module))
            stored[f"{module}.input_zero_point"] = offset.to(torch.int8)
    inputs = {"strategy": "tensor", "symmetric": False} if static else {"strategy": "token", "dynamic": True}
    group = {
        "targets": ["Linear"],
        "weights": _INT8 | {"strategy": "tensor" if per_tensor else "channel"},
        "input_activations": _INT8 | inputs,
        "output_activations": None,
    }
    settings = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", *ignore],
        "kv_cache_scheme": None,
        "sparsity_config": {},
        "transform_config": {},
    }
    quantised = copy_checkpoint(source, folder / "quantised", stored)
    edit_json(quantised / "config.json", lambda config: config.update(quantization_config=settings))
    return Pair(quantised, copy_checkpoint(source, folder / "dequantised", plain))


def random_rotation(width):
    return torch.linalg.qr(torch.randn(width, width, generator=torch.Generator().manual_seed(0))).Q


def rotate_deepseek(tensors):
    """Does to DeepSeek and its MTP head what QuaRot does: folds each norm's gains into the matrices after it,
    and turns the residual stream. See msmodelslim msmodelslim/model/deepseek_v3/quarot.py.

    It suits Qwen3 too.
    """
    width = len(tensors["model.norm.weight"])
    rotation = random_rotation(width)
    norms_before = {
        r"lm_head": ["model.norm"],
        r"shared_head\.head": ["shared_head.norm"],
        r"eh_proj": ["enorm", "hnorm"],
        r"self_attn\.(q_a_proj|kv_a_proj_with_mqa|[qkv]_proj)": ["input_layernorm"],
        r"mlp\.(gate|.*(gate|up)_proj)": ["post_attention_layernorm"],
    }
    folded = set()
    for name, weight in tensors.items():
        for pattern, norms in norms_before.items():
            if found := re.search(rf"{pattern}\.weight$", name):
                norm_names = [f"{name[: found.start()]}{norm}.weight" for norm in norms]
                gains = torch.cat([tensors[norm] for norm in norm_names])
                weight = (weight * gains) @ torch.block_diag(*[rotation] * len(norms))
                folded.update(norm_names)
        if name.endswith("embed_tokens.weight"):
            weight = weight @ rotation
        if name.endswith(("o_proj.weight", "down_proj.weight", "eh_proj.weight")):
            weight = rotation.T @ weight
        tensors[name] = weight.contiguous()
    tensors.update({name: torch.ones(width) for name in folded})


def edit_json(path, edit):
    keys = json.loads(path.read_text())
    edit(keys)
    path.write_text(json.dumps(keys))
