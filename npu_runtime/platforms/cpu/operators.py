"""The operators on the native kernels, with arguments in the order of csrc/kernels.h.

Weights keep their format, and activations are float32. The KV cache and attention are in attention.py.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, cast

import numpy as np
import torch
from torch import Tensor

from npu_runtime.platforms.cpu.arguments import dense, indices, row_stride, weight_fields
from npu_runtime.platforms.cpu.attention import ATTENTION_OPERATORS, CpuAttention
from npu_runtime.platforms.cpu.library import Argument, KernelError, Kernels
from npu_runtime.platforms.cpu.lora import PackedSlots
from npu_runtime.platforms.cpu.memory import WeightArena
from npu_runtime.platforms.cpu.packing import LANES, PADDED_OUTPUTS, Packer, Panels, round_up
from npu_runtime.platforms.group import Group
from npu_runtime.platforms.host import map_zeros, release_pages
from npu_runtime.platforms.linear import Linear
from npu_runtime.platforms.lora import LoraShape, LoraSlots
from npu_runtime.platforms.operands import (
    ClampedSwiglu,
    Decay,
    DeltaHeads,
    Experts,
    Matrix,
    PackedWeight,
    RecurrentState,
    Routing,
    StateShape,
)
from npu_runtime.platforms.pytorch.recurrence import ChunkMasks, check_conv_layout
from npu_runtime.step import TOP_COLUMN, SamplingBatch, Step, TextStep

# Any other operator is inherited, and runs in PyTorch.
_NATIVE_OPERATORS = (
    "embed",
    "linear",
    "add_lora",
    "select_rows",
    "rms_norm",
    "add_rms_norm",
    "rms_norm_across",
    "layer_norm",
    "swiglu",
    "gate",
    "add",
    "rotary",
    "write_kv",
    "paged_attention",
    "latent_attention",
    "choose_positions",
    "sparse_attention",
    "causal_conv1d",
    "gated_delta_rule",
    "route",
    "experts",
    "top_k_top_p",
    "sample",
    "report",
    "add_layer_norm",
    "gelu",
    "packed_attention",
    "mean_rows",
)
# As `GeluKind` in csrc/kernels.h.
_NO_GELU, _EXACT_GELU, _TANH_GELU = range(3)


@dataclass(frozen=True)
class NativeLinear(Linear):
    """One kernel serves every format, which it reads from the weight's fields."""

    weight: Panels
    kernels: Kernels

    def __call__(self, x: Tensor) -> Tensor:
        return self.multiply(x)

    def multiply(self, x: Tensor, gated: bool = False, gelu: int = _NO_GELU) -> Tensor:
        weight = self.weight
        rows, width = x.shape
        if width != weight.in_features:
            raise KernelError(f"linear: the input has {width} features and the weight {weight.in_features}")
        out = self.kernels.activations.empty((rows, weight.out_features // (2 if gated else 1)))
        self.kernels.launch("linear", out, x, rows, row_stride(x), *weight.fields, self.bias, gated, gelu)
        return out


class CpuOperators(CpuAttention):
    calls: ClassVar[Mapping[str, tuple[str, ...]]] = dict.fromkeys(_NATIVE_OPERATORS, ("native kernel",))
    shared_layouts = (
        frozenset({"embed", "linear", "pack_embedding"}),
        ATTENTION_OPERATORS
        | {"pack_heads", "allocate_kv", "read_kv", "allocate_index_keys", "write_index_keys"},
        frozenset({"gated_delta_rule", "allocate_matrices"}),
        frozenset({"experts", "pack_experts"}),
        frozenset({"add_lora", "allocate_lora"}),
        frozenset({"top_k_top_p", "sample"}),
    )

    def __init__(self, kernels: Kernels, dtype: torch.dtype, rounds_inputs: bool = False) -> None:
        super().__init__(kernels, dtype, rounds_inputs)
        self._kernels = kernels
        self._weights = WeightArena()
        self._packer = Packer(kernels, self._weights, dtype, rounds_inputs)
        self._weight_dtype = dtype
        self._float32_packer = Packer(kernels, self._weights, torch.float32, rounds_inputs=False)
        self.most_in_features = 0
        # Made now, since a tensor that is first made during a capture holds no values outside its graph.
        self._chunk_masks = ChunkMasks.on(self.device)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return map_zeros(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)

    def place(self, constant: Tensor) -> Tensor:
        return self._weights.zeros(constant.shape, torch.float32).copy_(constant)

    def quantise(self, matrix: Tensor, bits: int) -> Matrix:
        # PyTorch's operators cannot read the kernels' own formats.
        if "linear" in self.calls and "experts" in self.calls:
            return self._packer.quantise(matrix, bits)
        return super().quantise(matrix, bits)

    def pack_linear(self, weight: Matrix, bias: Tensor | None) -> Linear:
        return self._linear(self._pack([weight], 1), bias)

    def pack_float32_linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return self._linear(self._float32_packer.pack([weight], 1), bias)

    def pack_tied_head(self, embedding: PackedWeight) -> Linear:
        return self._linear(cast(Panels, embedding), None)

    def _linear(self, weight: Panels, bias: Tensor | None) -> Linear:
        return NativeLinear(weight, None if bias is None else self.place(bias), self._kernels)

    def pack_experts(self, matrices: Iterable[Matrix], count: int) -> PackedWeight:
        return self._pack(matrices, count)

    def pack_heads(self, matrices: Iterable[Tensor], count: int) -> PackedWeight:
        return self._pack(matrices, count)

    def _pack(self, matrices: Iterable[Matrix], count: int) -> Panels:
        packed = self._packer.pack(matrices, count)
        self.most_in_features = max(self.most_in_features, packed.in_features)
        return packed

    def pack_embedding(self, weight: Matrix) -> PackedWeight:
        return self._pack([weight], 1)

    def allocate_lora(self, shape: LoraShape) -> LoraSlots:
        return PackedSlots.allocate(self._weights, shape, self._weight_dtype)

    def allocate_rows(self, *shape: int) -> Tensor:
        return self.zeros(shape, torch.float32)

    def allocate_matrices(self, shape: StateShape) -> Tensor:
        panels = round_up(shape.value_size, PADDED_OUTPUTS) // LANES
        # csrc/delta_rule.cpp keeps a scale in the extra row, so that it need not decay every element.
        return self.zeros((shape.slots, shape.value_heads, panels, shape.key_size + 1, LANES), torch.float32)

    def clear_state(self, state: RecurrentState, rows: slice) -> None:
        # torch would wake its own threads, which then spin on the kernels' cores.
        state.window.numpy()[rows] = 0
        state.matrices.numpy()[rows] = 0

    def copy_state(self, state: RecurrentState, source: slice, target: slice) -> None:
        for table in (state.window.numpy(), state.matrices.numpy()):
            table[target] = table[source]

    def discard_state(self, state: RecurrentState, slot: int) -> None:
        release_pages(state.window[slot])
        release_pages(state.matrices[slot])

    def embed(self, token_ids: Tensor, embedding: PackedWeight, scale: float = 1) -> Tensor:
        rows = token_ids.shape[0]
        out = self._empty((rows, embedding.in_features))
        self._launch("embed", out, indices(token_ids), rows, float(scale), *weight_fields(embedding))
        return out

    def add_lora(self, out: Tensor, x: Tensor, lora: LoraSlots, slots: Tensor) -> Tensor:
        assert isinstance(lora, PackedSlots)
        rows = len(slots)
        if (x.shape, out.shape) != ((rows, lora.shape.in_features), (rows, lora.shape.out_features)):
            raise KernelError(f"add_lora: {x.shape} and {out.shape} do not fit {rows} rows and {lora.shape}")
        self._launch("add_lora", out, x, indices(slots), rows, row_stride(out), row_stride(x), *lora.fields)
        return out

    def select_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        out = self._empty((rows.shape[0], x.shape[1]))
        self._launch("select_rows", out, dense(x), indices(rows), rows.shape[0], *x.shape)
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return self._normalise(x, None, weight, epsilon)

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        return self._normalise(x, dense(residual), weight, epsilon), residual

    def _normalise(self, x: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
        shape = x.shape
        out = self._empty(shape)
        sizes = (shape[0], row_stride(x), math.prod(shape[1:-1]), shape[-1])
        self._launch("rms_norm", out, x, residual, weight, *sizes, float(epsilon))
        return out

    def rms_norm_across(
        self, parts: Sequence[Tensor], weights: Sequence[Tensor], epsilon: float, group: Group
    ) -> list[Tensor]:
        rows = len(parts[0])
        own_means = self._empty((rows, len(parts)))
        for part, means in zip(parts, own_means.unbind(1), strict=True):
            self._launch("mean_square", means, part, rows, len(parts), row_stride(part), part.shape[1])
        outputs = []
        for part, weight, sums in zip(parts, weights, group.sum(own_means).unbind(1), strict=True):
            out = self._empty(part.shape)
            sizes = (rows, row_stride(part), sums.stride(0), part.shape[1], group.size)
            self._launch("normalise_by_means", out, part, weight, sums, *sizes, float(epsilon))
            outputs.append(out)
        return outputs

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        return self._layer_norm(x, None, weight, bias, epsilon)

    def add_layer_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, epsilon: float
    ) -> Tensor:
        return self._layer_norm(x, dense(residual), weight, bias, epsilon)

    def _layer_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor, epsilon: float
    ) -> Tensor:
        rows, width = x.shape
        out = self._empty(x.shape)
        self._launch("layer_norm", out, x, residual, weight, bias, rows, row_stride(x), width, float(epsilon))
        return out

    def gelu(self, x: Tensor, with_tanh: bool = False) -> Tensor:
        out = self._empty(x.shape)
        self._launch("gelu", out, dense(x), *x.shape, _TANH_GELU if with_tanh else _EXACT_GELU)
        return out

    def linear_gelu(self, x: Tensor, linear: Callable[[Tensor], Tensor], with_tanh: bool = False) -> Tensor:
        if isinstance(linear, NativeLinear) and "gelu" in self.calls:
            return linear.multiply(x, gelu=_TANH_GELU if with_tanh else _EXACT_GELU)
        return super().linear_gelu(x, linear, with_tanh)

    def mean_rows(self, x: Tensor, step: TextStep) -> Tensor:
        rows, width = x.shape
        out = self._empty((len(step.query_ends), width))
        self._launch("mean_rows", out, dense(x), indices(step.query_ends), rows, *out.shape)
        return out

    def swiglu(self, x: Tensor) -> Tensor:
        shape = (x.shape[0], x.shape[1] // 2)
        out = self._empty(shape)
        self._launch("swiglu", out, dense(x), *shape, *_activation_fields(None))
        return out

    def linear_swiglu(self, x: Tensor, gate_up: Callable[[Tensor], Tensor]) -> Tensor:
        if isinstance(gate_up, NativeLinear) and _can_gate(gate_up.weight) and "swiglu" in self.calls:
            return gate_up.multiply(x, gated=True)
        return super().linear_swiglu(x, gate_up)

    def gate(self, x: Tensor, gate: Tensor, silu: bool) -> Tensor:
        out = self._empty(x.shape)
        self._launch("gate", out, dense(x), gate, *x.shape, row_stride(gate), gate.shape[1], silu)
        return out

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        out = self._empty(x.shape)
        self._launch("add", out, dense(x), dense(y), *x.shape)
        return out

    def rotary(self, query: Tensor, key: Tensor, positions: Tensor, cos_sin: Tensor) -> tuple[Tensor, Tensor]:
        rows, query_heads, head_size = query.shape
        sizes = (rows, row_stride(query), row_stride(key), query_heads, key.shape[1], head_size)
        self._launch("rotary", query, key, indices(positions), cos_sin, *sizes, *cos_sin.shape)
        return query, key

    def causal_conv1d(self, x: Tensor, weight: Tensor, window: Tensor, step: Step) -> Tensor:
        check_conv_layout(x, weight, window, len(step.positions))
        out = self._empty(x.shape)
        sizes = (row_stride(x), x.shape[1], len(weight))
        self._launch("causal_conv1d", out, x, dense(weight), window, *sizes, *_batch_fields(step, window))
        return out

    def gated_delta_rule(self, heads: DeltaHeads, decay: Decay, matrices: Tensor, step: Step) -> Tensor:
        out = self._empty(heads.value.shape)
        tensors = (out, *heads, decay.rate, decay.bias, matrices)
        sizes = (*map(row_stride, heads), *heads.key.shape[1:], *heads.value.shape[1:])
        self._launch("gated_delta_rule", *tensors, *sizes, *_batch_fields(step, matrices))
        return out

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        shape = (len(logits), routing.top_k)
        weights, ids = self._empty(shape), self._empty(shape, np.int32)
        scoring = (routing.experts, routing.top_k, routing.sigmoid, routing.normalise)
        rules = (*scoring, routing.groups, routing.top_groups, float(routing.scale))
        self._launch("route", weights, ids, logits, bias, len(logits), row_stride(logits), *rules)
        return weights, ids

    def experts(self, x: Tensor, weights: Tensor, ids: Tensor, experts: Experts) -> Tensor:
        out = self._empty(x.shape)
        inner_copies = 1 if _can_gate(experts.gate_up) else 3
        workspace = self._empty((ids.numel(), x.shape[1] + inner_copies * experts.down.in_features))
        tensors = (out, dense(x), dense(weights), indices(ids), workspace)
        stacks = (*weight_fields(experts.gate_up), *weight_fields(experts.down))
        sizes = (*ids.shape, experts.held.start, len(experts.held))
        biases = (None if bias is None else dense(bias) for bias in (experts.gate_up_bias, experts.down_bias))
        self._launch("experts", *tensors, *sizes, *stacks, *biases, *_activation_fields(experts.clamp))
        return out

    def write_rows(self, table: Tensor, rows: Tensor, values: Tensor) -> None:
        self._copy_rows(table.view(len(table), -1), values.contiguous().view(len(rows), -1), indices(rows))

    def copy_rows(self, target: Tensor, x: Tensor) -> None:
        if x.shape != target.shape:
            raise KernelError(f"copy_rows: {x.shape} does not fit {target.shape}")
        self._launch("copy_rows", target, x, None, *x.shape, len(x), row_stride(target), row_stride(x))

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        widths = [part.shape[1] for part in parts]
        out = self._empty(
            (len(parts[0]), sum(widths)), np.int32 if parts[0].dtype == torch.int32 else np.float32
        )
        for columns, part in zip(out.split_with_sizes(widths, dim=1), parts, strict=True):
            self._copy_rows(columns, dense(part, out.dtype), None)
        return out

    def _copy_rows(self, out: Tensor, x: Tensor, targets: Tensor | None) -> None:
        self._launch("copy_rows", out, x, targets, *x.shape, len(out), out.stride(0), x.stride(0))

    def tally(self, counts: Tensor, ids: Tensor) -> None:
        self._launch("tally", counts, indices(ids), len(ids), len(counts))

    def likeliest(self, logits: Tensor, token_ids: Tensor | None) -> Tensor:
        out = self._empty(logits.shape[:1], np.int32)
        self._launch("likeliest", out, dense(logits), token_ids, *logits.shape)
        return out

    def guess(self, logits: Tensor, token_ids: Tensor | None) -> Tensor:
        out = self._empty((len(logits), 2))
        self._launch("guess", out, dense(logits), token_ids, *logits.shape)
        return out

    def accept(self, token_ids: Tensor, sampled: Tensor, depth: int) -> Tensor:
        out = self._empty(sampled.shape, np.int32)
        self._launch("accept", out, indices(token_ids), indices(sampled), len(out), len(token_ids), depth)
        return out

    def fill_in(self, token_ids: Tensor, sampled: Tensor) -> Tensor:
        out = self._empty(token_ids.shape, np.int32)
        self._launch("fill_in", out, indices(token_ids), indices(sampled), len(out), len(sampled))
        return out

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        tokens = self._empty(logits.shape[:1], np.int32)
        bans = (batch.ban_rows, batch.ban_until)
        integers = map(
            indices, (batch.seats, batch.lengths, batch.prompt_lens, *bans, batch.top_k, batch.num_biases)
        )
        shaping = (batch.temperature, batch.top_p, batch.min_p)
        floats = map(dense, (*shaping, batch.repetition, batch.presence, batch.frequency, batch.uniform))
        tables = (batch.history, batch.banned, *batch.history.shape, len(batch.banned))
        biases = (batch.bias_ids, batch.biases, batch.biases.shape[1])
        self._launch("sample", tokens, dense(logits), *logits.shape, *integers, *floats, *tables, *biases)
        return tokens

    def report(self, logits: Tensor, tokens: Tensor, batch: SamplingBatch) -> Tensor:
        out = self._empty((logits.shape[0], TOP_COLUMN + 2 * batch.max_logprobs))
        counts = indices(batch.num_logprobs)
        self._launch("report", out, dense(logits), indices(tokens), counts, *logits.shape, batch.max_logprobs)
        return out


def _can_gate(gate_up: PackedWeight) -> bool:
    """Whether the matmul can apply SwiGLU itself, as in csrc/product.h."""
    return gate_up.out_features % PADDED_OUTPUTS == 0


def _activation_fields(clamp: ClampedSwiglu | None) -> tuple[Argument, ...]:
    return (False, 0.0, 0.0) if clamp is None else (True, float(clamp.alpha), float(clamp.limit))


def _batch_fields(step: Step, state: Tensor) -> tuple[Argument, ...]:
    sizes = (len(step.positions), len(step.query_ends), len(state), step.verified_tokens)
    token_slots = indices(step.row_slots) if step.depth else None
    return (indices(step.query_ends), indices(step.state_slots), token_slots, *sizes)
