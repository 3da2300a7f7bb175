"""Chooses the platform. Nothing outside this package knows one from another."""

import torch

from npu_runtime.config import EngineConfig
from npu_runtime.errors import ConfigError
from npu_runtime.platforms.cpu.platform import CpuPlatform
from npu_runtime.platforms.platform import Platform
from npu_runtime.platforms.reference.platform import ReferencePlatform
from npu_runtime.validation import choose_from, quote

_PLATFORMS: dict[str, type[Platform]] = {
    "auto": CpuPlatform,
    "cpu": CpuPlatform,
    "reference": ReferencePlatform,
}


def create_platform(config: EngineConfig, checkpoint_dtype: torch.dtype) -> Platform:
    name = config.platform.strip().lower()
    if name not in _PLATFORMS:
        raise ConfigError(
            f"model.json: 'platform' cannot be {quote(config.platform)}: {choose_from(name, _PLATFORMS)}"
        )
    return _PLATFORMS[name](
        config, checkpoint_dtype if config.dtype == "auto" else getattr(torch, config.dtype)
    )
