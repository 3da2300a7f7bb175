"""The A2's and A3's operators, as torchair can convert them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F  # noqa: N812
import torch_npu
from torch import Tensor
from torchair.ops import npu_fused_infer_attention_score, npu_fused_infer_attention_score_v2

from npu_runtime.platforms.ascend.aclnn_operators import AclnnOperators
from npu_runtime.platforms.ascend.int8_cache_reads import TokenRows
from npu_runtime.platforms.ascend.operators import AscendOperators, gather_and_weigh
from npu_runtime.platforms.linear import Linear
from npu_runtime.platforms.operands import Experts, KvCache, Matrix, PackedWeight, Routing
from npu_runtime.platforms.pytorch.operators import TorchOperators
from npu_runtime.step import SamplingBatch, Step


class TorchairOperators(AclnnOperators):
    """While a step is traced, replaces the calls that torchair cannot convert or keep static."""

    def place(self, constant: Tensor) -> Tensor:
        return _frozen(super().place(constant))

    def place_exact(self, constant: Tensor) -> Tensor:
        return _frozen(super().place_exact(constant))

    def pack_linear(self, weight: Matrix, bias: Tensor | None) -> Linear:
        layer = super().pack_linear(weight, bias)
        return replace(layer, weight=_frozen_weight(layer.weight))

    def pack_experts(self, matrices: Iterable[Matrix], count: int) -> PackedWeight:
        return _frozen_weight(super().pack_experts(matrices, count))

    def rotary(self, query: Tensor, key: Tensor, positions: Tensor, cos_sin: Tensor) -> tuple[Tensor, Tensor]:
        operators = AscendOperators if torch.compiler.is_compiling() else AclnnOperators
        return operators.rotary(self, query, key, positions, cos_sin)

    def scatter_kv(self, key: Tensor, value: Tensor, cache: KvCache, slots: Tensor) -> None:
        if not torch.compiler.is_compiling():
            return super().scatter_kv(key, value, cache, slots)
        # The torchair of torch-npu 2.10.0 converts the fused call only for caches in the NZ layout.
        places = _blocks_and_offsets(slots, cache)
        torch_npu.npu_scatter_nd_update_(cache.keys, places, key.contiguous())
        torch_npu.npu_scatter_nd_update_(cache.values, places, value.contiguous())
        return None

    def write_index_keys(self, keys: Tensor, cache: KvCache, slots: Tensor) -> None:
        if not torch.compiler.is_compiling():
            return super().write_index_keys(keys, cache, slots)
        # A write through a view would make the graph copy the whole cache.
        places = _blocks_and_offsets(slots, cache)
        torch_npu.npu_scatter_nd_update_(cache.index_keys, places, keys.contiguous())
        return None

    def top_k_top_p(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        operators = TorchOperators if torch.compiler.is_compiling() else AclnnOperators
        return operators.top_k_top_p(self, logits, batch)

    def write_rows(self, table: Tensor, rows: Tensor, values: Tensor) -> None:
        if not torch.compiler.is_compiling():
            return super().write_rows(table, rows, values)
        torch_npu.npu_scatter_nd_update_(table, rows[:, None], values.to(table.dtype).contiguous())
        return None

    def split(self, x: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
        operators = TorchOperators if torch.compiler.is_compiling() else AclnnOperators
        return operators.split(self, x, sizes)

    def route_by_softmax(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        if torch.compiler.is_compiling():
            return self.route_in_groups(logits, routing, None)
        return super().route_by_softmax(logits, routing)

    def softplus(self, x: Tensor) -> Tensor:
        return -F.logsigmoid(-x) if torch.compiler.is_compiling() else super().softplus(x)

    def combine(self, outputs: Tensor, places: Tensor, weights: Tensor, experts: Experts) -> Tensor:
        if not torch.compiler.is_compiling():
            return super().combine(outputs, places, weights, experts)
        is_held = places.view(weights.shape) >= 0
        return gather_and_weigh(outputs, places.masked_fill(places < 0, 0), weights, is_held)

    def attention_call(self, step: Step, with_sinks: bool = False) -> tuple[Any, Any, Any]:
        if not torch.compiler.is_compiling():
            return super().attention_call(step, with_sinks)
        # This form reads the lengths on the device, so that nothing in the graph changes between steps.
        call = npu_fused_infer_attention_score_v2 if with_sinks else npu_fused_infer_attention_score
        return call, step.query_ends.long(), step.context_lens.long()

    def token_attention_call(self, step: Step, rows: TokenRows, block_size: int) -> tuple[Any, Any]:
        if not torch.compiler.is_compiling():
            return super().token_attention_call(step, rows, block_size)
        return npu_fused_infer_attention_score, rows.context_lens.long()


def _blocks_and_offsets(slots: Tensor, cache: KvCache) -> Tensor:
    blocks = slots // cache.shape.block_size
    return torch.stack([blocks, slots - blocks * cache.shape.block_size], dim=1)


def _frozen(constant: Tensor) -> Tensor:
    """torchair hands a parameter's address to the graph once, and not at every step."""
    return torch.nn.Parameter(constant, requires_grad=False)


def _frozen_weight(weight: PackedWeight) -> PackedWeight:
    scales = None if weight.scales is None else _frozen(weight.scales)
    return replace(weight, data=_frozen(weight.data), scales=scales)
