"""The embedding and the logit head.

Tensor-parallel ranks split the embedding by feature and the head by token, so both end in a gather.
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from npu_runtime.layers.weights import Weights
from npu_runtime.platforms.group import Group
from npu_runtime.platforms.linear import Linear
from npu_runtime.platforms.matrices import take_rows
from npu_runtime.platforms.operands import Int4Matrix, Matrix, PackedWeight
from npu_runtime.platforms.operators import Operators

# The vocabulary size and the hidden size.
Shape = tuple[int, int]

_ROWS_COMPARED_AT_ONCE = 4096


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
            group = weights.groups.tensor
            share = group.padded_share(shape[0])
            padded = F.pad(bias, (0, len(share) * group.size - len(bias)))
            bias = padded[share.start : share.stop]
        linear = weights.ops.pack_linear(_read_share(weights, name, shape, dimension=0), bias)
        return cls(weights.groups.tensor, linear, shape[0])

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.group.gather_columns(self.linear(hidden), self.vocab_size)


def load_embedding_and_head(
    weights: Weights, embedding_name: str, shape: Shape, tied: bool, scale: float
) -> tuple[Embedding, LogitHead]:
    names = [embedding_name, "lm_head.weight"]
    if tied:
        names = [name for name in names if weights.has(name)] or names
    group = weights.groups.tensor
    embedding = Embedding.load(weights, names[0], shape, scale)
    # Several ranks split the two along different dimensions, so only a single rank can share their memory.
    if tied and group.size == 1 and _are_equal(weights, names, shape):
        return embedding, LogitHead(group, weights.ops.pack_tied_head(embedding.table), shape[0])
    return embedding, LogitHead.load(weights, names[-1], shape)


def _are_equal(weights: Weights, names: list[str], shape: Shape) -> bool:
    """As in transformers, two stored tensors that differ are never tied."""
    if len(names) == 1:
        return True
    for first in range(0, shape[0], _ROWS_COMPARED_AT_ONCE):
        rows = range(shape[0])[first : first + _ROWS_COMPARED_AT_ONCE]
        if not torch.equal(*(weights.tensor(name, *shape, part=(rows,)) for name in names)):
            return False
    return True


def _read_share(weights: Weights, name: str, shape: Shape, dimension: int) -> Matrix:
    """Reads this rank's rows or columns, padded so that all ranks have equally many."""
    part = [range(size) for size in shape]
    share = weights.groups.tensor.padded_share(shape[dimension])
    part[dimension] = part[dimension][share.start : share.stop]
    weights = weights.for_vocabulary()
    if dimension == 1 and weights.stored_bits(name) == 4:
        # No platform looks tokens up in a 4-bit table.
        weights = replace(weights, kept_bits=())
    matrix = weights.matrix(name, *shape, part=tuple(part))
    if padding := len(share) - len(part[dimension]):
        # `F.pad` takes the columns' two sides first, and then those of the rows.
        sides = (0, padding, 0, 0) if dimension == 1 else (0, 0, 0, padding)
        if isinstance(matrix, Tensor):
            matrix = F.pad(matrix, sides)
        elif isinstance(matrix, Int4Matrix):
            # The gather drops the logits of these copies of the last row.
            matrix = take_rows(matrix, torch.arange(len(share)).clamp(max=len(part[0]) - 1))
        else:
            matrix = replace(
                matrix, values=F.pad(matrix.values, sides), scales=F.pad(matrix.scales, sides[2:])
            )
    return weights.finish([matrix])
