"""The rule of device graphs that nothing on the host would enforce: no value is read during capture."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode


class CaptureError(RuntimeError):
    """The step did something that a graph cannot repeat."""


class OperatorInterceptor(TorchDispatchMode):
    """Calls `intercept` in place of each torch operator."""

    def __init__(self, intercept: Callable[[OpOverload, tuple[Any, ...], dict[str, Any]], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._intercept = intercept

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # True would import the compiler, which takes seconds.
        return False

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return self._intercept(func, args, kwargs or {})


class NoHostReads(TorchFunctionMode):
    """Refuses the reads that bypass torch's dispatcher on host tensors."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.tolist or func is Tensor.numpy or func is Tensor.cpu:
            raise CaptureError(f"Tensor.{func.__name__} reads a value on the host during graph capture")
        return func(*args, **(kwargs or {}))


def check_static(operator: OpOverload, args: tuple[Any, ...]) -> None:
    """Refuses an operator whose result or shape reaches the host."""
    dynamic = (
        torch.Tag.data_dependent_output in operator.tags or torch.Tag.dynamic_output_shape in operator.tags
    )
    if operator is torch.ops.aten.index.Tensor:
        dynamic = any(index is not None and index.dtype == torch.bool for index in args[1])
    if dynamic:
        raise CaptureError(f"{operator} reads a value on the host during graph capture")
