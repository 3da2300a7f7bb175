"""gpt-oss's checkpoint with MXFP4 experts, beside a twin that `transformers` has dequantised."""

import torch
from transformers.integrations.mxfp4 import FP4_VALUES, convert_moe_packed_tensors

from tests.support.quantised import Pair, copy_checkpoint, edit_json, read_tensors

SETTINGS = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}


def round_to_mxfp4(stack):
    """Returns the blocks and the scales of [experts, outputs, inputs] floats."""
    blocks = stack.float().unflatten(-1, (-1, 32))
    exponents = (blocks.abs().amax(-1) / 6).log2().ceil().clamp(min=-127)
    codes = ((blocks / exponents.exp2()[..., None])[..., None] - torch.tensor(FP4_VALUES)).abs().argmin(-1)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).byte(), (exponents + 127).byte()


def mxfp4(source, folder):
    """`source` is a gpt-oss in floats, whose stacks are [experts, inputs, outputs]."""
    plain = read_tensors(source)
    stored = dict(plain)
    for name in [name for name in plain if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        blocks, scales = round_to_mxfp4(stored.pop(name).mT)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=plain[name].dtype)
    quantised = copy_checkpoint(source, folder / "quantised", stored)
    edit_json(quantised / "config.json", lambda config: config.update(quantization_config=SETTINGS))
    return Pair(quantised, copy_checkpoint(source, folder / "dequantised", plain))
