"""The profile run: measures the temporary memory of the largest possible steps, on made-up sequences."""

from itertools import count, islice
from typing import TYPE_CHECKING

from npu_runtime.cache_spec import CacheLayout
from npu_runtime.config import Drafting
from npu_runtime.platforms.traits import StepMemory
from npu_runtime.runner.batch import Chunk, Sequence
from npu_runtime.runner.cache_sizing import CacheSizer
from npu_runtime.runner.caches import Caches
from npu_runtime.runner.graph_plan import largest_of_each_depth, plan_graph_shapes, plan_piecewise_sizes
from npu_runtime.runner.limits import Limits
from npu_runtime.runner.piecewise import PiecewiseModel
from npu_runtime.runner.runner import LoadedModel, Runner
from npu_runtime.sampling.params import SamplingParams
from npu_runtime.step import Purpose

if TYPE_CHECKING:
    from npu_runtime.runner.tower_sizing import TowerSizes


def measure_cache_budgets(model: LoadedModel, sizer: CacheSizer, tower: "TowerSizes | None") -> list[int]:
    """The bytes that the weights, the seats' tables and the largest steps leave for the cache.

    The first budget is without the vision tower, which is not loaded yet, and the last is with it.
    """
    # The scratch caches are freed on return. The runner's other tables stay, since they count as used memory.
    step_memory, _tables = _measure_steps(model, sizer)
    needs = [step_memory, tower.beside(step_memory)] if tower else [step_memory]
    return list(map(model.platform.cache_budget, needs))


def _measure_steps(model: LoadedModel, sizer: CacheSizer) -> tuple[StepMemory, object]:
    limits = sizer.limits
    platform = model.platform
    chunks = largest_batch(limits, sizer.scratch_layout(0))
    last_block = chunks[-1].sequence.block_tables[0][-1]
    layout = sizer.scratch_layout(last_block + 1 - limits.padding_blocks)
    runner = Runner(model, limits, Caches(platform, sizer.spec, layout, is_scratch=True))
    depth = limits.max_depth
    decode_tokens = {limits.max_verified_tokens} if depth else set()
    if model.dispatch.uses_mc2:
        # MC2 allocates for the worst routing, however few the tokens are.
        decode_tokens.add(min(model.dispatch.capacity, limits.max_verified_tokens))
    shapes = plan_graph_shapes(platform.traits, limits, model.dispatch)
    piecewise_sizes = plan_piecewise_sizes(platform.traits, limits, model.dispatch)

    def run_largest_prefill() -> None:
        step = runner.describe(chunks, Purpose.PROFILE)
        computed = runner.compute(step)
        runner.prompt_scorer.rehearse(step, computed.states.hidden)
        runner.sample(step, computed)

    def run_largest_steps() -> None:
        run_largest_prefill()
        runner.compute(runner.describe([shortest_prefill(chunks, limits)], Purpose.PROFILE))
        for tokens in sorted(decode_tokens):
            runner.forward(runner.describe(largest_decode(chunks, tokens, depth), Purpose.PROFILE, depth))
        if limits.drafting is Drafting.IN_A_BLOCK and limits.head_depth < depth:
            rows = largest_decode(chunks, limits.max_verified_tokens, limits.head_depth)
            runner.forward(runner.describe(rows, Purpose.PROFILE, limits.head_depth))
        if limits.head_guesses and (mixed := largest_mixed_batch(chunks, limits)):
            # The head then goes over a whole chunk, while the logits of all drafts are held.
            runner.forward(runner.describe(mixed, Purpose.PROFILE, 1))

    def run_largest_graphs() -> None:
        for shape in largest_of_each_depth(shapes):
            rows = largest_decode(chunks, shape.tokens, shape.depth)
            step = runner.describe(rows, Purpose.PROFILE, shape.depth, shape.options)
            (runner.compute if shape.options is None else runner.forward)(step)
        if piecewise_sizes:
            PiecewiseModel(runner, piecewise_sizes).rehearse()

    measured = platform.measure(run_largest_steps, run_largest_graphs)
    # A graph that ends before the logits keeps its hidden states in the pool.
    taps = len(model.head.taps) if model.head else 0
    row_bytes = (1 + taps) * model.decoder.spec.hidden_size * platform.ops.dtype.itemsize
    kept = sum(shape.tokens * row_bytes for shape in shapes if shape.options is None)
    return measured._replace(decode=measured.decode + kept), (runner.seats, runner.prompt_scorer)


def largest_batch(limits: Limits, layout: CacheLayout) -> list[Chunk]:
    """Every seat and the whole token budget, in the longest chunks. The first has the longest context."""
    longest = limits.max_model_len - 1
    spare_tokens = limits.max_num_batched_tokens - limits.max_num_seqs
    block_ids = count(limits.padding_blocks)
    slot_ids = count(1)
    chunks: list[Chunk] = []
    for seat in range(limits.max_num_seqs):
        tokens = 1 + min(spare_tokens, longest - 1)
        spare_tokens -= tokens - 1
        end = tokens if chunks else longest
        # It has one token more than the step computes, so that it samples nothing.
        sequence = Sequence([0] * (end + 1), end + 1, SamplingParams(), 0, frozenset(), seat=seat)
        blocks = list(islice(block_ids, limits.blocks_for(end + limits.max_depth)))
        sequence.block_tables = [blocks] * len(layout.windows)
        sequence.state_slots = tuple(islice(slot_ids, layout.slots_per_sequence))
        chunks.append(Chunk(sequence, end - tokens, end))
    return chunks


def shortest_prefill(batch: list[Chunk], limits: Limits) -> Chunk:
    """Two tokens at the end of the longest context, which can take more memory than the largest batch.

    That batch has no prefill if its seats take all of its tokens. And some kernels take a larger workspace
    for few rows than for many.
    """
    longest = batch[0]
    tokens = min(2, limits.max_num_batched_tokens, longest.end)
    return Chunk(longest.sequence, longest.end - tokens, longest.end)


def largest_mixed_batch(batch: list[Chunk], limits: Limits) -> list[Chunk]:
    """As many sequences as can have one draft each, and a prefill of the tokens that they leave."""
    decoding = largest_decode(batch[1:], limits.max_verified_tokens - 2, 1)
    sequence, begin, end = batch[0]
    begin = max(begin, end - (limits.max_num_batched_tokens - 2 * len(decoding)))
    return [*decoding, Chunk(sequence, begin, end)] if decoding else []


def largest_decode(batch: list[Chunk], tokens: int, depth: int) -> list[Chunk]:
    """The last token of as many of these chunks as fit into `tokens` with their drafts."""
    return [Chunk(chunk.sequence, chunk.end - 1, chunk.end) for chunk in batch[: tokens // (1 + depth)]]
