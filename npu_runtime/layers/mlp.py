"""The SwiGLU MLP. Each tensor-parallel rank holds some of its inner features."""

from dataclasses import dataclass

from torch import Tensor

from npu_runtime.layers.weights import Outputs, Weights
from npu_runtime.step import Step


@dataclass(frozen=True)
class MlpSpec:
    inner_size: int
    bias: bool = False


class GatedMlp:
    def __init__(self, weights: Weights, spec: MlpSpec, hidden_size: int) -> None:
        self._ops = weights.ops
        features = weights.groups.tensor.share(spec.inner_size)
        halves = [Outputs(name, spec.inner_size, features) for name in ("gate_proj", "up_proj")]
        self._gate_up = weights.linear(halves, hidden_size, spec.bias)
        self._down = weights.partial_linear("down_proj", (hidden_size, spec.inner_size), features, spec.bias)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return self._down(self._ops.swiglu(self._gate_up(x)))
