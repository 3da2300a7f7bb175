"""Tries the ranks' collectives before the model loads, against values that the host computes."""

from collections.abc import Iterator
from dataclasses import replace
from enum import IntEnum

import torch
import torch.distributed as dist
from torch import Tensor

from npu_runtime.checkpoint.checkpoint import Checkpoint
from npu_runtime.config import EngineConfig
from npu_runtime.distributed import peers
from npu_runtime.distributed.groups import form_groups
from npu_runtime.moe.dispatch import Strategy
from npu_runtime.platforms.group import Group
from npu_runtime.runner.blueprint import Blueprint
from npu_runtime.runner.operator_checks import TOLERANCES, Outcome, compare, largest_error
from npu_runtime.runner.operator_sizes import Format, OperatorSizes
from npu_runtime.runner.operator_trial import create_checked_platform, release_memory

_ROWS = 3

# A collective's name, its result, and the right result.
_Result = tuple[str, Tensor, Tensor]


class _Order(IntEnum):
    """What rank 0 tells the workers to do next."""

    LOAD = 0
    PREPARE = 1
    COLLECTIVES = 2
    MC2 = 3


def order_loading() -> None:
    """In rank 0, after any checks."""
    peers.largest([_Order.LOAD])


def follow_orders(config: EngineConfig, checkpoint: Checkpoint) -> None:
    """In a worker. Takes part in the checks that rank 0 runs, and returns when the model is to be loaded."""
    checks = None
    while order := peers.largest([_Order.LOAD])[0]:
        checks = checks or CollectiveChecks(config, checkpoint)
        if order == _Order.COLLECTIVES:
            checks.collectives()
        elif order == _Order.MC2:
            checks.mc2()
    if checks:
        checks.close()


class CollectiveChecks:
    """In rank 0, each call has the workers make it too, and returns the worst outcome of any rank.

    A call that raises on one rank leaves the others waiting, so it must end the whole team.
    """

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        self._config = config
        self._rank = peers.own_rank()
        self._order(_Order.PREPARE)
        shape = checkpoint.architecture.shape(config)
        platform = create_checked_platform(config, shape, checkpoint)
        self._platform = platform
        self._sizes = OperatorSizes.of(checkpoint, shape, platform.traits)
        self._dispatch = Blueprint(checkpoint.architecture.spec, platform.traits).dispatch
        self._tokens_per_rank = self._dispatch.capacity // config.tensor_parallel_size
        self._earlier_groups = set(peers.process_groups())
        self.uses_mc2 = self._dispatch.uses_mc2
        self.uses_collectives = config.tensor_parallel_size > 1 or shape.routing is not None

    def mc2(self) -> Outcome:
        """Call it before `collectives`, since a process's first group fixes the size of MC2's buffer."""
        self._order(_Order.MC2)
        with self._platform.activate():
            exchange = self._platform.open_mc2(self._tokens_per_rank)
        outcome = compare(
            self._platform,
            self._sizes,
            lambda bench: bench.mc2(exchange, self._rank, self._tokens_per_rank),
            quantised=any(each.format is not Format.FLOAT for each in self._sizes.experts),
        )
        return _worst_of_all_ranks(outcome)

    def collectives(self) -> Outcome:
        """If some are wrong, the outcome names only those."""
        self._order(_Order.COLLECTIVES)
        with self._platform.activate():
            results = [(name, actual.cpu(), expected) for name, actual, expected in self._run_collectives()]
        tolerance = TOLERANCES[self._platform.ops.dtype]
        outcomes = [
            Outcome(largest_error([actual], [expected]), tolerance, [name])
            for name, actual, expected in results
        ]
        named = [each for each in outcomes if not each.passed] or outcomes
        names = list(dict.fromkeys(each.vendor_calls[0] for each in named))
        return _worst_of_all_ranks(replace(_worst(outcomes), vendor_calls=names))

    def close(self) -> None:
        """Frees the groups' buffers for the model."""
        for group in peers.process_groups():
            if group not in self._earlier_groups:
                dist.destroy_process_group(group)
        release_memory(self._platform)

    def _order(self, order: _Order) -> None:
        if self._rank == 0:
            peers.largest([order])

    def _run_collectives(self) -> Iterator[_Result]:
        """Those that this model and layout use."""
        groups = form_groups(
            self._config, self._platform.form_group, self._platform.traits.separates_all_to_all
        )
        everyone = range(self._config.world_size)
        size = self._config.tensor_parallel_size
        if groups.tensor.size > 1:
            first = self._rank - self._rank % size
            yield from self._within_replica(groups.tensor, everyone[first : first + size])
        if groups.data.size > 1 and self._sizes.model.routing:
            yield from self._between_replicas(groups.data, everyone[self._rank % size :: size])
        if self._dispatch.strategy(self._dispatch.capacity + 1) is Strategy.ALL_TO_ALL:
            yield self._all_to_all(groups.world)

    def _within_replica(self, group: Group, members: range) -> Iterator[_Result]:
        given = [self._input_of(member, _ROWS) for member in members]
        place = self._platform.ops.place
        yield "all-reduce", group.sum(place(given[group.rank])), _sum(given)
        joined = torch.cat(given, dim=1)
        yield "all-gather", group.gather_columns(place(given[group.rank]), joined.shape[1]), joined

    def _between_replicas(self, group: Group, members: range) -> Iterator[_Result]:
        given = [self._input_of(member, _ROWS * group.size) for member in members]
        place = self._platform.ops.place
        yield "all-gather", group.gather_rows(place(given[group.rank])), torch.cat(given)
        own_rows = _sum(given).split(_ROWS)[group.rank]
        yield "reduce-scatter", group.scatter_sum(place(given[group.rank])), own_rows

    def _all_to_all(self, world: Group) -> _Result:
        ranks = range(world.size)
        # Uneven, as routing is. Some pairs of ranks exchange nothing.
        counts = [[(sender + 2 * receiver + 1) % _ROWS for receiver in ranks] for sender in ranks]
        given = [self._input_of(sender, sum(counts[sender])) for sender in ranks]
        arriving = [given[sender].split_with_sizes(counts[sender])[world.rank] for sender in ranks]
        own = self._platform.ops.place(given[world.rank])
        received = world.all_to_all(own, counts[world.rank], [len(part) for part in arriving])
        return "all-to-all", received, torch.cat(arriving)

    def _input_of(self, rank: int, rows: int) -> Tensor:
        """Small integers, which every host draws alike."""
        shape = (rows, self._sizes.model.hidden_size)
        values = torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(rank))
        return values.to(self._platform.ops.dtype)


def _sum(tensors: list[Tensor]) -> Tensor:
    return torch.stack(tensors).float().sum(0)


def _worst(outcomes: list[Outcome]) -> Outcome:
    # NaN fails, but is larger than nothing.
    return max(outcomes, key=lambda each: (not each.passed, each.error))


def _worst_of_all_ranks(own: Outcome) -> Outcome:
    return _worst([Outcome(*theirs) for theirs in peers.share([own.error, own.tolerance, own.vendor_calls])])
