"""The A2's and A3's sparse attention. It reads its lengths on the device, so no replay refreshes them."""

import torch_npu
from torch import Tensor

from npu_runtime.platforms.ascend import preflight
from npu_runtime.platforms.ascend.aclnn_attention import (
    CAUSAL_FROM_THE_END,
    AclnnAttention,
    cache_layout,
    pad_heads,
)
from npu_runtime.platforms.operands import KvCache, LatentProjections
from npu_runtime.step import Step

# The vendor's value of `attention_mode` for queries that have absorbed the keys' projection.
_ABSORBED = 2


class AclnnSparseAttention(AclnnAttention):
    def write_index_keys(self, keys: Tensor, cache: KvCache, slots: Tensor) -> None:
        assert cache.index_keys is not None
        torch_npu.npu_scatter_nd_update_(cache.index_keys.flatten(0, 1), slots[:, None], keys.contiguous())

    def choose_positions(
        self, query: Tensor, weights: Tensor, cache: KvCache, step: Step, count: int
    ) -> Tensor:
        chosen: Tensor = torch_npu.npu_lightning_indexer(
            query.contiguous(),
            cache.index_keys,
            weights.contiguous(),
            actual_seq_lengths_query=step.query_ends,
            actual_seq_lengths_key=step.context_lens,
            block_table=step.block_table,
            layout_query="TND",
            layout_key="PA_BSND",
            sparse_count=count,
            sparse_mode=CAUSAL_FROM_THE_END,
        )[0]
        return chosen.flatten(1)

    def sparse_attention(
        self,
        query: Tensor,
        query_rope: Tensor,
        up: LatentProjections,
        chosen: Tensor,
        cache: KvCache,
        step: Step,
        scale: float,
    ) -> Tensor:
        absorbed = self.project_heads(query, up.query)
        preflight.check_tensors(absorbed, cache, step, cache_layout(cache), self.dtype)
        latents = torch_npu.npu_sparse_flash_attention(
            pad_heads(absorbed),
            cache.keys,
            cache.keys,
            chosen.contiguous()[:, None],
            scale,
            block_table=step.block_table,
            actual_seq_lengths_query=step.query_ends,
            actual_seq_lengths_kv=step.context_lens,
            query_rope=pad_heads(query_rope.contiguous()),
            key_rope=cache.values,
            sparse_block_size=1,
            layout_query="TND",
            layout_kv="PA_BSND",
            sparse_mode=CAUSAL_FROM_THE_END,
            attention_mode=_ABSORBED,
        )[0]
        return self.project_heads(latents[:, : query.shape[1]], up.value)
