"""Tells from a config.json which method computes a head, and refuses the kinds that none does."""

from pathlib import Path

from npu_runtime.config import METHODS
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
    if "dspark" in names:
        return "dspark"
    if "dflash" in names or "dflash_config" in keys:
        return "dflash"
    if "eagle3" in names or "draft_vocab_size" in keys:
        if any(keys.get(name) is not None for name in _MASK_KEYS):
            raise _unsupported(folder, "P-EAGLE")
        return "eagle3"
    # The config.json of an EAGLE head is that of a model with one layer.
    is_eagle = "eagle" in names or "transformer_layer_config" in keys or keys.get("num_hidden_layers") == 1
    return "eagle" if is_eagle else "draft_model"


def check_method(folder: Path, method: str) -> None:
    """Leaves it to the loaders to tell apart the kinds that a config.json may not."""
    found = method_of(folder)
    is_unclear = found in ("eagle", "draft_model") and method not in ("dflash", "dspark")
    if METHODS[found].drafting is not METHODS[method].drafting and not is_unclear:
        raise ConfigError(f"the draft head in {folder} needs the method {found!r} or 'auto', not {method!r}")


def usual_tensors(folder: Path) -> tuple[str, ...]:
    """For `plan`, which has only config.json: the optional tensors that heads in this layout store."""
    keys = read_json_object(folder / "config.json")
    has_own_ends = method_of(folder) in ("dflash", "dspark") and "dflash_config" not in keys
    return ("embed_tokens.weight", "lm_head.weight") if has_own_ends else ()


def _unsupported(folder: Path, kind: str) -> ConfigError:
    return ConfigError(f"the draft head in {folder} is of the kind {kind}, which is not supported")
