"""What no platform may do: pass one request's NaN to another, or need the square of the context."""

import math
import shutil

from npu_runtime import SamplingParams
from npu_runtime.cache_spec import Sharing
from npu_runtime.platforms.capture_rules import OperatorInterceptor
from tests.emulator.memory import tensors_in
from tests.emulator.scenarios import FIXED_DEPTH
from tests.support import heads
from tests.support.checkpoints import EOS, edit_tensors, random_prompts

LONG_CONTEXT = 1 << 18
# Little arithmetic, since every row of a profile run or a capture may read the whole context.
NARROW = {
    "max_num_seqs": 2,
    "max_num_batched_tokens": 8,
    "compilation_config": {"cudagraph_capture_sizes": [1]},
}
# Its embedding is NaN. No healthy request samples it, since `min_tokens` bans it.
POISON = EOS
HEALTHY = SamplingParams(temperature=0, max_tokens=5, min_tokens=5)


def with_proposer(source, folder, method):
    """Copies the checkpoint, and returns the keys that turn this kind of speculation on."""
    if method in ("mtp", "eagle"):
        return {"speculative_config": heads.add_head(source, folder, method)[1] | FIXED_DEPTH}
    shutil.copytree(source, folder)
    return {"speculative_config": {"method": method} | FIXED_DEPTH} if method else {}


def load_poisoned(load, source, folder, method=None, **keys):
    def poison(tensors):
        for name, tensor in tensors.items():
            if name.endswith("embed_tokens.weight"):
                tensor[POISON] = math.nan

    keys |= with_proposer(source, folder, method)
    edit_tensors(folder, poison)
    return load(folder, **keys)


def check_no_nan_is_cached(llm):
    """By the model or a draft head. Emulated kernels stop at a context's end, which a vendor's may not."""
    caches = llm._engine.runner.caches
    # Where recurrent state lies over the blocks, its bytes are no keys or values.
    blocks = llm._engine._schedulers[0].cache._blocks
    used = [block for block, page in blocks._page_of.items() if page.pool is blocks]
    for cache in [*caches.kv, *caches.head.layers] if caches.head else caches.kv:
        for tensor in (cache.keys, cache.values):
            is_overlaid = caches.layout.sharing is Sharing.OVERLAID
            assert not (tensor.cpu()[[0, *used]] if is_overlaid else tensor).isnan().any()
        assert cache.index_keys is None or not cache.index_keys.isnan().any()


def check_failures_stay_alone(llm):
    """For an untied model. Requests fail in a whole prompt, in a chunk of one, and while decoding."""
    engine = llm._engine
    block_size, budget = engine.runner.limits.block_size, engine.runner.limits.max_num_batched_tokens
    short, shared = random_prompts(5, 2 * block_size + 1)
    (expected,) = llm.generate([short], HEALTHY)
    forced = SamplingParams(temperature=0, logit_bias={POISON: 100}, ignore_eos=True)
    for prompt, params in [
        ([*short, POISON, *short], HEALTHY),
        # Attention carries a NaN back to the earlier tokens of its chunk, and so into full blocks.
        ([*shared[:-1], POISON, *[7] * budget], HEALTHY),
        (short, forced),
    ]:
        (failing,), (neighbour,) = engine.intake.accept(prompt, params), engine.intake.accept(short, HEALTHY)
        engine.add(failing)
        engine.add(neighbour)
        while engine.has_work:
            engine.step()
        assert "not finite" in str(failing.error)
        assert neighbour.take_output().token_ids == expected.token_ids
        check_no_nan_is_cached(llm)
        # These get its seat, its state and its blocks.
        assert [each.token_ids for each in llm.generate([short] * 2, HEALTHY)] == [expected.token_ids] * 2
    assert len(llm.generate([shared], HEALTHY)[0].token_ids) == 5


def check_long_context(load, source, folder, method=None, **keys):
    """Starts with the profile run and graphs, and answers. Returns the largest tensor's bytes."""
    keys |= with_proposer(source, folder, method)
    largest = 0

    def measure(operator, args, kwargs):
        nonlocal largest
        output = operator(*args, **kwargs)
        largest = max([largest, *(tensor.untyped_storage().nbytes() for tensor in tensors_in(output))])
        return output

    with OperatorInterceptor(measure):
        llm = load(folder, max_model_len=LONG_CONTEXT, **keys)
    assert len(llm.generate(random_prompts(5), HEALTHY)[0].token_ids) == 5
    assert llm.stats.replayed_steps > 0
    return largest
