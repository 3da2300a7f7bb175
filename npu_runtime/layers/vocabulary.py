"""The model's two ends: from token ids to vectors, and from vectors to logits.

Tensor-parallel ranks split the embedding by feature and the head by token, so both end in a gather.
"""

from dataclasses import dataclass

import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from npu_runtime.layers.weights import Weights
from npu_runtime.platforms.group import Group
from npu_runtime.platforms.linear import Linear
from npu_runtime.platforms.operands import Int8Matrix, Matrix, PackedWeight
from npu_runtime.platforms.operators import Operators

# The vocabulary size and the hidden size.
Shape = tuple[int, int]


@dataclass(frozen=True)
class Embedding:
    ops: Operators
    group: Group
    table: PackedWeight
    hidden_size: int
    scale: float

    @classmethod
    def load(cls, weights: Weights, name: str, shape: Shape, scale: float = 1) -> "Embedding":
        table = weights.ops.pack_embedding(_read_share(weights, name, shape, dimension=1))
        return cls(weights.ops, weights.groups.tensor, table, shape[1], scale)

    def __call__(self, token_ids: Tensor) -> Tensor:
        return self.group.gather_columns(self.ops.embed(token_ids, self.table, self.scale), self.hidden_size)


@dataclass(frozen=True)
class LogitHead:
    group: Group
    linear: Linear
    vocab_size: int

    @classmethod
    def load(cls, weights: Weights, name: str, shape: Shape) -> "LogitHead":
        bias = weights.added_bias(name.removesuffix(".weight"), *shape)
        if bias is not None:
            share = weights.groups.tensor.padded_share(shape[0])
            bias = F.pad(bias, (0, len(share) * weights.groups.tensor.size - len(bias)))[
                share.start : share.stop
            ]
        linear = weights.ops.pack_linear(_read_share(weights, name, shape, dimension=0), bias)
        return cls(weights.groups.tensor, linear, shape[0])

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.group.gather_columns(self.linear(hidden), self.vocab_size)


def load_ends(
    weights: Weights, embedding_name: str, shape: Shape, tied: bool, scale: float
) -> tuple[Embedding, LogitHead]:
    names = [embedding_name, "lm_head.weight"]
    if tied:
        names = [name for name in names if weights.has(name)] or names
    embedding, group = Embedding.load(weights, names[0], shape, scale), weights.groups.tensor
    # As in transformers, two stored tensors that differ are never tied.
    if (
        tied
        and group.size == 1
        and (len(names) == 1 or Tensor.equal(*(weights.tensor(name, *shape) for name in names)))
    ):
        return embedding, LogitHead(group, weights.ops.pack_tied_head(embedding.table), shape[0])
    return embedding, LogitHead.load(weights, names[-1], shape)


def _read_share(weights: Weights, name: str, shape: Shape, dimension: int) -> Matrix:
    part = [range(size) for size in shape]
    share = weights.groups.tensor.padded_share(shape[dimension])
    part[dimension] = part[dimension][share.start : share.stop]
    matrix = weights.for_vocabulary().matrix(name, *shape, part=tuple(part))
    padding = len(share) - len(part[dimension])
    if not padding:
        return matrix
    sides = (0, padding * dimension, 0, padding * (1 - dimension))
    if isinstance(matrix, Tensor):
        return F.pad(matrix, sides)
    return Int8Matrix(F.pad(matrix.values, sides), F.pad(matrix.scales, sides[2:]))
