"""Fetches the wanted files of a model from Hugging Face or ModelScope, or finds them in its cache."""

import fnmatch
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path, PurePath

from huggingface_hub import constants

from npu_runtime.checkpoint.file_names import (
    ENTRY_FILES,
    MODULES_FILE,
    PROCESSOR_FILES,
    VOCABULARIES,
    entry_file,
    has_only_gguf,
    read_index,
)
from npu_runtime.checkpoint.hub_source import WEIGHTS, HubSource, Wanted
from npu_runtime.checkpoint.integer_scheme import IntegerScheme
from npu_runtime.checkpoint.model_types import TOWER_TYPES, read_model_config
from npu_runtime.checkpoint.overrides import apply_overrides
from npu_runtime.checkpoint.schemes import MODELSLIM_DESCRIPTION, QUANTISER_SETTINGS, read_scheme
from npu_runtime.checkpoint.sentence_files import files_of_modules, read_modules
from npu_runtime.checkpoint.snapshots import (
    HUGGING_FACE,
    FileNotOfferedError,
    Hub,
    HubError,
    HubUnreachableError,
    IncompleteCopyError,
    ModelNotOfferedError,
    Snapshot,
)
from npu_runtime.config.adapters import CONFIG_FILE, adapter_as_model
from npu_runtime.config.paths import gguf_refusal
from npu_runtime.errors import ConfigError
from npu_runtime.validation import quote, read_json_object

logger = logging.getLogger(__name__)

_MODELSLIM_SCHEMES = ("w8a8", "w8a8_dynamic", "w8a8_mix", "w4a8_dynamic")


def fetch(source: HubSource, wanted: Wanted, what: str) -> Path:
    """Returns the snapshot's folder. `what` is the word for the source in an error message."""
    hub = _chosen_hub()
    try:
        folder = _download_or_reuse(hub, source, wanted)
    except HubError as failure:
        # Many mirrors give the same answer for a missing config.json and for a missing model.
        if isinstance(failure, FileNotOfferedError | ModelNotOfferedError):
            _refuse_other_formats(hub, source)
        revision = f" at revision {quote(source.revision)}" if source.revision else ""
        name = f"{what} {quote(source.model)}{revision}"
        raise ConfigError(f"{name} is not a folder, {_explain(hub, failure)}") from failure
    if WEIGHTS in wanted.files and not entry_file(folder):
        _refuse_other_formats(hub, source)
    return folder


def _chosen_hub() -> Hub:
    if os.environ.get("VLLM_USE_MODELSCOPE", "").strip().lower() not in ("1", "true"):
        return HUGGING_FACE
    if not find_spec("modelscope_hub"):
        # The variable may be set for a vLLM on the same host.
        logger.warning(
            "VLLM_USE_MODELSCOPE is set, but ModelScope's client is not installed, so Hugging Face is used; "
            "add the extra 'modelscope', or run: pip install 'modelscope-hub>=0.5.1'"
        )
        return HUGGING_FACE
    from npu_runtime.checkpoint.modelscope_snapshots import MODELSCOPE

    return MODELSCOPE


def _refuse_other_formats(hub: Hub, source: HubSource) -> None:
    """Where the hub lists no files, the usual ending of a GGUF repository's name must do."""
    listing = hub.list_files(source)
    is_gguf = has_only_gguf(listing) if listing else source.model.lower().endswith("gguf")
    if is_gguf:
        raise gguf_refusal(source.model)
    if source.first_file == "config.json" and CONFIG_FILE in (listing or ()):
        raise adapter_as_model(source.model)


def _download_or_reuse(hub: Hub, source: HubSource, wanted: Wanted) -> Path:
    try:
        return _fill(hub.snapshot(source), wanted)
    except HubError as failure:
        with suppress(IncompleteCopyError):
            folder = _fill(hub.cached_snapshot(source), wanted)
            if not constants.HF_HUB_OFFLINE:
                logger.warning("%s, so the cached copy of %s is used", failure, source.model)
            return folder
        if not isinstance(failure, HubUnreachableError):
            raise
    # Nothing is cached, and one slow reply should not refuse a first download.
    return _fill(hub.snapshot(source), wanted)


def _fill(snapshot: Snapshot, wanted: Wanted) -> Path:
    """Fetches the vocabulary and the weights last, so a cached copy that has them is complete."""
    folder = snapshot.folder
    wanted_files = wanted.files
    if wanted.checks_model_type:
        model_type, _ = read_model_config(folder / "config.json", wanted.hf_overrides)
        if model_type in TOWER_TYPES:
            _fetch_matches(snapshot, PROCESSOR_FILES)
    _fetch_matches(snapshot, [MODELSLIM_DESCRIPTION])
    if WEIGHTS in wanted_files:
        # This refuses a quantisation that is not supported.
        keys = apply_overrides(read_json_object(folder / "config.json"), wanted.hf_overrides)
        scheme = read_scheme(folder, keys)
        if isinstance(scheme, IntegerScheme) and scheme.rotation_file:
            # A draft head needs it, and the index of the weights leaves it out.
            _fetch_matches(snapshot, [str(PurePath(scheme.rotation_file))])
    _fetch_matches(snapshot, [name for name in wanted_files if name not in (*VOCABULARIES, WEIGHTS)])
    if MODULES_FILE in wanted_files:
        # A checkpoint may generate in spite of a damaged file. Pooling reads it again, and reports that.
        with suppress(ConfigError):
            _fetch_matches(snapshot, files_of_modules(read_modules(folder), WEIGHTS in wanted_files))
    if vocabularies := [name for name in wanted_files if name in VOCABULARIES]:
        _fetch_matches(snapshot, vocabularies)
        snapshot.expect_any(vocabularies)
    if WEIGHTS in wanted_files:
        _fetch_weights(snapshot)
    return folder


def _fetch_weights(snapshot: Snapshot) -> None:
    _fetch_matches(snapshot, QUANTISER_SETTINGS)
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


def _explain(hub: Hub, failure: HubError) -> str:
    if isinstance(failure, HubUnreachableError):
        return (
            f"the cache has no complete copy, and {failure}. Download it on another machine and name its "
            f"folder, or set {hub.endpoint_variable} to a mirror"
        )
    if isinstance(failure, ModelNotOfferedError):
        return f"and {failure}. If it is gated or private, set {hub.token_variable}"
    return f"and its download from {hub.name} failed: {failure}"
