"""Completes the settings with what the head's config.json says, and resolves the method `auto`.

That is a lookup, and beside it the head that is named or that the checkpoint has.
"""

import logging
from pathlib import Path

from npu_runtime.checkpoint.architecture import Architecture
from npu_runtime.checkpoint.download import model_folder
from npu_runtime.config import AUTO, METHODS, Drafting, EngineConfig, KnownHead, SpeculativeConfig
from npu_runtime.errors import ConfigError
from npu_runtime.layers.weights import TensorSource
from npu_runtime.speculation.block_keys import BlockKeys
from npu_runtime.speculation.head_folder import read_head_spec
from npu_runtime.speculation.head_kinds import check_method, method_of
from npu_runtime.speculation.mtp import has_built_in
from npu_runtime.speculation.rotation import GAINS, lacks_gains

logger = logging.getLogger(__name__)


def resolve_auto(config: EngineConfig, architecture: Architecture, tensors: TensorSource) -> EngineConfig:
    """Settings without a head to read or to add are returned as they are."""
    settings = config.speculative_config
    if settings and settings.method == "mtp" and not settings.model and lacks_gains(architecture, tensors):
        raise ConfigError(
            f"ModelSlim's description sets 'is_rot_used', but the checkpoint has no tensor {GAINS}, "
            "which its MTP head needs"
        )
    if settings is None or isinstance(settings, KnownHead):
        return config
    if settings.method != AUTO:
        # Before the head is downloaded.
        architecture.check_rotation(settings)
    if settings.model:
        folder = model_folder(settings.model, ["config.json"], config.download_dir)
        return config.model_copy(update={"speculative_config": _with_head_in(folder, settings)})
    if settings.method != AUTO or not has_built_in(tensors, architecture.spec):
        return config
    resolved = KnownHead.model_validate(settings.model_dump() | {"method": "mtp", "has_lookup": True})
    if lacks_gains(architecture, tensors) or not architecture.suits_rotation(resolved):
        logger.warning(
            "only the lookup drafts, since the MTP head cannot read this checkpoint's rotated states"
        )
        return config
    return config.model_copy(update={"speculative_config": resolved})


def _with_head_in(folder: Path, settings: SpeculativeConfig) -> KnownHead:
    has_lookup = settings.method == AUTO
    method = method_of(folder) if has_lookup else settings.method
    check_method(folder, method)
    found = {"method": method, "has_lookup": has_lookup}
    if METHODS[method].drafting is Drafting.FROM_TOKENS:
        found["head_layers"] = len(read_head_spec(folder, is_model=True).layers)
    if METHODS[method].drafting is Drafting.IN_A_BLOCK:
        keys = BlockKeys.read(folder)
        asked = settings.num_speculative_tokens or 0
        # Otherwise the deeper steps are the lookup's.
        if asked > keys.drafts and not (has_lookup and settings.adaptive_depth):
            raise ConfigError(
                f"model.json: 'num_speculative_tokens' cannot be {asked}: the draft head's block holds "
                f"{keys.drafts} drafts"
            )
        found["head_layers"] = keys.num_hidden_layers
        found["block_drafts"] = keys.drafts
        found["anchor_drafts"] = keys.sample_from_anchor
    return KnownHead.model_validate(settings.model_dump() | found)
