"""Shares the engine's time between the vision tower and the steps.

An image can take the tower far longer than a stream should wait for a token. So the tower runs in turns of
a few slices, each about as long as a step with a prefill.
"""

import logging
import time
from collections.abc import Callable

from npu_runtime.engine.pacer import Load, Pacer
from npu_runtime.engine.scheduler import Scheduler
from npu_runtime.engine.tower_queue import TowerQueue
from npu_runtime.errors import NpuError, UnavailableError
from npu_runtime.runner.batch import PlacedImage, Sequence, TowerOrder, TowerReport

logger = logging.getLogger(__name__)

# With no stream to hold up, a turn still ends this soon, so that new requests and cancellations are seen.
_LONGEST_TURN_SECONDS = 0.2
# Beside decoding sequences, at least this many steps lie between two turns.
_STEPS_BETWEEN = 2
# A turn waits for a step without a prefill, so that a stream does not pay for both, but no longer than this.
_MOST_STEPS_BETWEEN = 4

# By replica.
Orders = dict[int, tuple[TowerOrder, PlacedImage]]


class TowerTurns:
    def __init__(
        self, schedulers: list[Scheduler], pacer: Pacer, run: Callable[[Orders], dict[int, TowerReport]]
    ) -> None:
        self._replicas = [(scheduler, scheduler.tower) for scheduler in schedulers if scheduler.tower]
        self._pacer = pacer
        self._run = run
        self._steps_since_turn = _STEPS_BETWEEN
        self._multiplications_per_second = 0.0

    @property
    def encoded_images(self) -> int:
        return sum(queue.encoded_images for _, queue in self._replicas)

    @property
    def has_work(self) -> bool:
        return any(
            sequence.images and queue.awaited_by(sequence)
            for scheduler, queue in self._replicas
            for sequence in scheduler.prefilling
        )

    def take_turn(self, load: Load) -> list[tuple[Sequence, NpuError]]:
        """Comes before each step while there is work. Returns the sequences whose images have failed."""
        seconds = self._seconds_for_turn(load)
        if not seconds:
            self._steps_since_turn += 1
            return []
        self._steps_since_turn = 0
        deadline = time.perf_counter() + seconds
        while orders := self._next_orders(deadline - time.perf_counter()):
            try:
                self._carry_out(orders)
            except UnavailableError:
                raise
            except Exception as cause:
                logger.exception("the vision tower failed")
                error = NpuError(f"the vision tower failed on an image of this request: {cause}")
                return [(sequence, error) for sequence in self._waiting_for(orders)]
            # An order ends early with its image, or if the rate was too low.
            if deadline - time.perf_counter() < seconds / 2:
                break
        return []

    def _seconds_for_turn(self, load: Load) -> float:
        if not load.decoding or load.is_one_batch:
            return _LONGEST_TURN_SECONDS
        steps = self._steps_since_turn
        if steps < _STEPS_BETWEEN or (steps < _MOST_STEPS_BETWEEN and self._has_prefill_due(load)):
            return 0
        return self._pacer.gap_seconds()

    def _has_prefill_due(self, load: Load) -> bool:
        return bool(self._pacer.allowance(load)) and any(
            not queue.awaited_by(sequence)
            for scheduler, queue in self._replicas
            for sequence in scheduler.prefilling
        )

    def _next_orders(self, seconds: float) -> Orders:
        multiplications = int(seconds * self._multiplications_per_second)
        orders = {}
        for replica, (scheduler, queue) in enumerate(self._replicas):
            if planned := queue.next_order(scheduler.prefilling):
                order, image = planned
                orders[replica] = order._replace(multiplications=multiplications), image
        return orders

    def _carry_out(self, orders: Orders) -> None:
        started = time.perf_counter()
        try:
            reports = self._run(orders)
        except BaseException:
            for replica in orders:
                self._queue_of(replica).abandon()
            raise
        done = max(report.multiplications for report in reports.values())
        self._multiplications_per_second = done / (time.perf_counter() - started)
        for replica, report in reports.items():
            if report.is_finished:
                self._queue_of(replica).finish()

    def _queue_of(self, replica: int) -> TowerQueue:
        return self._replicas[replica][1]

    def _waiting_for(self, orders: Orders) -> list[Sequence]:
        waiting = []
        for replica, (order, _) in orders.items():
            scheduler, queue = self._replicas[replica]
            for sequence in scheduler.prefilling:
                image = queue.awaited_by(sequence)
                if image and image.key == order.key:
                    waiting.append(sequence)
        return waiting
