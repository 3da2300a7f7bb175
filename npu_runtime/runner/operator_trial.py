"""Tries a device's fused calls before the model loads, and puts those that fail back on PyTorch."""

import json
import logging
import time
from collections.abc import Callable
from contextlib import suppress

import torch

from npu_runtime.checkpoint.checkpoint import Checkpoint
from npu_runtime.config import EngineConfig
from npu_runtime.distributed import peers
from npu_runtime.errors import ConfigError
from npu_runtime.platforms.operators import OPERATOR_NAMES
from npu_runtime.platforms.platform import Platform
from npu_runtime.platforms.registry import create_platform
from npu_runtime.platforms.traits import ModelShape, Traits
from npu_runtime.runner.operator_checks import (
    INT4_CHECKS,
    INT8_CHECKS,
    check_names,
    check_operator,
    operator_of,
)
from npu_runtime.runner.operator_sizes import OperatorSizes

logger = logging.getLogger(__name__)


def create_checked_platform(config: EngineConfig, shape: ModelShape, checkpoint: Checkpoint) -> Platform:
    """All ranks call this together, and get the same fallbacks."""
    return create_platform_after_trial(
        config, shape, lambda traits: OperatorSizes.of(checkpoint, shape, traits)
    )


def create_platform_after_trial(
    config: EngineConfig, shape: ModelShape, find_sizes: Callable[[Traits], OperatorSizes]
) -> Platform:
    platform = create_platform(config, shape)
    # On the host, the kernels are this package's own, and no vendor's release can change them.
    if not (config.check_operators and platform.is_asynchronous):
        return platform
    started = time.monotonic()
    platform, own = _try_operators(platform, find_sizes(platform.traits))
    faults = _of_all_ranks(own) if config.world_size > 1 else own
    for operator, fault in faults.items():
        outcome = "runs on its slow PyTorch fallback" if operator in OPERATOR_NAMES else "is not used"
        logger.warning("%s %s, since %s", operator, outcome, fault)
    if others := [operator for operator in faults if operator not in own]:
        platform = falling_back(platform, shape, others)
    release_memory(platform)
    logger.info("tried the fused operators in %.1f s", time.monotonic() - started)
    return platform


def falling_back(platform: Platform, shape: ModelShape, operators: list[str]) -> Platform:
    """A new platform, since a fallback can change the layouts, the block size and the graphs."""
    config = platform.traits.config
    fallbacks = (*config.fallback_operators, *operators)
    return create_platform(config.model_copy(update={"fallback_operators": fallbacks}), shape)


def least_to_give_up(check: str, platform: Platform, sizes: OperatorSizes) -> str:
    """For a check that has failed: an optional call without which it passes, or else its whole operator."""
    for call in _optional_calls(check, platform):
        # A device that the failure has left unusable cannot start another platform.
        with suppress(RuntimeError):
            if not _find_fault(check, falling_back(platform, sizes.model, [call]), sizes):
                return call
    return operator_of(check)


def release_memory(platform: Platform) -> None:
    """Hands back to the driver what no tensor uses any more."""
    platform.ops.begin_step()
    with platform.activate():
        platform.release_unused_memory()


def _try_operators(platform: Platform, sizes: OperatorSizes) -> tuple[Platform, dict[str, str]]:
    """Returns a platform without the operators that failed, and the fault of each."""
    faults = {}
    for check in check_names(sizes):
        if not (_listed_calls(check, platform) and (fault := _find_fault(check, platform, sizes))):
            continue
        operator = least_to_give_up(check, platform, sizes)
        faults[operator] = fault
        # At once, so that the operators which call this one are not blamed too.
        try:
            platform = falling_back(platform, sizes.model, [operator])
            second = _find_fault(check, platform, sizes)
        except RuntimeError as cause:
            second = str(cause)
        if second:
            fallbacks = json.dumps(
                list(dict.fromkeys([*platform.traits.config.fallback_operators, operator]))
            )
            raise ConfigError(
                f"{operator} failed its check, since {fault}. Its PyTorch fallback failed too: {second}. "
                "A failed call can leave a device unusable until the process ends, so set "
                f'"fallback_operators": {fallbacks} in model.json, and start again'
            )
    return platform, faults


def _listed_calls(check: str, platform: Platform) -> tuple[str, ...]:
    operator = operator_of(check)
    for_int8 = platform.ops.int8_calls.get(operator, ()) if check in INT8_CHECKS else ()
    for_int4 = platform.ops.int4_calls.get(operator, ()) if check in INT4_CHECKS else ()
    return (*platform.ops.calls.get(operator, ()), *for_int8, *for_int4, *_optional_calls(check, platform))


def _optional_calls(check: str, platform: Platform) -> list[str]:
    calls = platform.ops.optional_calls.get(operator_of(check), ())
    return [call for call in calls if call not in platform.ops.avoided_calls]


def _find_fault(check: str, platform: Platform, sizes: OperatorSizes) -> str | None:
    """As text, since an exception's traceback would hold on to the device's memory."""
    try:
        outcome = check_operator(check, platform, sizes)
    except torch.OutOfMemoryError as cause:
        raise ConfigError(f"{platform.describe()} has no room even for one layer: {cause}") from None
    except Exception as cause:
        return " ".join(str(cause).split()) or repr(cause)
    if outcome.passed:
        return None
    listed = _listed_calls(check, platform)
    # A check also runs operators that have passed their own.
    passed = {call for calls in platform.ops.calls.values() for call in calls}.difference(listed)
    calls = ", ".join([call for call in outcome.vendor_calls if call not in passed] or listed) or "PyTorch"
    return (
        f"its result from {calls} is wrong by {outcome.error:.1e}, where {outcome.tolerance:.0e} is allowed"
    )


def _of_all_ranks(own: dict[str, str]) -> dict[str, str]:
    """Each operator that failed anywhere, with its fault on the first such rank."""
    faults: dict[str, str] = {}
    for rank, theirs in enumerate(peers.share(own)):
        for operator, fault in theirs.items():
            faults.setdefault(operator, f"on rank {rank} {fault}")
    return faults
