"""Suffix decoding (arXiv 2411.04975): drafts what most often followed the longest match of the latest tokens.

It searches the request itself, and the earlier outputs that have the same `cache_salt`.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

from npu_runtime.config import SpeculativeConfig
from npu_runtime.speculation.ngram import RequestTexts, as_text, continuation, longest_repeat, match_length_at
from npu_runtime.speculation.output_store import SHORTEST_MATCH, Match, OutputStore
from npu_runtime.speculation.proposer import HostProposer, Suggestion

# Of finished outputs, over all salts.
MOST_STORED_TOKENS = 250_000
# Cancelled outputs get this much, and whatever the finished ones leave unused.
EXTRA_CANCELLED_TOKENS = 50_000
# How many of the latest matches inside the request itself get a vote.
_OWN_MATCHES = 3
# The match length reported for a draft on which the matches disagree. No real match is this short.
_DISPUTED = 0


class SuffixProposer(HostProposer):
    """Keeps cancelled outputs in a store of their own, so that they never evict a finished one.

    They are still worth keeping, since some clients cancel every request at a stop condition of their own.
    """

    def __init__(self, settings: SpeculativeConfig) -> None:
        self._settings = settings
        self._texts = RequestTexts()
        self.finished = OutputStore()
        self.cancelled = OutputStore()

    def suggest(
        self,
        request: Hashable,
        token_ids: list[int],
        depth: int,
        salt: str | None = None,
        assumed: Sequence[int] = (),
    ) -> Suggestion:
        text = self._texts.update(request, token_ids) + as_text(assumed)
        longest = self._settings.suffix_decoding_max_tree_depth
        # An earlier entry wins a tied vote.
        matches = [
            *_own_matches(text, longest, depth),
            *self.finished.matches(salt, text, longest, depth),
            *self.cancelled.matches(salt, text, longest, depth),
        ]
        length = max((match.length for match in matches), default=0)
        return self._vote([match.following for match in matches if match.length == length], length, depth)

    def finish(
        self, request: Hashable, output_ids: list[int], salt: str | None = None, was_cancelled: bool = False
    ) -> None:
        self._texts.forget(request)
        if was_cancelled:
            self.cancelled.add(salt, as_text(output_ids[-EXTRA_CANCELLED_TOKENS:]))
        else:
            self.finished.add(salt, as_text(output_ids[-MOST_STORED_TOKENS:]))
        most_outputs = self._settings.suffix_decoding_max_cached_requests
        self.finished.evict_down_to(most_outputs, MOST_STORED_TOKENS)
        unused = MOST_STORED_TOKENS - self.finished.num_tokens
        self.cancelled.evict_down_to(most_outputs, EXTRA_CANCELLED_TOKENS + unused)

    def _vote(self, candidates: list[str], match_length: int, depth: int) -> Suggestion:
        """Takes the commonest token at each position, among the candidates that agree with those before."""
        settings = self._settings
        lengths = []
        drafts = []
        confidence = 1.0
        for position in range(min(depth, int(match_length * settings.suffix_decoding_max_spec_factor))):
            candidates = [candidate for candidate in candidates if len(candidate) > position]
            if not candidates:
                break
            token, votes = Counter(candidate[position] for candidate in candidates).most_common(1)[0]
            confidence *= votes / len(candidates)
            if confidence < settings.suffix_decoding_min_token_prob:
                break
            lengths.append(match_length_at(match_length, position) if votes == len(candidates) else _DISPUTED)
            drafts.append(ord(token))
            candidates = [candidate for candidate in candidates if candidate[position] == token]
        return Suggestion(lengths, drafts)


def _own_matches(text: str, longest: int, count: int) -> Iterator[Match]:
    """The latest occurrences of the text's longest repeated suffix, from the last one backwards."""
    length, end = longest_repeat(text, SHORTEST_MATCH, longest)
    for _ in range(_OWN_MATCHES if length else 0):
        yield Match(length, continuation(text, end, count))
        end = text.rfind(text[-length:], 0, end - 1) + length
        if end < length:
            return
