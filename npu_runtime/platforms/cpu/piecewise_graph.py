"""A step as runs of recorded kernel calls, with eager work between them."""

from collections.abc import Callable, Sequence
from typing import Generic

from torch import Tensor
from torch.utils._pytree import tree_map_only

from npu_runtime.platforms.cpu.graph import NativeGraph
from npu_runtime.platforms.cpu.library import Kernels
from npu_runtime.platforms.pieces import run_on_real_tokens
from npu_runtime.platforms.platform import Result
from npu_runtime.step import Cut, EagerWork, Step


class NativePiecewiseGraph(Generic[Result]):
    """It is captured at its first replay, since a CPU has one for every token count.

    A request waits for that, so the capture leaves out the slow check for reads on the host. The decode
    graphs have put the same layers through it at load.
    """

    def __init__(self, kernels: Kernels, forward: Callable[[Cut], Result]) -> None:
        self._kernels = kernels
        self._forward = forward
        self._graph: NativeGraph[Result] | None = None
        self._step: Step | None = None

    def __call__(self, step: Step) -> Result:
        if self._graph is None:
            with self._kernels.activations.reserved():
                self._graph = NativeGraph(self._kernels, self._record, step)
        self._step = step
        try:
            return self._graph(step)
        finally:
            self._step = None

    def _record(self, step: Step) -> Result:
        # The result is borrowed, so that the graphs of all sizes share its buffer.
        result: Result = tree_map_only(Tensor, self._kernels.activations.borrow, self._forward(self._cut))
        return result

    def _cut(self, work: EagerWork, inputs: Sequence[Tensor], token_shape: tuple[int, ...]) -> Tensor:
        activations = self._kernels.activations
        padded_output = activations.empty((len(inputs[0]), *token_shape))
        sources = [activations.borrow(each) for each in inputs]
        target = activations.borrow(padded_output)

        def work_between_pieces() -> None:
            assert self._step is not None
            output = run_on_real_tokens(work, self._step, sources).numpy()
            # NumPy copies, since torch would wake its own threads, which then spin on the kernels' cores.
            rows = target.numpy()
            rows[: len(output)] = output
            rows[len(output) :] = 0

        self._kernels.launch_on_host(work_between_pieces)
        return padded_output
