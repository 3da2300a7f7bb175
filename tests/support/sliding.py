"""Small checkpoints with sliding-window layers, and their check against transformers."""

from npu_runtime import SamplingParams
from tests.support import checkpoints, oracle

# No block size divides it.
WINDOW = 21
_SLIDING, _FULL = "sliding_attention", "full_attention"
_ON = {"use_sliding_window": True, "sliding_window": WINDOW}
MODELS = {
    "all-sliding": ("qwen2", {"max_window_layers": 0}),
    "full-first": ("qwen2", {"max_window_layers": 1}),
    "sliding-first": ("qwen3", {"num_hidden_layers": 3, "layer_types": [_SLIDING, _FULL, _SLIDING]}),
    # Its full layers have two block tables.
    "mostly-full": ("qwen3", {"num_hidden_layers": 3, "max_window_layers": 2}),
    # Qwen3-MoE slides in every layer, whatever this key says.
    "moe": ("qwen3-moe", {"max_window_layers": 1}),
}


def write(folder, name, **overrides):
    variant, keys = MODELS[name]
    return checkpoints.write(folder, variant, **_ON | keys | overrides)


def greedy(new_tokens):
    return SamplingParams(temperature=0, max_tokens=new_tokens, logprobs=5, ignore_eos=True)


def check_answers(llm, folder, prompts, new_tokens, dtype="float32"):
    completions = llm.generate(prompts, greedy(new_tokens))
    for prompt, completion in zip(prompts, completions, strict=True):
        assert len(completion.token_ids) == new_tokens
        oracle.check_greedy_completion(folder, dtype, oracle.TOLERANCES[dtype], prompt, completion)
    return completions
