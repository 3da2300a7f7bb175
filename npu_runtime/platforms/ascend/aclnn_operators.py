"""The A2 and A3: every operator is one fused call of stock torch_npu."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
import torch_npu
from torch import Tensor

from npu_runtime.platforms.ascend import preflight
from npu_runtime.platforms.ascend.device import NpuDevice
from npu_runtime.platforms.ascend.operators import MASK_SIZE, AscendOperators, future_mask
from npu_runtime.platforms.operators import KvCache
from npu_runtime.platforms.runs import equal_length_runs
from npu_runtime.step import NARROW_TOP_K, SamplingBatch, Step

# The vendor documents sequences laid end to end (TND) only for these head sizes.
_TND_HEAD_SIZES = (128, 192)
_NO_MASK, _CAUSAL_FROM_THE_END = 0, 3


class AclnnOperators(AscendOperators):
    calls: ClassVar[Mapping[str, tuple[str, ...]]] = {
        **AscendOperators.calls,
        "rotary": ("npu_mrope",),
        "write_kv": ("npu_scatter_pa_kv_cache",),
        "paged_attention": ("npu_fused_infer_attention_score",),
        "top_k_top_p": ("npu_top_k_top_p",),
    }

    def __init__(self, npu: NpuDevice, dtype: torch.dtype) -> None:
        super().__init__(npu, dtype)
        self._mask = future_mask(MASK_SIZE).to(torch.int8).to(self.device)

    def rotary(self, query: Tensor, key: Tensor, positions: Tensor, cos_sin: Tensor) -> tuple[Tensor, Tensor]:
        head_size = query.shape[2]
        if head_size % 32 or cos_sin.shape[1] % 32:
            return super().rotary(query, key, positions, cos_sin)
        rotated_query, rotated_key = torch_npu.npu_mrope(
            positions,
            query.contiguous().flatten(1),
            key.contiguous().flatten(1),
            cos_sin,
            head_size,
            mrope_section=[0, 0, 0],
            rotary_mode="half",
        )
        return rotated_query.view(query.shape), rotated_key.view(key.shape)

    def write_kv(self, key: Tensor, value: Tensor, cache: KvCache, slots: Tensor) -> None:
        torch_npu.npu_scatter_pa_kv_cache(
            key.contiguous(), value.contiguous(), cache.keys, cache.values, slots, cache_mode="Norm"
        )

    def paged_attention(
        self, query: Tensor, key: Tensor, value: Tensor, cache: KvCache, step: Step, scale: float
    ) -> Tensor:
        shape = cache.shape
        layout = (shape.blocks, shape.block_size, shape.kv_heads, shape.head_size)
        preflight.check_tensors(query, cache, step, layout, self.dtype)
        query = query.contiguous()
        if shape.head_size in _TND_HEAD_SIZES:
            return self._attend_rows(query, cache, step, slice(None), scale)
        outputs = [
            self._attend_rows(
                query[run.tokens].unflatten(0, (-1, run.query_len)), cache, step, run.rows, scale
            ).flatten(0, 1)
            for run in equal_length_runs(step)
        ]
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def _attend_rows(self, query: Tensor, cache: KvCache, step: Step, rows: slice, scale: float) -> Tensor:
        """The query is [T, H, D] for the whole step, or [B, Q, H, D] for some of its sequences."""
        end_to_end = query.dim() == 3
        masked = end_to_end or query.shape[1] > 1
        attention, query_ends, context_lens = self.attention_call(step)
        output: Tensor = attention(
            query,
            cache.keys.flatten(2),
            cache.values.flatten(2),
            input_layout="TND" if end_to_end else "BSND",
            block_table=step.block_table[rows],
            block_size=cache.shape.block_size,
            actual_seq_lengths=query_ends if end_to_end else None,
            actual_seq_lengths_kv=context_lens[rows],
            atten_mask=self._mask if masked else None,
            sparse_mode=_CAUSAL_FROM_THE_END if masked else _NO_MASK,
            num_heads=query.shape[-2],
            num_key_value_heads=cache.shape.kv_heads,
            scale=scale,
        )[0]
        return output

    def attention_call(self, step: Step) -> tuple[Any, Any, Any]:
        """The fused call, with the step's query ends and context lengths in the form that it takes."""
        return (
            torch_npu.npu_fused_infer_attention_score,
            list(step.host_query_ends),
            list(step.host_context_lens),
        )

    def top_k_top_p(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        options, vocab_size = batch.options, logits.shape[1]
        if options.wide_top_k:
            return super().top_k_top_p(logits, batch)
        # The call's k has no value for "off", so the rows without one take a second call.
        kept = torch_npu.npu_top_k_top_p(logits, p=batch.top_p, k=None) if options.top_p else logits
        if options.top_k:
            top_k = batch.top_k.clamp(max=NARROW_TOP_K)
            with_k = torch_npu.npu_top_k_top_p(logits, p=batch.top_p, k=top_k)
            kept = torch.where(batch.top_k[:, None] < vocab_size, with_k, kept)
        return kept
