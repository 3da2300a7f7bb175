"""Finds a model's folder, and downloads it from the Hugging Face Hub if it is not local."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants, model_info, snapshot_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RepositoryNotFoundError

from npu_runtime.config import local_folder
from npu_runtime.errors import ConfigError
from npu_runtime.validation import quote

logger = logging.getLogger(__name__)

TOKENIZER_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_WANTED_FILES = [*TOKENIZER_FILES, "model*.safetensors", "quant_model_weight*.safetensors"]


def model_folder(model: str, wanted_files: Sequence[str] = _WANTED_FILES) -> Path:
    if folder := local_folder(model):
        return folder
    if outage := _find_outage(model):
        with suppress(ConfigError):
            return _snapshot(model, wanted_files, outage)
        # Nothing is cached, and one slow reply should not refuse a first download.
        outage = _find_outage(model)
    return _snapshot(model, wanted_files, outage)


def _snapshot(model: str, wanted_files: Sequence[str], outage: str | None) -> Path:
    """During an outage, only from the cache."""
    try:
        snapshot = snapshot_download(
            model, allow_patterns=list(wanted_files), ignore_patterns=["*/*"], local_files_only=bool(outage)
        )
    except Exception as cause:  # the hub client lets its HTTP library's own errors through
        raise ConfigError(f"model {quote(model)} is not a folder, {_explain(cause, outage)}") from cause
    if outage and not constants.HF_HUB_OFFLINE:
        logger.warning("%s, so the cached copy of %s is used", outage, model)
    return Path(snapshot)


def _find_outage(model: str) -> str | None:
    """Asked first, since `snapshot_download` would wait forever on a connection that stays silent."""
    try:
        model_info(model, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except (HfHubHTTPError, HFValidationError):
        # The network is not at fault, and the download will say what is.
        return None
    except Exception as cause:
        return f"{constants.ENDPOINT} cannot be reached ({cause})"
    return None


def _explain(cause: Exception, outage: str | None) -> str:
    if outage:
        return (
            f"the cache has no complete copy, and {outage}. Download it on another machine and name its "
            "folder, or set HF_ENDPOINT to a mirror"
        )
    if isinstance(cause, RepositoryNotFoundError):
        return f"and {constants.ENDPOINT} does not offer it. If it is gated or private, set HF_TOKEN"
    return f"and its download from Hugging Face failed: {' '.join(str(cause).split())}"
