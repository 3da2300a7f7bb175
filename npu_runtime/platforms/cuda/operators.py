"""The reference operators, with torch's fused calls where it has them."""

from collections.abc import Mapping
from typing import ClassVar

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from npu_runtime.platforms.operators import Operators


class CudaOperators(Operators):
    calls: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "rms_norm": ("rms_norm",),
        "paged_attention": ("scaled_dot_product_attention",),
    }
    shared_layouts = (frozenset({"paged_attention", "attend"}),)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return F.rms_norm(x, weight.shape, weight, epsilon)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, future: Tensor, scale: float) -> Tensor:
        _, num_queries, heads, _ = queries.shape
        kv_heads = keys.shape[2]
        # The kernels that take a mask want equal head counts, so a group's heads become more queries.
        grouped = queries.unflatten(2, (kv_heads, -1)).permute(0, 2, 3, 1, 4).flatten(2, 3)
        visible = torch.logical_not(future).repeat(1, heads // kv_heads, 1).unsqueeze(1)
        # The mask is added to the scores, which would not remove a stale NaN.
        keys = keys.masked_fill(future[:, -1, :, None, None], 0)
        output = F.scaled_dot_product_attention(
            grouped, keys.transpose(1, 2), values.transpose(1, 2), visible, scale=scale
        )
        return torch.unflatten(output, 2, (-1, num_queries)).permute(0, 3, 1, 2, 4).flatten(2, 3)
