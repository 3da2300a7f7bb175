"""LoRA adapters that PEFT saves, and PEFT as their oracle."""

import re
import warnings
from contextlib import contextmanager, nullcontext

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from npu_runtime import SamplingParams
from tests.support import oracle
from tests.support.checkpoints import random_prompts

# All that can be adapted. `kv_b_proj` cannot, since latent attention absorbs it.
PROJECTIONS = (
    r".*\.(self_attn|linear_attn|mlp|shared_experts?)\."
    r"([qkvo]_proj|q_[ab]_proj|kv_a_proj_with_mqa|in_proj_\w+|(out|gate|up|down)_proj)"
)
KINDS = {
    "whole": {},
    "patterns": {
        "use_rslora": True,
        "lora_alpha": 5,
        "rank_pattern": {"o_proj": 3, r"layers\.1\..*": 13, "v_proj": 1},
        "alpha_pattern": {"down_proj": 9, r"^model\.layers\.0\.self_attn\.q_proj": 2},
    },
    "subset": {"r": 4, "target_modules": ["v_proj", "o_proj"], "layers_to_transform": [1]},
}


def write(source, folder, seed=0, model=None, **keys):
    """Both of its matrices are random, so that it changes the logits by far more than any tolerance."""
    torch.manual_seed(seed)
    model = model or oracle.load_model(source)
    # Given a pattern, PEFT would adapt the routed experts too, since they have the same short names.
    targets = [name for name, _ in model.named_modules() if re.fullmatch(PROJECTIONS, name)]
    usual = {"r": 8, "lora_alpha": 16, "target_modules": targets, "init_lora_weights": False}
    with warnings.catch_warnings():
        # PEFT warns of patterns that match no module of this architecture.
        warnings.simplefilter("ignore")
        config = LoraConfig(task_type="CAUSAL_LM", **usual | keys)
        get_peft_model(model, config).save_pretrained(folder)
    return folder


def write_kinds(source, folder, kinds=KINDS):
    """Returns the value of `lora_modules`."""
    return {name: write(source, folder / name, seed, **KINDS[name]) for seed, name in enumerate(kinds)}


def edit_tensors(folder, edit):
    path = folder / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    save_file(tensors, path)


def greedy(name=None, **keys):
    usual = {"temperature": 0, "max_tokens": 6, "logprobs": 5, "ignore_eos": True}
    return SamplingParams(lora_name=name, **usual | keys)


@contextmanager
def applied(source, dtype, adapter):
    """Inside this context, the oracle is PEFT with this adapter."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        config = LoraConfig.from_pretrained(adapter)
        # PEFT also wraps routed experts that share a short name with a target. They must start from zero.
        config.init_lora_weights = True
        model = oracle._model(source, dtype)
        wrapped = PeftModel.from_pretrained(model, adapter, config=config, torch_device="cpu")
    try:
        yield
    finally:
        wrapped.unload()


def check_completion(source, dtype, share, adapter, prompt, completion):
    with applied(source, dtype, adapter) if adapter else nullcontext():
        oracle.check_greedy_completion(source, dtype, share, prompt, completion)


def check_mixed_batch(llm, source, folders, dtype, share, lengths=(70, 9, 1, 21)):
    """Each adapter and the plain model in one call, with a chunked prefill and requests that leave early."""
    names = [*folders, None]
    prompts = random_prompts(*lengths)[: len(names)]
    completions = llm.generate(prompts, [greedy(name, max_tokens=8 - at) for at, name in enumerate(names)])
    for name, prompt, completion in zip(names, prompts, completions, strict=True):
        check_completion(source, dtype, share, folders.get(name), prompt, completion)
    with pytest.raises(oracle.MismatchError):
        check_completion(source, dtype, share, None, prompts[0], completions[0])
    return completions
