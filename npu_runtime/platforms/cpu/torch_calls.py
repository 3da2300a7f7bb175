"""Records PyTorch calls among the kernel calls of a CPU graph, for operators that run without a kernel."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from npu_runtime.platforms.capture_rules import CaptureError, check_static
from npu_runtime.platforms.cpu.library import Kernels

# Its result shares its input's memory, although its schema does not say so.
_UNDECLARED_VIEW = torch.ops.aten._unsafe_view.default


@dataclass(frozen=True)
class _Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "_Layout":
        return cls(tensor.shape, tensor.stride(), tensor.dtype)


class TorchCallRecorder:
    """Intercepts each PyTorch call during a capture. Like a kernel call, it takes effect only at a replay.

    The call's results get buffers from the activation pool, so kernels can read them at fixed addresses.
    A replay makes the call again, and copies the results into those buffers.
    """

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._pool = kernels.activations
        self._known_results: dict[str, Any] = {}

    def __call__(self, operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operator.is_view or operator is _UNDECLARED_VIEW:
            view = operator(*args, **kwargs)
            # In inference mode, calls such as `reshape` arrive here even when they have to copy.
            if not isinstance(view, Tensor) or view.untyped_storage() is args[0].untyped_storage():
                return view
        if torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        check_static(operator, args)
        # The graph must not hold the pool's tensors, or no later layer could reuse their buffers.
        own_args, own_kwargs = tree_map_only(Tensor, self._pool.borrow, (args, kwargs))
        if operator._schema.is_mutable:
            if not operator.overloadpacket.__name__.endswith("_"):
                raise CaptureError(f"a graph cannot record {operator}; use the form that returns its result")
            self._kernels.launch_on_host(lambda: operator(*own_args, **own_kwargs))
            return args[0]

        results = tree_map_only(_Layout, self._allocate, self._result_layouts(operator, args, kwargs))
        targets = [self._pool.borrow(result) for result in _tensors_in(results)]

        def replay() -> None:
            computed = operator(*own_args, **own_kwargs)
            sources = (computed,) if isinstance(computed, Tensor) else computed
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source)

        self._kernels.launch_on_host(replay)
        return results

    def _result_layouts(self, operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Finds them by making the call. All layers make the same calls, so only the first pays for that."""
        signature = repr((operator, tree_map_only(Tensor, _Layout.of, (args, kwargs))))
        if signature not in self._known_results:
            # Nothing has been computed into the pool's buffers yet, and their old bytes are no valid indices.
            for tensor in _tensors_in((args, kwargs)):
                if self._pool.holds(tensor):
                    tensor.zero_()
            results = operator(*args, **kwargs)
            if not all(isinstance(result, Tensor) for result in tree_leaves(results)):
                raise CaptureError(f"{operator} returns a value to the host during graph capture")
            self._known_results[signature] = tree_map_only(Tensor, _Layout.of, results)
        return self._known_results[signature]

    def _allocate(self, layout: _Layout) -> Tensor:
        """With the strides of an eager step, on which the order of later sums may depend."""
        return self._pool.empty_strided(layout.shape, layout.strides, layout.dtype)


def _tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
