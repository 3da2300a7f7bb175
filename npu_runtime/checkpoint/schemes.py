"""How a checkpoint is quantised, as its JSON files say. Refuses the schemes that cannot be served."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from npu_runtime.checkpoint.awq_gptq import Awq, Gptq
from npu_runtime.checkpoint.compressed_tensors import CompressedTensors
from npu_runtime.checkpoint.file_names import entry_file, locate_tensors, stays_inside
from npu_runtime.checkpoint.integer_scheme import (
    W8A8,
    W8A16,
    IntegerScheme,
    StoredFormat,
    read_group_size,
    text_name,
    unsupported,
)
from npu_runtime.errors import ConfigError
from npu_runtime.validation import quote, read_json_object

# Older releases of ModelSlim put the scheme into the name.
MODELSLIM_DESCRIPTION = "quant_model_description*.json"
QUANTISER_SETTINGS = ("quantize_config.json", "quant_config.json")
# W8A8S is W8A8 with many small weights, which makes no difference until they are compressed to W8A8SC.
_MODELSLIM_STATIC = ("W8A8", "W8A8S")
_MODELSLIM_W8A8 = (*_MODELSLIM_STATIC, "W8A8_DYNAMIC", "W8A8_MIX")
_MODELSLIM_TYPES = ("FLOAT", *_MODELSLIM_W8A8, "W8A16", "W4A8_DYNAMIC")
_FP8_FORMATS = (None, "e4m3", "float8_e4m3fn")
# Scales in "ue8m0" are powers of two, which are stored as floats or as bare exponents.
_FP8_SCALE_FORMATS = (None, "float", "ue8m0")
_NORM_BEFORE = {
    r"self_attn\.(?:[qkv]|q_a)_proj|self_attn\.kv_a_proj_with_mqa": "input_layernorm",
    r"mlp\.(?:.*(?:gate|up)_proj|gate)": "post_attention_layernorm",
}


class Fp8Tile(NamedTuple):
    """The rows and columns of an FP8 matrix that share one scale: `weight_block_size` in config.json."""

    rows: int
    columns: int


class Mxfp4(NamedTuple):
    """gpt-oss's scheme, which keeps stacks of experts in 4-bit floats."""

    skipped: tuple[str, ...]  # patterns, each for a module and everything below it

    def holds(self, name: str) -> bool:
        """Whether config.json says that this tensor is quantised. At load, the tensors themselves tell."""
        is_stack = name.endswith(("experts.gate_up_proj", "experts.down_proj"))
        return is_stack and not any(fnmatchcase(f"{name}.", f"{pattern}.*") for pattern in self.skipped)


class ModelSlim(IntegerScheme):
    keys = ("ascend",)

    def __init__(self, description: Mapping[str, Any], folder: Path) -> None:
        self._types: dict[str, str] = {
            text_name(name.removesuffix(".weight")): kind
            for name, kind in description.items()
            if name.endswith(".weight")
        }
        for module, kind in self._types.items():
            if kind == "W8A8SC":
                raise ConfigError(
                    f"the checkpoint in {folder} has ModelSlim's 'W8A8SC' weights, which are compressed for "
                    "one tensor-parallel size and cannot be unpacked; serve the W8A8S checkpoint that they "
                    'were made from, a W8A8 one, or the 16-bit one with "quantization": "int8"'
                )
            if kind not in _MODELSLIM_TYPES:
                raise unsupported(folder, f"ModelSlim's {quote(kind)} in {module}")
        kinds = set(self._types.values())
        has_int4 = "W4A8_DYNAMIC" in kinds
        group_size = read_group_size(description.get("group_size"), folder) if has_int4 else None
        self._int4 = StoredFormat(4, group_size, int8_inputs=True)
        has_w8a16 = "W8A16" in kinds
        has_w8a8 = not (has_int4 or has_w8a16) or bool(kinds.intersection(_MODELSLIM_W8A8))
        self.formats = [W8A8] * has_w8a8 + [W8A16] * has_w8a16 + [self._int4] * has_int4
        self._widens_w8a16 = False
        match description:
            case {"group_size": int(size)} if size > 0 and not has_int4:
                if not has_w8a16:
                    raise unsupported(folder, f"a scale for each {size} weights in int8")
                # No platform multiplies by int8 weights in groups.
                self._widens_w8a16 = True
        match description:
            case {"metadata": {"quarot": _}}:
                raise unsupported(folder, "rotations at run time")
            case {"is_rot_used": True}:
                self.rotated = True
                self.head_needs_rotation = True
            case {"optional": {"quarot": _}}:
                self.rotated = True
        match description:
            case {"optional": {"quarot": {"rotation_map": {"global_rotation": str(name)}}}}:
                self.rotation_file = name if stays_inside(name) else None
        if any(name.endswith(".div.mul_scale") for name in description):
            raise unsupported(folder, "smoothing at run time")

    def format_of(self, module: str) -> StoredFormat | None:
        kind = self._types.get(text_name(module), "FLOAT")
        if kind == "FLOAT":
            return None
        if kind == "W8A16":
            return None if self._widens_w8a16 else W8A16
        return self._int4 if kind == "W4A8_DYNAMIC" else W8A8

    def calibrated(self, module: str) -> bool:
        # W8A8_MIX has both kinds of scale, and keeps the static one for decode-only servers.
        return self._types.get(text_name(module)) in _MODELSLIM_STATIC

    def is_weight_only(self, module: str) -> bool:
        return self._types.get(text_name(module)) == "W8A16"

    def doubled_norms(self) -> dict[str, str]:
        readers = {}
        for module in (module for module, kind in self._types.items() if kind == "FLOAT"):
            for projections, norm_name in _NORM_BEFORE.items():
                norm, found = re.subn(f"({projections})$", norm_name, module)
                if found and f"{norm}.module" in self._types:
                    readers[norm] = module
        return readers


Scheme = Fp8Tile | Mxfp4 | IntegerScheme | None


def read_scheme(folder: Path, config: Mapping[str, Any]) -> Scheme:
    """`config` holds the keys of config.json."""
    if description := min(folder.glob(MODELSLIM_DESCRIPTION), default=None):
        return ModelSlim(read_json_object(description), folder)
    settings: Any = config.get("quantization_config") or config.get("compression_config")
    if not settings:
        settings = _settings_of_text_model(config) or _settings_beside_config(folder)
    if isinstance(settings, dict) and isinstance(method := settings.get("quant_method"), str):
        settings = {**settings, "quant_method": method.lower()}
    match settings:
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if (
            min(rows, columns) > 0
        ):
            for key, known in (("fmt", _FP8_FORMATS), ("scale_fmt", _FP8_SCALE_FORMATS)):
                if settings.get(key) not in known:
                    raise unsupported(folder, f"FP8 whose {key!r} is {quote(settings[key])}")
            return Fp8Tile(rows, columns)
        case {"quant_method": "fp8"}:
            raise unsupported(folder, "the method 'fp8' without a valid 'weight_block_size'")
        case {"quant_method": "mxfp4" | "gpt_oss_mxfp4"}:
            skipped = settings.get("modules_to_not_convert")
            return Mxfp4(tuple(map(str, skipped)) if isinstance(skipped, list) else ())
        case {"quant_method": "compressed-tensors"}:
            return CompressedTensors(settings, folder)
        case {"quant_method": "awq"}:
            return Awq(settings, folder)
        case {"quant_method": "gptq"}:
            # transformers may drop keys that the quantiser's own file has, such as the layout.
            return Gptq({**_settings_beside_config(folder), **settings}, folder)
        case {"model_quant_type": _}:
            return ModelSlim(settings, folder)
        case {"quant_method": method}:
            raise unsupported(folder, f"the method {quote(method)}")
    if settings:
        raise unsupported(folder, "an unknown method")
    return None


def check_choice(scheme: Scheme, quantization: str | None) -> None:
    """'int8' and 'int4' suit every checkpoint: they quantise whatever is not quantised yet."""
    if quantization in (None, "int8", "int4"):
        return
    if isinstance(scheme, Mxfp4) and quantization in ("mxfp4", "gpt-oss-mxfp4"):
        return
    if not isinstance(scheme, IntegerScheme):
        stored = "not quantised" if scheme is None else "MXFP4" if isinstance(scheme, Mxfp4) else "FP8"
        raise ConfigError(
            f"model.json: 'quantization' is {quantization!r}, but the checkpoint is {stored}; use 'int8' or "
            "'int4' to quantise it at load, or remove the key"
        )
    if quantization not in scheme.keys:
        raise ConfigError(
            f"model.json: 'quantization' is {quantization!r}, but the checkpoint's is {scheme.keys[0]!r}; "
            "remove the key"
        )


def _settings_of_text_model(config: Mapping[str, Any]) -> Any:
    """A quantiser that loads only the text model of a multimodal checkpoint puts its settings there."""
    match config:
        case {"text_config": {"quantization_config": settings}}:
            return settings
    return None


def _settings_beside_config(folder: Path) -> dict[str, Any]:
    """Older releases of AutoGPTQ and AutoAWQ write only a file of their own, which names no method."""
    for name in QUANTISER_SETTINGS:
        # The file may be a leftover, such as in a model that was dequantised or merged.
        if (folder / name).exists() and _has_packed_tensors(folder):
            settings = read_json_object(folder / name)
            if "bits" in settings or "w_bit" in settings:
                return {"quant_method": "awq" if "w_bit" in settings else "gptq", **settings}
    return {}


def _has_packed_tensors(folder: Path) -> bool:
    """Returns False as long as the weights have not been downloaded."""
    entry = entry_file(folder)
    return entry is not None and any(name.endswith(".qweight") for name in locate_tensors(entry))
