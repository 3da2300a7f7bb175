"""Model repositories: the packaged one, and those of users."""

import json
import re
import shutil
from functools import lru_cache
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING

from npu_runtime.config import EngineConfig, read_config
from npu_runtime.errors import ConfigError
from npu_runtime.request_limits import RequestLimits

if TYPE_CHECKING:
    from npu_runtime.engine.tokenizer import Tokenizer

MODEL_NAME = "llm"
# Triton puts the model's name and its folders, unquoted, into a shell command that starts the backend.
SHELL_SAFE = re.compile(r"[\w@%+=:,./-]+")


def packaged(name: str) -> Path:
    return Path(str(resources.files("npu_runtime") / "share" / name))


def default_config() -> EngineConfig:
    return read_config(packaged(f"model_repository/{MODEL_NAME}/1/model.json"))


def write_repository(target: Path, config: EngineConfig) -> None:
    """The packaged repository, with these settings."""
    source = packaged(f"model_repository/{MODEL_NAME}/config.pbtxt").parents[1]
    shutil.copytree(source, target, dirs_exist_ok=True, copy_function=shutil.copyfile)
    settings = json.dumps(config.model_dump(exclude_defaults=True), indent=2)
    (target / MODEL_NAME / "1" / "model.json").write_text(settings + "\n")


def link_repository(target: Path, repository: Path) -> None:
    """Gives the user's repository a path that Triton can handle."""
    if not repository.is_dir():
        raise ConfigError(f"the model repository {repository} is not a folder")
    if (repository / "config.pbtxt").exists():
        raise ConfigError(f"{repository} is one model; the model repository is the folder that holds it")
    for model in repository.iterdir():
        if model.is_dir() and not SHELL_SAFE.fullmatch(model.name):
            raise ConfigError(
                f"Triton cannot start the model {model.name!r}: its name has spaces or shell characters"
            )
    target.symlink_to(repository)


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

    return Tokenizer.of(_load_settings(settings, changed_at).model)


@lru_cache(maxsize=8)
def _load_context(settings: Path, changed_at: int) -> int:
    from npu_runtime.models.architecture import Architecture
    from npu_runtime.models.download import TOKENIZER_FILES, model_folder

    config = _load_settings(settings, changed_at)
    return config.max_model_len or Architecture(model_folder(config.model, TOKENIZER_FILES)).spec.max_context
