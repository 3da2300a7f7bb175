"""Which files of a checkpoint hold what. The download and the loader share this, and it needs no torch."""

from collections.abc import Iterable
from pathlib import Path, PurePath

from safetensors import safe_open

from npu_runtime.checkpoint.damage import explaining_damage
from npu_runtime.errors import ConfigError
from npu_runtime.validation import quote, read_json_object

VOCABULARIES = ("tokenizer.json", "vocab.json", "tokenizer.model", "tiktoken.model", "vocab.txt")
# In a checkpoint of sentence-transformers, this lists the steps from a text to its vector.
MODULES_FILE = "modules.json"
PROCESSOR_TEMPLATE = "chat_template.json"
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", PROCESSOR_TEMPLATE)
DEEPSEEK_ENCODER = "encoding/encoding_dsv32.py"
TOKENIZER_FILES = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    DEEPSEEK_ENCODER,
    "tokenizer.*.json",
    *VOCABULARIES,
]

# The first of these that exists holds all tensors or indexes them.
# ModelSlim's come first, since it may copy the original's index too.
ENTRY_FILES = (
    "quant_model_weight*.safetensors.index.json",
    "quant_model_weight*.safetensors",
    "model.safetensors",
    "model.safetensors.index.json",
    "gptq_model-*g.safetensors",  # AutoGPTQ's default, such as gptq_model-4bit-128g.safetensors
)


def entry_file(folder: Path) -> Path | None:
    return next((path for pattern in ENTRY_FILES for path in sorted(folder.glob(pattern))), None)


def locate_tensors(entry: Path) -> dict[str, str]:
    """Maps each tensor to its file, given the checkpoint's `entry_file`."""
    if entry.suffix == ".json":
        return read_index(entry)
    with explaining_damage(entry), safe_open(entry, "numpy") as file:
        return dict.fromkeys(file.keys(), entry.name)


def has_only_gguf(names: Iterable[str]) -> bool:
    """Whether these files hold weights as GGUF, and none as safetensors."""
    suffixes = {PurePath(name).suffix.lower() for name in names}
    return ".gguf" in suffixes and ".safetensors" not in suffixes


def read_index(path: Path) -> dict[str, str]:
    """Maps each tensor to its file."""
    files = read_json_object(path).get("weight_map")
    if not (files and isinstance(files, dict)):
        raise ConfigError(f"{path} has no 'weight_map' from tensors to files")
    wrong = [name for name in files.values() if not isinstance(name, str)]
    if not wrong:
        wrong = [name for name in set(files.values()) if not stays_inside(name)]
    if wrong:
        raise ConfigError(f"{path} names {quote(wrong[0])}, which is not a file inside its folder")
    return files


def stays_inside(name: str) -> bool:
    # Links are not resolved, since the hub's cache is made of them.
    path = PurePath(name)
    return name.isprintable() and bool(path.parts) and not path.is_absolute() and ".." not in path.parts
