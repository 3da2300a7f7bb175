"""Runs an operator on a platform and on the reference, with the same inputs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from npu_runtime.platforms.capture_rules import OperatorInterceptor
from npu_runtime.platforms.platform import Platform
from npu_runtime.platforms.registry import create_oracle
from npu_runtime.runner.operator_bench import Bench
from npu_runtime.runner.operator_sizes import Format, OperatorSizes, bits_of

# The largest error of one operator, as a share of its largest output.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}
# Against the same quantised weights or cache. Platforms may round inputs to 8 bits, unlike the reference.
INT8_TOLERANCE = 5e-2
# The checks with quantised weights, and the operator that each is about.
INT8_CHECKS = {"int8_linear": "linear", "int8_experts": "experts"}
INT4_CHECKS = {"int4_linear": "linear", "int4_experts": "experts"}
_CACHE_CHECKS = ("write_kv", "paged_attention", "latent_attention", "sparse_attention")


@dataclass(frozen=True)
class Outcome:
    error: float
    tolerance: float
    # The vendor's operators that ran, which shows a fallback that this model's sizes caused.
    vendor_calls: list[str]

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    def __str__(self) -> str:
        return f"error {self.error:.1e} of {self.tolerance:.0e}  {', '.join(self.vendor_calls)}".rstrip()


class RefusedCallError(RuntimeError):
    """One of the vendor's operators has raised an error."""


def operator_of(check: str) -> str:
    return (INT8_CHECKS | INT4_CHECKS).get(check, check)


def check_names(sizes: OperatorSizes) -> list[str]:
    """Those that the model needs. An operator that another one calls comes before it."""
    widths = {
        "linear": {bits_of(each.format) for each in sizes.linears},
        "experts": {bits_of(each.format) for each in sizes.experts},
    }
    names = []
    for name in sizes.model.operator_names:
        own = widths.get(name, {None})
        if None in own and hasattr(Bench, name):
            names.append(name)
        names += [f"int{bits}_{name}" for bits in (8, 4) if bits in own]
    return names


def check_operator(name: str, platform: Platform, sizes: OperatorSizes) -> Outcome:
    uses_int8_cache = name in _CACHE_CHECKS and Format.FLOAT not in sizes.caches
    quantised = name in INT8_CHECKS | INT4_CHECKS or uses_int8_cache
    return compare(platform, sizes, getattr(Bench, name), quantised)


def compare(
    platform: Platform,
    sizes: OperatorSizes,
    run: Callable[[Bench], Iterable[Tensor]],
    quantised: bool,
) -> Outcome:
    dtype = platform.ops.dtype
    calls: list[str] = []

    def note(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operator.namespace == "aten":
            return operator(*args, **kwargs)
        calls.append(operator.overloadpacket.__name__)
        try:
            output = operator(*args, **kwargs)
            # A device reports some errors only later, when another call would get the blame.
            platform.fence()()
        except torch.OutOfMemoryError:
            raise
        except Exception as cause:  # a changed schema raises other types than a kernel's checks do
            raise RefusedCallError(f"{calls[-1]} was refused: {cause}") from cause
        return output

    with platform.activate(), OperatorInterceptor(note):
        actual = [output.cpu() for output in run(Bench(platform, sizes, dtype, is_oracle=False))]
    oracle = create_oracle(sizes.model, platform.traits.block_size)
    expected = run(Bench(oracle, sizes, dtype, is_oracle=True))
    tolerance = INT8_TOLERANCE if quantised else TOLERANCES[dtype]
    return Outcome(largest_error(actual, expected), tolerance, list(dict.fromkeys(calls)))


def largest_error(actual: Iterable[Tensor], expected: Iterable[Tensor]) -> float:
    """As a share of each expected tensor's largest value. NaN if any value is."""
    errors = [
        (ours.float() - theirs.float()).abs().max() / theirs.float().abs().max()
        if ours.shape == theirs.shape
        else torch.tensor(torch.inf)
        for ours, theirs in zip(actual, expected, strict=True)
    ]
    return torch.stack(errors).max().item()
