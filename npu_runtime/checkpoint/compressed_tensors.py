"""The `quantization_config` of compressed-tensors, which llm-compressor writes."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from npu_runtime.checkpoint.integer_scheme import (
    W8A8,
    IntegerScheme,
    StoredFormat,
    read_group_size,
    text_name,
    unsupported,
)
from npu_runtime.errors import ConfigError
from npu_runtime.validation import quote

_UNPACKED_LAYOUTS = ("int-quantized", "naive-quantized", "mixed-precision")


class CompressedTensors(IntegerScheme):
    keys = ("compressed-tensors",)

    def __init__(self, settings: Mapping[str, Any], folder: Path) -> None:
        groups = settings.get("config_groups")
        if not (groups and isinstance(groups, dict)):
            raise unsupported(folder, "compressed-tensors without 'config_groups'")
        formats = [_read_format(group, folder) for group in groups.values()]
        self.formats = list(dict.fromkeys(formats))
        layout = settings.get("format")
        if layout not in _UNPACKED_LAYOUTS and not (layout == "pack-quantized" and self.has_bits(4)):
            raise unsupported(folder, f"compressed-tensors in the format {quote(layout)}")
        match settings:
            case {"sparsity_config": {"format": layout}} if layout != "dense":
                raise unsupported(folder, f"compressed-tensors in the sparse format {quote(layout)}")
            case {"transform_config": transforms} if transforms:
                raise unsupported(folder, "compressed-tensors with transforms")
        try:
            targets = [_Targets(group["targets"]) for group in groups.values()]
            self._ignored = _Targets(settings.get("ignore") or ())
        except (AttributeError, KeyError, TypeError, re.error) as cause:
            raise ConfigError(
                f"{folder / 'config.json'} has no valid 'targets' or 'ignore': {cause}"
            ) from None
        self._groups = list(zip(targets, formats, strict=True))

    def format_of(self, module: str) -> StoredFormat | None:
        kind = "Embedding" if module.endswith("embed_tokens") else "Linear"
        if self._ignored.matches(module) or self._ignored.matches(kind):
            return None
        # A module's own name comes before a pattern, and that before the name of its class.
        candidates = [
            *(stored for targets, stored in self._groups if targets.names(module)),
            *(stored for targets, stored in self._groups if targets.matches(module)),
            *(stored for targets, stored in self._groups if targets.matches(kind)),
        ]
        return candidates[0] if candidates else None


class _Targets:
    """Names of modules or classes, and patterns that start with "re:"."""

    def __init__(self, targets: Iterable[str]) -> None:
        self._names = {text_name(target) for target in targets if not target.startswith("re:")}
        self._patterns = [re.compile(target[3:]) for target in targets if target.startswith("re:")]

    def names(self, module: str) -> bool:
        return text_name(module) in self._names

    def matches(self, module: str) -> bool:
        # A checkpoint with a vision tower puts the prefix before "model." or after it.
        plain = text_name(module)
        spellings = (module, plain, f"language_model.{plain}")
        return self.names(module) or any(each.match(name) for each in self._patterns for name in spellings)


def _read_format(group: Any, folder: Path) -> StoredFormat:
    match group:
        case {"input_activations": {"num_bits": 8, "type": "int", "strategy": "token" | "tensor"}}:
            int8_inputs = True
        case dict() if not group.get("input_activations"):
            int8_inputs = False
        case _:
            raise unsupported(folder, f"compressed-tensors, {_describe_group(group)}")
    weights: Any = group.get("weights")
    match weights:
        case {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel" | "tensor"} if (
            int8_inputs
        ):
            return W8A8
        case {"num_bits": 4, "type": "int", "strategy": "channel" | "group"}:
            group_size = read_group_size(weights.get("group_size"), folder)
            symmetric = weights.get("symmetric") is not False
            reordered = weights.get("actorder") in ("group", "dynamic", True)
            return StoredFormat(4, group_size, symmetric, int8_inputs, reordered)
    raise unsupported(folder, f"compressed-tensors, {_describe_group(group)}")


def _describe_group(group: Any) -> str:
    def describe(part: str) -> str:
        keys = group.get(part) if isinstance(group, dict) else None
        if not isinstance(keys, dict):
            return "unquantised"
        asymmetric = "asymmetric " if keys.get("symmetric") is False else ""
        return f"{asymmetric}{keys.get('type')}{keys.get('num_bits')} by {keys.get('strategy')}"

    return f"weights {describe('weights')} and activations {describe('input_activations')}"
