"""What the checks at load leave out: long contexts, many rows, wide vocabularies and NaN."""

from dataclasses import replace
from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch

from npu_runtime.platforms.operands import CacheShape, Experts, Routing
from npu_runtime.platforms.pytorch.operators import TorchOperators
from npu_runtime.platforms.quantisers import quantise_int4, quantise_int8
from npu_runtime.runner.operator_checks import TOLERANCES, largest_error
from npu_runtime.step import SamplingOptions
from tests.cuda.test_operators import ODD

HALF = replace(ODD, dtype=torch.float16)
REFERENCE = TorchOperators(torch.device("cpu"), torch.float32)
BLOCK_SIZE = 16


def randoms(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).half().float()


def integers(ops, values):
    return ops.place_integers(torch.as_tensor(values, dtype=torch.int32))


def attend(ops, query_lens, context_lens, window):
    """Every slot that no query of its sequence may see holds NaN."""
    width = -(-max(context_lens) // BLOCK_SIZE)
    blocks = len(context_lens) * width
    table = torch.randperm(blocks, generator=torch.Generator().manual_seed(0)).view(-1, width)
    cache = ops.allocate_kv(CacheShape(blocks, BLOCK_SIZE, ODD.kv_heads, ODD.head_size))
    cache.keys.fill_(torch.nan)
    cache.values.fill_(torch.nan)
    for row, (queries, length) in enumerate(zip(query_lens, context_lens, strict=True)):
        positions = torch.arange(max(length - queries - window + 1, 0) if window else 0, length)
        slots = table[row, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
        key, value = ops.place(randoms(2, len(slots), ODD.kv_heads, ODD.head_size, seed=row))
        TorchOperators.write_kv(ops, key, value, cache, integers(ops, slots))
    query_ends = tuple(accumulate(query_lens))
    step = SimpleNamespace(
        query_ends=integers(ops, query_ends),
        host_query_ends=query_ends,
        context_lens=integers(ops, context_lens),
        host_context_lens=context_lens,
        block_table=integers(ops, table),
        window=window,
        verified_tokens=0,
    )
    query = ops.place(randoms(query_ends[-1], ODD.heads, ODD.head_size, seed=9))
    sinks = ops.place(randoms(ODD.heads))
    return ops.paged_attention(query, None, None, cache, step, 0.4, sinks).cpu()


@pytest.mark.parametrize("window", [0, 300])
@pytest.mark.parametrize(
    ("query_lens", "context_lens"),
    [((1,), (1500,)), ((4, 4), (4, 1027)), ((1, 1, 45), (129, 700, 2100)), ((150, 2, 17), (150, 513, 400))],
)
def test_attention_over_split_contexts_reads_only_what_it_may_see(start, query_lens, context_lens, window):
    ours, expected = (attend(ops, query_lens, context_lens, window) for ops in (start(HALF).ops, REFERENCE))
    assert largest_error(ours, expected) <= TOLERANCES[HALF.dtype]


@pytest.mark.parametrize("rows", [17, 65, 600])
@pytest.mark.parametrize("quantise", [quantise_int8, quantise_int4])
def test_quantised_weights_with_many_rows(start, quantise, rows):
    matrix = quantise(randoms(150, 256) / 16)
    x = randoms(rows, 256, seed=1)
    ours, expected = (
        ops.pack_linear(matrix, None)(ops.place(x)).cpu() for ops in (start(HALF).ops, REFERENCE)
    )
    assert largest_error([ours], [expected]) <= TOLERANCES[HALF.dtype]


def run_experts(ops, x, ids, held):
    width = x.shape[1]
    gate_up = ops.pack_experts(iter(randoms(len(held), 48, width) / 8), len(held))
    down = ops.pack_experts(iter(randoms(len(held), width, 24) / 8), len(held))
    weights = ops.place_exact(randoms(*ids.shape).abs())
    return ops.experts(ops.place(x), weights, integers(ops, ids), Experts(gate_up, down, held, 16)).cpu()


@pytest.mark.parametrize("tokens", [2, 5, 600])
def test_an_expert_that_every_token_chooses_beside_one_on_another_rank(start, tokens):
    ids = torch.stack([torch.full((tokens,), 9), torch.arange(tokens) % 5 + 2], dim=1)
    x = randoms(tokens, 40)
    ours, expected = (run_experts(ops, x, ids, range(3, 15)) for ops in (start(HALF).ops, REFERENCE))
    assert largest_error([ours], [expected]) <= TOLERANCES[HALF.dtype]


@pytest.mark.parametrize("routing", [Routing(12, 3), Routing(12, 3, sigmoid=True, groups=3, top_groups=2)])
def test_a_token_of_nan_gets_distinct_experts_and_spoils_no_other(start, routing):
    ops = start(HALF).ops
    logits = randoms(3, 12)
    logits[1] = torch.nan
    weights, ids = (each.cpu() for each in ops.route(ops.place(logits), routing, None))
    assert len(set(ids[1].tolist()) & set(range(12))) == 3
    assert weights.isnan().any(1).tolist() == [False, True, False]
    x = randoms(3, 40)
    x[1] = torch.nan
    assert run_experts(ops, x, ids, range(12)).isnan().any(1).tolist() == [False, True, False]


def test_top_k_and_top_p_keep_the_same_tokens_in_a_wide_vocabulary(start):
    top_k = [1, 50, 40_000, 40_000, 3000, 40_000, 20, 5]
    top_p = [1, 1, 0.9, 1e-6, 0.5, 1, 0.999, 0.5]
    # Rounding makes ties, and a ban leaves one row fewer tokens than its top-k.
    logits = (3 * randoms(len(top_k), 40_000)).bfloat16().float()
    logits[6, 7:] = -torch.inf
    logits[7] = torch.nan

    def kept(ops):
        options = SamplingOptions(top_k=True, top_p=True)
        batch = SimpleNamespace(
            top_k=integers(ops, top_k), top_p=ops.place_exact(torch.tensor(top_p)), options=options
        )
        return ops.top_k_top_p(ops.place_exact(logits), batch).cpu() > -torch.inf

    assert torch.equal(kept(start(ODD).ops), kept(REFERENCE))


def test_a_draw_takes_the_token_at_which_the_running_probability_passes_the_number(start):
    ops = start(ODD).ops
    uniform = torch.tensor([0, 0.2, 0.5, 0.77, 0.999, 1 - 2**-24])
    logits = 2 * randoms(len(uniform), 9000)
    logits[:, :2100] = logits[:, 8000:] = -torch.inf
    logits -= logits.amax(1, keepdim=True)
    tokens = ops.draw(ops.place_exact(logits), ops.place_exact(uniform)).cpu()[:, None]
    probabilities = logits.double().softmax(1)
    own = probabilities.gather(1, tokens)[:, 0]
    running = probabilities.cumsum(1).gather(1, tokens)[:, 0]
    assert (own > 0).all()
    assert ((running - own - 1e-6 <= uniform) & (uniform <= running + 1e-6)).all()


def test_an_int8_cache_keeps_a_nan(start):
    ops = start(HALF).ops
    cache = ops.allocate_kv(CacheShape(1, BLOCK_SIZE, 2, 40, int8=True))
    key, value = ops.place(randoms(2, 1, 2, 40))
    key[0, 1, 7] = torch.nan
    ops.write_kv(key, value, cache, integers(ops, [0]))
    keys, _ = ops.read_kv(cache, integers(ops, [[0]]))
    assert keys[0, 0].isnan().any(1).tolist() == [False, True]
