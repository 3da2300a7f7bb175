"""The names of an engine's LoRA adapters, and their folders. The engine and the gateway share this."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from npu_runtime.config.paths import expand_path, path_text, system_path
from npu_runtime.errors import ConfigError
from npu_runtime.validation import parse_json_object, quote

# As in Triton's vLLM backend, it lies beside model.json.
LIST_FILE = "multi_lora.json"
# PEFT's names.
CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"


def read_adapter_list(given: Any) -> dict[str, Any]:
    """Takes an object of names and folders, or the list that vLLM's --lora-modules takes."""
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        entries = given if isinstance(given, list | tuple) else [given]
        pairs = [_read_entry(entry) for entry in entries if entry != ""]
    folders = {}
    for name, folder in pairs:
        if not (isinstance(name, str) and name.strip() and name.isprintable()):
            raise ValueError(f"{quote(name)} is no name for an adapter")
        if name in folders:
            raise ValueError(f"it has two adapters named {quote(name)}")
        if not (isinstance(folder, str | os.PathLike) and folder):
            raise ValueError(f"the adapter {quote(name)} needs a folder, not {quote(folder)}")
        folders[name] = folder
    return folders


def _read_entry(entry: Any) -> tuple[Any, Any]:
    if isinstance(entry, str) and entry.lstrip().startswith("{"):
        entry = parse_json_object(entry, "an entry of 'lora_modules'", ConfigError)
    if isinstance(entry, str) and "=" in entry:
        name, _, folder = entry.partition("=")
        return name.strip(), folder.strip()
    # vLLM only shows `base_model_name` in its list of models.
    if isinstance(entry, Mapping) and entry.keys() - {"base_model_name"} == {"name", "path"}:
        return entry["name"], entry["path"]
    raise ValueError(f"{quote(entry)} is neither NAME=FOLDER nor an object with a 'name' and a 'path'")


class AdapterFolders:
    """The listed adapters, and those that the operator's folder holds at the time of each call."""

    def __init__(self, listed: Mapping[str, str] | None, folder: str | None) -> None:
        self._listed = listed or {}
        self._folder = expand_path(folder).absolute() if folder else None

    def names(self) -> list[str]:
        try:
            entries = sorted(self._folder.iterdir()) if self._folder else []
        except OSError:
            entries = []
        found = filter(self.find, (path_text(Path(entry.name)) for entry in entries))
        return list(dict.fromkeys([*self._listed, *found]))

    def find(self, name: str) -> Path | None:
        """A client chooses the name, so it never leads out of the operator's folder."""
        if name in self._listed:
            return expand_path(self._listed[name]).absolute()
        if not (self._folder and name and name.isprintable()) or "/" in name or name.startswith("."):
            return None
        folder = self._folder / system_path(name)
        # Unlike pathlib's, this never raises on an over-long name.
        return folder if os.path.isfile(folder / CONFIG_FILE) else None  # noqa: PTH113


def adapter_as_model(name: str, base_model: object = None) -> ConfigError:
    base = quote(base_model) if isinstance(base_model, str) and base_model else "its base model"
    return ConfigError(
        f"{quote(name)} is a LoRA adapter, and not a whole model. Give {base} as the model, with "
        f"--enable-lora --lora-modules NAME={name}, or with 'enable_lora' and a {LIST_FILE}"
    )
