"""The sampling defaults of a generation_config.json, which vLLM's server applies too."""

import logging
from pathlib import Path
from typing import Any

from npu_runtime.config import EngineConfig
from npu_runtime.config.paths import expand_path
from npu_runtime.errors import ConfigError, InvalidRequestError
from npu_runtime.sampling.params import SamplingParams
from npu_runtime.validation import choose_from, quote, read_json_object

logger = logging.getLogger(__name__)

FILE_NAME = "generation_config.json"
# The keys that vLLM takes from the file, and their names in a request.
_PARAMETERS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}


def checkpoint_defaults(folder: Path) -> dict[str, Any]:
    """A value that no request may have is left out, so that such a checkpoint can still be served."""
    path = folder / FILE_NAME
    keys = read_json_object(path) if path.exists() else {}
    defaults: dict[str, Any] = {}
    for key in _PARAMETERS:
        try:
            defaults |= _read_values({key: keys.get(key)}, str(path))
        except ConfigError as error:
            logger.warning("%s; it is not used as a default", error)
    return defaults


def configured_defaults(config: EngineConfig) -> dict[str, Any]:
    """The defaults that the settings give, in a folder of their own or as overrides."""
    defaults: dict[str, Any] = {}
    if config.generation_config not in ("auto", "vllm"):
        path = expand_path(config.generation_config) / FILE_NAME
        try:
            defaults = _read_values(read_json_object(path), str(path))
        except ConfigError as error:
            raise ConfigError(
                f"'generation_config' must be auto, vllm or a folder with a valid {FILE_NAME}: {error}"
            ) from None
    return defaults | _read_overrides(config.override_generation_config)


def _read_overrides(overrides: dict[str, Any]) -> dict[str, Any]:
    for key, value in overrides.items():
        # Model cards list `do_sample` with their values, and sampling is on anyway.
        if key not in _PARAMETERS and (key, value) != ("do_sample", True):
            raise ConfigError(
                f"'override_generation_config' cannot set {quote(key)}; {choose_from(key, _PARAMETERS)}"
            )
    return _read_values(overrides, "'override_generation_config'")


def _read_values(keys: dict[str, Any], source: str) -> dict[str, Any]:
    given = {name: keys[key] for key, name in _PARAMETERS.items() if keys.get(key) is not None}
    try:
        params = SamplingParams.model_validate(given)
    except InvalidRequestError as error:
        raise ConfigError(f"{source}: {error}") from None
    return {name: getattr(params, name) for name in given}
