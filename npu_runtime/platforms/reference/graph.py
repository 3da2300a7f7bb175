"""A graph as a list of recorded torch calls. Like a device graph, it never runs the step's Python again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic

from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from npu_runtime.platforms.capture_rules import NoHostReads, OperatorInterceptor, check_static
from npu_runtime.platforms.pieces import run_on_real_tokens
from npu_runtime.platforms.platform import Result
from npu_runtime.step import Cut, EagerWork, Step


class _Value:
    """Stands for the step, or for a tensor that the graph computes. Other tensors are read in place."""


@dataclass
class _Call:
    operator: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    results: list[_Value]
    last_uses: list[_Value] = field(default_factory=list)


class RecordedGraph(Generic[Result]):
    def __init__(self, forward: Callable[[Cut], Result]) -> None:
        self._calls: list[_Call] = []
        self._values = WeakIdKeyDictionary()
        self._step = _Value()
        with NoHostReads(), OperatorInterceptor(self._record):
            self._result = self._with_values(forward(self._cut))
        self._plan_releases()

    def __call__(self, step: Step) -> Result:
        tensors: dict[_Value, Tensor | Step] = {self._step: step}
        for call in self._calls:
            args, kwargs = tree_map_only(_Value, tensors.__getitem__, call.arguments)
            tensors.update(zip(call.results, _tensors_in(call.operator(*args, **kwargs)), strict=True))
            for value in call.last_uses:
                del tensors[value]
        result: Result = tree_map_only(_Value, tensors.__getitem__, self._result)
        return result

    def _with_values(self, tree: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: self._values.get(tensor, tensor), tree)

    def _record(self, operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        check_static(operator, args)
        arguments = self._with_values((args, kwargs))
        output = operator(*args, **kwargs)
        results = {tensor: _Value() for tensor in _tensors_in(output)}
        self._values.update(results)
        self._calls.append(_Call(operator, arguments, list(results.values())))
        return output

    def _cut(self, work: EagerWork, inputs: Sequence[Tensor], token_shape: tuple[int, ...]) -> Tensor:
        output = inputs[0].new_zeros((len(inputs[0]), *token_shape))
        arguments = self._with_values(((work, self._step, list(inputs), output), {}))
        self._calls.append(_Call(_work_between_pieces, arguments, results=[]))
        return output

    def _plan_releases(self) -> None:
        needed_later = _values_in(self._result)
        for call in reversed(self._calls):
            values = _values_in((call.arguments, call.results))
            call.last_uses = list(values - needed_later)
            needed_later |= values


def _work_between_pieces(work: EagerWork, step: Step, inputs: list[Tensor], padded_output: Tensor) -> None:
    output = run_on_real_tokens(work, step, inputs)
    padded_output[: len(output)] = output


def _values_in(tree: Any) -> set[_Value]:
    return {leaf for leaf in tree_leaves(tree) if isinstance(leaf, _Value)}


def _tensors_in(output: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
