"""Keeps the control tokens that a client types, such as `<|im_end|>`, from being read as tokens.

Before the template runs, a break is put into each such spelling. The spellings that are whole in the rendered
text are therefore the template's own. The breaks are removed before the text is tokenized.
"""

import re
import secrets
from collections.abc import Collection, Mapping
from itertools import groupby
from typing import Any

from npu_runtime.request_limits import too_long

# No client can type it, and no filter of a template (`trim`, `tojson`, `upper`) changes digits.
BREAK = str(10**23 + secrets.randbelow(9 * 10**23))
_WORD = re.compile(r"\w+")
_NOTHING = "(?!)"


class ControlTokens:
    """A set of spellings, each of two characters or more."""

    def __init__(self, spellings: Collection[str]) -> None:
        self._whole = re.compile(f"({_any_of(spellings) or _NOTHING})")
        # Only the first character is consumed, so that spellings which overlap are all found.
        starts = [f"{re.escape(first)}(?={_any_of(rests)})" for first, rests in _by_first(spellings).items()]
        self._start = re.compile("|".join(starts) or _NOTHING)
        cuts = [(spelling[:cut], spelling[cut:]) for spelling in spellings for cut in range(1, len(spelling))]
        # Plain words are left alone, since templates compare them with words of their own, such as "object".
        self._heads = {head for head, _ in cuts if not _WORD.fullmatch(head)}
        self._tails = {tail for _, tail in cuts if not _WORD.fullmatch(tail)}
        signs = "".join({each for spelling in spellings for each in spelling if not _WORD.match(each)})
        self._sign = re.compile(f"[{re.escape(signs)}]" if signs else _NOTHING)
        self._joined = "\0".join(spellings)
        self._longest = max(map(len, spellings), default=0)

    def found_in(self, text: str) -> set[str]:
        return set(self._whole.findall(text))

    def split(self, rendered: str) -> list[str]:
        """Returns plain texts, without breaks, at even positions, and control tokens at odd ones."""
        return [without_breaks(piece) for piece in self._whole.split(rendered)]

    def break_spellings(self, text: str, most: int) -> tuple[str, int]:
        """Also returns their number. It stops after `most` of them."""
        return self._start.subn(rf"\g<0>{BREAK}", text, count=most)

    def break_edges(self, text: str) -> str:
        """Keeps the text from forming a token together with what the template writes next to it."""
        # A template may trim the text, so its edges are those inside the whitespace.
        core = text.strip()
        if not self._sign.search(core[: self._longest] + core[-self._longest :]):
            return text
        sizes = range(1, min(len(core), self._longest) + 1)
        is_middle = len(core) < self._longest and core in self._joined
        before = BREAK if is_middle or any(core[:size] in self._tails for size in sizes) else ""
        after = BREAK if any(core[-size:] in self._heads for size in sizes) else ""
        return text.replace(core, before + core + after, 1) if before or after else text


class Escaper:
    """Escapes the texts of one request."""

    def __init__(self, tokens: ControlTokens, turn_tokens: ControlTokens, max_model_len: int) -> None:
        """`turn_tokens` are `tokens` without the tags in which a model writes its reasoning and calls."""
        self._tokens = tokens
        self._turn_tokens = turn_tokens
        self._max_model_len = max_model_len
        self._num_breaks = 0

    def text(self, text: str) -> str:
        return self._escape(text, self._tokens)

    def text_with_tags(self, text: str) -> str:
        """For an earlier answer or a system message, which may hold reasoning and calls in their tags."""
        return self._escape(text, self._turn_tokens)

    def value(self, value: Any) -> Any:
        """Returns a copy of a JSON value, with its keys and strings escaped."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, Mapping):
            return {self.value(key): self.value(member) for key, member in value.items()}
        if isinstance(value, list | tuple):
            return [self.value(member) for member in value]
        return value

    def _escape(self, text: str, tokens: ControlTokens) -> str:
        text, count = tokens.break_spellings(text, self._max_model_len)
        self._num_breaks += count
        # Each spelling takes several tokens. Refusing now keeps the breaks from multiplying a huge text.
        if self._num_breaks >= self._max_model_len:
            raise too_long(f"over {self._max_model_len} tokens", self._max_model_len)
        return tokens.break_edges(text)


def without_breaks(text: str) -> str:
    return text.replace(BREAK, "")


def _by_first(texts: Collection[str]) -> dict[str, list[str]]:
    """The rests of the texts, by their first character."""
    groups = groupby(sorted(filter(None, texts)), key=lambda text: text[0])
    return {first: [text[1:] for text in group] for first, group in groups}


def _any_of(texts: Collection[str]) -> str:
    """A pattern that prefers the longest text. It is a tree, since a tokenizer may have a thousand."""
    branches = [re.escape(first) + _any_of(rests) for first, rests in _by_first(texts).items()]
    if branches and "" in texts:
        branches.append("")
    return f"(?:{'|'.join(branches)})" if len(branches) > 1 else "".join(branches)
