from torch import Tensor

from npu_runtime.layers.weights import Weights


class RmsNorm:
    def __init__(
        self, weights: Weights, width: int, epsilon: float, offset: float = 0, scale: float = 1
    ) -> None:
        self._ops = weights.ops
        self._weight = weights.ops.place((weights.tensor("weight", width).float() + offset) * scale)
        self._epsilon = epsilon

    def __call__(self, x: Tensor) -> Tensor:
        return self._ops.rms_norm(x, self._weight, self._epsilon)

    def add(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Adds `x` to the residual stream, or starts it. Returns the stream's norm, and the stream."""
        if residual is None:
            return self(x), x
        return self._ops.add_rms_norm(x, residual, self._weight, self._epsilon)
