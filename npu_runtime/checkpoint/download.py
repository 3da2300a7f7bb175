"""Finds a model's folder, and downloads what it needs from the Hugging Face Hub if it is not local."""

import fnmatch
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePath

from huggingface_hub import constants

from npu_runtime.checkpoint.file_names import ENTRY_FILES, VOCABULARIES, entry_file, read_index
from npu_runtime.checkpoint.model_types import read_model_config
from npu_runtime.checkpoint.schemes import MODELSLIM_DESCRIPTION, read_scheme
from npu_runtime.checkpoint.snapshots import (
    CachedSnapshot,
    HubError,
    HubSnapshot,
    HubUnreachableError,
    IncompleteCopyError,
    ModelNotOfferedError,
    Snapshot,
)
from npu_runtime.config import local_folder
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
_CHECKPOINT_FILES = ["generation_config.json", *TOKENIZER_FILES, WEIGHTS]
_MODELSLIM_SCHEMES = ("w8a8", "w8a8_dynamic", "w8a8_mix")


def model_folder(model: str, wanted_files: Sequence[str] | None = None) -> Path:
    """Returns the folder of `model`, which is a folder already or a hub id.

    By default it downloads the whole checkpoint, once config.json shows that it can be served. With
    `wanted_files`, which are names or patterns, it downloads only those, config.json and ModelSlim's
    description.
    """
    if folder := local_folder(model):
        return folder
    try:
        return _download_or_reuse(model, wanted_files)
    except HubError as failure:
        raise ConfigError(f"model {quote(model)} is not a folder, {_explain(failure)}") from failure


def _download_or_reuse(model: str, wanted_files: Sequence[str] | None) -> Path:
    try:
        return _fill(HubSnapshot(model), wanted_files)
    except HubError as failure:
        with suppress(IncompleteCopyError):
            folder = _fill(CachedSnapshot(model), wanted_files)
            if not constants.HF_HUB_OFFLINE:
                logger.warning("%s, so the cached copy of %s is used", failure, model)
            return folder
        if not isinstance(failure, HubUnreachableError):
            raise
    # Nothing is cached, and one slow reply should not refuse a first download.
    return _fill(HubSnapshot(model), wanted_files)


def _fill(snapshot: Snapshot, wanted_files: Sequence[str] | None) -> Path:
    """Fetches the vocabulary and the weights last, so a cached copy that has them is complete."""
    folder = snapshot.folder
    if wanted_files is None:
        read_model_config(folder / "config.json")
        wanted_files = _CHECKPOINT_FILES
    _fetch_matches(snapshot, [MODELSLIM_DESCRIPTION])
    if WEIGHTS in wanted_files:
        # This refuses a quantisation that is not supported.
        read_scheme(folder, read_json_object(folder / "config.json"))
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
