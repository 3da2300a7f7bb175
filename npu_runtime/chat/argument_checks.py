"""Checks JSON against a tool's schema, where no grammar has vouched for it while it was written."""

import json
from typing import Any

from npu_runtime.chat.argument_grammar import ArgumentGrammar, Rules
from npu_runtime.chat.variants import SchemaTooLargeError, ToolSchema, type_of
from npu_runtime.sampling.grammar import bytes_as_tokens, compile_grammar


def arguments_fit(tool: ToolSchema, text: str) -> bool:
    rules = Rules()
    try:
        start = ArgumentGrammar(rules, tool).as_json()
    except (SchemaTooLargeError, RecursionError):
        return False
    return _accepts(rules.grammar(start), text)


def value_fits(tool: ToolSchema, schema: Any, text: str) -> bool:
    """Whether the text is a valid value of a part of the tool's schema, other than a string."""
    try:
        # `int` refuses NaN and Infinity, which JSON lacks.
        kind = type_of(json.loads(text, parse_constant=int))
    except (ValueError, RecursionError):
        return False
    variants = [variant for variant in tool.variants(schema) if kind in variant["type"]]
    if not variants or kind == "string":
        return False
    # Most values have only a type, and need no grammar.
    if any(variant.keys() == {"type"} or (kind == "null" and "enum" not in variant) for variant in variants):
        return True
    rules = Rules()
    return _accepts(rules.grammar(str(ArgumentGrammar(rules, tool).value(schema))), text)


def _accepts(grammar: str, text: str) -> bool:
    matcher = compile_grammar(grammar, bytes_as_tokens())
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()
