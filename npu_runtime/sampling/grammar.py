"""Compiles a request's structure with llguidance."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import llguidance
from llguidance.gbnf_to_lark import gbnf_to_lark

from npu_runtime.errors import InvalidRequestError
from npu_runtime.sampling.structure import Structure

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


def compile_structure(structure: Structure, vocabulary: llguidance.LLTokenizer) -> llguidance.LLMatcher:
    try:
        grammar = _grammar_of(structure, vocabulary)
    except Exception as cause:  # its converters fail in many ways
        raise InvalidRequestError(f"'structured_outputs' is not valid: {cause}") from None
    limits = llguidance.LLParserLimits(verbose_errors=False)
    with ThreadPoolExecutor(1) as compiler, _STACK_SIZE_LOCK:
        usual = threading.stack_size(max(_LEAST_STACK_BYTES, _STACK_BYTES_PER_CHARACTER * len(grammar)))
        try:
            compiled = compiler.submit(llguidance.LLMatcher, vocabulary, grammar, log_level=0, limits=limits)
        finally:
            threading.stack_size(usual)
    return compiled.result()


def _grammar_of(structure: Structure, vocabulary: llguidance.LLTokenizer) -> str:
    if structure.regex is not None:
        return llguidance.grammar_from("regex", structure.regex)
    if structure.choice is not None:
        options = (json.dumps(each, ensure_ascii=False) for each in structure.choice)
        return llguidance.grammar_from("lark", f"start: CHOICE\nCHOICE: {' | '.join(options)}")
    if structure.grammar is not None:
        return llguidance.grammar_from("lark", _as_lark(structure.grammar))
    if structure.structural_tag is not None:
        return _tagged_grammar(structure.structural_tag, vocabulary)
    schema = '{"type": "object"}' if structure.json_schema is None else structure.json_schema
    if structure.disable_any_whitespace:
        return llguidance.LLMatcher.grammar_from_json_schema(schema, {"whitespace_flexible": False})
    whitespace = structure.whitespace_pattern or _WHITESPACE
    return llguidance.LLMatcher.grammar_from_json_schema(schema, {"whitespace_pattern": whitespace})


def _as_lark(grammar: str) -> str:
    if _LARK_SYNTAX.search(grammar):
        return grammar
    if len(grammar) > _LONGEST_GBNF:
        raise ValueError(f"a grammar above {_LONGEST_GBNF >> 10} KiB must be in Lark, not GBNF")
    return gbnf_to_lark(grammar)


def _tagged_grammar(text: str, vocabulary: llguidance.LLTokenizer) -> str:
    described, tags = json.loads(text), []
    if max(len(described["structures"]), len(described["triggers"])) > _MOST_TAGS:
        raise ValueError(f"a structural tag has at most {_MOST_TAGS} structures and triggers")
    for each in described["structures"]:
        triggers = [trigger for trigger in described["triggers"] if each["begin"].startswith(trigger)]
        if not triggers:
            raise ValueError(f"no trigger starts {each['begin']!r}")
        tags.append(
            llguidance.StructTag(
                trigger=triggers[0], begin=each["begin"], grammar=each["schema"], end=each["end"]
            )
        )
    spellings = (vocabulary.tokenize_str(tag.trigger, parse_special=True) for tag in tags)
    special = any(vocabulary.is_special_token(tokens[0]) for tokens in spellings)
    return llguidance.StructTag.to_grammar(tags, assume_special=special)
