"""The A2 and A3: the fused calls of stock torch_npu."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
import torch_npu
from torch import Tensor

from npu_runtime.platforms import recurrence
from npu_runtime.platforms.ascend import preflight, static_int8
from npu_runtime.platforms.ascend.device import NpuDevice
from npu_runtime.platforms.ascend.operators import (
    BY_ROWS,
    MASK_SIZE,
    ONE_OUTPUT,
    AscendOperators,
    future_mask,
    to_nz,
)
from npu_runtime.platforms.attention import project_heads
from npu_runtime.platforms.mixture import weigh
from npu_runtime.platforms.operands import (
    Decay,
    DeltaHeads,
    KvCache,
    LatentProjections,
    Matrix,
    PackedWeight,
    Routing,
    StateShape,
)
from npu_runtime.platforms.runs import equal_length_runs, join
from npu_runtime.step import NARROW_TOP_K, SamplingBatch, Step

# The vendor documents sequences laid end to end (TND) only for these head sizes.
_TND_HEAD_SIZES = (128, 192)
_NO_MASK, _CAUSAL_FROM_THE_END = 0, 3
# Up to this many queries, a sequence's latents are not worth expanding into keys and values.
_MAX_ABSORBED_QUERIES = 16
_GROUP_BY_BEST_TWO = 1
# Int8 matrices that fill whole tiles of this width are kept as NZ.
_INT8_TILE = 32


class AclnnOperators(AscendOperators):
    calls: ClassVar[Mapping[str, tuple[str, ...]]] = {
        **AscendOperators.calls,
        "rotary": ("npu_mrope",),
        "write_kv": ("npu_scatter_pa_kv_cache",),
        "paged_attention": ("npu_fused_infer_attention_score",),
        "top_k_top_p": ("npu_top_k_top_p",),
        "latent_attention": ("npu_fused_infer_attention_score",),
        "gated_delta_rule": ("npu_recurrent_gated_delta_rule", "npu_chunk_gated_delta_rule"),
        "route": ("npu_moe_gating_top_k",),
    }
    int8_calls: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "linear": ("npu_dynamic_quant", *static_int8.CALLS),
        "experts": ("npu_dynamic_quant",),
    }
    shared_layouts = (
        frozenset({"linear", "pack_linear"}),
        frozenset({"experts", "pack_experts"}),
        frozenset({"paged_attention", "latent_attention"}),
        frozenset({"gated_delta_rule", "allocate_matrices"}),
    )

    def __init__(self, npu: NpuDevice, dtype: torch.dtype) -> None:
        super().__init__(npu, dtype)
        self._mask = future_mask(MASK_SIZE).to(torch.int8).to(self.device)

    def pack_linear(self, weight: Matrix, bias: Tensor | None) -> PackedWeight:
        weight = self.fit(weight)
        if isinstance(weight, Tensor):
            return super().pack_linear(weight, bias)
        data = _tiled(self.place_integers(weight.values.T))
        if weight.static_input:
            return static_int8.pack(self, weight, bias, data)
        bias, (outputs, inputs) = None if bias is None else self.place_exact(bias), weight.shape
        return PackedWeight(data, bias, outputs, inputs, self.place_exact(weight.scales))

    def pack_experts(self, matrices: Iterable[Matrix], count: int) -> PackedWeight:
        stack = super().pack_experts(map(self.fit, matrices), count)
        if stack.scales is None:
            return stack
        # The grouped product gives bfloat16 only for scales of that type.
        dtype = torch.bfloat16 if self.dtype == torch.bfloat16 else torch.float32
        return replace(stack, data=_tiled(stack.data), scales=stack.scales.flatten(1).to(dtype))

    def linear(self, x: Tensor, weight: PackedWeight) -> Tensor:
        if weight.scales is None:
            return super().linear(x, weight)
        if weight.static_input:
            return static_int8.linear(x, weight)
        integers, token_scales = torch_npu.npu_dynamic_quant(x)
        product: Tensor = torch_npu.npu_quant_matmul(
            integers,
            weight.data,
            weight.scales,
            pertoken_scale=token_scales,
            bias=weight.bias,
            output_dtype=x.dtype,
        )
        return product

    def grouped_linear(self, rows: Tensor, ends: Tensor, stack: PackedWeight) -> Tensor:
        if stack.scales is None:
            return super().grouped_linear(rows, ends, stack)
        integers, token_scales = torch_npu.npu_dynamic_quant(rows)
        return grouped_int8(integers, token_scales, ends, stack, rows.dtype)

    def allocate_matrices(self, shape: StateShape) -> Tensor:
        return self.zeros((shape.slots, shape.value_heads, shape.value_size, shape.key_size), self.dtype)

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
        preflight.check_tensors(query, cache, step, _cache_layout(cache), self.dtype)
        query = query.contiguous()
        if cache.shape.head_size in _TND_HEAD_SIZES:
            return self._attend_rows(query, None, cache, step, slice(None), scale)
        return join(
            [
                self._attend_rows(run.rectangle(query), None, cache, step, run.rows, scale).flatten(0, 1)
                for run in equal_length_runs(step)
            ]
        )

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
                    self._attend_expanded(own, rope, _expand(up, cache, step, row), scale)
                    for own, rope, row in sequences
                ]
                continue
            absorbed = project_heads(query[run.tokens], up.query).contiguous()
            preflight.check_tensors(absorbed, cache, step, _cache_layout(cache), self.dtype)
            absorbed = absorbed.unflatten(0, (-1, run.query_len))
            latents = self._attend_rows(absorbed, own_rope, cache, step, run.rows, scale)
            outputs.append(project_heads(latents.flatten(0, 1), up.value))
        return join(outputs)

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
            sparse_mode=_CAUSAL_FROM_THE_END if masked else _NO_MASK,
            num_heads=query.shape[-2],
            num_key_value_heads=cache.shape.kv_heads,
            scale=scale,
        )[0]
        return output

    def _attend_expanded(
        self, query: Tensor, query_rope: Tensor, context: tuple[Tensor, Tensor, Tensor], scale: float
    ) -> Tensor:
        keys, key_ropes, values = context
        output: Tensor = torch_npu.npu_fused_infer_attention_score(
            query.contiguous(),
            keys,
            values,
            query_rope=query_rope,
            key_rope=key_ropes,
            input_layout="TND",
            actual_seq_lengths=[len(query)],
            actual_seq_lengths_kv=[len(keys)],
            atten_mask=self._mask,
            sparse_mode=_CAUSAL_FROM_THE_END,
            num_heads=query.shape[1],
            num_key_value_heads=query.shape[1],
            scale=scale,
        )[0]
        return output

    def attention_call(self, step: Step) -> tuple[Any, Any, Any]:
        """The fused call, with the step's query ends and context lengths in the form that it takes."""
        if self._attended is not None:
            self._attended.append(step)
        return (
            torch_npu.npu_fused_infer_attention_score,
            list(step.host_query_ends),
            list(step.host_context_lens),
        )

    def gated_delta_rule(self, heads: DeltaHeads, decay: Decay, matrices: Tensor, step: Step) -> Tensor:
        inputs, slots = recurrence.prepare(heads, decay), step.state_slots
        query, key, value = (x.to(self.dtype) for x in inputs[:3])
        common = {
            "beta": inputs.beta.to(self.dtype),
            "g": inputs.log_decay,
            "scale": key.shape[2] ** -0.5,
            "actual_seq_lengths": step.query_lens,
        }
        output: Tensor
        if len(query) == len(step.row_slots):
            output = torch_npu.npu_recurrent_gated_delta_rule(
                query, key, value, matrices, ssm_state_indices=step.row_slots, **common
            )
            return output
        output, latest = torch_npu.npu_chunk_gated_delta_rule(
            query, key, value, initial_state=matrices.index_select(0, slots), **common
        )
        self.write_rows(matrices, slots, latest)
        return output

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        # The call normalises sigmoid scores always, and softmax scores never.
        if routing.sigmoid and not routing.normalise:
            return super().route(logits, routing, bias)
        weights, ids, _ = torch_npu.npu_moe_gating_top_k(
            logits.float(),
            routing.top_k,
            bias=bias,
            k_group=routing.top_groups,
            group_count=routing.groups,
            group_select_mode=_GROUP_BY_BEST_TWO if routing.groups > 1 else 0,
            norm_type=int(routing.sigmoid),
            routed_scaling_factor=routing.scale if routing.sigmoid else 1.0,
        )
        return weights if routing.sigmoid else weigh(weights, routing), ids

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


def grouped_int8(
    rows: Tensor, token_scales: Tensor, ends: Tensor, stack: PackedWeight, dtype: torch.dtype
) -> Tensor:
    product: Tensor = torch_npu.npu_grouped_matmul(
        [rows],
        [stack.data],
        scale=[stack.scales],
        per_token_scale=[token_scales],
        group_list=ends,
        split_item=ONE_OUTPUT,
        group_type=BY_ROWS,
        output_dtype=dtype,
    )[0]
    return product


def _tiled(values: Tensor) -> Tensor:
    return values if any(width % _INT8_TILE for width in values.shape[-2:]) else to_nz(values)


def _cache_layout(cache: KvCache) -> tuple[int, ...]:
    shape = cache.shape
    return shape.blocks, shape.block_size, shape.kv_heads, shape.head_size


def _expand(up: LatentProjections, cache: KvCache, step: Step, row: int) -> tuple[Tensor, Tensor, Tensor]:
    """One sequence's keys, rotated keys and values, each [context, H, D]."""
    context = step.host_context_lens[row]
    blocks = step.block_table[row, : -(-context // cache.shape.block_size)]
    latents, ropes = (
        part.index_select(0, blocks).flatten(0, 1)[:context] for part in (cache.keys, cache.values)
    )
    keys, values = (
        (latents[:, 0] @ stack).transpose(0, 1).contiguous() for stack in (up.query.data.mT, up.value.data)
    )
    return keys, ropes.expand(-1, keys.shape[1], -1).contiguous(), values
