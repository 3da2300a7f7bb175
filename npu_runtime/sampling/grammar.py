"""Compiles a request's structure with llguidance."""

import json
import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import llguidance
from llguidance.gbnf_to_lark import gbnf_to_lark

from npu_runtime.errors import InvalidRequestError
from npu_runtime.sampling.matcher import token_set
from npu_runtime.sampling.schemas import enforceable
from npu_runtime.sampling.structure import Structure
from npu_runtime.sampling.vocabulary import Vocabulary

# Bounded, since a model that is refused its likeliest token may fill its whole answer with whitespace.
_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,40}"
# llguidance recurses along a chain of rules or references, which overflows a usual stack.
_LEAST_STACK_BYTES, _STACK_BYTES_PER_CHARACTER = 512 << 20, 2048
# The size for new threads is one setting for the whole process.
_STACK_SIZE_LOCK = threading.Lock()
# Its converter is written in Python, and would hold up every stream.
_LONGEST_GBNF = 16 << 10
# llguidance's own test takes quadratic time over blank lines, and holds the GIL.
_LARK_SYNTAX = re.compile(r"^[ \t]*(%llguidance\b|start\s*:)", re.MULTILINE)
_MOST_TAGS = 1024
# The model is then free to write a marker as its own token. Forced text would be spelt with ordinary tokens.
NO_FORCING = '%llguidance {"no_forcing": true}'
# Finds a token that a Lark grammar names, and passes over strings, comments and regular expressions.
_LARK_PART = re.compile(r'"(?:\\.|[^"\\\n])*"?|(?:#|//).*|/(?:\\.|[^/\\])*/?|(<[^<>\s]+>)')
_TOKEN_RANGE = re.compile(r"<\[[0-9,\-^*]+\]>")


def compile_structure(structure: Structure, vocabulary: Vocabulary) -> tuple[llguidance.LLMatcher, int]:
    """Also returns the set of special tokens that the structure asks for by name."""
    named = 0

    def by_number(token: str) -> str:
        nonlocal named
        if token in vocabulary.added_tokens:
            named |= token_set([vocabulary.added_tokens[token]])
            return f"<[{vocabulary.added_tokens[token]}]>"
        if _TOKEN_RANGE.fullmatch(token):
            named = vocabulary.special
        return token

    grammar = grammar_of(structure, by_number)
    if structure.structural_tag is not None:
        tags = json.loads(structure.structural_tag)["structures"]
        fixed_text = "\n".join(tag["begin"] + "\n" + tag["end"] for tag in tags)
        named |= token_set(each for text, each in vocabulary.added_tokens.items() if text in fixed_text)
    return compile_grammar(grammar, vocabulary.as_text), named


def compile_grammar(grammar: str, tokens: llguidance.LLTokenizer) -> llguidance.LLMatcher:
    """A grammar that is not valid gives a matcher in its error state."""
    limits = llguidance.LLParserLimits(verbose_errors=False)
    with ThreadPoolExecutor(1) as compiler, _STACK_SIZE_LOCK:
        usual = threading.stack_size(max(_LEAST_STACK_BYTES, _STACK_BYTES_PER_CHARACTER * len(grammar)))
        try:
            compiled = compiler.submit(llguidance.LLMatcher, tokens, grammar, log_level=0, limits=limits)
        finally:
            threading.stack_size(usual)
    return compiled.result()


def grammar_problem(grammar: str) -> str:
    """Says why the grammar cannot be compiled. Returns "" if it can."""
    return compile_grammar(grammar, bytes_as_tokens()).get_error()


@cache
def bytes_as_tokens() -> llguidance.LLTokenizer:
    """A vocabulary for checks that need no model. A token's id is its byte."""
    return llguidance.LLTokenizer("byte", slices=[])


def grammar_of(structure: Structure, write_token: Callable[[str], str]) -> str:
    """The structure as a Lark grammar. `write_token` rewrites each token that a given grammar names."""
    try:
        if structure.regex is not None:
            return f"start: /{llguidance.regex_to_lark(structure.regex, '')}/"
        if structure.choice is not None:
            options = (json.dumps(each, ensure_ascii=False) for each in structure.choice)
            return f"start: CHOICE\nCHOICE: {' | '.join(options)}"
        if structure.grammar is not None:
            lark = _as_lark(structure.grammar)
            return _LARK_PART.sub(lambda part: write_token(part[1]) if part[1] else part[0], lark)
        if structure.structural_tag is not None:
            return _tagged_grammar(structure.structural_tag)
        return f"start: %json {json.dumps(schema_of(structure))}"
    except Exception as cause:  # its converters fail in many ways
        raise InvalidRequestError(f"'structured_outputs' is not valid: {cause}") from None


def schema_of(structure: Structure) -> dict[str, Any]:
    """The schema of a structure that is JSON, with its options for llguidance."""
    schema = {"type": "object"} if structure.json_schema is None else json.loads(structure.json_schema)
    if structure.disable_any_whitespace:
        return _with_options(schema, {"whitespace_flexible": False})
    return _with_options(schema, {"whitespace_pattern": structure.whitespace_pattern or _WHITESPACE})


def _with_options(schema: Any, options: dict[str, Any]) -> dict[str, Any]:
    """A schema's own options for llguidance come first."""
    schema = enforceable(schema)
    if not isinstance(schema, dict):
        schema = {"allOf": [schema]}
    return {**schema, "x-guidance": {"lenient": True} | options | schema.get("x-guidance", {})}


def _as_lark(grammar: str) -> str:
    if _LARK_SYNTAX.search(grammar):
        return grammar
    if len(grammar) > _LONGEST_GBNF:
        raise ValueError(f"a grammar above {_LONGEST_GBNF >> 10} KiB must be in Lark, not GBNF")
    return gbnf_to_lark(grammar)


def _tagged_grammar(text: str) -> str:
    described = json.loads(text)
    tags = []
    if max(len(described["structures"]), len(described["triggers"])) > _MOST_TAGS:
        raise ValueError(f"a structural tag has at most {_MOST_TAGS} structures and triggers")
    for each in described["structures"]:
        triggers = [trigger for trigger in described["triggers"] if each["begin"].startswith(trigger)]
        if not triggers:
            raise ValueError(f"no trigger starts {each['begin']!r}")
        body = each["schema"]
        if isinstance(body, str) and body.lstrip().startswith("{"):
            body = json.loads(body)
        if isinstance(body, dict):
            body = _with_options(body, {})
        tags.append(
            llguidance.StructTag(trigger=triggers[0], begin=each["begin"], grammar=body, end=each["end"])
        )
    grammar = llguidance.StructTag.to_grammar(tags, assume_special=False)
    if not grammar.startswith("{"):
        return f"{NO_FORCING}\n{grammar}"
    # Where a tag holds a grammar and no schema, llguidance lists that beside the main one.
    main, *others = json.loads(grammar)["grammars"]
    nested = {f"@{each['name']}": f"%lark {{\n{each['lark_grammar']}\n}}" for each in others}
    lark = re.sub(r"@tag_\d+_grm", lambda name: nested.get(name[0], name[0]), main["lark_grammar"])
    return f"{NO_FORCING}\n{lark}"
