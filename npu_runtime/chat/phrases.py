"""The notation in which `formats.py` describes the fixed text of a call.

A phrase is the text that a model writes, with two additions. A word in capitals, such as NAME, is a slot.
"(a or b)" is a choice, whose first option is the one that we write, and an option may be empty.

Whitespace between the words of a phrase is layout: a model may write more of it, or none.
"""

import re
from collections.abc import Mapping

# Bounded, since a model that is refused its likeliest token may fill its whole answer with whitespace.
SPACE = r"[ \t\r\n]{0,40}"
_CHOICE = re.compile(r"\(([^()]*)\)")
_SLOT = re.compile(r"(?<![A-Z_])(NAME|ID|INDEX|KEY|IS_TEXT)(?![A-Z_])")
# A tag, a marker in square brackets, a JSON string, a run of other characters, or one sign.
_WORD = re.compile(r'<[^<>]*>|\[[A-Z_]+\]|"[^"]*"|[^\s<"{}\[\],]+|\S')
_SLOT_PATTERNS = {"ID": "[A-Za-z0-9]{9}", "INDEX": "[0-9]{1,6}", "IS_TEXT": "(?:true|false)"}


def write_phrase(phrase: str, slots: Mapping[str, str] | None = None) -> str:
    usual = _CHOICE.sub(lambda choice: choice[1].split(" or ")[0], phrase)
    return _SLOT.sub(lambda slot: (slots or {})[slot[1]], usual)


def parts_of(phrase: str, slots: Mapping[str, str] | None = None) -> list[str]:
    """A regular expression for each word or choice of the phrase, with the whitespace before it.

    Python and llguidance read them alike. `slots` gives expressions for the slots.
    """
    parts = []
    for place, text in enumerate(_CHOICE.split(phrase)):
        if place % 2:
            parts.append(f"(?:{'|'.join(pattern_of(option, slots) for option in text.split(' or '))})")
        else:
            parts += [SPACE + _word_pattern(word, slots or {}) for word in _WORD.findall(text)]
    return parts


def pattern_of(phrase: str, slots: Mapping[str, str] | None = None) -> str:
    return "".join(parts_of(phrase, slots))


def patterns_around(phrase: str, slot: str, slots: Mapping[str, str] | None = None) -> tuple[str, str]:
    """The regular expressions for what stands before a slot, and for what stands after it."""
    before, after = pattern_of(phrase, {**(slots or {}), slot: "\0"}).split("\0")
    return before, after


def openings_of(phrase: str) -> tuple[str, ...]:
    """The texts, up to a word's end or a slot, with one of which the phrase begins."""
    phrase = phrase.strip()
    choice = _CHOICE.match(phrase)
    options = choice[1].split(" or ") if choice else [phrase]
    words = (_WORD.match(option.strip()) for option in options)
    return tuple(filter(None, (_SLOT.split(word[0])[0] for word in words if word)))


def slot_pattern(slot: str) -> str:
    return _SLOT_PATTERNS[slot]


def escape(text: str) -> str:
    """A regular expression for the text. `re.escape` would escape signs that Rust's syntax does not let."""
    return re.sub(r"[\\.+*?()|\[\]{}^$/\x00-\x1f]", lambda sign: f"\\x{ord(sign[0]):02x}", text)


def _word_pattern(word: str, slots: Mapping[str, str]) -> str:
    pieces = _SLOT.split(word)
    patterns = _SLOT_PATTERNS | dict(slots)
    return "".join(patterns[piece] if place % 2 else escape(piece) for place, piece in enumerate(pieces))
