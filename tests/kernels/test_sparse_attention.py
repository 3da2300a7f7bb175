"""The indexer and attention over its positions, against plain formulas."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from npu_runtime.platforms.cpu.attention import ATTENTION_OPERATORS
from npu_runtime.platforms.cpu.graph import NativeGraph
from npu_runtime.platforms.cpu.library import KernelError, Kernels, best_instruction_set
from npu_runtime.platforms.cpu.operators import CpuOperators
from npu_runtime.platforms.fallback import with_fallbacks
from npu_runtime.platforms.operands import NO_POSITION, CacheShape, LatentProjections
from npu_runtime.platforms.pytorch import sparse_attention
from tests.kernels.test_attention import CACHE_DTYPES, operators_for, poisoned_cache
from tests.support.steps import attention_step, ints

CONTEXTS = [1, 21, 303, 600]
QUERY_LENS = [1, 7, 6, 2]
EVERY_ROW = range(len(CONTEXTS))
OTHER_BATCHES = [([0, 1, 2, 3], [1, 1, 1, 1]), ([2, 1], [4, 2])]
FLOAT_DTYPES = CACHE_DTYPES[:3]


def exact_randn(*shape):
    """Exact in both 16-bit types."""
    return torch.randn(shape).half().bfloat16().float()


class Sequences:
    """Contexts in shuffled blocks. The rest of the cache holds NaN."""

    def __init__(self, block_size, contexts):
        self.block_size = block_size
        self.contexts = contexts
        width = -(-max(contexts) // block_size)
        self.blocks = len(contexts) * width
        self.table = torch.randperm(self.blocks).view(-1, width).tolist()

    def step(self, rows, counts):
        contexts = [self.contexts[row] for row in rows]
        return attention_step(counts, contexts, [self.table[row] for row in rows], self.block_size)

    @property
    def slots(self):
        return self.step(range(len(self.contexts)), self.contexts).slots


def last_tokens(sequences, rows, counts):
    return torch.cat([sequences[row][-count:] for row, count in zip(rows, counts, strict=True)])


class Indexer(Sequences):
    def __init__(self, heads, size, block_size=16, contexts=CONTEXTS, queries=7):
        super().__init__(block_size, contexts)
        self.keys = [exact_randn(context, 1, size) for context in contexts]
        self.queries = [exact_randn(queries, heads, size) for _ in contexts]
        self.weights = [torch.randn(queries, heads) for _ in contexts]

    def cache(self, ops):
        keys = torch.cat(self.keys)
        shape = CacheShape(self.blocks, self.block_size, 1, keys.shape[2])
        index_keys = ops.allocate_index_keys(shape)
        index_keys.view(torch.int8).fill_(-1)
        cache = replace(ops.allocate_kv(replace(shape, head_size=2, rope_size=2)), index_keys=index_keys)
        ops.write_index_keys(keys, cache, self.slots)
        return cache

    def choose(self, ops, rows, query_lens, count):
        inputs = (last_tokens(each, rows, query_lens) for each in (self.queries, self.weights))
        # Views with gaps between their rows, as a fused projection gives them.
        query, weights = (x.repeat_interleave(2, dim=0)[::2] for x in inputs)
        chosen = ops.choose_positions(query, weights, self.cache(ops), self.step(rows, query_lens), count)
        return chosen.split(query_lens)

    def scores(self, row, age):
        """Of the query that comes `age` tokens before its sequence's last, for the keys up to its own."""
        keys = self.keys[row][: self.contexts[row] - age, 0].double()
        return self.weights[row][-1 - age].double() @ (self.queries[row][-1 - age].double() @ keys.T).relu()

    def assert_best(self, row, lists):
        for age, chosen in enumerate(lists.flip(0)):
            scores = self.scores(row, age)
            best = scores.topk(min(len(chosen), len(scores))).values
            positions = chosen[: len(best)]
            assert (chosen[len(best) :] == NO_POSITION).all()
            assert len(positions[positions >= 0].unique()) == len(best)
            assert_close(scores[positions].sort(descending=True).values, best, atol=1e-4, rtol=1e-5)


def assert_batches_change_no_bit(run, outputs):
    for rows, query_lens in OTHER_BATCHES:
        for row, output in zip(rows, run(rows, query_lens), strict=True):
            assert torch.equal(output, outputs[row][-len(output) :])


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize(("heads", "size", "block_size", "count"), [(3, 5, 48, 18), (50, 40, 16, 300)])
def test_the_best_positions_are_chosen_in_any_batch(kernels, dtype, heads, size, block_size, count):
    ops = operators_for(kernels, dtype)
    indexer = Indexer(heads, size, block_size)
    outputs = indexer.choose(ops, EVERY_ROW, QUERY_LENS, count)
    for row, lists in enumerate(outputs):
        indexer.assert_best(row, lists)
    assert_batches_change_no_bit(lambda *batch: indexer.choose(ops, *batch, count), outputs)


@pytest.mark.parametrize("elements", [1 << 26, 1 << 10])
@pytest.mark.parametrize(("query_lens", "count"), [(QUERY_LENS, 18), ([1] * 4, 300), ([1, 7, 7, 7], 700)])
def test_torch_chooses_the_best_positions(monkeypatch, reference, elements, query_lens, count):
    monkeypatch.setattr(sparse_attention, "ATTENTION_ELEMENTS", elements)
    indexer = Indexer(3, 5)
    for row, lists in enumerate(indexer.choose(reference, EVERY_ROW, query_lens, count)):
        indexer.assert_best(row, lists)


@pytest.mark.parametrize("count", [1, 40, 299, 599])
def test_ties_go_to_the_earlier_position(ops, count):
    indexer = Indexer(2, 1)
    indexer.keys[3].round_()
    (lists,) = indexer.choose(ops, [3], [1], count)
    best = indexer.scores(3, 0).sort(descending=True, stable=True).indices[:count]
    assert lists[0].tolist() == sorted(best.tolist())


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_a_nan_key_is_chosen_by_later_queries_and_changes_no_earlier_one(kernels, dtype):
    ops = operators_for(kernels, dtype)
    indexer = Indexer(3, 5)
    (clean,) = indexer.choose(ops, [2], [6], 18)
    indexer.keys[2][300, 0, 1] = torch.nan
    (spoiled,) = indexer.choose(ops, [2], [6], 18)
    assert torch.equal(spoiled[:3], clean[:3])
    assert (spoiled[3:] == 300).any(1).all()


def test_more_scores_than_fit_in_memory_at_once():
    """There are 18 million. Five threads also share the context of a lone query."""
    indexer = Indexer(2, 4, 128, contexts=[60_000], queries=300)
    alone, shared = (CpuOperators(Kernels(best_instruction_set(), n), torch.float32) for n in (1, 5))
    (lists,) = indexer.choose(shared, [0], [300], 64)
    indexer.assert_best(0, lists)
    for ops in (alone, shared):
        assert torch.equal(indexer.choose(ops, [0], [1], 64)[0], lists[-1:])


class Latents(Sequences):
    """The projections are identities, so only the kernel for attention rounds anything."""

    SCALE = 0.25

    def __init__(self, heads, latent_size, rope_size, block_size, count):
        super().__init__(block_size, CONTEXTS)
        self.sizes = [latent_size, rope_size]
        self.keys = [exact_randn(context, 1, sum(self.sizes)) for context in CONTEXTS]
        self.queries = [exact_randn(queries, heads, sum(self.sizes)) for queries in QUERY_LENS]
        self.chosen = [torch.full((queries, count), NO_POSITION, dtype=torch.int32) for queries in QUERY_LENS]
        for lists, context in zip(self.chosen, CONTEXTS, strict=True):
            for age in range(len(lists)):
                positions = torch.randperm(context - age)[:count]
                # Every third list is out of order.
                lists[-1 - age, : len(positions)] = positions if age % 3 == 1 else positions.sort().values

    def attend(self, ops, rows, query_lens, dense=False):
        cache = poisoned_cache(ops, CacheShape(self.blocks, self.block_size, 1, *self.sizes))
        ops.write_kv(*torch.cat(self.keys).split(self.sizes, -1), cache, self.slots)
        queries = [
            part.contiguous() for part in last_tokens(self.queries, rows, query_lens).split(self.sizes, -1)
        ]
        heads = queries[0].shape[1]
        identities = ops.pack_heads(torch.eye(self.sizes[0]).repeat(heads, 1, 1), heads)
        up = LatentProjections(identities, identities)
        step = self.step(rows, query_lens)
        if dense:
            return ops.latent_attention(*queries, up, cache, step, self.SCALE).split(query_lens)
        chosen = last_tokens(self.chosen, rows, query_lens)
        return ops.sparse_attention(*queries, up, chosen, cache, step, self.SCALE).split(query_lens)

    def expected(self, row):
        outputs = []
        for query, chosen in zip(self.queries[row], self.chosen[row], strict=True):
            keys = self.keys[row][chosen[chosen != NO_POSITION], 0]
            outputs.append((query @ keys.T * self.SCALE).softmax(-1) @ keys[:, : self.sizes[0]])
        return torch.stack(outputs)

    def spoil_unchosen(self, row):
        self.keys[row][~torch.isin(torch.arange(CONTEXTS[row]), self.chosen[row])] = torch.nan


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("sizes", [(3, 5, 2, 48, 18), (7, 41, 12, 16, 300), (50, 32, 16, 32, 17)], ids=str)
def test_sparse_attention_reads_only_the_chosen_positions(kernels, dtype, sizes):
    ops = operators_for(kernels, dtype)
    latents = Latents(*sizes)
    latents.spoil_unchosen(3)
    outputs = latents.attend(ops, EVERY_ROW, QUERY_LENS)
    # In bfloat16, the weights are rounded, and so are the inputs of the last projection.
    tolerance = 2**-8 * latents.keys[2].abs().max().item() if dtype == torch.bfloat16 else 1e-5
    for row, output in enumerate(outputs):
        assert_close(output, latents.expected(row), atol=tolerance, rtol=tolerance)
    assert_batches_change_no_bit(lambda *batch: latents.attend(ops, *batch), outputs)


@pytest.mark.parametrize("elements", [1 << 26, 1 << 10])
def test_sparse_attention_in_torch(monkeypatch, reference, elements):
    monkeypatch.setattr(sparse_attention, "ATTENTION_ELEMENTS", elements)
    latents = Latents(3, 5, 2, 16, 18)
    latents.spoil_unchosen(3)
    for row, output in enumerate(latents.attend(reference, EVERY_ROW, QUERY_LENS)):
        assert_close(output, latents.expected(row))


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_threads_change_no_bit_and_a_whole_context_gives_dense_attention(dtype):
    latents = Latents(50, 32, 16, 16, 600)
    pools = [operators_for(Kernels(best_instruction_set(), threads), dtype) for threads in (1, 2, 5)]
    # The first list is out of order, so neither token takes the path of dense attention.
    alone, *shared = (latents.attend(ops, [3], [2])[0] for ops in pools)
    assert all(torch.equal(output, alone) for output in shared)
    assert torch.equal(alone[1:], latents.attend(pools[0], [3], [1], dense=True)[0])


@pytest.mark.parametrize(
    ("positions", "message"), [([-1, -1, -1], "no position"), ([0, -1, 1], "follows the padding")]
)
def test_a_malformed_list_is_refused(ops, positions, message):
    latents = Latents(1, 4, 2, 16, 3)
    latents.chosen[1][-1] = ints(positions)
    with pytest.raises(KernelError, match=message):
        latents.attend(ops, [1], [1])


@pytest.mark.parametrize("name", sorted(ATTENTION_OPERATORS))
def test_any_one_operator_may_fall_back(name):
    ops = with_fallbacks(CpuOperators, [name])(Kernels(best_instruction_set(), 1), torch.float32)
    indexer = Indexer(3, 5)
    indexer.assert_best(2, *indexer.choose(ops, [2], [6], 18))
    latents = Latents(3, 5, 2, 16, 18)
    assert_close(latents.attend(ops, [2], [6])[0], latents.expected(2))


def test_a_graph_follows_a_context_past_the_number_of_positions():
    kernels = Kernels(best_instruction_set(), 2)
    ops = CpuOperators(kernels, torch.float32)
    indexer = Indexer(3, 5)
    cache = indexer.cache(ops)
    step = indexer.step([0], [1])
    inputs = (indexer.queries[3][-1:], indexer.weights[3][-1:])
    graph = NativeGraph(kernels, lambda step: ops.choose_positions(*inputs, cache, step, 18), step)
    assert graph(step).tolist() == [[0] + [NO_POSITION] * 17]
    step.context_lens[0] = CONTEXTS[3]
    step.block_table[0] = ints(indexer.table[3])
    indexer.assert_best(3, graph(step))
