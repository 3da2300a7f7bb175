"""Model repositories: the packaged one, and those of users."""

import json
import re
import shutil
from importlib import resources
from pathlib import Path

from npu_runtime.config import EngineConfig, read_config
from npu_runtime.errors import ConfigError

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
