"""A Hugging Face checkpoint folder: its architecture, stop tokens and safetensors files."""

import logging
import re
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from npu_runtime.errors import ConfigError
from npu_runtime.models.architecture import Architecture
from npu_runtime.models.tensor_files import Safetensors
from npu_runtime.validation import quote, read_json_object

logger = logging.getLogger(__name__)

_LAYER = re.compile(r"model\.(?:language_model\.)?layers\.(\d{1,9})\.")
_TOKEN_IDS: TypeAdapter[int | set[int] | None] = TypeAdapter(int | set[int] | None)


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.architecture = Architecture(folder)
        self.eos_token_ids = _as_set(self.architecture.eos_token_id, folder / "config.json")
        if (generation := folder / "generation_config.json").exists():
            self.eos_token_ids |= _as_set(read_json_object(generation).get("eos_token_id"), generation)
        files = Safetensors(folder, self.architecture.scheme)
        self._check_layers(files)
        self.tensors = files.as_source()

    def _check_layers(self, files: Safetensors) -> None:
        """Before minutes of loading. The files of a vision tower or an unused head may be absent."""
        layer_of = {name: int(found[1]) for name in files.names if (found := _LAYER.match(name))}
        count = len(self.architecture.spec.layers)
        files.check_files(name for name, layer in layer_of.items() if layer < count)
        heads = {layer for name, layer in layer_of.items() if ".eh_proj." in name}
        stored = len(set(layer_of.values()) - heads)
        mismatch = f"config.json in {self.folder} has {count} layers, but the weights have {stored}"
        if stored < count:
            raise ConfigError(mismatch)
        # People cut a large model down this way to try it on few devices.
        if stored > count:
            logger.warning("%s; the others are left out, which spoils the answers", mismatch)


def _as_set(given: Any, source: Path) -> set[int]:
    try:
        token_ids = _TOKEN_IDS.validate_python(given)
    except ValidationError:
        raise ConfigError(
            f"{source}: 'eos_token_id' must be a token id or a list of them, not {quote(given)}"
        ) from None
    return {token_ids} if isinstance(token_ids, int) else token_ids or set()
