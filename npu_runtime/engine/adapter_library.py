"""Finds the LoRA adapter that a request names."""

import logging
import os
from pathlib import Path
from typing import NamedTuple

from npu_runtime.checkpoint.adapter_files import Stamp, stamp_of
from npu_runtime.checkpoint.download import adapter_folder
from npu_runtime.config import EngineConfig
from npu_runtime.config.adapters import LIST_FILE, AdapterFolders
from npu_runtime.config.paths import expand_path, path_text
from npu_runtime.errors import ConfigError, InvalidRequestError, UnsupportedRequestError
from npu_runtime.runner.adapter_loader import AdapterLoader
from npu_runtime.validation import quote

logger = logging.getLogger(__name__)

_MOST_SHOWN_NAMES = 20


class Adapter(NamedTuple):
    """One version of an adapter's files. Once they change, new requests get another Adapter."""

    name: str
    folder: Path
    stamp: Stamp


class AdapterLibrary:
    """Any thread may use it."""

    def __init__(self, config: EngineConfig) -> None:
        """Downloads the listed adapters that are on a hub."""
        if config.lora_modules is None and not config.lora_folder:
            raise ConfigError(
                f"model.json: 'enable_lora' needs a {LIST_FILE} beside model.json, or 'lora_modules' or "
                "'lora_folder'"
            )
        if config.lora_folder and not os.path.isdir(expand_path(config.lora_folder)):  # noqa: PTH112
            raise ConfigError(f"model.json: 'lora_folder' is {quote(config.lora_folder)}, which is no folder")
        self._listed = {}
        for name, source in (config.lora_modules or {}).items():
            try:
                folder = adapter_folder(source, config.download_dir)
            except ConfigError as error:
                logger.warning("the adapter %s is missing: %s", quote(name), error)
                folder = expand_path(source).absolute()
            self._listed[name] = path_text(folder)
        self.folders = AdapterFolders(self._listed, config.lora_folder)

    def warn_of_faults(self, loader: AdapterLoader) -> None:
        """Reads the headers of the listed adapters, so that the operator hears of a fault before a client."""
        for name, folder in self._listed.items():
            try:
                loader.open(expand_path(folder))
            except ConfigError as error:
                logger.warning("requests for the adapter %s will fail: %s", quote(name), error)

    def find(self, name: str) -> Adapter:
        """Opens no file."""
        folder = self.folders.find(name)
        if folder is None:
            names = self.folders.names()
            shown = ", ".join(map(quote, names[:_MOST_SHOWN_NAMES])) or "none"
            more = ", and more" if len(names) > _MOST_SHOWN_NAMES else ""
            raise InvalidRequestError(f"'lora_name' cannot be {quote(name)}; the adapters are {shown}{more}")
        try:
            return Adapter(name, folder, stamp_of(folder))
        except ConfigError as error:
            raise unusable(name, folder, str(error)) from None


def unusable(name: str, folder: Path, cause: str) -> UnsupportedRequestError:
    """The error is for a client, so it leaves out where the server keeps its files."""
    cause = cause.replace(f"{folder}/", "").encode(errors="replace").decode()
    return UnsupportedRequestError(f"the adapter {quote(name)} cannot be used: {cause}")
