"""A flag for each key of model.json, in vLLM's spelling. The flags are generated from EngineConfig."""

import argparse
import logging
import re
from collections.abc import Sequence
from typing import Any, get_args, get_origin

from pydantic.fields import FieldInfo

from npu_runtime.config import EngineConfig, config_for, vllm_keys, with_overrides
from npu_runtime.config.files import names_settings_file
from npu_runtime.errors import ConfigError
from npu_runtime.triton.repository import default_config
from npu_runtime.validation import Settings, parse_json, parse_json_object

logger = logging.getLogger(__name__)

_SHORT_FLAGS = {
    "compilation_config": "-cc",
    "data_parallel_size": "-dp",
    "enable_expert_parallel": "-ep",
    "optimization_level": "-O",
    "pipeline_parallel_size": "-pp",
    "quantization": "-q",
    "speculative_config": "-sc",
    "tensor_parallel_size": "-tp",
}
# These take a JSON object in vLLM, and so its dotted form too.
_VLLM_OBJECTS = re.compile(r".*_(config|kwargs)")


class SetKey(argparse.Action):
    """Notes its flag's text in `arguments.settings`. EngineConfig validates that, as it does a file's."""

    # How many words follow the flag, as argparse's `nargs` says it.
    words: int | str | None = None

    def __init__(
        self, option_strings: Sequence[str], dest: str, key: str, help: str, metavar: str = "VALUE"
    ) -> None:
        super().__init__(option_strings, "settings", self.words, default={}, help=help, metavar=metavar)
        self.key = key

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: Any, values: Any, option_string: str | None = None
    ) -> None:
        try:
            value = self._read(values, str(option_string))
        except ConfigError as error:
            parser.error(str(error))
        namespace.settings = namespace.settings | {self.key: value}

    def _read(self, values: Any, flag: str) -> Any:
        return values


class _SetSwitch(SetKey):
    words = 0

    def _read(self, values: Any, flag: str) -> bool:
        return not flag.startswith("--no-")


class _SetList(SetKey):
    words = "+"

    def _read(self, values: list[str], flag: str) -> Any:
        if len(values) == 1 and values[0].startswith("["):
            return parse_json(values[0], flag, ConfigError)
        if self.key in ("served_model_name", "lora_modules"):
            return values
        return " ".join(values).replace(",", " ").split()


class SetObject(SetKey):
    """Sets a whole JSON object or, if its key has dots, one value inside it."""

    def _read(self, values: str, flag: str) -> Any:
        if "." not in self.key:
            return None if values in ("", "null", "None") else parse_json_object(values, flag, ConfigError)
        if values.startswith(("{", "[")):
            return parse_json(values, flag, ConfigError)
        # A bare word needs no quotes. Python's True, False and None would otherwise be such words.
        text = {"True": "true", "False": "false", "None": "null"}.get(values, values)
        try:
            return parse_json(text, flag, ConfigError)
        except ConfigError:
            return values


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    """Adds MODEL, which --model may replace."""
    action = parser.add_argument(
        "model", metavar="MODEL", help="a Hugging Face id, a folder, or a model.json"
    )
    # With nargs="?", argparse could not read a flag between MODEL and the next positional argument.
    action.required = False


def add_setting_flags(parser: argparse.ArgumentParser) -> None:
    """A flag that the command already has, such as `generate --seed`, keeps its meaning."""
    group = parser.add_argument_group(
        "settings",
        "Each key of model.json is a flag, which overrides the file. One key inside a JSON object is set "
        "as in --speculative-config.method ngram. Most other flags of vLLM are accepted, without effect.",
    )

    def add(name: str, key: str, action: type[SetKey], help_text: str, metavar: str = "VALUE") -> None:
        flags = [flag_of(name)]
        if flags[0] in parser._option_string_actions:
            return
        flags += [_SHORT_FLAGS[name]] if name in _SHORT_FLAGS else []
        flags += [flag_of(f"no_{name}")] if action is _SetSwitch else []
        group.add_argument(*flags, action=action, key=key, metavar=metavar, help=help_text)

    for key, field in EngineConfig.model_fields.items():
        action = _SetList if key == "lora_modules" else _action_for(field)
        add(key, key, action, _describe(field), "JSON" if action is SetObject else _metavar_for(field))
    for name in sorted(vllm_keys.ALL):
        key = ".".join(vllm_keys.MOVED.get(name, [name]))
        add(name, key, _action_for_vllm_key(name), argparse.SUPPRESS)
    # The usage line would otherwise list every flag, above each error.
    positionals = [each for each in parser._actions if not each.option_strings]
    names = [f"[{each.metavar}]" if each.nargs == "?" else str(each.metavar) for each in positionals]
    parser.usage = f"%(prog)s {' '.join(names)} [flags]"


def flag_of(key: str) -> str:
    return "--" + key.partition(".")[0].replace("_", "-")


def config_from(arguments: argparse.Namespace, has_default_model: bool = False) -> EngineConfig:
    """The settings that MODEL and the flags make together."""
    overrides = _without_idle_flags(arguments.settings)
    model = arguments.model
    if model is None:
        model = overrides.pop("model", None)
    elif "model" in overrides and not names_settings_file(model):
        raise ConfigError("give the model either as MODEL or as --model")
    if model is not None:
        return config_for(model, overrides)
    if not has_default_model:
        raise ConfigError("give MODEL: a Hugging Face id, a folder, or a model.json")
    return with_overrides(default_config(), overrides)


def refuse_with_repository(arguments: argparse.Namespace) -> None:
    if arguments.model_repository and arguments.settings:
        flags = ", ".join(dict.fromkeys(map(flag_of, arguments.settings)))
        raise ConfigError(
            f"{flags} cannot be used with --model-repository, where each model has its own model.json"
        )


def _without_idle_flags(settings: dict[str, Any]) -> dict[str, Any]:
    """A flag without an effect becomes null, which still overrides the file's value."""
    overrides = {}
    idle = []
    for key, value in settings.items():
        outer = key.partition(".")[0]
        if outer in vllm_keys.WITHOUT_EFFECT:
            vllm_keys.check_neutral(outer, value)
            idle.append(outer)
        else:
            overrides[key] = value
    if idle:
        logger.info("these flags have no effect here: %s", ", ".join(map(flag_of, dict.fromkeys(idle))))
    return overrides | dict.fromkeys(idle)


def _action_for(field: FieldInfo) -> type[SetKey]:
    container = get_origin(field.annotation)
    if field.annotation is bool:
        return _SetSwitch
    if container is tuple:
        return _SetList
    has_settings = any(isinstance(kind, type) and issubclass(kind, Settings) for kind in _kinds_of(field))
    return SetObject if container is dict or has_settings else SetKey


def _action_for_vllm_key(name: str) -> type[SetKey]:
    if name in vllm_keys.SWITCHES:
        return _SetSwitch
    if name in vllm_keys.LISTS:
        return _SetList
    return SetObject if name in vllm_keys.MOVED or _VLLM_OBJECTS.fullmatch(name) else SetKey


def _kinds_of(field: FieldInfo) -> tuple[Any, ...]:
    """The members of a union or a container, or else the field's one type."""
    return get_args(field.annotation) or (field.annotation,)


def _metavar_for(field: FieldInfo) -> str:
    return "N" if int in _kinds_of(field) else "VALUE"


def _describe(field: FieldInfo) -> str:
    default = field.default
    if isinstance(default, bool):
        return f"{field.description} (default: {'on' if default else 'off'})"
    if isinstance(default, int | str):
        return f"{field.description} (default: {default})"
    return str(field.description)
