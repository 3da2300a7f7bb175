"""Which tokens an answer may take next. A set of tokens is an integer with one bit for each."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import llguidance
import numpy as np
from numpy.typing import NDArray

from npu_runtime.errors import InvalidRequestError

_LONGEST_REASON = 500


def token_set(token_ids: Iterable[int]) -> int:
    ids = list(token_ids)
    members = np.zeros(max(ids, default=0) + 1, np.bool_)
    members[ids] = True
    return int.from_bytes(np.packbits(members, bitorder="little").tobytes(), "little")


def members_of(tokens: int, vocab_size: int) -> NDArray[np.bool_]:
    """The set as a mask over the vocabulary."""
    packed = np.frombuffer(tokens.to_bytes(-(-vocab_size // 8), "little"), np.uint8)
    return np.unpackbits(packed, count=vocab_size, bitorder="little").astype(np.bool_)


@dataclass
class GrammarMatcher:
    """Follows one answer, and combines `allowed_token_ids`, `bad_words` and the grammar into one set."""

    # The set from `allowed_token_ids`, or else the whole vocabulary.
    permitted: int
    # Maps all but the last token of a bad word to the tokens that would complete a bad word.
    bad_endings: Mapping[tuple[int, ...], list[int]]
    grammar: llguidance.LLMatcher | None
    # The set of stop tokens.
    stops: int
    min_tokens: int
    # The set of special tokens that the answer's text leaves out, and that the grammar therefore cannot use.
    skipped: int = 0
    answer: list[int] = field(default_factory=list)
    # The time of the slowest recent call of `allowed`. The figure halves with each quicker call.
    seconds: float = 0

    def __post_init__(self) -> None:
        self._prefix_lengths = {len(prefix) for prefix in self.bad_endings}
        self._unskipped = self.permitted & ~self.skipped
        self._skipped_stops = self.permitted & self.skipped & self.stops

    def copy(self) -> "GrammarMatcher":
        return replace(self, grammar=self.grammar and self.grammar.deep_copy(), answer=[*self.answer])

    def advance(self, token_id: int) -> bool:
        """Returns whether the token completes the grammar."""
        self.answer.append(token_id)
        grammar = self.grammar
        return grammar is not None and grammar.consume_token(token_id) and grammar.is_stopped()

    def rewind(self, length: int) -> bool:
        """Goes back to the answer's first tokens. Returns whether the grammar could."""
        count = len(self.answer) - length
        del self.answer[length:]
        return self.grammar is None or self.grammar.rollback(count)

    def allowed(self) -> int:
        """The set of tokens that may come next. Raises InvalidRequestError if there is none."""
        started = time.thread_time()
        allowed = self.permitted
        if self.grammar:
            allowed = self._unskipped & int.from_bytes(self.grammar.compute_bitmask(), "little")
            if self._skipped_stops and self.grammar.is_accepting():
                allowed |= self._skipped_stops
            if self.grammar.is_error():
                reason = self.grammar.get_error().strip()[:_LONGEST_REASON]
                raise InvalidRequestError(f"'structured_outputs' cannot be followed: {reason}")
        length = len(self.answer)
        tails = (tuple(self.answer[length - count :]) for count in self._prefix_lengths if count <= length)
        if bad := [token_id for tail in tails for token_id in self.bad_endings.get(tail, ())]:
            allowed &= ~token_set(bad)
        self.seconds = max(time.thread_time() - started, self.seconds / 2)
        if not allowed:
            raise InvalidRequestError(
                "'allowed_token_ids', 'bad_words' and 'structured_outputs' leave no token to choose"
            )
        if length >= self.min_tokens:
            return allowed
        # If only stop tokens are allowed, the answer ends before `min_tokens`.
        return allowed & ~self.stops or allowed
