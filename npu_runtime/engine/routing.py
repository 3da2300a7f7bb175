"""Chooses the data-parallel replica for a new sequence."""

from npu_runtime.engine.scheduler import Scheduler
from npu_runtime.runner.batch import Sequence

# A replica is much busier than the idlest if it has more sequences by both this number and this factor.
_BUSIER_BY_COUNT = 4
_BUSIER_BY_FACTOR = 1.5


def choose_replica(schedulers: list[Scheduler], sequence: Sequence) -> Scheduler:
    """The one with the longest cached prefix, unless it is much busier. The idlest wins a tie."""
    if len(schedulers) == 1:
        return schedulers[0]
    fewest = min(map(len, schedulers))
    most = max(fewest + _BUSIER_BY_COUNT, fewest * _BUSIER_BY_FACTOR)
    candidates = [scheduler for scheduler in schedulers if len(scheduler) <= most]
    return min(candidates, key=lambda each: (-each.cache.cached_tokens(sequence), len(each)))
