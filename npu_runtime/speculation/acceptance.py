"""Learns, while serving, how often each category of draft is accepted."""

from bisect import bisect, bisect_left
from collections.abc import Sequence
from enum import IntEnum
from functools import cache
from typing import NamedTuple

# A category's rate is an average over about this many of its latest drafts.
_AVERAGED_DRAFTS = 100
# A category's first estimate weighs as much as this many drafts.
_PRIOR_DRAFTS = 3
# The borders between the levels of a head's confidence, which is the probability of its guess.
_CONFIDENCE_BORDERS = (0.15, 0.3, 0.45, 0.6, 0.8, 0.95)
# Beside a guess, a lookup's match counts as the first of these lengths that it reaches.
_COARSE_MATCHES = (8, 4, 3, 2, 1, 0)
# The highest temperature of each band but the last. Fewer drafts are accepted in a higher band.
_TEMPERATURE_BORDERS = (0, 0.85, 1.3)


class Source(IntEnum):
    LOOKUP = 0
    GUESS = 1  # a head's first draft, where the lookup has none
    AGREED = 2  # a guess that the lookup has found too
    DISPUTED_GUESS = 3
    DISPUTED_LOOKUP = 4
    PASS = 5  # a draft that a head makes inside the step
    FORCED = 6  # the only token that a grammar allows
    ANY_GUESS = 7  # counts every guess once more


class Category(NamedTuple):
    """Drafts that are about equally likely to be accepted, if those before them are."""

    source: Source
    band: int  # of the request's temperature
    match_length: int = 0
    level: int = 0  # of the head's confidence; for a pass, the place of its draft


@cache
def category(source: Source, band: int, match_length: int = 0, level: int = 0) -> Category:
    return Category(source, band, match_length, level)


def temperature_band(temperature: float) -> int:
    return bisect_left(_TEMPERATURE_BORDERS, temperature)


def beside_guess(source: Source, band: int, match_length: int, probability: float) -> Category:
    """The category of a first draft, where the head has guessed with this probability."""
    coarse = next(length for length in _COARSE_MATCHES if match_length >= length)
    return category(source, band, coarse, bisect(_CONFIDENCE_BORDERS, probability))


def _prior(of: Category) -> float:
    borders = (0, *_CONFIDENCE_BORDERS, 1)
    lookup = min(0.25 + 0.05 * of.match_length, 0.9)
    if of.source is Source.LOOKUP:
        return lookup
    if of.source in (Source.PASS, Source.ANY_GUESS):
        return 0.5
    if of.source is Source.FORCED:
        return 1
    head = (borders[of.level] + borders[of.level + 1]) / 2
    return {
        Source.GUESS: head,
        Source.AGREED: 1 - (1 - head) * (1 - lookup),
        Source.DISPUTED_GUESS: head * (1 - lookup),
        Source.DISPUTED_LOOKUP: lookup * (1 - head),
    }[of.source]


class AcceptanceRates(dict[Category, float]):
    def __init__(self) -> None:
        super().__init__()
        self._counts: dict[Category, int] = {}

    def __missing__(self, key: Category) -> float:
        self[key] = _prior(key)
        return self[key]

    def chances(self, categories: Sequence[Category]) -> list[float]:
        """For each of a run of drafts, the chance that it and all before it are accepted."""
        chance = 1.0
        return [chance := chance * self[each] for each in categories]

    def record(self, categories: Sequence[Category], num_accepted: int) -> None:
        """Takes a run of checked drafts. Those after the first rejected one teach nothing."""
        for position, each in enumerate(categories[: num_accepted + 1]):
            count = min(self._counts.get(each, _PRIOR_DRAFTS) + 1, _AVERAGED_DRAFTS)
            self._counts[each] = count
            self[each] += ((position < num_accepted) - self[each]) / count
