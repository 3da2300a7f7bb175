"""Every number that a kernel reads from memory and uses as an index, at its limits and beyond."""

from dataclasses import replace

import pytest
import torch

from npu_runtime.platforms.cpu.library import KernelError
from npu_runtime.platforms.operands import (
    CacheShape,
    Decay,
    DeltaHeads,
    Experts,
    LatentProjections,
    StateShape,
)
from npu_runtime.step import REJECTED_NO_TOKEN
from tests.support.steps import attention_step, ints, sampling_batch

LEAST, MOST = -(2**31), 2**31 - 1
CACHE = CacheShape(blocks=3, block_size=16, kv_heads=1, head_size=4)
ZEROS = torch.zeros


def step_with(**tensors):
    """Two sequences, of two queries and one."""
    step = attention_step([2, 1], [2, 20], [[0, 0], [1, 2]], CACHE.block_size)
    if "row_slots" in tensors:
        step = replace(step, depth=1)
    return replace(step, **{name: ints(values) for name, values in tensors.items()})


def attend(ops, **tensors):
    ops.paged_attention(*ZEROS(3, 3, 1, 4), ops.allocate_kv(CACHE), step_with(**tensors), 1)


def attend_to_latents(ops, **tensors):
    up = LatentProjections(*(ops.pack_heads(ZEROS(1, 4, 4), 1) for _ in range(2)))
    cache = ops.allocate_kv(replace(CACHE, rope_size=4))
    ops.latent_attention(*ZEROS(2, 3, 1, 4), up, cache, step_with(**tensors), 1)


def cache_with_index_keys(ops):
    return replace(ops.allocate_kv(replace(CACHE, rope_size=4)), index_keys=ops.allocate_index_keys(CACHE))


def choose(ops, **tensors):
    ops.choose_positions(ZEROS(3, 1, 4), ZEROS(3, 1), cache_with_index_keys(ops), step_with(**tensors), 1)


def attend_to_chosen(ops, position=-1, **tensors):
    up = LatentProjections(*(ops.pack_heads(ZEROS(1, 4, 4), 1) for _ in range(2)))
    chosen = ints([[0, -1], [0, -1], [0, position]])
    ops.sparse_attention(*ZEROS(2, 3, 1, 4), up, chosen, cache_with_index_keys(ops), step_with(**tensors), 1)


def convolve(ops, **tensors):
    ops.causal_conv1d(ZEROS(3, 6), ZEROS(4, 6), ops.allocate_rows(5, 3, 6), step_with(**tensors))


def recur(ops, **tensors):
    heads, matrices = DeltaHeads(*ZEROS(3, 3, 1, 4), *ZEROS(2, 3, 1)), StateShape(5, 4, 6, 1, 4, 4)
    ops.gated_delta_rule(heads, Decay(*ZEROS(2, 1)), ops.allocate_matrices(matrices), step_with(**tensors))


def sample(ops, **settings):
    """Two seats with room for three tokens and two biases, in a vocabulary of five."""
    defaults = {"history": [0, 0], "biases": {0: 1}, "presence": 1}
    ops.sample(ZEROS(2, 5), sampling_batch(2, 5, **defaults | settings))


def report(ops, token=0, count=0, max_logprobs=3):
    batch = sampling_batch(2, 5, num_logprobs=[0, count], max_logprobs=max_logprobs)
    ops.report(ZEROS(2, 5), ints([0, token]), batch)


def embed(ops, token):
    ops.embed(ints([0, token]), ops.pack_embedding(ZEROS(77, 4)))


def write_kv(ops, slot):
    ops.write_kv(*ZEROS(2, 2, 1, 4), ops.allocate_kv(CACHE), ints([0, slot]))


def write_index_keys(ops, slot):
    ops.write_index_keys(ZEROS(2, 1, 4), cache_with_index_keys(ops), ints([0, slot]))


def of_attention(run):
    return {
        "block": (range(3), lambda ops, at: run(ops, block_table=[[0, 0], [1, at]])),
        "context length": (range(2, 33), lambda ops, at: run(ops, context_lens=[at, 20])),
        **of_query_ends(run),
    }


def of_recurrence(run):
    return {
        "state slot": (range(5), lambda ops, at: run(ops, state_slots=[0, at])),
        "draft's slot": (range(5), lambda ops, at: run(ops, row_slots=[0, at, 1])),
        **of_query_ends(run),
    }


def of_query_ends(run):
    return {
        "first query end": (range(1, 3), lambda ops, at: run(ops, query_ends=[at, 3])),
        "last query end": (range(3, 4), lambda ops, at: run(ops, query_ends=[1, at])),
    }


# The valid values of each index, and a call with one of them.
KERNELS = {
    "embed": {"token": (range(77), embed)},
    "select_rows": {"row": (range(9), lambda ops, at: ops.select_rows(ZEROS(9, 4), ints([0, at])))},
    "rotary": {
        "position": (range(9), lambda ops, at: ops.rotary(*ZEROS(2, 2, 1, 4), ints([0, at]), ZEROS(9, 4)))
    },
    "write_kv": {"slot": (range(48), write_kv)},
    "paged_attention": of_attention(attend),
    "latent_attention": of_attention(attend_to_latents),
    "write_index_keys": {"slot": (range(48), write_index_keys)},
    "choose_positions": of_attention(choose),
    "sparse_attention": {"position": (range(-1, 20), attend_to_chosen), **of_attention(attend_to_chosen)},
    "causal_conv1d": of_recurrence(convolve),
    "gated_delta_rule": of_recurrence(recur),
    "tally": {"expert": (range(9), lambda ops, at: ops.tally(ZEROS(9), ints([0, at])))},
    "write_rows": {
        "row": (range(9), lambda ops, at: ops.write_rows(ZEROS(9, 4), ints([0, at]), ZEROS(2, 4)))
    },
    "fill_in": {"row": (range(-2, MOST), lambda ops, at: ops.fill_in(ints([0, at]), ints([1, 2])))},
    "sample": {
        "seat": (range(2), lambda ops, at: sample(ops, seats=[0, at])),
        "mask": (range(2), lambda ops, at: sample(ops, ban_rows=[0, at])),
        "length": (range(3), lambda ops, at: sample(ops, lengths=[0, at])),
        "prompt length": (range(3), lambda ops, at: sample(ops, prompt_lens=[0, at])),
        "history": (range(5), lambda ops, at: sample(ops, history=[0, at])),
        "biased token": (range(5), lambda ops, at: sample(ops, biases={at: 1})),
        "count of biases": (range(3), lambda ops, at: sample(ops, num_biases=[0, at])),
    },
    "report": {
        "token": (range(REJECTED_NO_TOKEN, 5), lambda ops, at: report(ops, token=at)),
        "count within its columns": (range(-1, 4), lambda ops, at: report(ops, count=at)),
        "count within the vocabulary": (range(-1, 6), lambda ops, at: report(ops, count=at, max_logprobs=9)),
    },
}


@pytest.mark.parametrize(("kernel", "index"), [(name, index) for name in KERNELS for index in KERNELS[name]])
def test_an_index_is_taken_within_its_range_and_refused_outside(ops, kernel, index):
    valid, call = KERNELS[kernel][index]
    for value in (valid[0], valid[-1]):
        call(ops, value)
    for value in (valid.start - 1, valid.stop, LEAST, MOST):
        with pytest.raises(KernelError, match=r"outside|out of range|not match|not fit"):
            call(ops, value)


@pytest.mark.parametrize("expert", [LEAST, -1, 1, 4, MOST])
def test_an_expert_that_is_not_held_adds_nothing(ops, expert):
    stacks = (ops.pack_experts(torch.randn(2, *shape), 2) for shape in ((6, 5), (5, 3)))
    experts, x = Experts(*stacks, range(2, 4), 4), torch.randn(1, 5)
    alone = ops.experts(x, torch.ones(1, 1), ints([[3]]), experts)
    assert torch.equal(ops.experts(x, torch.ones(1, 2), ints([[expert, 3]]), experts), alone)


@pytest.mark.parametrize("block", [LEAST, MOST])
def test_blocks_past_a_context_are_not_followed(ops, block):
    query, cache = torch.randn(3, 1, 4), ops.allocate_kv(CACHE)
    ops.write_kv(*torch.randn(2, 48, 1, 4), cache, torch.arange(48).int())
    steps = step_with(), step_with(block_table=[[0, block], [1, 2]])
    assert torch.equal(*(ops.paged_attention(query, query, query, cache, step, 1) for step in steps))


@pytest.mark.parametrize("top_k", [LEAST, 0, 6, MOST])
def test_a_top_k_outside_the_vocabulary_is_off(ops, top_k):
    batch = sampling_batch(1, 5, top_k=top_k, uniform=1 - 2**-24)
    assert ops.sample(-torch.arange(5.0)[None], batch).item() == 4
