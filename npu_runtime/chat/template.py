"""Runs a chat template with the filters, functions and whitespace rules that transformers gives it.

`apply_chat_template` itself drops a `content` of None, which DeepSeek's templates need, and forbids the
changes to a list that Kimi's templates make.
"""

import json
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import partial
from typing import Any

from jinja2 import TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class TemplateFailedError(Exception):
    """The template does not compile, or failed on its input."""


class TemplateRefusedError(TemplateFailedError):
    """The template called `raise_exception`."""


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, Any]) -> None:
        """`special_tokens` has the variables such as `bos_token`."""
        self._special_tokens = special_tokens
        try:
            self._compiled = _Sandbox().from_string(source)
        except TemplateSyntaxError as cause:
            raise TemplateFailedError(f"line {cause.lineno}: {cause.message}") from None

    def render(self, variables: Mapping[str, Any], waived_refusal: str | None = None) -> str:
        """If the template refuses with the message `waived_refusal`, it carries on."""
        refuse = partial(_refuse, waived_refusal)
        try:
            return self._compiled.render(
                {**self._special_tokens, "documents": None, **variables, "raise_exception": refuse}
            )
        except TemplateRefusedError:
            raise
        except Exception as cause:  # a template is a program, and can fail in any way
            raise TemplateFailedError(str(cause)) from None


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and writes nothing itself."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
        filters: dict[str, Callable[..., Any]] = {"tojson": _to_json, "from_json": json.loads}
        self.filters.update(filters)
        self.globals["strftime_now"] = _format_now

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if type(obj) is list and attr in ("append", "pop"):
            return True
        # Through the class `dict`, a template would reach the methods that its instances are denied.
        return not isinstance(obj, type) and super().is_safe_attribute(obj, attr, value)


def _refuse(waived_refusal: str | None, message: Any) -> str:
    if str(message) != waived_refusal:
        raise TemplateRefusedError(str(message))
    return ""


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts the keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _format_now(layout: str) -> str:
    return datetime.now().strftime(layout)
