"""Prompt lookup: drafts what followed the previous occurrence of the request's latest tokens."""

from collections.abc import Hashable

from npu_runtime.config import SpeculativeConfig
from npu_runtime.speculation.proposer import HostProposer, Suggestion

# Only this many of a request's latest tokens are searched.
_WINDOW = 32768
# All matches of at least this length share one category.
_LAST_CATEGORY = 16


def as_text(token_ids: list[int]) -> str:
    """One character for each token, so that Python's string search does the matching."""
    return "".join(map(chr, token_ids))


def category_of(match_length: int, position: int) -> int:
    """A draft's category is the length that its match has once the drafts before it are accepted."""
    return min(match_length + position, _LAST_CATEGORY)


class RequestTexts:
    """The latest tokens of each running request, as text. Only new tokens are converted in each step."""

    def __init__(self) -> None:
        # The text, and how many tokens the request had when it was made.
        self._texts: dict[Hashable, tuple[str, int]] = {}

    def update(self, request: Hashable, token_ids: list[int]) -> str:
        text, num_known = self._texts.get(request, ("", 0))
        new_ids = token_ids[max(num_known, len(token_ids) - _WINDOW) :]
        text = (text + as_text(new_ids))[-_WINDOW:]
        self._texts[request] = text, len(token_ids)
        return text

    def forget(self, request: Hashable) -> None:
        self._texts.pop(request, None)


def longest_repeat(text: str, shortest: int, longest: int) -> tuple[int, int]:
    """The length of the longest suffix that occurred before, and where it last ended. Zeros if none did."""
    found = (0, 0)
    end = len(text) - 1
    for length in range(shortest, longest + 1):
        # A longer suffix contains the shorter one, so it cannot end any later.
        start = text.rfind(text[-length:], 0, end)
        if start < 0:
            break
        end = start + length
        found = length, end
    return found


def continuation(text: str, end: int, count: int) -> str:
    """The `count` tokens from `end` on. If the text has fewer, it is assumed to repeat them."""
    following = text[end : end + count]
    return (following * count)[:count]


class NgramProposer(HostProposer):
    def __init__(self, settings: SpeculativeConfig) -> None:
        self._shortest = settings.prompt_lookup_min
        self._longest = settings.prompt_lookup_max
        self._texts = RequestTexts()

    def suggest(
        self, request: Hashable, token_ids: list[int], depth: int, salt: str | None = None
    ) -> Suggestion:
        text = self._texts.update(request, token_ids)
        length, end = longest_repeat(text, self._shortest, self._longest)
        if not length:
            return Suggestion()
        categories = [category_of(length, position) for position in range(depth)]
        return Suggestion(categories, list(map(ord, continuation(text, end, depth))))

    def finish(
        self, request: Hashable, output_ids: list[int], salt: str | None = None, was_cancelled: bool = False
    ) -> None:
        self._texts.forget(request)
