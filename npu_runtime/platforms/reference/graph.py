"""A graph as a list of recorded torch calls. Like a device graph, it never runs the step's Python again."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from npu_runtime.platforms.capture_rules import NoHostReads, OperatorInterceptor, check_static
from npu_runtime.platforms.platform import Forward
from npu_runtime.step import Step


class _Value:
    """Stands for a tensor that the graph computes. Any other tensor is read where it was at capture."""


@dataclass
class _Call:
    operator: OpOverload
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    results: list[_Value]
    last_uses: list[_Value] = field(default_factory=list)


class RecordedGraph:
    def __init__(self, forward: Forward, step: Step) -> None:
        self._calls: list[_Call] = []
        self._values = WeakIdKeyDictionary()
        with NoHostReads(), OperatorInterceptor(self._record):
            self._result: _Value = self._values[forward(step)]
        self._plan_releases()

    def __call__(self, step: Step) -> Tensor:
        tensors: dict[_Value, Tensor] = {}
        for call in self._calls:
            args, kwargs = tree_map_only(_Value, tensors.__getitem__, call.arguments)
            tensors.update(zip(call.results, _tensors_in(call.operator(*args, **kwargs)), strict=True))
            for value in call.last_uses:
                del tensors[value]
        return tensors[self._result]

    def _record(self, operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        check_static(operator, args)
        arguments = tree_map_only(Tensor, lambda tensor: self._values.get(tensor, tensor), (args, kwargs))
        output = operator(*args, **kwargs)
        results = {tensor: _Value() for tensor in _tensors_in(output)}
        self._values.update(results)
        self._calls.append(_Call(operator, arguments, list(results.values())))
        return output

    def _plan_releases(self) -> None:
        needed_later = {self._result}
        for call in reversed(self._calls):
            values = {
                leaf for leaf in tree_leaves((call.arguments, call.results)) if isinstance(leaf, _Value)
            }
            call.last_uses = list(values - needed_later)
            needed_later |= values


def _tensors_in(output: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
