"""Grouped-query attention over the paged cache."""

from dataclasses import dataclass

from torch import Tensor

from npu_runtime.layers.norm import RmsNorm
from npu_runtime.layers.weights import Weights
from npu_runtime.platforms.operators import KvCache
from npu_runtime.step import Step


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_size: int
    qkv_bias: bool
    output_bias: bool
    qk_norm: bool


class Attention:
    def __init__(
        self, weights: Weights, spec: AttentionSpec, hidden_size: int, epsilon: float, cos_sin: Tensor
    ) -> None:
        self._ops = weights.ops
        self._head_counts = [spec.heads, spec.kv_heads, spec.kv_heads]
        self._head_size = spec.head_size
        self._cos_sin = cos_sin
        query_width, kv_width = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
        widths = {"q_proj": query_width, "k_proj": kv_width, "v_proj": kv_width}
        self._qkv = weights.linear(widths, hidden_size, spec.qkv_bias)
        self._output = weights.linear({"o_proj": hidden_size}, query_width, spec.output_bias)
        norm_names = ("q_norm", "k_norm") if spec.qk_norm else ()
        self._qk_norms = [RmsNorm(weights.under(name), spec.head_size, epsilon) for name in norm_names]

    def __call__(self, x: Tensor, cache: KvCache, step: Step) -> Tensor:
        ops = self._ops
        heads = ops.linear(x, self._qkv).view(x.shape[0], -1, self._head_size)
        query, key, value = heads.split_with_sizes(self._head_counts, dim=1)
        if self._qk_norms:
            query, key = self._qk_norms[0](query), self._qk_norms[1](key)
        query, key = ops.rotary(query, key, step.positions, self._cos_sin)
        ops.write_kv(key, value, cache, step.slots)
        attended = ops.paged_attention(query, key, value, cache, step, self._head_size**-0.5)
        return ops.linear(attended.flatten(1), self._output)
