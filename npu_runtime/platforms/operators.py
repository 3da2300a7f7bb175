"""The operators that models are written in, each in plain, static-shape PyTorch.

This class is the interface, the oracle for every platform and their fallback. A platform subclasses it
and overrides what it has something faster for. Shapes: T tokens, B sequences, H heads, D head size,
V vocabulary size. Activations may be views whose rows are strided.
"""

from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from npu_runtime.platforms import token_choice
from npu_runtime.step import SamplingBatch, Step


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
        cache.keys.flatten(0, 1)[slots] = key
        cache.values.flatten(0, 1)[slots] = value

    def read_kv(self, cache: KvCache, block_table: Tensor) -> tuple[Tensor, Tensor]:
        """The blocks of a [B, width] table as keys and values of shape [B, width * block_size, H, D]."""
        return cache.keys[block_table].flatten(1, 2), cache.values[block_table].flatten(1, 2)

    def paged_attention(self, query: Tensor, cache: KvCache, step: Step, scale: float) -> Tensor:
        """Causal attention of [T, H, D] queries, whose own keys and values are in the cache already."""
        spans = list(pairwise((0, *step.host_query_ends)))
        if all(end - begin == spans[0][1] for begin, end in spans):
            queries = query.unflatten(0, (len(spans), -1))
            keys, values = self.read_kv(cache, step.block_table)
            return _attend(queries, keys, values, step.context_lens, scale).flatten(0, 1)
        # Uneven batches are never captured, so the host's lengths may decide shapes here.
        outputs = []
        for row, (begin, end) in enumerate(spans):
            blocks = -(-step.host_context_lens[row] // cache.shape.block_size)
            keys, values = self.read_kv(cache, step.block_table[row : row + 1, :blocks])
            outputs.append(
                _attend(query[None, begin:end], keys, values, step.context_lens[row : row + 1], scale)
            )
        return torch.cat(outputs, dim=1)[0]

    # Sampling.

    def top_k_top_p(self, logits: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
        """Sets float32 [B, V] logits to -inf outside the top k, then outside the top p of what is left."""
        return token_choice.top_k_top_p(logits, top_k, top_p)

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        """Chooses [B] int32 tokens, or NO_TOKEN, and appends them to the history. Leaves `logits` as is."""
        adjusted = token_choice.penalise_and_ban(logits.float(), batch)
        kept = self.top_k_top_p(token_choice.temper(adjusted, batch), batch.top_k, batch.top_p)
        tokens = token_choice.choose(adjusted, kept, batch)
        batch.history[batch.seats, batch.lengths] = tokens.clamp(min=0)
        return tokens

    def report(self, logits: Tensor, tokens: Tensor, batch: SamplingBatch) -> Tensor:
        """The step's result, in the columns that step.py names. Those not asked for may hold anything."""
        return token_choice.report(logits.float(), tokens, batch.max_logprobs)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, context_lens: Tensor, scale: float) -> Tensor:
    """[B, Q, H, D] queries, which are the last Q tokens of their [B, L, kv_heads, D] contexts."""
    num_queries, kv_heads = queries.shape[1], keys.shape[2]
    key_positions = torch.arange(keys.shape[1], device=keys.device)
    query_positions = context_lens[:, None] + torch.arange(-num_queries, 0, device=keys.device)
    future = key_positions > query_positions[:, :, None]
    # A weight of zero does not cancel a NaN that an earlier owner left in the block.
    values = values.masked_fill(future[:, -1, :, None, None], 0)
    grouped = queries.float().unflatten(2, (kv_heads, -1))
    scores = torch.einsum("bqhgd,blhd->bhgql", grouped * scale, keys.float())
    weights = scores.masked_fill(future[:, None, None], -torch.inf).softmax(-1)
    return torch.einsum("bhgql,blhd->bqhgd", weights, values.float()).flatten(2, 3).to(queries.dtype)
