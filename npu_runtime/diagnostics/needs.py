"""The bytes and the arithmetic that one rank cannot do without in a decode step.

That is its matrices, KV cache and recurrent state, with tokens spread evenly over the experts. Activations,
norms, sampling and the traffic between ranks are left out, so a real step always does more.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from npu_runtime.cache_spec import KvSpec
from npu_runtime.config import Drafting
from npu_runtime.diagnostics.outline import Matmul, Outline
from npu_runtime.platforms.operands import Routing


class Load(NamedTuple):
    streams: int  # over all replicas, which share them evenly
    context: int  # the tokens of each, with the one that the step computes
    depth: int = 0

    def streams_of_busiest(self, replicas: int) -> int:
        return -(-self.streams // replicas)


class Needs(NamedTuple):
    bytes: float
    float_operations: float = 0
    int8_operations: float = 0


def chosen_share(routing: Routing, tokens: int) -> float:
    """The expected share of the experts that at least one of the tokens chooses."""
    return 1 - (1 - routing.top_k / routing.experts) ** tokens


def step_needs(outline: Outline, load: Load) -> Needs:
    """Of a rank in the busiest replica. It includes the passes of a draft head."""
    streams = load.streams_of_busiest(outline.traits.config.data_parallel_size)
    queries = 1 + load.depth
    spec = outline.cache.spec
    sizes = outline.cache.sizes
    parts = list(_matmul_needs(outline, outline.matmuls, streams * queries, load.streams * queries))
    parts.append(_adapter_needs(outline, streams, queries))
    for layer in spec.kv_layers:
        context = min(load.context, layer.window or load.context) + load.depth
        parts.append(_attention_needs(outline, layer, sizes.kv, streams, queries, context))
        parts.append(_indexer_needs(outline, layer, streams, queries, context))
    # A state is read once, and written after each token, since any draft may be the last accepted.
    state_bytes = len(spec.state_layers) * (sizes.matrices + sizes.conv_window)
    parts.append(Needs(streams * (1 + queries) * state_bytes))
    for index, (tokens, context, matmuls) in enumerate(_head_passes(outline, load)):
        parts += _matmul_needs(outline, matmuls, streams * tokens, load.streams * tokens)
        # It has the window of the model's first block table.
        context = min(context, spec.windows[0] or context)
        if spec.head:
            layers = spec.head.layers
            block_bytes = sizes.head_kv // layers - (sizes.index_keys if spec.head.kv.index_size else 0)
            parts += [_attention_needs(outline, spec.head.kv, block_bytes, streams, tokens, context)] * layers
            # Later passes may reuse the first one's positions.
            if index == 0:
                parts.append(_indexer_needs(outline, spec.head.kv, streams, tokens, context))
    return Needs(*map(sum, zip(*parts, strict=True)))


def _head_passes(outline: Outline, load: Load) -> list[tuple[int, int, list[Matmul]]]:
    """For each pass of the head: its tokens for a stream, their context, and its weights."""
    limits = outline.blueprint.limits
    matmuls = outline.head_matmuls
    drafts = limits.head_drafts(load.depth)
    whole_step = (1 + load.depth, load.context + load.depth)
    if limits.drafting is Drafting.IN_A_BLOCK:
        return [(load.depth, load.context - 1 + load.depth, matmuls)] if drafts else []
    if limits.drafting is Drafting.FROM_TOKENS:
        # Its pass over the step's tokens needs no logit head, which is a model's first matrix.
        return [*((1, load.context + draft, matmuls) for draft in drafts), (*whole_step, matmuls[1:])]
    # Such a head pairs each token with the position before it.
    passes = [(1, load.context - 1 + draft, matmuls) for draft in drafts]
    return [*passes, (*whole_step, matmuls)] if limits.head_guesses and load.depth else passes


def _matmul_needs(
    outline: Outline, matmuls: Iterable[Matmul], own_tokens: int, all_tokens: int
) -> Iterator[Needs]:
    """The experts serve the tokens of all replicas, and the other weights those of their own."""
    routing = outline.shape.routing
    for elements, footprint, is_routed in matmuls:
        share_read = 1.0
        rows = float(own_tokens)
        if is_routed and routing:
            share_read = chosen_share(routing, all_tokens)
            rows = all_tokens * routing.top_k / routing.experts
        operations = 2 * rows * elements
        if footprint.int8_arithmetic:
            yield Needs(share_read * footprint.nbytes, int8_operations=operations)
        else:
            yield Needs(share_read * footprint.nbytes, float_operations=operations)


def _adapter_needs(outline: Outline, streams: int, queries: int) -> Needs:
    """Every stream has a LoRA adapter of the largest rank, and as many differ as there are slots for."""
    if outline.lora is None:
        return Needs(0)
    elements = sum(target.shape.adapter_elements for target in outline.lora.found)
    adapters = min(streams, outline.lora.max_loras)
    return Needs(adapters * elements * outline.traits.dtype.itemsize, 2 * streams * queries * elements)


def _attention_needs(
    outline: Outline, shape: KvSpec, block_bytes: int, streams: int, queries: int, context: int
) -> Needs:
    bytes_per_token = block_bytes / outline.cache.limits.block_size
    if indexer := outline.shape.indexer:
        context = min(context, indexer.positions)
    # A query is multiplied by each key, and its weights by each value.
    features = outline.shape.heads * (2 * shape.head_size + shape.rope_size)
    return Needs(streams * (context + queries) * bytes_per_token, 2 * streams * queries * context * features)


def _indexer_needs(outline: Outline, shape: KvSpec, streams: int, queries: int, context: int) -> Needs:
    """An indexer scores the whole context, however few positions it chooses."""
    indexer = outline.shape.indexer
    if not (indexer and shape.index_size):
        return Needs(0)
    bytes_per_token = outline.cache.sizes.index_keys / outline.cache.limits.block_size
    features = indexer.heads * shape.index_size
    return Needs(streams * (context + queries) * bytes_per_token, 2 * streams * queries * context * features)
