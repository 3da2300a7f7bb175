"""Checkpoints in FP8 with a scale for each block, as DeepSeek, GLM, Kimi and MiniMax release them."""

import re

import torch
import torch.nn.functional as F  # noqa: N812

from tests.support.quantised import Pair, copy_checkpoint, edit_json, read_tensors

_BLOCK = (16, 32)
_IN_FP8 = re.compile(r"((?<!weights)(?<!eh)_proj|_with_mqa|wq_b|wk|\.w[123])\.weight$")


def block_fp8(source, folder, powers_of_two=False, fmt="e4m3"):
    """DeepSeek-V3.2 rounds its scales up to powers of two."""
    plain = read_tensors(source)
    stored = dict(plain)
    for name in filter(_IN_FP8.search, list(plain)):
        weight = plain[name]
        scales = F.max_pool2d(weight.abs()[None], _BLOCK, ceil_mode=True)[0].clamp(min=1e-4) / 448
        scales = scales.log2().ceil().exp2() if powers_of_two else scales
        spread = torch.kron(scales, torch.ones(_BLOCK))[: weight.shape[0], : weight.shape[1]]
        stored[name] = (weight / spread).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = scales
        plain[name] = stored[name].float() * spread
    fp8 = copy_checkpoint(source, folder / "quantised", stored)
    method = {"quant_method": "fp8", "fmt": fmt, "activation_scheme": "dynamic", "weight_block_size": _BLOCK}
    method |= {"scale_fmt": "ue8m0"} if powers_of_two else {}
    edit_json(fp8 / "config.json", lambda config: config.update(quantization_config=method))
    return Pair(fp8, copy_checkpoint(source, folder / "dequantised", plain))
