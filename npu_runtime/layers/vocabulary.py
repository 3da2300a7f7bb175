"""The model's two ends: from token ids to vectors, and from vectors to logits."""

import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from npu_runtime.layers.weights import Weights

_HEAD = "lm_head.weight"


class Vocabulary:
    """Tensor-parallel ranks split the embedding by feature and the head by token, so both end in a gather."""

    def __init__(self, weights: Weights, embedding_name: str, shape: tuple[int, int], tied: bool) -> None:
        self._ops = ops = weights.ops
        self._group = weights.groups.tensor
        self._shape = shape
        names = [embedding_name, _HEAD]
        if tied:
            names = [name for name in names if weights.has(name)] or names
        embedding = self._read_share(weights, names[0], dimension=1)
        self._embedding = ops.pack_embedding(embedding)
        if self._group.size == 1 and len(names) == 1:
            self._head = ops.pack_tied_head(self._embedding)
            return
        head = self._read_share(weights, names[-1], dimension=0)
        # As in transformers, two stored tensors that differ are never tied.
        same = self._group.size == 1 and tied and head.equal(embedding)
        self._head = ops.pack_tied_head(self._embedding) if same else ops.pack_linear(head, None)

    def embed(self, token_ids: Tensor, scale: float) -> Tensor:
        return self._group.gather_columns(self._ops.embed(token_ids, self._embedding, scale), self._shape[1])

    def logits(self, hidden: Tensor) -> Tensor:
        return self._group.gather_columns(self._ops.linear(hidden, self._head), self._shape[0])

    def _read_share(self, weights: Weights, name: str, dimension: int) -> Tensor:
        part = [range(size) for size in self._shape]
        share = self._group.padded_share(self._shape[dimension])
        part[dimension] = part[dimension][share.start : share.stop]
        tensor = weights.tensor(name, *self._shape, part=tuple(part))
        padding = len(share) - len(part[dimension])
        return F.pad(tensor, (0, padding * dimension, 0, padding * (1 - dimension))) if padding else tensor
