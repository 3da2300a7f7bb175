"""Routers for random checkpoints.

In a random model, a tie between two experts that rounding tips changes the output entirely. So for tests in
16 bits, the routers read a code that the embedding puts into features which no layer writes to. Choices
still differ by token and by layer, but never by a narrow margin.
"""

import torch

from tests.support import indexers

_ROUTERS = ("mlp.gate.weight", "router.weight")
_WRITERS = ("o_proj.weight", "out_proj.weight", "down_proj.weight", "down_proj")


def make_random(model):
    for name, tensor in model.state_dict().items():
        if name.endswith(_ROUTERS):
            tensor.normal_(0, 0.15)
        if name.endswith("e_score_correction_bias"):
            tensor.uniform_(0, 0.2)


def make_decisive(model, skewed=False):
    make_random(model)
    tensors = {name: tensor for name, tensor in model.state_dict().items() if "visual" not in name}
    routers = [tensor for name, tensor in tensors.items() if name.endswith(_ROUTERS)]
    if not routers:
        return
    count, codes = len(routers[0]), model.get_input_embeddings().weight.data
    levels = torch.linspace(1, -1, count)
    # With two levels, it is the bias that orders a sigmoid router's experts, whatever the norm's scale.
    if sigmoid := any(name.endswith("e_score_correction_bias") for name in tensors):
        levels = levels.sign()
    for code in codes:
        code[:count] = levels if skewed else levels[torch.randperm(count)]
    for router in routers:
        order = torch.arange(count) if skewed else torch.randperm(count)
        router.zero_()[torch.arange(count), order] = 8 if sigmoid else 4
    unwritten = count
    if hasattr(model.config, "index_topk"):
        indexers.make_decisive(model, spare_feature=count)
        unwritten += 1
    for name, tensor in tensors.items():
        if name.endswith(_WRITERS):
            # gpt-oss holds its experts as [inputs, outputs].
            is_transposed = model.config.model_type == "gpt_oss" and tensor.dim() == 3
            (tensor.mT if is_transposed else tensor)[..., :unwritten, :] = 0
        if name.endswith(("o_proj.bias", "down_proj_bias")):
            tensor[..., :unwritten] = 0
        if name.endswith("post_attention_layernorm.weight"):
            tensor[:count] = 1


def make_skewed(model):
    """Every token of a softmax router takes the first experts."""
    make_decisive(model, skewed=True)
