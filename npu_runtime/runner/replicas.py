"""All the runners of an engine, as rank 0 sees them. Each data-parallel replica takes a batch of its own."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from npu_runtime.checkpoint.checkpoint import Checkpoint
from npu_runtime.config import EngineConfig, with_absolute_paths
from npu_runtime.config.paths import path_text
from npu_runtime.distributed import peers
from npu_runtime.distributed.team import Team
from npu_runtime.distributed.watchdog import Watchdog
from npu_runtime.errors import UnavailableError
from npu_runtime.runner.batch import (
    Batch,
    PlacedImage,
    Samples,
    SwapOrder,
    SwapReport,
    TowerOrder,
    TowerReport,
)
from npu_runtime.runner.collective_checks import CollectiveChecks, order_loading
from npu_runtime.runner.messages import BatchWriter, read_samples_message
from npu_runtime.runner.startup import start_runner
from npu_runtime.speculation.head_files import find_head

# Runs once several ranks have joined, and before they load the model.
BeforeLoading = Callable[[CollectiveChecks], None]


class Replicas:
    def __init__(
        self, config: EngineConfig, checkpoint: Checkpoint, before_loading: BeforeLoading | None = None
    ) -> None:
        self._team: Team | None = None
        # The guard limits the time of a step.
        self._guard: Team | Watchdog | None = None
        own = config.on_device(0)
        if config.world_size == 1:
            self.runner = start_runner(own, checkpoint)
            # On the host there is no device to hang, and a long prefill may take any time.
            if self.runner.platform.is_asynchronous:
                self._guard = Watchdog()
                self._close = weakref.finalize(self, self._guard.close)
            return
        # Settings that do not fit the model are refused here, before any worker starts.
        checkpoint.architecture.shape(config)
        self._tp_size = config.tensor_parallel_size
        self._workers = range(1, config.world_size)
        self._writers = [BatchWriter() for _ in range(config.data_parallel_size)]
        # The replicas that take part in the step in flight.
        self._active: list[int] = []
        self._team = Team(_for_workers(config, checkpoint))
        self._guard = self._team
        with self._team.assembling():
            if before_loading:
                checks = CollectiveChecks(own, checkpoint)
                before_loading(checks)
                checks.close()
            order_loading()
            self.runner = start_runner(own, checkpoint)
        self._close = weakref.finalize(self, self._team.close)

    @property
    def loss(self) -> UnavailableError | None:
        """Why no further step can run. Any thread may ask."""
        return self._guard.loss if self._guard else None

    def prepare(self, batches: list[Batch]) -> None:
        """Workers learn of a batch only at its launch, so with several ranks nothing is gained before it."""
        if self._team is None:
            with self._stepping():
                self.runner.prepare(batches[0])

    def launch(self, batches: list[Batch], depth: int) -> None:
        """This and `collect` raise UnavailableError for good once a rank is lost, or its device hangs."""
        if self._team is None:
            with self._stepping():
                self.runner.launch(batches[0], depth)
            return
        # Replicas that share experts all take part in every step, with padding if they are idle.
        self._active = [replica for replica, batch in enumerate(batches) if batch or self.runner.in_lockstep]
        with self._team.stepping():
            transfers = []
            for replica in self._active:
                workers = self._workers_of(replica)
                if workers:
                    message = self._writers[replica].write(batches[replica], depth)
                    transfers += peers.start_sending(message, workers)
                if replica:
                    # Only workers run this replica, and they have its commands now.
                    batches[replica].cache_commands.clear()
            if 0 in self._active:
                self.runner.launch(batches[0], depth)
            for transfer in transfers:
                transfer.wait()

    def collect(self) -> list[Samples]:
        """Waits for the samples of each replica's batch."""
        if self._team is None:
            with self._stepping():
                return [self.runner.collect()]
        samples = [Samples([], {}, {}) for _ in self._writers]
        with self._team.stepping():
            for replica in self._active:
                samples[replica] = (
                    read_samples_message(peers.receive(replica * self._tp_size))
                    if replica
                    else self.runner.collect()
                )
        return samples

    def swap_adapter(self, order: SwapOrder) -> list[SwapReport]:
        """Returns the report of each rank. No step may be in flight."""
        with self._stepping():
            if self._team is None:
                return [self.runner.adapter_loader.advance(order)]
            transfers = peers.start_sending(order._asdict(), self._workers)
            reports = peers.share(self.runner.adapter_loader.advance(order))
            for transfer in transfers:
                transfer.wait()
            return [SwapReport(*report) for report in reports]

    def run_tower(self, orders: dict[int, tuple[TowerOrder, PlacedImage]]) -> dict[int, TowerReport]:
        """The orders and the reports are by replica. No step may be in flight."""
        assert self.runner.tower
        with self._stepping():
            transfers = []
            for replica, (order, image) in orders.items() if self._team else ():
                workers = self._workers_of(replica)
                pixels = image.pixels if order.is_new else None
                transfers += peers.start_sending({"tower": order, "pixel_bytes": len(pixels or b"")}, workers)
                transfers += peers.start_sending_bytes(pixels, workers) if pixels else []
            reports = {
                replica: TowerReport(*peers.receive(replica * self._tp_size))
                if replica
                else self.runner.tower.advance(order, image.pixels)
                for replica, (order, image) in orders.items()
            }
            for transfer in transfers:
                transfer.wait()
            return reports

    def take_expert_load(self) -> list[int]:
        """Takes rank 0's load. That waits for any step in flight, so it has a step's time limit."""
        with self._stepping():
            return self.runner.take_expert_load()

    def on_loss(self, action: Callable[[UnavailableError], None]) -> None:
        """Calls `action` when a rank is lost or stuck, from any thread, even while a step is blocked."""
        if self._guard:
            self._guard.on_loss = action
            if self._guard.loss:
                action(self._guard.loss)

    def close(self) -> None:
        if self._guard:
            self._close()

    def _workers_of(self, replica: int) -> range:
        return range(max(replica * self._tp_size, 1), (replica + 1) * self._tp_size)

    def _stepping(self) -> AbstractContextManager[None]:
        return self._guard.stepping() if self._guard else nullcontext()


def _for_workers(config: EngineConfig, checkpoint: Checkpoint) -> EngineConfig:
    """Makes paths absolute, since workers have another working directory and maybe another encoding."""

    def locate(key: str, name: str) -> str:
        if key == "model":
            return path_text(checkpoint.folder)
        if key == "speculative_config.model":
            return path_text(find_head(name, config.download_dir).folder)
        return name

    return with_absolute_paths(config).with_paths(locate)
