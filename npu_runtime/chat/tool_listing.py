"""Rewrites the definitions of tools that a template fails on, so that it can list them."""

import json
from collections.abc import Callable
from typing import Any

_SIMPLE_TYPES = ("string", "integer", "number", "boolean")


def without_nulls(tool: dict[str, Any]) -> dict[str, Any]:
    """Client libraries write null for a key that is not set, which a template would print as `None`."""
    function = {key: value for key, value in tool["function"].items() if value is not None}
    return {**tool, "type": "function", "function": function}


def fit_tool(tool: dict[str, Any], is_taken: Callable[[dict[str, Any]], bool]) -> dict[str, Any]:
    """Changes no more than the template needs. The grammar of a call still follows the original schema."""
    for rewrite in (_with_all_keys, _with_simple_properties):
        if is_taken(tool):
            break
        tool = {**tool, "function": rewrite(tool["function"])}
    return tool


def _with_all_keys(function: dict[str, Any]) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {}, **function.get("parameters", {})}
    return {**function, "description": str(function.get("description", "")), "parameters": parameters}


def _with_simple_properties(function: dict[str, Any]) -> dict[str, Any]:
    parameters = function["parameters"]
    properties = parameters["properties"]
    if not isinstance(properties, dict):
        return function
    simple = {name: _simple_schema(schema) for name, schema in properties.items()}
    return {**function, "parameters": {**parameters, "properties": simple}}


def _simple_schema(schema: Any) -> dict[str, Any]:
    """What a template may not understand is shown as JSON in the description."""
    keywords = dict(schema) if isinstance(schema, dict) else {}
    simple = {"type": keywords.pop("type")} if keywords.get("type") in _SIMPLE_TYPES else {}
    texts = [str(keywords.pop("description", None) or "")]
    if keywords:
        texts.append(json.dumps(keywords, ensure_ascii=False))
    return simple | {"description": " ".join(filter(None, texts))}
