"""Resolves the method `auto`: a lookup, and beside it the head that is named or that the checkpoint has."""

import logging

from npu_runtime.checkpoint.architecture import Architecture
from npu_runtime.checkpoint.download import model_folder
from npu_runtime.config import AUTO, EngineConfig, HeadWithLookup
from npu_runtime.errors import ConfigError
from npu_runtime.layers.weights import TensorSource
from npu_runtime.speculation.head_kinds import method_of
from npu_runtime.speculation.mtp import has_built_in
from npu_runtime.speculation.rotation import GAINS, lacks_gains

logger = logging.getLogger(__name__)


def resolve_auto(config: EngineConfig, architecture: Architecture, tensors: TensorSource) -> EngineConfig:
    """Settings with another method, or without any head to add, are returned as they are."""
    settings = config.speculative_config
    if settings and settings.method == "mtp" and not settings.model and lacks_gains(architecture, tensors):
        raise ConfigError(
            f"ModelSlim's description sets 'is_rot_used', but the checkpoint has no tensor {GAINS}, "
            "which its MTP head needs"
        )
    if settings is None or settings.method != AUTO:
        return config
    if settings.model:
        folder = model_folder(settings.model, ["config.json"], config.download_dir)
        method = method_of(folder)
    elif has_built_in(tensors, architecture.spec):
        method = "mtp"
    else:
        return config
    resolved = HeadWithLookup.model_validate(settings.model_dump() | {"method": method})
    if not settings.model and (
        lacks_gains(architecture, tensors) or not architecture.suits_rotation(resolved)
    ):
        logger.warning(
            "only the lookup drafts, since the MTP head cannot read this checkpoint's rotated states"
        )
        return config
    return config.model_copy(update={"speculative_config": resolved})
