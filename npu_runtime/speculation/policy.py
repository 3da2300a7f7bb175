"""Chooses each step's depth: the one with the most expected tokens for its measured time."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, takewhile

# A kind's chance follows about this many of its latest drafts.
_MEMORY = 50
_FIRST_GUESS = 0.5
# A smaller gain over plain decoding is more often an error in the measured times.
_LEAST_GAIN = 0.06
# The share of time that may be lost in trying a neighbouring depth, whose figures would otherwise go stale.
_PROBING_SHARE = 0.005
# In steps. A probe that costs more than the most is still made, on a debt.
_LEAST_PROBE_COST, _MOST_CREDIT = 0.1, 2


def _follow(estimate: float, measured: float) -> float:
    """Disturbances only ever add time, so a shorter time is believed sooner."""
    if measured < estimate:
        return (estimate + measured) / 2
    return estimate + (min(measured, 1.5 * estimate) - estimate) / 4


class _Costs:
    """The step times of one batch size: a ratio for each depth, times a common scale that takes the drift."""

    def __init__(self) -> None:
        self.ratios: dict[int, float] = {}
        self.measured_at: dict[int, int] = {}
        self._scale = 0.0
        self._steps = 0

    def record(self, depth: int, seconds: float) -> None:
        self._scale = self._scale or seconds
        if depth not in self.ratios:
            # A first run may be cold, but its rows cannot cost more than as many plain steps.
            self.ratios[depth] = min(seconds / self._scale, (1 + depth) * self.ratios.get(0, math.inf))
        elif self.measured_at[depth] == self._steps:
            self._scale = _follow(self._scale, seconds / self.ratios[depth])
        else:
            self.ratios[depth] = _follow(self.ratios[depth], seconds / self._scale)
        self._steps += 1
        self.measured_at[depth] = self._steps

    def estimates(self, depths: Sequence[int]) -> dict[int, float]:
        """Up to the first depth that was never run, whose drafts are hoped to cost half as much as others."""
        measured = list(takewhile(self.ratios.__contains__, depths))
        if not measured:
            return {0: 1}
        # Fewer rows never take longer, whatever a disturbed measurement says.
        costs = list(accumulate((self.ratios[depth] for depth in reversed(measured)), min))[::-1]
        if len(measured) < len(depths):
            per_draft = (costs[-1] - costs[0]) / max(measured[-1], 1)
            costs.append(costs[-1] + per_draft * (depths[len(measured)] - measured[-1]) / 2)
        return dict(zip(depths, costs, strict=False))


class DepthPolicy:
    def __init__(self) -> None:
        # The decayed counts of each kind's hits and trials.
        self._counts: defaultdict[int, tuple[float, float]] = defaultdict(lambda: (2 * _FIRST_GUESS, 2))
        self._costs: defaultdict[int, _Costs] = defaultdict(_Costs)
        self._credit = 0.0

    def choose(self, depths: Sequence[int], kinds: list[Sequence[int]]) -> int:
        """`depths` ascend from zero, and `kinds` has those of each sequence's drafts."""
        measured = self._costs_of(len(kinds))
        costs = measured.estimates(depths)
        tokens = self._expected_tokens(kinds, max(costs))
        plain = tokens[0] / costs[0]
        best = max(
            costs, key=lambda depth: tokens[depth] / costs[depth] - (_LEAST_GAIN * plain if depth else 0)
        )

        self._credit = min(self._credit + _PROBING_SHARE, _MOST_CREDIT)
        place = depths.index(best)
        neighbours = [
            depth for depth in depths[max(place - 1, 0) : place + 2] if depth != best and depth in costs
        ]
        probe = min(neighbours, key=lambda depth: measured.measured_at.get(depth, 0), default=best)
        loss = max(costs[probe] / costs[best] - tokens[probe] / tokens[best], _LEAST_PROBE_COST)
        if self._credit < min(loss, _MOST_CREDIT):
            return best
        self._credit -= loss
        return probe

    def record_time(self, sequences: int, depth: int, seconds: float) -> None:
        self._costs_of(sequences).record(depth, seconds)

    def record_drafts(self, checked_kinds: Sequence[int], right: int) -> None:
        """The first `right` were right. Nothing is learnt from those after the first wrong one."""
        for position, kind in enumerate(checked_kinds[: right + 1]):
            hits, trials = (count * (1 - 1 / _MEMORY) for count in self._counts[kind])
            self._counts[kind] = hits + (position < right), trials + 1

    def _costs_of(self, sequences: int) -> _Costs:
        return self._costs[round(3 * math.log2(sequences))]

    def _expected_tokens(self, kinds: list[Sequence[int]], deepest: int) -> list[float]:
        """By depth, over the whole batch."""
        gains = [float(len(kinds))] + [0.0] * deepest
        for own in kinds:
            chance = 1.0
            for depth, kind in enumerate(own[:deepest], start=1):
                hits, trials = self._counts[kind]
                chance *= hits / trials
                gains[depth] += chance
        return list(accumulate(gains))
