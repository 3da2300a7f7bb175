"""Linear layers in plain PyTorch. Their weights are [out_features, in_features]."""

import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from npu_runtime.platforms.linear import Linear
from npu_runtime.platforms.matrices import dequantise


class FloatLinear(Linear):
    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.data, self.bias)


class Float32Linear(Linear):
    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x.float(), self.weight.data, self.bias)


class DequantisingLinear(Linear):
    """Converts its int8 weight to floats at each call, and does not quantise the input."""

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, dequantise(self.weight.data, self.weight.scales, x.dtype), self.bias)
