"""A step as a list of kernel calls at fixed addresses, replayed in one native call."""

from typing import Any

from torch import Tensor
from torch._ops import OpOverload

from npu_runtime.platforms.capture_rules import CaptureError, NoHostReads, OperatorInterceptor
from npu_runtime.platforms.cpu.library import Kernels
from npu_runtime.platforms.platform import Forward
from npu_runtime.step import Step


class NativeGraph:
    def __init__(self, kernels: Kernels, forward: Forward, step: Step) -> None:
        self._kernels = kernels
        with kernels.recording() as program, NoHostReads(), OperatorInterceptor(_allow_only_views):
            self._result = forward(step)
        self._code = bytes(program.code)
        self._kept_alive = program.tensors

    def __call__(self, step: Step) -> Tensor:
        self._kernels.run(self._code)
        return self._result


def _allow_only_views(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not operator.is_view:
        raise CaptureError(f"{operator} is not a platform operator, so a graph cannot record it")
    return operator(*args, **kwargs)
