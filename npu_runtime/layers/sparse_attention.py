"""DeepSeek's sparse attention: latent attention over only the positions that an indexer has chosen."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from npu_runtime.layers.indexer import Indexer
from npu_runtime.layers.latent_attention import LatentAttention, LatentAttentionSpec
from npu_runtime.layers.mixer import ModelConstants
from npu_runtime.layers.weights import Weights
from npu_runtime.platforms.operands import KvCache
from npu_runtime.step import Step


@dataclass
class Choice:
    """Carries chosen positions from a layer to the next, within one run of the model or of a draft head.

    In a piecewise graph the positions never enter a piece. The eager work of each replay passes them on.
    """

    # Whether the next layer finds positions here. It is known at capture, when they may not exist yet.
    is_lent: bool = False
    positions: Tensor | None = None


class SparseAttention(LatentAttention):
    def __init__(self, weights: Weights, spec: LatentAttentionSpec, constants: ModelConstants) -> None:
        super().__init__(weights, spec, constants)
        assert spec.indexer
        assert spec.query_rank
        self._lends = spec.indexer.lent
        self._indexer: Indexer | None = None
        if not spec.indexer.borrowed:
            self._indexer = Indexer(weights.under("indexer"), spec.indexer, constants, spec.query_rank)
            self.cache_spec = replace(self.cache_spec, index_size=spec.indexer.head_size)

    def mix(self, x: Tensor, cache: KvCache, step: Step, choice: Choice | None = None) -> Tensor:
        choice = choice or Choice()
        query_input, *inputs = self._project(x, step)
        if not choice.is_lent:
            assert self._indexer is not None
            inputs += self._indexer.project(x, query_input, step)
        choice.is_lent = self._lends
        return self._run(partial(self._choose_and_attend, cache, choice), inputs, step)

    def remember(self, x: Tensor, cache: KvCache, step: Step) -> None:
        super().remember(x, cache, step)
        if self._indexer:
            self._indexer.remember(x, cache, step)

    def _choose_and_attend(
        self, cache: KvCache, choice: Choice, step: Step, inputs: Sequence[Tensor]
    ) -> Tensor:
        query, query_rope, latent, key_rope, *indexer_inputs = inputs
        self._ops.write_kv(latent, key_rope, cache, step.slots)
        chosen = choice.positions
        if self._indexer and indexer_inputs:
            chosen = self._indexer.store_and_choose(cache, step, indexer_inputs)
        assert chosen is not None
        # A piecewise graph keeps its `Choice` for good, so the last reader frees the positions.
        choice.positions = chosen if self._lends else None
        return self._ops.sparse_attention(query, query_rope, self._up, chosen, cache, step, self._spec.scale)
