"""Finds a model's folder, and downloads it from the Hugging Face Hub if it is not local."""

import os
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import snapshot_download

from npu_runtime.config import system_path
from npu_runtime.errors import ConfigError
from npu_runtime.validation import quote

_WANTED_FILES = ["*.json", "model*.safetensors", "*.jinja", "merges.txt", "tokenizer.model"]


def model_folder(model: str, wanted_files: Sequence[str] = _WANTED_FILES) -> Path:
    # Unlike pathlib's, these two never raise on an unknown user or an over-long name.
    folder = os.path.expanduser(system_path(model))  # noqa: PTH111
    if os.path.isdir(folder):  # noqa: PTH112
        return Path(folder).absolute()
    if model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise ConfigError(f"model {quote(model)} is not a folder")
    try:
        return Path(snapshot_download(model, allow_patterns=list(wanted_files), ignore_patterns=["*/*"]))
    except Exception as cause:  # the hub client lets its HTTP library's own errors through
        raise ConfigError(
            f"model {quote(model)} is not a folder, and its download from Hugging Face failed: {cause}"
        ) from cause
