"""Suffix decoding (arXiv 2411.04975): drafts what most often followed the longest match of the latest tokens.

It searches the request itself, and the earlier outputs that have the same `cache_salt`.
"""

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
# An earlier output predicts less than the request's own text, so its match counts this many tokens shorter.
_STORED_DISCOUNT = 1
# The match length reported for a draft on which the matches disagree. No real match is this short.
_DISPUTED = 0


class SuffixProposer(HostProposer):
    """Keeps cancelled outputs in a store of their own, so that they never evict a finished one.

    They are still worth keeping, since some clients cancel every request at a stop condition of their own.
    """

    def __init__(self, settings: SpeculativeConfig) -> None:
        self._settings = settings
        # One token nearly always matches. At a fixed depth, every step would then pay for weak drafts.
        self._shortest_own_match = 1 if settings.adaptive_depth else SHORTEST_MATCH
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
        own = list(_own_matches(text, self._shortest_own_match, longest, depth))
        stored = [
            *self.finished.matches(salt, text, longest, depth),
            *self.cancelled.matches(salt, text, longest, depth),
        ]
        # An earlier entry wins a tied vote.
        matches = own + stored
        counted = [each.length for each in own] + [each.length - _STORED_DISCOUNT for each in stored]
        best = max(counted, default=0)
        winners = [match for match, length in zip(matches, counted, strict=True) if length == best]
        matched_tokens = max((match.length for match in winners), default=0)
        most_drafts = min(depth, int(matched_tokens * self._settings.suffix_decoding_max_spec_factor))
        return self._vote([match.following for match in winners], best, most_drafts)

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

    def _vote(self, candidates: list[str], match_length: int, most_drafts: int) -> Suggestion:
        """Takes the commonest token at each position, among the candidates that agree with those before."""
        lengths: list[int] = []
        drafts: list[int] = []
        confidence = 1.0
        for position in range(most_drafts):
            candidates = [candidate for candidate in candidates if len(candidate) > position]
            if not candidates:
                break
            if len(set(candidates)) == 1:
                # The remaining candidates are equal, so the rest of the draft needs no vote.
                drafts += map(ord, candidates[0][position:most_drafts])
                lengths += [match_length_at(match_length, each) for each in range(position, len(drafts))]
                break
            offered = [candidate[position] for candidate in candidates]
            token = max(offered, key=offered.count)
            votes = offered.count(token)
            confidence *= votes / len(candidates)
            if confidence < self._settings.suffix_decoding_min_token_prob:
                break
            lengths.append(match_length_at(match_length, position) if votes == len(candidates) else _DISPUTED)
            drafts.append(ord(token))
            candidates = [candidate for candidate in candidates if candidate[position] == token]
        return Suggestion(lengths, drafts)


def _own_matches(text: str, shortest: int, longest: int, count: int) -> Iterator[Match]:
    """The latest occurrences of the text's longest repeated suffix, from the last one backwards."""
    length, end = longest_repeat(text, shortest, longest)
    for _ in range(_OWN_MATCHES if length else 0):
        yield Match(length, continuation(text, end, count))
        end = text.rfind(text[-length:], 0, end - 1) + length
        if end < length:
            return
