"""Prompt lookup: drafts what followed the previous occurrence of the request's latest tokens."""

from collections.abc import Hashable, Sequence

from npu_runtime.config import SpeculativeConfig
from npu_runtime.speculation.proposer import LONGEST_MATCH, HostProposer, Suggestion

# Only this many of a request's latest tokens are searched.
_WINDOW = 32768


def as_text(token_ids: Sequence[int]) -> str:
    """One character for each token, so that Python's string search does the matching."""
    return "".join(map(chr, token_ids))


def match_length_at(first_length: int, position: int) -> int:
    """The length that a draft's match has once the drafts before it are accepted."""
    return min(first_length + position, LONGEST_MATCH)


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
        self,
        request: Hashable,
        token_ids: list[int],
        depth: int,
        salt: str | None = None,
        assumed: Sequence[int] = (),
    ) -> Suggestion:
        text = self._texts.update(request, token_ids) + as_text(assumed)
        length, end = longest_repeat(text, self._shortest, self._longest)
        if not length:
            return Suggestion()
        match_lengths = [match_length_at(length, position) for position in range(depth)]
        return Suggestion(match_lengths, list(map(ord, continuation(text, end, depth))))

    def finish(
        self, request: Hashable, output_ids: list[int], salt: str | None = None, was_cancelled: bool = False
    ) -> None:
        self._texts.forget(request)
