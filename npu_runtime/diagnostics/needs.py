"""The bytes and the arithmetic that one rank cannot do without in a decode step.

That is its matrices, KV cache and recurrent state, with tokens spread evenly over the experts. Activations,
norms, sampling and the traffic between ranks are left out, so a real step always does more.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from npu_runtime.cache_spec import KvSpec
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
    """Of a rank in the busiest replica. Each draft of a head takes one more pass over the head."""
    streams = load.streams_of_busiest(outline.traits.config.data_parallel_size)
    queries = 1 + load.depth
    spec = outline.cache.spec
    sizes = outline.cache.sizes
    parts = list(_matmul_needs(outline, outline.matmuls, streams * queries, load.streams * queries))
    for layer in spec.kv_layers:
        context = min(load.context, layer.window or load.context) + load.depth
        parts.append(_attention_needs(outline, layer, sizes.kv, streams, queries, context))
    # A state is read once, and written after each token, since any draft may be the last accepted.
    state_bytes = len(spec.state_layers) * (sizes.matrices + sizes.conv_window)
    parts.append(Needs(streams * (1 + queries) * state_bytes))
    for draft in range(load.depth):
        parts += _matmul_needs(outline, outline.head_matmuls, streams, load.streams)
        # A head's first pass pairs the last token with the position before it.
        context = load.context - 1 + draft
        # It has the window of the model's first block table.
        context = min(context, spec.windows[0] or context)
        if spec.head:
            parts.append(_attention_needs(outline, spec.head.kv, sizes.head_kv, streams, 1, context))
    return Needs(*map(sum, zip(*parts, strict=True)))


def _matmul_needs(
    outline: Outline, matmuls: Iterable[Matmul], own_tokens: int, all_tokens: int
) -> Iterator[Needs]:
    """The experts serve the tokens of all replicas, and the other weights those of their own."""
    routing = outline.shape.routing
    for weight, is_routed in matmuls:
        share_read = 1.0
        rows = float(own_tokens)
        if is_routed and routing:
            share_read = chosen_share(routing, all_tokens)
            rows = all_tokens * routing.top_k / routing.experts
        operations = 2 * rows * weight.data.numel()
        if weight.scales is None:
            yield Needs(share_read * weight.data.nbytes, float_operations=operations)
        else:
            yield Needs(share_read * (weight.data.nbytes + weight.scales.nbytes), int8_operations=operations)


def _attention_needs(
    outline: Outline, shape: KvSpec, block_bytes: int, streams: int, queries: int, context: int
) -> Needs:
    bytes_per_token = block_bytes / outline.cache.limits.block_size
    # A query is multiplied by each key, and its weights by each value.
    features = outline.shape.heads * (2 * shape.head_size + shape.rope_size)
    return Needs(streams * (context + queries) * bytes_per_token, 2 * streams * queries * context * features)
