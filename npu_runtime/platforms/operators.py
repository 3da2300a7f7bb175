"""The operators that models are written in, each in plain, static-shape PyTorch.

This class is the interface, the oracle for every platform and their fallback. A platform subclasses it
and overrides what it has something faster for. Shapes: T tokens, B sequences, H heads, D head size,
V vocabulary size. Activations may be views whose rows are strided.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from npu_runtime.platforms import token_choice
from npu_runtime.platforms.runs import equal_length_runs
from npu_runtime.step import NO_TOKEN, SamplingBatch, Step

OPERATOR_NAMES = (
    "embed",
    "linear",
    "select_rows",
    "rms_norm",
    "add_rms_norm",
    "swiglu",
    "rotary",
    "write_kv",
    "paged_attention",
    "top_k_top_p",
    "sample",
    "report",
)

# Attention takes as many sequences at a time as keep its temporary tensors to this size.
_ATTENTION_ELEMENTS = 1 << 26


@dataclass(frozen=True)
class PackedWeight:
    """A [out_features, in_features] matrix in the layout of the platform that packed it."""

    data: Tensor
    bias: Tensor | None
    out_features: int
    in_features: int


@dataclass(frozen=True)
class CacheShape:
    blocks: int
    block_size: int
    kv_heads: int
    head_size: int


@dataclass(frozen=True)
class KvCache:
    """One layer's keys and values in the layout of the platform that allocated them."""

    keys: Tensor
    values: Tensor
    shape: CacheShape


class Operators:
    # What each overridden operator runs on.
    calls: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    # Methods that agree on a layout of their own, and so fall back together.
    shared_layouts: ClassVar[tuple[frozenset[str], ...]] = ()

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    # Loading. Arguments are host tensors, and weights already have `self.dtype`.

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Device memory that lasts as long as the engine."""
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def place(self, constant: Tensor) -> Tensor:
        """Moves a norm weight, bias or rotary table to the device, in the activations' dtype."""
        return constant.to(self.device, self.dtype, copy=True)

    def pack_linear(self, weight: Tensor, bias: Tensor | None) -> PackedWeight:
        return PackedWeight(self.place(weight), None if bias is None else self.place(bias), *weight.shape)

    def pack_embedding(self, weight: Tensor) -> PackedWeight:
        return PackedWeight(self.place(weight), None, *weight.shape)

    def pack_tied_head(self, embedding: PackedWeight) -> PackedWeight:
        """The embedding as a weight for `linear`, without a copy where one layout serves both."""
        return embedding

    def allocate_kv(self, shape: CacheShape) -> KvCache:
        size = (shape.blocks, shape.block_size, shape.kv_heads, shape.head_size)
        return KvCache(self.zeros(size, self.dtype), self.zeros(size, self.dtype), shape)

    # The model.

    def check_step(self, step: Step, cache: CacheShape) -> None:
        """Runs on the host before each step, for kernels that do not check their own indices."""

    def embed(self, token_ids: Tensor, embedding: PackedWeight) -> Tensor:
        return embedding.data.index_select(0, token_ids)

    def linear(self, x: Tensor, weight: PackedWeight) -> Tensor:
        return F.linear(x, weight.data, weight.bias)

    def select_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Normalises the last dimension of [T, width] or [T, H, D]."""
        wide = x.float()
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)).to(x.dtype) * weight

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        """Returns the norm of `x + residual`, and that sum. May overwrite `residual`."""
        total = x + residual
        return self.rms_norm(total, weight, epsilon), total

    def swiglu(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, dim=-1)
        return F.silu(gate) * up

    def rotary(self, query: Tensor, key: Tensor, positions: Tensor, cos_sin: Tensor) -> tuple[Tensor, Tensor]:
        """Rotates the first R features of [T, H, D] heads, half-split style. May overwrite its inputs.

        `cos_sin` is [positions, R]: the cosines, then the sines.
        """
        cos, sin = cos_sin.index_select(0, positions).unsqueeze(1).chunk(2, dim=-1)
        half = cos.shape[-1]

        def rotate(heads: Tensor) -> Tensor:
            first, second, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
            return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)

        return rotate(query), rotate(key)

    def write_kv(self, key: Tensor, value: Tensor, cache: KvCache, slots: Tensor) -> None:
        cache.keys.flatten(0, 1)[slots] = key.to(self.dtype)
        cache.values.flatten(0, 1)[slots] = value.to(self.dtype)

    def read_kv(self, cache: KvCache, block_table: Tensor) -> tuple[Tensor, Tensor]:
        """The blocks of a [B, width] table as keys and values of shape [B, width * block_size, H, D]."""
        return cache.keys[block_table].flatten(1, 2), cache.values[block_table].flatten(1, 2)

    def paged_attention(
        self, query: Tensor, key: Tensor, value: Tensor, cache: KvCache, step: Step, scale: float
    ) -> Tensor:
        """Causal attention of [T, H, D] queries. Their own `key` and `value` are in the cache already."""
        shape, runs, outputs = cache.shape, equal_length_runs(step), []
        for run in runs:
            table, context_lens = step.block_table[run.rows], step.context_lens[run.rows]
            if len(runs) > 1:
                # Such a batch is never captured, so the host's lengths may decide shapes.
                table = table[:, : -(-max(step.host_context_lens[run.rows]) // shape.block_size)]
            queries = query[run.tokens].unflatten(0, (-1, run.query_len))
            key_positions = torch.arange(table.shape[1] * shape.block_size, device=query.device)
            query_positions = context_lens[:, None] + torch.arange(-run.query_len, 0, device=query.device)
            per_key = max(shape.kv_heads * shape.head_size, run.query_len * query.shape[1])
            at_once = max(_ATTENTION_ELEMENTS // (len(key_positions) * per_key), 1)
            for first in range(0, len(table), at_once):
                rows = slice(first, first + at_once)
                keys, values = self.read_kv(cache, table[rows])
                future = key_positions > query_positions[rows, :, None]
                # A weight of zero does not cancel a NaN that an earlier owner left in the block.
                values = values.masked_fill(future[:, -1, :, None, None], 0)
                outputs.append(self.attend(queries[rows], keys, values, future, scale).flatten(0, 1))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, future: Tensor, scale: float) -> Tensor:
        """[B, Q, H, D] queries over [B, L, kv_heads, D] keys, except where the [B, Q, L] `future` is set."""
        grouped = queries.float().unflatten(2, (keys.shape[2], -1))
        scores = torch.einsum("bqhgd,blhd->bhgql", grouped * scale, keys.float())
        weights = scores.masked_fill(future[:, None, None], -torch.inf).softmax(-1)
        return torch.einsum("bhgql,blhd->bqhgd", weights, values.float()).flatten(2, 3).to(queries.dtype)

    # Sampling.

    def top_k_top_p(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        """Sets float32 [B, V] logits to -inf outside the top k, then outside the top p of what is left."""
        return token_choice.top_k_top_p(logits, batch.top_k, batch.top_p)

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        """Chooses [B] int32 tokens, or NO_TOKEN, and appends them to the history. Leaves `logits` as is."""
        options, scores = batch.options, logits.float()
        if options.penalised:
            scores = token_choice.penalise(scores, batch)
        if options.banned:
            scores = token_choice.ban(scores, batch)
        peaks, tokens = scores.max(-1)
        if options.random:
            kept = token_choice.temper(scores - peaks[:, None], batch)
            if options.top_k or options.top_p:
                kept = self.top_k_top_p(kept, batch)
            tokens = torch.where(batch.temperature == 0, tokens, token_choice.draw(kept, batch.uniform))
        tokens = tokens.int()
        if options.penalised:
            places = batch.seats.long() * batch.history.shape[1] + batch.lengths
            batch.history.view(-1).scatter_(0, places, tokens)
        # Only a finite number gives zero when taken from itself.
        return tokens.masked_fill(peaks - peaks != 0, NO_TOKEN)

    def report(self, logits: Tensor, tokens: Tensor, batch: SamplingBatch) -> Tensor:
        """The step's result, in the columns that step.py names. Those not asked for may hold anything."""
        if not batch.options.scored:
            return tokens[:, None].float()
        return token_choice.report(logits.float(), tokens, batch.max_logprobs)
