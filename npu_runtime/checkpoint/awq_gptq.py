"""The settings of AWQ and GPTQ checkpoints, as AutoAWQ, AutoGPTQ, GPTQModel and transformers write them."""

import re
from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from npu_runtime.checkpoint.integer_scheme import (
    IntegerScheme,
    StoredFormat,
    read_group_size,
    text_name,
    unsupported,
)
from npu_runtime.errors import ConfigError
from npu_runtime.validation import quote

_DEFAULT_GROUP_SIZE = 128
# Each of these keys, if it is set, asks for work at run time beside the matmul.
_RUN_TIME_KEYS = ("rotation", "adapter", "activation")


class _WeightOnly(IntegerScheme):
    """GPTQModel writes both methods, so they share most keys."""

    name: ClassVar[str]
    # The layouts that can be read. The first is the default.
    layouts: ClassVar[tuple[str, ...]]
    layout_keys: ClassVar[tuple[str, ...]] = ("checkpoint_format", "format")

    def __init__(self, settings: Mapping[str, Any], folder: Path) -> None:
        self._folder = folder
        self.layout = self._read_layout(settings)
        for key in _RUN_TIME_KEYS:
            if settings.get(key):
                raise unsupported(folder, f"{self.name} and its {key!r}")
        if (word := settings.get("pack_dtype") or "int32") != "int32":
            raise unsupported(folder, f"{self.name} packed into {quote(word)}")
        self._default = self._read_format(settings)
        self._has_quantised_head = settings.get("lm_head") is True
        try:
            self._overrides = self._read_overrides(settings)
            self._skipped = [str(name) for name in settings.get("modules_to_not_convert") or ()]
            blocks = settings.get("modules_in_block_to_quantize") or ()
            self._only = tuple(name for block in blocks for name in _as_names(block))
        except (AttributeError, TypeError, re.error) as cause:
            raise ConfigError(
                f"the {self.name} settings in {folder} have no valid 'dynamic' or list of modules: {cause}"
            ) from None
        overridden = (stored for _, stored in self._overrides if stored)
        self.formats = list(dict.fromkeys([self._default, *overridden]))

    def format_of(self, module: str) -> StoredFormat | None:
        if module.endswith("embed_tokens") or any(name in module for name in self._skipped):
            return None
        if module.endswith("lm_head"):
            if not self._has_quantised_head:
                return None
        elif self._only and not module.endswith(self._only):
            return None
        for pattern, stored in self._overrides:
            if pattern.match(module) or pattern.match(text_name(module)):
                return stored
        return self._default

    @abstractmethod
    def _with_keys_of_method(self, stored: StoredFormat, settings: Mapping[str, Any]) -> StoredFormat: ...

    def _read_layout(self, settings: Mapping[str, Any]) -> str:
        given = [settings.get(key) for key in self.layout_keys]
        if settings.get("is_marlin_format"):
            given.append("marlin")
        # Some releases of transformers write an enum's whole name.
        layouts = [str(layout).lower().rpartition(".")[2] for layout in given if layout]
        for layout in layouts:
            if layout not in self.layouts:
                raise unsupported(self._folder, f"{self.name} in the layout {quote(layout)}")
        return layouts[0] if layouts else self.layouts[0]

    def _read_format(self, settings: Mapping[str, Any]) -> StoredFormat:
        bits = settings.get("bits", settings.get("w_bit", 4))
        if bits != 4:
            raise unsupported(self._folder, f"{self.name} at {quote(bits)} bits")
        group_size = settings.get("group_size", settings.get("q_group_size", _DEFAULT_GROUP_SIZE))
        return self._with_keys_of_method(StoredFormat(4, read_group_size(group_size, self._folder)), settings)

    def _read_overrides(
        self, settings: Mapping[str, Any]
    ) -> list[tuple[re.Pattern[str], StoredFormat | None]]:
        """`dynamic` maps patterns to other settings. A pattern after "-:" leaves its modules in floats."""
        overrides: list[tuple[re.Pattern[str], StoredFormat | None]] = []
        for pattern, own in (settings.get("dynamic") or {}).items():
            if pattern.startswith("-:"):
                overrides.append((re.compile(pattern[2:]), None))
            else:
                stored = self._read_format({**settings, **own})
                overrides.append((re.compile(pattern.removeprefix("+:")), stored))
        return overrides


class Awq(_WeightOnly):
    keys = ("awq", "awq-marlin", "auto-awq", "moe-wna16")
    name = "AWQ"
    layouts = ("gemm",)
    layout_keys = ("version", *_WeightOnly.layout_keys)

    def _with_keys_of_method(self, stored: StoredFormat, settings: Mapping[str, Any]) -> StoredFormat:
        return stored._replace(symmetric=settings.get("zero_point") is False)


class Gptq(_WeightOnly):
    keys = ("gptq", "gptq-marlin", "auto-gptq", "moe-wna16")
    name = "GPTQ"
    layouts = ("gptq", "gptq_v2")

    def _with_keys_of_method(self, stored: StoredFormat, settings: Mapping[str, Any]) -> StoredFormat:
        # With static groups, only the order of rounding follows the activations.
        reordered = settings.get("desc_act") is True and not settings.get("static_groups")
        return stored._replace(symmetric=settings.get("sym") is not False, reordered=reordered)


def _as_names(block: Any) -> list[str]:
    return [block] if isinstance(block, str) else [str(name) for name in block]
