"""What a schema says of a string, as a Lark terminal for the string's own characters, without quotes."""

import json

import llguidance

from npu_runtime.chat.phrases import escape
from npu_runtime.chat.variants import Variant
from npu_runtime.sampling.schemas import pattern_parts

ANY_TEXT = "/(?s:.*)/"
_DATE = (
    r"[0-9]{4}-(?:(?:0[13578]|1[02])-(?:0[1-9]|[12][0-9]|3[01])"
    r"|(?:0[469]|11)-(?:0[1-9]|[12][0-9]|30)|02-(?:0[1-9]|[12][0-9]))"
)
_CLOCK = r"(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?(?:[zZ]|[+-]{_CLOCK})"
_BYTE = r"(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_LABEL = r"[A-Za-z0-9](?:[A-Za-z0-9-]*[A-Za-z0-9])?"
_MAILBOX_WORD = r"[A-Za-z0-9!#$%'*+=?^_`{|}~-]+"
# llguidance knows these formats too, but only inside JSON's quotes.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "uuid": r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_BYTE}(?:\.{_BYTE}){{3}}",
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "email": rf"{_MAILBOX_WORD}(?:\.{_MAILBOX_WORD})*@{_LABEL}(?:\.{_LABEL})*",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:(?:[A-Za-z0-9._~!$&'()*+,;=:@\x2f?#\[\]-]|%[0-9a-fA-F]{2})*",
}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def any_of(texts: list[str] | tuple[str, ...]) -> str:
    return f"({' | '.join(map(literal, texts))})"


def text_without_any(markers: tuple[str, ...]) -> str:
    return f"{ANY_TEXT} & ~({ANY_TEXT} {any_of(markers)} {ANY_TEXT})"


def text_without(tag: str) -> str:
    """Any text that lacks the tag, whose first character comes only once in it.

    A negation would be shorter. But beside a bound on the length, llguidance gives up on proving it empty.
    """
    first = escape(tag[0])
    unfinished = f"(?:[^{first}{escape(tag[-1])}][^{first}]*)?"
    for character in map(escape, reversed(tag[1:-1])):
        unfinished = f"(?:[^{first}{character}][^{first}]*|{character}{unfinished})?"
    return f"/[^{first}]*(?:{first}{unfinished})*/"


def text_conditions(variant: Variant) -> list[str]:
    """A terminal for each keyword that bears on a string. The string must match all of them."""
    if "enum" in variant:
        return [any_of([value for value in variant["enum"] if isinstance(value, str)])]
    conditions = []
    if "pattern" in variant:
        conditions.append(search_terminal(variant["pattern"]))
    if variant.get("format") in _FORMATS:
        conditions.append(f"/{_FORMATS[variant['format']]}/")
    if variant.get("minLength") or "maxLength" in variant:
        most = int(variant["maxLength"]) if "maxLength" in variant else ""
        conditions.append(f"/(?s:.{{{int(variant.get('minLength', 0))},{most}}})/")
    return conditions


def search_terminal(pattern: str) -> str:
    """A schema's pattern may match anywhere in a text, unless it has anchors."""
    parts = pattern_parts(pattern)
    before = "" if "^" in parts else ANY_TEXT
    after = "" if "$" in parts else ANY_TEXT
    body = "".join(part for part in parts if part not in ("^", "$"))
    return f"({before} /(?:{llguidance.regex_to_lark(body, 'dw')})/ {after})"
