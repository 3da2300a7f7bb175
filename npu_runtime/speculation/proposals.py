"""Chooses a sequence's drafts from what a head, a lookup and a grammar offer, by their measured rates."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from npu_runtime.speculation.acceptance import AcceptanceRates, Category, Source, beside_guess, category
from npu_runtime.speculation.proposer import Suggestion

# A grammar follows drafts only while they have this chance to be reached, since each needs a mask.
_LEAST_CHANCE_FOR_A_MASK = 0.15

# Takes drafts to assume after the sequence's tokens, and how many more to find.
LookUp = Callable[[Sequence[int], int], Suggestion]


class Guess(NamedTuple):
    """A head's first draft, which it made at the end of the step before."""

    token_id: int
    probability: float


class Constraint(NamedTuple):
    allowed: int  # the set for the next token
    # Takes each draft in turn, and returns the set after it: 0 if the answer ends, and None if it is unknown.
    allowed_after: Callable[[int], int | None]


class Chain(NamedTuple):
    """Drafts that the host knows."""

    token_ids: Sequence[int] = ()
    categories: Sequence[Category] = ()


class Proposal(NamedTuple):
    token_ids: Sequence[int]  # the drafts that the host knows
    passes: Sequence[Category]  # of the drafts that the head can add to those
    chances: list[float]  # for each draft of both kinds: the chance that it and all before it are accepted
    rivals: list[Chain]  # all that were on offer, since the samples show how each would have done
    allowed: Sequence[int]  # the set after each draft, as far as the grammar has followed them
    band: int  # of the request's temperature


class DraftChooser:
    def __init__(self, max_depth: int, head_drafts: range) -> None:
        """`head_drafts` are the places of the drafts that a head can make inside a step."""
        self._max_depth = max_depth
        self._head_drafts = head_drafts
        self._rates = AcceptanceRates()

    def propose(
        self, look_up: LookUp, band: int, guess: Guess | None, constraint: Constraint | None
    ) -> Proposal:
        rivals = self._offers(look_up, band, guess)
        offers = rivals
        if constraint:
            offers = [chain for chain in rivals if constraint.allowed >> chain.token_ids[0] & 1]
        best = max(offers, key=lambda chain: self._rates[chain.categories[0]], default=Chain())
        allowed: Sequence[int] = ()
        if constraint:
            best, allowed = self._follow(best, constraint, look_up, band)
        token_ids = best.token_ids
        chances = self._rates.chances(best.categories)
        # A head that guesses goes on from its own state and the first draft, whoever made that draft.
        first = self._head_drafts.start
        passes = self._passes(band) if first == 0 or (guess and token_ids) else ()
        if passes:
            with_head = self._rates.chances([*best.categories[:first], *passes])
            if sum(with_head) > sum(chances[: len(with_head)]) and not _is_forced(best, first):
                token_ids = token_ids[:first]
                allowed = allowed[:first]
                chances = with_head
            else:
                passes = ()
        if guess:
            rivals.append(Chain([guess.token_id], [category(Source.ANY_GUESS, band)]))
        return Proposal(token_ids, passes, chances, rivals, allowed, band)

    def worth_of_guesses(self, proposals: list[Proposal]) -> float:
        """The tokens that a step gains for the next one by having drafts, since only such a step guesses.

        Without this, a few poor guesses would end the guessing for good.
        """
        usual = sum(self._rates[category(Source.ANY_GUESS, each.band)] for each in proposals)
        return max(usual - sum(each.chances[0] for each in proposals if each.chances), 0)

    def learn(self, proposal: Proposal, samples: list[int], verified: int) -> None:
        """Even a step without drafts samples one token, so the rates stay up to date then too."""
        for token_ids, categories in proposal.rivals:
            matches = [sample == draft for sample, draft in zip(samples, token_ids, strict=False)]
            self._rates.record(categories[: len(matches)], [*matches, False].index(False))
        known = len(proposal.token_ids)
        if verified > known < len(samples):
            self._rates.record(proposal.passes[: verified - known], len(samples) - 1 - known)

    def _passes(self, band: int) -> Sequence[Category]:
        return [category(Source.PASS, band, 0, place) for place in self._head_drafts]

    def _offers(self, look_up: LookUp, band: int, guess: Guess | None) -> list[Chain]:
        """The lookup's drafts, and the guess with what the lookup finds after it."""
        found = _as_chain(look_up((), self._max_depth), band)
        if guess is None:
            return [found] if found.token_ids else []

        def first(source: Source) -> Category:
            match_length = found.categories[0].match_length if found.token_ids else 0
            return beside_guess(source, band, match_length, guess.probability)

        if found.token_ids and found.token_ids[0] == guess.token_id:
            return [Chain(found.token_ids, [first(Source.AGREED), *found.categories[1:]])]
        sequel = _as_chain(look_up((guess.token_id,), self._max_depth - 1), band)
        source = Source.DISPUTED_GUESS if found.token_ids else Source.GUESS
        offers = [Chain([guess.token_id, *sequel.token_ids], [first(source), *sequel.categories])]
        if found.token_ids:
            offers.append(Chain(found.token_ids, [first(Source.DISPUTED_LOOKUP), *found.categories[1:]]))
        return offers

    def _follow(
        self, offer: Chain, constraint: Constraint, look_up: LookUp, band: int
    ) -> tuple[Chain, list[int]]:
        """Cuts the drafts where the grammar refuses one, and puts in the tokens that it forces."""
        token_ids: list[int] = []
        categories: list[Category] = []
        sets: list[int] = []
        allowed = constraint.allowed
        upcoming: list[tuple[int, Category]] | None = list(zip(*offer, strict=True))
        chance = 1.0
        while len(token_ids) < self._max_depth and chance >= _LEAST_CHANCE_FOR_A_MASK:
            if allowed.bit_count() == 1:
                token_id = allowed.bit_length() - 1
                kind = category(Source.FORCED, band)
                upcoming = None
            else:
                if upcoming is None:
                    sequel = look_up(token_ids, self._max_depth - len(token_ids))
                    upcoming = list(zip(*_as_chain(sequel, band), strict=True))
                if not (upcoming and allowed >> upcoming[0][0] & 1):
                    break
                token_id, kind = upcoming.pop(0)
            following = constraint.allowed_after(token_id)
            if following == 0:
                break
            token_ids.append(token_id)
            categories.append(kind)
            if following is None:
                # The rest goes unchecked, and the engine drops what the grammar turns out to refuse.
                token_ids += [each for each, _ in upcoming or ()]
                categories += [each for _, each in upcoming or ()]
                break
            sets.append(following)
            allowed = following
            chance *= self._rates[kind]
        return Chain(token_ids, categories), sets


def _as_chain(found: Suggestion, band: int) -> Chain:
    return Chain(found.token_ids, [category(Source.LOOKUP, band, each) for each in found.match_lengths])


def _is_forced(chain: Chain, place: int) -> bool:
    return place < len(chain.categories) and chain.categories[place].source is Source.FORCED
