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
        share = weights.groups.tensor.share(spec.inner_size)
        features = weights.inner_features("down_proj.weight", (hidden_size, spec.inner_size), share)
        halves = [Outputs(name, spec.inner_size, features) for name in ("gate_proj", "up_proj")]
        self._gate_up = weights.projection(halves, hidden_size, spec.bias)
        self._down = weights.partial_projection(
            "down_proj", (hidden_size, spec.inner_size), features, spec.bias
        )

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return self.feed_forward(x, step.adapter_slots)

    def feed_forward(self, x: Tensor, adapter_slots: Tensor | None = None) -> Tensor:
        return self._down(self._gate_up.swiglu(x, adapter_slots), adapter_slots)
