"""Checks that tensors are laid out as the kernels read them, since a kernel gets only their addresses."""

from typing import cast

import torch
from torch import Tensor

from npu_runtime.platforms.cpu.library import Argument, KernelError
from npu_runtime.platforms.cpu.packing import Panels
from npu_runtime.platforms.operands import PackedWeight


def weight_fields(weight: PackedWeight) -> tuple[Argument, ...]:
    return cast(Panels, weight).fields


def row_stride(x: Tensor) -> int:
    strides, shape = x.stride(), x.shape
    heads_adjoin = len(shape) == 2 or shape[1] == 1 or strides[1] == shape[2]
    if x.dtype != torch.float32 or strides[-1] != 1 or not heads_adjoin:
        raise KernelError(f"expected float32 with contiguous rows, got {x.dtype} with strides {strides}")
    return strides[0]


def dense(x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    if x.dtype != dtype or not x.is_contiguous():
        raise KernelError(f"expected contiguous {dtype}, got {x.dtype} with strides {x.stride()}")
    return x


def indices(x: Tensor) -> Tensor:
    return dense(x, torch.int32)
