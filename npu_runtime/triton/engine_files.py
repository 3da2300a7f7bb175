"""What the steps of an ensemble need of their engine, by the settings that the engine has loaded."""

from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from npu_runtime.config import EngineConfig, read_config
from npu_runtime.errors import ConfigError
from npu_runtime.request_limits import RequestLimits
from npu_runtime.triton.loaded import LoadedEngine, LoadedEngines, backend_folder

if TYPE_CHECKING:
    from npu_runtime.chat.model import ChatModel
    from npu_runtime.engine.tokenizer import Tokenizer


@dataclass
class _EngineFiles:
    """Of one load of an engine. The files are read on first use, so that an idle ensemble costs little."""

    config: EngineConfig
    # None if the settings come from model.json, since the engine has never been loaded.
    loaded: LoadedEngine | None = None

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        from npu_runtime.engine.tokenizer import Tokenizer

        return Tokenizer.of(self.config)

    @cached_property
    def chat_model(self) -> "ChatModel":
        from npu_runtime.chat.model import ChatModel

        return ChatModel(self.tokenizer, self.config, self.context)

    @cached_property
    def context(self) -> int:
        if self.loaded:
            return self.loaded.max_model_len
        if self.config.max_model_len:
            return self.config.max_model_len
        from npu_runtime.checkpoint.architecture import Architecture
        from npu_runtime.checkpoint.download import checkpoint_folder
        from npu_runtime.checkpoint.file_names import TOKENIZER_FILES

        folder = checkpoint_folder(self.config, TOKENIZER_FILES)
        return Architecture(folder, self.config.hf_overrides).spec.as_served(self.config).max_context


# By the model's folder. An entry outlasts an unload, since the engine's last responses may still come.
_last_loaded: dict[Path, _EngineFiles] = {}


def config_of(model: Path) -> EngineConfig:
    return _files_of(model).config


def tokenizer_of(model: Path) -> "Tokenizer":
    return _files_of(model).tokenizer


def chat_model_of(model: Path) -> "ChatModel":
    return _files_of(model).chat_model


def limits_of(model: Path) -> RequestLimits:
    return config_of(model).request_limits


def context_of(model: Path) -> int:
    return _files_of(model).context


def _files_of(model: Path) -> _EngineFiles:
    engine = _loaded_engines().current().get(model.name)
    files = _last_loaded.get(model)
    if engine and not (files and files.loaded is engine):
        files = _EngineFiles(engine.config, engine)
        _last_loaded[model] = files
    # A step can also be called by itself, without its engine.
    return files or _read_files(*_newest_settings(model))


@cache
def _loaded_engines() -> LoadedEngines:
    return LoadedEngines(backend_folder())


def _newest_settings(model: Path) -> tuple[Path, int]:
    """The model.json of the highest version, and when it was changed."""
    versions = [path for path in model.glob("*/model.json") if path.parent.name.isdecimal()]
    if not versions:
        raise ConfigError(f"the repository has no model {model.name!r} with a model.json")
    settings = max(versions, key=lambda path: int(path.parent.name))
    return settings, settings.stat().st_mtime_ns


@lru_cache(maxsize=1)
def _read_files(settings: Path, changed_at: int) -> _EngineFiles:
    return _EngineFiles(read_config(settings.resolve()))
