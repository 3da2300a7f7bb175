"""Finds a model's folder, and downloads what it needs from the Hugging Face Hub if it is not local."""

import fnmatch
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from huggingface_hub import constants

from npu_runtime.checkpoint.file_names import ENTRY_FILES, VOCABULARIES, entry_file, read_index
from npu_runtime.checkpoint.model_types import read_model_config
from npu_runtime.checkpoint.overrides import apply_overrides
from npu_runtime.checkpoint.schemes import MODELSLIM_DESCRIPTION, read_scheme
from npu_runtime.checkpoint.snapshots import (
    CachedSnapshot,
    HubError,
    HubSnapshot,
    HubSource,
    HubUnreachableError,
    IncompleteCopyError,
    ModelNotOfferedError,
    Snapshot,
)
from npu_runtime.config import EngineConfig, local_folder, with_absolute_paths
from npu_runtime.config.paths import expand_path, path_text
from npu_runtime.errors import ConfigError
from npu_runtime.validation import quote, read_json_object

logger = logging.getLogger(__name__)

TOKENIZER_FILES = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "tokenizer.*.json",
    *VOCABULARIES,
]
# Among the wanted files, this stands for the weights, whatever their index calls them.
WEIGHTS = "*.safetensors"
_MODEL_FILES = ["generation_config.json", WEIGHTS]
_MODELSLIM_SCHEMES = ("w8a8", "w8a8_dynamic", "w8a8_mix")


def checkpoint_folder(config: EngineConfig, wanted_files: Sequence[str] | None = None) -> Path:
    """Returns the folder of the model that the settings name.

    By default it downloads the whole checkpoint, once config.json shows that it can be served. With
    `wanted_files`, which are names or patterns, it downloads only those, config.json and ModelSlim's
    description.
    """
    source = HubSource(config.model, config.revision, _cache_dir(config.download_dir))
    if wanted_files is not None:
        return _find(source, _Wanted(wanted_files, config.hf_overrides))
    _warn_of_idle_revision(config.model, config.revision)
    files = _MODEL_FILES if _has_separate_tokenizer(config) else [*_MODEL_FILES, *TOKENIZER_FILES]
    return _find(source, _Wanted(files, config.hf_overrides, checks_model_type=True))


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
    return _find(source, _Wanted(["config.json", *TOKENIZER_FILES], {}), "tokenizer")


def model_folder(
    model: str, wanted_files: Sequence[str] | None = None, download_dir: str | None = None
) -> Path:
    """Like `checkpoint_folder`, for a folder or the main branch of a hub id, such as a draft head's."""
    config = EngineConfig.model_construct(model=model, download_dir=download_dir)
    return checkpoint_folder(config, wanted_files)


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


class _Wanted(NamedTuple):
    """What a download is for."""

    files: Sequence[str]
    hf_overrides: Mapping[str, Any]
    checks_model_type: bool = False


def _has_separate_tokenizer(config: EngineConfig) -> bool:
    return bool(config.tokenizer or config.tokenizer_revision)


def _cache_dir(download_dir: str | None) -> Path | None:
    return expand_path(download_dir).absolute() if download_dir else None


def _warn_of_idle_revision(name: str, revision: str | None) -> None:
    folder = expand_path(name)
    # `with_downloads` names a snapshot in the cache, and keeps its revision for the workers of other hosts.
    if revision and os.path.isdir(folder) and folder.parent.name != "snapshots":  # noqa: PTH112
        logger.warning("%s is a folder, so the revision %s has no effect", name, quote(revision))


def _find(source: HubSource, wanted: _Wanted, what: str = "model") -> Path:
    if folder := local_folder(source.model, what):
        return folder
    try:
        return _download_or_reuse(source, wanted)
    except HubError as failure:
        revision = f" at revision {quote(source.revision)}" if source.revision else ""
        name = f"{what} {quote(source.model)}{revision}"
        raise ConfigError(f"{name} is not a folder, {_explain(failure)}") from failure


def _download_or_reuse(source: HubSource, wanted: _Wanted) -> Path:
    try:
        return _fill(HubSnapshot(source), wanted)
    except HubError as failure:
        with suppress(IncompleteCopyError):
            folder = _fill(CachedSnapshot(source), wanted)
            if not constants.HF_HUB_OFFLINE:
                logger.warning("%s, so the cached copy of %s is used", failure, source.model)
            return folder
        if not isinstance(failure, HubUnreachableError):
            raise
    # Nothing is cached, and one slow reply should not refuse a first download.
    return _fill(HubSnapshot(source), wanted)


def _fill(snapshot: Snapshot, wanted: _Wanted) -> Path:
    """Fetches the vocabulary and the weights last, so a cached copy that has them is complete."""
    folder = snapshot.folder
    wanted_files = wanted.files
    if wanted.checks_model_type:
        read_model_config(folder / "config.json", wanted.hf_overrides)
    _fetch_matches(snapshot, [MODELSLIM_DESCRIPTION])
    if WEIGHTS in wanted_files:
        # This refuses a quantisation that is not supported.
        read_scheme(folder, apply_overrides(read_json_object(folder / "config.json"), wanted.hf_overrides))
    _fetch_matches(snapshot, [name for name in wanted_files if name not in (*VOCABULARIES, WEIGHTS)])
    if vocabularies := [name for name in wanted_files if name in VOCABULARIES]:
        _fetch_matches(snapshot, vocabularies)
        snapshot.expect_any(vocabularies)
    if WEIGHTS in wanted_files:
        _fetch_weights(snapshot)
    return folder


def _fetch_weights(snapshot: Snapshot) -> None:
    for pattern in ENTRY_FILES:
        _fetch_matches(snapshot, [pattern])
        if any(snapshot.folder.glob(pattern)):
            break
    snapshot.expect_any(ENTRY_FILES)
    entry = entry_file(snapshot.folder)
    if entry and entry.suffix == ".json":
        shards = {str(PurePath(name)) for name in set(read_index(entry).values())}
        snapshot.fetch(shards)
        snapshot.expect_all(shards)


def _fetch_matches(snapshot: Snapshot, patterns: Sequence[str]) -> None:
    candidates = snapshot.listing or [
        *(name for name in patterns if "*" not in name),
        *_usual_modelslim_names(snapshot.folder),
    ]
    snapshot.fetch(name for pattern in patterns for name in fnmatch.filter(candidates, pattern))


def _usual_modelslim_names(folder: Path) -> list[str]:
    """Guesses file names for a mirror that lists none. ModelSlim may put its scheme into them."""
    if not (folder / "config.json").exists():
        return []
    declared = read_json_object(folder / "config.json").get("quantize")
    schemes = list(_MODELSLIM_SCHEMES)
    if isinstance(declared, str) and declared.isidentifier():
        schemes.append(declared.lower())
    suffixes = ["", *(f"_{scheme}" for scheme in schemes)]
    descriptions = [f"quant_model_description{suffix}.json" for suffix in suffixes]
    weights = [f"quant_model_weight{suffix}.safetensors" for suffix in ("s", *suffixes)]
    return [*descriptions, *weights, *(f"{name}.index.json" for name in weights)]


def _explain(failure: HubError) -> str:
    if isinstance(failure, HubUnreachableError):
        return (
            f"the cache has no complete copy, and {failure}. Download it on another machine and name its "
            "folder, or set HF_ENDPOINT to a mirror"
        )
    if isinstance(failure, ModelNotOfferedError):
        return f"and {failure}. If it is gated or private, set HF_TOKEN"
    return f"and its download from Hugging Face failed: {failure}"
