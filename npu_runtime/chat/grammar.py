"""The grammar of a whole answer: its reasoning, its content and its calls.

It must see a call wherever the reader does, so its free text follows the steps of `engine/sections.py`.
llguidance's lexer is greedy and never goes back. So all that lies between two calls' arguments is one lexeme,
which ends where the function's name begins, or at the brace of a call in JSON.
"""

import json
import logging
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from npu_runtime.chat.argument_grammar import (
    AFTER_BLOCK,
    AFTER_CALL,
    JSON_OPTIONS,
    MOST_ALTERNATIVES,
    ArgumentGrammar,
    Rules,
)
from npu_runtime.chat.formats import (
    AFTER_EARLY_ARGUMENTS,
    BEFORE_EARLY_ARGUMENTS,
    WITHOUT_ARGUMENTS,
    CallFormat,
    ReasoningFormat,
)
from npu_runtime.chat.phrases import SPACE, parts_of, pattern_of, patterns_around
from npu_runtime.chat.text_patterns import ANY_TEXT, any_of, literal, text_without_any
from npu_runtime.chat.tools import Tools
from npu_runtime.chat.variants import SchemaTooLargeError, ToolSchema
from npu_runtime.errors import InvalidRequestError
from npu_runtime.request_limits import DEFAULT_LIMITS
from npu_runtime.sampling.grammar import grammar_of, grammar_problem, schema_of
from npu_runtime.sampling.markers import IN_REASONING, Markers
from npu_runtime.sampling.schemas import enforceable
from npu_runtime.sampling.structure import GRAMMAR_BYTES_PER_SCHEMA_BYTE, Structure
from npu_runtime.validation import check_utf8

logger = logging.getLogger(__name__)

_LARGEST_GRAMMAR = DEFAULT_LIMITS.max_schema_bytes * GRAMMAR_BYTES_PER_SCHEMA_BYTE
_NOT_A_CALL = r"[^ \t\r\n;,<\[\{]"


@dataclass(frozen=True)
class AnswerShape:
    """All that a grammar depends on, apart from the tools' schemas."""

    markers: Markers
    reasoning: ReasoningFormat
    calls: CallFormat
    content: Structure | None
    forced: bool = False
    parallel: bool = True

    @property
    def has_bare_calls(self) -> bool:
        """Whether the first call may lack its marker."""
        return "{" in self.markers.opening_call_starts


def write_grammar(shape: AnswerShape, tools: Tools | None) -> tuple[str, dict[str, Any]]:
    """Also returns the schemas that the grammar enforces, which may say less than those of the tools."""
    try:
        schemas = {name: enforceable(schema) for name, schema in tools.schemas.items()} if tools else {}
        return _write_grammar(shape, check_utf8(json.dumps(schemas, ensure_ascii=False), "a tool's schema"))
    except (SchemaTooLargeError, RecursionError):
        raise InvalidRequestError("a tool's schema is too large, or is nested too deeply") from None


# An agent sends the same tools in every turn.
@lru_cache(maxsize=16)
def _write_grammar(shape: AnswerShape, schemas_json: str) -> tuple[str, dict[str, Any]]:
    schemas = {name: _usable(shape, name, schema) for name, schema in json.loads(schemas_json).items()}
    grammar = _AnswerGrammar(shape, schemas).write()
    if schemas and (len(json.dumps(grammar)) > _LARGEST_GRAMMAR - 100 or grammar_problem(grammar)):
        schemas = {name: _outline(schema) for name, schema in schemas.items()}
        logger.warning(
            "Tools are too large for a grammar, so only their arguments' names and types are enforced"
        )
        grammar = _AnswerGrammar(shape, schemas).write()
    return grammar, schemas


def _usable(shape: AnswerShape, name: str, schema: Any) -> Any:
    try:
        _arguments(Rules(), shape.calls, ToolSchema(name, schema, strict=shape.forced))
    except (SchemaTooLargeError, RecursionError):
        return _outline(schema)
    return schema


def _outline(schema: Any) -> dict[str, Any]:
    """Keeps only the names of the arguments, which are required, and their plain types."""
    if not isinstance(schema, dict) or not isinstance(schema.get("properties"), dict):
        return {}
    properties = {
        name: {"type": each["type"]} if isinstance(each, dict) and "type" in each else {}
        for name, each in schema["properties"].items()
    }
    is_closed = schema.get("additionalProperties") is False
    return {
        "properties": properties,
        "required": schema.get("required"),
        "additionalProperties": not is_closed,
    }


def _arguments(rules: Rules, calls: CallFormat, schema: ToolSchema) -> str:
    """Between tags, the rule includes all that follows the call. In JSON it does not."""
    arguments = ArgumentGrammar(rules, schema)
    return arguments.between_tags(calls.tags) if calls.tags else f"WHITESPACE? {arguments.as_json()}"


def _layout(choices: tuple[tuple[str, ...], ...]) -> str:
    return " ".join(
        f"(/{SPACE}/ {any_of(list(filter(None, markers)))}){'?' if '' in markers else ''}"
        for markers in choices
    )


class _AnswerGrammar:
    def __init__(self, shape: AnswerShape, schemas: dict[str, Any]) -> None:
        self._shape = shape
        self._markers = shape.markers
        self._rules = Rules()
        self._tools = {name: ToolSchema(name, schema) for name, schema in schemas.items()}
        calls = shape.calls
        self._arguments = {name: _arguments(self._rules, calls, tool) for name, tool in self._tools.items()}
        before_name, self._after_name = patterns_around(calls.head, "NAME")
        self._bare_opener = pattern_of(calls.begin) + before_name
        # The part of a head that belongs to the lexeme before the call.
        self._head_start = pattern_of("{") if calls.is_json else before_name
        self._head_rest = before_name.removeprefix(self._head_start)
        openers = [pattern_of(calls.marker) + pattern_of(calls.begin) + self._head_start]
        if calls.head_is_marked:
            openers.append(self._head_start)
        # All that stands before a block's first call.
        self._opener = self._rules.terminal(f"/{'|'.join(openers)}/")

    def write(self) -> str:
        is_free = self._shape.content is None and not self._shape.forced
        if self._arguments:
            self._write_what_follows_calls(with_prose=is_free)
        return self._rules.grammar(self._free_answer() if is_free else self._bound_answer())

    def _free_answer(self) -> str:
        """Any text, in which calls may begin."""
        terminal = self._rules.terminal
        opening, prose_and_opener, prose = self._prose(self._shape.has_bare_calls)
        before_calls = [prose_and_opener]
        without_calls = [prose]
        bare_calls = []
        if self._shape.has_bare_calls:
            # Only the name tells a call without a marker from content that begins as one does.
            lead = terminal(f"{opening} /{self._bare_opener}/")
            after_name = terminal(f"/{self._after_name}/")
            for name, arguments in self._arguments.items():
                bare_calls.append(
                    f"{lead} {terminal(f'{literal(name)} {after_name}')} {arguments} {AFTER_CALL}"
                )
            named = f"{any_of(list(self._arguments))} {after_name} {ANY_TEXT}"
            content = terminal(f"{self._text_without(self._markers.call_starts)} & ~({named})")
            before_calls.append(f"{lead} {terminal(f'{content} {self._opener}')}")
            without_calls.append(f"{lead} {content}")
        answer = " | ".join([*without_calls, f"({' | '.join(before_calls)}) {self._call}", *bare_calls])
        if self._markers.place in IN_REASONING:
            return f"{self._unclosed_thought()} | {self._thought()} ({answer})"
        return answer

    def _bound_answer(self) -> str:
        """Reasoning, and then either calls or content of the given structure."""
        shape = self._shape
        terminal = self._rules.terminal
        options = []
        if self._arguments:
            opener = terminal(f"{_layout(shape.reasoning.before_call)} {self._opener}")
            options.append(f"{opener} {self._call}")
            if shape.has_bare_calls:
                options += (f"{each} {AFTER_CALL}" for each in self._bare_calls_beside_content())
        if shape.content and not shape.forced:
            before = _layout(shape.reasoning.before_content)
            options.append(f"{terminal(before) if before else ''} {self._content(shape.content)}")
        # After a lexeme that might go on, llguidance misses a structural tag's trigger of one character.
        after_thought = "" if shape.content and shape.content.structural_tag else f"/{SPACE}/"
        if not self._markers.reasoning_starts:
            return f"{'WHITESPACE?' if self._markers.place == 'opening' else ''} ({' | '.join(options)})"
        is_open = self._markers.place in IN_REASONING
        start = "" if is_open else f"/{SPACE}/ {any_of(self._markers.reasoning_starts)}"
        lead = terminal(f"{start} {self._thought()} {after_thought}")
        answer = f"{lead}{'' if is_open else '?'} ({' | '.join(options)})"
        if not (self._arguments and shape.calls.end):
            return answer
        # Reasoning that ends in a call need not be closed. It is the reader that checks such a call.
        ends_in_call = f"{ANY_TEXT} {self._opener} {ANY_TEXT} /{pattern_of(shape.calls.end)}{SPACE}/"
        return f"{answer} | {terminal(f'{start} ({self._unclosed_thought()} & ({ends_in_call}))')}"

    def _content(self, structure: Structure) -> str:
        if self._shape.has_bare_calls and (structure.json_schema or structure.json_object):
            schema = schema_of(structure) | {"x-guidance": JSON_OPTIONS}
            return self._rules.rule(f"%json {json.dumps(schema)}")
        # Every token is text here, also one that a grammar names.
        lark = grammar_of(structure, lambda token: token if token.startswith("<[") else literal(token))
        return self._rules.rule(f"%lark {{\n{lark}\n}}")

    def _bare_calls_beside_content(self) -> list[str]:
        """Their lexemes are those of JSON content, so that both readings stay open until the name."""
        key = '("\\"parameters\\"" | "\\"arguments\\"")'
        return [
            f'"{{" "\\"name\\"" COLON {literal(f"{chr(34)}{name}{chr(34)}")} COMMA {key} COLON {arguments}'
            for name, arguments in self._arguments.items()
        ]

    @cached_property
    def _call(self) -> str:
        """A call from the end of `_head_start` on, and all that follows it."""
        rules = self._rules
        calls = self._shape.calls
        after_name = rules.terminal(f"/{self._after_name}/") if self._after_name else ""
        named = " | ".join(f"{literal(name)} {after_name} {each}" for name, each in self._arguments.items())
        if calls.tags:
            return rules.rule(named)
        return rules.rule(f"({self._json_call(named) if calls.is_json else named}) {AFTER_CALL}")

    def _json_call(self, named: str) -> str:
        """`named` has each name with its arguments. A call may also lack them, or have them first."""
        terminal = self._rules.terminal
        if without_arguments := [name for name, tool in self._tools.items() if tool.may_be_empty()]:
            closing = terminal(f"/{patterns_around(WITHOUT_ARGUMENTS, 'NAME')[1]}/")
            named += f" | {terminal(any_of(without_arguments))} {closing}"
        name_first = f"{terminal(f'/{self._head_rest}/')} ({named})"
        # Arguments that precede their name follow the rules of all tools at once, and each object's
        # rule for unlisted keys costs the lexer as much as many properties.
        objects = [each for tool in self._tools.values() for each in tool.objects()]
        if sum(len(each.get("properties", ())) + 10 for each in objects) > MOST_ALTERNATIVES:
            return name_first
        before_name, after_name = patterns_around(AFTER_EARLY_ARGUMENTS, "NAME")
        late_key = terminal(f"/{before_name}/")
        quote = terminal(f"/{after_name}/")
        early = " | ".join(f"{each} {late_key} {literal(name)}" for name, each in self._arguments.items())
        early_key = terminal(f"/{pattern_of(BEFORE_EARLY_ARGUMENTS)}/")
        return f"{name_first} | {early_key} ({early}) {quote}"

    def _write_what_follows_calls(self, with_prose: bool) -> None:
        """Writes the rules AFTER_CALL and AFTER_BLOCK. A model may leave out closing markers."""
        calls = self._shape.calls
        tail = "".join(f"(?:{part})?" for part in parts_of(calls.tail))
        end = pattern_of(calls.end)
        closers = f"/{tail}(?:{end})?/"
        # Between tags, only a closing marker shows that no argument is to follow.
        last_closers = f"({closers} & /(?s:.+)/)" if calls.tags else closers
        if not self._shape.parallel:
            self._rules.lines += [f"{AFTER_CALL}: {self._rules.terminal(last_closers)}", f'{AFTER_BLOCK}: ""']
            return
        # Whitespace may lead to another call, and must not force one.
        endings = [f"{last_closers} /{SPACE}/"]
        joints = [f"{closers} {self._opener}"]
        if separator := pattern_of(calls.separator):
            joints.append(f"/{tail}{separator}{self._head_start}/")
        joint_after_block = self._opener
        ending_after_block = f"/{SPACE}/"
        if with_prose and calls.marker:
            _, joint_after_block, ending_after_block = self._prose(has_bare_calls=False)
            # If no marker ends the block, its first sign must show that the text is not another call.
            closed = f"/{tail}{end}/" if end else f"/{pattern_of(calls.tail)}/" if calls.tail else ""
            condition = "" if end else f" & /{SPACE}{_NOT_A_CALL}(?s:.*)/"
            joints.append(f"{closed} ({joint_after_block}{condition})")
            endings.append(f"{closed} ({ending_after_block}{condition})")
        self._write_sequel(AFTER_CALL, " | ".join(joints), " | ".join(endings))
        self._write_sequel(AFTER_BLOCK, joint_after_block, ending_after_block)

    def _write_sequel(self, name: str, joint: str, ending: str) -> None:
        """The rule for text that leads to another call, or else ends the answer."""
        terminal = self._rules.terminal
        body = f"{terminal(joint)} {self._call} | {terminal(ending)}"
        self._rules.lines.append(f"{name}: {body}")

    def _prose(self, has_bare_calls: bool) -> tuple[str, str, str]:
        """Terminals for text up to an opening, for text up to a call's name, and for text without a call."""
        markers = self._markers
        terminal = self._rules.terminal
        starts = any_of(markers.reasoning_starts)
        skipped = rf"/[ \t\r\n]/ | {any_of(markers.layout)}"
        opening = terminal(f"({skipped} | {starts} {self._thought()})*")
        not_content = [skipped, starts]
        if has_bare_calls:
            not_content.append(f"/{self._bare_opener}/")
        elif not markers.call_starts:
            not_content.append(any_of(markers.opening_call_starts))
        without_markers = self._text_without(markers.call_starts + markers.content_ends)
        content = terminal(f"{without_markers} & ~(({' | '.join(not_content)}) {ANY_TEXT})")
        if markers.content_ends:
            opening = terminal(f"({opening} {content} {any_of(markers.content_ends)})* {opening}")
        prose_and_opener = terminal(f"{opening} {content if markers.call_starts else ''} {self._opener}")
        prose = terminal(f"{opening} ({content} | {starts} {self._unclosed_thought()})")
        return opening, prose_and_opener, prose

    def _thought(self) -> str:
        return self._rules.terminal(f"{self._unclosed_thought()} {any_of(self._markers.reasoning_ends)}")

    def _unclosed_thought(self) -> str:
        return self._text_without(self._markers.reasoning_ends)

    def _text_without(self, markers: tuple[str, ...]) -> str:
        return self._rules.terminal(text_without_any(markers))
