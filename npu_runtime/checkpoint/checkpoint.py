"""A Hugging Face checkpoint folder: its architecture, stop tokens and safetensors files."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from npu_runtime.checkpoint.architecture import Architecture
from npu_runtime.checkpoint.download import checkpoint_folder
from npu_runtime.checkpoint.integer_scheme import IntegerScheme
from npu_runtime.checkpoint.tensor_files import LAYER_NAME, Safetensors
from npu_runtime.config import EngineConfig
from npu_runtime.errors import ConfigError
from npu_runtime.layers.attention import AttentionSpec
from npu_runtime.layers.cache_scales import SCALE_NAME
from npu_runtime.validation import quote, read_json_object

logger = logging.getLogger(__name__)

_TOKEN_IDS: TypeAdapter[int | set[int] | None] = TypeAdapter(int | set[int] | None)


class Checkpoint:
    def __init__(self, folder: Path, hf_overrides: Mapping[str, Any] | None = None) -> None:
        self.folder = folder
        self.architecture = Architecture(folder, hf_overrides)
        self.eos_token_ids = _as_set(self.architecture.eos_token_id, folder / "config.json")
        if (generation := folder / "generation_config.json").exists():
            self.eos_token_ids |= _as_set(read_json_object(generation).get("eos_token_id"), generation)
        files = Safetensors(folder, self.architecture.scheme)
        self._check_layers(files)
        self._check_attention(files)
        self.tensors = files.as_source()
        self.has_cache_scales = any(name.endswith(SCALE_NAME) for name in files.names)

    @classmethod
    def of(cls, config: EngineConfig) -> "Checkpoint":
        """The checkpoint that the settings name, downloaded if need be."""
        return cls(checkpoint_folder(config), config.hf_overrides)

    def _check_layers(self, files: Safetensors) -> None:
        """Finds missing layers and damaged files now, and not after minutes of loading.

        The files of a vision tower or of an unused MTP head may be absent.
        """
        layer_of = {name: int(found[2]) for name in files.names if (found := LAYER_NAME.match(name))}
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

    def _check_attention(self, files: Safetensors) -> None:
        """Llama's tensors are a subset of Qwen's, so a Llama config.json would silently load a Qwen."""
        if attention := self.architecture.spec.find(AttentionSpec):
            # Smoothing may give any projection a bias, and AutoGPTQ stores one of zeros for each.
            biased = attention.qkv_bias or isinstance(self.architecture.scheme, IntegerScheme)
            for part, is_used in (("q_proj.bias", biased), ("q_norm.weight", attention.qk_norm)):
                if not is_used and files.has(name := f"model.layers.0.self_attn.{part}"):
                    logger.warning(
                        "config.json in %s has no use for tensor %s, so it may be another model's",
                        self.folder,
                        name,
                    )


def _as_set(given: Any, source: Path) -> set[int]:
    try:
        token_ids = _TOKEN_IDS.validate_python(given)
    except ValidationError:
        raise ConfigError(
            f"{source}: 'eos_token_id' must be a token id or a list of them, not {quote(given)}"
        ) from None
    return {token_ids} if isinstance(token_ids, int) else token_ids or set()
