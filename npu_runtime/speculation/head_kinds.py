"""Tells from a config.json which method computes a head, and refuses the kinds that none does."""

from pathlib import Path

from npu_runtime.errors import ConfigError
from npu_runtime.speculation import head_format
from npu_runtime.speculation.head_keys import nested_keys
from npu_runtime.validation import read_json_object

# By a word in the name of its architecture. Each looks like a supported kind, but would draft wrongly as one.
_UNSUPPORTED = {"peagle": "P-EAGLE", "dflash2": "DFlash2", "xpress": "XPress", "domino": "Domino"}
# An EAGLE-3 head with a mask token was trained to draft in one pass.
_MASK_KEYS = ("mask_token_id", "pard_token", "ptd_token_id")


def method_of(folder: Path) -> str:
    keys = read_json_object(folder / "config.json")
    if keys.get("format") == head_format.FORMAT:
        return "mtp"
    projector = nested_keys(keys, "dflash_config").get("projector_type")
    names = f"{keys.get('architectures')} {keys.get('speculators_model_type')} {projector}".lower()
    for word, kind in _UNSUPPORTED.items():
        if word in names:
            raise _unsupported(folder, kind)
    if "eagle3" in names or "draft_vocab_size" in keys:
        if any(keys.get(name) is not None for name in _MASK_KEYS):
            raise _unsupported(folder, "P-EAGLE")
        return "eagle3"
    return "eagle"


def _unsupported(folder: Path, kind: str) -> ConfigError:
    return ConfigError(f"the draft head in {folder} is of the kind {kind}, which is not supported")
