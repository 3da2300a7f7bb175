"""The check of an engine with an int8 KV cache against transformers, whose cache is not rounded."""

import json
import shutil

import torch
from transformers import AutoModelForCausalLM, DynamicCache

from tests.support import checkpoints, oracle
from tests.support.sliding import greedy

# As a share of the largest logit. docs/quantization.md states it too.
TOLERANCE = 5e-2


def check_answers(llm, folder, prompts, new_tokens=6, dtype="float32"):
    completions = llm.generate(prompts, greedy(new_tokens))
    share = max(TOLERANCE, oracle.TOLERANCES[dtype])
    for prompt, completion in zip(prompts, completions, strict=True):
        assert len(completion.token_ids) == new_tokens
        oracle.check_greedy_completion(folder, dtype, share, prompt, completion)
    return completions


def calibrate(source, folder, layers=None):
    """A float checkpoint with ModelSlim's C8 tensors for these layers, calibrated on transformers' cache.

    The first KV head's values become eight times as small, so that another head's scales would not fit.
    """
    shutil.copytree(source, folder)

    def shrink_first_head(tensors):
        for name, tensor in tensors.items():
            if ".v_proj." in name:
                tensor[: len(tensor) // 2] /= 8

    checkpoints.edit_tensors(folder, shrink_first_head)
    cache = DynamicCache()
    with torch.no_grad():
        AutoModelForCausalLM.from_pretrained(folder)(
            torch.tensor(checkpoints.random_prompts(600)), past_key_values=cache
        )
    added = {}
    for index in layers or range(len(cache.layers)):
        layer = cache.layers[index]
        for projection, states in (("k_proj", layer.keys), ("v_proj", layer.values)):
            low, high = states[0].transpose(0, 1).flatten(1).aminmax(dim=0)
            # With room for other prompts, and more of it above, so that the offsets matter.
            scale = 1.8 * (high - low) / 255
            module = f"model.layers.{index}.self_attn.{projection}"
            added[f"{module}.kv_cache_scale"] = scale
            added[f"{module}.kv_cache_offset"] = (-100 - low / scale).round().int()
    checkpoints.edit_tensors(folder, lambda tensors: tensors.update(added))
    description = {"model_quant_type": "FLOAT", "kv_cache_type": "C8", **dict.fromkeys(added, "C8")}
    (folder / "quant_model_description.json").write_text(json.dumps(description))
    return folder
