"""Chooses each step's depth, the number of drafts per sequence, for the most expected tokens per second.

Two things are measured while serving: the time of a step at each depth and batch size, and the acceptance
rate of each category of draft. Now and then a step probes a neighbouring depth, to keep its time up to date.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, takewhile

# A category's acceptance rate is an average over about this many of its latest drafts.
_AVERAGED_DRAFTS = 50
_INITIAL_ACCEPTANCE = 0.5
# A smaller gain over plain decoding is more often an error in the measured times.
_LEAST_GAIN = 0.06
# The share of time that probes may waste. Each step adds this much credit, and a probe spends its cost.
_PROBING_SHARE = 0.005
# Costs and credit are counted in steps. Even a cheap probe is charged this much, so that probes stay rare.
_LEAST_PROBE_COST = 0.1
# Credit stops growing here. A probe that costs more is still made, and leaves the credit negative.
_MOST_CREDIT = 2


def _update_estimate(estimate: float, measured: float) -> float:
    """Noise only ever adds time, so the estimate falls quickly and rises slowly."""
    if measured < estimate:
        return (estimate + measured) / 2
    return estimate + (min(measured, 1.5 * estimate) - estimate) / 4


class _Costs:
    """The step times of one batch size. Each is the depth's ratio times a scale that all depths share.

    The scale follows slow changes, such as growing contexts, so the ratios of unused depths stay valid.
    """

    def __init__(self) -> None:
        self.ratios: dict[int, float] = {}
        # For each depth, the number of the last step that ran it.
        self.measured_at: dict[int, int] = {}
        self._scale = 0.0
        self._steps = 0

    def record(self, depth: int, seconds: float) -> None:
        self._scale = self._scale or seconds
        if depth not in self.ratios:
            # A first run may be slow from cold caches, so it counts as at most one plain step per token.
            self.ratios[depth] = min(seconds / self._scale, (1 + depth) * self.ratios.get(0, math.inf))
        elif self.measured_at[depth] == self._steps:
            # The previous step had the same depth, so a change in time is not due to the depth.
            self._scale = _update_estimate(self._scale, seconds / self.ratios[depth])
        else:
            self.ratios[depth] = _update_estimate(self.ratios[depth], seconds / self._scale)
        self._steps += 1
        self.measured_at[depth] = self._steps

    def estimates(self, depths: Sequence[int]) -> dict[int, float]:
        """The relative cost of each depth, up to and including the first that has never run.

        That one gets an optimistic guess, so that it is tried: half the measured cost for each further draft.
        """
        measured = list(takewhile(self.ratios.__contains__, depths))
        if not measured:
            return {0: 1}
        # A smaller depth never takes longer than a larger one, whatever a noisy measurement says.
        costs = list(accumulate((self.ratios[depth] for depth in reversed(measured)), min))[::-1]
        if len(measured) < len(depths):
            per_draft = (costs[-1] - costs[0]) / max(measured[-1], 1)
            costs.append(costs[-1] + per_draft * (depths[len(measured)] - measured[-1]) / 2)
        return dict(zip(depths, costs, strict=False))


class DepthPolicy:
    def __init__(self) -> None:
        # For each category, how many drafts were accepted and how many were checked. Both counts decay.
        self._counts: defaultdict[int, tuple[float, float]] = defaultdict(
            lambda: (2 * _INITIAL_ACCEPTANCE, 2)
        )
        self._costs: defaultdict[int, _Costs] = defaultdict(_Costs)
        self._credit = 0.0

    def choose(self, depths: Sequence[int], categories: list[Sequence[int]]) -> int:
        """`depths` ascend from zero. `categories` has a list for each sequence, with an entry per draft."""
        measured = self._costs_of(len(categories))
        costs = measured.estimates(depths)
        tokens = self._expected_tokens(categories, max(costs))
        margin = _LEAST_GAIN * (tokens[0] / costs[0])
        best = max(costs, key=lambda depth: tokens[depth] / costs[depth] - (margin if depth else 0))

        self._credit = min(self._credit + _PROBING_SHARE, _MOST_CREDIT)
        index = depths.index(best)
        neighbours = [
            depth for depth in depths[max(index - 1, 0) : index + 2] if depth != best and depth in costs
        ]
        probe = min(neighbours, key=lambda depth: measured.measured_at.get(depth, 0), default=best)
        probe_cost = max(costs[probe] / costs[best] - tokens[probe] / tokens[best], _LEAST_PROBE_COST)
        if self._credit < min(probe_cost, _MOST_CREDIT):
            return best
        self._credit -= probe_cost
        return probe

    def record_time(self, sequences: int, depth: int, seconds: float) -> None:
        self._costs_of(sequences).record(depth, seconds)

    def record_drafts(self, categories: Sequence[int], num_accepted: int) -> None:
        """Takes the checked drafts of one sequence. Those after the first rejected one teach nothing."""
        for position, category in enumerate(categories[: num_accepted + 1]):
            accepted, checked = (count * (1 - 1 / _AVERAGED_DRAFTS) for count in self._counts[category])
            self._counts[category] = accepted + (position < num_accepted), checked + 1

    def _costs_of(self, sequences: int) -> _Costs:
        """Similar batch sizes share their measurements, in three buckets for each doubling."""
        return self._costs[round(3 * math.log2(sequences))]

    def _expected_tokens(self, categories: list[Sequence[int]], deepest: int) -> list[float]:
        """For each depth, the tokens that the whole batch is expected to gain in a step."""
        gains = [float(len(categories))] + [0.0] * deepest
        for of_sequence in categories:
            chance = 1.0
            for depth, category in enumerate(of_sequence[:deepest], start=1):
                accepted, checked = self._counts[category]
                chance *= accepted / checked
                gains[depth] += chance
        return list(accumulate(gains))
