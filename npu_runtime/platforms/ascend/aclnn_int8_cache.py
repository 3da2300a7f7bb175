"""The A2's and A3's KV writes and attention, for an int8 cache."""

from dataclasses import replace
from typing import Any

import torch
import torch_npu
from torch import Tensor

from npu_runtime.platforms.ascend import preflight
from npu_runtime.platforms.ascend.aclnn_attention import AclnnAttention, cache_layout
from npu_runtime.platforms.ascend.int8_cache_reads import (
    PrefillGroup,
    TokenRows,
    host_token_lens,
    prefill_groups,
    token_rows,
)
from npu_runtime.platforms.operands import CacheShape, KvCache
from npu_runtime.platforms.pytorch.kv_cache import CachePart, parts_of
from npu_runtime.platforms.pytorch.runs import equal_length_runs, join
from npu_runtime.step import Step

# The vendor's values of `key_antiquant_mode` and `value_antiquant_mode`.
_BY_CHANNEL = 0
_BY_TOKEN_AND_HEAD_IN_BLOCKS = 5


class AclnnInt8Cache(AclnnAttention):
    def write_kv(self, key: Tensor, value: Tensor, cache: KvCache, slots: Tensor) -> None:
        if cache.shape.int8:
            keys, values = parts_of(cache)
            key = self._quantise(key, keys, cache.shape, slots)
            value = self._quantise(value, values, cache.shape, slots)
        self.scatter_kv(key, value, cache, slots)

    def paged_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: KvCache,
        step: Step,
        scale: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        if not cache.shape.int8:
            return super().paged_attention(query, key, value, cache, step, scale, sinks)
        assert sinks is None, "an int8 cache is refused at load for a model with sinks"
        preflight.check_tensors(query, cache, step, cache_layout(cache), self.dtype)
        query = query.contiguous()
        block_size = cache.shape.block_size
        # A step has its decoding sequences first.
        first_run = equal_length_runs(step)[0]
        decoding = first_run.rows.stop if first_run.query_len == 1 + step.depth else 0
        # Draft passes share the step's block table, and the step's other tables share its lengths.
        table = (id(step.block_table), step.window)
        outputs = []
        if decoding:
            rows = self.once_a_step(
                ("token rows", table), step.context_lens, lambda: token_rows(step, decoding, block_size)
            )
            outputs.append(self._attend_by_token(query[first_run.tokens], cache, step, rows, scale))
        if decoding < len(step.host_context_lens):
            groups = self.once_a_step(
                ("prefills", table), step.context_lens, lambda: prefill_groups(step, decoding, block_size)
            )
            for group in groups:
                outputs.append(self._attend_to_copy(query, key, value, cache, group, scale))
        return join(outputs)

    def token_attention_call(self, step: Step, rows: TokenRows, block_size: int) -> tuple[Any, Any]:
        """The fused call, with the rows' context lengths in the form that it takes."""
        attention, _, _ = self.attention_call(step)
        return attention, list(host_token_lens(step, step.window, block_size)[: len(rows.block_table)])

    def _quantise(self, heads: Tensor, part: CachePart, shape: CacheShape, slots: Tensor) -> Tensor:
        """Returns [T, H, D] heads in int8. Without static scales, it also stores the scales that it finds."""
        heads = heads.contiguous()
        integers: Tensor
        if part.static is not None:
            factors = part.static.factors
            integers = torch_npu.npu_quantize(
                heads.flatten(1), factors, part.static.zero_points, torch.qint8, axis=-1, div_mode=False
            )
            return integers.view(heads.shape)
        integers, scales = torch_npu.npu_dynamic_quant(heads)
        places = self.once_a_step(("scales", shape.kv_heads), slots, lambda: _places_of_scales(shape, slots))
        torch_npu.npu_scatter_nd_update_(part.token_scales, places, scales)
        return integers

    def _attend_by_token(
        self, query: Tensor, cache: KvCache, step: Step, rows: TokenRows, scale: float
    ) -> Tensor:
        attention, context_lens = self.token_attention_call(step, rows, cache.shape.block_size)
        keys, values = parts_of(cache)
        key_scales, key_offsets, mode = _antiquant(keys)
        value_scales, value_offsets, _ = _antiquant(values)
        output: Tensor = attention(
            query[:, None],
            cache.keys.flatten(2),
            cache.values.flatten(2),
            input_layout="BSND",
            block_table=rows.block_table,
            block_size=cache.shape.block_size,
            actual_seq_lengths_kv=context_lens,
            # The kernel for an int8 cache ignores `pre_tokens`.
            atten_mask=rows.behind_window,
            key_antiquant_scale=key_scales,
            key_antiquant_offset=key_offsets,
            key_antiquant_mode=mode,
            value_antiquant_scale=value_scales,
            value_antiquant_offset=value_offsets,
            value_antiquant_mode=mode,
            num_heads=query.shape[1],
            num_key_value_heads=cache.shape.kv_heads,
            scale=scale,
        )[0]
        return output.flatten(0, 1)

    def _attend_to_copy(
        self, query: Tensor, key: Tensor, value: Tensor, cache: KvCache, group: PrefillGroup, scale: float
    ) -> Tensor:
        """Copies the group's blocks into a float cache, and attends to that."""
        keys, values = (part.read(group.block_ids, self.dtype) for part in parts_of(cache))
        copy = KvCache(keys, values, replace(cache.shape, blocks=len(keys), int8=False))
        own = group.tokens
        return super().paged_attention(query[own], key[own], value[own], copy, group.step, scale)


def _antiquant(part: CachePart) -> tuple[Tensor | None, Tensor | None, int]:
    """The scales, the offsets and the mode with which the fused call dequantises."""
    if part.static is None:
        return part.token_scales, None, _BY_TOKEN_AND_HEAD_IN_BLOCKS
    return part.static.scales, part.static.offsets, _BY_CHANNEL


def _places_of_scales(shape: CacheShape, slots: Tensor) -> Tensor:
    """[T, H, 3]: the block, the head and the offset in the block of each new scale."""
    blocks = slots // shape.block_size
    offsets = slots - blocks * shape.block_size
    heads = torch.arange(shape.kv_heads, dtype=slots.dtype, device=slots.device)
    size = (len(slots), shape.kv_heads)
    return torch.stack([each.expand(size) for each in (blocks[:, None], heads, offsets[:, None])], dim=2)
