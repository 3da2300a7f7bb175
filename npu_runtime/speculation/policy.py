"""Chooses a step's depth, and the further rows of each sequence, for the most expected tokens per second.

The time of a step is measured while serving, at each depth and batch size. Now and then a step probes a
neighbouring depth, to keep its time up to date.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby, takewhile
from typing import NamedTuple

# A smaller gain over plain decoding is more often an error in the measured times.
_LEAST_GAIN = 0.06
# The share of time that probes may waste. Each step adds this much credit, and a probe spends its cost.
_PROBING_SHARE = 0.005
# Costs and credit are counted in steps. Even a cheap probe is charged this much, so that probes stay rare.
_LEAST_PROBE_COST = 0.1
# Credit stops growing here. A probe that costs more is still made, and leaves the credit negative.
_MOST_CREDIT = 2
# A further row that is expected to gain fewer tokens than this is not considered.
_LEAST_ROW_GAIN = 0.2
# Every sequence of a batch pays for a depth, but the slowest gains less than the mean. So the time that a
# depth adds is charged this share more.
_BATCH_CAUTION = 0.3
# A rejected token in a further row delays all the other sequences, and a batch that is awaited as a whole
# never wins that time back. So its time is charged this many times more.
_REJECTION_WEIGHT = 2
# What further rows have cost beyond the estimate fades by this factor in each step, so they are tried again.
_FADING = 0.99
# To guess an untried depth's cost, each added draft gets a discount on the measured cost of a draft. The
# discount is at most this share of a plain step, since a compute-bound step has no cheap drafts.
_MOST_DISCOUNT = 0.1
# A depth's cost is relative to a plain step, so one slow plain step would make drafts look cheap. Before any
# drafts are tried at a batch size, this many plain steps are timed, and the quickest counts.
_FIRST_PLAIN_STEPS = 3
# Similar batch sizes share their measurements.
_BUCKETS_PER_DOUBLING = 3


class Forecast(NamedTuple):
    """The drafts of one sequence."""

    chances: Sequence[float]  # for each, that it and all before it are accepted
    num_known: int  # the others come from a head's passes
    may_extend: bool = False  # whether the sequence may take further rows


class Room(NamedTuple):
    """What a step can hold at one depth."""

    rows: int  # without further ones
    spare_rows: int = 0
    most_further_rows: int = 0  # of one sequence
    has_head: bool = True  # whether a head's passes run
    graph_sizes: Sequence[int] = ()  # ascending; empty if the step is not padded

    def added_rows(self, further_rows: int) -> int:
        """With the padding up to the next graph."""
        sizes = self.graph_sizes
        if not sizes:
            return further_rows
        return sizes[bisect_left(sizes, self.rows + further_rows)] - sizes[bisect_left(sizes, self.rows)]


class _Option(NamedTuple):
    tokens: float  # that the whole batch is expected to gain
    cost: float
    extended: Sequence[int] = ()  # for each further row, its sequence


def _update_estimate(estimate: float, measured: float) -> float:
    """Noise only ever adds time, so the estimate falls quickly and rises slowly."""
    if measured < estimate:
        return (estimate + measured) / 2
    return estimate + (min(measured, 1.5 * estimate) - estimate) / 4


def _share_of_others(sequences: int) -> float:
    """The share of a batch that waits when one sequence takes more time. It is zero for a lone sequence."""
    return 1 - 1 / sequences


def _bucket_of(sequences: int) -> int:
    return round(_BUCKETS_PER_DOUBLING * math.log2(sequences))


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
        # How much more a token in a further row has cost than one more draft in a row does.
        self._surcharge = 0.0

    @property
    def is_timing_plain_steps(self) -> bool:
        has_timed_drafts = any(depth > 0 for depth in self.ratios)
        return self._steps < _FIRST_PLAIN_STEPS and not has_timed_drafts

    @property
    def draft_share(self) -> float | None:
        """The share that one more draft in every row adds to a plain step, once that is measured."""
        deepest = max(self.ratios, default=0)
        return max(self.ratios[deepest] / self.ratios.get(0, 1) - 1, 0) / deepest if deepest else None

    def token_cost(self, sequences: int) -> float:
        """The relative cost of a token in a further row.

        Until a depth above zero has been measured, the token costs as much as a decoding sequence.
        """
        share = self.draft_share
        return self.ratios.get(0, 1) * (1 if share is None else share) / sequences + self._surcharge

    def record_further(self, sequences: int, depth: int, seconds: float, tokens: int) -> None:
        if depth in self.ratios:
            expected = self.ratios[depth] + tokens * self.token_cost(sequences)
            error = (_update_estimate(expected, seconds / self._scale) - expected) / tokens
            self._surcharge = max(self._surcharge + error, 0)

    def fade(self, steps: int) -> None:
        self._surcharge *= _FADING**steps

    def record(self, depth: int, seconds: float) -> None:
        self.fade(1)
        self._scale = self._scale or seconds
        if depth == 0 and self.is_timing_plain_steps:
            self._scale = min(self._scale, seconds)
            self.ratios[0] = 1
        elif depth not in self.ratios:
            # A first run may be slow from cold caches, so it counts as at most one plain step per token.
            self.ratios[depth] = min(seconds / self._scale, (1 + depth) * self.ratios.get(0, math.inf))
        elif self.measured_at[depth] == self._steps:
            # The previous step had the same depth, so a change in time is not due to the depth.
            self._scale = _update_estimate(self._scale, seconds / self.ratios[depth])
        else:
            self.ratios[depth] = _update_estimate(self.ratios[depth], seconds / self._scale)
        self._steps += 1
        self.measured_at[depth] = self._steps

    def estimates(self, rooms: Mapping[int, Room], least_draft_share: float) -> dict[int, float]:
        """The relative cost of each depth, up to and including the first that has never run.

        The untried depth gets an optimistic guess, so that it is tried: added drafts cost up to half less.
        Where no draft has been measured, each adds `least_draft_share`.
        """
        depths = list(rooms)
        measured = list(takewhile(self.ratios.__contains__, depths))
        if not measured or self.is_timing_plain_steps:
            return {0: 1}
        # A smaller depth never takes longer than a larger depth, whatever a noisy measurement says. Depths
        # that run the head are compared only with each other, since a deeper step without it may be quicker.
        costs: list[float] = []
        for _, alike in groupby(measured, lambda depth: rooms[depth].has_head):
            ratios = [self.ratios[depth] for depth in alike]
            costs += [min(ratios[index:]) for index in range(len(ratios))]
        costs[0] = min(costs)
        if len(measured) < len(depths):
            deepest = measured[-1]
            per_draft = costs[0] * least_draft_share
            if deepest:
                per_draft = (costs[-1] - costs[0]) / deepest
                per_draft -= min(per_draft / 2, costs[0] * _MOST_DISCOUNT)
            costs.append(costs[-1] + per_draft * (depths[len(measured)] - deepest))
        return dict(zip(depths, costs, strict=False))


class DepthPolicy:
    def __init__(self) -> None:
        self._costs: defaultdict[int, _Costs] = defaultdict(_Costs)
        self._credit = 0.0

    def choose(
        self, rooms: Mapping[int, Room], forecasts: list[Forecast], bonus: float = 0, is_timed: bool = True
    ) -> int:
        """`rooms` has the depths that are possible, ascending from zero.

        Any depth above zero gains `bonus` tokens more than its drafts do. A step with a prefill is not timed.
        Its drafts add about as much time as in any other step, so the same depth is best.
        """
        measured = self._costs_of(len(forecasts))
        least_draft_share = self._least_draft_share(len(forecasts)) if measured.draft_share is None else 0
        costs = measured.estimates(rooms, least_draft_share)
        options = {depth: self._option(depth, rooms[depth], forecasts, cost) for depth, cost in costs.items()}
        caution = _BATCH_CAUTION * _share_of_others(len(forecasts))
        rates = {
            depth: (each.tokens + bonus * (depth > 0)) / (each.cost + caution * (costs[depth] - costs[0]))
            for depth, each in options.items()
        }
        margin = _LEAST_GAIN * rates[0]
        best = max(rates, key=lambda depth: rates[depth] - (margin if depth else 0))
        if not is_timed:
            return best

        self._credit = min(self._credit + _PROBING_SHARE, _MOST_CREDIT)
        if self._credit < _LEAST_PROBE_COST:
            return best
        depths = list(options)
        index = depths.index(best)
        neighbours = [depth for depth in depths[max(index - 1, 0) : index + 2] if depth != best]
        probe = min(neighbours, key=lambda depth: measured.measured_at.get(depth, 0), default=best)
        waste = options[probe].cost / options[best].cost - options[probe].tokens / options[best].tokens
        # In a large batch, some sequence gains nothing from a deeper step, and waits for all its added time.
        delay = (options[probe].cost / options[best].cost - 1) * _share_of_others(len(forecasts))
        probe_cost = max(waste, delay, _LEAST_PROBE_COST)
        if self._credit < min(probe_cost, _MOST_CREDIT):
            return best
        self._credit -= probe_cost
        return probe

    def share_rows(self, depth: int, room: Room, forecasts: list[Forecast]) -> list[int]:
        """How many further rows each sequence takes at this depth."""
        counts = [0] * len(forecasts)
        # A depth gets no further rows until it has been timed without any.
        if cost := self._costs_of(len(forecasts)).ratios.get(depth):
            for index in self._option(depth, room, forecasts, cost).extended:
                counts[index] += 1
        return counts

    def record_time(self, sequences: int, depth: int, seconds: float, further_tokens: int = 0) -> None:
        if further_tokens:
            self._costs_of(sequences).record_further(sequences, depth, seconds, further_tokens)
        else:
            self._costs_of(sequences).record(depth, seconds)

    def is_timing_plain_steps(self, sequences: int) -> bool:
        """Whether this batch size takes no drafts only because its plain steps are still being timed."""
        return self._costs_of(sequences).is_timing_plain_steps

    def record_pause(self, sequences: int, steps: int) -> None:
        """Steps that skip the search count too, or a wrong estimate would last many times as long."""
        self._credit = min(self._credit + steps * _PROBING_SHARE, _MOST_CREDIT)
        self._costs_of(sequences).fade(steps)

    def _costs_of(self, sequences: int) -> _Costs:
        return self._costs[_bucket_of(sequences)]

    def _least_draft_share(self, sequences: int) -> float:
        """From larger batches, so that one which drains does not try drafts anew at each of its sizes."""
        own = _bucket_of(sequences)
        shares = (
            costs.draft_share * 2 ** ((own - bucket) / _BUCKETS_PER_DOUBLING)
            for bucket, costs in self._costs.items()
            if bucket > own and costs.draft_share is not None
        )
        return min(shares, default=0)

    def _option(self, depth: int, room: Room, forecasts: list[Forecast], cost: float) -> _Option:
        """This depth, with as many further rows as are worth their time. The likeliest rows come first."""
        tokens = float(len(forecasts))
        for chances, num_known, _ in forecasts if depth else ():
            tokens += sum(chances[: depth if room.has_head else min(depth, num_known)])
        best = _Option(tokens, cost)
        offers = _further_rows(depth, room, forecasts) if room.spare_rows > 0 else []
        if not offers:
            return best
        token_cost = self._costs_of(len(forecasts)).token_cost(len(forecasts))
        rejection_cost = token_cost * _REJECTION_WEIGHT * _share_of_others(len(forecasts))
        best_rate = (1 + _LEAST_GAIN) * tokens / cost
        accepted = 0.0
        for count, (gain, _) in enumerate(offers, start=1):
            accepted += gain
            added = room.added_rows(count) * (1 + depth)
            rejected = count * (1 + depth) - accepted
            total_cost = cost + token_cost * added + rejection_cost * rejected
            if (tokens + accepted) / total_cost > best_rate:
                best_rate = (tokens + accepted) / total_cost
                best = _Option(tokens + accepted, total_cost, [index for _, index in offers[:count]])
        return best


def _further_rows(depth: int, room: Room, forecasts: list[Forecast]) -> list[tuple[float, int]]:
    """The expected gain and the sequence of the best rows that fit. A sequence's own come in their order."""
    width = 1 + depth
    offers = []
    for index, (chances, num_known, may_extend) in enumerate(forecasts):
        # A row starts with a draft, which the host must know.
        for first in range(depth, num_known if may_extend else 0, width)[: room.most_further_rows]:
            gain = sum(chances[first : min(first + width, num_known)])
            if gain < _LEAST_ROW_GAIN:
                break
            offers.append((gain, index))
    return sorted(offers, reverse=True)[: room.spare_rows]
