"""4-bit weights in plain PyTorch. They stay packed in memory, and are widened to floats at each use."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from npu_runtime.platforms.linear import Linear
from npu_runtime.platforms.matrices import decode_mxfp4, dequantise_int4, order_of, zero_points_of
from npu_runtime.platforms.operands import Int4Matrix, Mxfp4Matrix, PackedWeight
from npu_runtime.platforms.operators import Operators


@dataclass(frozen=True, kw_only=True)
class Int4Stack(PackedWeight):
    """`data` is uint8 [matrices, out_features, columns / 2].

    The low 4 bits of a row's bytes hold the first half of its columns, and the high bits the second half.
    """

    scales: Tensor  # float32 [matrices, out_features, groups]
    zero_points: Tensor  # uint8, of the same shape
    order: Tensor | None  # int32 [matrices, columns]
    columns: int
    group_size: int
    is_mxfp4: bool

    @classmethod
    def pack(cls, ops: Operators, matrices: Iterable[Int4Matrix]) -> "Int4Stack":
        # Each matrix is packed as it comes, so that the stack is never held at a byte for each weight.
        packed = []
        for matrix in matrices:
            columns = matrix.values.shape[1]
            low, high = F.pad(matrix.values, (0, columns % 2)).chunk(2, dim=1)
            packed.append(replace(matrix, values=low + high * 16))
        order = None
        if any(matrix.order is not None for matrix in packed):
            order = ops.place_integers(torch.stack([order_of(matrix) for matrix in packed]))
        outputs, inputs = packed[0].shape
        return cls(
            ops.place_integers(torch.stack([matrix.values for matrix in packed])),
            outputs,
            inputs,
            scales=ops.place_exact(torch.stack([matrix.scales for matrix in packed])),
            zero_points=ops.place_integers(torch.stack([zero_points_of(matrix) for matrix in packed])),
            order=order,
            columns=columns,
            group_size=packed[0].group_size,
            is_mxfp4=isinstance(packed[0], Mxfp4Matrix),
        )

    def widen(self, select: Callable[[Tensor], Tensor], dtype: torch.dtype) -> Tensor:
        """Returns the matrices that `select` takes from the first dimension, as [..., out, in] floats."""
        # The bytes are split in floats, since some devices have no fast kernel for bit operations on uint8.
        data = select(self.data).half()
        high = (data * (1 / 16)).floor()
        values = torch.cat([data - high * 16, high], dim=-1)[..., : self.columns]
        if self.is_mxfp4:
            values = decode_mxfp4(values)
        order = None if self.order is None else select(self.order)
        weights = dequantise_int4(
            values, select(self.scales), select(self.zero_points), self.group_size, order, self.in_features
        )
        return weights.to(dtype)


@dataclass(frozen=True)
class WideningLinear(Linear):
    weight: Int4Stack

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.widen(lambda stack: stack[0], x.dtype), self.bias)
