"""What ensembles and the gateway read from an engine's folder, again whenever model.json changes."""

from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from npu_runtime.config import EngineConfig, read_config
from npu_runtime.errors import ConfigError
from npu_runtime.request_limits import RequestLimits

if TYPE_CHECKING:
    from npu_runtime.engine.tokenizer import Tokenizer


def tokenizer_of(model: Path) -> "Tokenizer":
    """Loaded on first use."""
    return _load_tokenizer(*_current_settings(model))


def limits_of(model: Path) -> RequestLimits:
    return _load_settings(*_current_settings(model)).request_limits


def context_of(model: Path) -> int:
    """Its `max_model_len`, unless the engine had to lower that."""
    return _load_context(*_current_settings(model))


def _current_settings(model: Path) -> tuple[Path, int]:
    """The model.json of the highest version, and when it was changed."""
    versions = [path for path in model.glob("*/model.json") if path.parent.name.isdecimal()]
    if not versions:
        raise ConfigError(f"the repository has no model {model.name!r} with a model.json")
    settings = max(versions, key=lambda path: int(path.parent.name))
    return settings, settings.stat().st_mtime_ns


@lru_cache(maxsize=8)
def _load_settings(settings: Path, changed_at: int) -> EngineConfig:
    return read_config(settings.resolve())


@lru_cache(maxsize=8)
def _load_tokenizer(settings: Path, changed_at: int) -> "Tokenizer":
    # Imported here, so that an idle ensemble or gateway costs neither start-up time nor much memory.
    from npu_runtime.engine.tokenizer import Tokenizer

    return Tokenizer.of(_load_settings(settings, changed_at))


@lru_cache(maxsize=8)
def _load_context(settings: Path, changed_at: int) -> int:
    from npu_runtime.checkpoint.architecture import Architecture
    from npu_runtime.checkpoint.download import TOKENIZER_FILES, model_folder

    config = _load_settings(settings, changed_at)
    if config.max_model_len:
        return config.max_model_len
    return Architecture(model_folder(config.model, TOKENIZER_FILES)).spec.as_served(config).max_context
