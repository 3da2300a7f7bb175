"""Resolves the references and combinations at the top of a tool's schema, which leaves plain variants.

A value fits a schema if it fits one of its variants. A variant's `type` is a set, and its subschemas are
resolved only when they are needed, so that a schema may refer to itself.
"""

import math
from itertools import product
from typing import Any
from urllib.parse import unquote

from npu_runtime.errors import InvalidRequestError
from npu_runtime.validation import quote

Variant = dict[str, Any]

_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
ALL_TYPES = frozenset(_TYPE_NAMES.values())
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_NUMBER = (int, float)
_SCHEMA = (dict, bool)
# The keywords that are enforced, with the Python types that their values must have.
_KEYWORDS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys((*_LOWER_BOUNDS, *_UPPER_BOUNDS, "multipleOf"), _NUMBER),
    **dict.fromkeys(("pattern", "format", "$ref"), (str,)),
    **dict.fromkeys(("enum", "required", "prefixItems", "anyOf", "oneOf", "allOf"), (list,)),
    **dict.fromkeys(("properties", "patternProperties"), (dict,)),
    **dict.fromkeys(("items", "additionalProperties"), _SCHEMA),
    "type": (str, list),
}
# References can make a short schema stand for a very large one.
_MOST_STEPS = 50_000


class SchemaTooLargeError(Exception):
    pass


class ToolSchema:
    """The schema of one tool's arguments. What is malformed in it is ignored, unless it is `strict`."""

    def __init__(self, name: str, root: Any, strict: bool = False) -> None:
        self.name = name
        self.root = root
        self._strict = strict
        self._steps = 0

    def report(self, problem: str) -> None:
        if self._strict:
            raise InvalidRequestError(f"the schema of the tool {quote(self.name)} is not valid: {problem}")

    def objects(self) -> list[Variant]:
        """The variants of the arguments as a whole."""
        variants = self.variants({"allOf": [self.root], "type": "object"})
        if not variants:
            self.report("it allows no object")
        return variants or [{"type": {"object"}}]

    def may_be_empty(self) -> bool:
        return any(not each.get("required") and not each.get("minProperties") for each in self.objects())

    def variants(self, schema: Any, followed: tuple[str, ...] = ()) -> list[Variant]:
        """`followed` has the references that led here. One that leads back to itself adds nothing."""
        self._spend(1)
        if schema is False:
            return []
        own = self._own_keywords(schema)
        factors = [self.variants(each, followed) for each in own.pop("allOf", ())]
        for options in filter(None, (own.pop("anyOf", None), own.pop("oneOf", None))):
            factors.append([variant for each in options for variant in self.variants(each, followed)])
        if (reference := own.pop("$ref", None)) is not None:
            is_circular = reference in followed
            factors.append(
                [] if is_circular else self.variants(self._find(reference), (*followed, reference))
            )
        variants = [own]
        for factor in factors:
            self._spend(len(variants) * len(factor))
            variants = [_intersect(left, right) for left, right in product(variants, factor)]
        return [variant for variant in map(_narrow_to_enum, variants) if variant["type"]]

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise SchemaTooLargeError

    def _own_keywords(self, schema: Any) -> Variant:
        if not isinstance(schema, _SCHEMA):
            self.report(f"{quote(schema)} is not a schema")
        given = _in_latest_draft(schema) if isinstance(schema, dict) else {}
        own = {}
        for key in filter(_KEYWORDS.__contains__, given):
            # Clients write null for a keyword that is not set, and Python writes an infinite bound.
            if given[key] is None or (isinstance(given[key], float) and not math.isfinite(given[key])):
                continue
            if type(given[key]) in _KEYWORDS[key]:
                own[key] = given[key]
            else:
                self.report(f"{key!r} cannot be {quote(given[key])}")
        if "const" in given:
            own["enum"] = [given["const"]]
        if "required" in own:
            own["required"] = [name for name in own["required"] if isinstance(name, str)]
        named = own.get("type", ALL_TYPES)
        types = {str(each).lower() for each in ([named] if isinstance(named, str) else named)}
        if not types <= ALL_TYPES:
            self.report(f"'type' cannot be {quote(named)}")
            types = set(ALL_TYPES)
        own["type"] = types | {"integer"} if "number" in types else types
        return own

    def _find(self, reference: str) -> Any:
        document, _, pointer = reference.partition("#")
        found = None if document or pointer[:1] not in ("", "/") else self.root
        for step in unquote(pointer).split("/")[1:]:
            children = {str(at): each for at, each in enumerate(found)} if isinstance(found, list) else found
            key = step.replace("~1", "/").replace("~0", "~")
            found = children.get(key) if isinstance(children, dict) else None
        if found is None:
            self.report(f"the reference {quote(reference)} leads nowhere")
        return True if found is None else found


def schema_of_property(variant: Variant, name: str) -> Any:
    """A name that the variant does not list may fit any of its patterns."""
    properties = variant.get("properties", {})
    if name in properties:
        return properties[name]
    return {
        "anyOf": [*variant.get("patternProperties", {}).values(), variant.get("additionalProperties", True)]
    }


def type_of(value: Any) -> str:
    return _TYPE_NAMES[type(value)]


def _in_latest_draft(schema: dict[str, Any]) -> dict[str, Any]:
    """Older drafts write tuples and exclusive bounds in another way."""
    latest = dict(schema)
    if isinstance(schema.get("items"), list):
        latest |= {"prefixItems": schema["items"], "items": schema.get("additionalItems", True)}
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(exclusive), bool) and latest.pop(exclusive) and bound in schema:
            latest[exclusive] = schema[bound]
    if isinstance(schema.get("required"), bool):
        del latest["required"]
    return latest


def _narrow_to_enum(variant: Variant) -> Variant:
    if "enum" not in variant:
        return variant
    values = [value for value in variant["enum"] if type_of(value) in variant["type"]]
    return variant | {"enum": values, "type": set(map(type_of, values))}


def _intersect(left: Variant, right: Variant) -> Variant:
    """Where both have a keyword that cannot be combined, such as `pattern`, the left one holds."""
    both = right | left
    for key in left.keys() & right.keys():
        if key == "type":
            both[key] = left[key] & right[key]
        elif key in _LOWER_BOUNDS:
            both[key] = max(left[key], right[key])
        elif key in _UPPER_BOUNDS:
            both[key] = min(left[key], right[key])
        elif key == "required":
            both[key] = left[key] + right[key]
        elif key == "enum":
            allowed = set(map(repr, right[key]))
            both[key] = [value for value in left[key] if repr(value) in allowed]
        elif key in ("items", "additionalProperties"):
            both[key] = {"allOf": [left[key], right[key]]}
    if "properties" in both:
        both["properties"] = {
            name: _intersect_property(left, right, name)
            for name in {**left.get("properties", {}), **right.get("properties", {})}
        }
    return both


def _intersect_property(left: Variant, right: Variant, name: str) -> Any:
    concerned = {"properties", "additionalProperties"}
    schemas = [schema_of_property(side, name) for side in (left, right) if concerned & side.keys()]
    return schemas[0] if len(schemas) == 1 else {"allOf": schemas}
