"""What the files of sentence-transformers say of a checkpoint. Their code is never run."""

from pathlib import Path, PurePath
from typing import Any, NamedTuple

from npu_runtime.checkpoint.file_names import MODULES_FILE, stays_inside
from npu_runtime.errors import ConfigError
from npu_runtime.validation import parse_json, quote, read_json_if_present, read_json_object

# What the modules call a text's pooled vector.
VECTOR_NAME = "sentence_embedding"

_LIBRARY = "sentence_transformers."
_SETTINGS_FILE = "config_sentence_transformers.json"
# The first that exists counts. Early releases named the file after the architecture.
_TRANSFORMER_FILES = tuple(f"sentence_{name}_config.json" for name in ("bert", "roberta", "xlm-roberta"))
_DENSE_WEIGHTS = "model.safetensors"


class Module(NamedTuple):
    kind: str  # such as "Pooling". A class from elsewhere keeps its full name
    path: str  # of its folder, inside the checkpoint's


def read_modules(folder: Path) -> list[Module]:
    """Returns none for a checkpoint that sentence-transformers has not saved."""
    path = folder / MODULES_FILE
    try:
        listed = parse_json(path.read_bytes(), str(path), ConfigError)
    except FileNotFoundError:
        return []
    except OSError as cause:
        raise ConfigError(f"cannot read {path}: {cause.strerror}") from None
    modules = []
    for entry in listed if isinstance(listed, list) else [None]:
        match entry:
            case {"type": str(kind), "path": str(inner)} if not inner or stays_inside(inner):
                modules.append(Module(kind.rpartition(".")[2] if kind.startswith(_LIBRARY) else kind, inner))
            case _:
                raise ConfigError(
                    f"{path} must list modules, each with a 'type' and a 'path' inside its folder"
                )
    return modules


def files_of_modules(modules: list[Module], with_weights: bool) -> list[str]:
    """The further files to download."""
    names = [_SETTINGS_FILE, *_TRANSFORMER_FILES] if modules else []
    for kind, path in modules:
        if kind in ("Pooling", "Dense", "Normalize", "LogitScore"):
            names.append(str(PurePath(path, "config.json")))
        if kind == "Dense" and with_weights:
            names.append(str(PurePath(path, _DENSE_WEIGHTS)))
    return names


class SentenceFiles:
    """Each object is empty if its file is missing."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.modules = [module for module in read_modules(folder) if module.kind != "Dropout"]
        self.settings = read_json_if_present(folder / _SETTINGS_FILE)
        found = (path for name in _TRANSFORMER_FILES if (path := folder / name).exists())
        self.transformer_file = next(found, folder / _TRANSFORMER_FILES[0])
        self.transformer = read_json_if_present(self.transformer_file)

    @property
    def kinds(self) -> list[str]:
        return [module.kind for module in self.modules]

    def folder_of(self, kind: str) -> Path | None:
        return next((self.folder / module.path for module in self.modules if module.kind == kind), None)

    def config_of(self, kind: str) -> dict[str, Any]:
        folder = self.folder_of(kind)
        return read_json_object(folder / "config.json") if folder else {}

    @property
    def prompts(self) -> dict[str, str]:
        prompts = self.settings.get("prompts") or {}
        if not (isinstance(prompts, dict) and all(isinstance(each, str | None) for each in prompts.values())):
            raise ConfigError(f"{self.folder / _SETTINGS_FILE}: 'prompts' cannot be {quote(prompts)}")
        return {name: text or "" for name, text in prompts.items()}

    @property
    def default_prompt(self) -> str:
        name = self.settings.get("default_prompt_name")
        if name and str(name) not in self.prompts:
            raise ConfigError(
                f"{self.folder / _SETTINGS_FILE}: 'default_prompt_name' is {quote(name)}, "
                "which 'prompts' lacks"
            )
        return self.prompts[str(name)] if name else ""
