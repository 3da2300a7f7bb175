"""A step as several device graphs, with eager work between them."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Generic, NamedTuple

from torch import Tensor

from npu_runtime.platforms.accelerator.device import Device
from npu_runtime.platforms.pieces import Handover, run_on_real_tokens
from npu_runtime.platforms.platform import Result
from npu_runtime.step import Cut, EagerWork, Step


class _Gap(NamedTuple):
    """What happens between two pieces."""

    work: EagerWork
    inputs: list[Tensor]
    output: Tensor


class DevicePiecewiseGraph(Generic[Result]):
    """The pieces share one memory pool and replay in the order of their capture.

    So a tensor that outlives its piece, such as the residual stream, is still in place for the next one.
    """

    def __init__(self, device: Device, forward: Callable[[Cut], Result]) -> None:
        self._gaps: list[_Gap] = []
        handover = Handover()
        with ExitStack() as capture:
            self._pieces = [capture.enter_context(device.recording())]

            def cut(work: EagerWork, inputs: Sequence[Tensor], token_shape: tuple[int, ...]) -> Tensor:
                gap = _Gap(work, handover.store(inputs), handover.output(inputs[0], token_shape))
                self._gaps.append(gap)
                capture.close()
                self._pieces.append(capture.enter_context(device.recording()))
                return gap.output

            self._result = forward(cut)

    def __call__(self, step: Step) -> Result:
        self._pieces[0].replay()
        for gap, piece in zip(self._gaps, self._pieces[1:], strict=True):
            output = run_on_real_tokens(gap.work, step, gap.inputs)
            gap.output[: len(output)].copy_(output)
            piece.replay()
        return self._result
