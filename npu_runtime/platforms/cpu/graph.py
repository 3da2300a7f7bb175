"""A step as a list of kernel calls at fixed addresses.

A replay is one native call. Collectives and PyTorch calls cut it into several, and run between them.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Generic

from torch import Tensor

from npu_runtime.platforms.capture_rules import OperatorInterceptor
from npu_runtime.platforms.cpu.library import Kernels
from npu_runtime.platforms.cpu.torch_calls import TorchCallRecorder
from npu_runtime.platforms.group import Group
from npu_runtime.platforms.platform import Result
from npu_runtime.step import Step

# For a small tensor, gloo's all-gather takes less than half the time of its all-reduce.
_MOST_GATHERED_BYTES = 256 << 10


class NativeGraph(Generic[Result]):
    def __init__(self, kernels: Kernels, forward: Callable[[Step], Result], step: Step) -> None:
        with kernels.recording() as program, OperatorInterceptor(TorchCallRecorder(kernels)):
            self._result = forward(step)
        self._parts = [
            partial(kernels.run, bytes(part)) if isinstance(part, bytearray) else part
            for part in program.parts
        ]
        self._kept_alive = program.tensors

    def __call__(self, step: Step) -> Result:
        for part in self._parts:
            part()
        return self._result


class DeferredGraph(Generic[Result]):
    """A graph that is captured at its first replay. Capturing all batch sizes at load takes over a second.

    A request waits for the capture, so it skips the slow check that no value is read on the host. A larger
    graph, which runs the same code, has passed that check at load.
    """

    def __init__(self, kernels: Kernels, forward: Callable[[Step], Result], step: Step) -> None:
        self._capture = partial(NativeGraph[Result], kernels, forward, step)
        self._graph: NativeGraph[Result] | None = None

    def __call__(self, step: Step) -> Result:
        if self._graph is None:
            self._graph = self._capture()
        return self._graph(step)


@dataclass(frozen=True)
class RecordableGroup(Group):
    kernels: Kernels = field(kw_only=True)

    def sum(self, x: Tensor) -> Tensor:
        if self.size == 1 or x.nbytes * self.size > _MOST_GATHERED_BYTES:
            return super().sum(x)
        return self.exchange(lambda x: self._gather(x).view(self.size, *x.shape).sum(0), x, x.shape)

    def exchange(self, collective: Callable[[Tensor], Tensor], x: Tensor, shape: tuple[int, ...]) -> Tensor:
        activations = self.kernels.activations
        out = activations.empty(shape)
        source = activations.borrow(x)
        target = activations.borrow(out)
        self.kernels.launch_on_host(lambda: target.copy_(collective(source)))
        return out
