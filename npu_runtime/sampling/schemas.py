"""Rewrites a JSON schema into the part of it that a grammar can enforce. docs/tools.md names the rest."""

import re
from functools import lru_cache
from typing import Any

import llguidance

_HOLD_A_SCHEMA = {"items", "additionalItems", "additionalProperties", "propertyNames"}
_HOLD_A_LIST = {"items", "prefixItems", "anyOf", "oneOf", "allOf"}
_HOLD_A_MAP = {"properties", "patternProperties", "$defs", "definitions"}
_ANNOTATIONS = {"title", "description", "default", "examples", "$comment", "deprecated"}
# An escape, a character class, the start of a look-around, or any other character.
_PATTERN_PART = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)
_LONGEST_CHECKED_PATTERN = 4096
_BOUND_SIGNS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
# Libraries give the limits of a 64-bit type as bounds, and llguidance's arithmetic ends before them.
_FARTHEST_BOUND = 10**18


def enforceable(schema: Any) -> Any:
    """Keeps each subschema in its place, so that references hold. llguidance reports what is malformed."""
    if not isinstance(schema, dict):
        return schema
    if schema.get("not") in ({}, True):
        return False
    kept = {key: _rewrite(key, value) for key, value in schema.items() if key not in _ANNOTATIONS}
    if isinstance(kept.get("pattern"), str):
        kept["pattern"] = _enforceable_pattern(kept["pattern"])
        if not kept["pattern"]:
            del kept["pattern"]
    if isinstance(patterns := kept.get("patternProperties"), dict):
        kept["patternProperties"] = {_enforceable_pattern(key): each for key, each in patterns.items()}
    for key, sign in _BOUND_SIGNS.items():
        if isinstance(kept.get(key), int | float) and sign * kept[key] >= _FARTHEST_BOUND:
            del kept[key]
    if isinstance(kept.get("propertyNames"), dict) and not {"properties", "patternProperties"} & kept.keys():
        kept |= _named_properties(kept["propertyNames"], kept.get("additionalProperties", True))
    return kept


def pattern_parts(pattern: str) -> list[str]:
    """Splits a regular expression so that no escape or character class is cut."""
    return _PATTERN_PART.findall(pattern)


def _rewrite(key: str, value: Any) -> Any:
    if key in _HOLD_A_LIST and isinstance(value, list):
        return list(map(enforceable, value))
    if key in _HOLD_A_MAP and isinstance(value, dict):
        return {name: enforceable(each) for name, each in value.items()}
    return enforceable(value) if key in _HOLD_A_SCHEMA else value


def _named_properties(names: dict[str, Any], values: Any) -> dict[str, Any]:
    """Says with other keywords what `propertyNames` says of a map's keys."""
    match names:
        case {"const": str(name)}:
            return {"properties": {name: values}, "additionalProperties": False}
        case {"enum": [_, *_] as listed} if all(isinstance(name, str) for name in listed):
            pattern = "|".join(re.sub(r"([\\.+*?()|\[\]{}^$])", r"\\\1", name) for name in listed)
            return {"patternProperties": {f"^(?:{pattern})$": values}, "additionalProperties": False}
        case {"pattern": str(pattern)}:
            return {
                "patternProperties": {_enforceable_pattern(pattern): values},
                "additionalProperties": False,
            }
    return {}


def _enforceable_pattern(pattern: str) -> str:
    """Leaves out look-arounds. Returns "" for a valid pattern that no finite automaton can follow."""
    kept = []
    # How many groups are open, counted from the look-around that is being left out.
    depth = 0
    for part in pattern_parts(pattern):
        if depth:
            depth += part.startswith("(") - (part == ")")
        elif part.startswith("(?"):
            depth = 1
        else:
            kept.append(part)
    plain = "".join(kept)
    if len(plain) > _LONGEST_CHECKED_PATTERN:
        return plain
    return "" if _is_out_of_reach(plain) else plain


@lru_cache(maxsize=1024)
def _is_out_of_reach(pattern: str) -> bool:
    """Whether llguidance refuses a pattern that is valid, as one with a backreference or a word boundary."""
    grammar = llguidance.LLMatcher.grammar_from_json_schema({"type": "string", "pattern": pattern})
    if not llguidance.LLMatcher.validate_grammar(grammar):
        return False
    # Only the balance of its brackets is checked, since the dialects differ in much else.
    parts = pattern_parts(pattern)
    return parts.count("(") == parts.count(")") and "[" not in parts
