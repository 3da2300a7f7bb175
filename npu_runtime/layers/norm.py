"""RMS norm, with the bias that ModelSlim's smoothing can give it."""

import torch
from torch import Tensor

from npu_runtime.layers.weights import Weights


class RmsNorm:
    def __init__(
        self, weights: Weights, width: int, epsilon: float, offset: float = 0, scale: float = 1
    ) -> None:
        self._ops = weights.ops
        # Older releases of ModelSlim keep the original norm, and put the smoothed one below it.
        weights = weights.under("module") if weights.has("module.weight") else weights
        gains = weights.tensor("weight", width).to(torch.float32, copy=True)
        # Arithmetic on the meta device is slow, and `plan` builds thousands of norms.
        if offset or scale != 1:
            gains = (gains + offset) * scale
        self._weight = weights.ops.place(gains)
        self._epsilon = epsilon
        bias = weights.added_bias("", width)
        # `add` does not broadcast, so a linear layer whose weight is zero repeats the bias for each token.
        zero_weight = torch.zeros(width, 1, dtype=weights.ops.dtype)
        self._bias = None if bias is None else weights.ops.pack_linear(zero_weight, bias * scale)

    def __call__(self, x: Tensor) -> Tensor:
        return self._add_bias(self._ops.rms_norm(x, self._weight, self._epsilon))

    def add(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Adds `x` to the residual stream, or starts it. Returns the stream's norm, and the stream."""
        if residual is None:
            return self(x), x
        normed, total = self._ops.add_rms_norm(x, residual, self._weight, self._epsilon)
        return self._add_bias(normed), total

    def _add_bias(self, normed: Tensor) -> Tensor:
        if self._bias is None:
            return normed
        return self._ops.add(normed, self._bias(normed[:, :1]))
