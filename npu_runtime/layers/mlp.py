from torch import Tensor

from npu_runtime.layers.weights import Weights


class GatedMlp:
    def __init__(self, weights: Weights, hidden_size: int, inner_size: int, bias: bool) -> None:
        self._ops = weights.ops
        self._gate_up = weights.linear({"gate_proj": inner_size, "up_proj": inner_size}, hidden_size, bias)
        self._down = weights.linear({"down_proj": hidden_size}, inner_size, bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._ops.linear(self._ops.swiglu(self._ops.linear(x, self._gate_up)), self._down)
