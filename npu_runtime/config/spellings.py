"""Reads values as people write them, where pydantic's own conversions do not reach."""

import json
import logging
import math
import re
from decimal import Decimal
from typing import Any

from npu_runtime.validation import quote

logger = logging.getLogger(__name__)

_UNITS = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_SIZE_WITH_UNIT = re.compile(r"(?P<number>\d{1,12}(\.\d{1,9})?)(?P<unit>[kmgKMG])")
_INTEGER = re.compile(r"-?\d{1,18}")
_FRACTION = re.compile(r"-?\d{1,18}(\.\d*)?(e[-+]?\d{1,2})?")
_BOOLEANS = {"true": True, "false": False}
# Control characters, and halves of surrogate pairs.
_UNFIT_FOR_A_NAME = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")


def read_size(size: Any) -> Any:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    found = _SIZE_WITH_UNIT.fullmatch(size.strip()) if isinstance(size, str) else None
    return int(Decimal(found["number"]) * _UNITS[found["unit"]]) if found else size


def read_served_names(given: Any) -> list[str]:
    """Never refuses, since a model.json with any value for this key used to start."""
    names = []
    for value in given if isinstance(given, list | tuple) else [given]:
        name = str(value).strip() if type(value) in (str, int, float) else ""
        if name and not _UNFIT_FOR_A_NAME.search(name):
            names.append(name)
        else:
            logger.warning("'served_model_name' holds %s, which is no name and is left out", quote(value))
    return list(dict.fromkeys(names))


def read_boolean(value: Any) -> Any:
    """Leaves any value but the texts "true" and "false" as it is."""
    return _BOOLEANS.get(value.strip().lower(), value) if isinstance(value, str) else value


def read_scalars(value: Any) -> Any:
    """Converts the numbers and booleans that are written as text, at any depth of a JSON value."""
    if isinstance(value, dict):
        return {key: read_scalars(member) for key, member in value.items()}
    if isinstance(value, list):
        return [read_scalars(member) for member in value]
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("its numbers must be finite")
    text = value.strip().lower() if isinstance(value, str) else ""
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FRACTION.fullmatch(text) else read_boolean(value)


def read_object(given: Any) -> Any:
    """Takes an object as JSON text too, or as `image=4,video=0`, which older releases of vLLM have."""
    if not isinstance(given, str):
        return {} if given == [] else given
    if given.lstrip().startswith("{"):
        return json.loads(given)
    pairs = (entry.partition("=") for entry in given.split(",") if entry.strip())
    return {key.strip(): value.strip() for key, _, value in pairs}
