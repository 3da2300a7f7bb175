"""Spreads a key's few large features over its whole head, before an int8 cache rounds it.

One scale serves a token's whole head, so a large feature would leave the others only a few levels. Queries
and keys are multiplied by the same Hadamard matrix, which changes their dot products only by a constant.
"""

import torch
from torch import Tensor

from npu_runtime.platforms.matrices import hadamard_matrix
from npu_runtime.platforms.operators import Operators


class KeySpreading:
    def __init__(self, ops: Operators, head_size: int) -> None:
        hadamard = hadamard_matrix(head_size)
        size = len(hadamard)
        # Dividing by the square root of `size` would keep a head's length. We divide by a nearby power
        # of two, which is exact in every dtype.
        entry = 2.0 ** -(size.bit_length() // 2)
        matrix = torch.block_diag(*[hadamard * entry] * (head_size // size))
        self._linear = ops.pack_linear(matrix.to(ops.dtype), None)
        # The factor by which the product of a query and a key changes.
        self.gain = size * entry**2

    def __call__(self, heads: Tensor) -> Tensor:
        """Takes and returns [T, H, D]."""
        return self._linear(heads.flatten(0, 1)).view(heads.shape)
