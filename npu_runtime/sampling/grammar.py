"""Compiles a request's structure with llguidance."""

import json

import llguidance

from npu_runtime.errors import InvalidRequestError
from npu_runtime.sampling.structure import Structure

# Bounded, since a model that is refused its likeliest token may fill its whole answer with whitespace.
_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,40}"


def compile_structure(structure: Structure, vocabulary: llguidance.LLTokenizer) -> llguidance.LLMatcher:
    try:
        grammar = _grammar_of(structure)
    except (ValueError, TypeError, KeyError, AssertionError, RecursionError) as cause:
        raise InvalidRequestError(f"'structured_outputs' is not valid: {cause!r}") from None
    limits = llguidance.LLParserLimits(verbose_errors=False)
    return llguidance.LLMatcher(vocabulary, grammar, log_level=0, limits=limits)


def _grammar_of(structure: Structure) -> str:
    if structure.regex is not None:
        return llguidance.grammar_from("regex", structure.regex)
    if structure.choice is not None:
        options = (json.dumps(each, ensure_ascii=False) for each in structure.choice)
        return llguidance.grammar_from("lark", f"start: CHOICE\nCHOICE: {' | '.join(options)}")
    if structure.grammar is not None:
        return llguidance.grammar_from("grammar", structure.grammar)
    if structure.structural_tag is not None:
        return _tagged_grammar(structure.structural_tag)
    schema = '{"type": "object"}' if structure.json_schema is None else structure.json_schema
    if structure.disable_any_whitespace:
        return llguidance.LLMatcher.grammar_from_json_schema(schema, {"whitespace_flexible": False})
    whitespace = structure.whitespace_pattern or _WHITESPACE
    return llguidance.LLMatcher.grammar_from_json_schema(schema, {"whitespace_pattern": whitespace})


def _tagged_grammar(text: str) -> str:
    described, tags = json.loads(text), []
    for each in described["structures"]:
        triggers = [trigger for trigger in described["triggers"] if each["begin"].startswith(trigger)]
        if not triggers:
            raise ValueError(f"no trigger starts {each['begin']!r}")
        tags.append(
            llguidance.StructTag(
                trigger=triggers[0], begin=each["begin"], grammar=each["schema"], end=each["end"]
            )
        )
    return llguidance.StructTag.to_grammar(tags)
