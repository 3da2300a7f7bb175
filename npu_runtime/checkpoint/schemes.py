"""How a checkpoint is quantised, from its JSON files alone. Refuses the schemes that cannot be served."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from npu_runtime.errors import ConfigError
from npu_runtime.validation import quote, read_json_object

# Older releases of ModelSlim put the scheme into the name.
MODELSLIM_DESCRIPTION = "quant_model_description*.json"
_MODELSLIM_TYPES = ("FLOAT", "W8A8", "W8A8_DYNAMIC", "W8A8_MIX")
_NORM_BEFORE = {
    r"self_attn\.(?:[qkv]|q_a)_proj|self_attn\.kv_a_proj_with_mqa": "input_layernorm",
    r"mlp\.(?:.*(?:gate|up)_proj|gate)": "post_attention_layernorm",
}


class Fp8Tile(NamedTuple):
    """The rows and columns of an FP8 matrix that share one scale: `weight_block_size` in config.json."""

    rows: int
    columns: int


class Int8Scheme(ABC):
    key: ClassVar[str]  # its value of 'quantization' in model.json
    # Whether the residual stream is in another basis than the original model's.
    rotated = False
    # Whether the built-in MTP head expects a further rotation of its input at run time.
    head_needs_rotation = False

    @abstractmethod
    def covers(self, module: str) -> bool:
        """Whether this projection is int8, for when the tensors are not at hand."""

    def calibrated(self, module: str) -> bool:
        """Whether an input scale that is stored for this projection is meant to be used."""
        return True

    def doubled_norms(self) -> dict[str, str]:
        """Maps each norm that is stored both smoothed and plain to a float projection that reads it."""
        return {}


class ModelSlim(Int8Scheme):
    key = "ascend"

    def __init__(self, description: Mapping[str, Any], folder: Path) -> None:
        self._types: dict[str, str] = {
            _text_name(name.removesuffix(".weight")): kind
            for name, kind in description.items()
            if name.endswith(".weight")
        }
        for module, kind in self._types.items():
            if kind not in _MODELSLIM_TYPES:
                raise _unsupported(folder, f"ModelSlim's {quote(kind)} in {module}")
        match description:
            case {"group_size": int(size)} if size > 0:
                raise _unsupported(folder, f"a scale for each {size} weights")
            case {"metadata": {"quarot": _}}:
                raise _unsupported(folder, "rotations at run time")
            case {"is_rot_used": True}:
                self.rotated = True
                self.head_needs_rotation = True
            case {"optional": {"quarot": _}}:
                self.rotated = True
        if any(name.endswith(".div.mul_scale") for name in description):
            raise _unsupported(folder, "smoothing at run time")

    def covers(self, module: str) -> bool:
        return self._types.get(_text_name(module), "FLOAT") != "FLOAT"

    def calibrated(self, module: str) -> bool:
        # W8A8_MIX has both kinds of scale, and keeps the static one for decode-only servers.
        return self._types.get(_text_name(module)) == "W8A8"

    def doubled_norms(self) -> dict[str, str]:
        readers = {}
        for module in (module for module, kind in self._types.items() if kind == "FLOAT"):
            for projections, norm_name in _NORM_BEFORE.items():
                norm, found = re.subn(f"({projections})$", norm_name, module)
                if found and f"{norm}.module" in self._types:
                    readers[norm] = module
        return readers


class CompressedTensors(Int8Scheme):
    key = "compressed-tensors"

    def __init__(self, settings: Mapping[str, Any], folder: Path) -> None:
        groups = settings.get("config_groups")
        if not (groups and isinstance(groups, dict)):
            raise _unsupported(folder, "compressed-tensors without 'config_groups'")
        for group in groups.values():
            if not _is_w8a8(group):
                raise _unsupported(folder, f"compressed-tensors, {_describe_group(group)}")
        if settings.get("format") not in ("int-quantized", "naive-quantized", "mixed-precision"):
            raise _unsupported(folder, f"compressed-tensors in the format {quote(settings.get('format'))}")
        match settings:
            case {"sparsity_config": {"format": layout}} if layout != "dense":
                raise _unsupported(folder, f"compressed-tensors in the sparse format {quote(layout)}")
            case {"transform_config": transforms} if transforms:
                raise _unsupported(folder, "compressed-tensors with transforms")
        try:
            self._targets = [_pattern(each) for group in groups.values() for each in group["targets"]]
            self._ignored = [_pattern(each) for each in settings.get("ignore") or ()]
        except (KeyError, TypeError, re.error) as cause:
            raise ConfigError(
                f"{folder / 'config.json'} has no valid 'targets' or 'ignore': {cause}"
            ) from None

    def covers(self, module: str) -> bool:
        module = _text_name(module)
        names = (module, "Embedding" if module.endswith("embed_tokens") else "Linear")

        def matches(patterns: list[re.Pattern[str]]) -> bool:
            return any(pattern.match(name) for pattern in patterns for name in names)

        return matches(self._targets) and not matches(self._ignored)


Scheme = Fp8Tile | Int8Scheme | None


def read_scheme(folder: Path, config: Mapping[str, Any]) -> Scheme:
    """`config` holds the keys of config.json."""
    if description := min(folder.glob(MODELSLIM_DESCRIPTION), default=None):
        return ModelSlim(read_json_object(description), folder)
    settings: Any = config.get("quantization_config") or config.get("compression_config")
    match settings:
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if (
            min(rows, columns) > 0
        ):
            return Fp8Tile(rows, columns)
        case {"quant_method": "compressed-tensors"}:
            return CompressedTensors(settings, folder)
        case {"model_quant_type": _}:
            return ModelSlim(settings, folder)
        case {"quant_method": method}:
            raise _unsupported(folder, f"the method {quote(method)}")
    if settings:
        raise _unsupported(folder, "an unknown method")
    return None


def check_choice(scheme: Scheme, quantization: str | None) -> None:
    """'int8' suits every checkpoint: it quantises whatever is not int8 yet."""
    if quantization in (None, "int8"):
        return
    if not isinstance(scheme, Int8Scheme):
        raise ConfigError(
            f"model.json: 'quantization' is {quantization!r}, but the checkpoint is "
            f"{'FP8' if scheme else 'not quantised'}; use 'int8' to quantise it at load, or remove the key"
        )
    if scheme.key != quantization:
        raise ConfigError(
            f"model.json: 'quantization' is {quantization!r}, but the checkpoint's is {scheme.key!r}; "
            "remove the key"
        )


def _is_w8a8(group: Any) -> bool:
    match group:
        case {
            "weights": {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel" | "tensor"},
            "input_activations": {"num_bits": 8, "type": "int", "strategy": "token" | "tensor"},
        }:
            return True
    return False


def _describe_group(group: Any) -> str:
    def describe(part: str) -> str:
        keys = group.get(part) if isinstance(group, dict) else None
        if not isinstance(keys, dict):
            return "unquantised"
        asymmetric = "asymmetric " if keys.get("symmetric") is False else ""
        return f"{asymmetric}{keys.get('type')}{keys.get('num_bits')} by {keys.get('strategy')}"

    return f"weights {describe('weights')} and activations {describe('input_activations')}"


def _pattern(target: str) -> re.Pattern[str]:
    return re.compile(target[3:] if target[:3] == "re:" else re.escape(_text_name(str(target))) + "$")


def _text_name(module: str) -> str:
    """Returns the name that the module has in a checkpoint without a vision tower."""
    return module.replace("language_model.", "")


def _unsupported(folder: Path, what: str) -> ConfigError:
    return ConfigError(
        f"the checkpoint in {folder} is quantised with {what}, which is not supported. These are: int8 W8A8 "
        "from ModelSlim or compressed-tensors, block-wise FP8, and a 16-bit checkpoint with "
        '"quantization": "int8"'
    )
