"""Makes the settings from a model.json and the values that override it, and finds the paths in them."""

import logging
import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from npu_runtime.config import vllm_keys
from npu_runtime.config.adapters import LIST_FILE, read_adapter_list
from npu_runtime.config.engine import EngineConfig
from npu_runtime.config.paths import expand_path, path_text
from npu_runtime.errors import ConfigError
from npu_runtime.validation import quote, read_json_object

logger = logging.getLogger(__name__)

# New values by key. A key with dots, such as "speculative_config.method", changes one key inside another.
Overrides = Mapping[str, Any]


def read_config(path: Path, overrides: Overrides | None = None) -> EngineConfig:
    """Reads a model.json. Its relative paths are looked for beside it, and then in the working directory."""

    def note_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                logger.warning("%s has the key %s %d times, and the last counts", path, quote(key), count)
        return dict(pairs)

    overrides = overrides or {}
    keys = read_json_object(path, object_pairs_hook=note_repeats)
    config = _validate(keys, overrides)
    if config.enable_lora and "lora_modules" not in overrides:
        config = _with_listed_adapters(config, path.with_name(LIST_FILE))
    return _resolve_paths(config, [path.parent, Path()], except_keys=overrides)


def config_for(model: str, overrides: Overrides | None = None) -> EngineConfig:
    """The settings for a command's MODEL argument: a hub id, a folder, or the path of a model.json."""
    if names_settings_file(model):
        return read_config(expand_path(model), overrides)
    return _validate({"model": model}, overrides or {})


def names_settings_file(model: str) -> bool:
    return model.lower().endswith(".json") and not os.path.isdir(expand_path(model))  # noqa: PTH112


def with_overrides(config: EngineConfig, overrides: Overrides) -> EngineConfig:
    return _validate(config.model_dump(exclude_unset=True), overrides) if overrides else config


def with_absolute_paths(config: EngineConfig) -> EngineConfig:
    """The same settings for a new model.json or another process, which has another working directory."""
    return _resolve_paths(config, [Path()], except_keys=())


def _with_listed_adapters(config: EngineConfig, path: Path) -> EngineConfig:
    if not os.path.lexists(path):
        return config
    listed = [{"name": name, "path": folder} for name, folder in read_json_object(path).items()]
    own = [{"name": name, "path": folder} for name, folder in (config.lora_modules or {}).items()]
    try:
        adapters = read_adapter_list([*listed, *own])
    except ValueError as cause:
        raise ConfigError(f"{path}: {cause}") from None
    return with_overrides(config, {"lora_modules": adapters})


def _validate(keys: dict[str, Any], overrides: Overrides) -> EngineConfig:
    # Older names are replaced first, so that an override finds its key under either name.
    keys = vllm_keys.with_current_names(keys)
    # Whole keys come first, so that they do not undo a change inside them.
    for key in sorted(overrides, key=lambda key: key.count(".")):
        keys = _with_value(keys, key.split("."), overrides[key])
    return EngineConfig.model_validate(keys)


def _with_value(keys: Any, path: list[str], value: Any) -> Any:
    if not path:
        return value
    keys = keys if isinstance(keys, dict) else {}
    return keys | {path[0]: _with_value(keys.get(path[0]), path[1:], value)}


def _resolve_paths(config: EngineConfig, bases: Sequence[Path], except_keys: Collection[str]) -> EngineConfig:
    """Makes each path absolute, under the first base that has it. Hub ids and template texts stay."""

    def resolve(key: str, text: str) -> str:
        if key in except_keys or key.partition(".")[0] in except_keys:
            return text
        candidates = [(base / expand_path(text)).absolute() for base in bases]
        exists = os.path.isfile if key == "chat_template" else os.path.isdir
        for candidate in candidates:
            if exists(candidate):
                return path_text(candidate)
        # The first download makes this folder.
        return path_text(candidates[0]) if key == "download_dir" else text

    return config.with_paths(resolve)
