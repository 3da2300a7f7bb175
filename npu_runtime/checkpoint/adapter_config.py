"""The adapter_config.json that PEFT saves. Each key is applied, has no effect on inference, or is refused."""

import math
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

import regex
from pydantic import Field, PositiveInt

from npu_runtime.config.adapters import CONFIG_FILE
from npu_runtime.config.spellings import read_boolean
from npu_runtime.errors import ConfigError
from npu_runtime.validation import Settings, quote, read_json_object

_WITHOUT_EFFECT = frozenset(
    [
        # Records of where the adapter came from. Its tensors' shapes show whether it fits the model.
        *("auto_mapping", "base_model_name_or_path", "peft_version", "revision", "task_type"),
        # These matter only in training.
        *("inference_mode", "lora_dropout", "runtime_config", "megatron_config", "megatron_core"),
        # These belong to a value of `init_lora_weights`, or to a feature that is refused.
        *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
        *("ensure_weight_tying", "qalora_group_size"),
        # PEFT itself overrules this for linear layers.
        "fan_in_fan_out",
    ]
)
# Any other way to initialise an adapter also changes the base model's weights.
_PLAIN_INITIALISATIONS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_MERGE = "merge the adapter into the checkpoint"
_REASONS = {
    "use_dora": "DoRA is not supported",
    "bias": "an adapter cannot change biases",
    "lora_bias": "an adapter cannot add biases",
    "modules_to_save": "an adapter cannot replace whole modules",
    "trainable_token_indices": "an adapter cannot change the embedding",
    "target_parameters": "an adapter cannot change routed experts",
    "layer_replication": "an adapter cannot add layers",
    "alora_invocation_tokens": "an adapter applies to all tokens of a request",
}
_MOST_BYTES = 1 << 20
# A pattern that backtracks without end must not hold up the other adapters.
_PATTERN_SECONDS = 0.5
# An adapter may have a pattern for each module, which is more than the library's own cache holds.
_compile = lru_cache(maxsize=4096)(regex.compile)

_Names = str | Annotated[list[str], Field(fail_fast=True)] | None


class AdapterConfig(Settings):
    """A module's name is PEFT's, such as model.layers.0.mlp.up_proj. The defaults are PEFT's too."""

    subject = CONFIG_FILE
    error = ConfigError

    r: PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, PositiveInt] = Field(default_factory=dict)
    alpha_pattern: dict[str, float] = Field(default_factory=dict)
    target_modules: _Names = None
    exclude_modules: _Names = None
    layers_to_transform: int | list[int] | None = None
    layers_pattern: _Names = None

    @classmethod
    def read(cls, path: Path) -> "AdapterConfig":
        try:
            size = path.stat().st_size
        except OSError as cause:
            raise ConfigError(f"cannot read {path}: {cause.strerror}") from None
        if size > _MOST_BYTES:
            raise ConfigError(f"{path} is larger than {_MOST_BYTES} bytes")
        keys = read_json_object(path)
        for key in sorted(keys.keys() - cls.model_fields.keys() - _WITHOUT_EFFECT):
            _check_other_key(key, keys[key])
        return cls.model_validate({key: keys[key] for key in cls.model_fields if key in keys})

    def rank_of(self, module: str) -> int:
        return next((rank for key, rank in self.rank_pattern.items() if _ends_with(module, key)), self.r)

    def scale_of(self, module: str) -> float:
        alphas = (alpha for key, alpha in self.alpha_pattern.items() if _ends_with(module, key))
        rank = self.rank_of(module)
        return next(alphas, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, module: str) -> bool:
        """Whether PEFT would apply this module's tensors."""
        targets = self.target_modules
        if self.exclude_modules and _is_named(module, self.exclude_modules):
            return False
        if targets is None or (isinstance(targets, str) and targets.lower() == "all-linear"):
            return True
        if isinstance(targets, str) or module in targets:
            return _is_named(module, targets)
        return _is_named(module, targets) and self._transforms_layer_of(module)

    def _transforms_layer_of(self, module: str) -> bool:
        layers = self.layers_to_transform
        if layers is None or layers == []:
            return True
        indices = "|".join(map(str, layers if isinstance(layers, list) else [layers]))
        names = self.layers_pattern or "layers"
        lists = names if isinstance(names, str) else "|".join(names)
        return _ends_with(module, rf"({lists})\.({indices})\..*")


def _check_other_key(key: str, value: Any) -> None:
    word = str(value).strip().lower()
    if key == "peft_type":
        if word != "lora":
            raise ConfigError(f"{CONFIG_FILE}: 'peft_type' is {quote(value)}, but only LORA is supported")
    elif key == "init_lora_weights":
        if word not in (*_PLAIN_INITIALISATIONS, "none"):
            raise ConfigError(
                f"{CONFIG_FILE}: 'init_lora_weights' is {quote(value)}, which changes the base model's "
                f"weights; save it with PEFT's `path_initial_model_for_weight_conversion`, or {_MERGE}"
            )
    elif read_boolean(value) and word != "none":
        reason = _REASONS.get(key, "this key is not supported")
        raise ConfigError(f"{CONFIG_FILE}: {quote(key)} cannot be {quote(value)}: {reason}; {_MERGE}")


def _is_named(module: str, names: str | list[str]) -> bool:
    """One text is a pattern for the whole name, and a list has plain endings."""
    if isinstance(names, str):
        return _matches(module, names)
    return any(f".{module}".endswith(f".{name}") for name in names)


def _ends_with(module: str, pattern: str) -> bool:
    return _matches(module, rf"(.*\.)?({pattern})")


def _matches(module: str, pattern: str) -> bool:
    try:
        return bool(_compile(pattern).fullmatch(module, timeout=_PATTERN_SECONDS))
    except (regex.error, ValueError, RecursionError, TimeoutError) as cause:
        raise ConfigError(f"{CONFIG_FILE}: the pattern {quote(pattern)} cannot be used: {cause}") from None
