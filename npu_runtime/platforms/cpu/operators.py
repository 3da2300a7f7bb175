"""The operators on the native kernels, with arguments in the order of csrc/kernels.h.

Weights keep their dtype, int8 included, and activations are float32.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from npu_runtime.platforms.cpu.library import (
    ELEMENT_CODES,
    ROUNDING_BFLOAT16_CODE,
    Argument,
    KernelError,
    Kernels,
)
from npu_runtime.platforms.cpu.memory import WeightArena
from npu_runtime.platforms.host import map_zeros, release_pages
from npu_runtime.platforms.linear import Linear
from npu_runtime.platforms.operands import (
    CacheShape,
    Decay,
    DeltaHeads,
    Experts,
    Int8Matrix,
    KvCache,
    LatentProjections,
    Matrix,
    PackedWeight,
    RecurrentState,
    Routing,
    StateShape,
)
from npu_runtime.platforms.pytorch.operators import TorchOperators
from npu_runtime.platforms.pytorch.recurrence import ChunkMasks, check_conv_layout
from npu_runtime.step import TOP_COLUMN, SamplingBatch, Step

LANES = 16
_TILE_COLUMNS = 4 * LANES
_GROUP = 32
_KERNEL_CACHE_DIMENSIONS = 5
# Any other operator is inherited, and runs in PyTorch.
_NATIVE_OPERATORS = (
    "embed",
    "linear",
    "select_rows",
    "rms_norm",
    "add_rms_norm",
    "swiglu",
    "gate",
    "add",
    "rotary",
    "write_kv",
    "paged_attention",
    "latent_attention",
    "causal_conv1d",
    "gated_delta_rule",
    "route",
    "experts",
    "top_k_top_p",
    "sample",
    "report",
)


@dataclass(frozen=True)
class NativeLinear(Linear):
    """One kernel serves floats and int8, and reads the format from `weight_fields`."""

    kernels: Kernels
    weight_fields: tuple[Argument, ...]

    def __call__(self, x: Tensor) -> Tensor:
        weight = self.weight
        rows, width = x.shape
        if width != weight.in_features:
            raise KernelError(f"linear: the input has {width} features and the weight {weight.in_features}")
        out = self.kernels.activations.empty((rows, weight.out_features))
        self.kernels.launch("linear", out, x, rows, _row_stride(x), *self.weight_fields, self.bias)
        return out


class CpuOperators(TorchOperators):
    calls: ClassVar[Mapping[str, tuple[str, ...]]] = dict.fromkeys(_NATIVE_OPERATORS, ("native kernel",))
    shared_layouts = (
        frozenset({"embed", "linear", "pack_embedding"}),
        frozenset(
            {"write_kv", "paged_attention", "latent_attention", "pack_heads", "allocate_kv", "read_kv"}
        ),
        frozenset({"gated_delta_rule", "allocate_matrices"}),
        frozenset({"experts", "pack_experts"}),
        frozenset({"top_k_top_p", "sample"}),
    )

    def __init__(self, kernels: Kernels, dtype: torch.dtype, rounds_inputs: bool = False) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self._weight_codes = ELEMENT_CODES | (
            {torch.bfloat16: ROUNDING_BFLOAT16_CODE} if rounds_inputs else {}
        )
        self._kernels = kernels
        self._launch = kernels.launch
        self._empty = kernels.activations.empty
        self._weights = WeightArena()
        self.most_in_features = 0
        # Made now, since a tensor that is first made during a capture holds no values outside its graph.
        self._chunk_masks = ChunkMasks.on(self.device)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return map_zeros(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)

    def place(self, constant: Tensor) -> Tensor:
        return self._weights.zeros(constant.shape, torch.float32).copy_(constant)

    def pack_linear(self, weight: Matrix, bias: Tensor | None) -> Linear:
        packed = self._pack([weight], 1)
        bias = None if bias is None else self.place(bias)
        return NativeLinear(packed, bias, self._kernels, self._weight_fields(packed))

    def pack_tied_head(self, embedding: PackedWeight) -> Linear:
        return NativeLinear(embedding, None, self._kernels, self._weight_fields(embedding))

    def pack_experts(self, matrices: Iterable[Matrix], count: int) -> PackedWeight:
        return self._pack(matrices, count)

    def pack_heads(self, matrices: Iterable[Tensor], count: int) -> PackedWeight:
        return self._pack(matrices, count)

    def _pack(self, matrices: Iterable[Matrix], count: int) -> PackedWeight:
        scales = []
        for index, matrix in enumerate(matrices):
            if isinstance(matrix, Int8Matrix):
                scales.append(matrix.scales)
            plain = (matrix.values if isinstance(matrix, Int8Matrix) else matrix.to(self.dtype)).contiguous()
            outputs, inputs = plain.shape
            if index == 0:
                panels, depth = (outputs + -outputs % _TILE_COLUMNS) // LANES, inputs + -inputs % _GROUP
                data = self._weights.zeros((count, panels, depth, LANES), plain.dtype)
            self._launch(
                "pack", data[index], _dense(plain, data.dtype), ELEMENT_CODES[data.dtype], *plain.shape
            )
        self.most_in_features = max(self.most_in_features, inputs)
        return PackedWeight(data, outputs, inputs, self.place(torch.stack(scales)) if scales else None)

    def _weight_fields(self, weight: PackedWeight) -> tuple[Argument, ...]:
        code = self._weight_codes[weight.data.dtype]
        return weight.data, weight.scales, code, weight.out_features, weight.in_features

    def pack_embedding(self, weight: Matrix) -> PackedWeight:
        return self._pack([weight], 1)

    def allocate_kv(self, shape: CacheShape) -> KvCache:
        # float16 keeps three more bits than bfloat16, and keys and values do not need the range.
        dtype = torch.float32 if self.dtype == torch.float32 else torch.float16
        outer = (shape.kv_heads, shape.blocks)
        keys = self.zeros(
            (*outer, shape.block_size // LANES, shape.head_size + shape.rope_size, LANES), dtype
        )
        if shape.rope_size:
            return KvCache(keys, torch.empty(0, dtype=dtype), shape)
        values = self.zeros((*outer, -(-shape.head_size // LANES), shape.block_size, LANES), dtype)
        return KvCache(keys, values, shape)

    def allocate_rows(self, *shape: int) -> Tensor:
        return self.zeros(shape, torch.float32)

    def allocate_matrices(self, shape: StateShape) -> Tensor:
        panels = (shape.value_size + -shape.value_size % _TILE_COLUMNS) // LANES
        return self.zeros((shape.slots, shape.value_heads, panels, shape.key_size, LANES), torch.float32)

    def clear_state(self, state: RecurrentState, rows: slice) -> None:
        # torch would wake its own threads, which then spin on the kernels' cores.
        state.window.numpy()[rows] = 0
        state.matrices.numpy()[rows] = 0

    def copy_state(self, state: RecurrentState, source: slice, target: slice) -> None:
        for table in (state.window.numpy(), state.matrices.numpy()):
            table[target] = table[source]

    def discard_blocks(self, cache: KvCache, blocks: slice) -> None:
        for tensor in (cache.keys, cache.values):
            # The kernels' layout has the heads first, and the fallback's has the blocks first.
            for part in tensor.unbind() if tensor.dim() == _KERNEL_CACHE_DIMENSIONS else [tensor]:
                release_pages(part[blocks])

    def discard_state(self, state: RecurrentState, slot: int) -> None:
        release_pages(state.window[slot])
        release_pages(state.matrices[slot])

    def embed(self, token_ids: Tensor, embedding: PackedWeight, scale: float = 1) -> Tensor:
        rows = token_ids.shape[0]
        out = self._empty((rows, embedding.in_features))
        self._launch("embed", out, _indices(token_ids), rows, float(scale), *self._weight_fields(embedding))
        return out

    def select_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        out = self._empty((rows.shape[0], x.shape[1]))
        self._launch("select_rows", out, _dense(x), _indices(rows), rows.shape[0], *x.shape)
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return self._normalise(x, None, weight, epsilon)

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        return self._normalise(x, _dense(residual), weight, epsilon), residual

    def _normalise(self, x: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
        shape = x.shape
        out = self._empty(shape)
        sizes = (shape[0], _row_stride(x), math.prod(shape[1:-1]), shape[-1])
        self._launch("rms_norm", out, x, residual, weight, *sizes, float(epsilon))
        return out

    def swiglu(self, x: Tensor) -> Tensor:
        shape = (x.shape[0], x.shape[1] // 2)
        out = self._empty(shape)
        self._launch("swiglu", out, _dense(x), *shape)
        return out

    def gate(self, x: Tensor, gate: Tensor, silu: bool) -> Tensor:
        out = self._empty(x.shape)
        self._launch("gate", out, _dense(x), gate, *x.shape, _row_stride(gate), gate.shape[1], silu)
        return out

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        out = self._empty(x.shape)
        self._launch("add", out, _dense(x), _dense(y), *x.shape)
        return out

    def rotary(self, query: Tensor, key: Tensor, positions: Tensor, cos_sin: Tensor) -> tuple[Tensor, Tensor]:
        rows, query_heads, head_size = query.shape
        sizes = (rows, _row_stride(query), _row_stride(key), query_heads, key.shape[1], head_size)
        self._launch("rotary", query, key, _indices(positions), cos_sin, *sizes, *cos_sin.shape)
        return query, key

    def write_kv(self, key: Tensor, value: Tensor, cache: KvCache, slots: Tensor) -> None:
        sizes = (key.shape[0], _row_stride(key), _row_stride(value))
        self._launch("write_kv", key, value, _indices(slots), *sizes, *_cache_fields(cache))

    def read_kv(self, cache: KvCache, block_table: Tensor) -> tuple[Tensor, Tensor]:
        keys = cache.keys[:, block_table].permute(1, 2, 3, 5, 0, 4).flatten(1, 3)
        if cache.shape.rope_size:
            return keys[..., : cache.shape.head_size], keys[..., cache.shape.head_size :]
        values = cache.values[:, block_table].permute(1, 2, 4, 0, 3, 5).flatten(4).flatten(1, 2)
        return keys, values[..., : cache.shape.head_size]

    def paged_attention(
        self, query: Tensor, key: Tensor, value: Tensor, cache: KvCache, step: Step, scale: float
    ) -> Tensor:
        return self._attend(query, None, cache, step, scale)

    def latent_attention(
        self,
        query: Tensor,
        query_rope: Tensor,
        up: LatentProjections,
        cache: KvCache,
        step: Step,
        scale: float,
    ) -> Tensor:
        # Prompts are absorbed too, so that a token's result does not depend on its chunk.
        latents = self._attend(self._project_heads(query, up.query), query_rope, cache, step, scale)
        return self._project_heads(latents, up.value)

    def _attend(self, query: Tensor, rope: Tensor | None, cache: KvCache, step: Step, scale: float) -> Tensor:
        rows, heads, _ = query.shape
        out = self._empty(query.shape)
        tables = map(_indices, (step.query_ends, step.context_lens, step.block_table))
        strides = (_row_stride(query), 0 if rope is None else _row_stride(rope))
        sizes = (rows, *strides, heads, *step.block_table.shape, step.window)
        self._launch(
            "paged_attention", out, query, rope, *tables, *sizes, float(scale), *_cache_fields(cache)
        )
        return out

    def _project_heads(self, x: Tensor, stack: PackedWeight) -> Tensor:
        rows, heads, _ = x.shape
        out = self._empty((rows, heads, stack.out_features))
        self._launch("head_linear", out, x, rows, _row_stride(x), heads, *self._weight_fields(stack))
        return out

    def causal_conv1d(self, x: Tensor, weight: Tensor, window: Tensor, step: Step) -> Tensor:
        check_conv_layout(x, weight, window, len(step.positions))
        out = self._empty(x.shape)
        sizes = (_row_stride(x), x.shape[1], len(weight))
        self._launch("causal_conv1d", out, x, _dense(weight), window, *sizes, *_batch_fields(step, window))
        return out

    def gated_delta_rule(self, heads: DeltaHeads, decay: Decay, matrices: Tensor, step: Step) -> Tensor:
        out = self._empty(heads.value.shape)
        tensors = (out, *heads, decay.rate, decay.bias, matrices)
        sizes = (*map(_row_stride, heads), *heads.key.shape[1:], *heads.value.shape[1:])
        self._launch("gated_delta_rule", *tensors, *sizes, *_batch_fields(step, matrices))
        return out

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        shape = (len(logits), routing.top_k)
        weights, ids = self._empty(shape), self._empty(shape, np.int32)
        scoring = (routing.experts, routing.top_k, routing.sigmoid, routing.normalise)
        rules = (*scoring, routing.groups, routing.top_groups, float(routing.scale))
        self._launch("route", weights, ids, logits, bias, len(logits), _row_stride(logits), *rules)
        return weights, ids

    def experts(self, x: Tensor, weights: Tensor, ids: Tensor, experts: Experts) -> Tensor:
        out = self._empty(x.shape)
        workspace = self._empty((ids.numel(), x.shape[1] + 3 * experts.down.in_features))
        tensors = (out, _dense(x), _dense(weights), _indices(ids), workspace)
        stacks = (*self._weight_fields(experts.gate_up), *self._weight_fields(experts.down))
        self._launch("experts", *tensors, *ids.shape, experts.held.start, len(experts.held), *stacks)
        return out

    def write_rows(self, table: Tensor, rows: Tensor, values: Tensor) -> None:
        self._copy_rows(table.view(len(table), -1), values.contiguous().view(len(rows), -1), _indices(rows))

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        widths = [part.shape[1] for part in parts]
        out = self._empty(
            (len(parts[0]), sum(widths)), np.int32 if parts[0].dtype == torch.int32 else np.float32
        )
        for columns, part in zip(out.split_with_sizes(widths, dim=1), parts, strict=True):
            self._copy_rows(columns, _dense(part, out.dtype), None)
        return out

    def _copy_rows(self, out: Tensor, x: Tensor, targets: Tensor | None) -> None:
        self._launch("copy_rows", out, x, targets, *x.shape, len(out), out.stride(0), x.stride(0))

    def tally(self, counts: Tensor, ids: Tensor) -> None:
        self._launch("tally", counts, _indices(ids), len(ids), len(counts))

    def likeliest(self, logits: Tensor, token_ids: Tensor | None) -> Tensor:
        out = self._empty(logits.shape[:1], np.int32)
        self._launch("likeliest", out, _dense(logits), token_ids, *logits.shape)
        return out

    def accept(self, token_ids: Tensor, sampled: Tensor, depth: int) -> Tensor:
        out = self._empty(sampled.shape, np.int32)
        self._launch("accept", out, _indices(token_ids), _indices(sampled), len(out), depth)
        return out

    def fill_in(self, token_ids: Tensor, sampled: Tensor) -> Tensor:
        out = self._empty(token_ids.shape, np.int32)
        self._launch("fill_in", out, _indices(token_ids), _indices(sampled), len(out), len(sampled))
        return out

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        tokens = self._empty(logits.shape[:1], np.int32)
        integers = map(
            _indices,
            (batch.seats, batch.lengths, batch.prompt_lens, batch.ban_until, batch.top_k, batch.num_biases),
        )
        shaping = (batch.temperature, batch.top_p, batch.min_p)
        floats = map(_dense, (*shaping, batch.repetition, batch.presence, batch.frequency, batch.uniform))
        tables = (batch.history, batch.banned, *batch.history.shape)
        biases = (batch.bias_ids, batch.biases, batch.biases.shape[1])
        self._launch("sample", tokens, _dense(logits), *logits.shape, *integers, *floats, *tables, *biases)
        return tokens

    def report(self, logits: Tensor, tokens: Tensor, batch: SamplingBatch) -> Tensor:
        out = self._empty((logits.shape[0], TOP_COLUMN + 2 * batch.max_logprobs))
        counts = _indices(batch.num_logprobs)
        self._launch(
            "report", out, _dense(logits), _indices(tokens), counts, *logits.shape, batch.max_logprobs
        )
        return out


def _cache_fields(cache: KvCache) -> tuple[Argument, ...]:
    shape = cache.shape
    element = ELEMENT_CODES[cache.keys.dtype]
    sizes = (shape.kv_heads, shape.blocks, shape.block_size, shape.head_size, shape.rope_size)
    return cache.keys, None if shape.rope_size else cache.values, element, *sizes


def _batch_fields(step: Step, state: Tensor) -> tuple[Argument, ...]:
    sizes = (len(step.positions), len(step.query_ends), len(state))
    return (
        _indices(step.query_ends),
        _indices(step.state_slots),
        _indices(step.row_slots) if step.depth else None,
        *sizes,
    )


def _row_stride(x: Tensor) -> int:
    strides, shape = x.stride(), x.shape
    heads_adjoin = len(shape) == 2 or shape[1] == 1 or strides[1] == shape[2]
    if x.dtype != torch.float32 or strides[-1] != 1 or not heads_adjoin:
        raise KernelError(f"expected float32 with contiguous rows, got {x.dtype} with strides {strides}")
    return strides[0]


def _dense(x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    if x.dtype != dtype or not x.is_contiguous():
        raise KernelError(f"expected contiguous {dtype}, got {x.dtype} with strides {x.stride()}")
    return x


def _indices(x: Tensor) -> Tensor:
    return _dense(x, torch.int32)
