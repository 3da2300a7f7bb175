"""Reads the keys of a published head's config.json that are not about its layers."""

from pathlib import Path
from typing import Any, TypeVar

from pydantic import ConfigDict, PositiveInt, StrictInt

from npu_runtime.errors import ConfigError
from npu_runtime.validation import Settings, quote, read_json_object

_EAGLE_TAPS = "eagle_aux_hidden_state_layer_ids"
_Keys = TypeVar("_Keys", bound="HeadKeys")


class HeadKeys(Settings):
    """The keys that any head may have if it reads several of the model's layers."""

    model_config = ConfigDict(extra="ignore")
    subject = "the draft head's config.json"
    error = ConfigError

    draft_vocab_size: PositiveInt | None = None
    target_hidden_size: PositiveInt | None = None
    # The first two name the layers whose inputs the head reads, and the third those whose outputs.
    eagle_aux_hidden_state_layer_ids: list[StrictInt] | None = None
    aux_hidden_state_layer_ids: list[StrictInt] | None = None
    target_layer_ids: list[StrictInt] | None = None

    @classmethod
    def read(cls: type[_Keys], folder: Path) -> _Keys:
        keys = read_json_object(folder / "config.json")
        return cls.model_validate(keys | _of_eagle_config(keys) | nested_keys(keys, "dflash_config"))

    def taps(self, num_layers: int, default: list[int]) -> tuple[int, ...]:
        """The layers whose inputs the head reads."""
        after_outputs = [layer + 1 for layer in self.target_layer_ids or ()]
        taps = after_outputs or self.eagle_aux_hidden_state_layer_ids or self.aux_hidden_state_layer_ids
        taps = taps or default
        if not taps:
            raise ConfigError(f"{self.subject} needs 'target_layer_ids', the layers that the head reads")
        if not all(tap in range(num_layers) for tap in taps):
            raise ConfigError(
                f"the draft head reads the layers {quote(taps)}, but the model has {num_layers}"
            )
        return tuple(taps)


def nested_keys(keys: dict[str, Any], name: str) -> dict[str, Any]:
    nested = keys.get(name)
    return nested if isinstance(nested, dict) else {}


def _of_eagle_config(keys: dict[str, Any]) -> dict[str, Any]:
    """Inside `eagle_config`, the key of the taps names the layers whose outputs are read."""
    nested = dict(nested_keys(keys, "eagle_config"))
    outputs_of = nested.pop(_EAGLE_TAPS, None)
    if outputs_of is None:
        return nested
    if not (isinstance(outputs_of, list) and all(isinstance(layer, int) for layer in outputs_of)):
        raise ConfigError(f"the draft head's {_EAGLE_TAPS!r} must list layers, not be {quote(outputs_of)}")
    return nested | {"target_layer_ids": outputs_of}
