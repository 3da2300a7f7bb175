"""Finds a model's folder, and downloads it from the Hugging Face Hub if it is not local."""

from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import snapshot_download

from npu_runtime.config import local_folder
from npu_runtime.errors import ConfigError
from npu_runtime.validation import quote

TOKENIZER_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_WANTED_FILES = [*TOKENIZER_FILES, "model*.safetensors", "quant_model_weight*.safetensors"]


def model_folder(model: str, wanted_files: Sequence[str] = _WANTED_FILES) -> Path:
    if folder := local_folder(model):
        return folder
    try:
        return Path(snapshot_download(model, allow_patterns=list(wanted_files), ignore_patterns=["*/*"]))
    except Exception as cause:  # the hub client lets its HTTP library's own errors through
        raise ConfigError(
            f"model {quote(model)} is not a folder, and its download from Hugging Face failed: {cause}"
        ) from cause
