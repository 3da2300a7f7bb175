"""Drafts what followed the last time that the request's latest tokens occurred in it."""

from collections.abc import Hashable

from npu_runtime.config import SpeculativeConfig
from npu_runtime.speculation.proposer import HostProposer, Suggestion

# Bounds the search in a long request.
_WINDOW = 32768
# Longer matches count as one kind.
LONGEST_KIND = 16


def as_text(token_ids: list[int]) -> str:
    """A character for each token, so that Python's string search does the matching."""
    return "".join(map(chr, token_ids))


class RequestTexts:
    """The latest tokens of each running request."""

    def __init__(self) -> None:
        self._texts: dict[Hashable, tuple[str, int]] = {}

    def update(self, request: Hashable, token_ids: list[int]) -> str:
        text, known = self._texts.get(request, ("", 0))
        text = (text + as_text(token_ids[max(known, len(token_ids) - _WINDOW) :]))[-_WINDOW:]
        self._texts[request] = text, len(token_ids)
        return text

    def forget(self, request: Hashable) -> None:
        self._texts.pop(request, None)


def longest_repeat(text: str, shortest: int, longest: int) -> tuple[int, int]:
    """The length of the longest suffix that occurred before, and where it last ended. Zeros if none did."""
    found, end = (0, 0), len(text) - 1
    for length in range(shortest, longest + 1):
        # A longer suffix contains the shorter one, so it cannot end any later.
        start = text.rfind(text[-length:], 0, end)
        if start < 0:
            break
        end = start + length
        found = length, end
    return found


def continuation(text: str, end: int, count: int) -> str:
    """What follows `end`. Where that runs into the text's own end, the text is taken to repeat."""
    following = text[end : end + count]
    return (following * count)[:count]


class NgramProposer(HostProposer):
    def __init__(self, settings: SpeculativeConfig) -> None:
        self._lengths = settings.prompt_lookup_min, settings.prompt_lookup_max
        self._texts = RequestTexts()

    def suggest(self, request: Hashable, token_ids: list[int], depth: int) -> Suggestion:
        text = self._texts.update(request, token_ids)
        length, end = longest_repeat(text, *self._lengths)
        if not length:
            return Suggestion()
        kinds = [min(length + position, LONGEST_KIND) for position in range(depth)]
        return Suggestion(kinds, list(map(ord, continuation(text, end, depth))))

    def finish(self, request: Hashable, output_ids: list[int]) -> None:
        self._texts.forget(request)
