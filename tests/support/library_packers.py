"""Writes 4-bit checkpoints with the formats' own libraries. It runs in the environment that holds them.

python -m tests.support.library_packers SOURCE FOLDER
"""

import importlib.util
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from transformers import AutoModelForCausalLM

from tests.support import int4
from tests.support.int4 import Rule
from tests.support.quantised import copy_checkpoint, edit_json

GROUP_SIZE = 64
ASYMMETRIC = Rule(GROUP_SIZE)
REORDERED = Rule(GROUP_SIZE, shuffle=0)
# Our own writer of each of these takes the library's packer in place of ours, so the two can be compared.
COMPARED = {
    "AutoAWQ": partial(int4.awq, rule=ASYMMETRIC),
    "GPTQModel": partial(int4.gptq, rule=REORDERED),
    "GPTQModel, v2": partial(int4.gptq, rule=ASYMMETRIC, layout="gptq_v2"),
    "compressed-tensors, packed": partial(int4.compressed, rule=ASYMMETRIC),
    "compressed-tensors, in bytes": partial(int4.compressed, rule=ASYMMETRIC, int8_inputs=True),
    "ModelSlim, two levels": partial(int4.modelslim, group_size=GROUP_SIZE),
    "ModelSlim, older": partial(int4.modelslim, group_size=GROUP_SIZE, older=True),
}
# The libraries write these from start to end, with their JSON files.
PRESETS = ("W4A16", "W4A16_ASYM", "W4A8")
WHOLE = (*PRESETS, "ModelSlim")


def _linear(rounded):
    linear = torch.nn.Linear(*reversed(rounded.values.shape), bias=False)
    linear.weight.data = rounded.weight
    return linear


def _pack_with_autoawq(rounded):
    # The package's own __init__ imports all its models, which today's transformers no longer suits.
    sys.modules.setdefault("awq", importlib.util.module_from_spec(importlib.util.find_spec("awq")))
    from awq.modules.linear.gemm import WQLinear_GEMM

    scales, zeros = rounded.scales.T, rounded.zero_points.T
    return WQLinear_GEMM.from_linear(_linear(rounded), 4, GROUP_SIZE, scales=scales, zeros=zeros).state_dict()


def _pack_with_gptqmodel(rounded, first_layout):
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    outputs, inputs = rounded.values.shape
    layer = TorchLinear(4, GROUP_SIZE, sym=False, desc_act=True, in_features=inputs, out_features=outputs)
    layer.pack_original(_linear(rounded), rounded.scales, rounded.zero_points.float(), rounded.groups.int())
    if first_layout:
        convert_gptq_v2_to_v1_format_module(layer, QuantizeConfig(bits=4))
    return {part: getattr(layer, part) for part in ("qweight", "qzeros", "scales", "g_idx")}


def _pack_with_compressed_tensors(rounded, layout):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    weights = QuantizationArgs(num_bits=4, symmetric=False, strategy="group", group_size=GROUP_SIZE)
    parts = {
        "weight": rounded.weight,
        "weight_scale": rounded.scales,
        "weight_zero_point": (rounded.zero_points - 8).to(torch.int8),
    }
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    return BaseCompressor.get_value_from_registry(layout).compress(parts, scheme)


def _pack_with_modelslim(rounded, is_new_version):
    """ModelSlim's older tools, which have the second level of scales, save what their quantiser has found."""
    from msmodelslim.pytorch.llm_ptq.llm_ptq_tools.save.complex_quantifier import ComplexQuantifier, QuantType

    own = int4.pack_older_modelslim(rounded)
    scales = [own["weight_scale"], own["weight_scale_second"].reshape(-1, 1)]
    offsets = [own["weight_offset"], own["weight_offset_second"].reshape(-1, 1)]
    saver = ComplexQuantifier(None, [], torch.float32, None, is_new_version)
    saver.get_param_from_quantizer = lambda _: (own["weight"], rounded.weight, scales, offsets)
    module = SimpleNamespace(
        quant_weight=SimpleNamespace(is_enable=True), cfg=SimpleNamespace(group_size=GROUP_SIZE)
    )
    saved = saver.generate_weight_of_linear_module("up_proj", module, QuantType.W4A8_DYNAMIC)
    return {name.removeprefix("up_proj."): tensor for name, _, tensor in saved}


def _projections(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def _write_with_compressed_tensors(source, folder, preset):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = AutoModelForCausalLM.from_pretrained(source)
    apply_quantization_config(
        model, QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    )
    for module in _projections(model).values():
        weights = module.quantization_scheme.weights
        groups = module.weight.data.unflatten(1, (-1, weights.group_size))
        scales, zero_points = calculate_qparams(groups.amin(-1), groups.amax(-1), weights)
        module.weight_scale.data = scales
        if not weights.symmetric:
            module.weight_zero_point.data = zero_points
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(copy_checkpoint(source, folder / "quantised", model.state_dict()))
    compressor.decompress_model(model)
    floats = {name: tensor for name, tensor in model.state_dict().items() if ".weight_" not in name}
    copy_checkpoint(source, folder / "dequantised", floats)


def _write_with_modelslim(source, folder):
    from msmodelslim import ir
    from msmodelslim.core.quant_service.modelslim_v1.save.ascendv1 import AscendV1Config, AscendV1Saver
    from msmodelslim.model.base import BaseModelAdapter

    model = AutoModelForCausalLM.from_pretrained(source)
    floats = model.state_dict()
    for name, module in _projections(model).items():
        rounded = int4.round_to_int4(module.weight.data, Rule(None, symmetric=True))
        floats[f"{name}.weight"] = rounded.weight
        scales = SimpleNamespace(ext={"scale": rounded.scales[:, 0]})
        values = SimpleNamespace(value=(rounded.values - 8).to(torch.int8))
        model.set_submodule(name, ir.W4A8DynamicFakeQuantLinear(None, scales, values, module.bias))
    copy_checkpoint(source, folder / "dequantised", floats)
    (folder / "quantised").mkdir(mode=0o750)
    settings = AscendV1Config(save_directory=str(folder / "quantised"))
    AscendV1Saver(model, settings, BaseModelAdapter("qwen2", source)).post_run()


def _use_gptqmodels_settings(folder):
    from gptqmodel import QuantizeConfig

    edit_json(folder / "config.json", lambda config: config.pop("quantization_config"))
    QuantizeConfig(bits=4, group_size=GROUP_SIZE, sym=False, desc_act=True).save_pretrained(str(folder))


def main(source, folder):
    packers = {
        "AutoAWQ": _pack_with_autoawq,
        "GPTQModel": partial(_pack_with_gptqmodel, first_layout=True),
        "GPTQModel, v2": partial(_pack_with_gptqmodel, first_layout=False),
        "compressed-tensors, packed": partial(_pack_with_compressed_tensors, layout="pack-quantized"),
        "compressed-tensors, in bytes": partial(_pack_with_compressed_tensors, layout="int-quantized"),
        "ModelSlim, two levels": partial(_pack_with_modelslim, is_new_version=True),
        "ModelSlim, older": partial(_pack_with_modelslim, is_new_version=False),
    }
    for name, write in COMPARED.items():
        write(source, folder / name, pack=packers[name])
    _use_gptqmodels_settings(folder / "GPTQModel" / "quantised")
    for preset in PRESETS:
        _write_with_compressed_tensors(source, folder / preset, preset)
    _write_with_modelslim(source, folder / "ModelSlim")


if __name__ == "__main__":
    with torch.no_grad():
        main(*map(Path, sys.argv[1:]))
