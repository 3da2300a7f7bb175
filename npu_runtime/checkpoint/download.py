"""Finds a model's folder, and downloads what it needs from a hub if it is not local."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from npu_runtime.checkpoint.file_names import MODULES_FILE, TOKENIZER_FILES, entry_file, has_only_gguf
from npu_runtime.checkpoint.hub_source import WEIGHTS, HubSource, Wanted
from npu_runtime.config import EngineConfig, local_folder, with_absolute_paths
from npu_runtime.config.adapters import CONFIG_FILE, WEIGHTS_FILE, adapter_as_model
from npu_runtime.config.paths import expand_path, gguf_refusal, path_text
from npu_runtime.validation import quote, read_json_object

logger = logging.getLogger(__name__)

_MODEL_FILES = ["generation_config.json", MODULES_FILE, WEIGHTS]


def checkpoint_folder(config: EngineConfig, wanted_files: Sequence[str] | None = None) -> Path:
    """Returns the folder of the model that the settings name.

    By default it downloads the whole checkpoint, once config.json shows that it can be served. With
    `wanted_files`, which are names or patterns, it downloads only those, config.json and ModelSlim's
    description.
    """
    source = HubSource(config.model, config.revision, _cache_dir(config.download_dir))
    if wanted_files is not None:
        return _find(source, Wanted(wanted_files, config.hf_overrides))
    _warn_of_idle_revision(config.model, config.revision)
    files = _MODEL_FILES if _has_separate_tokenizer(config) else [*_MODEL_FILES, *TOKENIZER_FILES]
    return _find(source, Wanted(files, config.hf_overrides, checks_model_type=True))


def tokenizer_folder(config: EngineConfig) -> Path:
    """Returns the folder of the tokenizer that the settings name. It downloads no weights."""
    if not _has_separate_tokenizer(config):
        # A chat's sampling defaults are read from the same folder.
        return checkpoint_folder(config, ["generation_config.json", *TOKENIZER_FILES])
    name = config.tokenizer or config.model
    _warn_of_idle_revision(name, config.tokenizer_revision)
    revision = config.tokenizer_revision or config.revision
    # A repository that holds only a tokenizer has no config.json.
    source = HubSource(name, revision, _cache_dir(config.download_dir), "tokenizer_config.json")
    return _find(source, Wanted(["config.json", *TOKENIZER_FILES], {}), "tokenizer")


def model_folder(
    model: str, wanted_files: Sequence[str] | None = None, download_dir: str | None = None
) -> Path:
    """Like `checkpoint_folder`, for a folder or the main branch of a hub id, such as a draft head's."""
    config = EngineConfig.model_construct(model=model, download_dir=download_dir)
    return checkpoint_folder(config, wanted_files)


def adapter_folder(name: str, download_dir: str | None) -> Path:
    """Returns the folder of a LoRA adapter, which may be a hub id."""
    source = HubSource(name, None, _cache_dir(download_dir), CONFIG_FILE)
    return _find(source, Wanted([WEIGHTS_FILE], {}), "adapter")


def with_downloads(config: EngineConfig) -> EngineConfig:
    """Downloads the model and its tokenizer, and returns settings that name their folders.

    The name that the model was given by becomes one of its served names.
    """
    update: dict[str, Any] = {
        "model": path_text(checkpoint_folder(config)),
        "served_model_name": tuple(dict.fromkeys([*config.served_model_name, config.model])),
    }
    if _has_separate_tokenizer(config):
        update["tokenizer"] = path_text(tokenizer_folder(config))
    return with_absolute_paths(config.model_copy(update=update))


def _has_separate_tokenizer(config: EngineConfig) -> bool:
    return bool(config.tokenizer or config.tokenizer_revision)


def _cache_dir(download_dir: str | None) -> Path | None:
    return expand_path(download_dir).absolute() if download_dir else None


def _warn_of_idle_revision(name: str, revision: str | None) -> None:
    folder = expand_path(name)
    # `with_downloads` names a snapshot in the cache, and keeps its revision for the workers of other hosts.
    if revision and os.path.isdir(folder) and folder.parent.name != "snapshots":  # noqa: PTH112
        logger.warning("%s is a folder, so the revision %s has no effect", name, quote(revision))


def _find(source: HubSource, wanted: Wanted, what: str = "model") -> Path:
    if folder := local_folder(source.model, what):
        needs_weights = WEIGHTS in wanted.files or not (folder / source.first_file).exists()
        if needs_weights and not entry_file(folder) and has_only_gguf(path.name for path in folder.glob("*")):
            raise gguf_refusal(source.model)
        if what == "model" and needs_weights and not entry_file(folder) and (folder / CONFIG_FILE).is_file():
            base_model = read_json_object(folder / CONFIG_FILE).get("base_model_name_or_path")
            raise adapter_as_model(source.model, base_model)
        return folder
    # Imported here, since the hub's client is slow to import and a folder has no use for it.
    from npu_runtime.checkpoint.fetching import fetch

    return fetch(source, wanted, what)
