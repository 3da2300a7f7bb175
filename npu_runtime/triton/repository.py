"""Model repositories: the packaged one, and those of users."""

import json
import re
import shutil
from collections.abc import Sequence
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


def link_repository(target: Path, repository: Path, triton_arguments: Sequence[str] = ()) -> None:
    """Gives the user's repository a path that Triton can handle."""
    try:
        _check_layout(repository, may_be_empty=_takes_other_models(triton_arguments))
    except OSError as cause:
        raise ConfigError(f"cannot read the model repository {repository}: {cause.strerror}") from None
    for model in repository.iterdir():
        if model.is_dir() and not SHELL_SAFE.fullmatch(model.name):
            raise ConfigError(
                f"Triton cannot start the model {model.name!r}: its name has spaces or shell characters"
            )
    target.symlink_to(repository)


def _check_layout(repository: Path, may_be_empty: bool) -> None:
    """Triton would call itself ready with no model, or complain of each subfolder."""
    without_flag = "to serve a checkpoint or a model.json, give it to `serve` without --model-repository"
    if not repository.is_dir():
        raise ConfigError(f"the model repository {repository} is not a folder; {without_flag}")
    if not (repository / "config.pbtxt").exists() and _holds(repository, "*/config.pbtxt"):
        return
    if _holds(repository, "config.pbtxt", "[0-9]*/model.json"):
        raise ConfigError(f"{repository} is one model; the model repository is the folder that holds it")
    # Triton can do without a config.pbtxt, as for an ONNX file.
    if _holds(repository, "*/[0-9]*/model.*", "*/configs/*.pbtxt"):
        return
    if repository.resolve().name.isdecimal() and _holds(repository, "model.json", "../config.pbtxt"):
        raise ConfigError(f"{repository} is one version of a model; the model repository is two folders up")
    if _holds(repository, "*.safetensors", "*.gguf", "pytorch_model*.bin", "config.json"):
        raise ConfigError(f"{repository} is a checkpoint, not a model repository; {without_flag}")
    if may_be_empty:
        return
    if inner := next(repository.glob("*/*/config.pbtxt"), None):
        advice = f"did you mean {inner.parents[1]}?"
    elif checkpoint := _first(repository, "*/config.json", "snapshots/*/config.json"):
        advice = f"{checkpoint.parent} is a checkpoint; {without_flag}"
    elif _holds(repository, "model.json", "*/model.json"):
        advice = f"a model.json belongs in NAME/1/, beside NAME/config.pbtxt; {without_flag}"
    else:
        advice = "`triton-npu init` writes one"
    raise ConfigError(f"the model repository {repository} holds no model; {advice}")


def _takes_other_models(triton_arguments: Sequence[str]) -> bool:
    """Whether models may be added later, or come from a further repository."""
    words = [word.lower() for argument in triton_arguments for word in argument.split("=", 1)]
    return not {"explicit", "poll", "--model-repository", "--model-store"}.isdisjoint(words)


def _first(folder: Path, *patterns: str) -> Path | None:
    return next((path for pattern in patterns for path in folder.glob(pattern)), None)


def _holds(folder: Path, *patterns: str) -> bool:
    return _first(folder, *patterns) is not None
