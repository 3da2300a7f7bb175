"""Decides from a checkpoint's files and the settings whether its vision tower can be served."""

import logging
from pkgutil import resolve_name
from typing import Any, NamedTuple

from npu_runtime.checkpoint.architecture import Architecture
from npu_runtime.checkpoint.model_types import OPTIONAL_TOWER_TYPES, TOWER_TYPES
from npu_runtime.config import EngineConfig
from npu_runtime.errors import ConfigError
from npu_runtime.images.formats import ImageFormat
from npu_runtime.images.settings import image_format, most_images, read_processor_files
from npu_runtime.layers.weights import TensorSource
from npu_runtime.models.tower import Tower
from npu_runtime.models.tower_spec import TowerSpec

logger = logging.getLogger(__name__)

# What `plan` assumes without the processor's file: the largest images of the released checkpoints.
_RELEASED_QWEN = {"size": {"shortest_edge": 256**2, "longest_edge": 4096**2}}
_RELEASED_TILES_PER_EDGE = 4


class ChosenTower(NamedTuple):
    kind: type[Tower]
    spec: TowerSpec
    images: ImageFormat
    # Whether the model starts without it, if it cannot be loaded or would shorten `max_model_len`.
    is_optional: bool


class NoTower(NamedTuple):
    cause: str  # completes "this model takes no images, since"


def choose_tower(
    config: EngineConfig, architecture: Architecture, tensors: TensorSource | None
) -> ChosenTower | NoTower:
    """For an architecture that has one. `plan` has no tensors."""
    is_optional = architecture.model_type in OPTIONAL_TOWER_TYPES
    if config.language_model_only:
        return NoTower("'language_model_only' is set")
    try:
        if not most_images(config):
            return NoTower("'limit_mm_per_prompt' allows none")
        return _describe(config, architecture, tensors, is_optional)
    except ConfigError as error:
        return leave_out(error, is_optional)


def leave_out(error: Exception, is_optional: bool) -> NoTower:
    """Raises ConfigError unless the tower is optional."""
    if not is_optional:
        raise ConfigError(f"{error}; to serve only text, set 'language_model_only'") from error
    logger.warning("the vision tower is left out, so images are refused: %s", error)
    return NoTower("its vision tower could not be loaded; the server's log has the cause")


def _describe(
    config: EngineConfig, architecture: Architecture, tensors: TensorSource | None, is_optional: bool
) -> ChosenTower | NoTower:
    stored = read_processor_files(architecture.folder)
    if stored is None and tensors is not None:
        return _lacking("preprocessor_config.json", is_optional)
    kind: Any = resolve_name(f"npu_runtime.models.{TOWER_TYPES[architecture.model_type]}")
    try:
        spec: TowerSpec = kind.describe(architecture.tower_keys, architecture.spec)
    except (TypeError, ValueError, KeyError, ZeroDivisionError) as cause:
        raise ConfigError(f"config.json: 'vision_config' is not valid: {cause!r}") from cause
    if not 0 <= spec.input.image_token_id < architecture.spec.vocab_size:
        raise ConfigError(f"config.json: 'image_token_id' is {spec.input.image_token_id}, which is no token")
    if tensors is not None and not tensors.has(f"{spec.names.patches}.weight"):
        return _lacking("weights for a vision tower", is_optional)
    images = image_format(_as_released(spec) if stored is None else stored, spec.input, config)
    return ChosenTower(kind, spec, images, is_optional)


def _lacking(part: str, is_optional: bool) -> NoTower:
    """Many fine-tunes and quantised copies are for text alone, so this is no fault in them."""
    cause = f"its checkpoint has no {part}"
    if not is_optional:
        raise ConfigError(f"this model takes images, but {cause}")
    logger.info("this model takes no images, since %s", cause)
    return NoTower(cause)


def _as_released(spec: TowerSpec) -> dict[str, Any]:
    edge = spec.input.tile_edge
    if not edge:
        return _RELEASED_QWEN
    return {
        "max_image_size": {"longest_edge": edge},
        "size": {"longest_edge": _RELEASED_TILES_PER_EDGE * edge},
    }
