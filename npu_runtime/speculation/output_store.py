"""The earlier outputs that suffix decoding searches. Each is a string with one character for each token.

They are indexed by token pairs, and a pair keeps only its latest occurrences. So a search takes a bounded
time, however much is stored.
"""

import hashlib
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

# The number of tokens in a key of the index.
SHORTEST_MATCH = 2
_OCCURRENCES_PER_KEY = 8

# Maps a key to its occurrences, oldest first. Each is an output, and the position where the key ends in it.
_Index = dict[str, list[tuple[str, int]]]


class Match(NamedTuple):
    length: int
    # The tokens that followed the matched ones.
    following: str


class OutputStore:
    """Each salt has an index of its own, but all salts share one queue of eviction."""

    def __init__(self) -> None:
        self.num_tokens = 0
        # The digest of its salt and the text of each output, oldest first.
        self._outputs: deque[tuple[bytes, str]] = deque()
        self._indexes: dict[bytes, _Index] = {}

    def __len__(self) -> int:
        return len(self._outputs)

    def add(self, salt: str | None, output: str) -> None:
        """Ignores an output that is too short to give a draft, since it would only evict a useful one."""
        if len(output) <= SHORTEST_MATCH:
            return
        digest = _digest_of(salt)
        self._outputs.append((digest, output))
        self.num_tokens += len(output)
        index = self._indexes.setdefault(digest, {})
        for key, end in _keys(output):
            occurrences = index.setdefault(key, [])
            occurrences.append((output, end))
            del occurrences[:-_OCCURRENCES_PER_KEY]

    def evict_down_to(self, most_outputs: int, most_tokens: int) -> None:
        while len(self._outputs) > most_outputs or self.num_tokens > most_tokens:
            self._evict_oldest()

    def matches(self, salt: str | None, text: str, longest: int, count: int) -> Iterator[Match]:
        """Where the end of `text` occurs in this salt's outputs, with up to `count` following tokens."""
        index = self._indexes.get(_digest_of(salt))
        if index is None:
            return
        for output, end in index.get(text[-SHORTEST_MATCH:], ()):
            length = SHORTEST_MATCH
            limit = min(longest, end, len(text))
            while length < limit and output[end - length - 1] == text[-length - 1]:
                length += 1
            yield Match(length, output[end : end + count])

    def _evict_oldest(self) -> None:
        digest, output = self._outputs.popleft()
        self.num_tokens -= len(output)
        index = self._indexes[digest]
        for key, _ in _keys(output):
            occurrences = index.get(key)
            # Later outputs may have replaced this occurrence already.
            if occurrences and occurrences[0][0] is output:
                del occurrences[0]
                if not occurrences:
                    del index[key]
        if not index:
            del self._indexes[digest]


def _digest_of(salt: str | None) -> bytes:
    """A salt may be far longer than an output, and would then escape the bound on the store's memory."""
    return b"" if salt is None else hashlib.sha256(salt.encode()).digest()


def _keys(output: str) -> Iterator[tuple[str, int]]:
    """Each pair of tokens that another token follows, and the position where the pair ends."""
    return ((output[end - SHORTEST_MATCH : end], end) for end in range(SHORTEST_MATCH, len(output)))
