"""Chooses the platform."""

from collections.abc import Callable, Collection
from functools import partial

import torch

from npu_runtime.config import EngineConfig
from npu_runtime.errors import ConfigError
from npu_runtime.platforms.ascend.chips import CHIPS
from npu_runtime.platforms.ascend.stack import Stack, installed_torch_npu
from npu_runtime.platforms.ascend.start import import_torch_npu, start_ascend
from npu_runtime.platforms.ascend.traits import AscendTraits
from npu_runtime.platforms.cpu.platform import CpuPlatform, CpuTraits
from npu_runtime.platforms.cuda.platform import CudaTraits, start_cuda
from npu_runtime.platforms.platform import Platform, Survey
from npu_runtime.platforms.reference.platform import ReferencePlatform, ReferenceTraits
from npu_runtime.platforms.traits import ModelShape, Traits
from npu_runtime.validation import choose_from, quote


def _detect(config: EngineConfig, model: ModelShape) -> Platform:
    # On a machine that is meant to use an NPU, a broken set-up is an error and never a slow server.
    if Stack.inspect().is_present:
        return start_ascend(config, model, forced=None)
    return start_cuda(config, model) if torch.cuda.is_available() else CpuPlatform(config, model)


_Start = Callable[[EngineConfig, ModelShape], Platform]
_Plan = Callable[[EngineConfig, ModelShape], Traits]

# By its name in model.json: what starts a platform, and what says how it would run a model.
_KNOWN: dict[str, tuple[_Start, _Plan]] = {
    **{chip.name: (partial(start_ascend, forced=chip), partial(AscendTraits, chip=chip)) for chip in CHIPS},
    "cuda": (start_cuda, CudaTraits),
    "cpu": (CpuPlatform, CpuTraits),
    "reference": (ReferencePlatform, ReferenceTraits),
}
PLATFORMS: dict[str, _Start] = {"auto": _detect, **{name: start for name, (start, _) in _KNOWN.items()}}


def create_platform(config: EngineConfig, model: ModelShape) -> Platform:
    return PLATFORMS[_platform_name(config, PLATFORMS)](config, model)


def create_traits(config: EngineConfig, model: ModelShape) -> Traits:
    """Of a platform that need not be at hand."""
    _, traits = _KNOWN[_platform_name(config, _KNOWN)]
    return traits(config, model)


def _platform_name(config: EngineConfig, valid: Collection[str]) -> str:
    name = config.platform.strip().lower()
    if name not in valid:
        raise ConfigError(
            f"model.json: 'platform' cannot be {quote(config.platform)}: {choose_from(name, valid)}"
        )
    return name


def import_device_libraries() -> None:
    """Imports the installed vendor packages, or raises ConfigError with the likely cause."""
    if installed_torch_npu():
        import_torch_npu()


def create_oracle(model: ModelShape, block_size: int) -> Platform:
    """The platform that the others are checked against."""
    config = EngineConfig(model="unused", dtype="float32", block_size=block_size)
    return ReferencePlatform(config, model)


def survey_software() -> Survey:
    """The vendor software that is installed. Starts no device, so it works on a broken set-up too."""
    stack = Stack.inspect()
    return stack.survey() if stack.is_present else Survey({"Ascend software": "none"}, [])
