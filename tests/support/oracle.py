"""Logits from transformers, and the tolerances within which ours must agree."""

import json
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, DeepseekV3Config

from npu_runtime.sampling.randomness import stream_key, uniforms

# The largest error in a logit, as a share of the largest logit. docs/architecture.md states them too.
TOLERANCES = {"float32": 1e-4, "float16": 2e-2, "bfloat16": 1e-1}
# Without `allow_bf16_products` the cpu platform computes in float32, and rounds only its KV cache.
CPU_16_BIT_TOLERANCE = 5e-3
_ALWAYS_FLOAT32 = ("A_log", "dt_bias")


class MismatchError(AssertionError):
    pass


def tolerance(platform, dtype):
    return CPU_16_BIT_TOLERANCE if platform == "cpu" and dtype != "float32" else TOLERANCES[dtype]


def _in_place_of_own_code(folder):
    """Kimi's checkpoints name code of their own, which is a copy of DeepSeek's."""
    keys = json.loads((Path(folder) / "config.json").read_text())
    if not keys["model_type"].startswith("kimi"):
        return {}
    text = keys.get("text_config", keys)
    config = DeepseekV3Config(**{key: text[key] for key in text.keys() - {"model_type", "auto_map"}})
    return {"config": config, "key_mapping": {r"^language_model\.": ""}}


def load_model(folder, **options):
    """The text model of a checkpoint, in float32."""
    options |= {"dtype": torch.float32, "experts_implementation": "eager", **_in_place_of_own_code(folder)}
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not report["missing_keys"]
    return model


@lru_cache(maxsize=2)
def _model(folder, dtype):
    model = load_model(folder)
    for name, parameter in model.named_parameters():
        if not name.endswith(_ALWAYS_FLOAT32):
            parameter.data = parameter.data.to(getattr(torch, dtype)).float()
    return model


forget_models = _model.cache_clear


@torch.no_grad()
def logits(folder, dtype, token_ids):
    """float32 arithmetic on the weights as `dtype` holds them."""
    return _model(folder, dtype)(torch.tensor([token_ids])).logits[0]


@contextmanager
def routed_as(folder, dtype, share, chosen_by_layer):
    """Makes Granite's routers take these [tokens, top_k] experts. Each must be among the best, or tie.

    Rounding can tip a choice between two experts, and the logits would then differ by far more than it.
    """

    def follow(chosen, router, inputs, outputs):
        scores = outputs[0]
        own_scores = scores.gather(1, chosen)
        shortfall = scores.topk(chosen.shape[1]).values[:, -1] - own_scores.min(1).values
        if not shortfall.max() <= 2 * share * scores.abs().max():
            raise MismatchError(f"an expert was chosen whose score is {shortfall.max():.3g} too low")
        return scores, own_scores.softmax(-1), chosen

    with ExitStack() as hooks:
        for layer, chosen in zip(_model(folder, dtype).model.layers, chosen_by_layer, strict=True):
            hooks.enter_context(layer.block_sparse_moe.router.register_forward_hook(partial(follow, chosen)))
        yield


def check_greedy_completion(folder, dtype, share, prompt, completion):
    """Teacher-forced: the reported logprobs agree, and each token is the best one or ties with it."""
    expected = logits(folder, dtype, prompt + completion.token_ids[:-1])[len(prompt) - 1 :]
    # A logprob is the difference of two logits.
    allowed = 2 * share * expected.abs().max()
    steps = zip(expected.log_softmax(-1), completion.token_ids, completion.logprobs, strict=True)
    for logprobs, token_id, reported in steps:
        ours = torch.tensor([entry.logprob for entry in reported.values()])
        error = torch.maximum(
            (ours - logprobs[list(reported)]).abs().max(), logprobs.max() - logprobs[token_id]
        )
        if not error <= allowed:
            raise MismatchError(f"token {token_id} is off by {error:.3g}, and {allowed:.3g} is allowed")


def check_seeded_completion(folder, dtype, share, prompt, completion, seed):
    """Teacher-forced: each token is the one that the seed's random number picks, or borders on it."""
    expected = logits(folder, dtype, prompt + completion.token_ids[:-1])[len(prompt) - 1 :]
    count, factor = len(expected), (2 * share * expected.abs().max()).exp()
    draws = uniforms(np.full(count, stream_key(seed)), np.arange(count, dtype=np.int32)).tolist()
    for chances, token_id, draw in zip(expected.softmax(-1), completion.token_ids, draws, strict=True):
        if chances[:token_id].sum() / factor > draw or chances[token_id + 1 :].sum() / factor > 1 - draw:
            raise MismatchError(f"the random number {draw:.3f} does not pick token {token_id}")
