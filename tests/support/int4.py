"""4-bit checkpoints in each format, beside their dequantised twins.

The packers here are our own. tests/models/test_int4_libraries.py shows that the formats' libraries agree.
"""

import json
import re
from typing import NamedTuple

import torch
import torch.nn.functional as F  # noqa: N812

from npu_runtime.platforms.matrices import as_float
from npu_runtime.platforms.quantisers import quantise_int4
from tests.support.quantised import (
    Pair,
    copy_checkpoint,
    edit_json,
    one_by_one,
    projection_names,
    read_tensors,
    round_to_int8,
)


class Rule(NamedTuple):
    """How a projection is rounded."""

    group_size: int | None = 32  # None for whole rows
    symmetric: bool = False
    # Seeds a shuffle of the groups, as activation order makes one. Equal seeds give equal shuffles.
    shuffle: int | None = None


class Rounded(NamedTuple):
    values: torch.Tensor  # [out, in], from 0 to 15
    scales: torch.Tensor  # [out, groups], which float16 holds
    zero_points: torch.Tensor  # [out, groups]
    groups: torch.Tensor  # [in]
    rule: Rule

    @property
    def weight(self):
        return (self.values - self.zero_points[:, self.groups]) * self.scales[:, self.groups]


DEFAULT_RULE = Rule()


def round_to_int4(weight, rule):
    weight = weight.float()
    groups = torch.arange(weight.shape[1]) // (rule.group_size or weight.shape[1])
    if rule.shuffle is not None:
        groups = groups[torch.randperm(len(groups), generator=torch.Generator().manual_seed(rule.shuffle))]
    members = [weight[:, groups == group] for group in range(groups.max() + 1)]
    low = torch.stack([each.amin(1).clamp(max=-1e-3) for each in members], dim=1)
    high = torch.stack([each.amax(1).clamp(min=1e-3) for each in members], dim=1)
    scales = (torch.maximum(high, -low) / 7 if rule.symmetric else (high - low) / 15).half().float()
    zero_points = torch.full_like(low, 8) if rule.symmetric else (-low / scales).round().clamp(0, 15)
    values = ((weight / scales[:, groups]).round() + zero_points[:, groups]).clamp(0, 15)
    return Rounded(values.long(), scales, zero_points.long(), groups, rule)


def _words(values, order=range(8)):
    """Packs each eight columns into an int32, with column `order[0]` of them in its lowest bits."""
    eights = F.pad(values, (0, -values.shape[1] % 8)).unflatten(1, (-1, 8))
    return (eights[..., list(order)] << torch.arange(0, 32, 4)).sum(-1).int()


def pack_awq(rounded):
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    return {
        "qweight": _words(rounded.values.T, order),
        "qzeros": _words(rounded.zero_points.T, order),
        "scales": rounded.scales.T.half(),
    }


def pack_gptq_v2(rounded):
    return {
        "qweight": _words(rounded.values).T,
        "qzeros": _words(rounded.zero_points.T),
        "scales": rounded.scales.T.half(),
        "g_idx": rounded.groups.int(),
    }


def pack_gptq(rounded):
    parts = pack_gptq_v2(rounded)
    return parts | {"qzeros": parts["qzeros"] - 0x11111111}


def pack_compressed(rounded):
    parts = {
        "weight_packed": _words(rounded.values),
        "weight_scale": rounded.scales,
        "weight_shape": torch.tensor(rounded.values.shape),
    }
    if not rounded.rule.symmetric:
        parts["weight_zero_point"] = _words(rounded.zero_points.T).T
    if rounded.rule.shuffle is not None:
        parts["weight_g_idx"] = rounded.groups.int()
    return parts


def pack_compressed_in_bytes(rounded):
    parts = {"weight": (rounded.values - 8).to(torch.int8), "weight_scale": rounded.scales}
    if not rounded.rule.symmetric:
        parts["weight_zero_point"] = (rounded.zero_points - 8).to(torch.int8)
    return parts


def pack_older_modelslim(rounded):
    parts = {"weight": (rounded.values - 8).to(torch.int8), "weight_scale": rounded.scales}
    if rounded.rule.group_size:
        # Powers of two, so that the product of the two levels is exact.
        first = 2.0 ** (torch.arange(len(rounded.scales))[:, None] % 3 - 8)
        second = rounded.scales / first
        parts |= {"weight_scale": first, "weight_scale_second": second}
        parts["weight_offset_second"] = torch.zeros_like(second, dtype=torch.int64)
    return parts | {"weight_offset": torch.zeros_like(parts["weight_scale"])}


def pack_modelslim(rounded):
    parts = pack_older_modelslim(rounded)
    signed = F.pad(parts["weight"], (0, 0, 0, len(parts["weight"]) % 2))
    return parts | {"weight": signed[0::2] & 15 | signed[1::2] << 4}


def _write_tensors(source, folder, pack, rule, rules, stacked=False, file="model.safetensors"):
    """`rules` maps patterns to another Rule, to 8 for int8, or to None for floats.

    Returns both folders, and the bits of each quantised module.
    """
    plain = read_tensors(source)
    stored = dict(plain)
    bits = {}
    rules = {"lm_head": None, **(rules or {})}

    def convert(module, weight):
        own = next((own for pattern, own in rules.items() if re.search(pattern, module)), rule)
        if own is None:
            return {"weight": weight}, weight
        bits[module] = 8 if own == 8 else 4
        if own == 8:
            values, scales = round_to_int8(weight)
            return {"weight": values, "weight_scale": scales}, values * scales
        rounded = round_to_int4(weight, own)
        return pack(rounded), rounded.weight

    for name in [*projection_names(plain), *{"lm_head.weight"} & plain.keys()]:
        weight = stored.pop(name)
        module = name.removesuffix(".weight")
        if weight.dim() == 3 and (stacked or module != name):
            parts, twins = zip(*(convert(module, matrix) for matrix in weight), strict=True)
            for part in parts[0]:
                stored[part.replace("weight", name)] = torch.stack([each[part] for each in parts])
        else:
            twins = []
            for own_module, (matrix, _) in one_by_one(name, weight, weight).items():
                parts, twin = convert(own_module, matrix)
                stored |= {f"{own_module}.{part}": tensor for part, tensor in parts.items()}
                twins.append(twin)
        plain[name] = torch.cat(twins).view(weight.shape)
    quantised = copy_checkpoint(source, folder / "quantised", stored, file)
    return Pair(quantised, copy_checkpoint(source, folder / "dequantised", plain)), bits


def _with_settings(pair, settings):
    edit_json(pair.quantised / "config.json", lambda config: config.update(quantization_config=settings))
    return pair


def awq(source, folder, rule=DEFAULT_RULE, rules=None, pack=pack_awq):
    pair, _ = _write_tensors(source, folder, pack, rule, rules)
    settings = {"quant_method": "awq", "bits": 4, "version": "gemm", "zero_point": True}
    skipped = [pattern for pattern, own in (rules or {}).items() if own is None]
    return _with_settings(
        pair, settings | {"group_size": rule.group_size or -1, "modules_to_not_convert": skipped or None}
    )


def gptq(source, folder, rule=DEFAULT_RULE, rules=None, layout="gptq", pack=None):
    pack = pack or {"gptq": pack_gptq, "gptq_v2": pack_gptq_v2}[layout]
    pair, bits = _write_tensors(source, folder, pack, rule, rules)

    def keys(own):
        return {"group_size": own.group_size or -1, "sym": own.symmetric, "desc_act": own.shuffle is not None}

    dynamic = {
        f"{'+' if own else '-'}:.*{pattern}": keys(own) if own else {}
        for pattern, own in (rules or {}).items()
    }
    settings = {"quant_method": "gptq", "bits": 4, "checkpoint_format": layout, "dynamic": dynamic}
    return _with_settings(pair, settings | keys(rule) | {"lm_head": "lm_head" in bits})


def compressed(source, folder, rule=DEFAULT_RULE, rules=None, int8_inputs=False, stacked=False, pack=None):
    """W4A16 is packed, and W4A8 has a byte for each weight."""
    pack = pack or (pack_compressed_in_bytes if int8_inputs else pack_compressed)
    pair, bits = _write_tensors(source, folder, pack, rule, rules, stacked)
    by_token = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}

    def group(target, own):
        weights = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel"}
        if own != 8:
            weights |= {"num_bits": 4, "symmetric": own.symmetric, "group_size": own.group_size}
            weights["strategy"] = "group" if own.group_size else "channel"
            weights["actorder"] = None if own.shuffle is None else "group"
        inputs = by_token if int8_inputs or own == 8 else None
        return {"targets": [target], "weights": weights, "input_activations": inputs}

    rules = {f"re:.*{pattern}": own for pattern, own in (rules or {}).items()}
    groups = [group("Linear", rule), *(group(target, own) for target, own in rules.items() if own)]
    layout = "int-quantized" if int8_inputs else "pack-quantized"
    settings = {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision" if 8 in bits.values() else layout,
        "config_groups": {f"group_{number}": each for number, each in enumerate(groups)},
        "ignore": [target for target, own in rules.items() if not own]
        + ["lm_head"] * ("lm_head" not in bits),
    }
    return _with_settings(pair, settings)


def modelslim(source, folder, group_size=None, rules=None, older=False, pack=None):
    pack = pack or (pack_older_modelslim if older else pack_modelslim)
    file = "quant_model_weight_w4a8_dynamic.safetensors"
    pair, bits = _write_tensors(source, folder, pack, Rule(group_size, symmetric=True), rules, file=file)
    description = {"model_quant_type": "W4A8_DYNAMIC"}
    if not older:
        description |= {"version": "1.0.0", "group_size": group_size or 0}
    description |= dict.fromkeys(read_tensors(pair.quantised), "FLOAT")
    description |= {f"{module}.weight": f"W{own}A8_DYNAMIC" for module, own in bits.items()}
    (pair.quantised / "quant_model_description.json").write_text(json.dumps(description))
    return pair


def as_loaded(source, folder, int8_vocabulary):
    """The float checkpoint that `"quantization": "int4"` amounts to on one rank."""
    tensors = read_tensors(source)
    for name in projection_names(tensors):
        if "kv_b_proj" not in name:
            rows = tensors[name].flatten(0, -2)
            tensors[name] = as_float(quantise_int4(rows), torch.float32).view(tensors[name].shape)
    for name in tensors:
        if int8_vocabulary and name.endswith(("embed_tokens.weight", "lm_head.weight")):
            tensors[name] = torch.mul(*round_to_int8(tensors[name]))
    return copy_checkpoint(source, folder, tensors)
