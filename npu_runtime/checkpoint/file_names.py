"""Which files of a checkpoint hold what. The download and the loader share this, and it needs no torch."""

from pathlib import Path, PurePath

from npu_runtime.errors import ConfigError
from npu_runtime.validation import quote, read_json_object

VOCABULARIES = ("tokenizer.json", "vocab.json", "tokenizer.model")

# The first of these that exists holds all tensors or indexes them.
# ModelSlim's come first, since it may copy the original's index too.
ENTRY_FILES = (
    "quant_model_weight*.safetensors.index.json",
    "quant_model_weight*.safetensors",
    "model.safetensors",
    "model.safetensors.index.json",
)


def entry_file(folder: Path) -> Path | None:
    return next((path for pattern in ENTRY_FILES for path in sorted(folder.glob(pattern))), None)


def read_index(path: Path) -> dict[str, str]:
    """Maps each tensor to its file."""
    files = read_json_object(path).get("weight_map")
    if not (files and isinstance(files, dict)):
        raise ConfigError(f"{path} has no 'weight_map' from tensors to files")
    wrong = [name for name in files.values() if not isinstance(name, str)]
    if not wrong:
        wrong = [name for name in set(files.values()) if not _stays_inside(name)]
    if wrong:
        raise ConfigError(f"{path} names {quote(wrong[0])}, which is not a file inside its folder")
    return files


def _stays_inside(name: str) -> bool:
    # Links are not resolved, since the hub's cache is made of them.
    path = PurePath(name)
    return name.isprintable() and bool(path.parts) and not path.is_absolute() and ".." not in path.parts
