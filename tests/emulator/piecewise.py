"""What every platform must get right in steps that replay in pieces."""

import math

from npu_runtime import SamplingParams
from tests.emulator import scenarios
from tests.support import oracle
from tests.support.checkpoints import random_prompts

# Every step of the crowded batch fits one of these, and nearly all of them get padding.
IN_PIECES = {"compilation_config": {"cudagraph_mode": "PIECEWISE", "cudagraph_capture_sizes": [24, 100]}}


def check_mixed_steps(llm, folder):
    """Decoding rows beside several chunks, with a prefix hit, all in pieces."""
    scenarios.check_crowded_batch(llm, folder, new_tokens=8)
    assert llm.stats.eager_steps == 0
    assert llm.stats.piecewise_steps == llm.stats.replayed_steps > 8


def check_padding_writes_nothing(llm, folder):
    """A prefill of 7 tokens in a graph of more changes 7 entries of each KV cache, and one state."""
    runner = llm._engine.runner
    caches = runner.caches

    def snapshot():
        with runner.platform.activate():
            keys = [cache.keys.cpu().flatten(0, 1).clone() for cache in caches.kv]
            return keys, [state.window.cpu().clone() for state in caches.states]

    def count_changed_rows(before, after):
        return {
            int((old.nan_to_num(math.pi) != new.nan_to_num(math.pi)).flatten(1).any(1).sum())
            for old, new in zip(before, after, strict=True)
        }

    (prompt,) = random_prompts(7)
    old_keys, old_states = snapshot()
    (completion,) = llm.generate([prompt], SamplingParams(temperature=0, max_tokens=1, logprobs=5))
    new_keys, new_states = snapshot()
    assert (llm.stats.piecewise_steps, llm.stats.eager_steps) == (1, 0)
    assert runner.piecewise_graphs[0].size > 7
    assert count_changed_rows(old_keys, new_keys) == {7}
    assert count_changed_rows(old_states, new_states) == {1}
    dtype = scenarios.dtype_of(llm)
    oracle.check_greedy_completion(folder, dtype, oracle.TOLERANCES[dtype], prompt, completion)
