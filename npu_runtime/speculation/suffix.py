"""Suffix decoding (arXiv 2411.04975): drafts what most often followed the longest match of the latest tokens.

It looks in the request and in earlier outputs. Those are indexed by token pairs, and a pair keeps only its
latest places, so a suggestion takes a bounded time however much is stored.
"""

from collections import Counter, deque
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from npu_runtime.config import SpeculativeConfig
from npu_runtime.speculation.ngram import LONGEST_KIND, RequestTexts, as_text, continuation, longest_repeat
from npu_runtime.speculation.proposer import HostProposer, Suggestion

MOST_STORED_TOKENS = 250_000
_KEY_LENGTH = 2
_PLACES_PER_KEY = 8
_OWN_PLACES = 3


class _Match(NamedTuple):
    length: int
    following: str


class _Outputs:
    """Earlier outputs. The oldest go first."""

    def __init__(self, most_outputs: int) -> None:
        self.num_tokens = 0
        self._most_outputs = most_outputs
        self._texts: deque[str] = deque()
        self.places: dict[str, list[tuple[str, int]]] = {}

    def add(self, text: str) -> None:
        self._texts.append(text)
        self.num_tokens += len(text)
        for key, end in _keys(text):
            places = self.places.setdefault(key, [])
            places.append((text, end))
            del places[:-_PLACES_PER_KEY]
        while len(self._texts) > self._most_outputs or self.num_tokens > MOST_STORED_TOKENS:
            self._drop(self._texts.popleft())

    def matches(self, text: str, longest: int, count: int) -> Iterator[_Match]:
        for output, end in self.places.get(text[-_KEY_LENGTH:], ()):
            length, most = _KEY_LENGTH, min(longest, end, len(text))
            while length < most and output[end - length - 1] == text[-length - 1]:
                length += 1
            yield _Match(length, output[end : end + count])

    def _drop(self, text: str) -> None:
        self.num_tokens -= len(text)
        for key, _ in _keys(text):
            places = self.places.get(key)
            if places and places[0][0] is text:
                del places[0]
                if not places:
                    del self.places[key]


def _keys(text: str) -> Iterator[tuple[str, int]]:
    """Each pair that something follows, and where it ends."""
    return ((text[end - _KEY_LENGTH : end], end) for end in range(_KEY_LENGTH, len(text)))


class SuffixProposer(HostProposer):
    def __init__(self, settings: SpeculativeConfig) -> None:
        self._settings = settings
        self._texts = RequestTexts()
        self.outputs = _Outputs(settings.suffix_decoding_max_cached_requests)

    def suggest(self, request: Hashable, token_ids: list[int], depth: int) -> Suggestion:
        settings, text = self._settings, self._texts.update(request, token_ids)
        longest = settings.suffix_decoding_max_tree_depth
        matches = [*_own_matches(text, longest, depth), *self.outputs.matches(text, longest, depth)]
        length = max((match.length for match in matches), default=0)
        voters = [match.following for match in matches if match.length == length]
        kinds, drafts, confidence = [], [], 1.0
        for position in range(min(depth, int(length * settings.suffix_decoding_max_spec_factor))):
            voters = [following for following in voters if len(following) > position]
            if not voters:
                break
            token, votes = Counter(following[position] for following in voters).most_common(1)[0]
            confidence *= votes / len(voters)
            if confidence < settings.suffix_decoding_min_token_prob:
                break
            # A disputed token is a kind of its own.
            kinds.append(min(length + position, LONGEST_KIND) if votes == len(voters) else 0)
            drafts.append(ord(token))
            voters = [following for following in voters if following[position] == token]
        return Suggestion(kinds, drafts)

    def finish(self, request: Hashable, output_ids: list[int]) -> None:
        self._texts.forget(request)
        self.outputs.add(as_text(output_ids[-MOST_STORED_TOKENS:]))


def _own_matches(text: str, longest: int, count: int) -> Iterator[_Match]:
    """Latest first, which wins a tied vote."""
    length, end = longest_repeat(text, _KEY_LENGTH, longest)
    for _ in range(_OWN_PLACES if length else 0):
        yield _Match(length, continuation(text, end, count))
        end = text.rfind(text[-length:], 0, end - 1) + length
        if end < length:
            return
