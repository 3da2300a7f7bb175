"""The operators on our own GPU kernels. They keep the layouts of the reference, so each can fall back."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from npu_runtime.platforms.cuda.kernels import (
    attention,
    kv_cache,
    matmul,
    mixture,
    recurrence,
    rowwise,
    sampling,
)
from npu_runtime.platforms.cuda.kernels.launches import Chip
from npu_runtime.platforms.cuda.operators import CudaOperators
from npu_runtime.platforms.linear import Linear
from npu_runtime.platforms.operands import (
    Decay,
    DeltaHeads,
    Experts,
    KvCache,
    LatentProjections,
    Matrix,
    Routing,
)
from npu_runtime.platforms.pytorch.attention import project_heads
from npu_runtime.platforms.pytorch.recurrence import check_conv_layout
from npu_runtime.step import SamplingBatch, Step, TextStep


@dataclass(frozen=True)
class _QuantisedLinear(Linear):
    chip: Chip

    def __call__(self, x: Tensor) -> Tensor:
        return matmul.multiply(self.chip, x, self.weight, self.bias)


class KernelOperators(CudaOperators):
    calls: ClassVar[Mapping[str, tuple[str, ...]]] = {
        **dict.fromkeys(("rms_norm", "add_rms_norm"), ("kernels.rms_norm",)),
        **dict.fromkeys(("swiglu", "gate"), ("kernels.gate",)),
        **dict.fromkeys(("paged_attention", "latent_attention", "packed_attention"), ("kernels.attend",)),
        "rotary": ("kernels.rotate",),
        "write_kv": ("kernels.write",),
        "sparse_attention": CudaOperators.calls["sparse_attention"],
        "causal_conv1d": ("kernels.convolve",),
        "gated_delta_rule": ("kernels.delta_rule",),
        "route": ("kernels.route",),
        "experts": ("kernels.group", "kernels.multiply", "kernels.add_up"),
        "top_k_top_p": ("kernels.find_floors",),
        "sample": ("kernels.draw",),
    }
    int8_calls: ClassVar[Mapping[str, tuple[str, ...]]] = {"linear": ("kernels.multiply",)}
    int4_calls = int8_calls
    shared_layouts = (frozenset({"sparse_attention", "dense_attention"}), frozenset({"sample", "draw"}))

    @cached_property
    def chip(self) -> Chip:
        return Chip.of(self.device.index)

    def pack_linear(self, weight: Matrix, bias: Tensor | None) -> Linear:
        plain = super().pack_linear(weight, bias)
        if isinstance(weight, Tensor) or not matmul.can_multiply(plain.weight):
            return plain
        return _QuantisedLinear(plain.weight, plain.bias, self.chip)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return rowwise.rms_norm(x, None, weight, epsilon)[0]

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        return rowwise.rms_norm(x, residual, weight, epsilon)

    def swiglu(self, x: Tensor) -> Tensor:
        return rowwise.swiglu(x)

    def gate(self, x: Tensor, gate: Tensor, silu: bool) -> Tensor:
        return rowwise.gate(x, gate, silu)

    def rotary(self, query: Tensor, key: Tensor, positions: Tensor, cos_sin: Tensor) -> tuple[Tensor, Tensor]:
        rowwise.rotate_in_place(query, key, positions, cos_sin)
        return query, key

    def write_kv(self, key: Tensor, value: Tensor, cache: KvCache, slots: Tensor) -> None:
        if cache.calibration is None:
            kv_cache.write(key, value, cache, slots)
        else:
            super().write_kv(key, value, cache, slots)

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
        if cache.calibration is not None:
            return super().paged_attention(query, key, value, cache, step, scale, sinks)
        return attention.attend(self.chip, query, _cached_context(cache, step), scale, sinks)

    def latent_attention(
        self,
        query: Tensor,
        query_rope: Tensor,
        up: LatentProjections,
        cache: KvCache,
        step: Step,
        scale: float,
    ) -> Tensor:
        absorbed = torch.cat([project_heads(query, up.query), query_rope], dim=-1)
        latents = attention.attend(self.chip, absorbed, _cached_context(cache, step), scale)
        return project_heads(latents, up.value)

    def packed_attention(
        self, query: Tensor, key: Tensor, value: Tensor, step: TextStep, scale: float, is_causal: bool
    ) -> Tensor:
        context = attention.Context(
            key, value, step.query_ends, step.host_query_ends, step.query_lens, is_causal=is_causal
        )
        return attention.attend(self.chip, query, context, scale)

    def causal_conv1d(self, x: Tensor, weight: Tensor, window: Tensor, step: Step) -> Tensor:
        check_conv_layout(x, weight, window, len(step.positions))
        return recurrence.causal_conv1d(x, weight, window, step)

    def gated_delta_rule(self, heads: DeltaHeads, decay: Decay, matrices: Tensor, step: Step) -> Tensor:
        return recurrence.gated_delta_rule(heads, decay, matrices, step)

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        return mixture.route(logits, routing, bias)

    def experts(self, x: Tensor, weights: Tensor, ids: Tensor, experts: Experts) -> Tensor:
        if matmul.can_multiply(experts.gate_up) and matmul.can_multiply(experts.down):
            return mixture.run_experts(self.chip, x, weights, ids, experts)
        # Only quantised weights come here, which `grouped_mm` does not take.
        return super().experts(x, weights, ids, experts)

    def top_k_top_p(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        return sampling.top_k_top_p(logits, batch)

    def draw(self, logits: Tensor, uniform: Tensor) -> Tensor:
        return sampling.draw(logits, uniform)


def _cached_context(cache: KvCache, step: Step) -> attention.Context:
    return attention.Context(
        cache.keys.flatten(0, 1),
        cache.values.flatten(0, 1),
        step.query_ends,
        step.host_query_ends,
        step.context_lens,
        step.block_table,
        cache.shape.block_size,
        cache.key_scales,
        cache.value_scales,
        step.window,
        step.host_context_lens,
        is_latent=bool(cache.shape.rope_size),
    )
