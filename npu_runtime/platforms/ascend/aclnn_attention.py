"""The A2's and A3's rotary embedding, KV writes and attention."""

from typing import Any

import torch
import torch.nn.functional as F  # noqa: N812
import torch_npu
from torch import Tensor

from npu_runtime.platforms.ascend import preflight
from npu_runtime.platforms.ascend.device import NpuDevice
from npu_runtime.platforms.ascend.operators import MASK_SIZE, AscendOperators, future_mask, with_head_size
from npu_runtime.platforms.ascend.requirements import SPLIT_KEY_SIZE
from npu_runtime.platforms.operands import KvCache, LatentProjections, PackedWeight
from npu_runtime.platforms.pytorch.attention import project_heads
from npu_runtime.platforms.pytorch.runs import equal_length_runs, join
from npu_runtime.step import Step, TextStep

HEAD_MATMUL = "npu_transpose_batchmatmul"

# Sequences may lie end to end (TND) over a paged cache for heads up to this size.
_MAX_TND_HEAD_SIZE = 256
# Without a cache, older releases take only heads of 64, 128 and 192 in that layout.
_UNPAGED_HEAD_SIZE_STEP = 64
# The vendor's values of `sparse_mode`.
_NO_MASK, CAUSAL_FROM_THE_END, _BAND = 0, 3, 4
# Up to this many queries, a sequence's latents are not worth expanding into keys and values.
_MAX_ABSORBED_QUERIES = 16
# A long context is expanded for as few heads at a time as keep its keys to this many elements.
_EXPANDED_ELEMENTS = 1 << 26
# CANN 9.0 transposes the input of a batched matmul only if a token has fewer elements than this.
_MAX_TRANSPOSED_WIDTH = 65536


class AclnnAttention(AscendOperators):
    def __init__(self, npu: NpuDevice, dtype: torch.dtype) -> None:
        super().__init__(npu, dtype)
        self._mask = future_mask(MASK_SIZE).to(torch.int8).to(self.device)

    def rotary(self, query: Tensor, key: Tensor, positions: Tensor, cos_sin: Tensor) -> tuple[Tensor, Tensor]:
        head_size = query.shape[2]
        if head_size % 32 or cos_sin.shape[1] % 32:
            return super().rotary(query, key, positions, cos_sin)
        rotated_query, rotated_key = torch_npu.npu_mrope(
            self.as_int64(positions),
            query.contiguous().flatten(1),
            key.contiguous().flatten(1),
            cos_sin,
            head_size,
            mrope_section=[0, 0, 0],
            rotary_mode="half",
        )
        return rotated_query.view(query.shape), rotated_key.view(key.shape)

    def scatter_kv(self, key: Tensor, value: Tensor, cache: KvCache, slots: Tensor) -> None:
        """Stores keys and values that already have the cache's dtype."""
        torch_npu.npu_scatter_pa_kv_cache(
            key.contiguous(), value.contiguous(), cache.keys, cache.values, slots, cache_mode="Norm"
        )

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
        preflight.check_tensors(query, cache, step, cache_layout(cache), self.dtype)
        query = query.contiguous()
        if sinks is not None:
            return self._attend_with_sinks(query, cache, step, scale, sinks)
        if cache.shape.head_size <= _MAX_TND_HEAD_SIZE:
            return self._attend_rows(query, None, cache, step, slice(None), scale)
        if step.window:
            # In the layout that wider heads need, the kernel for one query ignores a window.
            return super().paged_attention(query, key, value, cache, step, scale)
        return join(
            [
                self._attend_rows(run.rectangle(query), None, cache, step, run.rows, scale).flatten(0, 1)
                for run in equal_length_runs(step)
            ]
        )

    def packed_attention(
        self, query: Tensor, key: Tensor, value: Tensor, step: TextStep, scale: float, is_causal: bool
    ) -> Tensor:
        size = query.shape[2]
        ends = list(step.host_query_ends)
        output: Tensor = torch_npu.npu_fused_infer_attention_score(
            *(with_head_size(x, size + -size % _UNPAGED_HEAD_SIZE_STEP) for x in (query, key, value)),
            input_layout="TND",
            actual_seq_lengths=ends,
            actual_seq_lengths_kv=ends,
            atten_mask=self._mask if is_causal else None,
            sparse_mode=CAUSAL_FROM_THE_END if is_causal else _NO_MASK,
            num_heads=query.shape[1],
            num_key_value_heads=key.shape[1],
            scale=scale,
        )[0]
        return output[..., :size]

    def latent_attention(
        self,
        query: Tensor,
        query_rope: Tensor,
        up: LatentProjections,
        cache: KvCache,
        step: Step,
        scale: float,
    ) -> Tensor:
        outputs, query_rope = [], query_rope.contiguous()
        for run in equal_length_runs(step):
            own_rope = run.rectangle(query_rope)
            if run.query_len > _MAX_ABSORBED_QUERIES:
                sequences = zip(
                    run.rectangle(query), own_rope, range(run.rows.start, run.rows.stop), strict=True
                )
                outputs += [
                    self._attend_expanded(own, rope, up, _read_latents(cache, step, row), scale)
                    for own, rope, row in sequences
                ]
                continue
            absorbed = self.project_heads(query[run.tokens], up.query)
            preflight.check_tensors(absorbed, cache, step, cache_layout(cache), self.dtype)
            absorbed = pad_heads(absorbed).unflatten(0, (-1, run.query_len))
            latents = self._attend_rows(absorbed, pad_heads(own_rope), cache, step, run.rows, scale)
            outputs.append(self.project_heads(latents.flatten(0, 1)[:, : query.shape[1]], up.value))
        return join(outputs)

    def project_heads(self, x: Tensor, stack: PackedWeight) -> Tensor:
        """Each head of [T, H, D] times its own matrix. The fused call needs no copy before or after it."""
        if HEAD_MATMUL in self.avoided_calls or x.shape[1] * x.shape[2] >= _MAX_TRANSPOSED_WIDTH:
            return project_heads(x, stack).contiguous()
        projected: Tensor = torch_npu.npu_transpose_batchmatmul(
            x, stack.data, perm_x1=(1, 0, 2), perm_y=(1, 0, 2)
        )
        return projected

    def _attend_rows(
        self, query: Tensor, query_rope: Tensor | None, cache: KvCache, step: Step, rows: slice, scale: float
    ) -> Tensor:
        """The query is [T, H, D] for the whole step, or [B, Q, H, D] for some of its sequences."""
        end_to_end = query.dim() == 3
        masked = end_to_end or query.shape[1] > 1
        attention, query_ends, context_lens = self.attention_call(step)
        keys, values = cache.keys.flatten(2), cache.values.flatten(2)
        output: Tensor = attention(
            query,
            keys,
            values if query_rope is None else keys,
            query_rope=query_rope,
            key_rope=None if query_rope is None else values,
            input_layout="TND" if end_to_end else "BSND",
            block_table=step.block_table[rows],
            block_size=cache.shape.block_size,
            actual_seq_lengths=query_ends if end_to_end else None,
            actual_seq_lengths_kv=context_lens[rows],
            atten_mask=self._mask if masked else None,
            **_visible_keys(step.window, masked),
            num_heads=query.shape[-2],
            num_key_value_heads=cache.shape.kv_heads,
            scale=scale,
        )[0]
        return output

    def _attend_with_sinks(
        self, query: Tensor, cache: KvCache, step: Step, scale: float, sinks: Tensor
    ) -> Tensor:
        """Only the second version of the fused call takes sinks, and it names its arguments differently."""
        attention, query_ends, context_lens = self.attention_call(step, with_sinks=True)
        output: Tensor = attention(
            query,
            cache.keys.flatten(2),
            cache.values.flatten(2),
            input_layout="TND",
            block_table=step.block_table,
            block_size=cache.shape.block_size,
            actual_seq_qlen=query_ends,
            actual_seq_kvlen=context_lens,
            atten_mask=self._mask,
            **_visible_keys(step.window, masked=True),
            # The kernel reads them as bfloat16, also beside float16 queries.
            learnable_sink=sinks.to(torch.bfloat16),
            num_query_heads=query.shape[1],
            num_key_value_heads=cache.shape.kv_heads,
            softmax_scale=scale,
        )[0]
        return output

    def _attend_expanded(
        self,
        query: Tensor,
        query_rope: Tensor,
        up: LatentProjections,
        context: tuple[Tensor, Tensor],
        scale: float,
    ) -> Tensor:
        """One sequence's [Q, H, D] queries, over the keys and values that its latents stand for."""
        _, heads, size = query.shape
        at_once = max(_EXPANDED_ELEMENTS // (len(context[0]) * size), 1)
        parts = [slice(first, first + at_once) for first in range(0, heads, at_once)]
        outputs = [
            self._attend_unpaged(query[:, part], query_rope[:, part], _expand(up, context, part), scale)
            for part in parts
        ]
        return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]

    def _attend_unpaged(
        self, query: Tensor, query_rope: Tensor, context: tuple[Tensor, Tensor, Tensor], scale: float
    ) -> Tensor:
        keys, key_ropes, values = context
        if query.shape[2] == SPLIT_KEY_SIZE:
            rotated_parts = {"query_rope": query_rope.contiguous(), "key_rope": key_ropes}
        else:
            rotated_parts = {}
            query = torch.cat([query, query_rope], dim=2)
            keys = torch.cat([keys, key_ropes], dim=2)
        output: Tensor = torch_npu.npu_fused_infer_attention_score(
            query.contiguous(),
            keys,
            values,
            **rotated_parts,
            input_layout="TND",
            actual_seq_lengths=[len(query)],
            actual_seq_lengths_kv=[len(keys)],
            atten_mask=self._mask,
            sparse_mode=CAUSAL_FROM_THE_END,
            num_heads=query.shape[1],
            num_key_value_heads=query.shape[1],
            scale=scale,
        )[0]
        return output

    def attention_call(self, step: Step, with_sinks: bool = False) -> tuple[Any, Any, Any]:
        """The fused call, with the step's query ends and context lengths in the form that it takes."""
        if self._attended is not None:
            self._attended.append(step)
        call = torch_npu.npu_fused_infer_attention_score
        if with_sinks:
            call = torch_npu.npu_fused_infer_attention_score_v2
        return call, list(step.host_query_ends), list(step.host_context_lens)


def pad_heads(x: Tensor) -> Tensor:
    """Adds heads of zeros to [..., H, D], since attention over latents takes only a power of two of them."""
    heads = x.shape[-2]
    missing = (1 << (heads - 1).bit_length()) - heads
    return F.pad(x, (0, 0, 0, missing)) if missing else x


def _visible_keys(window: int, masked: bool) -> dict[str, int]:
    """The arguments that tell the fused call which keys a query sees."""
    if window:
        # The window counts the query's own key, and `pre_tokens` does not.
        return {"sparse_mode": _BAND, "pre_tokens": window - 1, "next_tokens": 0}
    return {"sparse_mode": CAUSAL_FROM_THE_END if masked else _NO_MASK}


def _read_latents(cache: KvCache, step: Step, row: int) -> tuple[Tensor, Tensor]:
    """One sequence's latents and rotated keys, each [context, 1, D]."""
    context = step.host_context_lens[row]
    blocks = step.block_table[row, : -(-context // cache.shape.block_size)]
    latents, ropes = (
        part.index_select(0, blocks).flatten(0, 1)[:context] for part in (cache.keys, cache.values)
    )
    return latents, ropes


def _expand(
    up: LatentProjections, context: tuple[Tensor, Tensor], heads: slice
) -> tuple[Tensor, Tensor, Tensor]:
    """The keys, rotated keys and values of these heads, each [context, heads, D]."""
    latents, ropes = context
    keys, values = (
        (latents[:, 0] @ stack[heads]).transpose(0, 1).contiguous()
        for stack in (up.query.data.mT, up.value.data)
    )
    return keys, ropes.expand(-1, keys.shape[1], -1).contiguous(), values


def cache_layout(cache: KvCache) -> tuple[int, ...]:
    shape = cache.shape
    return shape.blocks, shape.block_size, shape.kv_heads, shape.head_size
