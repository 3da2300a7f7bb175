"""The KV cache and attention on the native kernels, with arguments in the order of csrc/kernels.h."""

import numpy as np
import torch
from torch import Tensor

from npu_runtime.platforms.cpu import kv_layout
from npu_runtime.platforms.cpu.arguments import indices, row_stride, weight_fields
from npu_runtime.platforms.cpu.library import ELEMENT_CODES, Argument, KernelError, Kernels
from npu_runtime.platforms.cpu.packing import LANES
from npu_runtime.platforms.host import release_pages
from npu_runtime.platforms.operands import CacheShape, KvCache, LatentProjections, PackedWeight
from npu_runtime.platforms.pytorch.operators import TorchOperators
from npu_runtime.step import Step, TextStep

# These share the cache's layout and the form of a list of positions, so they fall back together.
ATTENTION_OPERATORS = frozenset(
    {"write_kv", "paged_attention", "latent_attention", "choose_positions", "sparse_attention"}
)

_KERNEL_CACHE_DIMENSIONS = 5


class CpuAttention(TorchOperators):
    def __init__(self, kernels: Kernels, dtype: torch.dtype, rounds_inputs: bool) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self._float_cache_dtype = kv_layout.float_dtype(dtype, kernels.instruction_set, rounds_inputs)
        self._launch = kernels.launch
        self._empty = kernels.activations.empty

    def allocate_kv(self, shape: CacheShape) -> KvCache:
        return kv_layout.allocate(shape, torch.int8 if shape.int8 else self._float_cache_dtype, self.zeros)

    def allocate_index_keys(self, shape: CacheShape) -> Tensor:
        return kv_layout.allocate_keys(shape, self._float_cache_dtype, self.zeros)

    def discard_blocks(self, cache: KvCache, blocks: slice) -> None:
        for tensor in (cache.keys, cache.values):
            # The kernels' layout has the heads first, and the fallback's has the blocks first.
            for part in tensor.unbind() if tensor.dim() == _KERNEL_CACHE_DIMENSIONS else [tensor]:
                release_pages(part[blocks])

    def write_kv(self, key: Tensor, value: Tensor, cache: KvCache, slots: Tensor) -> None:
        sizes = (key.shape[0], row_stride(key), row_stride(value))
        self._launch("write_kv", key, value, indices(slots), *sizes, *_cache_fields(cache))

    def read_kv(self, cache: KvCache, block_table: Tensor) -> tuple[Tensor, Tensor]:
        return kv_layout.read(cache, block_table)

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
        return self._attend(query, None, cache, step, scale, sinks)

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

    def write_index_keys(self, keys: Tensor, cache: KvCache, slots: Tensor) -> None:
        sizes = (len(keys), row_stride(keys), 0)
        self._launch("write_kv", keys, None, indices(slots), *sizes, *_index_fields(cache, keys))

    def choose_positions(
        self, query: Tensor, weights: Tensor, cache: KvCache, step: Step, count: int
    ) -> Tensor:
        rows, heads, _ = query.shape
        if weights.shape != (rows, heads):
            raise KernelError(
                f"choose_positions: {rows} queries of {heads} heads got weights of {weights.shape}"
            )
        out = self._empty((rows, count), np.int32)
        sizes = (row_stride(query), row_stride(weights), heads, count)
        context = (*_paged_fields(step, rows), *_index_fields(cache, query))
        self._launch("choose_positions", out, query, weights, *sizes, *context)
        return out

    def sparse_attention(
        self,
        query: Tensor,
        query_rope: Tensor,
        up: LatentProjections,
        chosen: Tensor,
        cache: KvCache,
        step: Step,
        scale: float,
    ) -> Tensor:
        if len(chosen) != len(query):
            raise KernelError(f"sparse_attention: {len(query)} queries got {len(chosen)} lists of positions")
        absorbed = self._project_heads(query, up.query)
        latents = self._attend(absorbed, query_rope, cache, step, scale, chosen=indices(chosen))
        return self._project_heads(latents, up.value)

    def packed_attention(
        self, query: Tensor, key: Tensor, value: Tensor, step: TextStep, scale: float, is_causal: bool
    ) -> Tensor:
        rows, heads, size = query.shape
        kv_heads = key.shape[1]
        if not key.shape == value.shape == (rows, kv_heads, size) or heads % kv_heads:
            raise KernelError(f"packed_attention: queries of {query.shape} got keys of {key.shape}")
        out = self._empty(query.shape)
        tensors = (out, query, key, value, indices(step.query_ends))
        sizes = (*map(row_stride, (query, key, value)), rows, len(step.query_ends), heads, kv_heads, size)
        self._launch("packed_attention", *tensors, *sizes, is_causal, float(scale))
        return out

    def _attend(
        self,
        query: Tensor,
        rope: Tensor | None,
        cache: KvCache,
        step: Step,
        scale: float,
        sinks: Tensor | None = None,
        chosen: Tensor | None = None,
    ) -> Tensor:
        rows, heads, _ = query.shape
        out = self._empty(query.shape)
        strides = (row_stride(query), 0 if rope is None else row_stride(rope))
        sizes = (*strides, heads, 0 if chosen is None else chosen.shape[1], step.window)
        context = (*_paged_fields(step, rows), *_cache_fields(cache))
        self._launch("paged_attention", out, query, rope, sinks, chosen, *sizes, float(scale), *context)
        return out

    def _project_heads(self, x: Tensor, stack: PackedWeight) -> Tensor:
        rows, heads, _ = x.shape
        out = self._empty((rows, heads, stack.out_features))
        self._launch("head_linear", out, x, rows, row_stride(x), heads, *weight_fields(stack))
        return out


def _cache_fields(cache: KvCache) -> tuple[Argument, ...]:
    shape = cache.shape
    element = ELEMENT_CODES[cache.keys.dtype]
    sizes = (shape.kv_heads, shape.blocks, shape.block_size, shape.head_size, shape.rope_size)
    return cache.keys, None if shape.rope_size else cache.values, element, *sizes


def _index_fields(cache: KvCache, heads: Tensor) -> tuple[Argument, ...]:
    """Describes the indexer's keys as a cache without values, for these [T, H, D] keys or queries."""
    keys = cache.index_keys
    size = heads.shape[2]
    if keys is None or keys.shape[-2] != kv_layout.key_rows(size, keys.dtype):
        raise KernelError(f"the cache has no index keys of {size} features")
    return keys, None, ELEMENT_CODES[keys.dtype], 1, keys.shape[1], keys.shape[2] * LANES, size, 0


def _paged_fields(step: Step, rows: int) -> tuple[Argument, ...]:
    tables = map(indices, (step.query_ends, step.context_lens, step.block_table))
    return *tables, rows, *step.block_table.shape
