"""Lark rules for the arguments of a call.

llguidance's own `%json` fixes the order of properties and knows only JSON. These rules take properties in
any order, Python's spelling of strings and constants, and arguments between tags. They leave to `%json`
only the single values that have bounds or patterns.
"""

import json
import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import llguidance

from npu_runtime.chat.formats import ArgumentTags
from npu_runtime.chat.phrases import SPACE, escape, patterns_around
from npu_runtime.chat.text_patterns import (
    any_of,
    literal,
    search_terminal,
    text_conditions,
    text_without,
    text_without_any,
)
from npu_runtime.chat.variants import ToolSchema, Variant, schema_of_property
from npu_runtime.sampling.grammar import NO_FORCING, bytes_as_tokens
from npu_runtime.validation import quote

# Without whitespace of its own, a `%json` shares our lexer, and so can be one of several options.
JSON_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": f"{SPACE},{SPACE}",
    "key_separator": f"{SPACE}:{SPACE}",
    "lenient": True,
}
_UNICODE_ESCAPE = r"\\u(?:[0-9a-cefA-CEF][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2}|[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})"  # noqa: E501
_COMMON_RULES = rf"""
WHITESPACE: /[ \t\r\n]{{1,40}}/
COMMA: /{SPACE},{SPACE}/
COLON: /{SPACE}:{SPACE}/
OPEN_OBJECT: /\{{{SPACE}/
CLOSE_OBJECT: /{SPACE}\}}/
OPEN_ARRAY: /\[{SPACE}/
CLOSE_ARRAY: /{SPACE}\]/
NULL: "null" | "None"
BOOLEAN: "true" | "false" | "True" | "False"
INTEGER: /-?(?:0|[1-9][0-9]{{0,299}})/
NUMBER: INTEGER /\.[0-9]{{1,300}}/? /[eE][+-]?[0-9]{{1,3}}/?
BELOW_ONE: /[1-9](?:\.[0-9]{{1,14}})?[eE]-0?[1-9][0-9]?/
FROM_ONE: /[1-9](?:\.[0-9]{{1,15}})?[eE]\+?[0-9]{{1,2}}/
JSON_STRING: /"(?:[^"\\\x00-\x1f]|\\["\\\x2fbfnrt]|{_UNICODE_ESCAPE})*"/
PYTHON_STRING: /'(?:[^'\\\x00-\x1f]|\\['"\\nrt])*'/
JSON_KEY: /(?:[^"\\\x00-\x1f]|\\["\\nrt])*/
PLAIN_KEY: /[^'"\\\x00-\x1f]*/
TAGGED_KEY: /[^\x00-\x20<>"]{{1,128}}/
"""
_PYTHON_CONSTANTS = {"null": "None", "true": "True", "false": "False"}
_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_STRING_KEYWORDS = ("pattern", "format", "minLength", "maxLength")
# A rule's parameter has 64 bits. These mark the properties that have been written, and the rest count commas.
_MARKED_PROPERTIES = 56
_COMMAS = "[56:64]"
_MOST_COUNTED = 255
# llguidance fails an answer at a place with 2,000 ways to go on. So rare spellings are offered only where
# there are fewer ways than this.
MOST_ALTERNATIVES = 800
# The rules for all that follows a call's arguments, and for all that follows the closing marker of its block.
AFTER_CALL = "after_call"
AFTER_BLOCK = "after_block"


class _Member(NamedTuple):
    """The rule for one property of an object."""

    whole: str
    # For text whose closing tag may be missing: the rule for all before the text, and the text's terminal.
    before_text: str = ""
    text: str = ""


class _Members(NamedTuple):
    """The rules for an object's properties."""

    required: list[_Member]
    optional: list[_Member]
    # Those whose names the schema does not list.
    unlisted: list[_Member]


class _Layout(NamedTuple):
    """What stands around an object's members."""

    before_first: str
    separator: str
    after_last: str
    # As in `ArgumentTags`.
    implied_ends: tuple[str, ...] = ()


class Rules:
    """A Lark grammar in the making, in which equal rules are written once."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[Any, str] = {}

    def rule(self, body: str) -> str:
        return self.named(("rule", body), lambda: body)

    def terminal(self, body: str) -> str:
        return self.named(("terminal", body), lambda: body, prefix="T")

    def named(self, key: Any, write_body: Callable[[], str], prefix: str = "r") -> str:
        """The name is known before the body is written, so that a rule can refer to itself."""
        if key not in self._names:
            name = self.new_name(prefix, key)
            self.lines.append(f"{name}: {write_body()}")
        return self._names[key]

    def new_name(self, prefix: str, key: Any = None) -> str:
        name = f"{prefix}{len(self._names)}"
        self._names[key or name] = name
        return name

    def grammar(self, start: str) -> str:
        return "\n".join([NO_FORCING, f"start: {start}", *self.lines, _COMMON_RULES])


class ArgumentGrammar:
    def __init__(self, rules: Rules, schema: ToolSchema) -> None:
        self._rules = rules
        self._schema = schema

    def as_json(self) -> str:
        return self._rules.rule(" | ".join(map(self._object, self._schema.objects())))

    def between_tags(self, tags: ArgumentTags) -> str:
        """The rule goes on with AFTER_CALL or AFTER_BLOCK, which the caller must write."""
        return self._rules.rule(" | ".join(self._tagged(each, tags) for each in self._schema.objects()))

    def value(self, schema: Any) -> str | None:
        """The rule for a value in JSON, or None if the schema allows no value."""
        variants = self._schema.variants(schema)
        if not variants:
            return None
        text = json.dumps(schema)
        key = (self._schema.name if '"$ref"' in text else None, text)
        return self._rules.named(key, lambda: self._options(variants))

    def _options(self, variants: list[Variant]) -> str:
        listed = [value for variant in variants for value in variant.get("enum", ())]
        options = self._listed(listed)
        for variant in variants:
            if "enum" not in variant:
                options += (self._of_type(variant, name) for name in sorted(variant["type"]))
        return " | ".join(dict.fromkeys(options))

    def _listed(self, values: list[Any]) -> list[str]:
        texts = [value for value in values if isinstance(value, str)]
        others = [value for value in values if not isinstance(value, str)]
        options = [self._rules.terminal(_quoted(texts))] if texts else []
        spellings = (_PYTHON_CONSTANTS.get(json.dumps(value)) for value in others)
        options += map(literal, filter(None, spellings))
        if others:
            options.append(self._single_value({"enum": others}) or "NULL")
        return options

    def _of_type(self, variant: Variant, name: str) -> str:
        if name == "object":
            return self._object(variant)
        if name == "array":
            return self._array(variant)
        if name in ("null", "boolean"):
            return name.upper()
        if name == "integer" and "number" in variant["type"]:
            name = "number"
        keywords = _STRING_KEYWORDS if name == "string" else _NUMBER_KEYWORDS
        bounds = {key: variant[key] for key in keywords if key in variant}
        bounded = self._single_value({"type": name, **bounds}) if bounds else None
        if bounded and name == "number":
            return " | ".join([bounded, *_numbers_with_exponents(bounds)])
        return bounded or ("JSON_STRING | PYTHON_STRING" if name == "string" else name.upper())

    def _single_value(self, schema: dict[str, Any]) -> str | None:
        """Leaves out each keyword that llguidance cannot compile. Returns None if none is left."""
        if not _problem_with(f"start: {_inline_json(schema)}"):
            return self._rules.rule(_inline_json(schema))
        kept: dict[str, Any] = {}
        for key, value in schema.items():
            if problem := _problem_with(f"start: {_inline_json(kept | {key: value})}"):
                # Those are valid, but llguidance's arithmetic or its patience ends before them.
                if not (isinstance(value, int | float) or "Unable to determine" in problem):
                    self._schema.report(f"{key!r} cannot be {quote(value)}: {problem}")
            else:
                kept[key] = value
        return self._rules.rule(_inline_json(kept)) if kept.keys() - {"type"} else None

    def _array(self, variant: Variant) -> str:
        items = [self.value(each) for each in variant.get("prefixItems", ())]
        items.append(self.value(variant.get("items", True)))
        most = variant.get("maxItems", math.inf)
        if None in items:
            most = min(most, items.index(None))
        if most < 1:
            return "OPEN_ARRAY CLOSE_ARRAY"
        least = int(max(min(variant.get("minItems", 0), most), 0))
        # The last of `items` repeats. The rule is built from there towards the first item.
        last = int(min(len(items), most)) - 1
        body = f"{items[last]} " + _repeat(f"COMMA {items[last]}", least - last - 1, most - last - 1)
        for place in reversed(range(last)):
            body = self._rules.rule(f"{items[place]} (COMMA {body}){'' if place + 1 < least else '?'}")
        return f"OPEN_ARRAY ({body}){'' if least else '?'} CLOSE_ARRAY"

    def _object(self, variant: Variant) -> str:
        def member(key: str, schema: Any) -> _Member | None:
            value = self.value(schema)
            return _Member(f"{self._rules.terminal(key)} COLON {value}") if value else None

        def other_keys(conditions: str, names: list[str]) -> str:
            escaped = [json.dumps(name, ensure_ascii=False)[1:-1] for name in names]
            conditions += f" & ~{any_of(escaped)}" if names else ""
            return f'''"\\"" (JSON_KEY{conditions}) "\\"" | "'" (PLAIN_KEY{conditions}) "'"'''

        members = self._members(variant, member, lambda name: _quoted([name]), other_keys)
        return f"OPEN_OBJECT {self._in_any_order(variant, members, _Layout('', 'COMMA', 'CLOSE_OBJECT'))}"

    def _tagged(self, variant: Variant, tags: ArgumentTags) -> str:
        before_key = self._rules.terminal(f"/{patterns_around(tags.start, 'KEY')[0]}/")

        def member(key: str, schema: Any) -> _Member | None:
            value = self._tagged_value(schema, tags)
            return value and _Member(f"{key} {value.whole}", f"{key} {value.before_text}", value.text)

        def other_keys(conditions: str, names: list[str]) -> str:
            return self._rules.terminal(f"TAGGED_KEY{conditions}" + (f" & ~{any_of(names)}" if names else ""))

        members = self._members(variant, member, literal, other_keys)
        return self._in_any_order(
            variant, members, _Layout(before_key, before_key, AFTER_CALL, tags.implied_ends)
        )

    def _members(
        self,
        variant: Variant,
        member: Callable[[str, Any], _Member | None],
        listed_key: Callable[[str], str],
        other_keys: Callable[[str, list[str]], str],
    ) -> _Members:
        required_names = dict.fromkeys(variant.get("required", ()))
        names = list(required_names | variant.get("properties", {}))
        required = []
        optional = []
        for name in names:
            rule = member(listed_key(name), schema_of_property(variant, name))
            if name in required_names:
                if rule is None:
                    self._schema.report(f"the required property {quote(name)} can have no value")
                required.append(rule or member(listed_key(name), True))
            elif rule:
                optional.append(rule)
        unlisted = []
        excluded = ""
        for pattern, schema in variant.get("patternProperties", {}).items():
            condition = search_terminal(pattern)
            if not _problem_with(f"start: KEY\nKEY: {condition}"):
                unlisted.append(member(other_keys(f" & {condition}{excluded}", names), schema))
                excluded += f" & ~{self._rules.terminal(condition)}"
        unlisted.append(member(other_keys(excluded, names), variant.get("additionalProperties", True)))
        return _Members(list(filter(None, required)), optional, list(filter(None, unlisted)))

    def _in_any_order(self, variant: Variant, members: _Members, layout: _Layout) -> str:
        """Each required member comes once, and each optional one at most once."""
        required, optional, unlisted = members
        # Past the bits, required members come first in their order, and optional ones may repeat.
        in_order = "".join(f"{each.whole} {layout.separator} " for each in required[_MARKED_PROPERTIES:])
        listed = required[:_MARKED_PROPERTIES] + optional
        marked = listed[:_MARKED_PROPERTIES]
        repeatable = listed[_MARKED_PROPERTIES:] + unlisted
        if not marked:
            return self._map(variant, repeatable, layout)
        to_end = [f"is_ones([0:{min(len(required), _MARKED_PROPERTIES)}])"] if required else []
        to_go_on = [] if repeatable else [f"not(is_ones([0:{len(marked)}]))"]
        least = int(min(variant.get("minProperties", 0), _MOST_COUNTED if repeatable else len(marked)))
        if least > max(len(required), 1):
            to_end.append(f"ge({_COMMAS}, {least - 1})")
        most = int(variant.get("maxProperties", _MOST_COUNTED))
        # With required properties, the optional ones could use up the count and leave no way to end.
        if max(least, 1) <= most < _MOST_COUNTED and not required:
            to_go_on.append(f"lt({_COMMAS}, {most - 1})")

        member = self._rules.new_name("m")
        after = self._rules.new_name("a")
        # The rule for each kind of text that lacks its closing tag, and for what follows it.
        has_room = len(marked + repeatable) < MOST_ALTERNATIVES
        unclosed = {each.text: "" for each in marked + repeatable if each.text and has_room}
        go_on = f"{member}::incr({_COMMAS}){_if(to_go_on)}"
        for text in unclosed:
            to_next, to_last = (self._rules.terminal(f"{text} {literal(end)}") for end in layout.implied_ends)
            unclosed[text] = self._rules.new_name("u")
            body = f"{to_last} {AFTER_BLOCK}{_if(to_end)} | {to_next} {go_on}"
            self._rules.lines.append(f"{unclosed[text]}::_: {body}")
        options = []
        for bit, each in enumerate(marked + repeatable):
            parameter = f"set_bit({bit}) %if bit_clear({bit})" if bit < len(marked) else "_"
            options.append(f"{each.whole} {after}::{parameter}")
            if each.text in unclosed:
                options.append(f"{each.before_text} {unclosed[each.text]}::{parameter}")
        self._rules.lines += [
            f"{member}::_: {' | '.join(options)}",
            f"{after}::_: {layout.after_last}{_if(to_end)} | {layout.separator} {go_on}",
        ]
        without_members = "" if required or least else f" | {layout.after_last}"
        return f"({layout.before_first} {in_order}{member}::0{without_members})"

    def _map(self, variant: Variant, members: list[_Member], layout: _Layout) -> str:
        """The members of a map. Unlike a rule with a parameter, this stays quick for thousands of them."""
        most = variant.get("maxProperties", math.inf)
        if not members or most < 1:
            return layout.after_last
        member = self._rules.rule(" | ".join(each.whole for each in members))
        least = int(min(variant.get("minProperties", 0), most))
        further = _repeat(f"{layout.separator} {member}", least - 1, most - 1)
        return f"({layout.before_first} {member} {further}){'' if least > 0 else '?'} {layout.after_last}"

    def _tagged_value(self, schema: Any, tags: ArgumentTags) -> _Member | None:
        """The rule for what follows a key: the rest of its tag, the value, and the closing tag."""
        rules = self._rules
        variants = self._schema.variants(schema)
        texts = [self._text_conditions(each) for each in variants if "string" in each["type"]]
        others = [_without_strings(each) for each in variants if each["type"] != {"string"}]
        says_type = "IS_TEXT" in tags.start
        before_text, before_other = (
            rules.terminal(f"/{patterns_around(tags.start, 'KEY', {'IS_TEXT': is_text})[1]}/")
            for is_text in ("true", "false")
        )
        options = []
        unclosed = ""
        if texts:
            closed, unclosed = self._tagged_text(texts, [] if says_type else others, tags)
            options.append(f"{before_text} {rules.terminal(f'{closed} {literal(tags.end)}')}")
        # Where any text is allowed and the tag does not say which is meant, the reader tells them apart.
        if others and (all(texts) or says_type):
            text = json.dumps(schema)
            key = ("not text", self._schema.name if '"$ref"' in text else None, text)
            value = rules.named(key, lambda: self._options(others))
            end = rules.terminal(f"/{SPACE}{escape(tags.end)}/")
            if tags.implied_ends and not texts:
                end += "?"
            options.append(f"{before_other} WHITESPACE? {value} {end}")
        if not options:
            return None
        return _Member(rules.rule(" | ".join(options)), before_text, unclosed if tags.implied_ends else "")

    def _tagged_text(
        self, texts: list[list[str]], others: list[Variant], tags: ArgumentTags
    ) -> tuple[str, str]:
        """Terminals for a text with its padding: before its closing tag, and where that tag is missing.

        `texts` has the conditions of each variant that is text.
        """
        terminal = self._rules.terminal
        without_end = terminal(text_without(tags.end))
        if not all(texts):
            if tags.implied_ends:
                without_end = terminal(text_without_any((tags.end, *tags.implied_ends)))
            return without_end, without_end
        bodies = [f"({' & '.join([*conditions, without_end])})" for conditions in texts]
        # As a lexeme of its own, a scalar would lose to any text that begins as it does.
        bodies += (scalar for variant in others for scalar in _plain_scalars(variant))
        body = terminal(" | ".join(bodies))
        if not tags.padding:
            return body, body
        padding = literal(tags.padding)
        # Only a text that holds no padding itself is read the same way without it.
        line = terminal(f"{body} & /[^{escape(tags.padding)}]*/")
        return f"({padding} {body} {padding} | {line})", terminal(f"{padding} {line}")

    def _text_conditions(self, variant: Variant) -> list[str]:
        """Leaves out each condition that cannot be compiled, or that the earlier ones rule out."""
        if "enum" in variant:
            return text_conditions(variant)
        kept: list[str] = []
        for condition in text_conditions(variant):
            if _can_begin(f'start: TEXT\nTEXT: ({" & ".join([*kept, condition])}) "."'):
                kept.append(condition)
        return kept


@lru_cache(maxsize=4096)
def _problem_with(grammar: str) -> str:
    return llguidance.LLMatcher.validate_grammar(grammar).strip().partition("\n")[0]


@lru_cache(maxsize=1024)
def _can_begin(grammar: str) -> bool:
    matcher = llguidance.LLMatcher(bytes_as_tokens(), grammar, log_level=0)
    matcher.compute_bitmask()
    return not matcher.is_error() and not matcher.is_stopped()


def _inline_json(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': JSON_OPTIONS})}"


def _quoted(texts: list[str]) -> str:
    """The terminal for any of these strings in JSON, or in Python's quotes if it needs no escapes."""
    escaped = [json.dumps(text, ensure_ascii=False)[1:-1] for text in texts]
    spellings = [f'"{text}"' for text in escaped]
    spellings += (f"'{text}'" for text in escaped if "'" not in text and "\\" not in text)
    return " | ".join(map(literal, spellings))


def _numbers_with_exponents(bounds: dict[str, Any]) -> list[str]:
    """llguidance allows no exponent beside bounds, so that a model's 1e-5 would become 1."""
    if "multipleOf" in bounds:
        return []
    least = max(bounds.get(key, -math.inf) for key in ("minimum", "exclusiveMinimum"))
    most = min(bounds.get(key, math.inf) for key in ("maximum", "exclusiveMaximum"))
    fits = {"BELOW_ONE": least <= 0 and most >= 1, "FROM_ONE": least < 1 and most == math.inf}
    return [name for name in fits if fits[name]]


def _plain_scalars(variant: Variant) -> list[str]:
    """Terminals for the variant's scalars, apart from numbers with bounds."""
    if "enum" in variant:
        return [literal(json.dumps(each)) for each in variant["enum"] if not isinstance(each, list | dict)]
    has_bounds = not variant.keys().isdisjoint(_NUMBER_KEYWORDS)
    names = ("null", "boolean") if has_bounds else ("null", "boolean", "integer", "number")
    return [name.upper() for name in names if name in variant["type"]]


def _without_strings(variant: Variant) -> Variant:
    others = variant | {"type": variant["type"] - {"string"}}
    if "enum" in variant:
        others["enum"] = [value for value in variant["enum"] if not isinstance(value, str)]
    return others


def _repeat(rule: str, least: int, most: float) -> str:
    if most < 1:
        return ""
    # llguidance counts in 32 bits, and no answer comes near that.
    return f"({rule}){{{min(max(least, 0), 1 << 30)},{'' if most > 1 << 30 else int(most)}}}"


def _if(conditions: list[str]) -> str:
    if len(conditions) == 2:
        return f" %if and({conditions[0]}, {conditions[1]})"
    return f" %if {conditions[0]}" if conditions else ""
