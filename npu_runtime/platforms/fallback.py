"""Puts chosen operators of a platform back on their plain PyTorch implementation."""

from collections.abc import Collection
from typing import TypeVar

from npu_runtime.errors import ConfigError
from npu_runtime.platforms.operators import OPERATOR_NAMES
from npu_runtime.platforms.pytorch.operators import TorchOperators
from npu_runtime.validation import choose_from, quote

_Operators = TypeVar("_Operators", bound=TorchOperators)
# "linear" names no method. It is computed by the layers that these methods return.
_LINEAR_METHODS = ("pack_linear", "pack_float32_linear", "pack_tied_head")


def with_fallbacks(operators: type[_Operators], names: Collection[str]) -> type[_Operators]:
    """`names` holds operators, and optional calls that their operators shall do without."""
    optional = sorted({call for calls in operators.optional_calls.values() for call in calls})
    for name in names:
        if name not in (*OPERATOR_NAMES, *optional):
            raise ConfigError(
                f"model.json: 'fallback_operators' cannot hold {quote(name)}: "
                f"{choose_from(name, (*OPERATOR_NAMES, *optional))}"
            )
    if not names:
        return operators
    methods = set(names).difference(optional)
    methods.update(*(group for group in operators.shared_layouts if not group.isdisjoint(names)))
    if "linear" in methods:
        methods.update(_LINEAR_METHODS)
    members = {name: getattr(TorchOperators, name) for name in methods - {"linear"}}
    members["avoided_calls"] = frozenset(names).intersection(optional)
    for table in ("calls", "int8_calls", "int4_calls", "optional_calls"):
        members[table] = {
            name: call for name, call in getattr(operators, table).items() if name not in methods
        }
    return type(operators.__name__, (operators,), members)
