"""The indexer of sparse attention, which scores every earlier token cheaply and chooses the best ones."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from npu_runtime.layers.mixer import ModelConstants
from npu_runtime.layers.weights import Outputs, Weights
from npu_runtime.platforms.operands import KvCache
from npu_runtime.step import Step

# The keys' norm uses this, whatever `rms_norm_eps` is.
_EPSILON = 1e-6


@dataclass(frozen=True)
class IndexerSpec:
    heads: int
    head_size: int
    positions: int  # how many it chooses for each query
    interleaved_rope: bool
    # If set, the layer has no indexer of its own, and attends to the positions of the layer before it.
    borrowed: bool = False
    # If set, the next layer attends to this one's positions. In a draft head, the next pass does.
    lent: bool = False


class Indexer:
    """Every rank holds all of its heads, so that all choose the same positions without a collective.

    The model's code multiplies the scores by two positive constants, which cannot change the choice.
    """

    def __init__(
        self, weights: Weights, spec: IndexerSpec, constants: ModelConstants, query_rank: int
    ) -> None:
        self._ops = weights.ops
        self._spec = spec
        self._cos_sin = constants.cos_sin
        size = spec.head_size
        features = _feature_order(spec, rope_size=constants.cos_sin.shape[1])
        query_rows = [head * size + feature for head in range(spec.heads) for feature in features]
        self._query = weights.linear([Outputs("wq_b", len(query_rows), query_rows)], query_rank)
        self._key_and_weights = weights.in_float().linear(
            [Outputs("wk", size, features), Outputs.all("weights_proj", spec.heads)], constants.hidden_size
        )
        self._norm_weight = weights.ops.place(weights.tensor("k_norm.weight", size, part=(features,)))
        self._norm_bias = weights.ops.place(weights.tensor("k_norm.bias", size, part=(features,)))

    def project(self, x: Tensor, compressed_query: Tensor, step: Step) -> tuple[Tensor, Tensor, Tensor]:
        """The inputs of `store_and_choose`: the query, the key, and the weight of each head."""
        key, head_weights = self._unrotated_key(x)
        query = self._query(compressed_query).unflatten(1, (self._spec.heads, -1))
        query, key = self._ops.rotary(query, key, step.positions, self._cos_sin)
        return query, key, head_weights

    def store_and_choose(self, cache: KvCache, step: Step, inputs: Sequence[Tensor]) -> Tensor:
        query, key, head_weights = inputs
        self._ops.write_index_keys(key, cache, step.slots)
        return self._ops.choose_positions(query, head_weights, cache, step, self._spec.positions)

    def remember(self, x: Tensor, cache: KvCache, step: Step) -> None:
        key, _ = self._unrotated_key(x)
        # `rotary` needs a query too, and a copy of the key costs far less than the real one.
        spare = self._ops.concat([key[:, 0]])[:, None]
        _, key = self._ops.rotary(spare, key, step.positions, self._cos_sin)
        self._ops.write_index_keys(key, cache, step.slots)

    def _unrotated_key(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Also returns the heads' weights, which come from the same matmul."""
        ops = self._ops
        key, head_weights = ops.split(self._key_and_weights(x), [self._spec.head_size, self._spec.heads])
        return ops.layer_norm(key, self._norm_weight, self._norm_bias, _EPSILON)[:, None], head_weights


def _feature_order(spec: IndexerSpec, rope_size: int) -> Sequence[int]:
    """A head's features, with the two of each rotated pair as far apart as `rotary` takes them."""
    features = range(spec.head_size)
    if not spec.interleaved_rope:
        return features
    return [*features[:rope_size:2], *features[1:rope_size:2], *features[rope_size:]]
