"""The reference operators, with torch's fused calls where it has them."""

from collections.abc import Mapping
from typing import ClassVar

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from npu_runtime.platforms.operands import Experts, PackedWeight
from npu_runtime.platforms.pytorch.attention import DenseAttention
from npu_runtime.platforms.pytorch.mixture import weighted_sum
from npu_runtime.platforms.pytorch.operators import TorchOperators

# `grouped_mm` takes rows that start on 16 bytes.
_WIDTH_STEP = 8


class _FusedAttention(DenseAttention):
    def convert(self, context: Tensor) -> Tensor:
        return context

    def held_scores(self, heads: int, kv_heads: int) -> int:
        # The fused call holds only its mask.
        return heads // kv_heads

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, hidden: Tensor, scale: float) -> Tensor:
        _, num_queries, heads, _ = queries.shape
        kv_heads = keys.shape[2]
        # The kernels that take a mask want equal head counts, so a group's heads become more queries.
        grouped = queries.unflatten(2, (kv_heads, -1)).permute(0, 2, 3, 1, 4).flatten(2, 3)
        visible = torch.logical_not(hidden).repeat(1, heads // kv_heads, 1).unsqueeze(1)
        output = F.scaled_dot_product_attention(
            grouped, keys.transpose(1, 2), values.transpose(1, 2), visible, scale=scale
        )
        return torch.unflatten(output, 2, (-1, num_queries)).permute(0, 3, 1, 2, 4).flatten(2, 3)


class CudaOperators(TorchOperators):
    calls: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "rms_norm": ("rms_norm",),
        "paged_attention": ("scaled_dot_product_attention",),
        "latent_attention": ("scaled_dot_product_attention",),
        "sparse_attention": ("scaled_dot_product_attention",),
        "packed_attention": ("scaled_dot_product_attention",),
        "experts": ("grouped_mm",),
    }
    shared_layouts: ClassVar[tuple[frozenset[str], ...]] = (
        frozenset(
            {"paged_attention", "latent_attention", "sparse_attention", "packed_attention", "dense_attention"}
        ),
    )
    dense_attention = _FusedAttention()

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return F.rms_norm(x, weight.shape, weight, epsilon)

    def experts(self, x: Tensor, weights: Tensor, ids: Tensor, experts: Experts) -> Tensor:
        quantised = experts.gate_up.scales is not None or experts.down.scales is not None
        if quantised or x.shape[1] % _WIDTH_STEP or experts.down.in_features % _WIDTH_STEP:
            return super().experts(x, weights, ids, experts)
        count, local_ids = len(experts.held), ids - experts.held.start
        held = (local_ids >= 0) & (local_ids < count)
        # The choices of other ranks' experts sort last, past the end of every group.
        in_order, order = local_ids.masked_fill(~held, count).flatten().sort()
        groups = torch.arange(count, dtype=torch.int32, device=x.device)
        ends = torch.searchsorted(in_order, groups, right=True, out_int32=True)
        rows = x.index_select(0, order // ids.shape[1])

        def project(rows: Tensor, stack: PackedWeight, bias: Tensor | None) -> Tensor:
            outputs = F.grouped_mm(rows, stack.data, offs=ends)
            return outputs if bias is None else outputs + bias.index_select(0, in_order.clamp(max=count - 1))

        hidden = self.activation_of(experts)(project(rows, experts.gate_up, experts.gate_up_bias))
        outputs = project(hidden, experts.down, experts.down_bias).index_select(0, order.argsort())
        return weighted_sum(outputs.view(*ids.shape, -1), weights, held)
